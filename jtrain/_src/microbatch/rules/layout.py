"""Rules for operations that make, move or rearrange elements at fixed places."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.microbatch.cuts import Fold, select_along
from jtrain._src.microbatch.graph import Op
from jtrain._src.microbatch.rules.factor import (
    Dim,
    Factor,
    Part,
    Rule,
    aligned,
    other_axes,
    replaced,
    reshaped,
    table,
)


def _ints(numbers: Iterable[Any]) -> tuple[int, ...]:
    """Parameters may hold NumPy's integers, whose dtype would spread to the positions of rows."""
    return tuple(map(int, numbers))


def _broadcast(op: Op) -> Iterator[Factor]:
    source, kept = op.inputs[0].shape, op.params["broadcast_dimensions"]
    for axis, length in enumerate(op.outputs[0].shape):
        has = axis in kept and source[kept.index(axis)] == length
        yield Factor([Dim(kept.index(axis)) if has else None], [Dim(axis)], reshaped("shape"))


def _empty(op: Op) -> Iterator[Factor]:
    return aligned(op, range(len(op.outputs[0].shape)), reshaped("shape"))


def _iota(op: Op) -> Iterator[Factor]:
    axis, result = op.params["dimension"], op.outputs[0]

    def count(part: Part) -> list[Any]:
        positions = part.piece.positions(part.cut).astype(result.dtype)
        return [lax.broadcast_in_dim(positions, part.shapes[0], (axis,))]

    yield from aligned(op, other_axes(len(result.shape), axis), reshaped("shape"))
    yield Factor([], [Dim(axis)], count)


def _transpose(op: Op) -> Iterator[Factor]:
    return (Factor([Dim(old)], [Dim(new)]) for new, old in enumerate(op.params["permutation"]))


def _squeeze(op: Op) -> Iterator[Factor]:
    kept = other_axes(len(op.inputs[0].shape), *op.params["dimensions"])
    return (Factor([Dim(old)], [Dim(new)]) for new, old in enumerate(kept))


