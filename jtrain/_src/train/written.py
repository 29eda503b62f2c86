"""What a loss writes to: its state, and parameters, as when a layer normalises its kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtrain._src.core.tree import PyTree, dtype_of, named_leaves, picked, structure_of
from jtrain._src.microbatch.graph import Value, flatten, scan_layout


class Written(NamedTuple):
    """New values for some leaves of the parameters and of the state, by name."""

    params: dict[str, Any]
    state: dict[str, Any]

    def taken_from(self, params: PyTree, state: PyTree) -> "Written":
        """Returns the same leaves of these trees."""
        return Written(picked(params, self.params), picked(state, self.state))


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


def really_written(fn: Callable[..., Written], params: PyTree, state: PyTree, *args: Any) -> Any:
    """Returns the shapes of those results of `fn(params, state, *args)` that are no argument.

    flax's `scan` and `remat` hand back every variable, changed or not.
    """
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(params, state, *args)
    graph = flatten(program)
    before = shapes.taken_from(*structure_of((params, state, *args)).unflatten(graph.inputs)[:2])
    after = structure_of(shapes).unflatten(graph.outputs)
    return Written._make(
        {name: own[name] for name in own if _source(new[name]) is not old[name]}
        for own, old, new in zip(shapes, before, after, strict=True)
    )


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
