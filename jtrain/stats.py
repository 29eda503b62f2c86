"""Statistics of gradients."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._core import rows
from jtrain._core.collectives import AxisName, gather
from jtrain._core.text import format_table
from jtrain._core.tree import (
    PyTree,
    divide,
    dtype_of,
    expand,
    instance_of,
    is_float,
    wide_dtype,
    widen,
)


class GradientStats(NamedTuple):
    """The least, greatest and mean element, and the L2 norm."""

    min: jax.Array
    max: jax.Array
    mean: jax.Array
    norm: jax.Array


def grad_stats(grads: PyTree, *, axis_name: AxisName = None) -> GradientStats:
    """Returns statistics over all elements of all float leaves, in at least float32.

    The norm is right wherever it is representable. NaN shows as NaN, no elements give zeros,
    complex elements count by their modulus, and `Rows` count as their whole table. For statistics
    by layer, use `jax.tree.map(grad_stats, grads)`.

    Args:
      grads: any pytree.
      axis_name: the devices that each hold a different part of the gradient.

    >>> print(format_stats(grad_stats({"w": jnp.array([3.0, -4.0])})))
    min=-4 max=3 mean=-0.5 norm=5
    """
    parts = []
    for leaf in rows.flatten(grads, "grads")[0]:
        if rows.is_rows(leaf):
            parts += [_rows_part(rows.merged(leaf))] if leaf.num_rows else []
        elif is_float(leaf) and np.size(leaf):
            parts.append(_part(leaf))
    if not parts:
        return GradientStats(*[jnp.zeros((), jnp.float32)] * 4)
    total = _join(jnp.stack(parts))
    if axis_name is not None:
        total = _join(gather(total, axis_name))
    return GradientStats(*total[:4])


def grad_norm(grads: PyTree, axis_name: AxisName = None) -> jax.Array:
    """Returns `grad_stats(grads).norm`, in one pass unless the squares leave the float range."""
    leaves = rows.flatten(grads, "grads")[0]
    leaves = [rows.merged(x).values if rows.is_rows(x) else x for x in leaves]
    leaves = [x for x in leaves if is_float(x) and np.size(x)]
    if not leaves:
        return jnp.zeros((), jnp.float32)
    squares = jnp.stack([jnp.square(_real(x)).sum() for x in leaves]).sum()
    in_range = jnp.isfinite(squares) & (squares > math.sqrt(jnp.finfo(squares.dtype).tiny))
    quick = jnp.sqrt(jnp.where(in_range, squares, 1))
    norm = lax.cond(in_range, lambda: quick, lambda: grad_stats(leaves).norm)
    return norm if axis_name is None else grad_stats(gather(norm, axis_name)).norm


def _real(leaf: jax.Array) -> jax.Array:
    return jnp.abs(widen(leaf)) if jnp.iscomplexobj(leaf) else widen(leaf)


def _norm(x: jax.Array, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and the norm of `x`, whose largest magnitude is `peak`."""
    limit = jnp.finfo(x.dtype).maxexp - 4
    exponent = jnp.clip(jnp.frexp(lax.stop_gradient(peak))[1], -limit, limit)
    # A power of two brings the elements near 1 and costs no digits.
    scale = jnp.ldexp(jnp.ones((), x.dtype), -exponent)
    squares = jnp.square(x * scale).sum()
    root = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    # Negated so that the two sums share no product, which XLA would then write to memory.
    return (x * -scale).sum() / -max(x.size, 1) / scale, root / scale


@jax.jit
def _part(leaf: jax.Array) -> jax.Array:
    """Returns the minimum, maximum, mean, norm and size of a leaf."""
    x = _real(leaf)
    low, high = x.min(initial=jnp.inf), x.max(initial=-jnp.inf)
    mean, norm = _norm(x, jnp.maximum(-low, high))
    return jnp.stack([low, high, mean, norm, jnp.asarray(float(x.size), x.dtype)])


def _rows_part(table: rows.Rows) -> jax.Array:
    x, real = _real(table.values), table.ids < table.num_rows
    _, _, mean, norm, _ = _part(x)
    where, absent = expand(real, x.ndim), real.sum() < table.num_rows
    low = jnp.minimum(x.min(where=where, initial=jnp.inf), jnp.where(absent, 0, jnp.inf))
    high = jnp.maximum(x.max(where=where, initial=-jnp.inf), jnp.where(absent, 0, -jnp.inf))
    size = jnp.asarray(float(table.num_rows * math.prod(x.shape[1:])), x.dtype)
    return jnp.stack([low, high, mean * (len(x) / table.num_rows), norm, size])


@jax.jit
def _join(parts: jax.Array) -> jax.Array:
    low, high, mean, norms, size = parts.T
    norm = _norm(norms, norms.max())[1]
    # The CPU's min and max of a long array drop NaN in jax 0.10; sums keep it.
    extremes = jnp.where(jnp.isnan(norm), jnp.nan, jnp.stack([low.min(), high.max()]))
    return jnp.stack([*extremes, (mean * divide(size, size.sum())).sum(), norm, size.sum()])


def stats_dtype(tree: PyTree) -> np.dtype:
    """Returns the dtype of the statistics of gradients like `tree`."""
    dtypes = [jnp.finfo(dtype_of(x)).dtype for x in jax.tree.leaves(tree) if is_float(x)]
    return wide_dtype(*dtypes)


def format_stats(stats: PyTree) -> str:
    """Formats one `GradientStats` as a line, or a tree of them as a table by leaf path.

    >>> print(format_stats(jax.tree.map(grad_stats, {"w": jnp.ones(4), "b": jnp.zeros(2)})))
    leaf  min  max  mean  norm
    b       0    0     0     0
    w       1    1     1     2
    """
    table = [["leaf", *GradientStats._fields]]
    for path, leaf in jax.tree.leaves_with_path(stats, is_leaf=instance_of(GradientStats)):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if not isinstance(leaf, GradientStats):
            raise TypeError(
                f"format_stats takes GradientStats, but found {type(leaf).__name__} at "
                f"{name or 'the root'}. Pass grad_stats(grads) or jax.tree.map(grad_stats, grads)."
            )
        table.append([name, *(_format(value) for value in jax.device_get(leaf))])
    if isinstance(stats, GradientStats):
        return " ".join(f"{k}={v}" for k, v in zip(table[0][1:], table[1][1:], strict=True))
    return format_table(table)


def _format(value: np.ndarray) -> str:
    """Formats a scalar, or the distinct values of one that is replicated for pmap."""
    return "/".join(dict.fromkeys(f"{float(v) + 0.0:.4g}" for v in np.ravel(value)))
