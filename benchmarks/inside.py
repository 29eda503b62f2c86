"""Plain code that is too large inside one example, in the memory of the same code tiled by hand."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jtrain as jt
from benchmarks.harness import Race, check_same, compiled


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape) / shape[-1] ** 0.5


def _blockwise(fn: Callable[..., Any], size: int, *arrays: jax.Array) -> Any:
    """Maps over blocks of the first axis, and computes each again for the gradient."""
    blocks = [x.reshape(-1, size, *x.shape[1:]) for x in arrays]
    return lax.map(jax.checkpoint(lambda block: fn(*block)), blocks)


def _race(work: str, plain: Any, by_hand: Any, *args: Any) -> Race:
    plain, by_hand = (jax.value_and_grad(fn, (0, 1)) for fn in (plain, by_hand))
    expert = compiled("by hand", jax.jit(by_hand), *args)
    fitted = jt.microbatch(plain, memory=expert.temporary_bytes)
    ours, whole = (
        compiled("jtrain", jax.jit(fitted), *args),
        compiled("whole", jax.jit(plain), *args),
    )
    for contender in (expert, ours):
        check_same(contender.run(), whole.run())
    return Race(work, [expert, ours, whole])


def _last_layer() -> Race:
    def plain(table: Any, x: Any, labels: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(x[0] @ table.T, labels[0]).mean()

    def by_hand(table: Any, x: Any, labels: Any) -> jax.Array:
        normalisers = _blockwise(lambda words: jax.nn.logsumexp(x[0] @ words.T, 1), 1024, table)
        return jax.nn.logsumexp(normalisers, 0).mean() - (x * table[labels]).sum(-1).mean()

    args = _normal(32_768, 256), _normal(1, 2048, 256), jnp.arange(2048)[None] * 16
    return _race("a last layer, 32,768 words", plain, by_hand, *args)


def _attention() -> Race:
    def plain(keys: Any, queries: Any) -> jax.Array:
        return jnp.square(jax.nn.dot_product_attention(queries, *keys)).mean()

    def by_hand(keys: Any, queries: Any) -> jax.Array:
        return _blockwise(lambda block: plain(keys, block[None]), 256, queries[0]).mean()

    keys = _normal(1, 4096, 4, 64)
    return _race("attention, 4,096 tokens", plain, by_hand, (keys, -keys), 2 * keys)


def _simulation() -> Race:
    def run(rates: Any, field: Any, sources: Any, wrap: Any = lambda step: step) -> jax.Array:
        def step(field: Any, source: Any) -> Any:
            spread = sum(jnp.roll(field, by, axis) for by in (-1, 1) for axis in (0, 1)) / 4
            return spread + 0.1 * jnp.tanh(rates * field) * (1 - field**2) + source, None

        return lax.scan(wrap(step), field, sources)[0]

    def plain(rates: Any, sources: Any) -> jax.Array:
        return jnp.square(run(rates, rates, sources)).mean()

    def by_hand(rates: Any, sources: Any) -> jax.Array:
        block = jax.checkpoint(lambda field, own: (run(rates, field, own, jax.checkpoint), None))
        return jnp.square(lax.scan(block, rates, sources.reshape(32, 32))[0]).mean()

    return _race("a simulation, 1,024 steps", plain, by_hand, _normal(256, 256), _normal(1024) / 10)


def races() -> Iterator[Race]:
    yield _last_layer()
    yield _attention()
    yield _simulation()
