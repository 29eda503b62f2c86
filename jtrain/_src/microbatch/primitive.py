"""The call of a function in pieces, as a primitive.

It holds the whole function's jaxpr, and is cut only when it is lowered. Until then `grad`, `jvp`
and `vmap` transform that jaxpr, with its custom rules, and make a new call of the result. So
`jax.grad(microbatch(f))` is cut as `microbatch(jax.grad(f))` is.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtrain._src.core.extend import Primitive, ad, batching, core, mlir
from jtrain._src.core.jaxprs import equations, expanded, hoisted, silenced
from jtrain._src.core.tree import is_float
from jtrain._src.microbatch.graph import effect_kinds
from jtrain._src.microbatch.plan import Request, decide
from jtrain._src.targets import finding
from jtrain._src.targets.target import Target

Axes = Sequence[int | None]
_microbatch_p = Primitive("jtrain_microbatch")
_microbatch_p.multiple_results = True
# Other effects, such as those on refs, belong to the level of JAX that traced them.
_CARRIED = {"DebugEffect", "OrderedDebugEffect", "NamedAxisEffect"}


def call(traced: Any, args: Sequence[Any], axes: Axes, request: Request) -> list[Any]:
    """Calls a closed jaxpr in pieces."""
    jaxpr, consts = hoisted(traced)
    params = {"jaxpr": jaxpr, "axes": (*[None] * len(consts), *axes), "request": request}
    if waits_for_lowering(jaxpr):
        return _microbatch_p.bind(*consts, *args, **params)
    if any(name.startswith(("custom_", "call_hi")) for name, _, _ in equations(jaxpr.jaxpr)):
        consts, args = ([_final(x) if _is_float(x) else x for x in xs] for xs in (consts, args))
    target = request.target or finding.of_arrays([], request.devices.mesh)
    return _run(*consts, *args, **params, target=target._replace(certain=False))


def waits_for_lowering(jaxpr: Any) -> bool:
    """Says whether a function can be held until its target is known."""
    return effect_kinds(jaxpr) <= _CARRIED


def _call(fn: Callable[..., Any], args: Sequence[Any], axes: Axes, request: Request) -> list[Any]:
    return call(jax.make_jaxpr(fn)(*args), args, axes, request)


def _is_float(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.core.ShapedArray) and is_float(x)


@jax.custom_jvp
def _final(x: jax.Array) -> jax.Array:
    return x


@_final.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "This function has refs or `io_callback` beside custom derivative rules, which a "
        "derivative outside `microbatch` would lose. Write microbatch(jax.grad(f)) instead."
    )


def _run(*args: Any, jaxpr: Any, axes: Axes, request: Request, target: Target) -> list[Any]:
    return decide(jaxpr, axes, request, target).run(*args)


def _lowering(platform: str | None, ctx: Any, *args: Any, **params: Any) -> Any:
    """A program for several platforms gets a plan for each, since each has a rule of its own."""
    module = ctx.module_context
    first, *others = [platform] if platform else ctx.platforms or module.platforms
    count = getattr(module.axis_context, "num_devices", 1)
    target = finding.of_lowering(first, module.backend, count)._replace(certain=not others)
    return mlir.lower_fun(functools.partial(_run, target=target))(ctx, *args, **params)


def _expand(*args: Any, jaxpr: Any, axes: Axes, request: Request) -> list[Any]:
    return call(expanded(jaxpr), args, axes, request)


def _evaluate(*args: Any, **params: Any) -> list[Any]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_microbatch_p.bind, **params))(*args)


def _merge(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Returns `others`, with the flagged ones replaced by `chosen`."""
    rest = iter(chosen)
    return [next(rest) if flag else other for flag, other in zip(flags, others, strict=True)]


def _pick(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(items, flags))


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, axes: Axes, request: Request) -> Any:
    """The tangents come from a second call, which computes again what it needs of the first."""
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    floats = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in jaxpr.out_avals]
    again = core.jaxpr_as_fun(silenced(jaxpr))

    def linear(*args: Any) -> list[Any]:
        point, direction = args[: len(primals)], args[len(primals) :]

        def fn(*xs: Any) -> list[Any]:
            return _pick(again(*_merge(moving, xs, point)), floats)

        return jax.linearize(fn, *_pick(point, moving))[1](*direction)

    results = _microbatch_p.bind(*primals, jaxpr=jaxpr, axes=axes, request=request)
    args = [*primals, *_pick(tangents, moving)]
    changes = _call(linear, args, [*axes, *_pick(axes, moving)], request)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return results, _merge(floats, changes, zeros)


def _transpose(cotangents: Any, *args: Any, jaxpr: Any, axes: Axes, request: Request) -> Any:
    linear = [ad.is_undefined_primal(arg) for arg in args]
    known = [not flag for flag in linear]
    moving = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]

    def pull_back(*xs: Any) -> Any:
        point = _merge(known, xs[: sum(known)], args)

        def fn(*direction: Any) -> list[Any]:
            return _pick(core.jaxpr_as_fun(jaxpr)(*_merge(linear, direction, point)), moving)

        examples = [ad.zeros_like_aval(arg.aval) for arg in _pick(args, linear)]
        return jax.linear_transpose(fn, *examples)(list(xs[sum(known) :]))

    operands = _pick(args, known) + _pick(cotangents, moving)
    results = _call(pull_back, operands, _pick(axes, known) + [None] * sum(moving), request)
    return _merge(linear, results, [None] * len(args))


def _batch(axis: Any, args: Any, dims: Any, *, jaxpr: Any, axes: Axes, request: Request) -> Any:
    fn = core.jaxpr_as_fun(jaxpr)
    mapping = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    places: list[int | None] = [None] * len(jaxpr.out_avals)

    @jax.custom_batching.custom_vmap
    def probe(results: Any) -> Any:
        return results

    @probe.def_vmap
    def _(size: int, batched: Any, results: Any) -> Any:
        places[:] = [0 if flag else None for flag in batched[0]]
        return results, batched[0]

    # Results that are the same for every index must stay so, or `out_axes=None` would fail.
    jax.eval_shape(jax.vmap(lambda *xs: probe(fn(*xs)), tuple(dims), **mapping), *args)
    moved = [
        cut if cut is None or dim is None else cut + (dim <= cut)
        for cut, dim in zip(axes, dims, strict=True)
    ]
    return _call(jax.vmap(fn, tuple(dims), places, **mapping), args, moved, request), places


_microbatch_p.def_impl(_evaluate)
_microbatch_p.to_lojax = _expand  # type: ignore[method-assign]
_microbatch_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_microbatch_p] = _jvp
ad.primitive_transposes[_microbatch_p] = _transpose
batching.fancy_primitive_batchers[_microbatch_p] = _batch
for _platform in (None, "cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_microbatch_p, functools.partial(_lowering, _platform), _platform)
