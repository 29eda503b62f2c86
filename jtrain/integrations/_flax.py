"""What flax's two kinds of module share: the options of batch norm."""

from typing import Any

import jax
import jax.numpy as jnp

from jtrain._src.core.checks import check_mask
from jtrain._src.nn.masked import Running, normalise


def apply_norm(
    layer: Any,
    x: jax.Array,
    affine: tuple[jax.Array | None, jax.Array | None],
    running: Running,
    frozen: bool,
    mask: Any,
    axis_name: Any,
) -> tuple[jax.Array, Running]:
    """Applies jtrain's batch norm with the options, and in the dtype, of flax's `layer`."""
    if layer.axis_index_groups is not None:
        raise ValueError(
            "jtrain's BatchNorm takes no axis_index_groups. To normalise groups of examples, give "
            "norm_over=n to the step."
        )
    x, axis = jnp.asarray(x), channel_axis(layer)
    y, running = normalise(
        x,
        *affine,
        running,
        training=not frozen,
        axis=axis,
        mask=None if mask is None or frozen else _leading(mask, x, axis),
        axis_name=axis_name,
        eps=layer.epsilon,
        momentum=layer.momentum,
    )
    promoted = jnp.result_type(y, *jax.tree.leaves(affine))
    return y.astype(promoted if layer.dtype is None else layer.dtype), running


def channel_axis(layer: Any) -> int:
    axes = layer.axis if isinstance(layer.axis, tuple | list) else [layer.axis]
    if len(axes) != 1:
        raise ValueError(
            f"jtrain's BatchNorm takes one channel axis, got axis={layer.axis}. Merge them with "
            "reshape."
        )
    return axes[0]


def _leading(mask: Any, x: jax.Array, axis: int) -> jax.Array:
    """Turns a mask that broadcasts against `x`, as flax's do, into one without a channel axis."""
    check_mask(mask)
    shape = (1,) * (x.ndim - jnp.ndim(mask)) + jnp.shape(mask)
    if len(shape) != x.ndim or shape[axis] != 1:
        raise ValueError(
            f"mask has shape {jnp.shape(mask)}, but must broadcast against x {x.shape} and have "
            f"length 1 on the channel axis (axis={axis}), as mask[..., None] has."
        )
    mask = jnp.broadcast_to(jnp.asarray(mask, bool).reshape(shape), x.shape)
    return jnp.moveaxis(mask, axis, -1)[..., 0]
