"""Chooses which values a sequence of kernels drops, and when it computes them again.

It plays the sequence through in a given room. Whenever that is full, the value goes that costs the
least to make again for each byte and for each step of its absence. This is the rule of Kirisame et
al., Dynamic Tensor Rematerialization, 2021, with the future known. It needs no notion of a layer,
so skip connections are like anything else, and it nests as deep as the room requires.
"""

import bisect
import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jtrain._src.microbatch.memory import levels
from jtrain._src.microbatch.nodes import Slot

# A sequence that runs so many times as long as it first did is given up.
_HOPELESS = 16


@dataclasses.dataclass(eq=False)
class Kernel:
    """One step, with the buffers that it reads and makes.

    Attributes:
        work: What it costs to run.
        scratch: The bytes that it needs while it runs.
        repeatable: Whether it may run again.
        strict: Whether its operands must be those that were first computed, bit for bit.
        in_place: Whether it can write over an operand of its result's size.
    """

    reads: list[Slot]
    makes: list[Slot]
    work: float
    scratch: float = 0
    repeatable: bool = True
    strict: bool = False
    in_place: bool = False


def order(
    kernels: Sequence[Kernel], sizes: Mapping[Slot, float], room: float
) -> list[list[int]] | None:
    """Returns for each kernel those that run again just before it, or None if there is no way.

    `sizes` has the buffers that the kernels make. Others are arguments, and take no room.
    """

    def least(kernel: Kernel) -> float:
        ends = [sum(sizes.get(x, 0) for x in side) for side in (kernel.reads, kernel.makes)]
        return kernel.scratch + (max if kernel.in_place else sum)(ends)

    if any(least(kernel) > room for kernel in kernels):
        return None
    return _Play(kernels, sizes, room).run()


