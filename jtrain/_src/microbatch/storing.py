"""Chooses, for one loop, which earlier values it loads and which it computes again.

At a price for each stored byte, the cheapest choice is a minimum cut between what the loop must
deliver and the function's inputs, as in PyTorch's partitioner for rematerialization.
"""

import functools
import math
from collections.abc import Callable, Iterable

from jtrain._src.microbatch.costs import BYTE, work
from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.flow import Flow
from jtrain._src.microbatch.nodes import Kind, Node, Slot
from jtrain._src.targets.target import Cost, Rates

# A result is cheap if it takes no more work than writing it so many times.
_CHEAP = 3
# A chain of cheap results ends at this much, or each later loop would run all of it again.
_CHAIN = 32
# Operations for each byte.
PRICES = [2.0**exponent for exponent in range(-2, 22)]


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
                is_far = total > _CHAIN * rates.operations(Cost(moved=slot.value.nbytes))
                if slot in pinned or self._worth(slot, nearest, cost(node), is_far):
                    made.append(len(self.slots))
                    self._nearest[slot], since[slot] = frozenset(made[-1:]), 0
                    self.slots.append(slot)
                else:
                    self._nearest[slot], since[slot] = nearest, total
            if made:
                makers.append((nearest, total, made))
        self.bytes = [slot.value.nbytes for slot in self.slots]
        self._pinned = {number for number, slot in enumerate(self.slots) if slot in pinned}
        self._first = [first[slot.node] for slot in self.slots if slot.node]
        self._new: dict[int, list[int]] = {}  # What each loop is the first to compute.
        for number, loop in enumerate(self._first):
            self._new.setdefault(loop, []).append(number)
        # The vertices are the slots, and then the nodes that make them. A slot leads to its node,
        # at the cost of loading it. A node leads to what it reads, and drains its own work.
        self._made = [made for _, _, made in makers]
        vertices = enumerate(self._made, len(self.slots))
        self._successors = [[vertex] for vertex, made in vertices for _ in made]
        self._successors += [sorted(nearest, reverse=True) for nearest, _, _ in makers]
        self._drains = [0] * len(self.slots) + [max(round(total), 1) for _, total, _ in makers]
        self._flows: dict[int, tuple[int, Flow]] = {}
        self.loads = functools.cache(self._loads)

    def _worth(self, slot: Slot, nearest: frozenset[int], cost: Cost, is_far: bool) -> bool:
        """A cheap result is not worth storing if what it is made from is near, and no larger."""
        if not isinstance(slot.form, Cut) or (slot.node and slot.node.kind is Kind.TAKE):
            return False
        sources = sum(self.slots[number].value.nbytes for number in nearest)
        is_dear = is_far or work(cost) > _CHEAP * BYTE * slot.value.nbytes
        return is_dear or sources > slot.value.nbytes

    def nearest(self, slots: Iterable[Slot]) -> frozenset[int]:
        return frozenset().union(*(self._nearest[slot] for slot in slots))

    def size(self, numbers: Iterable[int]) -> int:
        return sum(map(self.bytes.__getitem__, numbers))

    def _loads(self, loop: int, targets: frozenset[int], price: int) -> frozenset[int]:
        """Returns what a loop loads to deliver its targets, at one of the `PRICES`.

        A vertex on the targets' side of the cut is a value that is needed, or a node that is run.
        """
        if not (targets and loop):
            return frozenset()
        count = len(self.slots)
        run = [vertex for vertex in self._flow(loop, price).reached(targets) if vertex >= count]
        made = {number for vertex in run for number in self._made[vertex - count]}
        computed = made - {n for n in made & self._pinned if self._first[n] < loop}
        return targets.union(*(self._successors[vertex] for vertex in run)) - computed

    def _flow(self, loop: int, price: int) -> Flow:
        """Returns the flow at a price, in which a loop can load only what earlier ones compute."""
        later, flow = self._flows.get(price, (0, None))
        if flow is None or later < loop:  # A new schedule starts from its last loop.
            rents = [max(int(nbytes * PRICES[price]), 1) for nbytes in self.bytes]
            widths = [0 if number in self._pinned else rent for number, rent in enumerate(rents)]
            flow = Flow(self._successors, widths + [math.inf] * len(self._made), self._drains)
            later = max(self._new, default=0) + 1
        for index in range(loop, later):
            flow.widen(self._new.get(index, ()))
        self._flows[price] = loop, flow
        return flow
