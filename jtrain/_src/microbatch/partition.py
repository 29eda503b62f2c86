"""Follows the cut through a graph, and chooses for each operation how it runs.

An operation whose operand is cut runs on pieces if a rule lets it. An operand that it needs in
another form is joined, taken from the whole value, or derived: computed in that form from its own
operands, as a piece of a broadcast or of a dropout mask is.

A whole value can carry hints, which say how it would be cut. The batch starts so. Small operations
on it stay whole, such as the count of a batch's tokens, and so need no loop of their own.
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
from jtrain._src.microbatch.graph import Graph, Op, Value, alive, trace
from jtrain._src.microbatch.nodes import Kind, Node, Program, Slot
from jtrain._src.microbatch.rules import Factor, factors
from jtrain._src.microbatch.rules.cost import PRODUCTS
from jtrain._src.microbatch.rules.factor import Run, Way
from jtrain._src.microbatch.rules.sums import summed
from jtrain._src.microbatch.rules.widening import carried
from jtrain._src.microbatch.softmax import Exponentials

_VIEWS = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "copy", "name"}
# How far back a value is derived: to weigh it against a join, and at all.
_WEIGHED, _DERIVED = 8, 100


class NeedsJoin(Exception):
    """The body of a loop or a branch cannot run on one piece at a time."""


class Settings(NamedTuple):
    """What stays the same throughout one partition.

    Attributes:
        small: The bytes that a chain of whole operations may make before it is cut.
        lengths: The lengths of the axes at which cutting starts.
        pieces: The count that the rows should allow.
        control: Handles an operation that has a body, or returns False.
        regroups: Whether a reshape that parts the rows may ask to start again.
    """

    small: float
    lengths: tuple[int, ...]
    pieces: int
    control: Callable[["Partition", Op], bool]
    regroups: bool = True


class Partition:
    """The nodes of one graph. In the body of a loop or a branch, `nested`, joins are refused."""

    def __init__(self, settings: Settings, *, nested: bool) -> None:
        self.settings, self.nested = settings, nested
        self.nodes: list[Node] = []
        self.slots: dict[Value, dict[Form, Slot]] = {}
        self.hints: dict[Value, list[Cut]] = {}
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        self.stacks: dict[Value, list[Value]] = {}  # The slices of what an unrolled scan stacked.
        self.decisions = Decisions(self.users, self._ready)
        # Whole values that nothing has needed whole yet, and those that the data reaches.
        self._unpaid: set[Value] = set()
        self._reached: set[Value] = set()
        self._stuck: set[Op] = set()
        self._chain: dict[Value, float] = {}
        self._spent = 0.0
        self._factors: dict[Op, list[Factor]] = {}

    def run(self, graph: Graph, forms: Sequence[Form]) -> list[Slot]:
        """Partitions a graph whose inputs have these forms or hints, and returns their slots."""
        for value, form in zip(graph.inputs, forms, strict=True):
            if form is not None:
                self._reached.add(value)
            if self.nested:
                self.slots[value] = {form: Slot(value, form)}
                self.decisions.drifting.update([value] if form is not None else [])
            elif isinstance(form, Cut):
                self.hints[value] = [form]
        self.splice(graph)
        return [self.native(value) for value in graph.inputs]

    def program(self, inputs: list[Slot], outputs: list[Slot]) -> Program:
        nodes = alive(self.nodes, outputs)
        uncut = [node.op for node in nodes if node.op in self._stuck and node.kind is Kind.WHOLE]
        return Program(inputs, nodes, outputs, self.decisions.pinned, self.decisions.eager, uncut)

    def splice(self, graph: Graph) -> list[Value]:
        """Partitions further operations, and returns their results."""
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
            self._unpaid.discard(value)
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

    def emit(self, op: Op, way: Way | None, bodies: Sequence[Program] = (), depth: int = 0) -> Node:
        """Adds the node that runs an operation in one way, or whole."""
        if way is None:
            bind = op.bind if self.nested else op.replay
            way = Way([None] * len(op.inputs), [None] * len(op.outputs), lambda _, *xs: bind(*xs))
        cut = any(form is not None for form in (*way.inputs, *way.outputs))
        inputs = [
            self.get(value, form, depth) if cut or self._has_piece(value) else self.native(value)
            for value, form in zip(op.inputs, way.inputs, strict=True)
        ]
        node = Node(Kind.PIECE if cut else Kind.WHOLE, inputs, way.run, op, bodies)
        return self.add(node, op.outputs, way.outputs)

    def add(self, node: Node, values: Sequence[Value], forms: Sequence[Form]) -> Node:
        level = max((slot.level for slot in node.inputs), default=0) + (node.kind is Kind.JOIN)
        for value, form in zip(values, forms, strict=True):
            node.outputs.append(slot := Slot(value, form, node, level))
            if form is not None or node.kind is not Kind.PIECE or self.nested:
                self.slots.setdefault(value, {}).setdefault(form, slot)
        self.nodes.append(node)
        return node

    def join(self, slot: Slot) -> None:
        if self.nested:
            raise NeedsJoin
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
        slot = self.native(value)
        return slot.level + isinstance(slot.form, Fold)

    # What a choice costs, in bytes that must exist whole.

    def factors(self, op: Op) -> list[Factor]:
        if op not in self._factors:
            self._factors[op] = factors(op)
        return self._factors[op]

    def _cost(self, value: Value, form: Form, depth: int = _WEIGHED) -> float:
        self.native(value)
        if form in self.slots[value] and (form is not None or value not in self._unpaid):
            return 0
        if isinstance(form, Cut):
            return self._derivation(value, form, depth)[0]
        if isinstance(form, Fold) and constant_of(value) is not None:
            return 0
        if self._is_view(value):
            return self._cost(value.op.inputs[0], None)  # type: ignore[union-attr]
        return math.inf if self.nested and self._has_piece(value) else value.nbytes

    def _derivation(self, value: Value, cut: Cut, depth: int) -> tuple[float, Way | None]:
        """Returns the least cost of a cut, and the way to derive it, or None to take it."""
        best: tuple[float, Way | None] = self._cost(value, None), None
        op, free = value.op, value in self._unpaid
        if op is None or not depth or not (best[0] or free):
            return best
        if cut.is_sliver(self.settings.pieces) and best[0] < math.inf:
            return best
        if value in self.decisions.pinned and (not free or len(self.slots[value]) > 1):
            return best
        for way in hints.ways(
            op, self.factors(op), [(len(op.inputs) + op.outputs.index(value), cut)]
        ):
            if free:
                return 0, way
            cost = value.nbytes / 16 + self._cost_of(op, way, depth - 1)
            best = min(best, (cost, way), key=lambda pair: pair[0])
        return best

    def _cost_of(self, op: Op, way: Way, depth: int = _WEIGHED) -> float:
        operands = zip(op.inputs, way.inputs, strict=True)
        totals = sum(v.nbytes for v in op.outputs) if isinstance(way.outputs[0], Fold) else 0
        return sum(self._cost(value, form, depth) for value, form in operands) + 2 * totals

    def _level(self, op: Op, forms: Sequence[Form]) -> int:
        """Returns the level at which the operands are at hand in these forms."""
        return max(
            self.slots[v][form].level
            if form in self.slots[v]
            else self.native(v).level + self._has_piece(v)
            for v, form in zip(op.inputs, forms, strict=True)
        )

    # The choice.

    def _visit(self, op: Op) -> None:
        if untied := untie(op):
            name, operands = untied
            graph = trace(getattr(lax, name), operands, op.origin)
            self.users[graph.outputs[0]] = self.users[op.outputs[0]]
            return self.alias(op.outputs[0], self.splice(graph)[0])
        if op.name == "random_bits" or not self._reached.isdisjoint(op.inputs):
            self._reached.update(op.outputs)
        self.decisions.watch(op)
        if self.settings.control(self, op) or self._sums_online(op):
            return None
        joined = sum(v.nbytes for v in op.inputs if None not in self.slots.get(v, [None]))
        made = sum(value.nbytes for value in op.outputs) + memory.inside(op)
        chain = max((self._chain.get(v, 0) for v in op.inputs), default=0) + joined + made
        given = [(i, cut) for i, value in enumerate(op.inputs) for cut in self.cuts(value)]
        ways = list(hints.ways(op, self.factors(op), given))
        if given and not ways and self.settings.regroups:
            hints.regroup(op, self.factors(op), given[0][1], self.settings.pieces)
        ways = [way for way in ways if not self._inflates(op, way)]
        # In a deep network every layer is small beside the whole, but not all of them together.
        sizeable = bool(ways) and joined + made > self.settings.small / 16
        small = chain <= self.settings.small and not (
            sizeable and self._spent > self.settings.small
        )
        way = self._linear(op) or self._choose(op, ways, bool(given), small)
        self.emit(op, way)
        if way is None:
            self._spent += (joined + made) * (small and sizeable)
            self._stuck.update([op] * (bool(given) and chain > self.settings.small))
            self._chain.update(dict.fromkeys(op.outputs, chain))
            if not given and not any(map(self._has_piece, op.inputs)) and self.factors(op):
                self._unpaid.update(op.outputs)
            else:
                self._unpaid.difference_update(op.inputs)
        if given and not self.nested and (way is None or isinstance(way.outputs[0], Fold)):
            self.hints.update(hints.passed_on(op, ways, self.settings.lengths))
        return None

    def _sums_online(self, op: Op) -> bool:
        """Lets the sum of a softmax ride with its maximum, if it would wait for that."""
        if self.nested or (found := Exponentials.of(op)) is None:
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
        prices = sorted(((self._cost_of(op, way), way) for way in ways), key=lambda pair: pair[0])
        least, slack = prices[0][0], 0 if self.nested else op.outputs[0].nbytes / 16
        cheapest = [way for price, way in prices if price <= least + slack]
        if len({way.outputs[0] for way in cheapest}) > 1:
            cheapest.sort(key=lambda way: self._folds_soon(op.outputs[0], way.outputs[0]))
        way, whole = cheapest[0], [None] * len(op.inputs)
        if self.nested:
            return way
        folds = isinstance(way.outputs[0], Fold) and all(None in self.slots[v] for v in op.inputs)
        if small and self._level(op, whole) <= self._level(op, way.inputs) + folds:
            return None
        cost = sum(self._cost(v, None) for v in op.inputs) + sum(v.nbytes for v in op.outputs)
        if op.name in PRODUCTS:  # XLA may copy an operand into another layout.
            cost += max(value.nbytes for value in op.inputs) / 2
        # A total that only pieces add to is never worse than stacking what they would add.
        free = not any(map(self._cost, op.inputs, way.inputs))
        stacks = any(None not in self.slots[v] for v in op.inputs)
        return way if least <= cost or (free and stacks) else None

    def _fresh_ways(self, op: Op, given: bool) -> Iterator[Way]:
        """Yields cuts that no operand suggests.

        They are another axis, a first cut of a growing array, or one of a large array that is made
        from nothing and summed up, as the cotangent of a diagonal is.
        """
        made = [
            v for v in op.inputs if v in self._unpaid and v.nbytes > self.settings.small
        ] * op.name.startswith("reduce")
        if given or (made and not self.nested):
            guesses = [hints.guess(value, self.settings.lengths) for value in op.inputs]
            yield from hints.ways(
                op, self.factors(op), [(i, cut) for i, cuts in enumerate(guesses) for cut in cuts]
            )
        elif not self.nested and op.name in PRODUCTS:
            reached = [i for i, value in enumerate(op.inputs) if value in self._reached]
            if reached and op.outputs[0].nbytes > max(op.inputs[i].nbytes for i in reached):
                yield from hints.seeds(op, self.factors(op), reached, self.settings.lengths)

    def _folds_soon(self, value: Value, form: Form) -> bool:
        """Says whether the next reduction of a value would be along this cut, as in a softmax."""
        for _ in range(16):
            if not isinstance(form, Cut) or not self.users[value]:
                break
            op = self.users[value][0]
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
        if not self.nested:
            alone = all(len(self.users[value]) <= 1 for value in op.inputs)
            together = all(shares) and len({slot.level for slot in slots}) == 1
            if not (alone and together and op.name in ("add_any", "transpose", "reshape", "copy")):
                return None
        return summed(op, shares)
