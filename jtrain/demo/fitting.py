"""A function that is too large as it is written, even for one example, run within a budget."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jtrain as jt

_TOKENS, _WIDTH, _BUDGET, _CHECKED = 32_768, 8, 64 * 2**20, 64


def attention(queries: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.square(jax.nn.softmax(queries @ tokens.mT) @ tokens).sum()


def report() -> Iterator[str]:
    """Yields what the whole gradient would take, the plan, and then the error of its result."""
    queries, tokens = np.random.default_rng(0).standard_normal((2, 1, _TOKENS, _WIDTH), np.float32)
    gradient = jax.jit(jax.grad(attention, (0, 1)))
    whole: Any = gradient.lower(queries, tokens).compile().memory_analysis()
    yield (
        f"The gradient of plain attention on one sequence of {_TOKENS:,} tokens needs "
        f"{whole.temp_size_in_bytes / 2**30:.0f} GiB. Within {_BUDGET // 2**20} MiB:"
    )
    fitted = jt.microbatch(gradient, memory=_BUDGET)
    yield str(fitted.plan(queries, tokens))

    got, want = fitted(queries, tokens)[0], gradient(queries[:, :_CHECKED], tokens)[0]
    error = np.linalg.norm(got[:, :_CHECKED] - want) / np.linalg.norm(want)
    yield f"It ran. Its error against the plain function, on {_CHECKED} queries: {error:.0e}"
