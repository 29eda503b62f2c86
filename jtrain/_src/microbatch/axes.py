"""Finds the axes along which a function's largest values could be cut.

Lengths cannot tell queries from keys, so each axis of a large value is followed back, through the
rules and through loops, to the inputs that it comes from. Cutting then starts at those.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from jtrain._src.microbatch.graph import Graph, Op, Value, flatten, scan_layout
from jtrain._src.microbatch.rules import factors
from jtrain._src.microbatch.rules.cost import FREE
from jtrain._src.microbatch.rules.factor import Dim

Axes: TypeAlias = tuple[int | None, ...]
Place: TypeAlias = tuple[Value, int]

# The values of so many shapes, the largest, suggest axes.
_SHAPES = 8
# A shorter axis cannot save enough to be worth a search.
_SHORTEST = 4


def promising(graph: Graph) -> list[Axes]:
    """Returns ways to start cutting, as an axis or None for each input, the most promising first.

    One promises the bytes that cutting it finely would take off the largest values.
    """
    sources = _Sources(graph)
    promise: dict[Axes, float] = collections.defaultdict(float)
    for value in sources.largest():
        starts = (sources.starts(value, axis) for axis in range(len(value.shape)))
        for length, axes in dict.fromkeys(itertools.chain(*starts)):
            promise[axes] += value.nbytes * (1 - 1 / length)
    return sorted(promise, key=promise.__getitem__, reverse=True)


def unanchored(graph: Graph) -> list[Place]:
    """Returns the places that the largest value's longest axis comes from, if no input has it."""
    sources = _Sources(graph)
    values = sources.largest()
    length = max(values[0].shape, default=0) if values else 0
    places = [(v, axis) for v in values for axis, own in enumerate(v.shape) if own == length]
    if any(start for place in places for start in sources.starts(*place)):
        return []
    earlier = (found for place in places for found in sources.upstream(*place))
    return [(value, axis) for value, axis in earlier if value.shape[axis] >= _SHORTEST]


class _Sources:
    """Where each axis of each value comes from, in a graph and in the bodies inside it."""

    def __init__(self, graph: Graph) -> None:
        self.values: list[Value] = []
        self._inputs = graph.inputs
        self._factors = functools.cache(factors)
        # Across the edge of a body: a value's counterparts, and by how much their axes are shifted.
        self._across: dict[Value, list[tuple[Value, int]]] = collections.defaultdict(list)
        self._add(graph)

    def largest(self) -> list[Value]:
        """Returns one value of each of the largest types, the largest first."""
        types = {(v.shape, v.dtype): v for v in sorted(self.values, key=lambda v: -v.nbytes)}
        return list(types.values())[:_SHAPES]

    def upstream(self, value: Value, axis: int) -> set[Place]:
        """Returns an axis and all those that it comes from."""
        seen, pending = {(value, axis)}, [(value, axis)]
        while pending:
            pending += (new := set(self._before(*pending.pop())) - seen)
            seen |= new
        return seen

    def starts(self, value: Value, axis: int) -> Iterator[tuple[int, Axes]]:
        """Yields the inputs' axes that one axis comes from, for each length that they have."""
        seen = self.upstream(value, axis)
        by_length: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for index, source in enumerate(self._inputs):
            for own, length in enumerate(source.shape):
                if (source, own) in seen and length >= _SHORTEST:
                    by_length[length].setdefault(index, own)
        for length, found in by_length.items():
            yield length, tuple(map(found.get, range(len(self._inputs))))

    def _before(self, value: Value, axis: int) -> Iterator[Place]:
        if value in self._across:
            yield from ((other, axis + by) for other, by in self._across[value] if axis + by >= 0)
        elif op := value.op:
            for factor in self._factors(op):
                result = factor.outputs[op.outputs.index(value)]
                if isinstance(result, Dim) and result.axis == axis:
                    pairs = zip(op.inputs, factor.inputs, strict=True)
                    yield from ((x, dim.axis) for x, dim in pairs if isinstance(dim, Dim))

    def _add(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.name not in FREE:
                self.values += op.outputs
            for program, operands in _bodies(op):
                self._add(body := flatten(program))
                self._link(op, body, operands)

    def _link(self, op: Op, body: Graph, operands: list[Value]) -> None:
        consts, carries = scan_layout(op) if op.name == "scan" else (len(operands), len(op.outputs))
        for index, (inner, outer) in enumerate(zip(body.inputs, operands, strict=True)):
            self._across[inner].append((outer, int(index >= consts + carries)))
        for index, (outer, inner) in enumerate(zip(op.outputs, body.outputs, strict=True)):
            self._across[outer].append((inner, -int(index >= carries)))


def _bodies(op: Op) -> list[tuple[Any, list[Value]]]:
    """Returns the programs that make an operation's results, each with its arguments."""
    match op.name:
        case "scan" | "remat2" | "jtrain_microbatch":
            return [(op.params["jaxpr"], op.inputs)]
        case "while":
            return [(op.params["body_jaxpr"], op.inputs[op.params["cond_nconsts"] :])]
        case "cond":
            return [(branch, op.inputs[1:]) for branch in op.params["branches"]]
    return []
