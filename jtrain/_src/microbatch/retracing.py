"""Makes it safe to call a user's function on a piece, long after the user's own call has ended."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import resized
from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.declared import Axes, check_shapes
from jtrain._src.microbatch.rules.factor import replaced

_Flat = Callable[..., list[Any]]


def is_traced_alike(fn: _Flat, traced: Any) -> bool:
    """Says whether a function still is what it was. It may close over the variable of a loop."""
    try:
        again = jax.make_jaxpr(lambda *args: fn(*args))(*traced.in_avals)  # Not from JAX's cache.
    except Exception:  # It was traced once, so it has changed.
        return False
    pairs = itertools.zip_longest(_contents(traced), _contents(again))
    return all(old is new or _equal(old, new) for old, new in pairs)


def _contents(node: Any) -> Iterator[Any]:
    """Yields the operations, the wiring, the plain parameters and the numbers of a program."""
    if isinstance(node, core.Jaxpr | core.ClosedJaxpr):
        yield from getattr(node, "consts", ())
        jaxpr = getattr(node, "jaxpr", node)
        made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
        numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            yield from _contents(tuple(eqn.params.values()))
        for var in itertools.chain(*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars):
            yield var.val if isinstance(var, core.Literal) else numbers[var]
    elif isinstance(node, tuple):
        for item in node:
            yield from _contents(item)
    elif isinstance(node, int | float | str | np.generic | np.dtype | lax.Precision):
        yield repr(node)
    elif callback := getattr(node, "callback_func", None):
        yield getattr(callback, "__code__", getattr(callback, "__name__", type(callback)))


def _equal(old: Any, new: Any) -> bool:
    if isinstance(new, jax.core.Tracer):
        return False
    if not (hasattr(old, "dtype") and hasattr(new, "dtype")):
        return type(old) is type(new) and old == new
    with jax.ensure_compile_time_eval():
        a, b = (np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in (old, new))
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def traced_ahead(fn: _Flat, traced: Any, in_axes: Axes, out_axes: Axes) -> tuple[_Flat, list[Any]]:
    """Returns a function that takes what `fn` closes over before its arguments, and those values.

    Traced values are gone when the pieces are chosen. So `fn` is traced now, on a half of the
    slices, a quarter and so on, and any piece is put together from those.
    """
    first, along = next((i, axis) for i, axis in enumerate(in_axes) if axis is not None)
    count = traced.in_avals[first].shape[along]

    def sliced(avals: Any, axes: Axes, size: int) -> list[Any]:
        return [
            aval if axis is None else resized(aval, replaced(aval.shape, axis, size))
            for aval, axis in zip(avals, axes, strict=True)
        ]

    programs = {count: traced}
    for size in (-(-count // 2**i) for i in range(1, (count - 1).bit_length() + 1)):
        with contextlib.suppress(Exception):  # A kernel may take whole blocks alone.
            programs[size] = jax.make_jaxpr(fn)(*sliced(traced.in_avals, in_axes, size))
    for size, program in programs.items():
        check_shapes(program.out_avals, [y.shape for y in sliced(traced.out_avals, out_axes, size)])
    consts = (x for program in programs.values() for x in program.consts)
    caught = {id(x): x for x in consts if isinstance(x, jax.core.Tracer)}
    places = {key: i for i, key in enumerate(caught)}
    # For each constant, its place among those that were caught, or else the constant itself.
    sources = {
        size: (p.jaxpr, [(places[id(x)], None) if id(x) in places else (None, x) for x in p.consts])
        for size, p in programs.items()
    }

    def run(*operands: Any) -> list[Any]:
        args, start = operands[len(places) :], 0
        parts: list[list[Any]] = []
        if (length := args[first].shape[along]) < count and len(sources) == 1:
            raise ValueError(
                f"This function is not separable as declared: it takes {count} slices, but no "
                "fewer. If it closes over an array with slices, pass that as an argument."
            )
        while start < length or not parts:
            size = max((n for n in sources if n <= length - start), default=min(sources))
            used, (jaxpr, consts) = min(size, length - start), sources[size]
            slices = [_slices(x, a, start, used, size) for x, a in zip(args, in_axes, strict=True)]
            closed = [x if place is None else operands[place] for place, x in consts]
            results = zip(jax.core.eval_jaxpr(jaxpr, closed, *slices), out_axes, strict=True)
            parts.append([_slices(y, axis, 0, used, used) for y, axis in results])
            start += used
        return list(map(jnp.concatenate, zip(*parts, strict=True), out_axes))

    return run, list(caught.values())


def _slices(x: Any, axis: int | None, start: int, used: int, size: int) -> Any:
    """Returns some slices, with the last one repeated until there are `size` of them."""
    if axis is None or used == size == x.shape[axis]:
        return x
    if used == size:
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    return jnp.take(x, start + np.arange(size).clip(max=used - 1), axis, mode="clip")
