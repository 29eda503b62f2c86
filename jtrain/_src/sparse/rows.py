"""Gradients and updates of some rows of a table."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtrain._src.core.checks import check_int
from jtrain._src.core.tree import PyTree, dtype_of, expand, find, named_leaves, structure_of, widen

DENSIFY = "Put jtrain.densify() before every transformation that does not know Rows."


class NeedsDense(TypeError):
    """A transformation that does not know `Rows` got some."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A sparse gradient or update: a table that is zero but for `values[i]` at row `ids[i]`.

    Attributes:
      ids: integers of any shape. Repeated ids add, and `id == num_rows` marks padding.
      values: an array of that shape, followed by the shape of a row.
      num_rows: the length of the table.
    """

    ids: jax.Array
    values: jax.Array
    num_rows: int = dataclasses.field(metadata={"static": True})
    # On an update from `momentum_sgd`: the share that every row loses once `values` are added.
    _decay: jax.Array | None = dataclasses.field(default=None, repr=False, kw_only=True)
    # Whether jtrain made them: flat, in range, without repeats, and with zeros for padding.
    _merged: bool = dataclasses.field(
        default=False, repr=False, kw_only=True, metadata={"static": True}
    )
    # On an update from a lazy trainer: it makes up for skipped steps, so it must stay as it is.
    _final: bool = dataclasses.field(
        default=False, repr=False, kw_only=True, metadata={"static": True}
    )
    # Arithmetic on each leaf of a tree would change `ids` too, not always in dtype. It does
    # change the dtype of this empty boolean leaf.
    _seal: Any = dataclasses.field(
        default_factory=lambda: np.zeros(0, bool), repr=False, kw_only=True
    )


def holding(rows: Rows, values: jax.Array) -> Rows:
    """Returns the same flat rows with other values, and zeros for padding."""
    real = expand(rows.ids != rows.num_rows, values.ndim)
    return dataclasses.replace(rows, values=jnp.where(real, values, 0))


def is_rows(node: Any) -> bool:
    return isinstance(node, Rows)


def flatten(tree: PyTree, root: str) -> tuple[list[Any], Any]:
    """Flattens a tree of gradients or updates. Each `Rows` is checked, and comes with flat ids."""
    leaves = named_leaves(tree, root, is_rows)
    checked = [_checked(name, leaf) if is_rows(leaf) else leaf for name, leaf in leaves]
    return checked, structure_of(tree, is_leaf=is_rows)


def check_not_final(tree: PyTree, root: str) -> None:
    for name, leaf in find(tree, Rows, root).items():
        if leaf._final:
            raise ValueError(
                f"{name} comes from momentum_sgd(lazy=True), and makes up for the steps that its "
                "rows have skipped. Put that trainer last in the chain."
            )


def dense_shapes(tree: PyTree) -> PyTree:
    """Replaces each `Rows` by the shape of its table."""

    def table(rows: Rows) -> jax.ShapeDtypeStruct:
        shape = (rows.num_rows, *np.shape(rows.values)[np.ndim(rows.ids) :])
        return jax.ShapeDtypeStruct(shape, dtype_of(rows.values))

    return jax.tree.map(lambda x: table(x) if is_rows(x) else x, tree, is_leaf=is_rows)


def _checked(name: str, rows: Rows) -> Rows:
    ids, values = jnp.asarray(rows.ids), jnp.asarray(rows.values)
    if dtype_of(rows._seal) != np.bool_ or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise NeedsDense(
            f"{name} is a Rows whose ids ({ids.dtype}) are not integers, or went through a "
            f"transformation that took them for gradients. {DENSIFY}"
        )
    if rows._merged:
        return dataclasses.replace(rows, ids=ids, values=values)
    check_int(f"{name}.num_rows", rows.num_rows, 0)
    if values.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"{name} has ids of shape {ids.shape} and values of shape {values.shape}. Values "
            "need one row for each id."
        )
    values = values.reshape(ids.size, *values.shape[ids.ndim :])
    ids = as_index(ids.ravel())
    stray = (ids < 0) | (ids > rows.num_rows)
    if not isinstance(stray, jax.core.Tracer) and stray.any():
        raise ValueError(
            f"{name} has the id {ids[stray][0]}, outside 0..{rows.num_rows - 1}. Pad with "
            f"num_rows={rows.num_rows}."
        )
    # Compiled code cannot raise, so a stray id turns into NaN, which optimizers skip.
    values = jnp.where(expand(stray, values.ndim), jnp.nan, values)
    return holding(dataclasses.replace(rows, ids=jnp.where(stray, 0, ids)), values)


def as_index(ids: jax.Array) -> jax.Array:
    """Widens narrow ids, whose dtype may not hold the number of rows."""
    return ids.astype(int) if ids.dtype.itemsize < 4 else ids


def without_repeats(ids: jax.Array, num_rows: int) -> jax.Array:
    """Turns all but the first of equal ids, which must be sorted, into padding."""
    repeat = jnp.concatenate([jnp.zeros_like(ids[:1], bool), ids[1:] == ids[:-1]])
    return jnp.where(repeat, num_rows, ids)


def merged(rows: Rows) -> Rows:
    """Adds up the repeated ids of flat rows, in at least float32."""
    values = widen(rows.values)
    if rows._merged:
        return dataclasses.replace(rows, values=values)
    ids = jnp.sort(rows.ids, stable=False)
    summed = jnp.zeros_like(values).at[jnp.searchsorted(ids, rows.ids)].add(values)
    return Rows(without_repeats(ids, rows.num_rows), summed, rows.num_rows, _merged=True)


def densified(rows: Rows) -> jax.Array:
    """Returns the whole table of flat rows, in at least float32."""
    values = widen(rows.values)
    table = jnp.zeros((rows.num_rows, *values.shape[1:]), values.dtype)
    return table.at[rows.ids].add(values, mode="drop")


def take(tables: PyTree, ids: jax.Array) -> PyTree:
    """Returns `table[ids]` for each table in a tree. Padding gets some row, to be dropped later."""

    def rows(table: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="clip" if len(table) else "fill", fill_value=0)

    return jax.tree.map(lambda table: rows(jnp.asarray(table)), tables)
