"""Proves that in a `while any(going)`, examples that have stopped stay so.

The whole loop then takes as many turns as its slowest piece. The proof follows one turn in symbols,
from the assumption that no example is going. Whatever it cannot follow is taken to change.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jtrain._src.microbatch.discrete import constant_of
from jtrain._src.microbatch.graph import Graph, Op, Value, alive, flatten
from jtrain._src.microbatch.rules import equinox

_COPYING = {"copy", "stop_gradient", "name", "convert_element_type"}
_SPREADING = _COPYING | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
# For each of these, the value of one operand that settles the result.
_ABSORBING = {"and": False, "or": True}


class Stopping(NamedTuple):
    """What is known of a loop whose examples stop one by one.

    Attributes:
        condition: Gives the examples' flags, and then the scalars that must all be true to go on.
        stopped: The flag of an example that has stopped.
        frozen: The indices of the carries that no longer change for such an example.
    """

    condition: Graph
    stopped: bool
    frozen: tuple[int, ...]


def stopping_of(op: Op) -> Stopping | None:
    """Returns how the examples of a `while` stop, or None unless they are sure to stay stopped."""
    # A collective must be reached equally often on all devices.
    if op.name != "while" or op.eqn.effects:
        return None
    test, body = flatten(op.params["cond_jaxpr"]), flatten(op.params["body_jaxpr"])
    parts = _conjuncts(test.outputs[0])
    reductions = [(part, found) for part in parts if (found := _over_flags(part))]
    if test.outputs[0].shape or len(reductions) != 1:
        return None
    ((going, (reduction, stopped)),) = reductions
    flags = reduction.inputs[0]
    outputs = [flags, *(part for part in parts if part is not going)]
    condition = Graph(test.inputs, alive(test.ops, outputs), outputs)

    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    carries, symbols = body.inputs[consts:], _Symbols()
    symbols.follow(condition, [*op.inputs[:tests], *carries])
    symbols.assume(flags, stopped)
    # Equinox carries a copy of the flags, which it can only clear, and selects by that.
    promised = equinox.is_own_loop(op)
    for carry, result in zip(carries, body.outputs, strict=True):
        if promised and carry.shape == flags.shape and carry in _conjuncts(result)[:-1]:
            symbols.truths[carry] = False
    after = symbols.follow(body, [*op.inputs[tests : tests + consts], *carries])
    if not promised and symbols.follow(condition, [*op.inputs[:tests], *after])[0] is not stopped:
        return None
    before = (symbols.truths.get(carry, carry) for carry in carries)
    frozen = (i for i, (old, new) in enumerate(zip(before, after, strict=True)) if old is new)
    return Stopping(condition, stopped, tuple(frozen))


def _is_copy(op: Op) -> bool:
    return op.name in _COPYING and op.inputs[0].dtype == op.outputs[0].dtype


def _original(value: Value) -> Value:
    while value.op and _is_copy(value.op):
        value = value.op.inputs[0]
    return value


def _conjuncts(value: Value) -> list[Value]:
    value = _original(value)
    if value.op and value.op.name == "and" and value.dtype == np.bool_:
        return [part for operand in value.op.inputs for part in _conjuncts(operand)]
    return [value]


def _over_flags(value: Value) -> tuple[Op, bool] | None:
    """Returns the reduction of `any(flags)` or `not all(flags)`, and the flag that means stop."""
    op, negated = value.op, False
    if op and op.name == "not":
        op, negated = _original(op.inputs[0]).op, True
    names = ("reduce_and", "unvmap_all") if negated else ("reduce_or", "unvmap_any")
    return (op, negated) if op and op.name in names and op.inputs[0].size > 1 else None


class _Symbols:
    """Gives values symbols, which are the same object only if the values are equal.

    The symbol of an array that is all true is True, and that of one that is all false is False.
    """

    def __init__(self) -> None:
        self.truths: dict[Hashable, bool] = {}
        self._of: dict[Value, Hashable] = {}
        self._made: dict[Hashable, Hashable] = {}

    def follow(self, graph: Graph, inputs: Sequence[Hashable]) -> list[Hashable]:
        """Returns the symbols of a graph's results. An input may stand for itself."""
        for value, symbol in zip(graph.inputs, inputs, strict=True):
            self._of[value] = self._read(symbol) if isinstance(symbol, Value) else symbol
        for op in graph.ops:
            operands = list(map(self._read, op.inputs))
            for index, value in enumerate(op.outputs):
                self._of[value] = self._result(op, operands, index)
        return list(map(self._read, graph.outputs))

    def assume(self, value: Value, truth: bool) -> None:
        """Assumes that all of a value's elements are `truth`, and what follows for its operands."""
        self.truths[self._of.get(value, value)] = truth
        if (op := value.op) is None:
            return
        if op.name == "not":
            self.assume(op.inputs[0], not truth)
        elif _is_copy(op) or _ABSORBING.get(op.name) is (not truth):
            for operand in op.inputs:
                if operand.shape == value.shape:
                    self.assume(operand, truth)

    def _read(self, value: Value) -> Hashable:
        symbol = self._of.get(value, value)
        if symbol is value and value.size == 1 and (number := constant_of(value)) is not None:
            key = value.shape, value.dtype, number.tobytes()
            symbol = bool(number) if value.dtype == np.bool_ else self._made.setdefault(key, value)
        return self.truths.get(symbol, symbol)

    def _result(self, op: Op, operands: list[Hashable], index: int) -> Hashable:
        first = operands[0] if operands else None
        if _is_copy(op):
            return first
        if op.name in _ABSORBING and any(x is _ABSORBING[op.name] for x in operands):
            return _ABSORBING[op.name]
        if isinstance(first, bool):
            if op.name == "select_n":
                return operands[1 + int(first)]
            if op.name == "not":
                return not first
            if op.name in _SPREADING and op.outputs[0].dtype == np.bool_:
                return first
        shapes = tuple(value.shape for value in op.inputs)
        key = op.eqn.primitive, tuple(op.params.items()), tuple(operands), shapes, index
        try:
            return object() if op.name == "rng_uniform" else self._made.setdefault(key, object())
        except TypeError:  # A parameter has no hash.
            return object()
