"""Plans again those stretches of one schedule that exceed the memory left to them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jtrain._src.core.jaxprs import hoisted
from jtrain._src.microbatch import masks, memory
from jtrain._src.microbatch.cuts import Piece
from jtrain._src.microbatch.graph import Op, flatten
from jtrain._src.microbatch.nodes import Kind, Node, Slot
from jtrain._src.microbatch.rules.cost import VIEWS
from jtrain._src.microbatch.run import Devices
from jtrain._src.microbatch.schedule import Loop, Refined, held_between
from jtrain._src.microbatch.search import MARGIN, Choice, Search
from jtrain._src.microbatch.stretches import Stretch, is_control

# A loop of the user's is planned apart from its neighbours if its body takes this much of the aim.
_LARGE_BODY = 1 / 4
# A mask that takes this much of the aim is made inside the loops that are planned again.
_LARGE_MASK = 1 / 32


class Part(Protocol):
    """The choices for a stretch."""

    named: Search

    def fitting(self, aim: int) -> Choice | None: ...

    def leanest(self, count: None, slack: float) -> list[Choice]: ...


class Refinement:
    """One attempt to bring a choice within an aim.

    Args:
        search: The search that made the choice.
        choice: A choice with a schedule.
        aim: The budget that it may need.
        parts: Gives the `Part` for a program without constants, and for whether it is in a piece.
    """

    def __init__(
        self, search: Search, choice: Choice, aim: int, parts: Callable[[Any, bool], Part]
    ) -> None:
        assert choice.schedule
        self._search, self._choice, self._schedule = search, choice, choice.schedule
        self._aim, self._parts = aim, parts
        self._piece = dataclasses.replace(search.one, count=choice.pieces)
        self._habits = search.target.habits
        self._extra_work = self._extra_seconds = self._memory = 0.0

    def result(
        self, inside: Callable[[Loop, Piece], float] | None = None, replan_loops: bool = True
    ) -> Choice | None:
        """Returns the refined choice, or None. `inside` gives the bytes of a loop's turn."""
        unchanged = set(self._schedule.loops)
        if replan_loops:
            self._schedule = masks.in_the_loops(self._schedule, self._aim * _LARGE_MASK)
        # A loop with a small body is set apart only if nothing else divides the function.
        divisions = map(self._steps, (self._has_large_body, _is_scan))
        if (division := next(filter(_divides, divisions), None)) is None:
            return None
        stages, steps = zip(*division, strict=True)
        held = self._held(steps)
        if max(held) * MARGIN > self._aim:
            return None
        plans: dict[int, Any] = {}
        # The step with the least room is the likeliest to fail, which spares planning the others.
        for index in sorted(range(len(steps)), key=lambda i: -held[i] - self._given(steps[i])):
            step, beside = steps[index], held[index]
            if isinstance(step, Stretch):
                plans[index] = self._whole(step, beside)
            elif inside and step in unchanged and self._fits(beside + inside(step, self._piece)):
                plans[index] = step
            else:
                plans[index] = self._loop(step, beside) if replan_loops else None
            if plans[index] is None:
                return None
        loops: list[Loop] = []
        between: list[list[Node]] = [[] for _ in self._schedule.between]
        for index, stage in enumerate(stages):
            if isinstance(plans[index], Loop):
                loops.append(plans[index])
            else:
                between[stage] += plans[index]
        return self._choice._replace(
            schedule=Refined(self._schedule.program, tuple(loops), between),
            work=self._choice.work + self._extra_work / self._search.work,
            seconds=self._choice.seconds + self._extra_seconds,
            memory=math.ceil(self._memory),
        )

    def _has_large_body(self, op: Op) -> bool:
        return memory.inside(op) > self._aim * _LARGE_BODY

    def _steps(self, is_apart: Callable[[Op], bool]) -> list[tuple[int, Stretch | Loop]]:
        """Lists the loops and the whole stretches in their order, each with its stage."""

        def own_stretch(node: Node) -> Node | None:
            return node if node.op and is_control(node) and is_apart(node.op) else None

        groups: list[tuple[int, list[Node] | Loop]] = []
        for stage, nodes in enumerate(self._schedule.between):
            groups += [(stage, list(group)) for _, group in itertools.groupby(nodes, own_stretch)]
            groups += [(stage, loop) for loop in self._schedule.loops[stage : stage + 1]]
        steps: list[tuple[int, Stretch | Loop]] = []
        wanted = set(self._schedule.program.outputs)
        for stage, group in reversed(groups):
            step = group if isinstance(group, Loop) else Stretch.of(Kind.WHOLE, group, wanted)
            wanted.update(_ends(step).inputs)
            steps.append((stage, step))
        return steps[::-1]

    def _held(self, steps: Sequence[Stretch | Loop]) -> list[float]:
        """Returns for each step the bytes that are held beside it, its results included."""
        returned = set(map(_viewed, self._schedule.program.outputs))
        first: dict[Slot, int] = {}
        last: dict[Slot, int] = {}
        for index, step in enumerate(map(_ends, steps)):
            for slot in map(_viewed, step.outputs):
                first.setdefault(slot, index)
            last.update(dict.fromkeys(map(_viewed, step.inputs + step.outputs), index))
        changes = [float(self._search.held)] + [0.0] * len(steps)
        for slot in (slot for slot in first if slot.node):
            nbytes = held_between(self._piece, self._habits, slot, slot in returned)
            changes[first[slot]] += nbytes
            changes[last[slot] + 1] -= nbytes
        return list(itertools.accumulate(changes[:-1]))

    def _fits(self, nbytes: float) -> bool:
        if fits := nbytes * MARGIN <= self._aim:
            self._memory = max(self._memory, nbytes)
        return fits

    def _whole(self, stretch: Stretch, beside: float) -> list[Node] | None:
        peak = memory.Peak(stretch.nodes, stretch.outputs, self._habits, is_body=False)
        if self._fits(beside + peak.at(self._piece)):
            return stretch.nodes
        repeats = 1
        if stretch.has_bodies:
            op: Any = stretch.nodes[0].op
            repeats = op.params.get("length", 1)
            # A step's results exist beside the carry that they replace.
            graphs = map(flatten, stretch.programs(self._piece))
            beside += max(sum(value.nbytes for value in graph.outputs) for graph in graphs)
        node = self._replanned(stretch, beside, repeats)
        return None if node is None else [node]

    def _loop(self, loop: Loop, beside: float) -> Loop | None:
        takes = [node for node in loop.nodes if node.kind is Kind.TAKE]
        given = _body(loop), beside + self._given(loop), self._piece.count
        node = self._piece.layout.as_on_a_device(lambda: self._replanned(*given))
        return None if node is None else dataclasses.replace(loop, nodes=[*takes, node])

    def _given(self, step: Stretch | Loop) -> float:
        """Returns the bytes of a piece's operands and results, which a function holds at once."""
        if isinstance(step, Stretch):
            return 0
        stretch, size = _body(step), memory.size_in(self._piece)
        return sum(size(slot) for slot in stretch.inputs + stretch.outputs if slot.form)

    def _replanned(self, stretch: Stretch, beside: float, repeats: int) -> Node | None:
        left, in_piece = int(self._aim - beside * MARGIN), stretch.kind is Kind.PIECE
        if left <= 0 or not stretch.is_pure:
            return None
        choices = []
        for program in stretch.programs(self._piece):
            part = self._parts(hoisted(program)[0], in_piece)
            if (choice := part.fitting(left)) is None:
                return None
            choices.append(choice)
            everywhere = repeats * (self._piece.devices if in_piece else 1)
            self._memory = max(self._memory, beside + choice.memory)
            self._extra_work += (choice.work - 1) * part.named.work * everywhere
            self._extra_seconds += (choice.seconds - part.named.whole.seconds) * repeats
        return stretch.node(functools.partial(_planned, self._parts, in_piece, left), choices)


