"""Finds the values that must not be computed twice.

XLA fuses each loop differently, so a value that is computed again can differ in its last bit.
That is harmless until it decides something. A token would go to one expert in the forward pass and
to another in the backward pass, and the gradient of `z.max()` would find no element that equals
the maximum. So a decision is pinned: it is computed once, and stored for later loops.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import equations
from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.graph import PLACING, Op, Value
from jtrain._src.microbatch.rules.basic import ELEMENTWISE


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMPARING = _names("eq ne lt le gt ge eq_to le_to lt_to")
_DECIDING = _COMPARING | _names("argmax argmin sort top_k approx_top_k floor ceil round sign rem")
_MOVING = _names("broadcast_in_dim reshape squeeze transpose copy stop_gradient name pvary")
_RANKING = _names(
    "reduce_max reduce_min cummax cummin sort top_k approx_top_k reduce_window_max"
    " reduce_window_min scatter-max scatter-min"
)
_PICKING = _names("gather slice dynamic_slice split unstack")
_EXACT = (
    _MOVING | _RANKING | _PICKING | _names("concatenate stack pad rev select_n max min abs neg")
)
_WRITING = _names(f"{PLACING} optimization_barrier tile dynamic_update_slice scatter")
_KEEPING_NUMBERS = _MOVING | _names(f"{PLACING} convert_element_type")
_KEEPING_FLAGS = _MOVING | _names("convert_element_type mul max min select_n")
# These may rank too, by a function of the user's or across a mapped axis.
_MAYBE_RANKING = _names("reduce reduce_window pmax pmin")
# An element can come out of these and still equal what a like operation made of its twin.
_TRACEABLE = _EXACT | _WRITING | _names(ELEMENTWISE)


# An activation function takes at most so many operations in a row.
_ACTIVATION = 4
# A mask is looked through for at most so many operations in a row.
_MASK = 10


def holds_floats(value: Value) -> bool:
    return bool(value.nbytes) and jnp.issubdtype(value.dtype, jnp.inexact)


def may_decide(op: Op) -> bool:
    """Says whether the last bit of an operand could make a result jump."""
    if op.name in ("convert_element_type", "bitcast_convert_type"):
        return not holds_floats(op.outputs[0])
    return op.name in _DECIDING


def copies(op: Op) -> bool:
    """Says whether a result can hold the very elements of an operand."""
    return op.name in _EXACT or op.name in _WRITING


def constant_of(value: Value) -> np.ndarray | None:
    """Returns the one number that fills an array, if that is known."""
    dtypes = [value.dtype] if value.nbytes else []
    while value.op and value.op.name in _KEEPING_NUMBERS:
        value = value.op.inputs[value.op.outputs.index(value)]  # `device_put` takes many arrays.
        dtypes.append(value.dtype)
    if not (isinstance(value.constant, np.ndarray | np.generic | int | float) and value.size == 1):
        return None
    number = np.asarray(value.constant).reshape(())
    for dtype in reversed(dtypes):
        if np.iscomplexobj(number) and not jnp.issubdtype(dtype, jnp.complexfloating):
            return None
        with np.errstate(all="ignore"):
            cast = number.astype(dtype)
        if not jnp.issubdtype(dtype, jnp.inexact) and cast != number:
            return None  # NumPy and XLA may disagree on what is out of range.
        number = cast
    return number


def rounds_alike(op: Op) -> bool:
    """Says whether arithmetic gives the same bits wherever it runs, as that of a float mask does.

    Otherwise XLA may regroup it with what made its operands, or keep more digits than its dtype's.
    """
    if op.name not in ("add", "sub", "mul", "convert_element_type"):
        return False
    if (any if op.name == "mul" else all)(map(_is_flag, op.inputs)):
        return True
    is_wide = op.outputs[0].dtype in (np.float32, np.float64)
    return is_wide and all(_source(value).op is None for value in op.inputs)


def _is_flag(value: Value, steps: int = _MASK) -> bool:
    """Says whether an array is known to hold only zeros and ones."""
    if value.dtype == np.bool_ or constant_of(value) in (0, 1):
        return True
    if (op := value.op) is None or not steps:
        return False
    negates = op.name == "sub" and constant_of(op.inputs[0]) == 1
    return (negates or op.name in _KEEPING_FLAGS) and all(_is_flag(x, steps - 1) for x in op.inputs)


def untie(op: Op) -> tuple[str, list[Value]] | None:
    """Turns `x == max(x, y)`, from the gradient of `maximum`, into `x >= y`, which has no tie."""
    if op.name == "eq" and (source := op.inputs[1].op) and source.name in ("max", "min"):
        for x, y in (source.inputs, source.inputs[::-1]):
            if x is op.inputs[0] and jnp.issubdtype(x.dtype, jnp.floating):
                return "ge" if source.name == "max" else "le", [x, y]
    return None


def _joins(select: Op, x: Value) -> bool:
    """Says whether each option of a select is zero or made from `x`, as those of an `elu` are."""

    def is_made_from_x(value: Value, steps: int) -> bool:
        sources = value.op.inputs if value.op and steps else []
        return value is x or any(is_made_from_x(source, steps - 1) for source in sources)

    return all(constant_of(v) == 0 or is_made_from_x(v, _ACTIVATION) for v in select.inputs[1:])


def _ranks(op: Op) -> bool:
    """Says whether an operation, or one in its body, may choose elements by their values."""
    bodies = core.jaxprs_in_params(op.params)
    names = {op.name, *(name for body in bodies for name, _, _ in equations(body))}
    return not (names.isdisjoint(_RANKING) and names.isdisjoint(_MAYBE_RANKING))


def _source(value: Value) -> Value:
    while value.op and value.op.name in _MOVING:
        value = value.op.inputs[0]
    return value


class _Lineage(NamedTuple):
    """The drifting arrays whose elements can reach a value, as sets with one bit for each array.

    Attributes:
        ranked: Those from which a maximum or a sort chose.
        picked: Those from which an index chose.
        direct: Those that reach it without either.
    """

    ranked: int = 0
    picked: int = 0
    direct: int = 0


class Decisions:
    """Watches operations in their order, and collects what `Program` calls pinned and eager."""

    def __init__(self, users: dict[Value, list[Op]], level: Callable[[Value], int]) -> None:
        self.users, self.level = users, level
        self.pinned: set[Value] = set()
        self.eager: set[Value] = set()
        self.drifting: set[Value] = set()  # These can differ when they are computed again.
        self._drawn: set[Value] = set()  # These depend on keys, positions and scalars alone.
        self._lineages: dict[Value, _Lineage] = {}
        self._numbers: dict[Value, int] = {}  # The place of each array's bit in a lineage.
        self._arrays: list[Value] = []
        self._pinned_twins = 0

    def watch(self, op: Op) -> None:
        self._descend(op)
        if all(v in self._drawn or v.size == 1 or is_key(v) for v in op.inputs):
            self._drawn.update(op.outputs)
        elif not (self.drifting.isdisjoint(op.inputs) and (op.name in _EXACT or rounds_alike(op))):
            self.drifting.update(v for v in op.outputs if v.shape and holds_floats(v))
        if self.drifting.isdisjoint(op.inputs) or not self._decides(op):
            return
        # A table of comparisons can be far larger than the two vectors that it compares.
        sources = [source for v in op.inputs if (source := _source(v)) in self.drifting]
        pins = min(op.outputs, sources, key=lambda values: sum(v.nbytes for v in values))
        self.pin(op, pins)

    def pin(self, op: Op, values: Iterable[Value]) -> None:
        """Pins the values that fix an operation's decisions, and what may tie in them."""
        values = list(values)
        self.pinned.update(values)
        level = max(map(self.level, op.inputs))
        # An operand that was selected from an array can equal one of its elements, its twin.
        lineage = self._merged(op.inputs)
        twins = lineage.ranked | (lineage.picked & lineage.direct)
        if twins:
            self.eager.update(values)
        twins &= ~self._pinned_twins
        while twins:
            number = twins.bit_length() - 1
            twins ^= 1 << number
            if self.level(self._arrays[number]) < level:
                self.pinned.add(self._arrays[number])
                self._pinned_twins |= 1 << number

    def _decides(self, op: Op) -> bool:
        if op.name not in _COMPARING:
            return may_decide(op)
        a, b = op.inputs
        bounds = [bound for bound in map(constant_of, op.inputs) if bound is not None]
        return not (a is b or np.isinf(bounds).any() or self._is_kink(op, a, b))

    def _is_kink(self, op: Op, a: Value, b: Value) -> bool:
        """Says whether a comparison only chooses the side of a corner, as in `relu`'s gradient.

        The function is continuous there, and either slope is right.
        """
        selects = self.users.get(op.outputs[0], [])
        if any(user.name != "select_n" for user in selects):
            return False
        for x, y in ((a, b), (b, a)):
            bound = constant_of(y)
            for user in self.users.get(x, ()):
                others = [v for v in user.inputs if v is not x]
                if user.name in ("max", "min") and others:
                    if others[0] is y or (bound is not None and constant_of(others[0]) == bound):
                        return True
                elif bound == 0 and (user.name == "abs" or (user in selects and _joins(user, x))):
                    return True
        return False

    def _descend(self, op: Op) -> None:
        """Hands the operands' lineages on to the results, so that no search has to go back."""
        if _ranks(op):
            lineage = _Lineage(ranked=self._bits(op.inputs))
        elif op.name in _PICKING:
            ranked, picked, _ = self._merged(op.inputs)
            lineage = _Lineage(ranked, picked | self._bits([_source(op.inputs[0])]))
        elif op.name in _TRACEABLE:
            lineage = self._merged(op.inputs)
        else:
            return
        self._lineages.update(dict.fromkeys(op.outputs, lineage))

    def _merged(self, values: Iterable[Value]) -> _Lineage:
        ranked = picked = direct = 0
        for value in filter(holds_floats, values):
            lineage = self._lineages.get(value, _Lineage())
            ranked |= lineage.ranked
            picked |= lineage.picked
            direct |= lineage.direct | self._bits([_source(value)])
        return _Lineage(ranked, picked, direct)

    def _bits(self, values: Iterable[Value]) -> int:
        """Returns the set of those values that drift."""
        bits = 0
        for value in self.drifting.intersection(values):
            if value not in self._numbers:
                self._numbers[value] = len(self._arrays)
                self._arrays.append(value)
            bits |= 1 << self._numbers[value]
        return bits
