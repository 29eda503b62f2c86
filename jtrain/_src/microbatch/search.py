"""Searches counts of pieces and caps on stored bytes for the schedule that the user asked for."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jtrain._src.core.extend import core
from jtrain._src.microbatch import costs
from jtrain._src.microbatch.control import partition
from jtrain._src.microbatch.cuts import Cut, Piece
from jtrain._src.microbatch.graph import flatten
from jtrain._src.microbatch.kernels import whole
from jtrain._src.microbatch.memory import Peak, unfused
from jtrain._src.microbatch.run import Devices, run
from jtrain._src.microbatch.schedule import Schedule, Scheduler
from jtrain._src.microbatch.storing import PRICES
from jtrain._src.targets.target import Target

# A count alone buys the least memory that this much work can.
_MOST_WORK = 2.5
# A budget buys no more work than this.
_HOPELESS = 16
# XLA's temporaries mostly exceed the estimate by less than a sixth.
MARGIN = 1.2
# Choices that differ by less than this count as equal, and the simpler is taken.
_CLOSE = 1.05
# Each cap is this fraction of the one before. With very many passes, fewer caps are tried.
_STEP, _DEEP_STEP = 0.85, 0.7
# Operations stay whole while they make less than one of these fractions of the whole peak.
_SMALL = 1 / 64, 1 / 4096
# With a count alone, they also make less than one of so many parts of a piece's share, or so few
# bytes that cutting them would only add totals.
_SLIVERS, FEW_BYTES = 32, 2**16
# A count alone spends no work to save this much of the whole peak, or one of so many parts of a
# piece's share if that is less.
_TRIFLE, _TRIFLES = 1 / 56, 3.5
# With a budget, whole operations make less than one of so many parts of it.
_BUDGET_PARTS = 16
# Where a budget chooses the count, a reshape should leave rows for so many pieces.
_LIKELY_COUNT = 16
# Before a budget is refused, at most so many of the leanest choices are compiled.
_RESORTS = 3
# With fewer loops than these, running one again drops nothing.
_FEW_PASSES = 4
# So many neighbours of a count are tried for one that divides the rows better.
_NEIGHBOURS = 256
# With more operations or passes than these, each partition or schedule takes about a second to
# make. So fewer are tried for the least memory.
_MANY_OPERATIONS, MANY_PASSES = 3000, 64
# With more passes than these, a partition is deep, and none of its parts is planned again.
_DEEP = 128


class Choice(NamedTuple):
    """A schedule, or None to run whole, with its count, relative work, time and bytes.

    The bytes are `exact` if XLA has counted them, and else an estimate. A choice that does not
    cut the named axis shares out no rows, and runs on the devices that are set `apart` for it.
    """

    schedule: Schedule | None
    pieces: int
    work: float
    seconds: float
    memory: int
    exact: bool = False
    apart: Devices | None = None
    recomputed: tuple[str, ...] = ()

    @property
    def needs(self) -> int:
        """The least budget that it fits, or is likely to."""
        return self.memory if self.exact else math.ceil(self.memory * MARGIN)

    def execute(self, jaxpr: Any, devices: Devices, *args: Any) -> list[Any]:
        """Returns the results of the function that it was chosen for."""
        if self.schedule is None:
            return core.jaxpr_as_fun(jaxpr)(*args)
        return run(self.schedule, self.pieces, self.apart or devices, *args)


class Search:
    """The choices for one function, with one axis of some inputs cut, on the devices of `one`."""

    def __init__(
        self,
        jaxpr: Any,
        axes: Sequence[int | None],
        target: Target,
        one: Piece,
        held: int,
        unrolls: bool = True,
    ) -> None:
        self.jaxpr, self.axes, self.target, self.one, self.held = jaxpr, axes, target, one, held
        self.devices, self._unrolls = one.devices, unrolls
        graph = flatten(jaxpr)
        program, cost = whole(graph), costs.total(map(costs.of_op, graph.ops))
        self.largest = max((v.nbytes for op in graph.ops for v in op.outputs), default=0)
        self.work, self.is_long = costs.work(cost) or 1, len(graph.ops) > _MANY_OPERATIONS
        self.peak = Peak(program.nodes, program.outputs, target.habits, False).at(Piece(1))
        seconds = target.rates.seconds(cost)
        self.whole = Choice(None, 1, 1.0, seconds, math.ceil(self.peak) + held)
        self.space = functools.cache(self._space)

    @functools.cached_property
    def unfused(self) -> float:
        """The bytes of the whole function, with no trust in what XLA will fuse."""
        return unfused(flatten(self.jaxpr))

    def counted(self, count: int) -> Choice:
        """Returns the choice for a count alone."""
        if self.devices == count == 1:
            return self.whole
        share = 1 / (count * self.devices)
        trifle = min(_TRIFLE / self.devices, share / _TRIFLES)
        small = min(max(share / _SLIVERS, FEW_BYTES / max(self.peak, 1)), _SMALL[0], share / 4)
        return self.space(small, count).leanest(trifle * self.peak)

    def fastest(
        self, count: int | None, memory: int, aim: int, limit: float = math.inf
    ) -> Choice | None:
        """Returns the fastest choice in pieces that needs at most `aim` of a budget, or None.

        It gives up on choices that take more seconds than a `limit`.
        """
        if count == self.devices == 1:
            return None
        # Cutting small values too is a last resort, so it is not tried against a rival.
        smalls = _SMALL if limit == math.inf else _SMALL[:1]
        choices = (self.beside(memory, count, small).cheapest(aim, limit) for small in smalls)
        return next(filter(None, choices), None)

    def leanest(self, count: int | None, slack: float) -> list[Choice]:
        """Returns a few choices, of which XLA is likely to give one the least memory of all.

        Their estimates are within a factor of `slack` of the least, which comes first.
        """
        if count == self.devices == 1:
            return [self.whole]
        if self.is_long or self.space(_SMALL[0], count).scheduler.passes > MANY_PASSES:
            found = [self.space(_SMALL[-1], count).lowest(), self.whole]
            return [min(found, key=lambda choice: choice.memory)]
        coarse = self.space(_SMALL[0], count)
        space = self.beside(coarse.least().memory, count, _SMALL[-1])
        best = min(coarse.least(), space.least(), key=lambda choice: choice.memory)
        # Thicker pieces may get better layouts and fusions, and a count alone must not do better.
        alone = (self.counted(n) for n in dict.fromkeys(space.counts[:-6:-2]))
        choices = sorted([best, *alone], key=lambda choice: choice.memory)
        distinct = list({(c.pieces, c.memory): c for c in choices}.values())[:_RESORTS]
        near = [c for c in [*distinct, self.whole] if c.memory <= choices[0].memory * slack]
        return sorted(near, key=lambda choice: choice.memory)

    def beside(self, memory: int, count: int | None, small: float = _SMALL[0]) -> "Space":
        """What is small beside the whole function may still be large beside the budget."""
        part = memory * self.devices / (_BUDGET_PARTS * max(self.peak, 1))
        return self.space(min(small, part), count)

    def _space(self, small: float, count: int | None) -> "Space":
        pieces = (count or _LIKELY_COUNT) * self.devices
        program = partition(self.jaxpr, self.axes, self.peak * small, pieces, self._unrolls)
        return Space(self, Scheduler(program, self.target), count)

    def frontier(self, count: int | None) -> list[Choice]:
        """Returns the choices that no other beats in both memory and work, the leanest first."""
        space = self.space(_SMALL[0], count)
        choices = space.choices(space.counts)
        best: list[Choice] = []
        for choice in sorted([self.whole, *choices], key=lambda c: (c.memory, c.work)):
            if not best or choice.work < best[-1].work:
                best.append(choice)
        return best


class Space:
    """The schedules of one partition. Lower caps cost more work, and so do higher counts."""

    def __init__(self, search: Search, scheduler: Scheduler, count: int | None) -> None:
        self.search, self.scheduler = search, scheduler
        forms = (slot.form for node in scheduler.program.every_node() for slot in node.outputs)
        rows = max((form.rows for form in forms if isinstance(form, Cut)), default=1)
        self.rows = -(-rows // search.devices)
        counts = [n for n in _counts(self.rows) if n > 1 or search.devices > 1]
        self.counts = [min(count, self.rows)] if count else counts or [1]
        self.is_deep = scheduler.passes > _DEEP
        self._choice = functools.cache(self.measured)

    @functools.cached_property
    def caps(self) -> list[float]:
        # XLA takes away a loop of one turn, and with it all that would be computed twice.
        if self.counts == [1]:
            return [math.inf]
        top = self.scheduler.stored(self.scheduler.schedule(math.inf))
        step = _DEEP_STEP if self.is_deep else _STEP
        steps = math.ceil(math.log(max(top / self.scheduler.finest, 1), 1 / step))
        return [math.inf, *(top * step**i for i in range(1, steps + 1)), *[0] * bool(top)]

    @functools.cached_property
    def floor(self) -> float:
        """The bytes that all of its choices hold at least."""
        return self.scheduler.floor(self.piece(self.counts[-1])) + self.search.held

    def piece(self, count: int) -> Piece:
        return dataclasses.replace(self.search.one, count=count)

    def at(self, cap: float, count: int) -> Choice:
        return self._choice(self.scheduler.schedule(cap), count)

    def measured(self, schedule: Schedule, count: int) -> Choice:
        piece = self.piece(count)
        work = self.scheduler.total_work(schedule, piece) / self.search.work
        floor = int(self.search.peak / piece.devices) if count == 1 and schedule.loops else 0
        nbytes = max(self.scheduler.memory(schedule, piece), floor) + self.search.held
        return Choice(schedule, count, work, self.scheduler.seconds(schedule, piece), nbytes)

    def _work(self, cap: float, count: int) -> float:
        """Returns the relative work, which is infinite for a schedule that is too long."""
        if self.scheduler.is_too_long(cap):
            return math.inf
        piece = Piece(count, self.search.devices)
        return self.scheduler.total_work(self.scheduler.schedule(cap), piece) / self.search.work

    def leanest(self, trifle: float) -> Choice:
        """Returns the least memory within the limit on work, or else the least work.

        Saving a `trifle` of bytes is not worth more work.
        """
        (count,) = self.counts
        caps = self.worthwhile(self.caps, count, _MOST_WORK) or self.caps[:1]
        least = min(self.at(cap, count).memory for cap in caps[-3:])

        def first_within(enough: float) -> Choice:
            first = bisect.bisect(caps, False, key=lambda cap: self.at(cap, count).memory <= enough)
            return self.at(caps[min(first, len(caps) - 1)], count)

        lean, roomy = first_within(least * _CLOSE), first_within(least + trifle)
        return roomy if roomy.work * _CLOSE < lean.work else lean

    def least(self) -> Choice:
        """Returns the least memory at any work that is not hopeless."""
        return min(self.choices(self.counts[-1:]), key=lambda choice: choice.memory)

    def lowest(self) -> Choice:
        """Guesses the least memory: the thinnest pieces, at the lowest cap that is not hopeless."""
        first = bisect.bisect(self.caps, False, lo=1, key=lambda c: self._work(c, 1) > _HOPELESS)
        return self.at(self.caps[first - 1], self.counts[-1])

    def worthwhile(self, caps: list[float], count: int, most: float) -> list[float]:
        """Returns the caps within a limit on work, without trying the lowest, which are slow."""
        low, high = 0, 1
        while high < len(caps) and self._work(caps[high], count) <= most:
            low, high = high, high + min(high, 4)
        high = min(high, len(caps))
        return caps[: bisect.bisect(caps, most, low, high, key=lambda c: self._work(c, count))]

    def cheapest(self, memory: int, limit: float = math.inf) -> Choice | None:
        """Returns the least time that fits, if anything does."""
        found: list[Choice] = []
        quickest = self.scheduler.seconds(self.scheduler.bare, self.piece(self.counts[0]))
        if self.floor * MARGIN > memory or quickest > limit:
            return None
        for cap in self._descending(memory * self.search.devices):
            if self._least_seconds(cap) > min([limit, *map(self._cost, found)]) * _CLOSE:
                break
            if self.at(cap, self.counts[-1]).needs <= memory:
                found += self._fewest(cap, memory)
        least = min(map(self._cost, found), default=0)
        close = [choice for choice in found if self._cost(choice) <= least * _CLOSE]
        # Pieces that do not divide the rows need masks, which are slow to compile.
        return min(
            close, key=lambda c: (self.rows % c.pieces > 0, c.pieces, c.seconds), default=None
        )

    def modest(self, nbytes: float) -> Choice | None:
        """Returns the least work at which no one loop passes on or holds more than so much."""
        scheduler = self.scheduler
        if scheduler.passes < _FEW_PASSES or self.counts == [1]:
            return None
        if scheduler.schedule(math.inf).inner:
            return None  # A body that is planned in place has its own loops, which stay there.

        def is_far_enough(price: int) -> bool:
            if scheduler.is_too_long(math.inf, price):
                return True
            own = (loop.loads + loop.stores for loop in scheduler.schedule(math.inf, price).loops)
            most = max(sum(slot.value.nbytes for slot in slots) for slots in own)
            return most <= nbytes * self.search.devices

        price = bisect.bisect(range(len(PRICES)), False, key=is_far_enough)
        if price == len(PRICES) or scheduler.is_too_long(math.inf, price):
            return None
        schedule = scheduler.schedule(math.inf, price)

        def holds_little(count: int) -> bool:
            return all(scheduler.inside(x, self.piece(count)) <= nbytes for x in schedule.loops)

        first = bisect.bisect(self.counts, False, key=holds_little)
        return self._choice(schedule, self.counts[min(first, len(self.counts) - 1)])

    def _least_seconds(self, cap: float) -> float:
        return self.scheduler.seconds(self.scheduler.schedule(cap), self.search.one)

    def _cost(self, choice: Choice) -> float:
        """Returns the time, and a little more for each halving of a piece that is too thin."""
        wanted = self.search.target.rates.fewest_rows * choice.pieces
        return choice.seconds * _CLOSE ** max(math.log2(wanted / self.rows), 0)

    def _fewest(self, cap: float, memory: int) -> list[Choice]:
        """Returns the first few counts that fit. One that divides the rows may take less work."""
        first = bisect.bisect(self.counts, False, key=lambda n: self.at(cap, n).needs <= memory)
        options = (self.at(cap, n) for n in self.counts[min(first, len(self.counts) - 1) :][:3])
        return [choice for choice in options if choice.needs <= memory]

    def _descending(self, highest: float = math.inf) -> Iterator[float]:
        """Yields the caps until a lower one would save next to nothing, or take far too long."""
        for cap in self.caps:
            if cap <= highest or cap == math.inf:
                if cap < math.inf and self._work(cap, 1) > _HOPELESS:
                    return
                yield cap
                if cap < (_CLOSE - 1) * self.at(cap, self.counts[-1]).memory * self.search.devices:
                    return

    def choices(self, counts: Sequence[int]) -> list[Choice]:
        return [self.at(cap, count) for cap in self._descending() for count in counts]


def _counts(rows: int) -> list[int]:
    """Returns counts that grow by about a third each, and divide the rows where one near does."""
    counts, divisors = {1, rows}, _divisors(rows)
    for step in range(1, math.ceil(math.log(rows, 4 / 3)) + 1):
        near = range(math.ceil((4 / 3) ** (step - 1)), min(math.ceil((4 / 3) ** step), rows))
        tried = [*(count for count in divisors if count in near), *near[:_NEIGHBOURS]]
        counts.update(sorted(tried, key=lambda count: -rows % count)[:1])
    return sorted(counts)


def _divisors(rows: int) -> list[int]:
    """Returns the divisors that small primes make, and what they leave, in order."""
    found, rest = {1}, rows
    for factor in range(2, _NEIGHBOURS):
        while rest % factor == 0:
            found, rest = found | {divisor * factor for divisor in found}, rest // factor
    return sorted(found | {rows // divisor for divisor in found})
