"""Chooses, for one loop, which earlier values it loads and which it computes again.

At a price for each stored byte, the cheapest choice is a minimum cut between what the loop must
deliver and the function's inputs, as in PyTorch's partitioner for rematerialization.
"""

import functools
from collections.abc import Callable, Collection, Iterable

import numpy as np
from scipy.sparse import csgraph, csr_array

from jtrain._src.microbatch.costs import BYTE, work
from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.nodes import Kind, Node, Slot
from jtrain._src.targets.target import Cost, Rates

# The solver counts in 32 bits. All of the work is scaled to `_TOTAL`.
_TOTAL, _INFINITE = 2**28, 2**30
_SOURCE, _SINK = 0, 1
# A result is cheap if it takes no more work than writing it so many times.
_CHEAP = 3
# Operations for each byte.
PRICES = 2.0 ** np.arange(-2, 22)


class Network:
    """The values that are worth storing, and the work that leads from some of them to others.

    Args:
        nodes: The nodes that run on pieces, in order.
        cost: Gives the cost of each.
        rates: The target's, by which those costs are weighed.
        first: The loop in which each is first computed. Later loops can load its results.
        pinned: The slots that later loops must load.
    """

    def __init__(
        self,
        nodes: list[Node],
        cost: Callable[[Node], Cost],
        rates: Rates,
        first: dict[Node, int],
        pinned: set[Slot],
    ) -> None:
        self.slots: list[Slot] = []
        # Each slot's nearest candidates, by number, and the work since them.
        self._nearest: dict[Slot, frozenset[int]] = {}
        since: dict[Slot, float] = {}
        makers: list[tuple[frozenset[int], float, list[int]]] = []
        for node in nodes:
            inputs = [slot for slot in node.inputs if slot in since]
            nearest = frozenset().union(*(self._nearest[slot] for slot in inputs))
            total = rates.operations(cost(node)) + max((since[slot] for slot in inputs), default=0)
            made = []
            for slot in node.outputs:
                if slot in pinned or self._worth(slot, nearest, cost(node)):
                    made.append(len(self.slots))
                    self._nearest[slot], since[slot] = frozenset(made[-1:]), 0
                    self.slots.append(slot)
                else:
                    self._nearest[slot], since[slot] = nearest, total
            if made:
                makers.append((nearest, total, made))
        self.bytes = np.array([slot.value.nbytes for slot in self.slots], np.int64)
        self._first = np.array([first[slot.node] for slot in self.slots if slot.node], int)
        self._pinned = np.array([slot in pinned for slot in self.slots], bool)
        self._scale = _TOTAL / max(sum(total for _, total, _ in makers), 1)
        self._build(makers)
        self.loads = functools.cache(self._loads)

    def _worth(self, slot: Slot, nearest: frozenset[int], cost: Cost) -> bool:
        """A cheap result is not worth storing if what it is made from is no larger."""
        if not isinstance(slot.form, Cut) or (slot.node and slot.node.kind is Kind.TAKE):
            return False
        sources = sum(self.slots[number].value.nbytes for number in nearest)
        return work(cost) > _CHEAP * BYTE * slot.value.nbytes or sources > slot.value.nbytes

    def _build(self, makers: list[tuple[frozenset[int], float, list[int]]]) -> None:
        """A vertex on the source's side is a value that is needed, or a node that is computed."""
        count = len(self.slots)
        edges = [(_SOURCE, 2 + number, 0) for number in range(count)]
        vertices = list(enumerate(makers, 2 + count))
        edges += [(2 + number, vertex, 0) for vertex, maker in vertices for number in maker[2]]
        for vertex, (nearest, total, _) in vertices:
            edges.append((vertex, _SINK, max(1, round(total * self._scale))))
            edges += [(vertex, 2 + number, _INFINITE) for number in nearest]
        table = np.array(edges, np.int32).reshape(-1, 3)
        self._tails, self._heads, self._capacities = table.T.copy()
        self._size = 2 + count + len(makers)

    def nearest(self, slots: Iterable[Slot]) -> frozenset[int]:
        return frozenset().union(*(self._nearest[slot] for slot in slots))

    def size(self, numbers: Collection[int]) -> int:
        return int(self.bytes[list(numbers)].sum())

    def _loads(self, loop: int, targets: frozenset[int], price: int) -> frozenset[int]:
        """Returns what a loop loads to deliver its targets, at one of the `PRICES`."""
        count, loadable = len(self.slots), self._first < loop
        if not targets or not loadable.any():
            return frozenset()
        capacities = self._capacities.copy()
        capacities[list(targets)] = _INFINITE
        rent = np.clip(self.bytes * (PRICES[price] * self._scale), 1, _INFINITE)
        capacities[count : 2 * count] = np.where(loadable, rent * ~self._pinned, _INFINITE)
        graph = csr_array((capacities, (self._tails, self._heads)), (self._size, self._size))
        residual = graph - csgraph.maximum_flow(graph, _SOURCE, _SINK).flow
        residual.eliminate_zeros()
        reached = np.zeros(self._size, bool)
        reached[csgraph.breadth_first_order(residual, _SOURCE, return_predecessors=False)] = True
        computed = reached[self._heads[count : 2 * count]] & ~(self._pinned & loadable)
        needed = np.zeros(self._size, bool)
        needed[self._heads[2 * count :][reached[self._tails[2 * count :]]]] = True
        needed[[2 + number for number in targets]] = True
        return frozenset(np.flatnonzero(needed[2 : 2 + count] & ~computed).tolist())
