"""Making one array wait for another.

Before jax 0.12, the CPU back end drops optimization barriers before it merges equal operations.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.tree import is_key


def after(x: jax.Array, other: jax.Array) -> jax.Array:
    """Returns `x`, as a value that XLA can neither compute before `other` nor share."""
    if jax.__version_info__ < (0, 12) and not is_key(other):
        x = lax.platform_dependent(x, other, cpu=_depending, default=lambda x, _: x)
    return lax.optimization_barrier((x, other))[0]


def _depending(x: jax.Array, other: jax.Array) -> jax.Array:
    first = other[(0,) * other.ndim].real.astype(jnp.float32)
    return jnp.where((first > 0) & (first < 0), jnp.zeros_like(x), x)
