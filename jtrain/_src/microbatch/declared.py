"""The call of a separable function, as a primitive.

It holds the whole call's jaxpr, which is what runs unless `microbatch` cuts it, and the function
for pieces. `grad`, `jvp` and `vmap` transform the two alike, and give a separable call again.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jtrain._src.core.extend import Primitive, ad, batching, core, mlir
from jtrain._src.core.jaxprs import expanded, resized

Axes: TypeAlias = tuple[int | None, ...]
_Flat: TypeAlias = Callable[..., Sequence[Any]]
_separable_p = Primitive("jtrain_separable")
_separable_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Declared:
    """A function of arrays, and what is declared about it.

    Attributes:
        fn: The function, for any number of slices.
        axes: For each way to cut it, the axes of its arguments and those of its results. A result
            with None is a sum over the slices.
        cotangents: Marks the arguments whose slices add nothing to such sums where they are zero.
        is_unchanged: Says whether `fn` still does what it did when it was declared.
    """

    fn: _Flat
    axes: tuple[tuple[Axes, Axes], ...]
    cotangents: tuple[bool, ...]
    is_unchanged: Callable[[], bool]

    def traced(self, avals: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Any:
        """Returns the program for a piece, whose results must have these shapes."""
        program = jax.make_jaxpr(self.fn)(*avals)
        check_shapes(program.out_avals, shapes)
        return program

    def __repr__(self) -> str:
        return f"Declared{self.axes}"


def check_shapes(results: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> None:
    if (found := [y.shape for y in results]) != list(shapes):
        raise ValueError(
            f"This function is not separable as declared: on a piece, its results must have shapes "
            f"{list(shapes)}, but have {found}. Only the axes in out_axes may change with the "
            "number of slices, and they must. Take lengths from the arguments' shapes."
        )


def call(declared: Declared, args: Sequence[Any], traced: Any) -> list[Any]:
    """Calls a function, given its closed jaxpr for these arguments."""
    return _separable_p.bind(*args, jaxpr=traced, declared=declared)


def transformed(
    transform: Callable[[_Flat], _Flat], args: Sequence[Any], jaxpr: Any, old: Declared, **new: Any
) -> list[Any]:
    """Calls a transformation of a separable function. `new` is what changes in its declaration."""
    traced = jax.make_jaxpr(transform(core.jaxpr_as_fun(jaxpr)))(*args)
    if traced.effects or any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        return core.jaxpr_as_fun(traced)(*args)  # A custom rule has brought these in.
    return call(dataclasses.replace(old, fn=transform(old.fn), **new), args, traced)


def _run(*args: Any, jaxpr: Any, declared: Declared) -> list[Any]:
    return core.jaxpr_as_fun(jaxpr)(*args)


def _expand(*args: Any, jaxpr: Any, declared: Declared) -> list[Any]:
    def plain(*xs: Any) -> list[Any]:
        return core.jaxpr_as_fun(expanded(jax.make_jaxpr(declared.fn)(*xs)))(*xs)

    return call(dataclasses.replace(declared, fn=plain), args, expanded(jaxpr))


def _pick(items: Iterable[Any], flags: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(itertools.compress(items, flags))


def _merge(flags: Sequence[bool], chosen: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """Takes from `chosen` where a flag is set, and else from `others`."""
    sources = iter(others), iter(chosen)
    return [next(sources[flag]) for flag in flags]


def _not(flags: Sequence[bool]) -> list[bool]:
    return [not flag for flag in flags]


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, declared: Declared) -> Any:
    """The tangents come from a second call, since nothing is declared about residuals."""
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    floats = [bool(jnp.issubdtype(aval.dtype, jnp.inexact)) for aval in jaxpr.out_avals]

    def linear(fn: _Flat) -> _Flat:
        def push(*args: Any) -> Any:
            point, direction = args[: len(moving)], args[len(moving) :]

            def of_moving(*xs: Any) -> Any:
                return _pick(fn(*_merge(moving, xs, _pick(point, _not(moving)))), floats)

            return jax.linearize(of_moving, *_pick(point, moving))[1](*direction)

        return push

    axes = tuple((ins + _pick(ins, moving), _pick(outs, floats)) for ins, outs in declared.axes)
    marks = declared.cotangents + _pick(declared.cotangents, moving)
    args = [*primals, *_pick(tangents, moving)]
    changes = (
        transformed(linear, args, jaxpr, declared, axes=axes, cotangents=marks)
        if any(floats)
        else []
    )
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in _pick(jaxpr.out_avals, _not(floats)))
    return call(declared, primals, jaxpr), _merge(floats, changes, zeros)


def _transpose(cotangents: Any, *args: Any, jaxpr: Any, declared: Declared) -> Any:
    linear = [bool(ad.is_undefined_primal(arg)) for arg in args]
    known, avals = _not(linear), [arg.aval for arg in _pick(args, linear)]
    moving = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(moving):
        return [None] * len(args)
    axes = tuple(
        (_pick(ins, known) + _pick(outs, moving), _pick(ins, linear)) for ins, outs in declared.axes
    )

    def transposed(fn: _Flat) -> _Flat:
        def pull(*xs: Any) -> Any:
            def of_linear(*direction: Any) -> Any:
                return _pick(fn(*_merge(linear, direction, xs)), moving)

            examples = [_example(aval, i, axes, xs) for i, aval in enumerate(avals)]
            return jax.linear_transpose(of_linear, *examples)(xs[sum(known) :])

        return pull

    marks = _pick(declared.cotangents, known) + (True,) * sum(moving)
    operands = _pick(args, known) + _pick(cotangents, moving)
    results = transformed(transposed, operands, jaxpr, declared, axes=axes, cotangents=marks)
    return _merge(linear, results, itertools.repeat(None))


def _example(aval: Any, index: int, axes: Sequence[tuple[Axes, Axes]], args: Sequence[Any]) -> Any:
    """Returns an array like a result of the whole call, with as many slices as `args` have."""
    shape = list(aval.shape)
    for ins, outs in axes:
        lengths = (x.shape[axis] for x, axis in zip(args, ins, strict=True) if axis is not None)
        if (own := outs[index]) is not None:
            shape[own] = next(lengths, shape[own])
    return ad.zeros_like_aval(aval if tuple(shape) == aval.shape else resized(aval, shape))


def _batch(axis: Any, args: Any, dims: Any, *, jaxpr: Any, declared: Declared) -> Any:
    """The new axis is one more along which the call can be cut."""
    first = (0,) * len(jaxpr.out_avals)
    if all(dim is None for dim in dims):
        return call(declared, args, jaxpr), [None] * len(first)

    def shifted(old: Axes, new: Axes) -> Axes:
        pairs = zip(old, new, strict=True)
        return tuple(a if a is None or dim is None else a + (dim <= a) for a, dim in pairs)

    axes = [(shifted(ins, dims), shifted(outs, first)) for ins, outs in declared.axes]
    axes.append((tuple(dims), first))
    mapped = transformed(
        lambda fn: jax.vmap(fn, tuple(dims)), args, jaxpr, declared, axes=tuple(axes)
    )
    return mapped, first


_separable_p.def_impl(_run)
_separable_p.to_lojax = _expand  # type: ignore[method-assign]
_separable_p.def_abstract_eval(lambda *_, jaxpr, declared: jaxpr.out_avals)
ad.primitive_jvps[_separable_p] = _jvp
ad.primitive_transposes[_separable_p] = _transpose
batching.fancy_primitive_batchers[_separable_p] = _batch
mlir.register_lowering(_separable_p, mlir.lower_fun(_run))
