"""Statistics of gradients."""

import dataclasses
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
    parts = _parts(grads)
    if not parts:
        return GradientStats(*[jnp.zeros((), jnp.float32)] * 4)
    stats = _measure(parts)
    if axis_name is None:
        return stats
    each = GradientStats(*gather(jnp.stack(stats), axis_name).T)
    norm = _measure(_parts(each.norm)).norm
    return _showing_nan(each.min.min(), each.max.max(), (each.mean / len(each.mean)).sum(), norm)


def grad_norm(grads: PyTree, axis_name: AxisName = None) -> jax.Array:
    """Returns `grad_stats(grads).norm`, in one pass unless the squares leave the float range."""
    parts = _parts(grads)
    norm = _quick_norm(parts) if parts else jnp.zeros((), jnp.float32)
    return norm if axis_name is None else grad_stats(gather(norm, axis_name)).norm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Part:
    """A leaf of `size` elements. For `Rows`, the table is zero but for the `listed` rows."""

    values: jax.Array
    listed: jax.Array | None
    size: int = dataclasses.field(metadata={"static": True})

    @property
    def real(self) -> jax.Array:
        x = widen(self.values)
        return jnp.abs(x) if jnp.iscomplexobj(x) else x

    def extremes(self) -> jax.Array:
        x = self.real
        if self.listed is None:
            return jnp.stack([x.min(), x.max()])
        # Rows that are not listed hold zeros; so does padding, which counts only in that case.
        absent = self.listed.sum() < self.size // math.prod(x.shape[1:])
        where, start = expand(self.listed, x.ndim), jnp.where(absent, 0, jnp.inf)
        low, high = x.min(where=where, initial=jnp.inf), x.max(where=where, initial=-jnp.inf)
        return jnp.stack([jnp.minimum(low, start), jnp.maximum(high, -start)])


def _parts(grads: PyTree) -> list[_Part]:
    parts = []
    for leaf in rows.flatten(grads, "grads")[0]:
        if rows.is_rows(leaf):
            table, size = rows.merged(leaf), leaf.num_rows * math.prod(leaf.values.shape[1:])
            parts.append(_Part(table.values, table.ids < table.num_rows, size))
        elif is_float(leaf):
            parts.append(_Part(leaf, None, np.size(leaf)))
    return [part for part in parts if part.size]


@jax.jit
def _measure(parts: list[_Part]) -> GradientStats:
    extremes = jnp.stack([part.extremes() for part in parts])
    low, high = extremes[:, 0].min(), extremes[:, 1].max()
    # A power of two brings the largest element near 1, and costs no digits.
    limit = jnp.finfo(low.dtype).maxexp - 4
    exponent = jnp.frexp(lax.stop_gradient(jnp.maximum(-low, high)))[1]
    scale = jnp.ldexp(jnp.ones_like(low), -jnp.clip(exponent, -limit, limit))
    squares = jnp.stack([jnp.square(part.real * scale).sum() for part in parts]).sum()
    # Negated, so that the two sums share no product, which XLA would then write to memory.
    total = -jnp.stack([(part.real * -scale).sum() for part in parts]).sum()
    root = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
    mean = lax.optimization_barrier(total / float(sum(part.size for part in parts)))
    return _showing_nan(low, high, mean / scale, root / scale)


def _showing_nan(
    low: jax.Array, high: jax.Array, mean: jax.Array, norm: jax.Array
) -> GradientStats:
    # In jax 0.10, the CPU's min and max of a long array drop NaN. Sums keep it.
    low, high = (jnp.where(jnp.isnan(norm), jnp.nan, x) for x in (low, high))
    return GradientStats(low, high, mean, norm)


@jax.jit
def _quick_norm(parts: list[_Part]) -> jax.Array:
    squares = jnp.stack([jnp.square(part.real).sum() for part in parts]).sum()
    in_range = jnp.isfinite(squares) & (squares > math.sqrt(jnp.finfo(squares.dtype).tiny))
    quick = jnp.sqrt(jnp.where(in_range, squares, 1))
    return lax.cond(in_range, lambda: quick, lambda: _measure(parts).norm)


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
