"""Several reductions from one read of an array.

XLA's CPU backend makes a pass for each reduction, and writes what they share to memory first.
Its variadic reduction does neither, but is fast only along a short leading axis. So a large array
is first folded onto itself a few times, and the plain reductions finish what is left.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.collectives import varying, varying_axes
from jtrain._src.core.extend import Primitive, ad, batching, mlir
from jtrain._src.core.jaxprs import IN_PIECES

_LARGE, _FOLDS = 2**16, 8
_KINDS: dict[str, tuple[Callable[..., Any], float]] = {
    "min": (jnp.minimum, np.inf),
    "max": (jnp.maximum, -np.inf),
    "sum": (jnp.add, 0),
}


def _is_local(x: jax.Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return len(mesh.manual_axes) == len(mesh.axis_names)


def _foldable(x: jax.Array, axes: range) -> bool:
    large = not jax.export.is_symbolic_dim(x.size) and x.size >= _LARGE
    return _is_local(x) and large and np.prod(x.shape[axes.start : axes.stop]) % _FOLDS == 0


def reduce_together(
    kinds: Sequence[str], arrays: Sequence[jax.Array], axes: range
) -> list[jax.Array]:
    """Takes the "min", "max" or "sum" of each array, all of one shape, over consecutive axes."""

    def plain(arrays: Sequence[jax.Array], axes: Sequence[int] = axes) -> list[jax.Array]:
        return [getattr(x, kind)(tuple(axes)) for kind, x in zip(kinds, arrays, strict=True)]

    def join(left: Sequence[Any], right: Sequence[Any]) -> list[jax.Array]:
        return [_KINDS[kind][0](a, b) for kind, a, b in zip(kinds, left, right, strict=True)]

    def folded(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        shape = (*arrays[0].shape[: axes.start], _FOLDS, -1, *arrays[0].shape[axes.stop :])
        starts = [np.array(_KINDS[kind][1], arrays[0].dtype) for kind in kinds]
        rest = lax.reduce([x.reshape(shape) for x in arrays], starts, join, [axes.start])
        return plain(rest, [axes.start])

    if not _foldable(arrays[0], axes):
        return plain(arrays)
    # Folding mixes the rows, so `microbatch` could not cut it.
    return lax.platform_dependent(arrays, cpu=folded, default=plain, **{IN_PIECES: plain})


def keeping_nan(maxima: jax.Array, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Returns the maxima of `x` over some axes, with the NaN that the CPU drops before jax 0.12."""
    if jax.__version_info__ >= (0, 12) or not jnp.issubdtype(x.dtype, jnp.floating):
        return maxima

    # A sum keeps it, and adding that, unlike selecting it, costs the gradient nothing.
    def lost(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(jnp.abs(x).sum(axes)), jnp.nan, 0).astype(x.dtype)

    def nothing(x: jax.Array) -> jax.Array:
        return jnp.zeros_like(lax.stop_gradient(maxima))

    return maxima + lax.platform_dependent(lax.stop_gradient(x), cpu=lost, default=nothing)


# The rest is for arrays of shape (groups, rows, run, channels).
_INNER = range(1, 3)


@jax.custom_jvp
def sum_and_dot(x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Returns the sums of `x` and of `x * y` for each group and channel."""
    return reduce_together(("sum", "sum"), (x, x * y), _INNER)


@sum_and_dot.defjvp
def _sum_and_dot_jvp(primals: Any, tangents: Any) -> Any:
    (x, y), (dx, dy) = primals, tangents
    return sum_and_dot(x, y), [dx.sum((1, 2)), (dx * y + x * dy).sum((1, 2))]


def affine(x: jax.Array, scale: jax.Array, offset: jax.Array) -> jax.Array:
    """Returns `x * scale + offset`. The gradients of the last two come from one `sum_and_dot`."""
    if not _is_local(x):
        return _affine(x, scale, offset)
    return _affine_p.bind(*varying((x, scale, offset), varying_axes((x, scale, offset))))


def _affine(x: jax.Array, scale: jax.Array, offset: jax.Array) -> jax.Array:
    return x * scale[:, None, None] + offset[:, None, None]


def _affine_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, scale, _), (dx, *rest) = primals, tangents
    tangent = _affine_p.bind(x, *map(ad.instantiate_zeros, rest))
    tangent = tangent if isinstance(dx, ad.Zero) else tangent + dx * scale[:, None, None]
    return _affine_p.bind(*primals), tangent


def _affine_transpose(cotangent: Any, x: Any, scale: Any, offset: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(x):
        results = [cotangent * scale[:, None, None], None, cotangent.sum((1, 2))]
    else:
        results = [None, *reversed(sum_and_dot(cotangent, x))]
    linear = map(ad.is_undefined_primal, (x, scale, offset))
    return [result if wanted else None for result, wanted in zip(results, linear, strict=True)]


# A primitive, because `custom_vjp` would lose forward mode.
_affine_p = Primitive("jtrain_affine")
_affine_p.def_impl(_affine)
_affine_p.def_abstract_eval(lambda x, scale, offset: x)
ad.primitive_jvps[_affine_p] = _affine_jvp
ad.primitive_transposes[_affine_p] = _affine_transpose
batching.primitive_batchers[_affine_p] = lambda args, axes: (
    jax.vmap(_affine, tuple(axes))(*args),
    0,
)
mlir.register_lowering(_affine_p, mlir.lower_fun(_affine, multiple_results=False))
