"""Loops, branches and checkpoints of the user's function.

If its body needs no join, such an operation runs on a piece as it is, with a partitioned body.
If the body does need one, as batch norm in scanned layers does, the body is written out, so that
the loops over pieces can end in its middle. A `while` cannot be written out, and runs whole.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import equations, hoisted, prune
from jtrain._src.core.tree import expand
from jtrain._src.microbatch import hints
from jtrain._src.microbatch.cuts import Cut, Fold, Form, Piece, typed_as
from jtrain._src.microbatch.graph import Op, Value, flatten, scan_layout
from jtrain._src.microbatch.nodes import Kind, Program, Slot
from jtrain._src.microbatch.partition import NeedsJoin, Partition, Settings
from jtrain._src.microbatch.rules import RULES
from jtrain._src.microbatch.rules.factor import ITERATING, Way
from jtrain._src.microbatch.run import Devices
from jtrain._src.microbatch.shards import Layout, Shard, along_first, plain, scattered

# All of a function's scans together are not written out to more equations than this.
_MOST_EQUATIONS = 20_000
# Each regrouping at least halves an axis's rows, so few functions can ask for more.
_MOST_REGROUPINGS = 32
# These end soon, and do no harm, whatever their operands hold.
_HARMLESS = (RULES.keys() - ITERATING) | {
    *("scan", "cond", "remat2"),
    *("axis_index", "empty2", "platform_index", "zeros_like"),
    *("ragged_dot_general", "rng_bit_generator", "rng_uniform"),
}


class _Unit(NamedTuple):
    way: Way
    bodies: list[Program]


class _Body:
    """A partitioned body whose results can still be asked for in other forms."""

    def __init__(self, settings: Settings, jaxpr: Any, forms: Sequence[Form]) -> None:
        self.graph, self.partition = flatten(jaxpr), Partition(settings, nested=True)
        self.inputs = self.partition.run(self.graph, forms)

    def results(self) -> list[Form]:
        """Returns each result's form. One that the body also made in pieces comes in pieces."""
        return [
            next(filter(None, self.partition.slots[self.partition.native(value).value]), None)
            for value in self.graph.outputs
        ]

    def program(self, forms: Sequence[Form]) -> Program:
        outputs = list(map(self.partition.get, self.graph.outputs, forms))
        return self.partition.program(self.inputs, outputs)


