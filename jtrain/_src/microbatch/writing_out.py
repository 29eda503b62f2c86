"""Replaces a loop, a branch or a call by its body, so that loops over pieces can end inside it.

Unlike a plan in place, this need not hold the operands and results whole. But it costs a copy of
the body for each step of a scan, and the work of every branch of a `cond`.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jtrain._src.microbatch.cuts import Cut, Form
from jtrain._src.microbatch.graph import Op, Value, bodies, flatten, scan_layout
from jtrain._src.microbatch.partition import Partition
from jtrain._src.microbatch.rules import FOREIGN, RULES
from jtrain._src.microbatch.rules.factor import ITERATING

# These end soon, and do no harm, whatever their operands hold.
_HARMLESS = (RULES.keys() - ITERATING - FOREIGN.keys()) | {
    *("scan", "cond", "remat2"),
    *("axis_index", "empty2", "platform_index", "zeros_like"),
    *("rng_bit_generator", "rng_uniform"),
}


def copies(op: Op) -> int:
    """Returns the most copies of one body that writing out the scans in an operation would make."""
    inner = (copies(inner) for body in bodies(op) for inner in body.ops)
    return (op.params["length"] if op.name == "scan" else 1) * max(inner, default=1)


def unrolled(outer: Partition, op: Op) -> list[Value] | None:
    """Writes out the steps of a scan, unless they are themselves what is cut."""
    consts, carries = scan_layout(op)
    length, xs = op.params["length"], op.inputs[consts + carries :]
    if not length or any(cut.axis == 0 for x in xs for cut in outer.cuts(x)[:1]):
        return None

    def element(x: Value, i: int) -> Value:
        if x in outer.stacks:
            return outer.stacks[x][i]
        return outer.apply(lambda x: lax.index_in_dim(x, i, keepdims=False), [x], op)[0]

    carry, steps = op.inputs[consts : consts + carries], {}
    for i in range(length)[:: -1 if op.params["reverse"] else 1]:
        operands = [*op.inputs[:consts], *carry, *(element(x, i) for x in xs)]
        results = outer.splice(flatten(op.params["jaxpr"], operands))
        carry, steps[i] = results[:carries], results[carries:]
    ys = []
    for parts in zip(*(steps[i] for i in range(length)), strict=True):
        ys += outer.apply(lambda *parts: jnp.stack(parts), parts, op)
        outer.stacks[ys[-1]] = list(parts)
    return carry + ys


def inlined(outer: Partition, op: Op) -> list[Value]:
    return outer.splice(flatten(op.params["jaxpr"], op.inputs))


def is_served(op: Op, forms: list[Form], pieces: int) -> bool:
    """Says whether the outer cut is along the axis of an inner `microbatch`, and no coarser."""
    count, memory = op.params["request"][:2]
    pairs = zip(forms, op.params["axes"], strict=True)
    same_axis = any(isinstance(form, Cut) and form.axis == axis for form, axis in pairs)
    return same_axis and memory is None and count <= pieces


def _is_harmless(op: Op) -> bool:
    inner = (inner for body in bodies(op) for inner in body.ops)
    return op.name in _HARMLESS and all(map(_is_harmless, inner))


def all_branches(outer: Partition, op: Op) -> list[Value] | None:
    """Computes every branch and selects, unless one that is not taken might act, or never end."""
    branches = op.params["branches"]
    if op.effectful or op.params.get("branches_platforms") or not _is_harmless(op):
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
