"""Draws JAX's own gamma variates from the keys of single elements, which JAX keeps to itself.

This is the method of Marsaglia and Tsang (2000), with keys spent in the order that JAX spends them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def gammas(keys: jax.Array, alphas: jax.Array, *, log_space: bool) -> jax.Array:
    """Returns a variate, or its logarithm, for each key and shape parameter."""
    draw = jax.vmap(functools.partial(_variate, log_space=log_space))
    return draw(keys.ravel(), alphas.ravel()).reshape(alphas.shape)


def _variate(key: jax.Array, alpha: jax.Array, *, log_space: bool) -> jax.Array:
    # A shape below one is raised by one, and its variate is scaled down at the end.
    is_large, third, dtype = alpha >= 1, np.array(1 / 3, alpha.dtype), alpha.dtype
    d = jnp.where(is_large, alpha, alpha + 1) - third
    c, zero = third / jnp.sqrt(d), lax.full_like(alpha, 0)

    def normal(state: Any) -> Any:
        key, own = jax.random.split(state[0])
        return key, jax.random.normal(own, (), dtype)

    def propose(state: Any) -> Any:
        key, for_x, for_u = jax.random.split(state[0], 3)
        start = for_x, zero - np.inf
        _, x = lax.while_loop(lambda found: 1 + found[1] * c <= 0, normal, start)
        root, square, u = 1 + x * c, x * x, jax.random.uniform(for_u, (), dtype)
        v = root * root * root
        is_outside_squeeze = u >= 1 - 0.0331 * (square * square)
        return key, v, is_outside_squeeze & (jnp.log(u) >= square / 2 + d * (1 - v + jnp.log(v)))

    key, for_scale = jax.random.split(key)
    _, v, _ = lax.while_loop(lambda state: state[2], propose, (key, zero + 1, jnp.isfinite(d)))
    if log_space:
        log_u = -jax.random.exponential(for_scale, (), dtype)
        return jnp.log(d) + jnp.log(v) + jnp.where(is_large | (log_u == 0), 0, log_u * (1 / alpha))
    u = 1 - jax.random.uniform(for_scale, (), dtype)
    return d * v * jnp.where(is_large, 1, u ** (1 / alpha))