class Control:
    """Partitions the operations of one function that have a body."""

    def __init__(self, unrolls: bool = True) -> None:
        self._allowance = _MOST_EQUATIONS if unrolls else 0  # What may still be written out.
        # A body is partitioned again whenever the one around it is, and for each step written out.
        self._units: dict[tuple[Any, ...], _Unit | None] = {}
        self._sizes: dict[tuple[Any, ...], int] = {}

    def __call__(self, outer: Partition, op: Op) -> bool:
        """Partitions an operation if it has a body, and says whether it did."""
        if (forms := _forms(outer, op)) is None:
            return False
        if unit := self._unit(outer.settings, op, forms):
            _emit(outer, op, unit)
            return True
        if outer.nested:
            raise NeedsJoin
        results = self._write_out(outer, op, forms)
        for value, result in zip(op.outputs, results or (), strict=False):
            outer.alias(value, result)
            if result in outer.stacks:
                outer.stacks[value] = outer.stacks[result]
        return results is not None

    def _unit(self, settings: Settings, op: Op, forms: list[Form]) -> _Unit | None:
        """Returns how an operation runs on a piece, or None if it has effects or needs a join."""
        key = op.eqn, *forms
        if key not in self._units:
            self._units[key] = None
            if not op.effectful:
                with contextlib.suppress(NeedsJoin):
                    self._units[key] = _UNITS[op.name](settings._replace(control=self), op, forms)
        return self._units[key]

    def _written_size(self, settings: Settings, op: Op, forms: list[Form]) -> int:
        """Foretells the equations that scans add if an operation is written out, by trying a step.

        A scan that is too long on its own is not counted, since it runs whole wherever it stands.
        """
        key, inside = (op.eqn, *forms), []
        if key in self._sizes:
            return self._sizes[key]

        def count(trial: Partition, inner: Op) -> bool:
            if (forms := _forms(trial, inner)) is None:
                return False
            if unit := self._unit(settings, inner, forms):
                _emit(trial, inner, unit)
            elif inner.name != "scan" or _steps_size(inner) <= _MOST_EQUATIONS:
                inside.append(self._written_size(settings, inner, forms))
            return unit is not None

        given = forms[1:] if op.name == "cond" else forms
        if op.name == "scan":
            first = sum(scan_layout(op))
            stepped = [None if isinstance(f, Cut) and f.axis == 0 else f for f in forms[first:]]
            given = forms[:first] + _shifted(stepped, -1)
        for body in _bodies(op):
            Partition(settings._replace(control=count), nested=False).run(flatten(body), given)
        size = sum(inside)
        self._sizes[key] = (
            _steps_size(op) + op.params["length"] * size if op.name == "scan" else size
        )
        return self._sizes[key]

    def _write_out(self, outer: Partition, op: Op, forms: list[Form]) -> list[Value] | None:
        match op.name:
            case "scan" if self._written_size(outer.settings, op, forms) <= self._allowance:
                return self._unroll(outer, op)
            case "cond":
                return _all_branches(outer, op)
            case "remat2":
                return outer.splice(flatten(op.params["jaxpr"], op.inputs))
            case "jtrain_microbatch" if _is_served(outer.settings, op, forms):
                return outer.splice(flatten(op.params["jaxpr"], op.inputs))
        return None

    def _unroll(self, outer: Partition, op: Op) -> list[Value] | None:
        consts, carries = scan_layout(op)
        length, xs = op.params["length"], op.inputs[consts + carries :]
        if not length or any(cut.axis == 0 for x in xs for cut in outer.cuts(x)[:1]):
            return None

        def element(x: Value, i: int) -> Value:
            if x in outer.stacks:
                return outer.stacks[x][i]
            return outer.apply(lambda x: lax.index_in_dim(x, i, keepdims=False), [x], op)[0]

        # The steps get equal allowances for the loops inside them, so that all are treated alike.
        each, left = divmod(self._allowance - _steps_size(op), length)
        carry, steps = op.inputs[consts : consts + carries], {}
        for i in range(length)[:: -1 if op.params["reverse"] else 1]:
            operands = [*op.inputs[:consts], *carry, *(element(x, i) for x in xs)]
            self._allowance = each
            results = outer.splice(flatten(op.params["jaxpr"], operands))
            left += self._allowance
            carry, steps[i] = results[:carries], results[carries:]
        self._allowance = left
        ys = []
        for parts in zip(*(steps[i] for i in range(length)), strict=True):
            ys += outer.apply(lambda *parts: jnp.stack(parts), parts, op)
            outer.stacks[ys[-1]] = list(parts)
        return carry + ys


def _steps_size(scan: Op) -> int:
    """Returns the equations of all of a scan's steps, with the loops inside them left as loops."""
    return scan.params["length"] * sum(1 for _ in equations(scan.params["jaxpr"].jaxpr))


def _forms(outer: Partition, op: Op) -> list[Form] | None:
    """Returns the forms of the operands, if the operation has a body that a cut reaches."""
    if op.name not in _UNITS:
        return None
    forms = [_form(outer, value) for value in op.inputs]
    return forms if outer.nested or any(isinstance(form, Cut) for form in forms) else None


def _form(outer: Partition, value: Value) -> Form:
    form = outer.native(value).form
    if isinstance(form, Fold):
        return form if outer.nested else None
    return form or next(iter(outer.cuts(value)), None)


def _emit(outer: Partition, op: Op, unit: _Unit) -> None:
    if any(body.pinned for body in unit.bodies):
        # The same loop makes the same decisions from the same bits.
        level = max(outer.native(value).level for value in op.inputs)
        fresh = (value for value in op.inputs if outer.native(value).level == level)
        outer.decisions.pin(op, outer.decisions.drifting.intersection(fresh))
    outer.emit(op, unit.way, unit.bodies)
    whole = [i for i, form in enumerate(unit.way.outputs) if form is None]
    if outer.nested or not whole:
        return
    # Results that no piece touches, such as a threaded key, are computed outside the loops too.
    known = [i for i, form in enumerate(unit.way.inputs) if form is None]

    def untouched(*args: Any) -> list[Any]:
        given = dict(zip(known, args, strict=True))
        filled = [given[i] if i in given else _blank(v) for i, v in enumerate(op.inputs)]
        results = op.replay(*filled)
        return [results[i] for i in whole]

    operands = [op.inputs[i] for i in known]
    jaxpr = prune(jax.make_jaxpr(untouched)(*(value.aval for value in operands)))
    graph = flatten(jaxpr, operands, op.origin)
    for i, result in zip(whole, outer.splice(graph), strict=True):
        outer.alias(op.outputs[i], result)


