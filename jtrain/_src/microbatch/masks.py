"""Large values that a few exact operations make from small ones, such as a causal mask.

They are the same in each turn of a loop, so they come to lie before it, whole. Made anew inside,
they can be cut along with what reads them.
"""

import dataclasses
from typing import Any

from jtrain._src.microbatch.discrete import holds_floats, may_decide, rounds_alike
from jtrain._src.microbatch.graph import Op, Value, alive
from jtrain._src.microbatch.nodes import Kind, Node, Slot, Whole
from jtrain._src.microbatch.replaying import read
from jtrain._src.microbatch.rules.basic import ELEMENTWISE
from jtrain._src.microbatch.schedule import Loop, Refined, Schedule

# A mask is so many times as large as its sources, and no more than a few values lie between.
_INFLATED, _FEW = 8, 64
# These give the same bits wherever they run, as does all arithmetic on integers.
_COPYING = "iota broadcast_in_dim reshape squeeze transpose select_n convert_element_type"
_EXACT = {*_COPYING.split(), "eq", "ne", "lt", "le", "gt", "ge", "mul", "neg", "abs", "max", "min"}
_DRAWING = {*ELEMENTWISE.split(), "random_bits", "bitcast_convert_type"}


def is_mask(value: Value) -> bool:
    return bool(recipe(value, exact=True))


def recipe(value: Value, exact: bool) -> list[Op] | None:
    """Returns the few operations that make a value from small ones, in order, if there are such.

    Unless they must be `exact`, they may round, where no decision follows.
    """
    ops: list[Op] = []
    pending = [(value, exact)]
    for _ in range(_FEW):
        if not pending:
            return list(dict.fromkeys(reversed(ops)))
        source, exact = pending.pop()
        is_small = source.nbytes * _INFLATED <= value.nbytes
        if maker := _maker(source) or (None if exact or is_small else _rounding_maker(source)):
            ops.append(maker)
            pending += ((x, exact or may_decide(maker)) for x in maker.inputs)
        elif not is_small:
            return None
    return None


def made_anew(value: Value, env: dict[Value, Any], exact: bool = True) -> Any:
    """Computes a value by its recipe."""
    own: dict[Value, Any] = {}
    for op in recipe(value, exact) or ():
        operands = (own[x] if x in own else read(env, x) for x in op.inputs)
        own.update(zip(op.outputs, op.replay(*operands), strict=True))
    return own[value]


def in_the_loops(schedule: Schedule, least: float) -> Schedule:
    """Moves masks of at least some bytes into the loops, which must then be planned again."""
    loops = tuple(_with_masks(loop, least) for loop in schedule.loops)
    if loops == schedule.loops:
        return schedule
    moved = dataclasses.replace(schedule, loops=loops)
    needed = {*alive(moved.steps, schedule.program.outputs)}
    between = [[node for node in nodes if node in needed] for nodes in schedule.between]
    return Refined(schedule.program, loops, between)


def _with_masks(loop: Loop, least: float) -> Loop:
    found: dict[Slot, Node] = {}

    def add(slot: Slot) -> None:
        node, maker = slot.node, _maker(slot.value) or _drawn_maker(slot.value)
        if node and maker and node.kind is Kind.WHOLE and slot not in found:
            for operand in node.inputs:
                add(operand)
            found[slot] = dataclasses.replace(node, run=Whole(maker.bind))

    for slot in (s for node in loop.nodes if node.kind is Kind.PIECE for s in node.inputs):
        is_large = slot.form is None and slot.value.nbytes >= least
        if is_large and (is_mask(slot.value) or _drawn_maker(slot.value)):
            add(slot)
    return dataclasses.replace(loop, nodes=[*found.values(), *loop.nodes]) if found else loop


def _maker(value: Value) -> Op | None:
    """Returns the operation that makes an array, if it is exact."""
    if not (value.shape and (op := value.op)):
        return None
    on_integers = op.name in ELEMENTWISE.split() and not any(map(holds_floats, op.inputs))
    return op if on_integers or op.name in _EXACT or rounds_alike(op) else None


def _drawn_maker(value: Value) -> Op | None:
    """Returns the last of a few operations that make an array from one key, as dropout's mask."""
    pending = [value]
    for _ in range(_FEW):
        if not pending:
            return value.op if value.size > 1 else None
        if (source := pending.pop()).size > 1:
            if not ((op := source.op) and (op.name in _DRAWING or _maker(source))):
                return None
            pending += op.inputs
    return None


def _rounding_maker(value: Value) -> Op | None:
    if not ((op := value.op) and holds_floats(value)) or may_decide(op):
        return None
    return op if op.name in (*ELEMENTWISE.split(), "reduce_sum", "dot_general") else None
