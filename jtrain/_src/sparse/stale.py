"""The type in which a lazy step returns its tables, so that jtrain can refuse them unsettled."""

import dataclasses
from collections.abc import Container
from typing import Any

import jax
import numpy as np

from jtrain._src.core.tree import PyTree, find, instance_of, replace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Unsettled:
    """A table whose untouched rows are out of date, until `jtrain.settle` returns it as an array.

    To look at the stored values, index it or convert it with NumPy. Traced code cannot.
    """

    stored: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> Any:
        return self.stored.dtype

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return self.stored.sharding

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, index: Any) -> jax.Array:
        if isinstance(self.stored, jax.core.Tracer):
            check_settled(self, "A table")
        return self.stored[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.stored, dtype, copy=copy)


def as_stored(tree: PyTree) -> tuple[PyTree, set[str]]:
    """Returns a tree with an array for each `Unsettled`, and the names of those."""
    # This runs at every step, and naming leaves is slow.
    if Unsettled not in map(type, jax.tree.leaves(tree, instance_of(Unsettled))):
        return tree, set()
    return replace(tree, Unsettled, lambda _, table: table.stored), set(find(tree, Unsettled))


def as_unsettled(tree: PyTree, names: Container[str]) -> PyTree:
    """Undoes `as_stored`."""

    def wrap(path: Any, leaf: Any) -> Any:
        return Unsettled(leaf) if jax.tree_util.keystr(path) in names else leaf

    return jax.tree.map_with_path(wrap, tree) if names else tree


def check_settled(tree: PyTree, root: str) -> None:
    for name in sorted(as_stored(tree)[1]):
        raise ValueError(
            f"{root}{name} comes from a step with lazy=True, so its untouched rows are out of "
            "date. First call params, opt_state = jtrain.settle(params, opt_state)."
        )
