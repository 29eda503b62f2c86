"""A choice as a tree of lines: what is cut or computed again, where, and what that holds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jtrain._src.core.text import format_bytes
from jtrain._src.microbatch.cuts import Cut, Fold
from jtrain._src.microbatch.graph import Graph, Value, bodies
from jtrain._src.microbatch.nodes import Kind, Node, Slot
from jtrain._src.microbatch.rules.cost import FREE
from jtrain._src.microbatch.schedule import Loop, Schedule
from jtrain._src.microbatch.search import Choice
from jtrain._src.microbatch.stretches import Replanned

# Of more lines than these under one, the rest are only counted.
_SHOWN = 8
# A refusal names so many values.
_NAMED = 3


class _Line(NamedTuple):
    text: str
    children: Sequence["_Line"] = ()


def outline(choice: Choice) -> list[str]:
    return list(_drawn(_level(choice), ""))


def _drawn(lines: Sequence[_Line], indent: str) -> Iterator[str]:
    if len(lines) > _SHOWN + 1:
        lines = [*lines[:_SHOWN], _Line(f"and {len(lines) - _SHOWN} more")]
    for number, (text, children) in enumerate(lines, 1):
        branch, stem = ("└─ ", "   ") if number == len(lines) else ("├─ ", "│  ")
        yield indent + branch + text
        yield from _drawn(children, indent + stem)


def _level(choice: Choice) -> list[_Line]:
    if (schedule := choice.schedule) is None:
        return []
    lines = list(map(_Line, [*choice.recomputed, *schedule.program.recomputed]))
    inner = dict(schedule.inner)
    for index, nodes in enumerate(schedule.between):
        lines += _parts(nodes)
        lines += [_in_place(node, inner[node], choice) for node in nodes if node in inner]
        lines += [_pass(loop, choice.pieces) for loop in schedule.loops[index : index + 1]]
    return lines


def _in_place(node: Node, bodies: Sequence[Schedule], choice: Choice) -> _Line:
    assert node.op
    each = (choice._replace(schedule=body, recomputed=()) for body in bodies)
    return _Line(f"in {node.op.described()}", [line for inner in each for line in _level(inner)])


def _parts(nodes: Iterable[Node]) -> list[_Line]:
    lines = []
    for node in nodes:
        inside = (
            [line for c in node.choices for line in _level(c)]
            if isinstance(node, Replanned)
            else []
        )
        lines += [_Line(f"in {node.op.described()}", inside)] if inside and node.op else inside
    return lines


def _pass(loop: Loop, pieces: int) -> _Line:
    joined = [join.inputs[0] for join in loop.joins]
    holdings = {
        "adds up": [slot for slot in joined if isinstance(slot.form, Fold)],
        "stacks": [slot for slot in joined if not isinstance(slot.form, Fold)],
        "keeps": loop.kept,
    }
    held = [f"{verb} {_summary(slots)}" for verb, slots in holdings.items() if slots]
    cut = [slot for slot in _slots(loop.nodes) if isinstance(slot.form, Cut)] or joined
    largest = max(cut, key=lambda slot: (_is_made(slot.value), slot.value.nbytes))
    along = f" along axis {largest.form.axis}" if isinstance(largest.form, Cut) else ""
    source = largest.value.op.described() if largest.value.op else largest.value
    text = f"{pieces} piece{'s' * (pieces > 1)}{along}: {source}"
    return _Line(text, [_Line("; ".join(held)), *_parts(loop.nodes)])


def _slots(nodes: Iterable[Node]) -> Iterator[Slot]:
    for node in nodes:
        yield from node.outputs
        yield from _slots(node.nodes if isinstance(node, Replanned) else ())


def _is_made(value: Value) -> bool:
    return value.op is not None and value.op.name not in FREE


def _summary(slots: Iterable[Slot]) -> str:
    values = sorted((slot.value for slot in slots), key=lambda value: -value.nbytes)
    more = f" and {len(values) - 1} more" if len(values) > 1 else ""
    return f"{values[0]}{more} ({format_bytes(sum(value.nbytes for value in values))})"


def largest_held(choice: Choice, graph: Graph) -> list[str]:
    """Names the largest values that a choice for a graph holds whole."""
    values = sorted(
        set(filter(_is_made, _whole(choice, graph))), key=lambda v: (-v.nbytes, str(v.op))
    )
    return [f"{format_bytes(value.nbytes)}: {value.op}" for value in values[:_NAMED]]


def _whole(choice: Choice, graph: Graph | None) -> Iterator[Value]:
    if (schedule := choice.schedule) is None:
        for op in graph.ops if graph else ():
            yield from op.outputs
            yield from (value for body in bodies(op) for value in _whole(choice, body))
        return
    returned = set(schedule.program.outputs)
    steps: list[Any] = [*(loop.step for loop in schedule.loops)]
    steps += [node for nodes in schedule.between for node in nodes]
    for node in [*steps, *(node for loop in schedule.loops for node in loop.nodes)]:
        if node.kind is Kind.WHOLE:
            # A result has its own buffer, unless it is a total that is carried in a wider one.
            kept = (s for s in node.outputs if s not in returned or _is_widened(s))
            yield from (slot.value for slot in kept)
        for inner in node.choices if isinstance(node, Replanned) else ():
            yield from _whole(inner, None)


def _is_widened(slot: Slot) -> bool:
    form = slot.node.inputs[0].form if slot.node and slot.node.kind is Kind.JOIN else None
    return isinstance(form, Fold) and form.carrier(slot.value.dtype) != slot.value.dtype
