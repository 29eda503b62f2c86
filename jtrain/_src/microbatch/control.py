"""Partitions a whole function, and chooses how each of its loops, branches and checkpoints runs.

The first of these that is sound is taken.

1. With no join inside, it runs on a piece as it is (`units.py`).
2. A `while` whose only join asks whether some example is still going does so too (`stopping.py`).
3. A checkpoint, a short scan or a branch with large operands is written out (`writing_out.py`).
4. It runs once, with loops over pieces in its body (`in_place.py`).
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jtrain._src.core.extend import core
from jtrain._src.microbatch import in_place, steps, writing_out
from jtrain._src.microbatch.cuts import Cut, Fold, Form
from jtrain._src.microbatch.graph import Graph, Op, Value, flatten, nbytes
from jtrain._src.microbatch.hints import Regroup
from jtrain._src.microbatch.in_place import Hints, Level, Placed
from jtrain._src.microbatch.nodes import Kind, Node, Program
from jtrain._src.microbatch.partition import Partition, Settings
from jtrain._src.microbatch.rules import equinox
from jtrain._src.microbatch.stopping import stopping_of
from jtrain._src.microbatch.units import UNITS, Unit, counting, unit_of
from jtrain._src.microbatch.untouched import untouched

# A gradient in place holds a few whole carries, and has about four copies of the scan's body. So a
# scan of no more steps takes less memory written out, and no longer to compile.
_FEW_STEPS = 4
# Each regrouping at least halves an axis's rows, so few functions can ask for more.
_MOST_REGROUPINGS = 32


def partition(
    jaxpr: core.Jaxpr, axes: Sequence[int | None], small: float, pieces: int, unrolls: bool = True
) -> Program:
    """Partitions a whole function, starting at one axis of some of its inputs.

    Without `unrolls`, loops with a join inside stay whole, for the caller to plan their bodies.
    """
    shapes = [getattr(var.aval, "shape", ()) for var in jaxpr.invars]
    cuts = [
        Cut.along(axis, shape[axis]) if axis is not None and shape[axis] > 1 else None
        for axis, shape in zip(axes, shapes, strict=True)
    ]
    lengths = tuple(dict.fromkeys(cut.rows for cut in cuts if cut))
    for _ in range(_MOST_REGROUPINGS):
        requests: list[Regroup] = []
        control = Control(unrolls)
        settings = Settings(small, lengths, pieces, control, requests)
        program = control.level(settings, jaxpr, cuts).program
        regrouped = [cut and requests[0].apply(cut) for cut in cuts] if requests else cuts
        if regrouped == cuts:
            break
        cuts = regrouped
    return program


class Control:
    """Partitions the operations of one function that have a body.

    Args:
        enters_loops: Whether a loop with a join inside is cut at all.
        outermost: Whether scans may be written out for being short, or parted into blocks. Inside
            a body in place neither is done, since the program would grow with each level.
    """

    def __init__(self, enters_loops: bool = True, outermost: bool = True) -> None:
        self._enters_loops, self._outermost = enters_loops, outermost
        self._inside = Control(outermost=False) if outermost else self
        # A body is partitioned again whenever the one around it is, and for each step written out.
        self._units: dict[tuple[Any, ...], Unit | None] = {}
        self._placed: dict[tuple[Any, ...], Placed] = {}

    def level(self, settings: Settings, jaxpr: Any, hints: Hints) -> Level:
        """Partitions a function of whole values: the user's, or a body that is planned in place.

        A scan in place would stack for its gradient what each step made of the whole batch. So
        the function is partitioned again, with those steps computed again.
        """
        graph = flatten(jaxpr)
        recomputed: tuple[str, ...] = ()
        level = _level(settings, graph, hints)
        scans = _scans_in_place(level)
        if form := steps.without_residuals(graph, scans, settings.small, self._outermost):
            graph, recomputed = flatten(form.traced()), form.described
            level = _level(settings, graph, hints)
        program = dataclasses.replace(level.program, recomputed=recomputed)
        return level._replace(program=program)

    def __call__(self, outer: Partition, op: Op) -> bool:
        """Partitions an operation if it has a body, and says whether it did."""
        if op.name not in UNITS:
            return _reduces_within_piece(outer, op)
        forms = [_form(outer, value) for value in op.inputs]
        if not outer.settings.may_join:
            return self._on_piece(outer, op, forms) or _until_stopped(outer, op, forms)
        return any(forms) and (
            self._on_piece(outer, op, forms)
            or _until_stopped(outer, op, forms)
            or self._write_out(outer, op, forms)
            or self._in_place(outer, op)
        )

    def _on_piece(self, outer: Partition, op: Op, forms: list[Form]) -> bool:
        if (key := (op.eqn, *forms)) not in self._units:
            self._units[key] = unit_of(outer.settings, op, forms)
        unit = self._units[key]
        if unit is None:
            return False
        if not outer.settings.may_join:
            _emit(outer, op, unit, op.outputs)
            return True
        # A whole result that a piece computes is of no use between the loops.
        pairs = list(zip(op.outputs, unit.way.outputs, strict=True))
        wanted = [i for i, (value, form) in enumerate(pairs) if not form and outer.is_used(value)]
        known = [i for i, form in enumerate(unit.way.inputs) if form is None]
        outside = untouched(op, known, wanted) if wanted else None
        if outside is not None and equinox.reduces_examples(outside):
            return False
        _emit(outer, op, unit, [value if form else Value(value.aval) for value, form in pairs])
        if outside is not None:
            results = outer.splice(flatten(outside, [op.inputs[i] for i in known], op.origin))
            _replace(outer, [op.outputs[i] for i in wanted], results)
        return True

    def _write_out(self, outer: Partition, op: Op, forms: list[Form]) -> bool:
        results = None
        match op.name:
            case "scan" if self._enters_loops:
                if self._outermost and writing_out.copies(op) <= _FEW_STEPS:
                    results = writing_out.unrolled(outer, op)
            case "cond" if not self._enters_loops or _would_hold(outer, op) > outer.settings.small:
                results = writing_out.all_branches(outer, op)
            case "remat2":
                results = writing_out.inlined(outer, op)
            case "jtrain_microbatch" if writing_out.is_served(op, forms, outer.settings.pieces):
                results = writing_out.inlined(outer, op)
        if results is not None:
            _replace(outer, op.outputs, results)
        return results is not None

    def _in_place(self, outer: Partition, op: Op) -> bool:
        if op.name not in in_place.KINDS or not self._enters_loops:
            return False
        hints = [_hint(outer, value) for value in op.inputs]
        if (key := (op.eqn, *hints)) not in self._placed:
            settings = outer.settings._replace(control=self._inside)
            plan = functools.partial(self._inside.level, settings)
            self._placed[key] = in_place.placed(plan, op, hints)
        run, results = self._placed[key]
        if all(node.kind is Kind.WHOLE for body in run.programs for node in body.every_node()):
            outer.place(op)
        else:
            operands = [outer.get(value, None) for value in op.inputs]
            outer.add(Node(Kind.WHOLE, operands, run, op), op.outputs, [None] * len(op.outputs))
        for value, cut in zip(op.outputs, results, strict=True):
            outer.hint(value, cut)
        return True


def _level(settings: Settings, graph: Graph, hints: Hints) -> Level:
    parts = Partition(settings)
    inputs = list(map(parts.hint, graph.inputs, hints))
    parts.splice(graph)
    results = [_hint(parts, value) for value in graph.outputs]
    return Level(parts.program(inputs, [parts.get(v, None) for v in graph.outputs]), results)


def _scans_in_place(level: Level) -> Collection[Op]:
    return {node.op for node in level.program.nodes if node.op and node.programs}


def _form(outer: Partition, value: Value) -> Form:
    """Returns the form in which a body gets an operand. A total is joined first, if it can be."""
    form = outer.native(value).form
    if isinstance(form, Fold):
        return None if outer.settings.may_join else form
    return form or next(iter(outer.cuts(value)), None)


def _hint(outer: Partition, value: Value) -> Cut | None:
    """Returns how a value would be cut once it is whole, when it needs no window."""
    cut = next(iter(outer.cuts(value)), None)
    return cut and cut._replace(rows=cut.stop - cut.start, start=0, stop=cut.stop - cut.start)


def _would_hold(outer: Partition, op: Op) -> int:
    """Returns the bytes that would have to be whole for an operation to run in place."""
    return nbytes(op.outputs) + nbytes(v for v in op.inputs if None not in outer.slots[v])


def _emit(outer: Partition, op: Op, unit: Unit, results: Sequence[Value]) -> None:
    if any(body.pinned for body in unit.bodies):
        # The same loop makes the same decisions from the same bits.
        level = max(outer.native(value).level for value in op.inputs)
        fresh = (value for value in op.inputs if outer.native(value).level == level)
        outer.decisions.pin(op, outer.decisions.drifting.intersection(fresh))
    node = dataclasses.replace(outer.node(op, unit.way), bodies=unit.bodies)
    outer.add(node, results, unit.way.outputs)


def _replace(outer: Partition, values: Sequence[Value], results: Sequence[Value]) -> None:
    for value, result in zip(values, results, strict=True):
        outer.alias(value, result)
        if result in outer.stacks:
            outer.stacks[value] = outer.stacks[result]


def _reduces_within_piece(outer: Partition, op: Op) -> bool:
    """Where no join can be made, tries whether a piece may decide for its own examples."""
    cut = outer.native(op.inputs[0]).form if op.inputs else None
    if outer.settings.may_join or not isinstance(cut, Cut):
        return False
    if way := equinox.within_piece(op, cut, outer.users):
        outer.emit(op, way)
    return way is not None


def _until_stopped(outer: Partition, op: Op, forms: list[Form]) -> bool:
    """Runs a `while any(going)` on pieces, each of which stops with its own last example.

    A result that further turns would change, such as a counter or a history, comes from a second
    loop, in which every piece takes as many turns as the slowest took.
    """
    stopping = stopping_of(op)
    unit = stopping and counting(outer.settings, op, forms, stopping)
    if not (stopping and unit):
        return False
    own = {i for i in stopping.frozen if unit.way.outputs[i]}
    turns = Value(jax.core.ShapedArray((), np.int32))
    results = [value if i in own else Value(value.aval) for i, value in enumerate(op.outputs)]
    _emit(outer, op, unit, [*results, turns])
    others = [i for i, value in enumerate(op.outputs) if i not in own and outer.is_used(value)]
    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]

    def counted(turns: Any, *args: Any) -> list[Any]:
        body = functools.partial(core.jaxpr_as_fun(op.params["body_jaxpr"]), *args[:consts])
        end = lax.fori_loop(np.int32(0), turns, lambda _, carry: body(*carry), list(args[consts:]))
        return [end[i] for i in others]

    if others:
        found = outer.apply(counted, [turns, *op.inputs[tests:]], op)
        _replace(outer, [op.outputs[i] for i in others], found)
    return True
