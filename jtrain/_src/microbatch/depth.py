"""Computes values again over depth: what `jax.checkpoint` does, placed by the budget.

The steps of a schedule, whole operations and loops over pieces alike, are the kernels among which
`evicting.py` chooses. Here they are made from a schedule, and a schedule from the choice.
"""

import collections
import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jtrain._src.core.text import format_bytes
from jtrain._src.cpu.ordering import after, unfused
from jtrain._src.microbatch import costs, evicting
from jtrain._src.microbatch.cuts import Piece
from jtrain._src.microbatch.graph import alive, nbytes
from jtrain._src.microbatch.nodes import Kind, Node, Slot, Wait
from jtrain._src.microbatch.replaying import decides_inside, runs_once
from jtrain._src.microbatch.rules.cost import EXPENSIVE, FUSED, PRODUCTS
from jtrain._src.microbatch.rules.factor import Run
from jtrain._src.microbatch.schedule import Loop, Refined, held_between
from jtrain._src.microbatch.search import FEW_BYTES, MARGIN, Choice, Space

# The kernels' sizes only approach the estimate, so the room is corrected up to so many times.
_TRIES = 5
# An estimate within this share of the aim is near enough.
_NEAR = 0.95
# A kernel that could run more than so many kernels before its turn is made to wait.
_EARLY = 4
# Fused into its readers, a kernel that reads so many times what it makes would hold too much.
_SHRINKING = 1.5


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
            if kernel.in_place and any(readers[s] > 1 and s.value.shape for s in node.outputs)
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
        if node.op is None or node.op.name not in FUSED - EXPENSIVE or _is_sum(node.outputs[0]):
            return False
        return not any(map(self._is_kept, node.outputs))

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
        writer = _Writer(self._loops, self._inlined, self._shared)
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


