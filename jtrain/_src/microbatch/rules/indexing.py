"""Rules for operations that read or write at places that the data chooses.

Along an indexed axis, a read is a sum: the piece that owns the element gives it, and the others
give zero. A write goes to the piece that owns the element, and the others drop it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.microbatch.cuts import Fold, select_along
from jtrain._src.microbatch.graph import Op
from jtrain._src.microbatch.rules.counting import counting
from jtrain._src.microbatch.rules.factor import Dim, Factor, Part, Rule, other_axes, replaced, table

_CLIP, _DROP = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP
_UNORDERED = {"unique_indices": False, "indices_are_sorted": False}
_SCATTER_FOLDS = {
    "scatter-add": Fold.SUM,
    "scatter-sub": Fold.SUM,
    "scatter-mul": Fold.PRODUCT,
    "scatter-max": Fold.MAX,
    "scatter-min": Fold.MIN,
}


def _int32(index: Any) -> Any:
    """Converts indices of any integer type. One that is out of bounds stays so."""
    own, wanted = jnp.iinfo(index.dtype), np.iinfo(np.int32)
    if own.min < wanted.min or own.max > wanted.max:
        low, high = max(own.min, wanted.min), min(own.max, wanted.max)
        index = lax.clamp(np.array(low, index.dtype), index, np.array(high, index.dtype))
    return lax.convert_element_type(index, np.int32)


def _clamp(index: Any, last: int) -> Any:
    return jnp.clip(_int32(index), 0, last)


def _dynamic_slice(op: Op) -> Iterator[Factor]:
    sizes, shape = op.params["slice_sizes"], op.inputs[0].shape

    def across(axis: int, part: Part, x: Any, *starts: Any) -> list[Any]:
        # The start on this axis is clamped to zero, since the slice spans it.
        return part.op.bind(x, *starts, slice_sizes=replaced(sizes, axis, x.shape[axis]))

    def pick(axis: int, part: Part, x: Any, *starts: Any) -> list[Any]:
        wanted = _clamp(starts[axis], shape[axis] - sizes[axis]) + lax.iota(np.int32, sizes[axis])
        local, mine = part.piece.find(part.cut, wanted)
        x = jnp.take(across(axis, part, x, *starts)[0], local, axis, mode="clip")
        return [select_along(mine, axis, x, Fold.SUM.identity(x.dtype))]

    for axis, length in enumerate(shape):
        inputs = [Dim(axis), *[None] * len(shape)]
        if sizes[axis] == length:
            yield Factor(inputs, [Dim(axis)], functools.partial(across, axis))
        else:
            yield Factor(inputs, [Fold.SUM], functools.partial(pick, axis))


def _dynamic_update_slice(op: Op) -> Iterator[Factor]:
    shape, sizes = op.inputs[0].shape, op.inputs[1].shape

    def place(axis: int, part: Part, x: Any, update: Any, *starts: Any) -> list[Any]:
        source = part.piece.positions(part.cut) - _clamp(starts[axis], shape[axis] - sizes[axis])
        (updated,) = part.op.bind(x, jnp.take(update, source, axis, mode="clip"), *starts)
        return [select_along((source >= 0) & (source < sizes[axis]), axis, updated, x)]

    starts = [None] * len(shape)
    for axis, length in enumerate(shape):
        if sizes[axis] == length:
            yield Factor([Dim(axis), Dim(axis), *starts], [Dim(axis)])
        else:
            yield Factor([Dim(axis), None, *starts], [Dim(axis)], functools.partial(place, axis))


def _locate(part: Part, wanted: Any, length: int) -> tuple[Any, Any, Any]:
    """Finds the elements nearest to some indices.

    Returns:
        Their indices in the piece, whether the piece owns them, and whether they are the very
        elements that were wanted.
    """
    nearest = _clamp(wanted, length - 1)
    return *part.piece.find(part.cut, nearest), nearest == _int32(wanted)


def _with_column(indices: Any, column: int, values: Any) -> Any:
    here = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1) == column
    return jnp.where(here, values[..., None], _int32(indices))


def _renumbered(column: int, axis: int, indices: Any) -> Any:
    return _with_column(indices, column, lax.broadcasted_iota(np.int32, indices.shape[:-1], axis))


def _gather(op: Op) -> Iterator[Factor]:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    shape = op.inputs[0].shape
    lookups = other_axes(len(op.outputs[0].shape), *numbers.offset_dims)
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    kept = other_axes(len(shape), *numbers.collapsed_slice_dims, *numbers.operand_batching_dims)

    def across(axis: int, part: Part, x: Any, indices: Any) -> list[Any]:
        return part.op.bind(x, indices, slice_sizes=replaced(sizes, axis, x.shape[axis]))

    def pick(column: int, part: Part, x: Any, indices: Any) -> list[Any]:
        length = shape[numbers.start_index_map[column]]
        local, mine, hit = _locate(part, indices[..., column], length)
        local = jnp.where(hit, local, part.extent) if op.params["mode"] == _DROP else local
        (found,) = part.op.bind(x, _with_column(indices, column, local), **_UNORDERED)
        mine = lax.broadcast_in_dim(mine, found.shape, lookups)
        return [jnp.where(mine, found, Fold.SUM.identity(found.dtype))]

    def look_up(part: Part, x: Any, indices: Any) -> list[Any]:
        return part.op.bind(x, indices, **_UNORDERED)

    def in_step(column: int, axis: int, part: Part, x: Any, indices: Any) -> list[Any]:
        return look_up(part, x, _renumbered(column, axis, indices))

    # In `x[arange(n), labels]`, each row reads from itself.
    for column, source_axis in enumerate(numbers.start_index_map):
        own = counting(op.inputs[1], column)
        if own is None or own in paired:
            continue
        if (sizes[source_axis], shape[source_axis]) == (1, op.inputs[1].shape[own]):
            run = functools.partial(in_step, column, own)
            yield Factor([Dim(source_axis), Dim(own)], [Dim(lookups[own])], run)
    for axis, place in enumerate(lookups):
        source = Dim(paired[axis]) if axis in paired else None
        yield Factor([source, Dim(axis)], [Dim(place)], look_up)
    for axis, place in zip(kept, numbers.offset_dims, strict=True):
        if sizes[axis] == shape[axis]:
            yield Factor([Dim(axis), None], [Dim(place)], functools.partial(across, axis))
    for column, axis in enumerate(numbers.start_index_map):
        if sizes[axis] == 1:
            yield Factor([Dim(axis), None], [Fold.SUM], functools.partial(pick, column))


def _scatter(op: Op) -> Iterator[Factor]:
    numbers, shape, updates = op.params["dimension_numbers"], op.inputs[0].shape, op.inputs[2].shape
    lookups = other_axes(len(updates), *numbers.update_window_dims)
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    kept = other_axes(len(shape), *numbers.inserted_window_dims, *numbers.operand_batching_dims)
    widths = {axis: updates[i] for axis, i in zip(kept, numbers.update_window_dims, strict=True)}
    targets = numbers.scatter_dims_to_operand_dims

    def write(part: Part, x: Any, indices: Any, update: Any) -> list[Any]:
        return part.op.bind(x, indices, update, **_UNORDERED)

    def place(column: int, part: Part, x: Any, indices: Any, update: Any) -> list[Any]:
        if op.params["mode"] == _CLIP:
            last = [shape[axis] - widths.get(axis, 1) for axis in targets]
            indices = jnp.stack([_clamp(indices[..., i], n) for i, n in enumerate(last)], -1)
        local, mine, hit = _locate(part, indices[..., column], shape[targets[column]])
        indices = _with_column(indices, column, jnp.where(mine & hit, local, part.extent))
        return part.op.bind(x, indices, update, mode=_DROP, **_UNORDERED)

    def in_step(column: int, axis: int, part: Part, x: Any, indices: Any, update: Any) -> list[Any]:
        return write(part, x, _renumbered(column, axis, indices), update)

    for column, axis in enumerate(targets):
        own = counting(op.inputs[1], column)
        if own is None or own in paired:
            continue
        if (widths.get(axis, 1), shape[axis]) == (1, op.inputs[1].shape[own]):
            run = functools.partial(in_step, column, own)
            yield Factor([Dim(axis), Dim(own), Dim(lookups[own])], [Dim(axis)], run)
    for axis, source in enumerate(lookups):
        if axis in paired:
            yield Factor([Dim(paired[axis]), Dim(axis), Dim(source)], [Dim(paired[axis])], write)
        elif fold := _SCATTER_FOLDS.get(op.name):
            yield Factor([fold, Dim(axis), Dim(source)], [fold], write)
    for axis, source in zip(kept, numbers.update_window_dims, strict=True):
        if widths[axis] == shape[axis]:
            yield Factor([Dim(axis), None, Dim(source)], [Dim(axis)])
    for column, axis in enumerate(targets):
        if widths.get(axis, 1) == 1:
            yield Factor([Dim(axis), None, None], [Dim(axis)], functools.partial(place, column))


RULES: dict[str, Rule] = table(
    {
        "dynamic_slice": _dynamic_slice,
        "dynamic_update_slice": _dynamic_update_slice,
        "gather": _gather,
        " ".join(_SCATTER_FOLDS) + " scatter": _scatter,
    }
)
