"""`separable`: its arguments, their checks, and the way from pytrees to the primitive."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import hoisted, prune
from jtrain._src.core.tree import PyTree, named_leaves
from jtrain._src.microbatch.declared import Axes, Declared, call
from jtrain._src.microbatch.retracing import is_traced_alike, traced_ahead

P = ParamSpec("P")
R = TypeVar("R")
_ARRAYS = jax.Array, jax.core.Tracer, np.ndarray, np.generic


def separable(fn: Callable[P, R], in_axes: PyTree = 0, out_axes: PyTree = 0) -> Callable[P, R]:
    """Declares that `fn` treats the slices along some axes independently, as under `jax.vmap`.

    `microbatch` may then call it anew on any piece, forward and backward, whatever is inside: a
    callback, an FFI call or a kernel. Elsewhere it gives what `fn` gives. As under
    `jax.checkpoint`, its backward pass starts again from the arguments.

    A false declaration gives wrong numbers, and cannot be found in general. So test it once, as
    below: compare `fn` on a batch with `fn` on uneven parts of it, and its gradient likewise.

    Args:
      fn: a function that takes any number of slices. Arguments that are not arrays are static. If
        it has effects, such as `io_callback` or a print, the declaration is not used.
      in_axes: the axis of the slices in each positional argument, as for `jax.vmap`. An argument
        with None is shared by all slices, and its gradient is summed over the pieces. So is that of
        an array that `fn` closes over. Keyword arguments have their slices on axis 0.
      out_axes: the axis of the slices in each result, or None for one that does not depend on them.

    Returns:
      A function like `fn`.

    Raises:
      ValueError: at the call, if the axes do not fit the arguments, or if the shape of a result
        contradicts them, on the whole batch or on a piece.

    Examples:
      >>> def ranks(x):  # NumPy ranks each row, where JAX cannot see it.
      ...     return jax.pure_callback(lambda x: np.argsort(x).argsort().astype(x.dtype), x, x)
      >>> x = jax.random.normal(jax.random.key(0), (512, 64))
      >>> parts = [ranks(part) for part in jnp.split(x, [1, 200])]
      >>> bool(jnp.allclose(jnp.concatenate(parts), ranks(x)))  # The declaration holds.
      True
      >>> total = jt.microbatch(lambda x: (jt.separable(ranks)(x) * x).sum(), micro_batches=8)
      >>> total.plan(x).uncut
      ()
    """
    if not callable(fn):
        raise TypeError(f"separable takes a function, got {fn!r}.")
    for axis in jax.tree.leaves((in_axes, out_axes)):
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(f"The axes must be ints and None, as for jax.vmap, got {axis!r}.")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fn, updated=())
    def separated(*args: P.args, **kwargs: P.kwargs) -> R:
        found = _slices("in_axes", in_axes, "args", args) + _slices("in_axes", 0, "kwargs", kwargs)
        count = _count(found)
        leaves, structure = jax.tree.flatten((args, kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]
        arrays = [leaves[i] for i in places]
        static = [None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves]

        def of_arrays(*arrays: Any) -> Any:
            given = dict(zip(places, arrays, strict=True))
            filled = [given.get(i, leaf) for i, leaf in enumerate(static)]
            args, kwargs = jax.tree.unflatten(structure, filled)
            return fn(*args, **kwargs)

        if not any(isinstance(x, jax.core.Tracer) for x in arrays):  # Nothing here will be cut.
            _result_axes(out_axes, results := fn(*args, **kwargs), count)
            return results
        traced, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
        axes = tuple(axis for _, _, axis in found), _result_axes(out_axes, shapes, count)
        flat = _call(lambda *xs: jax.tree.leaves(of_arrays(*xs)), traced, arrays, *axes)
        return jax.tree.unflatten(jax.tree.structure(shapes), flat)

    return separated


def _call(
    fn: Callable[..., list[Any]], traced: Any, args: list[Any], in_axes: Axes, out_axes: Axes
) -> list[Any]:
    """Calls a function that has been traced. Results without slices come from plain code."""
    if traced.effects or all(axis is None for axis in out_axes):
        return core.jaxpr_as_fun(traced)(*args)

    def some(fn: Callable[..., Any], sliced: bool) -> Callable[..., list[Any]]:
        return lambda *xs: [
            y for y, axis in zip(fn(*xs), out_axes, strict=True) if (axis is not None) == sliced
        ]

    whole, shared = core.jaxpr_as_fun(traced), []
    if None in out_axes:
        program, consts = hoisted(jax.make_jaxpr(some(whole, False))(*args))
        shared = jax.core.eval_jaxpr(prune(program), (), *consts, *args)
        traced = jax.make_jaxpr(some(whole, True))(*args)
    anew, kept = some(fn, True), tuple(axis for axis in out_axes if axis is not None)
    if any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        anew, caught = traced_ahead(anew, traced, in_axes, kept)
        args, in_axes = [*caught, *args], (*[None] * len(caught), *in_axes)
        traced, is_unchanged = jax.make_jaxpr(anew)(*args), lambda: True
    else:
        is_unchanged = functools.cache(functools.partial(is_traced_alike, anew, traced))
    declared = Declared(anew, ((in_axes, kept),), (False,) * len(args), is_unchanged)
    results = {True: iter(call(declared, args, traced)), False: iter(shared)}
    return [next(results[axis is not None]) for axis in out_axes]


_Found = list[tuple[str, tuple[int, ...], int | None]]


def _slices(option: str, axes: PyTree, root: str, tree: PyTree) -> _Found:
    """Returns the name, the shape and the axis of each array of a pytree."""
    prefix: Any
    pairs, prefix = jax.tree.flatten_with_path(axes, lambda node: node is None)
    try:
        parts = prefix.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(
            f"separable's {option} must be a prefix of the {root}, as for jax.vmap. {error}"
        ) from None
    found: _Found = []
    for (path, axis), part in zip(pairs, parts, strict=True):
        for name, leaf in named_leaves(part, root + jax.tree_util.keystr(path)):
            if not isinstance(leaf, (*_ARRAYS, jax.ShapeDtypeStruct)):
                continue
            if axis is not None and not -leaf.ndim <= axis < leaf.ndim:
                raise ValueError(
                    f"separable's {option} names axis {axis} of {name}, which has shape "
                    f"{leaf.shape}. Name an axis that it has, or None if it has no slices."
                )
            found.append((name, leaf.shape, None if axis is None else int(axis) % leaf.ndim))
    return found


def _count(found: Sequence[tuple[str, tuple[int, ...], int | None]]) -> int:
    counts = {shape[axis]: name for name, shape, axis in found if axis is not None}
    if len(counts) != 1:
        listed = ", and ".join(f"{name} has {count}" for count, name in counts.items())
        raise ValueError(
            "separable's in_axes must name axes with one number of slices, but "
            f"{listed or 'it names no axis of any array'}. Give None for arguments without slices."
        )
    return next(iter(counts))


def _result_axes(out_axes: PyTree, results: PyTree, count: int) -> Axes:
    found = _slices("out_axes", out_axes, "results", results)
    for name, shape, axis in found:
        if axis is not None and shape[axis] != count:
            raise ValueError(
                f"This function is not separable as declared: it took {count} slices, but {name} "
                f"has shape {shape}, with {shape[axis]} on axis {axis}. Correct out_axes, or move "
                "what combines the slices out of the function."
            )
    return tuple(axis for _, _, axis in found)