class _Writer:
    """Lists steps. One that runs again gets slots of its own, which later steps read."""

    def __init__(
        self, loops: dict[Node, Loop], inlined: dict[Node, list[Node]], shared: set[Node]
    ) -> None:
        self.steps: list[Node] = []
        self.loops, self._inlined, self._shared = dict(loops), inlined, shared
        self.repeated: set[Node] = set()
        self._current: dict[Slot, Slot] = {}
        self._fused: dict[tuple[Any, ...], list[Slot]] = {}
        self._depths: dict[Slot, int] = {}
        self._latest: Slot | None = None
        self._deepest = self._turning_depth = 0
        # Results that nothing has read yet. XLA could put off their kernels, and hold the operands.
        self._unread: dict[Slot, None] = {}

    def first(self, node: Node, is_last: bool) -> None:
        """Adds a kernel's first run."""
        reads, waited = self._reads(node), dict[Slot, Slot]()
        depth = 1 + max((self._depths.get(slot, 0) for slot in reads), default=0)
        # What makes much from little, such as random bits, would be made for all layers at once.
        made, read = _ends(node, reads)
        if depth + _EARLY < self._deepest and node not in self.loops and made > read + FEW_BYTES:
            self._wait(reads, waited)
        self._kernel(node, waited, node.outputs)
        for slot in reads:
            self._unread.pop(slot, None)
        self._unread.update(dict.fromkeys(filter(_can_be_awaited, node.outputs if is_last else ())))
        self._depths.update(dict.fromkeys(node.outputs, depth))
        self._deepest = max(self._deepest, depth)
        # What needs stored values alone could run long before, so nothing may wait for it.
        if depth >= (self._turning_depth or self._deepest):
            self._latest = next(filter(_can_be_awaited, node.outputs), self._latest)

    def repeat(self, nodes: list[Node]) -> None:
        """Adds kernels that run again. They wait, or XLA would merge them with their first runs."""
        if not nodes:
            return
        self._turning_depth = self._turning_depth or self._deepest
        unread, self._unread = list(self._unread), {}
        if self._latest and unread:
            self._fence([self._latest, *unread], firm=set(filter(_is_sum, unread)))
        fresh: set[Slot] = set()
        waited: dict[Slot, Slot] = {}
        for node in nodes:
            if node not in self.loops:  # Each loop waits for the one before.
                self._wait([slot for slot in self._reads(node) if slot not in fresh], waited)
            outputs = list(map(_another, node.outputs))
            self.repeated.add(self._kernel(node, waited, outputs))
            fresh.update(node.outputs)
        self._fence([*filter(_can_be_awaited, nodes[-1].outputs), *unread] if unread else [])

    def _reads(self, node: Node) -> list[Slot]:
        own = [*self._inlined[node], node]
        made = {slot for inner in own for slot in inner.outputs}
        return list({slot: None for inner in own for slot in inner.inputs if slot not in made})

    def _fence(self, slots: list[Slot], firm: Container[Slot] = ()) -> None:
        """Lets the readers of each slot wait for all. XLA heeds only those that are handed on.

        The `firm` ones get a buffer even where barriers do not hold, at the price of a copy.
        """
        slots = [slot for slot in dict.fromkeys(slots) if _can_wait(slot, slots[0])]

        def run(_: Piece, *xs: Any) -> Any:
            pairs = zip(slots, xs, strict=True)
            return lax.optimization_barrier([unfused(x) if s in firm else x for s, x in pairs])

        self._current.update(self._handed(slots, [], run) if slots else {})

    def _wait(self, slots: list[Slot], waited: dict[Slot, Slot]) -> None:
        if (latest := self._latest) is None:
            return
        if slots := [s for s in slots if s not in waited and _can_wait(s, latest)]:
            waited.update(self._handed(slots, [latest], lambda _, *xs: after([*xs[:-1]], xs[-1])))

    def _handed(self, slots: list[Slot], awaited: list[Slot], run: Run) -> dict[Slot, Slot]:
        self.steps.append(node := Wait(Kind.WHOLE, self.now(slots + awaited), run))
        node.outputs = [Slot(slot.value, None, node) for slot in slots]
        return dict(zip(slots, node.outputs, strict=True))

    def now(self, slots: list[Slot]) -> list[Slot]:
        return [self._current.get(slot, slot) for slot in slots]

    def _kernel(self, node: Node, waited: dict[Slot, Slot], outputs: list[Slot]) -> Node:
        """Adds one run of a kernel. XLA must read its shared results, and not fuse it again."""
        added = self._add(node, self._operands(node, waited), outputs)
        self._current.update(zip(node.outputs, outputs, strict=True))
        if node in self._shared:
            made, read = _ends(node, self._reads(node))
            self._fence(node.outputs, firm=node.outputs if made * _SHRINKING <= read else ())
        return added

    def _operands(self, node: Node, waited: dict[Slot, Slot]) -> list[Slot]:
        """Adds the operations that are fused into a kernel, and returns what it reads."""
        local: dict[Slot, Slot] = {}

        def now(slots: list[Slot]) -> list[Slot]:
            return [local.get(s) or waited.get(s) or self._current.get(s, s) for s in slots]

        for inner in self._inlined[node]:
            if (key := (inner, *(inputs := now(inner.inputs)))) not in self._fused:
                self._fused[key] = list(map(_another, inner.outputs))
                self._add(inner, inputs, self._fused[key])
            local.update(zip(inner.outputs, self._fused[key], strict=True))
        return now(node.inputs)

    def _add(self, node: Node, inputs: list[Slot], outputs: list[Slot]) -> Node:
        if loop := self.loops.get(node):
            loop = loop.renamed(
                dict(zip(node.inputs + node.outputs, inputs + outputs, strict=True))
            )
            node = loop.step
            self.loops[node] = loop
        else:
            node = dataclasses.replace(node, inputs=inputs, outputs=outputs)
        self.steps.append(node)
        return node


def _another(slot: Slot) -> Slot:
    return dataclasses.replace(slot)


def _ends(node: Node, reads: list[Slot]) -> tuple[int, int]:
    """Returns the bytes that a kernel makes, and those that it reads beside the arguments."""
    return nbytes(s.value for s in node.outputs), nbytes(s.value for s in reads if s.value.op)


def _is_sum(slot: Slot) -> bool:
    """The gradient of a weight that layers share is a long sum. Fused, it holds all its terms."""
    return bool(slot.value.shape and slot.value.op and slot.value.op.name == "add_any")


def _can_be_awaited(slot: Slot) -> bool:
    value = slot.value
    is_number = bool(value.nbytes) and jnp.issubdtype(value.dtype, jnp.number)
    return is_number and slot.form is None and not value.on_host


def _can_wait(slot: Slot, other: Slot) -> bool:
    """Waiting must leave a constant known to XLA, and a type as it is."""
    value = slot.value
    if not value.nbytes or value.on_host or (value.constant is not None and not value.shape):
        return False
    return value.aval.manual_axis_type == other.value.aval.manual_axis_type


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
