"""Convolutions that stay fast inside loops on the CPU.

XLA's fast CPU kernel takes channels-last images and HWIO weights only. The compiler transposes
other layouts into that one, but not inside a loop, where it falls back to code that is up to a
hundred times slower. Every gradient of a convolution has another layout.

The primitive here is JAX's convolution with a different lowering for the CPU. Its derivatives and
batching are JAX's own, with the primitive swapped in again.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.core.primitives import conv_general_dilated_p
from jax.interpreters import ad, batching, mlir

from jtrain._core.jaxprs import swap_primitive

_conv_p = Primitive("jtrain_conv")
# Patches take so many times the memory of the images; this admits kernels up to 3x3.
_MAX_PATCHES = 9


def fast_convolutions(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn`, a function of arrays, with all of its convolutions made safe for loops."""
    return swap_primitive(fn, conv_general_dilated_p, _conv_p)


def patches(x: jax.Array, window: Sequence[int], strides: Sequence[int]) -> list[jax.Array]:
    """Returns, for each position in the window, what it sees as the window slides over `x`."""
    spans = [n - k + 1 for n, k in zip(x.shape, window, strict=True)]
    return [
        lax.slice(x, start, [a + n for a, n in zip(start, spans, strict=True)], strides)
        for start in itertools.product(*map(range, window))
    ]


def _stock(params: dict[str, Any]) -> Callable[..., jax.Array]:
    return functools.partial(conv_general_dilated_p.bind, **params)


def _on_cpu(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    images, weights, result = params["dimension_numbers"]
    last, spatial = lhs.ndim - 1, tuple(range(1, lhs.ndim - 1))
    channels_last = (0, last, *spatial)
    wanted = lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )
    if params["dimension_numbers"] == wanted:
        return _stock(params)(lhs, rhs)

    shape = jax.eval_shape(_stock(params), lhs, rhs).shape
    size, window = [shape[a] for a in result[2:]], [rhs.shape[a] for a in weights[2:]]
    steps = params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]
    few = 0 < math.prod(size) <= min(_MAX_PATCHES, math.prod(window))
    if few and set(steps) == {1} and lhs.size and rhs.size:
        return _weight_gradient(lhs, rhs, size, params)

    def move(x: jax.Array, source: Sequence[int], target: Sequence[int]) -> jax.Array:
        return jnp.moveaxis(x, source, target)

    # The barriers keep XLA from folding the transposes back into the convolution.
    lhs, rhs = lax.optimization_barrier(
        (move(lhs, images, wanted.lhs_spec), move(rhs, weights, wanted.rhs_spec))
    )
    out = _stock({**params, "dimension_numbers": wanted, "out_sharding": None})(lhs, rhs)
    return move(lax.optimization_barrier(out), wanted.out_spec, result)


def _weight_gradient(lhs: jax.Array, rhs: jax.Array, size: Sequence[int], params: Any) -> jax.Array:
    """A convolution with a few outputs and a huge window, as one product with those few patches."""
    images, weights, result = params["dimension_numbers"]
    # The gradient of channels-last images has their channels as its batch, so this moves nothing.
    lhs = lhs.transpose(*images[1:], images[0])
    rhs = rhs.transpose(*weights[1:], weights[0])
    pads = [(0, 0, 0), *((*sides, 0) for sides in params["padding"]), (0, 0, 0)]
    lhs = lax.pad(lhs, jnp.zeros((), lhs.dtype), pads)
    steps = (1, *params["rhs_dilation"], 1)
    views = []
    for place in itertools.product(*map(range, size)):
        start = [0, *(i * step for i, step in zip(place, params["window_strides"], strict=True)), 0]
        shape = (*rhs.shape[:-1], lhs.shape[-1])
        stop = [a + (n - 1) * step + 1 for a, n, step in zip(start, shape, steps, strict=True)]
        views.append(lax.slice(lhs, start, stop, steps))
    rhs = rhs.reshape(-1, rhs.shape[-1])
    out = jnp.matmul(
        jnp.concatenate(views, -1).reshape(len(rhs), -1).T,
        rhs,
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
    out = out.reshape(*size, lhs.shape[-1], rhs.shape[-1])
    return jnp.moveaxis(out, range(out.ndim), (*result[2:], *result[:2]))


def _transpose(cotangent: Any, lhs: Any, rhs: Any, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    for_lhs = ad.is_undefined_primal(lhs)
    linear, known = (lhs, rhs) if for_lhs else (rhs, lhs)

    def pull_back(cotangent: jax.Array, known: jax.Array) -> jax.Array:
        def convolve(x: jax.Array) -> jax.Array:
            return _stock(params)(x, known) if for_lhs else _stock(params)(known, x)

        return jax.linear_transpose(convolve, ad.zeros_like_aval(linear.aval))(cotangent)[0]

    result = fast_convolutions(pull_back)(cotangent, known)
    return [result, None] if for_lhs else [None, result]


def _batch(operands: Sequence[jax.Array], axes: Sequence[Any], **params: Any) -> tuple[Any, int]:
    return fast_convolutions(jax.vmap(_stock(params), tuple(axes)))(*operands), 0


_conv_p.def_impl(lambda lhs, rhs, **params: _stock(params)(lhs, rhs))
_conv_p.def_effectful_abstract_eval(conv_general_dilated_p.abstract_eval)
ad.defjvp(
    _conv_p,
    lambda tangent, lhs, rhs, **params: _conv_p.bind(tangent, rhs, **params),
    lambda tangent, lhs, rhs, **params: _conv_p.bind(lhs, tangent, **params),
)
ad.primitive_transposes[_conv_p] = _transpose
batching.primitive_batchers[_conv_p] = _batch
mlir.register_lowering(_conv_p, mlir.lower_fun(_conv_p.impl, multiple_results=False))
mlir.register_lowering(_conv_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
