"""What each `norm_over` costs as a network gets deeper."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jtrain as jt
from benchmarks.harness import Race, check_same, looped
from benchmarks.parts import normal

WIDTH, EXAMPLES, MICRO_BATCHES = 32, 128, 16


def loss_fn(params: Any, state: Any, batch: jt.Batch) -> jt.Loss:
    x, new = batch.data, []
    for (weight, norm), running in zip(params, state, strict=True):
        x = jt.conv2d(x, weight, padding=1)
        x, running = jt.batchnorm_apply(norm, running, x, training=True, mask=batch.mask)
        x = jax.nn.relu(x)
        new.append(running)
    return jt.Loss(jnp.square(x.mean((1, 2)) - 1).sum(1), state=new)


def races() -> Iterator[Race]:
    optimizer, (images,) = jt.momentum_sgd(), normal((EXAMPLES, 16, 16, 3))
    modes = {
        '"micro_batch"': (MICRO_BATCHES, "micro_batch"),
        "groups of 8": (MICRO_BATCHES, 8),
        '"batch"': (MICRO_BATCHES, "batch"),
        "one piece": (1, "batch"),
    }
    for depth in (2, 4, 8, 20):
        norm, running = jt.batchnorm_init(WIDTH)
        weights = normal(*[(3, 3, WIDTH if i else 3, WIDTH) for i in range(depth)])
        start = jt.train_init([(0.06 * w, norm) for w in weights], [running] * depth, optimizer)
        contenders = [
            looped(
                name,
                jt.make_train_step(loss_fn, optimizer, micro_batches=k, norm_over=mode),
                start,
                [(images,)],
            )
            for name, (k, mode) in modes.items()
        ]
        moves = [jax.tree.map(jnp.subtract, c.run().params, start.params) for c in contenders]
        check_same(moves[1], moves[0], 1e-2)
        check_same(moves[2], moves[3], 1e-2)
        yield Race(f"norm_over at depth {depth}", contenders)
