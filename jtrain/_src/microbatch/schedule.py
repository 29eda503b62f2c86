"""Puts the nodes of a program into loops over the pieces."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from jtrain._src.microbatch import costs
from jtrain._src.microbatch.cuts import Cut, Fold, Piece
from jtrain._src.microbatch.kernels import is_narrow
from jtrain._src.microbatch.memory import Peak, highest, size_in
from jtrain._src.microbatch.nodes import Kind, Node, Program, Slot
from jtrain._src.microbatch.placing import placed
from jtrain._src.microbatch.storing import PRICES, Network
from jtrain._src.targets.cpu import CPU
from jtrain._src.targets.target import Cost, Habits, Target

# What a loop computes again is written out in it. The loops may grow by this factor, and by so many
# operations, since XLA's time grows with their length, and that with the square of the joins.
_GROWTH, _SHORT = 2, 20_000


@dataclasses.dataclass(eq=False)
class Loop:
    """One pass over the pieces.

    Attributes:
        nodes: What runs on each piece.
        loads: The slots that it reads from earlier loops.
        stores: The slots that it writes for later ones.
        joins: The joins that it completes.
        kept: All slots that are stored when it has ended.
    """

    nodes: list[Node]
    loads: list[Slot]
    stores: list[Slot]
    joins: list[Node]
    kept: list[Slot]

    @functools.cached_property
    def step(self) -> Node:
        """The loop as one step of the whole program."""
        own = {slot for node in self.nodes if node.kind is Kind.WHOLE for slot in node.outputs}
        read = ((node, slot) for node in self.nodes for slot in node.inputs if slot.form is None)
        inputs = {slot: None for node, slot in read if slot not in own or node.kind is Kind.TAKE}
        outputs = [*self.stores, *(join.outputs[0] for join in self.joins)]
        return Node(Kind.WHOLE, [*inputs, *self.loads], lambda: (), outputs=outputs)

    @functools.cached_property
    def results(self) -> list[Slot]:
        return list(dict.fromkeys([*self.stores, *(join.inputs[0] for join in self.joins)]))

    @functools.cached_property
    def overwritten(self) -> dict[Slot, Slot]:
        """For some stores, a load of the same type that no later loop reads, to write over."""
        spare = collections.defaultdict(list)
        for slot in self.loads:
            if slot not in self.kept and not slot.value.on_host:
                spare[slot.value.aval, slot.form].append(slot)
        like = ((slot, spare[slot.value.aval, slot.form]) for slot in self.stores)
        return {slot: loads.pop() for slot, loads in like if loads}

    def renamed(self, names: dict[Slot, Slot]) -> "Loop":
        """Returns the same loop with other slots in the place of some."""
        if all(old is new for old, new in names.items()):
            return self

        def slots(old: list[Slot]) -> list[Slot]:
            return [names.get(slot, slot) for slot in old]

        def nodes(old: list[Node]) -> list[Node]:
            replace = dataclasses.replace
            return [replace(n, inputs=slots(n.inputs), outputs=slots(n.outputs)) for n in old]

        loads, stores, kept = map(slots, (self.loads, self.stores, self.kept))
        return Loop(nodes(self.nodes), loads, stores, nodes(self.joins), kept)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Loops, and the nodes that run whole before each loop and after the last.

    `inner` has the schedules for the bodies of those nodes that are planned in place.
    """

    program: Program = dataclasses.field(compare=False)
    loops: tuple[Loop, ...]
    between: list[list[Node]] = dataclasses.field(compare=False)
    inner: tuple[tuple[Node, tuple["Schedule", ...]], ...] = ()

    @property
    def steps(self) -> list[Node]:
        """All that runs, in order, with each loop as one step."""
        steps: list[Node] = []
        for nodes, loop in zip(self.between, [*self.loops, None], strict=True):
            steps += [*nodes, loop.step] if loop else nodes
        return steps


@dataclasses.dataclass(frozen=True, eq=False)
class Refined(Schedule):
    """A schedule whose loops do not tell it apart. It equals no other."""

    __eq__, __hash__ = object.__eq__, object.__hash__


