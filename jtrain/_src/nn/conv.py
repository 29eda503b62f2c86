"""Convolution, pooling and patch extraction on images."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jtrain._src.core.checks import check_int
from jtrain._src.core.tree import wide_dtype
from jtrain._src.cpu.convolutions import fast_convolutions
from jtrain._src.cpu.reductions import keeping_nan

Pair: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_WEIGHT_LAYOUTS = {"NHWC": "HWIO", "NCHW": "OIHW"}


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    layout: str = "NHWC",
) -> jax.Array:
    """Cross-correlates images with a kernel, with gradients that stay fast inside loops.

    Args:
      x: images in `layout`.
      weight: the kernel: HWIO for the layout "NHWC", and OIHW for "NCHW".
      bias: one value for each output channel, or None.
      stride: a number, or one for each of height and width.
      padding: how much to add on each side: a number, one for each of height and width, `((top,
        bottom), (left, right))`, "SAME" or "VALID".
      layout: "NHWC" or "NCHW".

    Returns:
      Images in `layout`, with the dtype of `x` if that is a float.

    Raises:
      ValueError: if the shapes do not fit `layout` or each other.

    Examples:
      >>> jt.conv2d(jnp.ones((1, 8, 8, 3)), jnp.ones((3, 3, 3, 16)), stride=2, padding=1).shape
      (1, 4, 4, 16)
    """
    x, weight = _images(x, layout), jnp.asarray(weight)
    spec, channel = _WEIGHT_LAYOUTS[layout], layout.index("C")
    if weight.ndim != 4 or weight.shape[spec.index("I")] != x.shape[channel]:
        raise ValueError(
            f"x has shape {x.shape}, so {x.shape[channel]} channels in layout={layout!r}, but "
            f"weight has shape {weight.shape}. It must be {spec} with I={x.shape[channel]}; "
            "check layout."
        )
    outputs = weight.shape[spec.index("O")]
    if bias is not None and jnp.shape(bias) != (outputs,):
        raise ValueError(
            f"bias has shape {jnp.shape(bias)}, but needs ({outputs},): one value for each "
            "output channel."
        )
    kernel = weight.shape[spec.index("H")], weight.shape[spec.index("W")]
    strides, pads = _geometry(x, layout, kernel, stride, padding)
    keeps_dtype = jnp.issubdtype(x.dtype, jnp.inexact) and not jnp.iscomplexobj(weight)
    dtype = (
        x.dtype
        if keeps_dtype
        else jnp.result_type(x, weight, 0 if bias is None else jnp.asarray(bias))
    )
    y = _convolve(x.astype(dtype), weight.astype(dtype), strides, pads, (layout, spec, layout))
    if bias is None:
        return y
    # Added in float32, so that the gradient of the bias is summed in it.
    wide = wide_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    bias = jnp.expand_dims(jnp.asarray(bias, wide), [a for a in range(4) if a != channel])
    return (y + bias).astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _convolve(x: jax.Array, weight: jax.Array, strides: Any, pads: Any, layouts: Any) -> jax.Array:
    convolve = functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding=pads, dimension_numbers=layouts
    )
    return fast_convolutions(convolve)(x, weight)


def max_pool(
    x: ArrayLike,
    window: Pair,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    layout: str = "NHWC",
) -> jax.Array:
    """Takes the maximum of each window of images.

    Equal maxima share the gradient if `stride == window`; otherwise the first gets it.

    Args:
      x: images in `layout`.
      window: a number, or one for each of height and width.
      stride: the step between windows, given like `window`. The default is `window`.
      padding: how much to add on each side: a number, one for each of height and width, `((top,
        bottom), (left, right))`, "SAME" or "VALID". Padding is never the maximum.
      layout: "NHWC" or "NCHW".

    Returns:
      Images in `layout`, with the dtype of `x`.

    Raises:
      ValueError: if a window would hold nothing but padding.

    Examples:
      >>> jt.max_pool(jnp.arange(8.0).reshape(1, 2, 4, 1), 2).ravel().tolist()
      [5.0, 7.0]
    """
    x, window = _images(x, layout), _pair("window", window)
    strides, pads = _geometry(x, layout, window, window if stride is None else stride, padding)
    if any(max(sides) >= size for sides, size in zip(pads, window, strict=True)):
        raise ValueError(
            f"padding={padding!r} leaves a window of {window} with nothing but padding. Pad by "
            "less than the window."
        )
    lowest = -math.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min

    def place(spatial: Sequence[Any], other: Any) -> tuple[Any, ...]:
        return (other, *spatial, other) if layout == "NHWC" else (other, other, *spatial)

    if any(map(any, pads)):
        x = jnp.pad(x, place(pads, (0, 0)), constant_values=lowest)
    if strides != window:
        start = x.dtype.type(lowest)
        return lax.reduce_window(x, start, lax.max, place(window, 1), place(strides, 1), "VALID")
    # Windows that tile the image are axes of a reshape, whose gradient is far cheaper.
    first = layout.index("H")
    (height, width), (rows, columns) = window, np.floor_divide(x.shape[first : first + 2], window)
    x = x[place((slice(rows * height), slice(columns * width)), slice(None))]
    tiles = x.reshape(*x.shape[:first], rows, height, columns, width, *x.shape[first + 2 :])
    axes = first + 1, first + 3
    return keeping_nan(tiles.max(axes), tiles, axes)


def im2col(x: ArrayLike, kernel: Pair, *, stride: Pair = 1, padding: Padding = 0) -> jax.Array:
    """Returns the patches of images that a convolution would read.

    Args:
      x: images in the layout NCHW.
      kernel: the size of a patch: a number, or one for each of height and width.
      stride: the step between patches, given like `kernel`.
      padding: how much to add on each side: a number, one for each of height and width, `((top,
        bottom), (left, right))`, "SAME" or "VALID".

    Returns:
      An array of shape `(N, C, kernel height, kernel width, rows, columns)`.

    Raises:
      ValueError: if `x` does not have four axes.

    Examples:
      >>> jt.im2col(jnp.ones((2, 3, 8, 8)), (3, 2), stride=2).shape
      (2, 3, 3, 2, 3, 4)

    References:
      - Chellapilla et al., High Performance Convolutional Neural Networks for Document Processing,
        2006.
    """
    x, kernel = _images(x, "NCHW"), _pair("kernel", kernel)
    strides, pads = _geometry(x, "NCHW", kernel, stride, padding)
    x = jnp.pad(x, ((0, 0), (0, 0), *pads))
    height, width = (size - k + 1 for size, k in zip(x.shape[2:], kernel, strict=True))
    views = [
        lax.slice(x, (0, 0, i, j), (*x.shape[:2], i + height, j + width), (1, 1, *strides))
        for i, j in np.ndindex(kernel)
    ]
    return jnp.stack(views, 2).reshape(*x.shape[:2], *kernel, *views[0].shape[2:])


def _images(x: ArrayLike, layout: str) -> jax.Array:
    if layout not in _WEIGHT_LAYOUTS:
        raise ValueError(f"layout must be 'NHWC' or 'NCHW', got {layout!r}.")
    if jnp.ndim(x) != 4:
        raise ValueError(
            f"x must have the four axes {layout}, got shape {jnp.shape(x)}. Add the batch or "
            "channel axis that it lacks."
        )
    return jnp.asarray(x)


def _both(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be a number or a pair, got {value!r}.")
    return value[0], value[1]


def _pair(name: str, value: Any, minimum: int = 1) -> tuple[int, ...]:
    return tuple(check_int(name, item, minimum) for item in _both(name, value))


def _geometry(
    x: jax.Array, layout: str, window: Sequence[int], stride: Pair, padding: Padding
) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """Returns the strides, and the padding before and after each spatial axis."""
    image, strides = (
        (x.shape[layout.index("H")], x.shape[layout.index("W")]),
        _pair("stride", stride),
    )
    if not isinstance(padding, str):
        pads = tuple(_pair("padding", sides, 0) for sides in _both("padding", padding))
    elif padding.upper() in ("SAME", "VALID"):
        same = lax.padtype_to_pads(image, window, strides, padding.upper())
        pads = tuple((int(low), int(high)) for low, high in same)
    else:
        raise ValueError(f"padding must be a number, a pair, 'SAME' or 'VALID', got {padding!r}.")
    if any(k > n + sum(sides) for k, n, sides in zip(window, image, pads, strict=True)):
        raise ValueError(
            f"A window of {tuple(window)} does not fit images of {image} with padding="
            f"{padding!r}. Check layout={layout!r}, or pad more."
        )
    return strides, pads
