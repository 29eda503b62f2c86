"""Helpers for pytrees and their dtypes."""

from collections.abc import Callable, Container
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

PyTree: TypeAlias = Any
T = TypeVar("T")


def dtype_of(leaf: Any) -> np.dtype:
    """Returns the dtype that JAX gives to an array, a Python scalar or a `ShapeDtypeStruct`."""
    if getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return jax.dtypes.float0
    return jnp.result_type(leaf)


def is_float(leaf: Any) -> bool:
    """Says whether a leaf holds real or complex floats; all other leaves are passed over."""
    numeric = hasattr(leaf, "dtype") or isinstance(leaf, float | complex)
    return numeric and jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape")


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def floats_of(tree: PyTree) -> list[Any]:
    return list(filter(is_float, jax.tree.leaves(tree)))


def with_floats(tree: PyTree, floats: list[Any]) -> PyTree:
    rest = iter(floats)
    return structure_of(tree).unflatten(
        next(rest) if is_float(leaf) else leaf for leaf in jax.tree.leaves(tree)
    )


def wide_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Returns the dtype to take sums in: the widest of `dtypes`, and at least float32."""
    floats = [jnp.dtype(d) for d in dtypes if jnp.issubdtype(d, jnp.inexact)]
    return np.result_type(np.float32, *(d for d in floats if d.itemsize >= 4))


def widen(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, wide_dtype(dtype_of(x)))


def cast_like(tree: T, like: PyTree) -> T:
    """Gives each leaf the dtype of its counterpart in `like`."""
    return jax.tree.map(lambda x, y: x if is_key(y) else jnp.asarray(x, dtype_of(y)), tree, like)


def select(condition: ArrayLike, new: T, old: T) -> T:
    """Returns `new` if `condition` holds, else `old`, in the dtypes of `old`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), cast_like(new, old), old)


@jax.jit
def divide(total: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `total / weight`, and zero, with a finite gradient, where there is no weight."""
    empty = weight == 0
    return jnp.where(empty, 0, total / jnp.where(empty, 1, weight).astype(total.dtype))


def expand(x: jax.Array, ndim: int) -> jax.Array:
    """Appends axes of length one, so that `x` broadcasts from the left."""
    return jnp.expand_dims(x, range(x.ndim, ndim))


def instance_of(kind: Any) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, kind)


def named_leaves(
    tree: PyTree, root: str, is_leaf: Callable[[Any], bool] | None = None
) -> list[tuple[str, Any]]:
    """Returns the leaves with the names that error messages call them by.

    >>> named_leaves({"a": [1]}, "params")
    [("params['a'][0]", 1)]
    """
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    return [(root + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]


def by_path(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[str, Any]]:
    """Returns the leaves with the names that tables, logs and pictures call them by.

    >>> by_path({"a": [1]})
    [('a/0', 1)]
    """
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    return [(jax.tree_util.keystr(path, simple=True, separator="/"), x) for path, x in leaves]


def find(tree: PyTree, kind: type[T], root: str = "") -> dict[str, T]:
    """Returns the outermost nodes of a type, by name."""
    leaves = named_leaves(tree, root, instance_of(kind))
    return {name: node for name, node in leaves if isinstance(node, kind)}


def replace(tree: PyTree, kind: type[T], fn: Callable[[str, T], Any], root: str = "") -> PyTree:
    """Replaces each node that `find` returns by `fn(name, node)`."""

    def visit(path: Any, node: Any) -> Any:
        return fn(root + jax.tree_util.keystr(path), node) if isinstance(node, kind) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=instance_of(kind))


def overwritten(tree: PyTree, new: dict[str, Any]) -> PyTree:
    """Replaces some leaves, by the names that `named_leaves` gives them without a root."""
    return jax.tree.map_with_path(lambda path, x: new.get(jax.tree_util.keystr(path), x), tree)


def picked(tree: PyTree, names: Container[str]) -> dict[str, Any]:
    """Returns the leaves with these names, as `overwritten` takes them."""
    return {name: leaf for name, leaf in named_leaves(tree, "") if name in names}


def structure_of(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """`jax.tree.structure`, whose result type checkers cannot see into."""
    return jax.tree.structure(tree, is_leaf)


def unzip(structure: Any, rows: list[tuple[Any, ...]], width: int) -> tuple[PyTree, ...]:
    """Turns one tuple per leaf into a tuple of `width` trees."""
    return tuple(structure.unflatten([row[i] for row in rows]) for i in range(width))
