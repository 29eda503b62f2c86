"""Lets a cut start along an axis that no argument has, such as that of a grid or of random samples.

A cut starts at an input. So the function gets one more, a vector of zeros as long as the axis,
which is added to the indices and the random bits that the axis comes from.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jtrain._src.core.extend import source_info_util
from jtrain._src.core.jaxprs import hoisted
from jtrain._src.microbatch.axes import unanchored
from jtrain._src.microbatch.graph import Graph, Value, flatten

_MAKERS = "iota", "random_bits"


def anchored(jaxpr: Any) -> tuple[Any, list[Any]] | None:
    """Returns the function with further inputs in front and their values, if it needs any."""
    graph = flatten(jaxpr)
    makers = {op for op in graph.ops if op.name in _MAKERS}
    places = sorted(unanchored(graph), key=lambda place: place[0].shape[place[1]])
    if not (axes := {value: axis for value, axis in places if value.op in makers}):
        return None
    zeros = {n: np.zeros(n, np.uint8) for n in {v.shape[axis] for v, axis in axes.items()}}
    traced = jax.make_jaxpr(functools.partial(_run, graph, axes))(zeros, *jaxpr.in_avals)
    pure, consts = hoisted(traced)
    return pure, consts + jax.tree.leaves(zeros)


def _run(graph: Graph, axes: dict[Value, int], zeros: dict[int, Any], *args: Any) -> list[Any]:
    env = dict(zip(graph.inputs, args, strict=True))
    for op in graph.ops:
        results = op.replay(*(env.get(value, value.constant) for value in op.inputs))
        for value, x in zip(op.outputs, results, strict=True):
            if (axis := axes.get(value)) is not None:
                with source_info_util.user_context(op.origin):
                    x += lax.broadcast_in_dim(zeros[x.shape[axis]].astype(x.dtype), x.shape, [axis])
            env[value] = x
    return [env.get(value, value.constant) for value in graph.outputs]
