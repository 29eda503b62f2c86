"""Parameters that a loss writes to, as a layer does that keeps its kernel normalised."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtrain._src.core.tree import PyTree, dtype_of, named_leaves
from jtrain._src.microbatch.graph import Value, flatten, scan_layout


def by_name(written: PyTree, params: PyTree) -> dict[str, jax.Array]:
    """Checks `Loss.params`, and returns its leaves for the parameters that are trained."""
    own = dict(named_leaves(params, "", lambda leaf: leaf is None))
    found = {}
    for name, leaf in named_leaves(written, ""):
        if name not in own or (own[name] is not None and jnp.shape(leaf) != own[name].shape):
            raise ValueError(
                f"Loss.params{name}, of shape {jnp.shape(leaf)}, has no counterpart in params. "
                "Nest it as they are, with None for each leaf that the loss leaves alone."
            )
        if own[name] is not None:
            found[name] = jnp.asarray(leaf, dtype_of(own[name]))
    return found


def overwritten(params: PyTree, written: dict[str, jax.Array]) -> PyTree:
    return jax.tree.map_with_path(lambda at, x: written.get(jax.tree_util.keystr(at), x), params)


def really_written(fn: Callable[..., dict[str, jax.Array]], params: PyTree, *args: Any) -> set[str]:
    """Returns the names of those results of `fn(params, *args)` that differ from the parameter.

    flax's `scan` and `remat` hand back every parameter, changed or not.
    """
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(params, *args)
    graph = flatten(program)
    inputs = dict(zip(dict(named_leaves(params, "")), graph.inputs, strict=False))
    results = zip(sorted(shapes), graph.outputs, strict=True)
    return {name for name, value in results if _source(value) is not inputs[name]}


def _source(value: Value) -> Value:
    """Returns the value that scans have merely passed on."""
    op = value.op
    if op is None or op.name != "scan":
        return value
    body, index = flatten(op.params["jaxpr"]), op.outputs.index(value)
    consts, carries = scan_layout(op)
    inside = _source(body.outputs[index])
    places = [consts + index] if index < carries else range(consts + carries, len(op.inputs))
    return next((_source(op.inputs[i]) for i in places if body.inputs[i] is inside), value)
