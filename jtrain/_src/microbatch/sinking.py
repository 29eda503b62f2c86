"""Moves a large value that a loop only reads into the loop's body, where it can be cut.

The kernel matrix of an iterative solver is such a value. So is whatever a scan's body computes from
its constants alone, since `grad` moves that out. Each turn then computes it again, so this is a
last resort, and its last bit may differ from turn to turn, so nothing may be decided by it.
"""

import functools
from collections.abc import Container
from typing import Any, TypeAlias

import jax
from jax import lax

from jtrain._src.core.extend import core, source_info_util
from jtrain._src.microbatch.discrete import copies, may_decide
from jtrain._src.microbatch.graph import Graph, Op, Value, bodies, flatten, scan_layout
from jtrain._src.microbatch.masks import is_mask, made_anew, recipe
from jtrain._src.microbatch.replaying import decides_inside, read, scan_as
from jtrain._src.microbatch.rules.cost import PRODUCTS

# A loop, and the place of one of its operands.
Operand: TypeAlias = tuple[Op, int]


def sinkable(graph: Graph) -> dict[Operand, Value]:
    """Returns the constants of loops that their bodies could compute."""
    found = {}
    for op in filter(_is_plain_loop, graph.ops):
        for number, place in enumerate(_constants(op)):
            if is_mask(value := op.inputs[place]):
                is_sound = op.name == "while"  # A scan gets its masks from `sweeps.py`.
            else:
                is_sound = bool(recipe(value, exact=False)) and _decides_nothing(op, number)
            if is_sound:
                found[op, place] = value
    return found


def sunk(graph: Graph, chosen: Container[Operand]) -> core.ClosedJaxpr:
    """Returns the function in which the loops compute the chosen operands in each turn."""

    def fn(*args: Any) -> list[Any]:
        env = dict(zip(graph.inputs, args, strict=True))

        def operands(op: Op, places: range) -> list[Any]:
            values = ((op.inputs[place], (op, place) in chosen) for place in places)
            return [made_anew(x, env, is_mask(x)) if anew else read(env, x) for x, anew in values]

        for op in graph.ops:
            given = [read(env, value) for value in op.inputs]
            if any((op, place) in chosen for place in range(len(given))):
                loop = _scan if op.name == "scan" else _while
                results = loop(op, functools.partial(operands, op, _constants(op)), given)
            else:
                results = op.replay(*given)
            env.update(zip(op.outputs, results, strict=True))
        return [read(env, value) for value in graph.outputs]

    return jax.make_jaxpr(fn)(*(value.aval for value in graph.inputs))


def _scan(op: Op, constants: Any, given: list[Any]) -> list[Any]:
    fixed, carried = scan_layout(op)

    def step(carry: list[Any], xs: list[Any]) -> Any:
        results = core.jaxpr_as_fun(op.params["jaxpr"])(*constants(), *carry, *xs)
        return results[:carried], results[carried:]

    start, xs = given[fixed : fixed + carried], given[fixed + carried :]
    end, ys = scan_as(op, step, start, xs, op.params["length"])
    return end + ys


def _while(op: Op, constants: Any, given: list[Any]) -> list[Any]:
    going, turn = (core.jaxpr_as_fun(op.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    own = _constants(op)
    with source_info_util.user_context(op.origin):
        return lax.while_loop(
            lambda carry: going(*given[: own.start], *carry)[0],
            lambda carry: turn(*constants(), *carry),
            given[own.stop :],
        )


def _is_plain_loop(op: Op) -> bool:
    """Under `vmap`, a `while` may have a flag for each example, which `while_loop` refuses."""
    has_one_flag = op.name == "while" and not op.params["cond_jaxpr"].out_avals[0].shape
    return (has_one_flag or op.name == "scan") and not op.effectful


def _constants(op: Op) -> range:
    """Returns the places of the operands that each turn of a loop's body is given."""
    if op.name == "scan":
        return range(scan_layout(op)[0])
    return range(first := op.params["cond_nconsts"], first + op.params["body_nconsts"])


def _decides_nothing(loop: Op, number: int) -> bool:
    """Says whether the elements of a constant are summed up before anything can tie with them."""
    body = flatten(loop.params["jaxpr" if loop.name == "scan" else "body_jaxpr"])
    reached, copied = {body.inputs[number]}, {body.inputs[number]}
    for op in (op for op in body.ops if not reached.isdisjoint(op.inputs)):
        if may_decide(op) or decides_inside(op):
            return False
        if op.name != "reduce_sum" and op.name not in PRODUCTS:
            reached.update(op.outputs)
        if (copies(op) or bodies(op)) and not copied.isdisjoint(op.inputs):
            copied.update(op.outputs)
    return copied.isdisjoint(body.outputs)
