"""Means and variances that do not cancel, and that pool over pieces and devices."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.collectives import AxisName, psum
from jtrain._src.core.tree import divide
from jtrain._src.cpu.reductions import sum_and_dot


class Moments(NamedTuple):
    """The means of `x - shift` and of its square over `count` elements. All have one shape.

    `shift` lies close to the mean, so `first` is small and nothing cancels in the variance.
    Together they also hold the mean to twice the precision of their dtype. No result depends on
    the choice of `shift`, so no gradient flows through it.
    """

    count: jax.Array  # type: ignore[assignment]
    shift: jax.Array
    first: jax.Array
    second: jax.Array

    @property
    def mean(self) -> jax.Array:
        return self.shift + self.first

    @property
    def var(self) -> jax.Array:
        var = self.second - self.first**2
        return jnp.where(var < 0, 0, var)


def measure(x: jax.Array, mask: jax.Array | None, axis: AxisName) -> tuple[jax.Array, Moments]:
    """Takes the moments of each group and channel, over all devices on `axis`.

    Args:
      x: `(groups, rows, run, channels)`.
      mask: `(groups, rows)`; each entry covers a run.
      axis: the devices that hold more of the same groups.

    Returns:
      `x - shift` with zeros where it is masked, and moments of shape `(groups, channels)`.
    """
    groups, rows, run, channels = x.shape
    real = jnp.full(groups, rows) if mask is None else mask.sum(1)
    count = jnp.broadcast_to(real.astype(x.dtype)[:, None] * run, (groups, channels))

    # The mean of any sixteenth lies within four standard deviations, which is close enough.
    sample = -(-run // 16) if run > 16 else run
    runs = lax.stop_gradient(x[:, :, :sample]).sum(2, keepdims=True) * (run / max(sample, 1))
    count, rough = psum((count, keep(mask, runs).sum((1, 2))), axis)
    shift = divide(rough, count)
    centered = keep(mask, x - shift[:, None, None])
    # The sum of squares overflows long before their mean does; a power of two costs no digits.
    scale = 2.0 ** -math.ceil(math.log2(max(rows * run, 1)))
    first, second = psum(sum_and_dot(centered, centered * scale), axis)
    second = second / (jnp.maximum(count, 1) * scale)
    return centered, Moments(count, shift, divide(first, count), second)


def keep(mask: jax.Array | None, x: jax.Array) -> jax.Array:
    """Zeroes the masked runs of an array that is laid out as for `measure`."""
    # Select, don't multiply: padding may hold NaN, and 0 * NaN is NaN.
    return x if mask is None else jnp.where(mask[:, :, None, None], x, 0)


def pool(parts: Moments, axis: AxisName = None) -> Moments:
    """Returns the moments of the union of the parts along the leading axis, over all devices."""
    count, rough = psum((parts.count.sum(0), (parts.count * parts.mean).sum(0)), axis)
    shift = lax.stop_gradient(divide(rough, count))
    gap = jnp.where(parts.count > 0, parts.shift - shift[None], 0)
    share = divide(parts.count, count[None])
    first = share * (parts.first + gap)
    second = share * (parts.second + gap * (2 * parts.first + gap))
    return Moments(count, shift, *psum((first.sum(0), second.sum(0)), axis))