class _Play:
    def __init__(self, kernels: Sequence[Kernel], sizes: Mapping[Slot, float], room: float) -> None:
        self._kernels, self._sizes, self._room = kernels, sizes, room
        self._born = {x: index for index, kernel in enumerate(kernels) for x in kernel.makes}
        self._reads = [[x for x in kernel.reads if x in self._born] for kernel in kernels]
        self._uses: dict[Slot, list[int]] = {x: [] for x in self._born}
        for index, reads in enumerate(self._reads):
            for x in reads:
                self._uses[x].append(index)
        self._last = {x: max(uses, default=self._born[x]) for x, uses in self._uses.items()}
        self._peak_after = self._rises()
        self._useful = self._horizons()
        self._held: set[Slot] = set()
        self._wanted: collections.Counter[Slot] = collections.Counter()
        self._queue: list[tuple[float, int, Slot]] = []
        self._numbers = itertools.count()
        self._bytes, self._now = 0.0, 0

    def _rises(self) -> dict[int, int]:
        """Returns the peak that follows each repeatable kernel on the way up to one.

        Only these run again. On the way down lie cotangents, each made from all before it.
        """
        spans = [(self._born[x], last, self._sizes[x]) for x, last in self._last.items()]
        spans += [(index, index, kernel.scratch) for index, kernel in enumerate(self._kernels)]
        profile = levels(spans)
        rises: dict[int, int] = {}
        foot, top = 0, 0
        for index, level in enumerate([*profile, 0]):
            if profile[top] > self._room and level < self._room / 2:
                rises.update(dict.fromkeys(range(foot, top + 1), top))
                foot = top = min(index, len(profile) - 1)
            elif index < len(profile) and level > profile[top]:
                top = index
            elif index < len(profile) and level < profile[foot] and profile[top] <= self._room:
                foot = top = index if rises else foot
        return {index: top for index, top in rises.items() if self._kernels[index].repeatable}

    def _horizons(self) -> dict[Slot, int]:
        """Returns until when each buffer is read, or could serve to make one that is."""
        useful = dict(self._last)
        for index, top in sorted(self._peak_after.items(), reverse=True):
            made = (x for x in self._kernels[index].makes if self._sizes[x])
            waits = (self._last[x] if self._last[x] > top else useful[x] for x in made)
            until = max(waits, default=index)
            for x in self._reads[index]:
                useful[x] = max(useful[x], until)
        return useful

    def run(self) -> list[list[int]] | None:
        ending = collections.defaultdict(list)
        for x, until in self._useful.items():
            ending[until].append(x)
        allowance = _HOPELESS * sum(kernel.work for kernel in self._kernels)
        repeats = []
        for now, reads in enumerate(self._reads):
            self._now = now
            repeats.append(again := sorted(self._missing(reads)))
            self._wanted.update(x for index in [*again, self._now] for x in self._reads[index])
            allowance -= self._work(again)
            if allowance < 0 or not all(map(self._run_one, [*again, self._now])):
                return None
            for x in ending[self._now]:
                self._drop(x)
        return repeats

    def _run_one(self, index: int) -> bool:
        kernel, reads = self._kernels[index], self._reads[index]
        new = [x for x in kernel.makes if x not in self._held]
        nbytes = sum(self._sizes[x] for x in new)
        early = [x for x in reads if kernel.in_place and self._sizes[x] == nbytes]
        self._release(early, index)
        if not self._make_room(nbytes + kernel.scratch):
            return False
        self._held.update(new)
        self._bytes += nbytes
        self._release([x for x in reads if x not in early], index)
        self._offer(new, index)
        return True

    def _release(self, reads: list[Slot], index: int) -> None:
        self._wanted.subtract(reads)
        self._offer(reads, index)

    def _offer(self, buffers: Iterable[Slot], index: int) -> None:
        """Drops the buffers that are of no more use, and queues those that could be made again."""
        done = self._now if index == self._now else self._now - 1
        for x in buffers:
            if self._useful[x] <= done and not self._wanted[x]:
                self._drop(x)
            elif self._born[x] in self._peak_after and self._sizes[x]:
                heapq.heappush(self._queue, (0, next(self._numbers), x))

    def _drop(self, x: Slot) -> None:
        if x in self._held:
            self._held.remove(x)
            self._bytes -= self._sizes[x]

    def _make_room(self, nbytes: float) -> bool:
        """Prices rise as neighbours go, so one in the queue is looked at again before it counts."""
        priced: dict[Slot, float] = {}
        while self._bytes + nbytes > self._room:
            if not self._queue:
                return False
            queued, _, x = heapq.heappop(self._queue)
            if x not in self._held or self._wanted[x] or priced.get(x, 0) > queued:
                continue
            priced[x] = price = self._price(x)
            if price <= queued or (price < math.inf and not self._queue):
                self._drop(x)
            elif price < math.inf:
                heapq.heappush(self._queue, (price, next(self._numbers), x))
        return True

    def _price(self, x: Slot) -> float:
        """Returns the work to make a buffer and what hangs on it, for each byte and step saved."""
        uses = self._uses[x]
        coming = uses[bisect.bisect(uses, self._now) :]
        if any(self._kernels[index].strict for index in coming):
            return math.inf
        before = self._missing(self._reads[self._born[x]])
        absence = min(coming, default=self._useful[x]) - self._now
        work = self._work({self._born[x], *before, *self._hanging(x)})
        return work / (self._sizes[x] * max(absence, 1))

    def _work(self, indices: Iterable[int]) -> float:
        return sum(self._kernels[index].work for index in indices)

    def _missing(self, reads: list[Slot]) -> set[int]:
        """Returns the kernels that must run again for some buffers to be at hand."""

        def makers(buffers: list[Slot]) -> Iterator[int]:
            gone = (self._born[x] for x in buffers if x not in self._held and self._sizes[x])
            return (index for index in gone if index in self._peak_after)

        return _closure(makers(reads), lambda index: makers(self._reads[index]))

    def _hanging(self, x: Slot) -> set[int]:
        """Returns the kernels whose dropped results would be made from a buffer."""

        def is_gone(y: Slot) -> bool:
            return y not in self._held and self._useful[y] >= self._now

        def readers(buffers: Iterable[Slot]) -> Iterator[int]:
            past = (i for y in buffers for i in self._uses[y] if i < self._now)
            repeatable = (index for index in past if index in self._peak_after)
            return (i for i in repeatable if any(map(is_gone, self._kernels[i].makes)))

        return _closure(readers([x]), lambda i: readers(filter(is_gone, self._kernels[i].makes)))


def _closure(start: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(start)
    pending = list(found)
    while pending:
        pending += (new := set(following(pending.pop())) - found)
        found |= new
    return found
