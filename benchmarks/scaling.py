"""jtrain beside itself, with ten times the work of one kind."""

from collections.abc import Iterator

import jax.numpy as jnp

import jtrain as jt
from benchmarks import convnet
from benchmarks.harness import Contender, Race
from benchmarks.parts import normal, updating


def races() -> Iterator[Race]:
    sizes = {"128 in 4": (128, 4), "1,280 in 4": (1280, 4), "1,280 in 40": (1280, 40)}
    yield Race(
        "batch and micro-batches", [convnet.ours(name, *size) for name, size in sizes.items()]
    )

    trees = {
        "100 leaves of 10k": [10**4] * 100,
        "100 of 100k": [10**5] * 100,
        "1,000 of 10k": [10**4] * 1000,
    }
    contenders = []
    for name, shapes in trees.items():
        grads = normal(*shapes)
        zeros = [jnp.zeros_like(grad) for grad in grads]
        contenders.append(updating(f"jtrain, {name}", jt.momentum_sgd(), zeros, [grads]))
    yield Race("parameters and leaves", contenders)

    def epoch(size: int) -> Contender:
        dataset = jt.DistributedDataset(jnp.zeros((size, 64)))
        return Contender(f"{size:,} examples", lambda: sum(1 for _ in dataset.batches(256, seed=0)))

    yield Race("dataset", [epoch(60_000), epoch(600_000)])
