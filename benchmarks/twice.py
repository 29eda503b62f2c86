"""Losses that are written twice: plainly, and tiled and checkpointed by hand to save memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax


class Pair(NamedTuple):
    plain: Callable[..., jax.Array]
    by_hand: Callable[..., jax.Array]


def blockwise(fn: Callable[..., Any], size: int, *arrays: jax.Array) -> Any:
    """Maps over blocks of the first axis, and computes each again for the gradient."""
    blocks = [x.reshape(-1, size, *x.shape[1:]) for x in arrays]
    return lax.map(jax.checkpoint(lambda block: fn(*block)), blocks)


def scanned(step: Callable[[Any, Any], Any], carry: Any, xs: Any) -> Any:
    return lax.scan(lambda carry, x: (step(carry, x), None), carry, xs)[0]


def checkpointed(step: Callable[[Any, Any], Any], carry: Any, xs: Any, *, blocks: Any = ()) -> Any:
    """Is `scanned`, but keeps the carry once for each block of steps, at each level of blocks."""
    if blocks:
        step = functools.partial(checkpointed, step, blocks=blocks[1:])
        xs = jax.tree.map(lambda x: x.reshape(-1, blocks[0], *x.shape[1:]), xs)
    return scanned(jax.checkpoint(step), carry, xs)


def last_layer() -> Pair:
    def logits(table: Any, x: Any) -> jax.Array:
        return (x[0] @ table.T).astype(jnp.float32)

    def plain(table: Any, x: Any, labels: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(table, x), labels[0]).mean()

    def by_hand(table: Any, x: Any, labels: Any) -> jax.Array:
        def part(words: Any, ids: Any) -> Any:
            own = logits(words, x)
            return jax.nn.logsumexp(own, 1), jnp.where(ids[None] == labels.T, own, 0).sum(1).mean()

        normalisers, chosen = blockwise(part, 1024, table, jnp.arange(len(table)))
        return jax.nn.logsumexp(normalisers, 0).mean() - chosen.sum()

    return Pair(plain, by_hand)


def attention() -> Pair:
    def plain(keys: Any, queries: Any) -> jax.Array:
        return jnp.square(jax.nn.dot_product_attention(queries, *keys).astype(jnp.float32)).mean()

    def by_hand(keys: Any, queries: Any) -> jax.Array:
        return blockwise(lambda block: plain(keys, block[None]), 256, queries[0]).mean()

    return Pair(plain, by_hand)


def convolutions(block: int) -> Pair:
    """Residual layers in a Python loop."""

    def layers(weights: Any, x: Any, wrap: Any = lambda layer: layer) -> jax.Array:
        for w in weights:
            x += wrap(lambda x, w: jax.nn.gelu(lax.conv(x, w, (1, 1), "SAME")) / 8)(x, w)
        return x

    def by_hand(weights: Any, x: Any) -> jax.Array:
        some = jax.checkpoint(functools.partial(layers, wrap=jax.checkpoint))
        for first in range(0, len(weights), block):
            x = some(weights[first : first + block], x)
        return jnp.square(x).mean()

    return Pair(lambda weights, x: jnp.square(layers(weights, x)).mean(), by_hand)


def simulated(over_steps: Any, rates: Any, sources: Any) -> jax.Array:
    """`over_steps` is like `scanned`."""

    def step(field: Any, source: Any) -> Any:
        spread = sum(jnp.roll(field, by, axis) for by in (-1, 1) for axis in (0, 1)) / 4
        return spread + 0.1 * jnp.tanh(rates * field) * (1 - field**2) + source

    return jnp.square(over_steps(step, rates, sources)).mean()


def simulation(*blocks: int) -> Pair:
    in_blocks = functools.partial(checkpointed, blocks=blocks)
    return Pair(functools.partial(simulated, scanned), functools.partial(simulated, in_blocks))
