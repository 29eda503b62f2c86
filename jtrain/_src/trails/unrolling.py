"""Writes out the loops and branches that finish totals inside, so that those can be carried.

A sum that a loop merely adds to needs none of this. A ratio in each layer of a `scan` does.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtrain._src.core.batch import Batch
from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import equations
from jtrain._src.core.tree import structure_of
from jtrain._src.microbatch.graph import Op, scan_layout
from jtrain._src.trails.follow import Followed, follow
from jtrain._src.trails.lengths import graph_of

# More equations than these take minutes to compile.
_MOST_EQUATIONS = 20_000


def with_totals_in_view(fn: Callable[..., Any], shared: Sequence[Any], batch: Batch) -> Followed:
    """Follows `fn(*shared, batch)` and its twin, with such loops and branches written out."""
    followed = follow(fn, shared, batch, doubled=True)
    while hiding := {i: op for i, op in enumerate(followed.graph.ops) if _hides(followed, op)}:
        size = len(followed.graph.ops) + sum(map(_equations, hiding.values()))
        if size > _MOST_EQUATIONS:
            raise ValueError(
                f"{max(hiding.values(), key=_equations)} finishes totals over the examples in each "
                "of its steps, and is too long to write out. Return the sums and counts from the "
                "loop, and divide after it."
            )
        fn = functools.partial(_written_out, fn, set(hiding))  # Each round takes off one level.
        followed = follow(fn, shared, batch, doubled=True)
    return followed


def _hides(followed: Followed, op: Op) -> bool:
    if op.name not in _WRITERS or op.effectful or op.params.get("branches_platforms"):
        return False
    results = [followed.trails[value] for value in op.outputs]
    hidden = (t for t in results if t.totals and not (t.rows or t.coupled or t.fold))
    return any(followed.trails[value].rows for value in op.inputs) and any(hidden)


def _equations(op: Op) -> int:
    inside = sum(1 for body in core.jaxprs_in_params(op.params) for _ in equations(body))
    return inside * op.params.get("length", 1)


def _written_out(fn: Callable[..., Any], places: Collection[int], *args: Any) -> Any:
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    graph = graph_of(program)
    env = dict(zip(graph.inputs, jax.tree.leaves(args), strict=True))
    for index, op in enumerate(graph.ops):
        run = functools.partial(_WRITERS[op.name], op) if index in places else op.replay
        results = run(*(env.get(value, value.constant) for value in op.inputs))
        env.update(zip(op.outputs, results, strict=True))
    return structure_of(shapes).unflatten(env.get(v, v.constant) for v in graph.outputs)


def _steps(op: Op, *args: Any) -> list[Any]:
    consts, carries = scan_layout(op)
    carry, xs, ys = list(args[consts : consts + carries]), args[consts + carries :], {}
    for i in range(op.params["length"])[:: -1 if op.params["reverse"] else 1]:
        results = core.jaxpr_as_fun(op.params["jaxpr"])(*args[:consts], *carry, *(x[i] for x in xs))
        carry, ys[i] = results[:carries], results[carries:]
    return carry + [jnp.stack(parts) for parts in zip(*map(ys.get, sorted(ys)), strict=True)]


def _branches(op: Op, index: Any, *args: Any) -> list[Any]:
    results = [core.jaxpr_as_fun(branch)(*args) for branch in op.params["branches"]]
    return [jax.lax.select_n(index, *options) for options in zip(*results, strict=True)]


def _inlined(op: Op, *args: Any) -> list[Any]:
    return core.jaxpr_as_fun(op.params["jaxpr"])(*args)


_WRITERS: dict[str, Callable[..., list[Any]]] = {
    "scan": _steps,
    "cond": _branches,
    "jtrain_microbatch": _inlined,
}