def _planned(
    parts: Callable[[Any, bool], Part], in_piece: bool, left: int, program: Any, *args: Any
) -> list[Any]:
    """Runs a stretch. Where it has just been traced, it may need a little more than was planned."""
    pure, consts = hoisted(program)
    part = parts(pure, in_piece)
    choice = part.fitting(left) or part.leanest(None, 1)[0]
    return choice.execute(pure, Devices(), *consts, *args)


def _is_scan(op: Op) -> bool:
    return op.name == "scan"


def _divides(steps: Sequence[tuple[int, Stretch | Loop]]) -> bool:
    """Says whether planning the steps would be anything but planning the same function again."""
    return len(steps) > 1 or any(isinstance(step, Loop) or step.has_bodies for _, step in steps)


def _body(loop: Loop) -> Stretch:
    nodes = [node for node in loop.nodes if node.kind is not Kind.TAKE]
    return Stretch.of(Kind.PIECE, nodes, set(loop.results))


def _ends(step: Stretch | Loop) -> Stretch | Node:
    return step.step if isinstance(step, Loop) else step


def _viewed(slot: Slot) -> Slot:
    """Returns the slot whose buffer a reshape or the like merely reads in another way."""
    while (node := slot.node) and node.kind is Kind.WHOLE and node.op and node.op.name in VIEWS:
        slot = node.inputs[node.outputs.index(slot)]
    return slot
