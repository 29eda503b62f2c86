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
Origin: TypeAlias = frozenset[tuple[int, int]]  # Inputs, by their index, each with an axis.

# The values of so many shapes, the largest, suggest axes.
_SHAPES = 8
# A shorter axis cannot save enough to be worth a search.
_SHORTEST = 4
# A value of this share of the largest is worth an axis of its own, if the best one misses it.
_LARGE = 1 / 8


def promising(graph: Graph) -> list[Axes]:
    """Returns ways to start cutting, as an axis or None for each input, the most promising first.

    One promises the bytes that cutting it finely would take off the largest values. Where the best
    misses some of those, as with an encoder and a decoder, the first cuts theirs along with it.
    """
    sources = _Sources(graph)
    promise: dict[Axes, float] = collections.defaultdict(float)
    for value in sources.largest():
        starts = (sources.starts(value, axis) for axis in range(len(value.shape)))
        for length, axes in dict.fromkeys(itertools.chain(*starts)):
            promise[axes] += value.nbytes * (1 - 1 / length)
    ranked = sorted(promise, key=promise.__getitem__, reverse=True)
    return list(dict.fromkeys([*(_completed(axes, sources) for axes in ranked[:1]), *ranked]))


def _completed(axes: Axes, sources: "_Sources") -> Axes:
    """Adds, for each large value that is not cut yet, its longest axis from other inputs."""
    taken = {(index, axis) for index, axis in enumerate(axes) if axis is not None}
    for value in sources.large():
        if not all(taken.isdisjoint(sources.origin((value, i))) for i in range(len(value.shape))):
            continue
        starts = [start for i in range(len(value.shape)) for start in sources.starts(value, i)]
        free = [start for start in starts if all(start[1][index] is None for index, _ in taken)]
        _, more = max(free, key=lambda start: start[0], default=(0, axes))
        axes = tuple(new if old is None else old for old, new in zip(axes, more, strict=True))
        taken.update((index, axis) for index, axis in enumerate(more) if axis is not None)
    return axes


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
        self._factors, self._starts = functools.cache(factors), functools.cache(self._by_length)
        self._origins: dict[Place, Origin] = {
            (value, axis): frozenset({(index, axis)})
            for index, value in enumerate(graph.inputs)
            for axis in range(len(value.shape))
        }
        # Across the edge of a body: a value's counterparts, and by how much their axes are shifted.
        self._across: dict[Value, list[tuple[Value, int]]] = collections.defaultdict(list)
        self._add(graph)

    def largest(self) -> list[Value]:
        """Returns one value of each of the largest types, the largest first."""
        types = {(v.shape, v.dtype): v for v in sorted(self.values, key=lambda v: -v.nbytes)}
        return list(types.values())[:_SHAPES]

    def large(self) -> list[Value]:
        """Returns all values that come near the largest, the largest first."""
        values = sorted(self.values, key=lambda value: -value.nbytes)
        return [value for value in values if value.nbytes >= values[0].nbytes * _LARGE]

    def upstream(self, value: Value, axis: int) -> set[Place]:
        """Returns an axis and all those that it comes from."""
        seen, pending = {(value, axis)}, [(value, axis)]
        while pending:
            pending += (new := set(self._before(*pending.pop())) - seen)
            seen |= new
        return seen

    def starts(self, value: Value, axis: int) -> list[tuple[int, Axes]]:
        """Returns the inputs' axes that one axis comes from, for each length that they have."""
        return self._starts(self.origin((value, axis)))

    def _by_length(self, origin: Origin) -> list[tuple[int, Axes]]:
        found: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for index, axis in sorted(origin):
            if (length := self._inputs[index].shape[axis]) >= _SHORTEST:
                found[length].setdefault(index, axis)
        return [(n, tuple(map(own.get, range(len(self._inputs))))) for n, own in found.items()]

    def origin(self, place: Place) -> Origin:
        """Each place is followed once, and without recursion, since a function can be deep."""
        pending = [place]
        while place not in self._origins:
            before = list(self._before(*pending[-1]))
            if unknown := [other for other in before if other not in self._origins]:
                pending.append(unknown[0])
            else:
                self._origins[pending.pop()] = frozenset().union(
                    *(self._origins[p] for p in before)
                )
        return self._origins[place]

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