def _blank(value: Value) -> jax.Array:
    sharding = value.aval.sharding if any(value.aval.sharding.spec) else None
    return typed_as(jnp.zeros(value.shape, value.dtype, out_sharding=sharding), value.aval)


def _taken(programs: Sequence[Program], index: int) -> Cut | None:
    """Returns the cut of a whole input if the bodies read nothing else of it."""
    forms: set[Form] = set()
    for program in programs:
        slot = program.inputs[index]
        forms.update([None] * (slot in program.outputs))
        for node in program.nodes:
            if slot in node.inputs:
                forms.add(node.outputs[0].form if node.kind is Kind.TAKE else None)
    form = forms.pop() if len(forms) == 1 else None
    return form if isinstance(form, Cut) else None


def _settle(
    settings: Settings, jaxpr: Any, forms: Sequence[Form], carries: slice
) -> tuple[list[Form], Program]:
    """Finds forms for a body's inputs such that its carries come out as they went in."""
    forms = list(forms)
    for _ in range(len(forms) + 1):  # Each round but the last gives one more input a form.
        body = _Body(settings, jaxpr, forms)
        results, new = body.results(), list(forms)
        new[carries] = [old or result for old, result in zip(forms[carries], results, strict=False)]
        if new == forms:
            program = body.program(forms[carries] + results[len(forms[carries]) :])
            new = [form or _taken([program], i) for i, form in enumerate(forms)]
            if new == forms:
                return forms, program
        forms = new
    raise AssertionError("The forms of a loop's carries did not settle.")


def _shifted(forms: Sequence[Form], by: int) -> list[Form]:
    return [form.shift(by) if isinstance(form, Cut) else form for form in forms]


def _scan(settings: Settings, op: Op, forms: list[Form]) -> _Unit:
    consts, carries = scan_layout(op)
    first = consts + carries
    if steps := next((f for f in forms[first:] if isinstance(f, Cut) and f.axis == 0), None):
        return _map(settings, op, steps)
    inner = forms[:first] + _shifted(forms[first:], -1)
    inner, body = _settle(settings, op.params["jaxpr"], inner, slice(consts, first))
    results = [slot.form for slot in body.outputs]
    inputs = inner[:first] + _shifted(inner[first:], 1)
    outputs = results[:carries] + _shifted(results[carries:], 1)
    return _Unit(Way(inputs, outputs, functools.partial(_run_scan, op, body)), [body])


def _map(settings: Settings, op: Op, steps: Cut) -> _Unit:
    """Cuts the scanned axis itself, which is sound if no step hands anything to the next."""
    consts, carries = scan_layout(op)
    if carries:
        raise NeedsJoin
    body = _Body(settings, op.params["jaxpr"], [None] * len(op.inputs))
    program = body.program([None] * len(op.outputs))
    inputs = [None] * consts + [steps] * (len(op.inputs) - consts)
    run = functools.partial(_run_map, op, program, steps)
    return _Unit(Way(inputs, [steps] * len(op.outputs), run), [program])


def _run_map(op: Op, body: Program, steps: Cut, piece: Piece, *args: Any) -> list[Any]:
    """Skips the steps that the piece does not own, since a body may loop, branch or call out."""
    consts, _ = scan_layout(op)
    if not piece.owns_all(steps):
        piece, args = _alone(piece, args)

    def run(xs: Any) -> list[Any]:
        return list(map(plain, body(piece, *args[:consts], *xs)))

    def skip(xs: Any) -> list[Any]:
        blanks = (
            (slot.value, jnp.zeros(slot.value.shape, slot.value.dtype)) for slot in body.outputs
        )
        return [typed_as(blank, value.aval) for value, blank in blanks]

    def step(_: None, row: Any) -> Any:
        owned, xs = row
        return None, run(xs) if piece.owns_all(steps) else lax.cond(owned, run, skip, xs)

    options = {name: op.params[name] for name in ("reverse", "unroll")}
    return lax.scan(step, None, (piece.owned(steps), args[consts:]), **options)[1]


