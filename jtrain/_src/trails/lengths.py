"""Finds where a function reads the length of its batch.

A trace holds that length as plain numbers and shapes: `x.mean()` and `x.sum() / 8` look alike on
eight examples. So the function is traced again on twice as many, and the two are compared.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jtrain._src.core.jaxprs import for_platform
from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.graph import Graph, Op, Value, flatten, trace
from jtrain._src.trails.algebra import as_number
from jtrain._src.trails.trail import Cause, Filling, Leak, Rows, Source, Trail


class Pair(NamedTuple):
    """A graph, and for its operations and values their twins in the graph for twice the batch.

    An operation has none if the function cannot be traced so, or takes another way there.
    """

    graph: Graph
    twins: dict[Any, Any]
    alike: bool  # Whether both graphs have the same operations throughout.

    @classmethod
    def of(cls, program: Any, doubled: Any) -> "Pair":
        graph = graph_of(program)
        if doubled is None:
            return cls(graph, {}, False)
        twins = _twins(graph, other := graph_of(doubled))
        return cls(graph, twins, list(map(twins.get, graph.ops)) == other.ops)

    def chunks(self, op: Op, size: int) -> bool:
        """Says whether an operation may cut rows into chunks, and not pick or shift them."""
        if op.name not in ("slice", "dynamic_slice", "split", "unstack"):
            return False
        if not self.alike:
            return True
        lengths = (zip(x.shape, self.twins[x].shape, strict=True) for x in op.outputs)
        return any(twin - own not in (0, size) for pairs in lengths for own, twin in pairs)


def graph_of(program: Any) -> Graph:
    """Returns a graph whose operations come in the same order for any length of the batch."""
    graph = flatten(for_platform(program, None), merge=False)
    for value in dict.fromkeys(value for op in graph.ops for value in op.inputs):
        if make := _spelt_out(value.constant):
            (op,) = trace(make, [], None).ops
            op.outputs, value.op, value.constant = [value], op, None
            graph.ops.insert(0, op)
    return graph


def _spelt_out(array: Any) -> Callable[[], Any] | None:
    """Indexing by `np.arange` leaves it in a trace, with flags that no index is negative.

    The rules know a row's own index only from operations, so this gives those that make the two.
    """
    if not isinstance(array, np.ndarray) or array.size < 2:
        return None
    if array.dtype == np.bool_ and not array.any():
        return lambda: lax.broadcast(np.False_, array.shape)
    axis, counts = np.argmax(array.shape).item(), np.arange(array.size)
    if (
        array.dtype.kind in "iu"
        and array.shape[axis] == array.size
        and np.array_equal(array.flat, counts)
    ):
        return lambda: lax.broadcasted_iota(array.dtype, array.shape, axis)
    return None


def _twins(graph: Graph, other: Graph) -> dict[Any, Any]:
    """Matches two graphs from the results back and from the start on, as far as they are alike."""
    twins: dict[Any, Any] = {}

    def match(values: Iterable[Value], others: Iterable[Value]) -> None:
        for value, twin in zip(values, others, strict=True):
            if len(value.shape) == len(twin.shape):
                twins.setdefault(value, twin)

    def alike(op: Op, twin: Op | None) -> bool:
        if twin is None or _outline(op) != _outline(twin):
            return False
        twins[op] = twin
        match(op.inputs + op.outputs, twin.inputs + twin.outputs)
        return True

    if (len(graph.inputs), len(graph.outputs)) == (len(other.inputs), len(other.outputs)):
        match(graph.outputs, other.outputs)
        for op in reversed(graph.ops):
            alike(op, next((twins[value].op for value in op.outputs if value in twins), None))
        for op, twin in zip(graph.ops, other.ops, strict=False):
            if twins.get(op) is not twin and (op in twins or not alike(op, twin)):
                break
    return twins


def _outline(op: Op) -> Any:
    return op.name, [len(value.shape) for value in op.inputs + op.outputs]


def constant(value: Value, twin: Value | None, user: Op | None, size: int) -> Trail:
    """Returns the trail of a number or an array that the function holds."""
    own = value.constant
    other = own if twin is None or twin.constant is None else twin.constant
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
    if twin is None or is_key(value) or not value.size:
        return trail
    leak, coupled = trail.leak, trail.coupled
    # Past a leak, a cut may be a wrong guess, which has moved to an axis that does not grow.
    rows = {
        cut: rows
        for cut, rows in trail.rows.items()
        if not leak or value.shape[cut.axis] != twin.shape[cut.axis]
    }
    for axis, (length, doubled) in enumerate(zip(value.shape, twin.shape, strict=True)):
        cuts = sum(cut.axis == axis for cut in rows)
        if cuts and not leak and doubled not in (2 * length, 2**cuts * length):
            # Something else has joined the rows, as a queue of negatives does, or some have left.
            leak, coupled = Leak(op, Cause.UNMASKED), True
        elif not cuts and doubled != length:
            inner, rest = divmod(length, size)
            cut = Cut.along(axis, length) if rest or not inner else Cut.along(axis, size, inner)
            alike = trail.number is not None or (op is not None and op.name == "broadcast_in_dim")
            rows[cut] = Rows(Source.SHAPE, Filling(trail.number, alike))
    varies = trail.varies or bool(rows)
    return dataclasses.replace(trail, rows=rows, varies=varies, leak=leak, coupled=coupled)


def suspected(op: Op, operands: list[Trail], size: int) -> list[Trail]:
    """Marks the numbers that may be the batch's length, for an operation that has no twin.

    A sum that is divided by the count of its terms is a mean. Of a factor that merely looks like
    the length, or of a total's that is a multiple of it, nothing is known.
    """
    meets_total = any(trail.totals for trail in operands)

    def marked(value: Value, trail: Trail) -> Trail:
        if trail.varies or not trail.number or not math.isfinite(trail.number):
            return trail
        lengths = max(abs(trail.number), 1 / abs(trail.number)) / size
        if not math.isclose(lengths, max(round(lengths), 1) if meets_total else 1, rel_tol=1e-6):
            return trail
        is_mean = (
            op.name == "div" and value is op.inputs[1] and trail.number == _terms(op.inputs[0])
        )
        return dataclasses.replace(trail, varies=True, degree=1 if is_mean else None, sized_by=op)

    if size < 2 or op.name not in ("mul", "div"):
        return operands
    return list(map(marked, op.inputs, operands))


def _terms(total: Value) -> int | None:
    """Returns how many elements each element of a sum adds up."""
    while total.op and total.op.name in ("broadcast_in_dim", "convert_element_type", "reshape"):
        total = total.op.inputs[0]
    is_sum = total.op is not None and total.op.name == "reduce_sum" and total.size > 0
    return total.op.inputs[0].size // total.size if total.op and is_sum else None
