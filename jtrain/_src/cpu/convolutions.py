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

from jtrain._src.core.collectives import varying, varying_axes
from jtrain._src.core.extend import Primitive, ad, batching, conv_general_dilated_p, core, mlir
from jtrain._src.core.jaxprs import swapped, with_params
from jtrain._src.core.tree import wide_dtype
from jtrain._src.cpu.products import in_own_layout

_conv_p = Primitive("jtrain_conv")
# A weight's gradient is a product with patches if there are so few, as for a 3x3 kernel.
_MAX_PATCHES = 9
# The patches that exist at once take at most so many times the images' memory.
_MAX_COPIES = 3
# Larger patches are made for a slab of the images at a time, if there is room for one. A slab has
# so many bytes, which stay in the cache, or so many times the size of the weights.
_SLAB_BYTES, _TOTALS = 2**21, 4


def fast_convolutions(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn`, a function of arrays, with all of its convolutions made safe for loops."""

    def fast(*args: Any) -> Any:
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = core.jaxpr_as_fun(with_fast_convolutions(program))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return fast


def with_fast_convolutions(program: Any, *, lean: bool = False) -> Any:
    """The same for a traced program. A `lean` one spends no memory on slabs of patches."""
    program = swapped(program, conv_general_dilated_p, _conv_p)
    return with_params(program, _conv_p, lean=True) if lean else program


def _stock(params: dict[str, Any]) -> Callable[..., jax.Array]:
    stock = {name: value for name, value in params.items() if name != "lean"}
    return functools.partial(conv_general_dilated_p.bind, **stock)


def _lowering(ctx: Any, *args: Any, lean: bool = False, **params: Any) -> Any:
    # Where the compiler shards the images, a slab of them would have to be gathered.
    sharded = getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    lower = mlir.lower_fun(_on_cpu, multiple_results=False)
    return lower(ctx, *args, lean=lean or sharded, **params)


def _on_cpu(lhs: jax.Array, rhs: jax.Array, lean: bool, **params: Any) -> jax.Array:
    images, weights, result = params["dimension_numbers"]
    if not (lhs.size and rhs.size) or any(any(jax.typeof(x).sharding.spec) for x in (lhs, rhs)):
        return _stock(params)(lhs, rhs)  # Operands on an Explicit mesh are the compiler's to cut.
    shape = jax.eval_shape(_stock(params), lhs, rhs).shape
    size, window = [shape[a] for a in result[2:]], math.prod(rhs.shape[a] for a in weights[2:])
    grouped = params["feature_group_count"] * params["batch_group_count"] > 1
    patches = math.prod(size) * window * lhs.shape[images[0]] * lhs.shape[images[1]]
    if not grouped and 0 < math.prod(size) <= _MAX_PATCHES < window:
        room, examples = max(_MAX_COPIES * lhs.size, rhs.size), lhs.shape[images[1]]
        if patches <= room:
            return _weight_gradient(*_padded(lhs, params), rhs, size)
        slab = max(_SLAB_BYTES // lhs.dtype.itemsize, _TOTALS * math.prod(shape))
        if not lean and max(slab, patches // examples) <= room:
            return _in_slabs(lhs, rhs, params, max(slab * examples // patches, 1))
    if math.prod(lhs.shape[a] for a in images[2:]) < window:
        # XLA would swap the operands, and with them the layouts.
        lhs, params = _padded(lhs, params)

    last = lhs.ndim - 1
    channels_last, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    fast = lax.ConvDimensionNumbers(channels_last, kernel, channels_last)
    # The barriers keep XLA from folding the transposes back into the convolution.
    lhs, rhs = lax.optimization_barrier(
        (jnp.moveaxis(lhs, images, channels_last), jnp.moveaxis(rhs, weights, kernel))
    )
    out = _stock({**params, "dimension_numbers": fast, "out_sharding": None})(lhs, rhs)
    return (
        out
        if result == channels_last
        else jnp.moveaxis(lax.optimization_barrier(out), channels_last, result)
    )


def _padded(lhs: jax.Array, params: dict[str, Any]) -> tuple[jax.Array, dict[str, Any]]:
    """Pads and dilates the images, and returns the parameters of what is left to do."""
    spatial, pads = params["dimension_numbers"].lhs_spec[2:], [(0, 0, 0)] * lhs.ndim
    for axis, sides, gap in zip(spatial, params["padding"], params["lhs_dilation"], strict=True):
        pads[axis] = (*sides, gap - 1)
    rest = {"padding": ((0, 0),) * len(spatial), "lhs_dilation": (1,) * len(spatial)}
    return lax.pad(lhs, jnp.zeros((), lhs.dtype), pads), params | rest


def _weight_gradient(lhs: jax.Array, params: Any, rhs: jax.Array, size: Sequence[int]) -> jax.Array:
    """A convolution with a few outputs and a huge window, as one product with those few patches."""
    images, weights, result = params["dimension_numbers"]
    # The gradient of channels-last images has their channels as its batch, so this moves nothing.
    lhs = lhs.transpose(*images[1:], images[0])
    rhs = rhs.transpose(*weights[1:], weights[0])
    steps = (1, *params["rhs_dilation"], 1)
    views = []
    for place in itertools.product(*map(range, size)):
        start = [0, *(i * step for i, step in zip(place, params["window_strides"], strict=True)), 0]
        shape = (*rhs.shape[:-1], lhs.shape[-1])
        stop = [a + (n - 1) * step + 1 for a, n, step in zip(start, shape, steps, strict=True)]
        views.append(lax.slice(lhs, start, stop, steps))
    rhs = rhs.reshape(-1, rhs.shape[-1])
    patches = jnp.concatenate(views, -1).reshape(len(rhs), -1)
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    # The product is faster with the narrower operand as the one that is transposed.
    if patches.shape[1] <= rhs.shape[1]:
        out = in_own_layout(jnp.matmul(patches.T, rhs, **options), (patches, rhs))
    else:
        out = lax.optimization_barrier(jnp.matmul(rhs.T, patches, **options)).T
    out = out.reshape(*size, lhs.shape[-1], rhs.shape[-1])
    return jnp.moveaxis(out, range(out.ndim), (*result[2:], *result[:2]))


def _in_slabs(lhs: jax.Array, rhs: jax.Array, params: Any, most: int) -> jax.Array:
    """Sums a weight's gradient over slabs of at most so many images."""
    images, weights, result = params["dimension_numbers"]
    whole, examples = jax.eval_shape(_stock(params), lhs, rhs), lhs.shape[images[1]]
    size = [whole.shape[axis] for axis in result[2:]]
    wide = wide_dtype(whole.dtype) if jnp.issubdtype(whole.dtype, jnp.inexact) else whole.dtype
    params = params | {"preferred_element_type": wide}

    def slab(start: Any, count: int) -> jax.Array:
        x = lax.dynamic_slice_in_dim(lhs, start, count, images[1], allow_negative_indices=False)
        y = lax.dynamic_slice_in_dim(rhs, start, count, weights[1], allow_negative_indices=False)
        return _weight_gradient(*_padded(x, params), y, size)

    each = math.ceil(examples / math.ceil(examples / most))
    turns, rest = divmod(examples, each)
    zeros = varying(jnp.zeros(whole.shape, wide), varying_axes((lhs, rhs)))
    start = slab(turns * each, rest) if rest else zeros
    total = lax.fori_loop(0, turns, lambda i, total: total + slab(i * each, each), start)
    return total.astype(whole.dtype)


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
mlir.register_lowering(_conv_p, _lowering, platform="cpu")
