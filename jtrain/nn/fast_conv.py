"""Convolutions that stay fast inside loops on the CPU.

XLA's fast CPU kernel takes channels-last images and HWIO weights only. The compiler transposes
other layouts into that one, but not inside a loop, where it falls back to code that is up to a
hundred times slower. Every gradient of a convolution has another layout.

The primitive here is JAX's convolution with a different lowering for the CPU. Its derivatives and
batching are JAX's own, with the primitive swapped in again.
"""

import functools
import itertools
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

    def move(x: jax.Array, source: Sequence[int], target: Sequence[int]) -> jax.Array:
        return jnp.moveaxis(x, source, target)

    # The barriers keep XLA from folding the transposes back into the convolution.
    lhs, rhs = lax.optimization_barrier(
        (move(lhs, images, wanted.lhs_spec), move(rhs, weights, wanted.rhs_spec))
    )
    out = _stock({**params, "dimension_numbers": wanted, "out_sharding": None})(lhs, rhs)
    return move(lax.optimization_barrier(out), wanted.out_spec, result)


def _transpose(side: int, cotangent: jax.Array, *operands: Any, **params: Any) -> jax.Array:
    def pull_back(cotangent: jax.Array, known: jax.Array) -> jax.Array:
        arguments = [operands[0], known] if side == 0 else [known, operands[1]]
        rule = ad.get_primitive_transpose(conv_general_dilated_p)
        return rule(cotangent, *arguments, **params)[side]

    return fast_convolutions(pull_back)(cotangent, operands[1 - side])


def _batch(operands: Sequence[jax.Array], axes: Sequence[Any], **params: Any) -> tuple[Any, int]:
    return fast_convolutions(jax.vmap(_stock(params), tuple(axes)))(*operands), 0


_conv_p.def_impl(lambda lhs, rhs, **params: _stock(params)(lhs, rhs))
_conv_p.def_effectful_abstract_eval(conv_general_dilated_p.abstract_eval)
ad.defbilinear(_conv_p, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[_conv_p] = _batch
mlir.register_lowering(_conv_p, mlir.lower_fun(_conv_p.impl, multiple_results=False))
mlir.register_lowering(_conv_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