def _alone(piece: Piece, args: Sequence[Any]) -> tuple[Piece, tuple[Any, ...]]:
    """Prepares for work that devices do different amounts of, so that nothing may cross in it."""
    return dataclasses.replace(piece, layout=Layout()), tuple(map(plain, args))


def _run_scan(op: Op, body: Program, piece: Piece, *args: Any) -> list[Any]:
    consts, carries = scan_layout(op)

    def step(carry: Any, xs: Any) -> Any:
        results = body(piece, *args[:consts], *carry, *xs)
        ys = map(stacked, results[carries:], body.outputs[carries:], op.outputs[carries:])
        return list(map(plain, results[:carries])), list(ys)

    def stacked(y: Any, slot: Slot, stack: Value) -> Any:
        parts = piece.parts(stack, slot.form)
        layered = slot.form is Fold.SUM and not along_first(parts, len(stack.shape))
        return scattered(y, parts) if layered else y

    def scanned(x: Any) -> Any:
        return plain(x) if isinstance(x, Shard) and along_first(x.parts, x.block.ndim) else x

    options = {name: op.params[name] for name in ("reverse", "unroll")}
    start = list(map(plain, args[consts : consts + carries]))
    xs = list(map(scanned, args[consts + carries :]))
    carry, ys = lax.scan(step, start, xs, op.params["length"], **options)
    return carry + ys


def _while(settings: Settings, op: Op, forms: list[Form]) -> _Unit:
    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    inner, body = _settle(settings, op.params["body_jaxpr"], forms[tests:], slice(consts, None))
    condition = _Body(settings, op.params["cond_jaxpr"], forms[:tests] + inner[consts:])
    # Under `vmap`, each example has a condition of its own, and stops when that fails.
    ndim = len(condition.graph.outputs[0].shape)
    flag = next(
        (form for form in inner[consts:] if isinstance(form, Cut) and form.axis < ndim), None
    )
    if flag and inner[consts:] != [flag] * len(op.outputs):
        start = inner[:consts] + [flag] * len(op.outputs)
        inner, body = _settle(settings, op.params["body_jaxpr"], start, slice(consts, None))
        condition = _Body(settings, op.params["cond_jaxpr"], forms[:tests] + inner[consts:])
    test = condition.program([flag])

    def run(piece: Piece, *args: Any) -> list[Any]:
        piece, args = _alone(piece, args)

        def going(carry: Any) -> Any:
            (flags,) = test(piece, *args[:tests], *carry)
            return piece.mask(flags, flag, False) if flag else flags

        def step(carry: Any) -> Any:
            new = body(piece, *args[tests : tests + consts], *carry)
            if not ndim:
                return new
            keep = going(carry)
            return [jnp.where(expand(keep, a.ndim), a, b) for a, b in zip(new, carry, strict=True)]

        return lax.while_loop(lambda c: jnp.any(going(c)), step, list(args[tests + consts :]))

    return _Unit(Way(forms[:tests] + inner, inner[consts:], run), [test, body])


def _cond(settings: Settings, op: Op, forms: list[Form]) -> _Unit:
    def partitioned(forms: list[Form]) -> tuple[list[Form], list[Program]]:
        bodies = [_Body(settings, branch, forms) for branch in op.params["branches"]]
        options = zip(*(body.results() for body in bodies), strict=True)
        results = [next(filter(None, option), None) for option in options]
        return results, [body.program(results) for body in bodies]

    results, branches = partitioned(operands := forms[1:])
    if (taken := [form or _taken(branches, i) for i, form in enumerate(operands)]) != operands:
        results, branches = partitioned(operands := taken)

    def run(piece: Piece, index: Any, *args: Any) -> list[Any]:
        def take(branch: Program, *args: Any) -> list[Any]:
            return list(map(plain, branch(piece, *args)))

        options = [functools.partial(take, branch) for branch in branches]
        if not (platforms := op.params.get("branches_platforms")):
            return lax.switch(index, options, *args)
        pairs = zip(platforms, options, strict=True)
        named = {name: option for names, option in pairs for name in names or ["default"]}
        return lax.platform_dependent(*args, **named)

    return _Unit(Way([None, *operands], results, run), branches)