def _reshape(op: Op) -> Iterator[Factor]:
    """Finds the stretches of the flat index that lie within one axis before and one after."""
    order = op.params["dimensions"] or range(len(op.inputs[0].shape))

    def spans(lengths: Any) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(itertools.accumulate(lengths, operator.mul, initial=1))

    for old, (a, b) in zip(order, spans(op.inputs[0].shape[i] for i in order), strict=True):
        for new, (c, d) in enumerate(spans(op.outputs[0].shape)):
            low, high = math.lcm(a, c), math.gcd(b, d)
            if high > low and high % low == 0:
                source, result = Dim(old, low // a, b // high), Dim(new, low // c, d // high)
                yield Factor([source], [result], reshaped("new_sizes"))


def _tile(op: Op) -> Iterator[Factor]:
    return (Factor([Dim(i)], [Dim(i, n)]) for i, n in enumerate(_ints(op.params["reps"])))


def _stack(op: Op) -> Iterator[Factor]:
    for old, new in enumerate(other_axes(len(op.outputs[0].shape), op.params["axis"])):
        yield Factor([Dim(old)] * len(op.inputs), [Dim(new)])


def _unstack(op: Op) -> Iterator[Factor]:
    for new, old in enumerate(other_axes(len(op.inputs[0].shape), op.params["axis"])):
        yield Factor([Dim(old)], [Dim(new)] * len(op.outputs))


def _sections(axis: int, lengths: list[int]) -> tuple[list[Dim], Dim, list[Dim]]:
    """Reads sections of an axis in two ways: as blocks of one length, and as windows."""
    block, total = math.gcd(*lengths), sum(lengths)
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    windows = [Dim(axis, before=start, after=total - stop) for start, stop in bounds]
    return [Dim(axis, n // block) for n in lengths], Dim(axis, total // block), windows


def _concatenate(op: Op) -> Iterator[Factor]:
    axis = op.params["dimension"]
    lengths = [value.shape[axis] for value in op.inputs]
    blocks, joined, windows = _sections(axis, lengths)

    def choose(part: Part, first: Any, *rest: Any) -> list[Any]:
        positions = part.piece.positions(part.cut)
        for x, window in zip(rest, windows[1:], strict=True):
            first = select_along(positions >= window.before, axis, x, first)
        return [first]

    yield from aligned(op, other_axes(len(op.outputs[0].shape), axis))
    yield Factor(blocks, [joined])
    yield Factor(windows, [Dim(axis)], choose)


def _split(op: Op) -> Iterator[Factor]:
    axis = op.params["axis"]
    blocks, joined, windows = _sections(axis, list(_ints(op.params["sizes"])))

    def by_blocks(part: Part, x: Any) -> list[Any]:
        return part.op.bind(x, sizes=tuple(shape[axis] for shape in part.shapes))

    yield from aligned(op, other_axes(len(op.inputs[0].shape), axis))
    yield Factor([joined], blocks, by_blocks)
    yield Factor([Dim(axis)], windows, lambda part, x: [x] * len(windows))


def _slice(op: Op) -> Iterator[Factor]:
    starts, stops = _ints(op.params["start_indices"]), _ints(op.params["limit_indices"])
    steps = _ints(op.params["strides"] or (1,) * len(starts))

    def span(axis: int, start: int, stop: int, step: int, part: Part, x: Any) -> list[Any]:
        """The bounds are in units of the factor."""
        return part.op.bind(
            x,
            start_indices=replaced(starts, axis, start * part.extent),
            limit_indices=replaced(stops, axis, stop * part.extent),
            strides=None if set(steps) == {1} else replaced(steps, axis, step),
        )

    def pick(axis: int, part: Part, x: Any) -> list[Any]:
        wanted = starts[axis] + steps[axis] * lax.iota(np.int32, op.outputs[0].shape[axis])
        local, mine = part.piece.find(part.cut, wanted)
        x = jnp.take(span(axis, 0, 1, 1, part, x)[0], local, axis, mode="clip")
        return [select_along(mine, axis, x, Fold.SUM.identity(x.dtype))]

    for axis, length in enumerate(op.inputs[0].shape):
        start, stop, kept = starts[axis], stops[axis], op.outputs[0].shape[axis]
        if steps[axis] == 1:
            block = math.gcd(start, stop, length)
            run = functools.partial(span, axis, start // block, stop // block, 1)
            yield Factor([Dim(axis, length // block)], [Dim(axis, kept // block)], run)
        if steps[axis] == 1 and length > kept >= length / 2:
            window = Dim(axis, before=start, after=length - stop)
            yield Factor([Dim(axis)], [window], functools.partial(span, axis, 0, 1, 1))
        if kept < length:
            yield Factor([Dim(axis)], [Fold.SUM], functools.partial(pick, axis))


def _pad(op: Op) -> Iterator[Factor]:
    config = tuple(map(_ints, op.params["padding_config"]))

    def by_blocks(axis: int, low: int, high: int, part: Part, x: Any, fill: Any) -> list[Any]:
        sides = low * part.extent, high * part.extent, 0
        return part.op.bind(x, fill, padding_config=replaced(config, axis, sides))

    def by_position(axis: int, whole: bool, part: Part, x: Any, fill: Any) -> list[Any]:
        low, _, gap = config[axis]
        source, between = jnp.divmod(part.piece.positions(part.cut) - low, gap + 1)
        inside = (between == 0) & (source >= 0) & (source < op.inputs[0].shape[axis])
        x = jnp.take(x, source, axis, mode="clip") if whole else x
        return [select_along(inside, axis, by_blocks(axis, 0, 0, part, x, fill)[0], fill)]

    for axis, (low, high, gap) in enumerate(config):
        length, padded = op.inputs[0].shape[axis], op.outputs[0].shape[axis]
        if not gap:
            block = math.gcd(low, high, length)
            run = functools.partial(by_blocks, axis, low // block, high // block)
            yield Factor([Dim(axis, length // block), None], [Dim(axis, padded // block)], run)
        if not gap and min(low, high) >= 0 and padded > length >= padded / 2:
            run = functools.partial(by_position, axis, False)
            yield Factor([Dim(axis, before=low, after=high), None], [Dim(axis)], run)
        if low or high or gap:
            yield Factor([None, None], [Dim(axis)], functools.partial(by_position, axis, True))


RULES: dict[str, Rule] = table(
    {
        "broadcast_in_dim": _broadcast,
        "concatenate": _concatenate,
        "empty": _empty,
        "iota": _iota,
        "pad": _pad,
        "reshape": _reshape,
        "slice": _slice,
        "split": _split,
        "squeeze": _squeeze,
        "stack": _stack,
        "tile": _tile,
        "transpose": _transpose,
        "unstack": _unstack,
    }
)
