"""Making arrays wait for another.

Before jax 0.12, the CPU back end drops optimization barriers before it merges equal operations.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.tree import is_key


def after(xs: list[jax.Array], other: jax.Array) -> list[jax.Array]:
    """Returns `xs`, such that XLA can neither run what reads them all before `other` nor share it.

    On the CPU only the smallest depends on `other`, since that can take a copy.
    """
    if jax.__version_info__ < (0, 12) and not is_key(other):
        i = min(range(len(xs)), key=lambda i: xs[i].size)
        tied = lax.platform_dependent(xs[i], other, cpu=_depending, default=lambda x, _: x)
        xs = [*xs[:i], tied, *xs[i + 1 :]]
    return lax.optimization_barrier((xs, other))[0]


def unfused(x: jax.Array) -> jax.Array:
    """Returns `x`, such that it gets a buffer also where a barrier would not give it one."""

    def through_a_branch(x: jax.Array) -> jax.Array:
        return lax.cond(_never(x), jnp.zeros_like, lambda x: x, x)

    if jax.__version_info__ >= (0, 12):
        return x
    return lax.platform_dependent(x, cpu=through_a_branch, default=lambda x: x)


def _depending(x: jax.Array, other: jax.Array) -> jax.Array:
    return lax.select(_never(other), jnp.zeros_like(x), x)


def _never(x: jax.Array) -> jax.Array:
    """Returns false, in a way that XLA cannot foresee."""
    is_sharded = any(jax.typeof(x).sharding.spec)
    number = (x.sum() if is_sharded else x[(0,) * x.ndim]).real.astype(jnp.float32)
    return (number > 0) & (number < 0)
