"""Runs a loop, a branch or a checkpoint on one piece at a time, with a partitioned body."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.jaxprs import hoisted
from jtrain._src.core.tree import expand
from jtrain._src.microbatch.cuts import Cut, Fold, Form, Piece, typed_as
from jtrain._src.microbatch.graph import Graph, Op, Value, flatten, scan_layout
from jtrain._src.microbatch.nodes import Kind, Program, Slot, Whole
from jtrain._src.microbatch.partition import Partition, Settings
from jtrain._src.microbatch.rules import equinox
from jtrain._src.microbatch.rules.factor import Way
from jtrain._src.microbatch.run import Devices
from jtrain._src.microbatch.shards import Layout, Shard, along_first, plain, scattered
from jtrain._src.microbatch.stopping import Stopping, stopping_of


class Unit(NamedTuple):
    """How an operation with bodies runs on a piece."""

    way: Way
    bodies: list[Program]


def unit_of(settings: Settings, op: Op, forms: list[Form]) -> Unit | None:
    """Returns how an operation runs on a piece, or None if it has effects or needs a join."""
    return None if op.effectful else _sound(UNITS[op.name](_in_piece(settings), op, forms))


def _in_piece(settings: Settings) -> Settings:
    return settings._replace(small=0, may_join=False)


def _sound(unit: Unit | None) -> Unit | None:
    return None if unit is None or any(map(_joins, unit.bodies)) else unit


def _joins(program: Program) -> bool:
    return any(node.kind is Kind.JOIN for node in program.nodes)


class _Body:
    """A partitioned body whose results can still be asked for in other forms."""

    def __init__(self, settings: Settings, graph: Graph, forms: Sequence[Form]) -> None:
        self.graph, self.partition = graph, Partition(settings)
        self.inputs = list(map(self.partition.give, graph.inputs, forms))
        self.partition.splice(graph)

    def results(self) -> list[Form]:
        """Returns each result's form. One that the body also made in pieces comes in pieces."""
        return [
            next(filter(None, self.partition.slots[self.partition.native(value).value]), None)
            for value in self.graph.outputs
        ]

    def program(self, forms: Sequence[Form]) -> Program:
        outputs = list(map(self.partition.get, self.graph.outputs, forms))
        program = self.partition.program(self.inputs, outputs)
        for node in program.nodes:
            if node.op and isinstance(node.run, Whole):
                node.run = Whole(node.op.bind)  # It too runs on one device.
        return program


def _taken(programs: Sequence[Program], index: int) -> Cut | None:
    """Returns the cut of a whole input if the bodies read nothing else of it."""
    forms: set[Form] = set()
    for program in programs:
        slot = program.inputs[index]
        if slot in program.outputs:
            forms.add(None)
        for node in program.nodes:
            if slot in node.inputs:
                forms.add(node.outputs[0].form if node.kind is Kind.TAKE else None)
    form = forms.pop() if len(forms) == 1 else None
    return form if isinstance(form, Cut) else None


def _settle(
    settings: Settings, jaxpr: Any, forms: Sequence[Form], carries: slice
) -> tuple[list[Form], Program]:
    """Finds forms for a body's inputs such that its carries come out as they went in.

    It gives up at a body that needs a join, and returns that.
    """
    forms = list(forms)
    for _ in range(len(forms) + 1):  # Each round but the last gives one more input a form.
        body = _Body(settings, flatten(jaxpr), forms)
        results, new = body.results(), list(forms)
        new[carries] = [old or result for old, result in zip(forms[carries], results, strict=False)]
        program = body.program(new[carries] + results[len(new[carries]) :])
        if new == forms:
            new = [form or _taken([program], i) for i, form in enumerate(forms)]
        if new == forms or _joins(program):
            return forms, program
        forms = new
    raise AssertionError("The forms of a loop's carries did not settle.")


def shifted(forms: Sequence[Form], by: int) -> list[Form]:
    return [form.shift(by) if isinstance(form, Cut) else form for form in forms]


def _scan(settings: Settings, op: Op, forms: list[Form]) -> Unit | None:
    consts, carries = scan_layout(op)
    first = consts + carries
    if steps := next((f for f in forms[first:] if isinstance(f, Cut) and f.axis == 0), None):
        return _map(settings, op, steps)
    inner = forms[:first] + shifted(forms[first:], -1)
    inner, body = _settle(settings, op.params["jaxpr"], inner, slice(consts, first))
    results = [slot.form for slot in body.outputs]
    inputs = inner[:first] + shifted(inner[first:], 1)
    outputs = results[:carries] + shifted(results[carries:], 1)
    return Unit(Way(inputs, outputs, functools.partial(_run_scan, op, body)), [body])


def _map(settings: Settings, op: Op, steps: Cut) -> Unit | None:
    """Cuts the scanned axis itself, which is sound if no step hands anything to the next."""
    consts, carries = scan_layout(op)
    if carries:
        return None
    body = _Body(settings, flatten(op.params["jaxpr"]), [None] * len(op.inputs))
    program = body.program([None] * len(op.outputs))
    inputs = [None] * consts + [steps] * (len(op.inputs) - consts)
    run = functools.partial(_run_map, op, program, steps)
    return Unit(Way(inputs, [steps] * len(op.outputs), run), [program])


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


