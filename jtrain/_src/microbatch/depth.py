"""Computes values again over depth: what `jax.checkpoint` does, placed by the budget.

The steps of a schedule, whole operations and loops over pieces alike, are the kernels among which
`evicting.py` chooses. Here they are made from a schedule, and a schedule from the choice.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from jtrain._src.core.text import format_bytes
from jtrain._src.microbatch import costs, evicting
from jtrain._src.microbatch.graph import alive, nbytes
from jtrain._src.microbatch.nodes import Node, Slot
from jtrain._src.microbatch.repeating import Writer, is_sum
from jtrain._src.microbatch.replaying import decides_inside, runs_once
from jtrain._src.microbatch.rules.cost import CONVOLUTIONS, EXPENSIVE, FUSED, PRODUCTS
from jtrain._src.microbatch.schedule import Refined, held_between
from jtrain._src.microbatch.search import MARGIN, Choice, Space

# The kernels' sizes only approach the estimate, so the room is corrected up to so many times.
_TRIES = 5
# An estimate within this share of the aim is near enough.
_NEAR = 0.95


class Depth:
    """The ways to run one choice again in part. The `space` is the one that it came from."""

    def __init__(self, space: Space, choice: Choice) -> None:
        assert choice.schedule
        self._space, self._count, self._program = space, choice.pieces, choice.schedule.program
        self._loops = {loop.step: loop for loop in choice.schedule.loops}
        self._piece = space.piece(choice.pieces)
        self._peak = space.scheduler.around(choice.schedule)
        steps = choice.schedule.steps
        self._exact = self._before_ties(steps)
        self._fused = {
            slot: node for node in steps if self._is_fused(node) for slot in node.outputs
        }
        self._nodes = [node for node in steps if not self._is_fused(node)]
        self._position = {node: index for index, node in enumerate(steps)}
        self._inlined = {node: self._fused_into(node) for node in self._nodes}
        self._kernels = list(map(self._kernel, self._nodes))
        readers = collections.Counter(slot for kernel in self._kernels for slot in kernel.reads)
        self._shared = {
            node
            for node, kernel in zip(self._nodes, self._kernels, strict=True)
            if (kernel.in_place or self._is_turned(node))
            and any(readers[s] > 1 and s.value.shape for s in node.outputs)
        }
        returned, habits = set(self._program.outputs), space.search.target.habits
        self._sizes = {
            slot: held_between(self._piece, habits, slot, slot in returned)
            for node in self._nodes
            for slot in node.outputs
        }

    def within(self, aim: int) -> Choice | None:
        """Returns the fastest way that it finds to need at most `aim`."""
        held = self._space.search.held
        wanted = room = aim / MARGIN - held
        found: list[Choice] = []
        failed = 0.0
        for _ in range(_TRIES):
            if (repeats := evicting.order(self._kernels, self._sizes, room)) is None:
                if room > wanted * MARGIN:
                    break
                failed, room = room, room * MARGIN**0.5
                continue
            choice = self._choice(repeats)
            found += [choice] if choice.needs <= aim else []
            if aim * _NEAR <= choice.needs <= aim:
                break
            corrected = room * wanted * _NEAR**0.5 / max(choice.memory - held, 1)
            room = max(corrected, (failed + room) / 2)
        return min(found, key=lambda choice: choice.seconds, default=None)

    # From a schedule to kernels.

    def _is_fused(self, node: Node) -> bool:
        """Says whether XLA surely computes an operation inside each kernel that reads it."""
        if node.op is None or node.op.name not in FUSED - EXPENSIVE or is_sum(node.outputs[0]):
            return False
        return not any(map(self._is_kept, node.outputs))

    def _is_turned(self, node: Node) -> bool:
        """Says whether XLA computes a convolution in another layout, and could keep both."""
        op, habits = node.op, self._space.search.target.habits
        return bool(op and op.name in CONVOLUTIONS and len(op.inputs) in habits.transposed(op.eqn))

    def _is_kept(self, slot: Slot) -> bool:
        pinned = slot.value in self._program.pinned
        return pinned or slot in self._peak.stored or slot in self._program.outputs

    def _fused_into(self, node: Node) -> list[Node]:
        found, pending = set(), list(node.inputs)
        while pending:
            if (maker := self._fused.get(pending.pop())) and maker not in found:
                found.add(maker)
                pending += maker.inputs
        return sorted(found, key=self._position.__getitem__)

    def _operations(self, node: Node) -> list[Node]:
        return self._loops[node].nodes if node in self._loops else [node]

    def _before_ties(self, steps: Sequence[Node]) -> set[Node]:
        """Returns the steps that lead to a comparison of an array with some of its own elements."""
        found, needed = set(), set[Slot]()
        for node in reversed(steps):
            made = (slot.value for own in self._operations(node) for slot in own.outputs)
            passes_on = not (node.op and node.op.name in PRODUCTS) and node not in self._loops
            if not self._program.eager.isdisjoint(made) or (
                passes_on and not needed.isdisjoint(node.outputs)
            ):
                found.add(node)
                needed.update(node.inputs)
        return found

    def _kernel(self, node: Node) -> evicting.Kernel:
        scheduler, own = self._space.scheduler, [*self._inlined[node], node]
        ops = [inner.op for inner in self._operations(node) if inner.op]
        hidden, once = any(map(decides_inside, ops)), any(map(runs_once, ops))
        made = [slot.value for inner in self._operations(node) for slot in inner.outputs]
        # No decision is looked for in a scalar, and keeping one costs nothing.
        pinned = not self._program.pinned.isdisjoint(made) or not any(v.shape for v in made)
        work = costs.work(costs.total(map(scheduler.cost, own)))
        if loop := self._loops.get(node):
            work += scheduler.work_of(loop, self._piece)
        return evicting.Kernel(
            reads=list({s: None for n in own for s in n.inputs if s not in self._fused}),
            makes=list(node.outputs),
            work=work,
            scratch=scheduler.inside(loop, self._piece) if loop else self._peak.scratch(node),
            repeatable=not (hidden or once or pinned),
            strict=hidden or not self._exact.isdisjoint(own),
            in_place=bool(node.op and node.op.name in FUSED),
        )

    # From the order of kernels to a schedule.

    def _choice(self, repeats: list[list[int]]) -> Choice:
        writer = Writer(self._loops, self._inlined, self._shared)
        repeated = {self._nodes[index] for again in repeats for index in again}
        for node, again in zip(self._nodes, repeats, strict=True):
            writer.repeat([self._nodes[index] for index in again])
            writer.first(node, is_last=node not in repeated)
        between: list[list[Node]] = [[]]
        loops = []
        program = dataclasses.replace(self._program, outputs=writer.now(self._program.outputs))
        for node in (steps := alive(writer.steps, program.outputs)):
            if loop := writer.loops.get(node):
                loops.append(loop)
                between.append([])
            else:
                between[-1].append(node)
        choice = self._space.measured(Refined(program, tuple(loops), between), self._count)
        return choice._replace(recomputed=_described(steps, writer.repeated))


def _described(steps: Iterable[Node], repeated: set[Node]) -> tuple[str, ...]:
    again = [node for node in steps if node in repeated]
    values = [slot.value for node in again for slot in node.outputs]
    if not (ops := [value.op for value in values if value.op]):
        return ()
    dearest = max(ops, key=lambda op: costs.work(costs.of_op(op)))
    return (
        f"{len(values)} values computed again, {format_bytes(nbytes(values))} in all, such as "
        f"{dearest.described()}",
    )
