"""Finds where a function reads the length of its batch.

A trace holds that length as plain numbers and shapes: `x.mean()` and `x.sum() / 8` look alike on
eight examples. So the function is traced again on twice as many, and the two are compared.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jtrain._src.core.jaxprs import for_platform
from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.cuts import Cut, Fold
from jtrain._src.microbatch.graph import Graph, Op, Value, flatten
from jtrain._src.trails.algebra import as_number
from jtrain._src.trails.trail import Cause, Filling, Leak, Rows, Source, Trail


class Pair(NamedTuple):
    """A graph, and for its operations and values their twins in the graph for twice the batch.

    There are none if the function cannot be traced so, or then runs other operations.
    """

    graph: Graph
    twins: dict[Any, Any]

    @classmethod
    def of(cls, program: Any, doubled: Any) -> "Pair":
        graph, other = graph_of(program), doubled and graph_of(doubled)
        if other is None or _outline(graph) != _outline(other):
            return cls(graph, {})
        twins: dict[Any, Any] = dict(zip(graph.outputs, other.outputs, strict=True))
        for op, twin in zip(graph.ops, other.ops, strict=True):
            values = zip(op.inputs + op.outputs, twin.inputs + twin.outputs, strict=True)
            twins.update([(op, twin), *values])
        return cls(graph, twins)


def graph_of(program: Any) -> Graph:
    """Returns a graph whose operations come in the same order for any length of the batch."""
    return flatten(for_platform(program, None), merge=False)


def _outline(graph: Graph) -> list[Any]:
    ops = [(op.name, [len(value.shape) for value in op.inputs + op.outputs]) for op in graph.ops]
    return [*ops, [len(value.shape) for value in graph.outputs]]


def constant(value: Value, twin: Value | None, user: Op | None, size: int) -> Trail:
    """Returns the trail of a number or an array that the function holds."""
    own, other = value.constant, value.constant if twin is None else twin.constant
    if any(isinstance(x, jax.core.Tracer | None) for x in (own, other)) or is_key(value):
        return Trail()
    if not isinstance(value.aval, jax.core.ShapedArray) or (own is other and value.size != 1):
        return Trail()
    own, other = np.asarray(own), np.asarray(other)
    numbers = [
        as_number(x.flat[0]) if x.size and (x == x.flat[0]).all() else None for x in (own, other)
    ]
    if own.size == 1:
        numbers[0] = as_number(own)  # It may be NaN.
    start = other[tuple(map(slice, own.shape))]
    degree = 0 if start.tobytes() == own.tobytes() else _degree(*numbers)
    trail = Trail(varies=degree != 0, number=numbers[0], degree=degree, sized_by=user)
    return grown(trail, value, twin, user, size)


def _degree(own: float | None, doubled: float | None) -> float | None:
    """Returns the power of the length that a number is proportional to, down to a square root."""
    if not own or not doubled or not 0 < doubled / own < math.inf:
        return None
    halves = 2 * math.log2(doubled / own)
    return round(halves) / 2 if abs(halves - round(halves)) < 1e-4 and round(halves) else None


def grown(trail: Trail, value: Value, twin: Value | None, op: Op | None, size: int) -> Trail:
    """Adds the axes that grow with the batch and that no rows have reached, as in `ones_like`.

    Keys get none: any of them is as good as another, so the function may pick one.
    """
    if twin is None or is_key(value):
        return trail
    rows, leak, coupled = dict(trail.rows), trail.leak, trail.coupled
    for axis, (length, doubled) in enumerate(zip(value.shape, twin.shape, strict=True)):
        cuts = sum(cut.axis == axis for cut in rows)
        if cuts and doubled not in (2 * length, 2**cuts * length):
            # Something else has joined the rows, as a queue of negatives does, or some have left.
            leak, coupled = leak or Leak(op, Cause.UNMASKED), True
        elif not cuts and doubled != length:
            inner, rest = divmod(length, size)
            cut = Cut.along(axis, length) if rest or not inner else Cut.along(axis, size, inner)
            alike = trail.number is not None or (op is not None and op.name == "broadcast_in_dim")
            rows[cut] = Rows(Source.SHAPE, Filling(trail.number, alike))
    varies = trail.varies or bool(rows)
    return dataclasses.replace(trail, rows=rows, varies=varies, leak=leak, coupled=coupled)


def guessed(op: Op, operands: list[Trail], size: int) -> list[Trail]:
    """Without a twin, takes a total's divisor for the batch's length if it is a multiple of it."""
    if op.name != "div" or operands[0].fold is not Fold.SUM or operands[0].degree != 0:
        return operands
    total, divisor = operands
    if divisor.varies or not divisor.number or divisor.number % size:
        return operands
    return [total, dataclasses.replace(divisor, varies=True, degree=1, sized_by=op)]