class Scheduler:
    """Finds which loop completes each join, and then schedules for any cap on stored bytes."""

    def __init__(self, program: Program, target: Target = CPU) -> None:
        self.program, self.target = program, target
        self._cost_of = functools.cache(costs.of_op)
        self._inner = {
            node: [Scheduler(body, target) for body in node.programs]
            for node in program.nodes
            if node.programs
        }
        self._order = {node: index for index, node in enumerate(program.nodes)}
        self._when = placed(program)
        joins = [node for node in program.nodes if node.kind is Kind.JOIN]
        self.passes = max((self._when[join] + 1 for join in joins), default=0)
        self._joins: list[list[Node]] = [[] for _ in range(self.passes)]
        self._between: list[list[Node]] = [[] for _ in range(self.passes + 1)]
        for node in program.nodes:
            if node.kind in (Kind.JOIN, Kind.WHOLE):
                stages = self._joins if node.kind is Kind.JOIN else self._between
                stages[self._when[node]].append(node)
        pieces = [node for node in program.nodes if node.kind in (Kind.PIECE, Kind.TAKE)]
        pinned = {
            slot
            for node in pieces
            for slot in node.outputs
            if slot.value in program.pinned and node.op and isinstance(slot.form, Cut)
        }
        self._network = Network(pieces, self.cost, target.rates, self._when, pinned)
        own = min(self._network.bytes, default=2**62)
        # The least that can be stored.
        self.finest: int = min([own, *(s.finest for each in self._inner.values() for s in each)])
        # Neighbouring caps share most of their loops.
        self.schedule, self._loop = functools.cache(self._schedule), functools.cache(self._build)
        self._peak, self.around = functools.cache(self._inside), functools.cache(self._around)
        self._turn = functools.cache(self._tally)
        # Loops that differ only in what waits beside them hold the same inside.
        self._peak_of = functools.cache(functools.partial(Peak, habits=target.habits))
        self.is_too_long = functools.cache(self._is_too_long)
        self._usual = self._whole_cost(self._between)

    def cost(self, node: Node) -> Cost:
        """Returns the cost of a node's whole operation, unless its bodies count for themselves."""
        return self._cost_of(node.op) if node.op and not node.programs else Cost()

    def _whole_cost(self, between: list[list[Node]]) -> Cost:
        return costs.total(self.cost(node) for nodes in between for node in nodes)

    def _once(self, schedule: Schedule) -> Cost:
        is_usual = schedule.between is self._between
        return self._usual if is_usual else self._whole_cost(schedule.between)

    def stored(self, schedule: Schedule) -> int:
        """Returns the most bytes that a schedule keeps from one loop to the next."""
        kept = (sum(slot.value.nbytes for slot in loop.kept) for loop in schedule.loops)
        inner = self._of_bodies(schedule, Scheduler.stored).values()
        return max([*kept, *map(max, inner)], default=0)

    def _of_bodies(
        self, schedule: Schedule, measure: Callable[..., Any], *args: Any
    ) -> dict[Node, list[Any]]:
        """Measures each body of the nodes that are planned in place."""
        return {
            node: [measure(*pair, *args) for pair in zip(self._inner[node], bodies, strict=True)]
            for node, bodies in schedule.inner
        }

    def _in_bodies(self, schedule: Schedule, measure: Callable[..., float], piece: Piece) -> float:
        """Adds up a cost over all steps of the nodes that are planned in place."""
        found = self._of_bodies(schedule, measure, piece)
        return sum(_over_steps(node, each) for node, each in found.items())

    @functools.cached_property
    def bare(self) -> Schedule:
        """The loops without all that they store or compute again. It serves only as a bound."""
        loops = [Loop([], [], [], joins, []) for joins in self._joins]
        for node in self.program.nodes:
            if node.kind in (Kind.PIECE, Kind.TAKE) and self._when[node] < self.passes:
                loops[self._when[node]].nodes.append(node)
        return Schedule(self.program, tuple(loops), self._between)

    def floor(self, piece: Piece) -> float:
        """Returns the bytes that are held whole between the loops, whatever those store."""
        held = functools.partial(held_between, piece, self.target.habits)
        loads = self.around(self.bare).loads(piece, held)
        return highest(load for load in loads if load[0] < load[1])

    def largest_join(self, piece: Piece) -> float:
        """Returns the bytes of one value that exists whole, however the rest is planned."""
        returned = set(self.program.outputs)
        joined = (join.outputs[0] for joins in self._joins for join in joins)
        sizes = (held_between(piece, self.target.habits, x, x in returned) for x in joined)
        return max(sizes, default=0)

    def _schedule(self, cap: float, lowest: int = 0) -> Schedule:
        loops = tuple(self._backwards(cap, lowest))[::-1]
        inner = [(node, tuple(s.schedule(cap) for s in each)) for node, each in self._inner.items()]
        return Schedule(self.program, loops, self._between, tuple(inner))

    def _is_too_long(self, cap: float, lowest: int = 0) -> bool:
        """Says whether a schedule would take too long to compile, without making all of it."""
        shortest = sum(len(loop.nodes) for loop in self.schedule(math.inf).loops)
        lengths = itertools.accumulate(len(loop.nodes) for loop in self._backwards(cap, lowest))
        return any(length > _GROWTH * shortest + _SHORT for length in lengths)

    def _backwards(self, cap: float, lowest: int) -> Iterator[Loop]:
        """Goes from the last loop to the first, since each must deliver what later ones load.

        A byte is stored only if that saves more work than the `lowest` of the `PRICES`.
        """
        network = self._network
        after: frozenset[int] = frozenset()
        price = 0
        for index in reversed(range(self.passes)):
            joined = network.nearest(join.inputs[0] for join in self._joins[index])
            price, before = self._within(cap, index, joined | after, lowest, price)
            yield (loop := self._loop(index, before, after))
            after = (before & after) | network.nearest(loop.loads)

    def _build(self, index: int, before: frozenset[int], after: frozenset[int]) -> Loop:
        """Returns the loop that leads from what is stored before it to what is stored after."""
        kept, stores, held = (
            [self._network.slots[number] for number in sorted(numbers)]
            for numbers in (after, after - before, before)
        )
        joins = self._joins[index]
        nodes, loads = self._ancestors([*(join.inputs[0] for join in joins), *stores], set(held))
        return Loop(nodes, loads, stores, joins, kept)

    def _within(
        self, cap: float, loop: int, targets: frozenset[int], lowest: int, guess: int
    ) -> tuple[int, frozenset[int]]:
        """Returns the lowest price at which a loop's loads fit the cap, and those loads."""
        low, high = (
            lowest if cap else len(PRICES) - 1,
            len(PRICES) - 1 if cap < math.inf else lowest,
        )
        probes = [guess + 1, guess - 1, guess]  # Neighbouring loops mostly agree.
        while low < high:
            probes = [probe for probe in probes if low <= probe < high]
            price = probes.pop() if probes else (low + high) // 2
            if self._network.size(self._network.loads(loop, targets, price)) <= cap:
                high = price
            else:
                low = price + 1
        return low, self._network.loads(loop, targets, low)

    def _ancestors(self, slots: list[Slot], held: set[Slot]) -> tuple[list[Node], list[Slot]]:
        """Returns the nodes that compute some slots from the held ones, and which they read."""
        nodes: set[Node] = set()
        loads: dict[Slot, None] = {}
        while slots:
            slot = slots.pop()
            if slot in held:
                loads[slot] = None
            elif slot.form is not None and slot.node and slot.node not in nodes:
                nodes.add(slot.node)
                slots += slot.node.inputs
        return sorted(nodes, key=self._order.__getitem__), list(loads)

    def total_work(self, schedule: Schedule, piece: Piece) -> float:
        """Returns the work of all devices together."""
        loops = sum(self.work_of(loop, piece) for loop in schedule.loops)
        inner = self._in_bodies(schedule, Scheduler.total_work, piece)
        return costs.work(self._once(schedule)) + inner + loops

    def work_of(self, loop: Loop, piece: Piece) -> float:
        return costs.work(self._turn(loop).share(piece)) * piece.count * piece.devices

    def seconds(self, schedule: Schedule, piece: Piece) -> float:
        """Returns the time that the target is likely to take."""
        turns = list(map(self._turn, schedule.loops))
        each = costs.total(turn.share(piece) + turn.overhead(piece) for turn in turns)
        once = costs.total(turn.ending(piece) for turn in turns) + self._once(schedule)
        return self._in_bodies(schedule, Scheduler.seconds, piece) + self.target.rates.seconds(
            once + each.repeated(piece.count), len(turns) * piece.count
        )

    def _tally(self, loop: Loop) -> costs.Turn:
        return costs.Turn(loop.nodes, self.cost, loop.results + loop.loads)

    def memory(self, schedule: Schedule, piece: Piece) -> int:
        """Returns the most temporary bytes that one device holds."""
        size, habits = size_in(piece), self.target.habits
        held = functools.partial(held_between, piece, habits)
        inside: dict[Node, float] = {}
        for node, each in self._of_bodies(schedule, Scheduler.memory, piece).items():
            # A step's results exist beside the carry that they replace.
            results = (sum(slot.value.nbytes for slot in body.outputs) for body in node.programs)
            inside[node] = max(map(operator.add, each, results))
        for loop, waiting in zip(schedule.loops, self._waiting(schedule), strict=True):
            saved = sum(held(slot, False) - 2 * size(slot) for slot in loop.overwritten)
            inside[loop.step] = (
                self._peak(loop).at(piece) + sum(size(s) * w for s, w in waiting) - saved
            )
            if habits.widens_loops:  # All of an array is widened, before a piece is read from it.
                taken = (node for node in loop.nodes if node.kind is Kind.TAKE)
                narrow = (node.inputs[0].value for node in taken if is_narrow(node.inputs[0]))
                inside[loop.step] += 2 * sum(value.nbytes for value in narrow) / piece.devices
        return math.ceil(highest(self.around(schedule).loads(piece, held, inside)))

    def inside(self, loop: Loop, piece: Piece) -> float:
        """Returns the most bytes that one turn of a loop holds."""
        return self._peak(loop).at(piece)

    def _waiting(self, schedule: Schedule) -> list[set[tuple[Slot, float]]]:
        """Lists for each loop the copies of weights that loops before and after it share."""
        own = [self._peak(loop).hoisted for loop in schedule.loops]
        before = itertools.accumulate(own, operator.or_)
        after = list(itertools.accumulate(own[::-1], operator.or_))[::-1]
        return [(a & b) - used for a, b, used in zip(before, after, own, strict=True)]

    def _inside(self, loop: Loop) -> Peak:
        return self._peak_of(tuple(loop.nodes), tuple(loop.results))

    def _around(self, schedule: Schedule) -> Peak:
        return Peak(schedule.steps, schedule.program.outputs, self.target.habits, is_body=False)


def _over_steps(node: Node, each: list[float]) -> float:
    """Returns the cost of an operation from those of its bodies. A `while` counts as one turn."""
    assert node.op
    return max(each) if node.op.name == "cond" else sum(each) * node.op.params.get("length", 1)


def held_between(piece: Piece, habits: Habits, slot: Slot, returned: bool) -> float:
    """Returns the temporary bytes of a value between the loops. A result has its own buffer."""
    form = slot.node.inputs[0].form if slot.node and slot.node.kind is Kind.JOIN else slot.form
    ways = costs.ways(slot, piece)
    nbytes = slot.value.nbytes / ways
    if isinstance(form, Fold):
        carried = slot.value.size * form.carrier(slot.value.dtype).itemsize / ways
        # A total is the result itself, unless it is wider or has yet to cross devices.
        return carried if carried > nbytes or not returned or piece.devices > 1 else 0
    if isinstance(form, Cut) and habits.widens_loops and is_narrow(slot):
        nbytes, returned = 2 * nbytes, False
    if isinstance(slot.form, Cut):
        return nbytes * piece.block(slot.form) / (slot.form.stop - slot.form.start)
    return 0 if returned else nbytes