def _while(settings: Settings, op: Op, forms: list[Form]) -> Unit:
    stopping = stopping_of(op) if equinox.is_own_loop(op) else None
    if stopping and (unit := counting(settings, op, forms, stopping)):
        inputs, outputs, counted = unit.way
        return Unit(Way(inputs, outputs[:-1], lambda *args: counted(*args)[:-1]), unit.bodies)
    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    inner, body = _settle(settings, op.params["body_jaxpr"], forms[tests:], slice(consts, None))
    condition = flatten(op.params["cond_jaxpr"])
    # Under `vmap`, each example has a condition of its own, and stops when that fails.
    ndim = len(condition.outputs[0].shape)
    flag = next(
        (form for form in inner[consts:] if isinstance(form, Cut) and form.axis < ndim), None
    )
    if flag and inner[consts:] != [flag] * len(op.outputs):
        start = inner[:consts] + [flag] * len(op.outputs)
        inner, body = _settle(settings, op.params["body_jaxpr"], start, slice(consts, None))
    test = _Body(settings, condition, forms[:tests] + inner[consts:]).program([flag])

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

    return Unit(Way(forms[:tests] + inner, inner[consts:], run), [test, body])


def counting(settings: Settings, op: Op, forms: list[Form], stopping: Stopping) -> Unit | None:
    """Runs a `while any(going)` until the piece's own examples have stopped.

    A last result is added: the number of turns, of which the whole loop takes the greatest.
    """
    settings = _in_piece(settings)
    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    inner, body = _settle(settings, op.params["body_jaxpr"], forms[tests:], slice(consts, None))
    condition = _Body(settings, stopping.condition, forms[:tests] + inner[consts:])
    cut, *shared = condition.results()
    if not isinstance(cut, Cut):
        return None
    test = condition.program([cut, *[None] * len(shared)])

    def run(piece: Piece, *args: Any) -> list[Any]:
        piece, args = _alone(piece, args)

        def going(state: Any) -> Any:
            flags, *others = test(piece, *args[:tests], *state[1])
            own = piece.mask(flags != stopping.stopped, cut, False).any()
            return functools.reduce(jnp.logical_and, others, own)

        def step(state: Any) -> Any:
            return state[0] + 1, body(piece, *args[tests : tests + consts], *state[1])

        turns, end = lax.while_loop(going, step, (np.int32(0), list(args[tests + consts :])))
        return [*end, turns]

    outputs = [*inner[consts:], Fold.MAX]
    return _sound(Unit(Way(forms[:tests] + inner, outputs, run), [test, body]))


def _cond(settings: Settings, op: Op, forms: list[Form]) -> Unit:
    def partitioned(forms: list[Form]) -> tuple[list[Form], list[Program]]:
        bodies = [_Body(settings, flatten(branch), forms) for branch in op.params["branches"]]
        options = zip(*(body.results() for body in bodies), strict=True)
        results = [next(filter(None, option), None) for option in options]
        return results, [body.program(results) for body in bodies]

    results, branches = partitioned(operands := forms[1:])
    if (taken := [form or _taken(branches, i) for i, form in enumerate(operands)]) != operands:
        results, branches = partitioned(operands := taken)

    def run(piece: Piece, index: Any, *args: Any) -> list[Any]:
        def take(branch: Program, *args: Any) -> list[Any]:
            return list(map(plain, branch(piece, *args)))

        return switch(op, [functools.partial(take, branch) for branch in branches], index, *args)

    return Unit(Way([None, *operands], results, run), branches)


def switch(op: Op, options: Sequence[Callable[..., Any]], index: Any, *args: Any) -> list[Any]:
    """Runs a `cond` with other functions as its branches."""
    if not (platforms := op.params.get("branches_platforms")):
        return lax.switch(index, options, *args)
    pairs = zip(platforms, options, strict=True)
    named = {name: option for names, option in pairs for name in names or ["default"]}
    return lax.platform_dependent(*args, **named)


def _checkpoint(settings: Settings, op: Op, forms: list[Form]) -> Unit:
    forms, body = _settle(settings, op.params["jaxpr"], forms, slice(0))

    def run(piece: Piece, *args: Any) -> list[Any]:
        # The barrier keeps XLA from sharing this work with the forward pass.
        return body(piece, *(_behind_barrier(args) if op.params["prevent_cse"] else args))

    return Unit(Way(forms, [slot.form for slot in body.outputs], run), [body])


def _behind_barrier(args: Sequence[Any]) -> list[Any]:
    """In a `shard_map`, one barrier would type all values as varying wherever any one does."""
    leaves, structure = jax.tree.flatten(list(args))
    kinds = [jax.typeof(x).manual_axis_type.varying for x in leaves]
    groups = {
        kind: iter(
            lax.optimization_barrier([x for x, k in zip(leaves, kinds, strict=True) if k == kind])
        )
        for kind in dict.fromkeys(kinds)
    }
    return jax.tree.unflatten(structure, [next(groups[kind]) for kind in kinds])


def _request(settings: Settings, op: Op, forms: list[Form]) -> Unit:
    """A `microbatch` inside this one cuts each piece again, as it was asked to."""
    forms, body = _settle(settings, op.params["jaxpr"], forms, slice(0))

    def run(piece: Piece, *args: Any) -> list[Any]:
        args = tuple(map(plain, args))
        jaxpr, consts = hoisted(jax.make_jaxpr(functools.partial(body, piece))(*args))
        request = op.params["request"]
        own = request._replace(devices=Devices())
        axes = (*[None] * len(consts), *op.params["axes"])
        return op.bind(*consts, *args, jaxpr=jaxpr, axes=axes, request=own)

    return Unit(Way(forms, [slot.form for slot in body.outputs], run), [body])


UNITS: dict[str, Callable[[Settings, Op, list[Form]], Unit | None]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "jtrain_microbatch": _request,
}
