"""Training embedding tables through the rows that a batch lists."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtrain._src.core.batch import Batch
from jtrain._src.core.tree import PyTree, cast_like, dtype_of, is_float, widen
from jtrain._src.microbatch.run import Devices
from jtrain._src.sparse import rows
from jtrain._src.sparse.lazy import catch_up, pending
from jtrain._src.sparse.lookup import ListedRows


class Table(NamedTuple):
    """A table's shape and dtype, and the ids that the whole batch lists in it, sorted."""

    like: jax.ShapeDtypeStruct
    ids: jax.Array


def find_tables(
    sparse: Callable[[PyTree], PyTree], params: PyTree, batch: Batch, devices: Devices
) -> dict[str, Table]:
    """Returns the tables by path, for a batch whose masked rows repeat a real one."""
    mask: Any = batch.mask
    tables = {}
    for name, (table, parts) in _listed(sparse(batch.data), params).items():
        ids = jnp.concatenate([jnp.ravel(part).astype(int) for part in parts])
        ids = jnp.where(mask.any() & (ids >= 0) & (ids < len(table)), ids, len(table))
        if devices.mesh is not None:
            ids = jax.lax.with_sharding_constraint(ids, jax.NamedSharding(devices.mesh, jax.P()))
        like = jax.ShapeDtypeStruct(table.shape, table.dtype)
        tables[name] = Table(like, jnp.sort(ids, stable=False))
    return tables


def listed_names(sparse: Callable[[PyTree], PyTree], params: PyTree, batch: Batch) -> set[str]:
    """Returns the paths that `find_tables` would, from shapes alone."""
    data = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), dtype_of(x)), batch.data)
    return set(_listed(jax.eval_shape(sparse, data), params))


def _listed(ids_by_table: PyTree, params: PyTree) -> dict[str, tuple[Any, list[Any]]]:
    """Returns each table that `sparse` has named, by path, with its arrays of ids."""
    by_keys = {_keys(path): (path, leaf) for path, leaf in jax.tree.leaves_with_path(params)}
    listed: dict[str, tuple[Any, list[Any]]] = {}
    for path, ids in jax.tree.leaves_with_path(ids_by_table):
        keys, name = _keys(path), f"sparse(data){jax.tree_util.keystr(path)}"
        owner = next((keys[:n] for n in range(len(keys) + 1) if keys[:n] in by_keys), None)
        if owner is None or not is_float(by_keys[owner][1]) or not by_keys[owner][1].ndim:
            known = ", ".join(jax.tree_util.keystr(path) for path, _ in by_keys.values())
            raise ValueError(f"{name} names no table. Nest it as params is nested: {known}.")
        if not jnp.issubdtype(dtype_of(ids), jnp.integer):
            raise TypeError(f"{name} must hold integer ids, got {dtype_of(ids)}.")
        place, table = by_keys[owner]
        listed.setdefault(jax.tree_util.keystr(place), (table, []))[1].append(ids)
    return listed


def _keys(path: Any) -> tuple[str, ...]:
    """Spells a path so that a dict can name a field of any container."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _each(tables: dict[str, Table], fn: Callable[[str, Table, Any], Any], tree: PyTree) -> PyTree:
    def visit(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path)
        return fn(name, tables[name], leaf) if name in tables else leaf

    return jax.tree.map_with_path(visit, tree)


def read(tables: dict[str, Table], params: PyTree, lazy: dict[str, Any]) -> PyTree:
    """Replaces each table by its listed rows, and brings the `lazy_leaves` up to date."""

    def visit(path: Any, stored: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path)

        def listed(tree: PyTree) -> PyTree:
            return rows.take(tree, tables[name].ids) if name in tables else tree

        if name in lazy and is_float(stored):
            backlog, behind, velocity = lazy[name]
            value = catch_up(pending(backlog, listed(behind)), *listed((stored, velocity)))[0]
        else:
            value = listed(stored)
        return widen(value) if name in tables else cast_like(value, stored)

    return jax.tree.map_with_path(visit, params)


def for_loss(tables: dict[str, Table], params: PyTree) -> PyTree:
    """Wraps the rows from `read`, so that `lookup` can find them."""

    def wrap(name: str, table: Table, values: jax.Array) -> ListedRows:
        seal = jax.random.split(jax.random.key(0), 0)
        like = table.like
        return ListedRows(table.ids, values, seal, f"params{name}", like.shape, like.dtype)

    return _each(tables, wrap, params)


def as_rows(tables: dict[str, Table], grads: PyTree) -> PyTree:
    """Turns gradients of the rows from `read` into `Rows`."""

    def wrap(name: str, table: Table, values: jax.Array) -> rows.Rows:
        # A lookup finds the first of equal ids, so the others have no gradient.
        size = table.like.shape[0]
        ids = rows.without_repeats(table.ids, size)
        return rows.Rows(ids, values.astype(table.like.dtype), size, _merged=True)

    return _each(tables, wrap, grads)
