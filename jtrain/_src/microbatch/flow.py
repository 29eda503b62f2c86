"""A maximum flow that is kept up to date while its sources change.

Each loop of a schedule poses nearly the same problem as the next. Solving each anew would take time
in proportion to the whole function, and so planning would grow with the square of its joins.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence


class Flow:
    """A flow through a graph without cycles, from sources that have no limit.

    Args:
        successors: For each vertex, those that its edges lead to.
        widths: For each vertex, the capacity of each of those edges: an integer, or infinity.
        drains: For each vertex, the capacity of its edge to the sink. A source has none.
    """

    def __init__(
        self, successors: Sequence[Sequence[int]], widths: Iterable[float], drains: Iterable[float]
    ) -> None:
        self._successors, self._widths, self._room = successors, list(widths), list(drains)
        self._into: dict[int, dict[int, float]] = collections.defaultdict(dict)
        self._sources: frozenset[int] = frozenset()
        self._spent: set[int] = set()  # Sources from which no edge leads on, forward or back.

    def widen(self, vertices: Iterable[int]) -> None:
        """Takes the limit off the edges that leave some vertices."""
        for vertex in vertices:
            self._widths[vertex] = math.inf
            self._spent.discard(vertex)

    def reached(self, sources: frozenset[int]) -> set[int]:
        """Returns the other vertices on the sources' side of the minimum cut nearest to them."""
        for source in self._sources - sources:
            self._withdraw(source)
        self._sources = sources
        while True:  # Each round but the last adds to a flow that is a bounded integer.
            seen: set[int] = set()
            if not sum(self._push(source, seen) for source in sources - self._spent):
                return seen

    def _withdraw(self, source: int) -> None:
        """Takes back all that a vertex sends beyond what it receives."""
        self._spent.discard(source)
        sent = sum(self._into[other].get(source, 0) for other in self._successors[source])
        pending = [(source, sent - sum(self._into[source].values()))]
        while pending:
            vertex, excess = pending.pop()
            for other in self._successors[vertex]:
                if amount := min(excess, self._into[other].get(vertex, 0)):
                    self._add(vertex, other, -amount)
                    pending.append((other, amount))
                    excess -= amount
            self._room[vertex] += excess

    def _push(self, source: int, seen: set[int]) -> float:
        """Sends what it can from a source, depth first, and returns how much that was.

        A vertex stays `seen` if it could not pass on all that it was offered.
        """
        path = []
        vertex, offered, edges = source, math.inf, self._edges(source)
        taken: float = 0
        while True:
            for other, width, forward in edges if taken < offered else ():
                if other not in seen and other not in self._sources:
                    seen.add(other)
                    path.append((vertex, offered, taken, edges, forward))
                    vertex, offered, edges = other, min(offered - taken, width), self._edges(other)
                    taken = min(offered, self._room[other])
                    self._room[other] -= taken
                    break
            else:
                if not path:
                    break
                if taken == offered:
                    seen.remove(vertex)
                other, amount = vertex, taken
                vertex, offered, taken, edges, forward = path.pop()
                if amount:
                    taken += amount
                    self._add(*((vertex, other, amount) if forward else (other, vertex, -amount)))
        if not any(self._edges(source)):
            self._spent.add(source)
        return taken

    def _edges(self, vertex: int) -> Iterator[tuple[int, float, bool]]:
        """Yields where more can flow, how much, and whether that is forward along an edge."""
        for other in self._successors[vertex]:
            if width := self._widths[vertex] - self._into[other].get(vertex, 0):
                yield other, width, True
        for other, amount in list(self._into[vertex].items()):
            yield other, amount, False

    def _add(self, tail: int, head: int, amount: float) -> None:
        if total := self._into[head].pop(tail, 0) + amount:
            self._into[head][tail] = total
