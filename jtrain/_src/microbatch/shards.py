"""Weights that are sharded over the same devices as the rows.

Left to itself, XLA gathers all such weights before a loop, and sums whole gradients. Here each
device holds only its shard of a weight and of its gradient's total. The weight is gathered by the
operation that reads it, and the gradient is scattered as soon as it is made. In a scan over layers,
both happen one layer at a time. Which arrays are treated so changes the cost alone.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jtrain._src.core.collectives import axis_names
from jtrain._src.core.sharding import longest_axis, restricted, spec_of
from jtrain._src.core.tree import is_float, widen
from jtrain._src.cpu.ordering import after

# Each sharded axis, with the mesh's axes that shard it. Counted from the end, it outlasts a scan.
Parts: TypeAlias = tuple[tuple[int, tuple[Hashable, ...]], ...]
Shape: TypeAlias = tuple[int, ...]
# Smaller arrays cross devices once, outside the loops.
_FEWEST_ELEMENTS = 2**10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's block of a whole value, or of its `share` of a sum that is zero elsewhere."""

    block: jax.Array
    parts: Parts = dataclasses.field(metadata={"static": True})
    share: bool = dataclasses.field(default=False, metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which values stay sharded: those shaped as a weight or one of its layers, or as large.

    Attributes:
        weights: The shapes of the sharded weights, each with its parts.
        sizes: The length of each of the mesh's axes.
        waits: Whether a weight is gathered only once the rows that it meets are at hand.
    """

    weights: tuple[tuple[Shape, Parts], ...] = ()
    sizes: tuple[tuple[Hashable, int], ...] = ()
    waits: bool = True

    @classmethod
    def of(cls, arrays: Sequence[Any], mesh: Any, axes: Sequence[Hashable]) -> "Layout":
        """Returns the layout of those arrays that some of `axes` shard."""
        sizes, found = {axis: mesh.shape[axis] for axis in axes if mesh.shape[axis] > 1}, {}
        for array in arrays:
            shape, spec = np.shape(array), spec_of(array, mesh)
            if any(spec) and math.prod(shape) >= _FEWEST_ELEMENTS:
                named = enumerate(restricted(spec, list(sizes)), -len(shape))
                if parts := tuple((axis, axis_names(names)) for axis, names in named if names):
                    found[shape] = parts
        return cls(tuple(found.items()), tuple(sizes.items())) if found else cls()

    def parts(self, shape: Shape) -> Parts:
        by_shape, by_size = self._tables
        if shape in by_shape or math.prod(shape) not in by_size:
            return by_shape.get(shape, ())
        return self._anew(shape, by_size[math.prod(shape)])

    def ways(self, parts: Parts) -> int:
        """Returns how many blocks some parts make."""
        return math.prod(dict(self.sizes)[name] for name in names_of(parts))

    def as_on_a_device(self, fn: Callable[[], Any]) -> Any:
        """Calls a function that only traces, with the names of the mesh's axes bound."""
        found = []
        jax.make_jaxpr(lambda: found.append(fn()), axis_env=self.sizes)()
        return found[0]

    @functools.cached_property
    def _tables(self) -> tuple[dict[Shape, Parts], dict[int, Parts]]:
        found = {}
        for shape, parts in self.weights:
            # The first of three axes or more may be that of a scan, which needs it whole.
            if len(shape) > 2 and along_first(parts, len(shape)):
                parts = self._anew(shape, parts) or parts
            if len(shape) > 2 and not along_first(parts, len(shape)):
                found[shape[1:]] = parts
            found[shape] = parts
        found = {s: parts for s, parts in found.items() if math.prod(s) >= _FEWEST_ELEMENTS}
        return found, {math.prod(shape): parts for shape, parts in found.items()}

    def _anew(self, shape: Shape, like: Parts) -> Parts:
        axis = longest_axis(shape, self.ways(like), first=len(shape) > 2)
        return () if axis is None else ((axis - len(shape), names_of(like)),)


def names_of(parts: Parts) -> tuple[Hashable, ...]:
    return axis_names(*(names for _, names in parts))


def along_first(parts: Parts, ndim: int) -> bool:
    return any(axis == -ndim for axis, _ in parts)


def as_spec(parts: Parts, ndim: int) -> PartitionSpec:
    return PartitionSpec(*(dict(parts).get(axis) for axis in range(-ndim, 0)))


def block_shape(shape: Shape, parts: Parts) -> Shape:
    ways = {axis: lax.axis_size(names) for axis, names in parts}
    return tuple(n // ways.get(axis, 1) for axis, n in enumerate(shape, -len(shape)))


def plain(x: Any) -> Any:
    """Returns the array that a `Shard` stands for, and anything else as it is."""
    if not isinstance(x, Shard):
        return x
    block = x.block
    for axis, names in x.parts:
        axis += block.ndim
        if x.share:
            length, shape = block.shape[axis], list(block.shape)
            shape[axis] *= lax.axis_size(names)
            start, zeros = length * lax.axis_index(names), jnp.zeros(shape, block.dtype)
            block = lax.dynamic_update_slice_in_dim(zeros, block, start, axis)
        else:
            block = lax.all_gather(block, names, axis=axis, tiled=True)
    return block


def gathered(x: Any, rows: jax.Array | None) -> Any:
    """Makes an operand plain, once its operation's `rows` are at hand.

    XLA would otherwise move the gathering out of the loop, and share it between operations.
    """
    return plain(tied(x, rows) if isinstance(x, Shard) and rows is not None else x)


def tied(x: Shard, other: jax.Array) -> Shard:
    return dataclasses.replace(x, block=after([x.block], other)[0])


def scattered(x: Any, parts: Parts) -> Any:
    """Sums the devices' shares, and leaves each with one block of that sum as its share."""
    if isinstance(x, Shard) and x.parts == parts:
        return x
    x = plain(x)
    if not parts:
        return x
    block = widen(x) if is_float(x) else x
    for axis, names in parts:
        block = lax.psum_scatter(block, names, scatter_dimension=x.ndim + axis, tiled=True)
    return Shard(block.astype(x.dtype), parts, share=True)
