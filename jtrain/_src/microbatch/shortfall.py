"""Finds out whether a plan saves far less than its count of pieces promises, and why."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from jtrain._src.core.text import format_bytes
from jtrain._src.microbatch import memory
from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import Op, Value, bodies, nbytes
from jtrain._src.microbatch.nodes import Kind, Node, Slot
from jtrain._src.microbatch.rules import RULES, factors, foreign, pallas
from jtrain._src.microbatch.rules.cost import FREE, VIEWS
from jtrain._src.microbatch.rules.without import COMPILED, REASONS
from jtrain._src.microbatch.schedule import Schedule
from jtrain._src.microbatch.search import Choice, Search

# A warning comes if this part of the saving is lost. Later passes may keep twice as much, since
# that spares work.
_LOST = 1 / 4
# A loss of fewer bytes is told only if half of the saving is gone, and an operation runs whole.
_NOTICEABLE = 2**19
_BUDGET = "A budget, given as memory=, may find another axis."
_CHECK_AXES = "Check that in_axes names the batch, which by default is the last argument."


class _Cause(NamedTuple):
    """Why some bytes do not shrink with the pieces, and what the user can do."""

    reason: str
    advice: str
    runs_whole: bool = False
    weight: float = 1


def remedy(op: Op) -> str:
    """Says in a sentence how to let the pieces through an operation, or nothing."""
    if op.name == "random_bits":
        return "Only JAX's default generator, a partitionable threefry, can be drawn in pieces."
    if op.name == "jtrain_separable":
        if op.params["declared"].is_unchanged():
            return "It is declared separable along another axis only."
        return (
            "It is declared separable, but did something else when it was called again. Pass what "
            "it closes over as arguments."
        )
    if op.effectful or not _is_foreign(op):
        return ""
    return "If it treats the examples independently, declare that with jtrain.separable."


def _is_foreign(op: Op) -> bool:
    known = op.name in RULES or op.name in REASONS
    unread = op.name in (*foreign.RULES, *pallas.RULES, *COMPILED.split()) or not known
    return unread or any(_is_foreign(inner) for body in bodies(op) for inner in body.ops)


def size(op: Op, search: Search) -> float:
    """Returns the bytes that an operation needs if it runs whole."""
    sizes: list[float] = [value.nbytes for value in op.inputs + op.outputs]
    return sum(sizes) + memory.inside(op) + search.target.habits.scratch(op.eqn, sizes)


def warning(search: Search, choice: Choice, count: int, *, in_vain: bool) -> str | None:
    """Returns what to tell a user who asked for so many pieces, if much of the saving is lost.

    Weights and their gradients are no part of the saving, since no count makes them smaller.
    """
    if choice.schedule is None:
        return None
    causes: dict[_Cause, float] = collections.defaultdict(float)
    for found, held in _causes(search, choice.schedule):
        causes[found] += held
    share = 1 / ((choice.pieces if choice.schedule.loops else count) * search.devices)
    hoped, lost = search.peak * (1 - share), choice.memory - search.held - search.peak * share
    explained = sum(cause.weight * held for cause, held in causes.items())
    # What is held around an operation that runs whole is mostly held for its sake.
    cause = max(causes, key=lambda c: causes[c] * (1 + c.runs_whole), default=None)
    because = f", because {cause.reason}" if cause else ""
    if in_vain:
        loss = f"{because}. It runs all of it whole, as pieces would take more"
    elif cause and (
        (cause.runs_whole and lost > 2 * _LOST * hoped)
        or (lost > _NOTICEABLE and min(lost * cause.weight, explained) > _LOST * hoped)
    ):
        own, whole = (format_bytes(math.ceil(c.memory)) for c in (choice, search.whole))
        loss = f" ({own} against {whole} whole){because}"
    else:
        return None
    return (
        f"microbatch saves little memory here{loss}. The result is still right. "
        f"{cause.advice if cause else _CHECK_AXES} Print `.plan(...)` for details."
    )


def _causes(search: Search, schedule: Schedule) -> Iterator[tuple[_Cause, float]]:
    program = schedule.program
    uncut, returned = set(program.uncut), set(program.outputs)
    shared = (slot for slot, axis in zip(program.inputs, search.axes, strict=True) if axis is None)
    weights = {_lengths(slot.value) for slot in shared}

    def counts(slot: Slot) -> bool:
        return slot not in returned and _lengths(slot.value) not in weights

    for op in program.uncut:
        yield _whole(op), size(op, search)
    readers = {slot: node for node in reversed(program.nodes) for slot in node.inputs}
    for node in program.nodes:
        if node.kind is Kind.JOIN and counts(slot := node.outputs[0]):
            reader = readers.get(slot)
            if not (reader and reader.op in uncut):
                yield _joined(node, reader), slot.value.nbytes
        elif node.kind is Kind.WHOLE and node.op and node.op not in uncut:
            made = nbytes(slot.value for slot in node.outputs if counts(slot))
            if node.programs:
                held = nbytes(slot.value for slot in node.inputs if counts(slot))
                reason = f"{node.op} couples the examples at each step, so its arrays stay whole"
                yield _Cause(reason, _BUDGET, runs_whole=True), held + made
            elif made and node.op.name == "random_bits" and not factors(node.op):
                yield _whole(node.op), made
            elif made and node.op.name not in FREE:
                yield _Cause(f"the pieces do not reach {node.op}", _CHECK_AXES), made
    kept = max((loop.kept for loop in schedule.loops), key=_bytes, default=[])
    if kept:
        largest = max((slot.value for slot in kept), key=lambda value: value.nbytes)
        reason = f"later passes need values of all pieces, such as {_source(largest)}"
        advice = "Give a budget as memory=, which may spend more work to keep fewer."
        yield _Cause(reason, advice, weight=1 / 2), _bytes(kept) / search.devices


def _whole(op: Op) -> _Cause:
    advice = remedy(op) or "Apply it to something smaller, if you can."
    return _Cause(f"{op} runs whole", advice, runs_whole=True)


def _joined(join: Node, reader: Node | None) -> _Cause:
    slot = join.inputs[0]
    if isinstance(slot.form, Fold):
        return _Cause(f"each piece adds to all of {_source(slot.value)}", _BUDGET)
    user = f" by {reader.op}" if reader and reader.op else ""
    return _Cause(f"{_source(slot.value)} is needed whole{user}", _BUDGET)


def _source(value: Value) -> str:
    while value.op and value.op.name in VIEWS:
        value = value.op.inputs[0]
    return f"the result of {value.op}" if value.op else str(value)


def _bytes(slots: list[Slot]) -> int:
    return nbytes(slot.value for slot in slots)


def _lengths(value: Value) -> tuple[int, ...]:
    return tuple(sorted(length for length in value.shape if length > 1))
