"""What operations and loops cost: in arithmetic, and in bytes that are moved and sent."""

import collections
from collections.abc import Callable, Iterable

from jtrain._src.microbatch.cuts import Cut, Fold, Form, Piece
from jtrain._src.microbatch.graph import Op, bodies
from jtrain._src.microbatch.nodes import Kind, Node, Slot
from jtrain._src.microbatch.rules.cost import cost_of
from jtrain._src.targets.target import Cost

# As work, a byte that goes through memory counts as so many operations, whatever the device.
BYTE = 2


def work(cost: Cost) -> float:
    return cost.arithmetic + BYTE * cost.moved


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def of_op(op: Op) -> Cost:
    """Returns the cost of the whole operation. A `while` counts as one turn."""
    each = [total(map(of_op, body.ops)) for body in bodies(op)]
    if not each:
        return cost_of(op)
    if op.name == "cond":
        return max(each, key=work)
    return total(each).repeated(op.params.get("length", 1))


class Turn:
    """The cost of one turn of a loop over pieces, for any count.

    Args:
        nodes: What runs on each piece.
        cost: Gives the cost of each node's whole operation.
        passed: The slots that the loop loads, stores or adds up.
    """

    def __init__(self, nodes: list[Node], cost: Callable[[Node], Cost], passed: list[Slot]) -> None:
        by_form: dict[Form, list[Cost]] = collections.defaultdict(list)
        for node in nodes:
            cuts = (s.form for s in node.outputs + node.inputs if isinstance(s.form, Cut))
            by_form[next(cuts, None)].append(cost(node))
        for slot in passed:
            by_form[slot.form].append(Cost(moved=slot.value.nbytes))
        self._by_form = {form: total(each) for form, each in by_form.items()}
        kernels = [node for node in nodes if cost(node).launches and node.kind is Kind.PIECE]
        self._weights = [slot for node in kernels for slot in node.inputs if slot.form is None]
        self._totals = [slot for slot in passed if isinstance(slot.form, Fold)]
        # A share is written, and then read along with the total that it is added to.
        self._reread = _nbytes(self._weights) + 3 * _nbytes(self._totals)

    def share(self, piece: Piece) -> Cost:
        """Returns a piece's share of the operations, and of what passes from loop to loop."""
        return total(cost.part(piece.share(form)) for form, cost in self._by_form.items())

    def overhead(self, piece: Piece) -> Cost:
        """Returns what every piece pays in full, however thin it is."""
        crossing = [*self._weights, *self._totals] if piece.layout.weights else []
        sent = sum(slot.value.nbytes * (1 - 1 / ways(slot, piece)) for slot in crossing)
        return Cost(moved=self._reread, sent=sent, launches=len(self._totals))

    def ending(self, piece: Piece) -> Cost:
        """Returns the cost of combining the devices' totals, around a ring, after the last turn."""
        whole = [slot for slot in self._totals if ways(slot, piece) == 1]
        return Cost(sent=2 * _nbytes(whole) * (1 - 1 / piece.devices))


def ways(slot: Slot, piece: Piece) -> int:
    """Returns how many devices share out a whole value or a total."""
    return piece.layout.ways(piece.parts(slot.value, slot.form)) if piece.layout.weights else 1


def _nbytes(slots: Iterable[Slot]) -> int:
    return sum(slot.value.nbytes for slot in slots)
