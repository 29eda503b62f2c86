"""Recognises a row index, such as the `arange(n)` in `x[arange(n), labels]`, however it is spelt.

One element of the indices is followed back to where it was made, with its position as unknowns.
The work does not grow with the rows. What cannot be followed counts as data.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jtrain._src.core.progressions import steps_of
from jtrain._src.microbatch.graph import PLACING, Op, Value
from jtrain._src.microbatch.rules.factor import other_axes, replaced

_COPIES = {"convert_element_type", "copy", "name", "pvary", "stop_gradient", *PLACING.split()}
# No spelling of an index takes more operations in a row, and Python's stack is finite.
_DEEPEST = 48

# The least and the greatest value of each unknown.
Box: TypeAlias = tuple[tuple[int, int], ...]


class _Affine(NamedTuple):
    """An integer: `offset`, plus each unknown times its slope."""

    offset: int
    slopes: tuple[int, ...]

    def plus(self, other: "_Affine", times: int = 1) -> "_Affine":
        slopes = (a + times * b for a, b in zip(self.slopes, other.slopes, strict=True))
        return _Affine(self.offset + times * other.offset, tuple(slopes))

    def bounds(self, box: Box) -> tuple[int, int]:
        ends = [(slope * a, slope * b) for slope, (a, b) in zip(self.slopes, box, strict=True)]
        return self.offset + sum(map(min, ends)), self.offset + sum(map(max, ends))

    def within(self, box: Box, least: int, greatest: int) -> bool:
        low, high = self.bounds(box)
        return least <= low and high <= greatest


Position: TypeAlias = tuple[_Affine, ...]


class _Unknown(Exception):
    """The element is no affine function of its position, as far as can be seen."""


def counting(indices: Value, column: int) -> int | None:
    """Returns the axis along which a column of indices is 0, 1, 2 and so on, if there is one."""
    reader = _Reader(len(indices.shape) - 1)
    unknowns, box = reader.anywhere(indices.shape[:-1])
    try:
        found = reader.element(indices, (*unknowns, reader.number(column)), box, 0)
    except _Unknown:
        return None
    return unknowns.index(found) if found in unknowns else None


class _Reader:
    """Reads the elements of arrays at positions that depend on so many unknowns."""

    def __init__(self, unknowns: int) -> None:
        self.unknowns = unknowns
        self.element = functools.cache(self._element)

    def number(self, offset: int) -> _Affine:
        return _Affine(offset, (0,) * self.unknowns)

    def anywhere(self, shape: Sequence[int]) -> tuple[Position, Box]:
        """Returns the position that has an unknown for each axis, and the box that it spans."""
        zero = self.number(0)
        position = tuple(
            _Affine(0, replaced(zero.slopes, axis, 1)) if length > 1 else zero
            for axis, length in enumerate(shape)
        )
        return position, tuple((0, length - 1) for length in shape)

    def _element(self, value: Value, at: Position, box: Box, depth: int) -> _Affine:
        if value.op and depth < _DEEPEST:
            found = self._result(value.op, at, box, depth + 1)
        elif value.size == 1 and isinstance(value.constant, np.ndarray | np.generic):
            number = value.constant.item()
            if isinstance(number, complex) or not float(number).is_integer():
                raise _Unknown
            found = self.number(int(number))
        elif steps := steps_of(value.constant):
            found = self.number(0)
            for index, step in zip(at, steps, strict=True):
                found = found.plus(index, step)
        else:
            raise _Unknown
        if not found.within(box, *_exact_range(value.dtype)):
            raise _Unknown
        return found

    def _result(self, op: Op, at: Position, box: Box, depth: int) -> _Affine:
        def operand(index: int) -> _Affine:
            value = op.inputs[index]
            spread = zip(at, value.shape, strict=False)  # A scalar has no axes.
            place = tuple(i if length > 1 else self.number(0) for i, length in spread)
            return self.element(value, place, box, depth)

        if op.name in _COPIES and len(op.inputs) == 1:
            return operand(0)
        match op.name:
            case "iota":
                return at[op.params["dimension"]]
            case "add" | "sub":
                return operand(0).plus(operand(1), 1 if op.name == "add" else -1)
            case "mul":
                factor, other = sorted([operand(0), operand(1)], key=lambda x: any(x.slopes))
                return self.number(0).plus(other, _fixed(factor))
            case "lt":  # With `select_n`, this is how JAX wraps negative indices.
                return self.number(int(_less(operand(0), operand(1), box)))
            case "select_n" if op.inputs[0].dtype == np.bool_:
                return operand(1 + _fixed(operand(0)))
            case "max" | "min":
                smaller, larger = _ordered(operand(0), operand(1), box)
                return larger if op.name == "max" else smaller
            case "reshape" if op.params["dimensions"] is None:
                return self._reshaped(op, at, box, depth)
            case "stack":
                axis = op.params["axis"]
                rest = (*at[:axis], *at[axis + 1 :])
                return self.element(op.inputs[_fixed(at[axis])], rest, box, depth)
            case "concatenate":
                return self._joined(op, at, box, depth)
        place = self._moved(op, at)
        return self.element(op.inputs[0], place, box, depth)

    def _moved(self, op: Op, at: Position) -> Position:
        """Returns where the element lay in the operand of an operation that only moves it."""
        source: dict[int, _Affine]
        match op.name:
            case "broadcast_in_dim":
                source = {old: at[new] for old, new in enumerate(op.params["broadcast_dimensions"])}
            case "transpose":
                source = dict(zip(op.params["permutation"], at, strict=True))
            case "squeeze":
                kept = other_axes(len(op.inputs[0].shape), *op.params["dimensions"])
                source = dict(zip(kept, at, strict=True))
            case "slice":
                starts, steps = op.params["start_indices"], op.params["strides"] or (1,) * len(at)
                source = {i: self.number(starts[i]).plus(at[i], steps[i]) for i in range(len(at))}
            case _:
                raise _Unknown
        lengths = enumerate(op.inputs[0].shape)
        return tuple(source[axis] if length > 1 else self.number(0) for axis, length in lengths)

    def _reshaped(self, op: Op, at: Position, box: Box, depth: int) -> _Affine:
        (source,), flat = op.inputs, self.number(0)
        for index, stride in zip(at, _strides(op.outputs[0].shape), strict=True):
            flat = flat.plus(index, stride)
        if (place := _unravelled(flat, source.shape, box)) is not None:
            return self.element(source, place, box, depth)
        # Axes are merged. That is affine if the operand rises evenly along its own flat index.
        reader = _Reader(len(source.shape))
        found = reader.element(source, *reader.anywhere(source.shape), depth)
        axes = zip(found.slopes, _strides(source.shape), source.shape, strict=True)
        rates = [(slope, stride) for slope, stride, length in axes if length > 1]
        rate = rates[-1][0]
        if any(slope != rate * stride for slope, stride in rates):
            raise _Unknown
        return self.number(found.offset).plus(flat, rate)

    def _joined(self, op: Op, at: Position, box: Box, depth: int) -> _Affine:
        """Reads a concatenation. All operands in which the element can lie must agree."""
        axis, found = op.params["dimension"], set()
        starts = itertools.accumulate((value.shape[axis] for value in op.inputs), initial=0)
        for value, start in zip(op.inputs, starts, strict=False):
            index = at[axis].plus(self.number(start), -1)
            if (part := _narrowed(box, index, value.shape[axis])) is not None:
                found.add(self.element(value, replaced(at, axis, index), part, depth))
        if len(found) != 1:
            raise _Unknown
        return found.pop()


def _fixed(x: _Affine) -> int:
    if any(x.slopes):
        raise _Unknown
    return x.offset


def _less(a: _Affine, b: _Affine, box: Box) -> bool:
    low, high = a.plus(b, -1).bounds(box)
    if low < 0 <= high:
        raise _Unknown
    return high < 0


def _ordered(a: _Affine, b: _Affine, box: Box) -> tuple[_Affine, _Affine]:
    low, high = a.plus(b, -1).bounds(box)
    if low < 0 < high:
        raise _Unknown
    return (a, b) if high <= 0 else (b, a)


def _narrowed(box: Box, index: _Affine, length: int) -> Box | None:
    """Returns the part of a box in which an index lies within a length, or None if it is empty."""
    low, high = index.bounds(box)
    if not length or high < 0 or low >= length:
        return None
    if index.within(box, 0, length - 1):
        return box
    if [slope for slope in index.slopes if slope] != [1]:
        raise _Unknown
    ends = max(low, 0) - index.offset, min(high, length - 1) - index.offset
    return replaced(box, index.slopes.index(1), ends)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _unravelled(flat: _Affine, shape: Sequence[int], box: Box) -> Position | None:
    """Splits a flat index by axis, unless an axis carries over into the next."""
    place = []
    for length, stride in zip(shape, _strides(shape), strict=True):
        index = _Affine(flat.offset // stride, tuple(slope // stride for slope in flat.slopes))
        if not index.within(box, 0, length - 1):
            return None
        place.append(index)
        flat = flat.plus(index, -stride)
    return tuple(place)


def _exact_range(dtype: Any) -> tuple[int, int]:
    """Returns a range of integers that a dtype holds without wrapping or rounding."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1:
        return -(2 ** jnp.finfo(dtype).nmant), 2 ** jnp.finfo(dtype).nmant
    if dtype == np.bool_:
        return 0, 1
    raise _Unknown
