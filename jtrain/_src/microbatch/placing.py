"""Decides in which loop over the pieces each node first runs."""

import collections
import math
from collections.abc import Iterable

from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.nodes import Kind, Node, Program, Slot
from jtrain._src.microbatch.rules.cost import FREE, PRODUCTS

# A product shrinks if an operand is so many times as large as its result.
_SHRINKING = 16
_CHEAP = FREE | {"transpose", "convert_element_type"}


def placed(program: Program) -> dict[Node, int]:
    """Returns the loop that first runs each node, or before which it runs if it is whole.

    A join that a piece waits for comes as early as it can. Any other, such as a weight's gradient,
    rides with the first loop that computes its operands anyway.
    """
    nodes = program.nodes
    earliest = _forward(nodes, {})
    last = max((earliest[node] for node in nodes if node.kind is Kind.JOIN), default=0)
    awaited: set[Node | None] = set()
    due: dict[Node | None, float] = collections.defaultdict(lambda: math.inf)
    ordered = False  # Whether a later effect is awaited, and with it all earlier ones.
    for node in reversed(nodes):
        ordered |= node.effectful and node in awaited
        waits = node in awaited or (ordered and node.effectful)
        if node.kind is not Kind.WHOLE or waits:
            awaited.update(slot.node for slot in node.inputs if slot.form is None)
        urgent = node.kind is Kind.JOIN and (waits or earliest[node] == last)
        if urgent or any(slot.value in program.eager for slot in node.outputs):
            due[node] = earliest[node]
        for slot in node.inputs:
            if slot.form is not None:
                due[slot.node] = min(due[slot.node], due[node])
    when = _forward(nodes, {node: int(due[node]) for node in nodes if due[node] < math.inf})
    for node in filter(_shrinks, nodes):
        _hasten(node, when)
    return when


def _forward(nodes: Iterable[Node], fixed: dict[Node, int]) -> dict[Node, int]:
    """Runs each node as soon as its operands, the order of effects and `fixed` allow."""
    when: dict[Node, int] = {}
    effects = 0
    for node in nodes:
        makers = [slot.node for slot in node.inputs if slot.node]
        ready = max((when[maker] + (maker.kind is Kind.JOIN) for maker in makers), default=0)
        when[node] = max(ready, fixed.get(node, 0), effects * node.effectful)
        effects = when[node] if node.effectful else effects
    return when


def _shrinks(node: Node) -> bool:
    if not (node.op and node.op.name in PRODUCTS and isinstance(node.outputs[0].form, Cut)):
        return False
    return _largest(node).value.nbytes >= _SHRINKING * node.outputs[0].value.nbytes


def _largest(node: Node) -> Slot:
    return max(node.inputs, key=lambda slot: slot.value.nbytes)


def _hasten(product: Node, when: dict[Node, int]) -> None:
    """Lets a small result be made, and so stored, in the loop that has its large operand anyway.

    Else a later loop would compute all of attention's scores again, for the queries' gradient.
    """
    along = [product]

    def ready(slot: Slot) -> int:
        if (maker := slot.node) is None:
            return 0
        is_cheap = maker.kind is Kind.PIECE and maker.op and maker.op.name in _CHEAP
        if is_cheap or maker.kind is Kind.TAKE:
            along.append(maker)
            return max(map(ready, maker.inputs), default=0)
        return when[maker] + (maker.kind is Kind.JOIN)

    large = _largest(product)
    if large.form is not None and (loop := ready(large)) == max(map(ready, product.inputs)):
        when.update({node: min(when[node], loop) for node in along})
