"""Plans a loop or a branch with a join inside where it stands.

It runs once, with whole operands and results, and each body has loops over pieces of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jtrain._src.core.tree import expand
from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.graph import Op, scan_layout
from jtrain._src.microbatch.nodes import InPlace, Program
from jtrain._src.microbatch.units import switch

Hints = list[Cut | None]
Bodies = Sequence[Callable[..., list[Any]]]


class Level(NamedTuple):
    """A program from whole inputs to whole results, and how those `results` would be cut."""

    program: Program
    results: Hints


class Placed(NamedTuple):
    """How an operation runs in place, and how its `results` would be cut."""

    run: InPlace
    results: Hints


Planner = Callable[[Any, Hints], Level]


def placed(plan: Planner, op: Op, hints: Hints) -> Placed:
    """Plans the bodies of a `scan`, a `while` or a `cond`, whose operands have these hints."""
    programs, results, around = _KINDS[op.name](plan, op, hints)
    return Placed(InPlace(op.replay, programs, functools.partial(around, op)), results)


def _settle(plan: Planner, jaxpr: Any, hints: Hints, carries: slice) -> Level:
    """Plans a body such that a carry that comes out with a hint also goes in with one."""
    for _ in range(len(hints) + 1):  # Each round but the last gives one more carry a hint.
        (program, results), new = plan(jaxpr, hints), list(hints)
        new[carries] = [old or result for old, result in zip(hints[carries], results, strict=False)]
        if new == hints:
            return Level(program, new[carries] + results[len(new[carries]) :])
        hints = new
    raise AssertionError("The hints of a loop's carries did not settle.")


def _scan(plan: Planner, op: Op, hints: Hints) -> tuple[list[Program], Hints, Any]:
    consts, carries = scan_layout(op)
    first = consts + carries
    steps = [cut.shift(-1) if cut and cut.axis else None for cut in hints[first:]]
    body, results = _settle(plan, op.params["jaxpr"], hints[:first] + steps, slice(consts, first))
    along_steps = next((cut for cut in hints[first:] if cut and not cut.axis), None)
    stacks = [cut.shift(1) if cut else along_steps for cut in results[carries:]]
    return [body], results[:carries] + stacks, _run_scan


def _run_scan(op: Op, bodies: Bodies, *args: Any) -> list[Any]:
    consts, carries = scan_layout(op)

    def step(carry: Any, xs: Any) -> Any:
        results = bodies[0](*args[:consts], *carry, *xs)
        return results[:carries], results[carries:]

    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    start, xs = list(args[consts : consts + carries]), args[consts + carries :]
    carry, ys = lax.scan(step, start, xs, **options)
    return carry + ys


def _while(plan: Planner, op: Op, hints: Hints) -> tuple[list[Program], Hints, Any]:
    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    body, results = _settle(plan, op.params["body_jaxpr"], hints[tests:], slice(consts, None))
    test = plan(op.params["cond_jaxpr"], hints[:tests] + results).program
    return [test, body], results, _run_while


def _run_while(op: Op, bodies: Bodies, *args: Any) -> list[Any]:
    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    test, body = bodies

    def flagged(carry: list[Any]) -> Any:
        return test(*args[:tests], *carry)[0], carry

    def step(state: Any) -> Any:
        going, old = state
        new = body(*args[tests : tests + consts], *old)
        if jnp.ndim(going):  # Under `vmap`, each element has a condition of its own.
            new = [jnp.where(expand(going, a.ndim), a, b) for a, b in zip(new, old, strict=True)]
        return flagged(new)

    start = flagged(list(args[tests + consts :]))
    return lax.while_loop(lambda state: jnp.any(state[0]), step, start)[1]


def _cond(plan: Planner, op: Op, hints: Hints) -> tuple[list[Program], Hints, Any]:
    levels = [plan(branch, hints[1:]) for branch in op.params["branches"]]
    options = zip(*(level.results for level in levels), strict=True)
    results = [next(filter(None, option), None) for option in options]
    return [level.program for level in levels], results, switch


_KINDS = {"scan": _scan, "while": _while, "cond": _cond}
KINDS = _KINDS.keys()