def _checkpoint(settings: Settings, op: Op, forms: list[Form]) -> _Unit:
    forms, body = _settle(settings, op.params["jaxpr"], forms, slice(0))

    def run(piece: Piece, *args: Any) -> list[Any]:
        # The barrier keeps XLA from sharing this work with the forward pass.
        return body(piece, *(lax.optimization_barrier(args) if op.params["prevent_cse"] else args))

    return _Unit(Way(forms, [slot.form for slot in body.outputs], run), [body])


def _request(settings: Settings, op: Op, forms: list[Form]) -> _Unit:
    """A `microbatch` inside this one cuts each piece again, as it was asked to."""
    forms, body = _settle(settings, op.params["jaxpr"], forms, slice(0))

    def run(piece: Piece, *args: Any) -> list[Any]:
        args = tuple(map(plain, args))
        jaxpr, consts = hoisted(jax.make_jaxpr(functools.partial(body, piece))(*args))
        request = op.params["request"]
        own = request._replace(devices=Devices())
        axes = (*[None] * len(consts), *op.params["axes"])
        return op.bind(*consts, *args, jaxpr=jaxpr, axes=axes, request=own)

    return _Unit(Way(forms, [slot.form for slot in body.outputs], run), [body])


def _is_served(settings: Settings, op: Op, forms: list[Form]) -> bool:
    """Says whether the outer cut is along the axis of an inner `microbatch`, and no coarser."""
    count, memory = op.params["request"][:2]
    pairs = zip(forms, op.params["axes"], strict=True)
    same_axis = any(isinstance(form, Cut) and form.axis == axis for form, axis in pairs)
    return same_axis and memory is None and count <= settings.pieces


def _harmless(program: Any) -> bool:
    return all(
        op.name in _HARMLESS and all(map(_harmless, _bodies(op))) for op in flatten(program).ops
    )


def _bodies(op: Op) -> list[Any]:
    if op.name == "cond":
        return list(op.params["branches"])
    return [op.params["jaxpr"]] if op.name in ("scan", "remat2", "jtrain_microbatch") else []


def _all_branches(outer: Partition, op: Op) -> list[Value] | None:
    """Computes every branch and selects, unless one that is not taken might act, or never end."""
    branches = op.params["branches"]
    if op.effectful or op.params.get("branches_platforms") or not all(map(_harmless, branches)):
        return None
    results = [outer.splice(flatten(branch, op.inputs[1:])) for branch in branches]

    def select(index: Any, *options: Any) -> Any:
        return functools.reduce(
            lambda kept, i: jnp.where(index == i, options[i], kept),
            range(1, len(options)),
            options[0],
        )

    return [
        outer.apply(select, [op.inputs[0], *options], op)[0]
        for options in zip(*results, strict=True)
    ]


_UNITS: dict[str, Callable[[Settings, Op, list[Form]], _Unit]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "jtrain_microbatch": _request,
}


def partition(
    jaxpr: core.Jaxpr, axes: Sequence[int | None], small: float, pieces: int, unrolls: bool = True
) -> Program:
    """Partitions a whole function, starting at one axis of some of its inputs.

    Unless it `unrolls` them, scans with a join inside stay whole.
    """
    shapes = [getattr(var.aval, "shape", ()) for var in jaxpr.invars]
    cuts = [
        Cut.along(axis, shape[axis]) if axis is not None and shape[axis] > 1 else None
        for axis, shape in zip(axes, shapes, strict=True)
    ]
    lengths = tuple(dict.fromkeys(cut.rows for cut in cuts if cut))

    def attempt(cuts: list[Cut | None], regroups: bool) -> Program:
        graph = flatten(jaxpr)
        parts = Partition(
            Settings(small, lengths, pieces, Control(unrolls), regroups), nested=False
        )
        inputs = parts.run(graph, cuts)
        return parts.program(inputs, [parts.get(value, None) for value in graph.outputs])

    for _ in range(_MOST_REGROUPINGS):
        try:
            return attempt(cuts, regroups=True)
        except hints.Regroup as regroup:
            regrouped = [cut and regroup.apply(cut) for cut in cuts]
        if regrouped == cuts:
            break
        cuts = regrouped
    return attempt(cuts, regroups=False)
