"""Estimates of XLA's temporary memory, in bytes."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from jtrain._src.microbatch.costs import ways
from jtrain._src.microbatch.cuts import Piece
from jtrain._src.microbatch.fusion import fuse
from jtrain._src.microbatch.graph import WITH_BODIES, Graph, Op, bodies
from jtrain._src.microbatch.kernels import Array, Role, Step, Steps, programs, whole
from jtrain._src.microbatch.nodes import Kind, Node, Slot
from jtrain._src.microbatch.rules.cost import FREE
from jtrain._src.targets.cpu import CPU
from jtrain._src.targets.target import Habits

# The first and the last time at which some bytes are held.
Load = tuple[float, float, float]


class Peak:
    """The most bytes that some nodes hold at once, for any piece. `Steps` has the arguments."""

    def __init__(
        self, nodes: Sequence[Node], results: Iterable[Slot], habits: Habits, is_body: bool = True
    ) -> None:
        self._habits = habits
        found = Steps(nodes, results, habits, is_body)
        self._returned = found.returned
        kernels = fuse(found.steps, found.returned, habits)
        ends: dict[Array, float] = {array: step.time for step in kernels for array in step.sources}
        ends |= dict.fromkeys(self._returned, math.inf)
        self._spans: dict[Array, tuple[float, float]] = {
            array: (step.time, ends.get(array, step.time))
            for step in kernels
            for array in step.outputs
            if array.stored and (habits.shares_host_memory or not array.slot.value.on_host)
        }
        # XLA computes once, before the loop, what is the same in each turn.
        invariant = [array for array in self._spans if is_body and _is_invariant(array)]
        self._spans |= dict.fromkeys(invariant, (-1, math.inf))
        self.hoisted = {(array.slot, array.width) for array in invariant}
        self.stored = {array.slot for array in self._spans}
        self._reused = [(step.time, a) for step in kernels for a in self._overwritten(step)]
        self._busy = [step for step in kernels if step.node and step.role is not Role.FUSIBLE]
        self._bodies = {
            step: [Peak(body.nodes, body.outputs, habits) for body in programs(step.node)]
            for step in self._busy
            if step.node and step.name in WITH_BODIES
        }
        self.at = functools.cache(self._at)

    def _at(self, piece: Piece) -> float:
        size = size_in(piece)
        return highest(self.loads(piece, lambda slot, returned: 0 if returned else size(slot)))

    def loads(
        self,
        piece: Piece,
        size: Callable[[Slot, bool], float],
        inside: dict[Node, float] | None = None,
    ) -> list[Load]:
        """Lists what is held, by the `size` of each slot and the bytes `inside` some nodes."""
        sizes = {a: size(a.slot, a in self._returned) * a.width for a in self._spans}
        loads: list[Load] = [(*span, sizes[array]) for array, span in self._spans.items()]
        loads += [(time, time, -sizes[array]) for time, array in self._reused]
        for step in self._busy:
            given = inside.get(step.node) if inside and step.node else None
            scratch = self._scratch(step, piece) if given is None else given
            loads += [(step.time, step.time, scratch)] if scratch else []
        return loads

    def scratch(self, node: Node) -> float:
        """Returns the bytes that a whole node needs beside its operands and results."""
        step = self._running.get(node)
        return self._scratch(step, Piece(1)) if step else 0

    @functools.cached_property
    def _running(self) -> dict[Node | None, Step]:
        return {step.node: step for step in self._busy}

    def _overwritten(self, step: Step) -> list[Array]:
        """Returns the operands whose buffers a kernel's results take over."""
        if not step.in_place:
            return []
        room = collections.Counter(a.nbytes for a in step.outputs if a in self._spans)
        found = []
        for array in step.sources:
            # A gather's few elements are often wanted last, so it keeps its operand alive.
            if not self._habits.breadth_first and any(r.name == "gather" for r in array.readers):
                continue
            if room[array.nbytes] and self._spans.get(array, (0, None))[1] == step.time:
                room[array.nbytes] -= 1
                found.append(array)
        return found

    def _scratch(self, step: Step, piece: Piece) -> float:
        """Returns the bytes that a kernel needs while it runs, beside its operands and results."""
        node = step.node
        if node is None or node.op is None:
            return 0
        if step in self._bodies:
            peak = max(body.at(piece if node.bodies else Piece(1)) for body in self._bodies[step])
            if not node.bodies:  # A separable function's body is that of the whole call.
                peak *= min(piece.share(slot.form) for slot in node.inputs + node.outputs)
            # An inner `microbatch` is taken to do as it was asked.
            count, budget = node.op.params.get("request", (1, None))[:2]
            return min(peak / (count or 1), budget or math.inf)
        sizes = [_piece_bytes(node, a.slot, piece) * a.width for a in step.inputs + step.outputs]
        scratch = self._habits.scratch(node.op.eqn, sizes)
        if node.kind is Kind.PIECE and piece.layout.weights:
            gathered = (slot for slot in node.inputs + node.outputs if ways(slot, piece) > 1)
            return scratch + sum(slot.value.nbytes for slot in gathered)
        return scratch


def _is_invariant(array: Array) -> bool:
    """Says whether an array is a copy of a value that the loop was given whole."""
    step = array.maker
    if step is None or step.node is not None or array.slot.form is not None:
        return False
    return not any(source.maker for source in step.sources)


def _piece_bytes(node: Node, slot: Slot, piece: Piece) -> float:
    between = ways(slot, piece) if node.kind is Kind.WHOLE else 1
    return slot.value.nbytes * piece.share(slot.form) / between


def size_in(piece: Piece) -> Callable[[Slot], float]:
    share = functools.cache(piece.share)
    if not piece.layout.weights:
        return lambda slot: slot.value.nbytes * share(slot.form)
    return lambda slot: slot.value.nbytes * share(slot.form) / ways(slot, piece)


def inside(op: Op) -> float:
    """Returns about the bytes that the body of a whole loop or branch needs, on any target."""
    peaks = (Peak(body.nodes, body.outputs, CPU.habits) for body in map(whole, bodies(op)))
    return max((peak.at(Piece(1)) for peak in peaks), default=0)


def unfused(graph: Graph) -> float:
    """Returns the most bytes that a graph would hold if XLA fused nothing."""
    last = {value: time for time, op in enumerate(graph.ops) for value in op.inputs}
    loads: list[Load] = []
    for time, op in enumerate(graph.ops):
        loads += [(time, last.get(v, time), v.nbytes) for v in op.outputs if op.name not in FREE]
        loads += [(time, time, max(map(unfused, bodies(op)), default=0))]
    return highest(loads)


def levels(loads: Sequence[tuple[int, int, float]]) -> list[float]:
    """Returns the sum of the sizes that are held at each time, from 0 on."""
    changes = [0.0] * (max((last for _, last, _ in loads), default=0) + 2)
    for first, last, size in loads:
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


def highest(loads: Iterable[Load]) -> float:
    """Returns the greatest sum of the sizes whose spans overlap."""
    changes: dict[tuple[float, bool], float] = collections.defaultdict(float)
    for first, last, size in loads:
        changes[first, False] += size
        changes[last, True] -= size
    level = top = 0.0
    for moment in sorted(changes):
        level += changes[moment]
        top = max(top, level)
    return top
