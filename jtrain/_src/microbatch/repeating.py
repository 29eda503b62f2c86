"""Writes out kernels of which some run again, such that XLA keeps to their order and buffers.

Left alone, it would merge a second run with the first, fuse across layers, and run early whatever
it can. Each `Wait` here forbids one of these.
"""

import dataclasses
from collections.abc import Container
from typing import Any

import jax.numpy as jnp
from jax import lax

from jtrain._src.cpu.ordering import after, unfused
from jtrain._src.microbatch.cuts import Piece
from jtrain._src.microbatch.graph import nbytes
from jtrain._src.microbatch.nodes import Kind, Node, Slot, Wait
from jtrain._src.microbatch.rules.cost import CONVOLUTIONS
from jtrain._src.microbatch.rules.factor import Run
from jtrain._src.microbatch.schedule import Loop
from jtrain._src.microbatch.search import FEW_BYTES

# A kernel that could run more than so many kernels before its turn is made to wait.
_EARLY = 4
# Fused into its readers, a kernel that reads so many times what it makes would hold too much.
_SHRINKING = 1.5


class Writer:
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
        elif node.op and node.op.name in CONVOLUTIONS:
            # An old operand's copy in another layout would be made at once, and held beside it.
            self._wait([s for s in reads if self._depths.get(s, depth) + _EARLY < depth], waited)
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
            self._fence([self._latest, *unread], firm=set(filter(is_sum, unread)))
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


def is_sum(slot: Slot) -> bool:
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
