"""Plain code that is too large inside one example, in the memory of the same code tiled by hand."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jtrain as jt
from benchmarks import twice
from benchmarks.harness import Race, check_same, compiled, optional


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape) / shape[-1] ** 0.5


def _race(work: str, pair: twice.Pair, *args: Any) -> Race:
    plain, by_hand = (jax.value_and_grad(fn, (0, 1)) for fn in pair)
    expert = compiled("by hand", jax.jit(by_hand), *args)
    fitted = jt.microbatch(plain, memory=expert.temporary_bytes)
    ours, whole = (
        compiled("jtrain", jax.jit(fitted), *args),
        compiled("whole", jax.jit(plain), *args),
    )
    for contender in (expert, ours):
        check_same(contender.run(), whole.run())
    return Race(work, [expert, ours, whole])


def _simulation() -> Race:
    args = _normal(256, 256), _normal(1024) / 10
    race = _race("a simulation, 1,024 steps", twice.simulation(32), *args)
    if equinox := optional("equinox.internal"):
        # It may keep as many fields as the code by hand does.
        scan = functools.partial(equinox.scan, kind="checkpointed", checkpoints=64)

        def over_steps(step: Any, carry: Any, xs: Any) -> Any:
            return scan(lambda carry, x: (step(carry, x), None), carry, xs)[0]

        gradient = jax.value_and_grad(functools.partial(twice.simulated, over_steps), (0, 1))
        race.contenders.append(compiled("equinox's checkpointed scan", jax.jit(gradient), *args))
        check_same(race.contenders[-1].run(), race.contenders[0].run())
    return race


def races() -> Iterator[Race]:
    args = _normal(32_768, 256), _normal(1, 2048, 256), jnp.arange(2048)[None] * 16
    yield _race("a last layer, 32,768 words", twice.last_layer(), *args)
    keys = _normal(1, 4096, 4, 64)
    yield _race("attention, 4,096 tokens", twice.attention(), (keys, -keys), 2 * keys)
    args = [_normal(32, 32, 3, 3) / (8 + n / 32) for n in range(32)], _normal(1, 32, 128, 128)
    yield _race("32 convolutions on one image", twice.convolutions(4), *args)
    yield _simulation()
