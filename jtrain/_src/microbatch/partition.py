"""Follows the cut through a graph, and chooses for each operation how it runs.

An operation whose operand is cut runs on pieces if a rule lets it. An operand that it needs in
another form is joined, taken from the whole value, or derived: computed in that form from its own
operands, as a piece of a broadcast or of a dropout mask is.

A whole value can carry hints, which say how it would be cut. The batch starts so. Small operations
on it stay whole, such as the count of a batch's tokens, and so need no loop of their own.

A body that runs on a piece is partitioned in the same way. Its inputs come in pieces, nothing in it
is small, and a join costs infinitely much, so that one is made only where nothing else would do.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.microbatch import hints, memory
from jtrain._src.microbatch.cuts import Cut, Fold, Form, Piece, typed_as
from jtrain._src.microbatch.discrete import Decisions, constant_of, untie
from jtrain._src.microbatch.graph import Graph, Op, Value, alive, nbytes, trace
from jtrain._src.microbatch.nodes import Kind, Node, Program, Slot, Whole
from jtrain._src.microbatch.rules import Factor, factors
from jtrain._src.microbatch.rules.cost import PRODUCTS
from jtrain._src.microbatch.rules.factor import Run, Way
from jtrain._src.microbatch.rules.sums import summed
from jtrain._src.microbatch.rules.widening import carried
from jtrain._src.microbatch.softmax import Exponentials

_VIEWS = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "copy", "name"}
# A value is derived from so many operations back at most, and the cost of that is weighed over
# fewer, since each operation has several ways and the weighing tries them all.
_DERIVED, _WEIGHED = 100, 8
# Computing a byte again costs this much of holding it whole. It is above zero so that a short
# derivation beats a long one, and costs that differ by less count as equal.
_RECOMPUTING = 1 / 16
# In a deep network every layer is small beside the whole, but not all of them together. So
# operations that make more than this much of what is small share one allowance.
_SIZEABLE = 1 / 16
# The reduction of a softmax or a norm follows its operand within so many operations.
_LOOKAHEAD = 16
# XLA may copy a product's operand into another layout, so this much of it counts as held again.
_LAYOUT_COPY = 1 / 2
# Where a join is allowed, shares of a sum pass through these alone, which add no work to a piece.
_PASS_SHARES = {"add_any", "transpose", "reshape", "copy"}


class Settings(NamedTuple):
    """What stays the same throughout one partition.

    Attributes:
        small: The bytes that a chain of whole operations may make before it is cut.
        lengths: The lengths of the axes at which cutting starts.
        pieces: The count that the rows should allow.
        control: Handles an operation that has a body, or returns False.
        regroupings: Collects the requests of reshapes that part the rows.
        may_join: Whether the loop over pieces can end here. Inside a piece it cannot.
    """

    small: float
    lengths: tuple[int, ...]
    pieces: int
    control: Callable[["Partition", Op], bool]
    regroupings: list[hints.Regroup]
    may_join: bool = True


class Partition:
    """The nodes of one graph."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.nodes: list[Node] = []
        self.slots: dict[Value, dict[Form, Slot]] = {}
        self.hints: dict[Value, list[Cut]] = {}
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        self.stacks: dict[Value, list[Value]] = {}  # The slices of what an unrolled scan stacked.
        self.decisions = Decisions(self.users, self._ready)
        self._results: set[Value] = set()
        self._never_read_whole: set[Value] = set()  # These need not exist, if pieces are derived.
        self._from_data: set[Value] = set()
        self._uncut: set[Op] = set()
        self._chain_bytes: dict[Value, float] = {}  # What whole operations made on the way to each.
        self._sizeable_bytes = 0.0
        self._factors: dict[Op, list[Factor]] = {}

    def give(self, value: Value, form: Form) -> Slot:
        """Declares an input that comes in a form."""
        self.slots[value] = {form: Slot(value, form)}
        if form is not None:
            self._from_data.add(value)
            self.decisions.drifting.add(value)
        return self.native(value)

    def hint(self, value: Value, cut: Cut | None) -> Slot:
        """Declares how a whole value would be cut, if at all."""
        self.hints[value] = [cut] if cut else []
        if cut:
            self._from_data.add(value)
        return self.native(value)

    def program(self, inputs: list[Slot], outputs: list[Slot]) -> Program:
        nodes = alive(self.nodes, outputs)
        uncut = [node.op for node in nodes if node.op in self._uncut and node.kind is Kind.WHOLE]
        uncut += [op for node in nodes for body in node.programs for op in body.uncut]
        return Program(inputs, nodes, outputs, self.decisions.pinned, self.decisions.eager, uncut)

    def is_used(self, value: Value) -> bool:
        return bool(self.users[value]) or value in self._results

    def splice(self, graph: Graph) -> list[Value]:
        """Partitions further operations, and returns their results."""
        self._results.update(graph.outputs)
        for op in graph.ops:
            for value in op.inputs:
                self.users[value].append(op)
        for op in graph.ops:
            self._visit(op)
        return graph.outputs

    def apply(self, fn: Callable[..., Any], inputs: Sequence[Value], at: Op) -> list[Value]:
        return self.splice(trace(fn, inputs, at.origin))

    def alias(self, value: Value, source: Value) -> None:
        """Makes the result of an operation that was replaced stand for its replacement's."""
        (copy,) = trace(lax.copy_p.bind, [source], value.op.origin if value.op else None).ops
        copy.outputs, value.op = [value], copy
        self._visit(copy)

    # Forms of values.

    def native(self, value: Value) -> Slot:
        """Returns the slot that the value was first computed in."""
        if value not in self.slots:
            self.slots[value] = {None: Slot(value, None)}
        return next(iter(self.slots[value].values()))

    def cuts(self, value: Value) -> list[Cut]:
        """Returns the cuts that a value has, and those that it is hinted to take."""
        had = [form for form in self.slots.get(value, ()) if isinstance(form, Cut)]
        own = isinstance(self.native(value).form, Cut)
        return had if own else self.hints.get(value, [])

    def get(self, value: Value, form: Form, depth: int = 0) -> Slot:
        """Returns the value in a form, with new nodes if it has no such slot yet."""
        native = self.native(value)
        if form is None:
            self._never_read_whole.discard(value)
        if form in self.slots[value]:
            return self.slots[value][form]
        if isinstance(form, Fold):
            return self._shares(value, form)
        if form is None and self._is_view(value):
            self.emit(value.op, None)  # type: ignore[arg-type]
        elif form is None:
            self.join(native)
        elif depth < _DERIVED and (way := self._derivation(value, form, _WEIGHED)[1]):
            self.emit(value.op, way, depth=depth + 1)  # type: ignore[arg-type]
        else:
            self._take(value, form)
        return self.slots[value][form]

    def emit(self, op: Op, way: Way | None, depth: int = 0) -> Node:
        """Adds the node that runs an operation in one way, or whole."""
        if way is None:
            way = Way([None] * len(op.inputs), [None] * len(op.outputs), Whole(op.replay))
        return self.add(self.node(op, way, depth), op.outputs, way.outputs)

    def node(self, op: Op, way: Way, depth: int = 0) -> Node:
        """Returns a node without outputs, whose operands have the forms that a way asks for."""
        cut = any(form is not None for form in (*way.inputs, *way.outputs))
        inputs = [
            self.get(value, form, depth) if cut or self._has_piece(value) else self.native(value)
            for value, form in zip(op.inputs, way.inputs, strict=True)
        ]
        return Node(Kind.PIECE if cut else Kind.WHOLE, inputs, way.run, op)

    def add(self, node: Node, values: Sequence[Value], forms: Sequence[Form]) -> Node:
        level = max((slot.level for slot in node.inputs), default=0)
        if node.kind is Kind.JOIN:
            level += 1
        for value, form in zip(values, forms, strict=True):
            node.outputs.append(slot := Slot(value, form, node, level))
            self.slots.setdefault(value, {}).setdefault(form, slot)
        self.nodes.append(node)
        return node

    def join(self, slot: Slot) -> None:
        self.add(Node(Kind.JOIN, [slot], lambda *_: ()), [slot.value], [None])

    def _take(self, value: Value, cut: Cut) -> None:
        def run(piece: Piece, x: Any) -> list[Any]:
            return [jnp.take(x, piece.positions(cut), cut.axis, mode="clip")]

        self.add(Node(Kind.TAKE, [self.get(value, None)], run), [value], [cut])

    def _shares(self, value: Value, fold: Fold) -> Slot:
        constant, dtype = constant_of(value), fold.carrier(value.dtype)
        if constant is not None and constant.astype(dtype) == fold.identity(dtype):
            fill = constant.astype(dtype)
            run: Run = lambda _: [typed_as(lax.full(value.shape, fill), value.aval)]  # noqa: E731
            node = Node(Kind.PIECE, [], run)
        else:
            whole = self.get(value, None)
            node = Node(Kind.PIECE, [whole], lambda piece, x: [piece.once(carried(x), fold)])
        return self.add(node, [value], [fold]).outputs[0]

    def _has_piece(self, value: Value) -> bool:
        return self.native(value).form is not None

    def _is_view(self, value: Value) -> bool:
        """Says whether the value is better made from its whole operand than joined itself."""
        op = value.op
        if op is None or op.name not in _VIEWS or value.size > op.inputs[0].size:
            return False
        return isinstance(self.native(op.inputs[0]).form, Cut) or not self._has_piece(op.inputs[0])

    def _ready(self, value: Value) -> int:
        """Returns the level from which a value can be read. A total is complete a loop later."""
        slot = self.native(value)
        return slot.level + 1 if isinstance(slot.form, Fold) else slot.level

    # What a choice costs, in bytes that must exist whole.

    def factors(self, op: Op) -> list[Factor]:
        if op not in self._factors:
            self._factors[op] = factors(op)
        return self._factors[op]

    def _cost(self, value: Value, form: Form, depth: int = _WEIGHED) -> float:
        self.native(value)
        if form in self.slots[value] and (form is not None or value not in self._never_read_whole):
            return 0
        if isinstance(form, Cut):
            return self._derivation(value, form, depth)[0]
        if isinstance(form, Fold) and constant_of(value) is not None:
            return 0
        if self._is_view(value):
            return self._cost(value.op.inputs[0], None)  # type: ignore[union-attr]
        return math.inf if self._has_piece(value) and not self.settings.may_join else value.nbytes

    def _derivation(self, value: Value, cut: Cut, depth: int) -> tuple[float, Way | None]:
        """Returns the least cost of a cut, and the way to derive it, or None to take it."""
        best: tuple[float, Way | None] = self._cost(value, None), None
        op, unneeded = value.op, value in self._never_read_whole
        if op is None or not depth or not (best[0] or unneeded):
            return best
        if cut.is_sliver(self.settings.pieces) and best[0] < math.inf:
            return best
        if value in self.decisions.pinned and (not unneeded or len(self.slots[value]) > 1):
            return best
        for way in hints.ways(
            op, self.factors(op), [(len(op.inputs) + op.outputs.index(value), cut)]
        ):
            if unneeded:
                return 0, way
            cost = value.nbytes * _RECOMPUTING + self._cost_of(op, way, depth - 1)
            best = min(best, (cost, way), key=lambda pair: pair[0])
        return best

    def _cost_of(self, op: Op, way: Way, depth: int = _WEIGHED) -> float:
        operands = zip(op.inputs, way.inputs, strict=True)
        totals = sum(v.nbytes for v in op.outputs) if isinstance(way.outputs[0], Fold) else 0
        # A piece's share exists beside the total that it is added to.
        return sum(self._cost(value, form, depth) for value, form in operands) + 2 * totals

    def _level(self, op: Op, forms: Sequence[Form]) -> int:
        """Returns the level at which the operands are at hand in these forms."""

        def level(value: Value, form: Form) -> int:
            if form in self.slots[value]:
                return self.slots[value][form].level
            native = self.native(value)
            return native.level if native.form is None else native.level + 1

        return max(map(level, op.inputs, forms))

    # The choice.

    def _visit(self, op: Op) -> None:
        if untied := untie(op):
            name, operands = untied
            graph = trace(getattr(lax, name), operands, op.origin)
            self.users[graph.outputs[0]] = self.users[op.outputs[0]]
            return self.alias(op.outputs[0], self.splice(graph)[0])
        if op.name == "random_bits" or not self._from_data.isdisjoint(op.inputs):
            self._from_data.update(op.outputs)
        self.decisions.watch(op)
        if not (self.settings.control(self, op) or self._sums_online(op)):
            self.place(op)
        return None

    def place(self, op: Op) -> None:
        """Runs an operation in the best of its ways, or whole."""
        given = [(i, cut) for i, value in enumerate(op.inputs) for cut in self.cuts(value)]
        ways = self._suggested_ways(op, given)
        joined = nbytes(v for v in op.inputs if None not in self.slots.get(v, [None]))
        own_bytes = joined + nbytes(op.outputs) + memory.inside(op)
        chain_bytes = max((self._chain_bytes.get(v, 0) for v in op.inputs), default=0) + own_bytes
        limit = self.settings.small
        sizeable = bool(ways) and own_bytes > limit * _SIZEABLE
        small = chain_bytes <= limit and not (sizeable and self._sizeable_bytes > limit)

        way = self._linear(op) or self._choose(op, ways, bool(given), small)
        self.emit(op, way)
        if given and (way is None or isinstance(way.outputs[0], Fold)):
            cuts = [cut for _, cut in given]
            self.hints.update(hints.passed_on(op, cuts, ways, self.settings.lengths))
        if way is not None:
            return
        if small and sizeable:
            self._sizeable_bytes += own_bytes
        if given and chain_bytes > limit:
            self._uncut.add(op)
        self._chain_bytes.update(dict.fromkeys(op.outputs, chain_bytes))
        if not given and not any(map(self._has_piece, op.inputs)) and self.factors(op):
            self._never_read_whole.update(op.outputs)
        else:
            self._never_read_whole.difference_update(op.inputs)

    def _suggested_ways(self, op: Op, given: list[tuple[int, Cut]]) -> list[Way]:
        """Returns the ways that keep an operand's cut. A reshape without one asks for new rows."""
        if not given:
            return []
        found, pieces = self.factors(op), self.settings.pieces
        ways = list(hints.ways(op, found, given))
        if not ways and (request := hints.regroup(op, found, given[0][1], pieces)):
            self.settings.regroupings.append(request)
        return [way for way in ways if not self._inflates(op, way)]

    def _sums_online(self, op: Op) -> bool:
        """Lets the sum of a softmax ride with its maximum, if it would wait for that."""
        if (found := Exponentials.of(op)) is None:
            return False
        scores = self.native(found.scores)
        cut, waits = scores.form, self._ready(found.shift) > scores.level
        if not (waits and isinstance(cut, Cut) and cut.axis in found.axes):
            return False
        pair = Value(jax.make_jaxpr(found.pair)(found.scores.aval).out_avals[0])
        node = Node(Kind.PIECE, [scores], functools.partial(found.share, cut), op)
        self.add(node, [pair], [Fold.SOFTMAX])
        self.alias(op.outputs[0], self.apply(found.finish, [pair, found.shift], op)[0])
        return True

    def _inflates(self, op: Op, way: Way) -> bool:
        """Says whether a way makes a sliver grow, as padding one row to the whole batch would."""
        cut, operands = way.outputs[0], zip(op.inputs, way.inputs, strict=True)
        if not (isinstance(cut, Cut) and cut.is_sliver(self.settings.pieces)):
            return False
        return all(op.outputs[0].size > v.size for v, form in operands if isinstance(form, Cut))

    def _choose(self, op: Op, ways: list[Way], given: bool, small: bool) -> Way | None:
        if not ways and not small:
            ways = list(self._fresh_ways(op, given))
            if ways and not given:
                return ways[0]
        if not ways:
            return None
        least, way = self._cheapest(op, ways)
        if small and not self._delays_if_whole(op, way):
            return None
        whole_cost = sum(self._cost(value, None) for value in op.inputs) + nbytes(op.outputs)
        if op.name in PRODUCTS:
            whole_cost += max(value.nbytes for value in op.inputs) * _LAYOUT_COPY
        if least <= whole_cost:
            return way
        # A total that only pieces add to is never worse than stacking what they would add.
        at_hand = not any(map(self._cost, op.inputs, way.inputs))
        return way if at_hand and not self._has_whole_operands(op) else None

    def _cheapest(self, op: Op, ways: list[Way]) -> tuple[float, Way]:
        """Returns the least cost and a way near it, by preference one that needs no join soon."""
        prices = sorted(((self._cost_of(op, way), way) for way in ways), key=lambda pair: pair[0])
        least, result = prices[0][0], op.outputs[0]
        near = [way for price, way in prices if price <= least + result.nbytes * _RECOMPUTING]
        if len({way.outputs[0] for way in near}) > 1:
            near.sort(key=lambda way: self._folds_soon(result, way.outputs[0]))
        return least, near[0]

    def _delays_if_whole(self, op: Op, way: Way) -> bool:
        """Says whether the results of the whole operation would be ready a loop later."""
        in_pieces = self._level(op, way.inputs)
        if isinstance(way.outputs[0], Fold) and self._has_whole_operands(op):
            in_pieces += 1  # It would take a loop of its own.
        return self._level(op, [None] * len(op.inputs)) > in_pieces

    def _has_whole_operands(self, op: Op) -> bool:
        return all(None in self.slots[value] for value in op.inputs)

    def _fresh_ways(self, op: Op, given: bool) -> Iterator[Way]:
        """Yields cuts that no operand suggests.

        They are another axis, a first cut of a growing array, or one of a large array that is made
        from nothing and summed up, as the cotangent of a diagonal is.
        """
        if not (given or self.settings.may_join):  # A first cut always ends in a join.
            return
        lengths, small = self.settings.lengths, self.settings.small
        sums_large_array = op.name.startswith("reduce") and any(
            value in self._never_read_whole and value.nbytes > small for value in op.inputs
        )
        if given or sums_large_array:
            guesses = [(i, cut) for i, v in enumerate(op.inputs) for cut in hints.guess(v, lengths)]
            yield from hints.ways(op, self.factors(op), guesses)
        elif op.name in PRODUCTS:
            data = [i for i, value in enumerate(op.inputs) if value in self._from_data]
            if data and op.outputs[0].nbytes > max(op.inputs[i].nbytes for i in data):
                yield from hints.seeds(op, self.factors(op), data, lengths)

    def _folds_soon(self, value: Value, form: Form) -> bool:
        """Says whether the next reduction of a value would be along this cut, as in a softmax."""
        for _ in range(_LOOKAHEAD):
            # The users of a value that stands in for another still name that other.
            op = next((user for user in self.users[value][:1] if value in user.inputs), None)
            if not isinstance(form, Cut) or op is None:
                break
            way = next(hints.ways(op, self.factors(op), [(op.inputs.index(value), form)]), None)
            if way is None:
                return True
            value, form = op.outputs[0], way.outputs[0]
            if op.name.startswith("reduce"):
                break
        return isinstance(form, Fold)

    def _linear(self, op: Op) -> Way | None:
        """Passes shares of a sum on, where that spares a join or a second total."""
        slots = [self.native(value) for value in op.inputs]
        shares = [slot.form is Fold.SUM for slot in slots]
        if not any(shares):
            return None
        if self.settings.may_join:
            alone = all(len(self.users[value]) <= 1 for value in op.inputs)
            together = all(shares) and len({slot.level for slot in slots}) == 1
            if not (alone and together and op.name in _PASS_SHARES):
                return None
        return summed(op, shares)
