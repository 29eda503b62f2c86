"""`batchnorm_apply` for layers whose callers pass no mask.

The batch's mask travels with each layer's state, which already finds its way through the model's
scans and checkpoints.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtrain._src.core.tree import PyTree, expand, is_float, replace
from jtrain._src.nn.batchnorm import BatchNormParams, BatchNormState, batchnorm_apply
from jtrain._src.nn.scope import ScopedState


class Running(NamedTuple):
    """A layer's state, and the batch's mask if it may hide rows, stacked as the state is."""

    state: Any
    real: jax.Array | None = None


def with_mask(state: PyTree, mask: jax.Array | None) -> PyTree:
    """Turns each batch norm state into a `Running`."""

    def attach(name: str, layer: Any) -> Running:
        if mask is None or (isinstance(layer, ScopedState) and not layer.scope.masked):
            return Running(layer)
        return Running(layer, jnp.broadcast_to(mask, (*layer.mean.shape[:-1], len(mask))))

    kinds: Any = BatchNormState | ScopedState
    return replace(state, kinds, attach)


def without_mask(state: PyTree) -> PyTree:
    return replace(state, Running, lambda name, running: running.state)


def normalise(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    running: Running,
    *,
    training: bool,
    axis: int,
    mask: jax.Array | None = None,
    **options: Any,
) -> tuple[jax.Array, Running]:
    """Applies the layer. `mask` is the caller's own, and covers the leading non-channel axes."""
    state, real = running
    x = x if is_float(x) else x.astype(state.mean.dtype)
    if training and real is not None:
        rows = x.shape[1 if axis % x.ndim == 0 else 0]
        if rows == len(real):
            mask = real if mask is None else mask & expand(real, mask.ndim)
        elif mask is None:
            raise ValueError(
                f"BatchNorm got x of shape {x.shape} from {len(real)} examples, so it cannot tell "
                "which rows are padding. Keep the examples on the first axis, or pass a mask "
                "that is made from batch.mask, such as jnp.repeat(batch.mask, tokens)[:, None]."
            )
    params = BatchNormParams(
        jnp.ones_like(state.mean) if scale is None else scale,
        jnp.zeros_like(state.mean) if bias is None else bias,
    )
    y, state = batchnorm_apply(params, state, x, training=training, axis=axis, mask=mask, **options)
    return y, Running(state, real)
