"""The promise, shown on the demo's own model."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jtrain as jt
from jtrain.demo import model

_MICRO_BATCHES = 4


def split_table(params: Any, state: Any, examples: tuple[np.ndarray, np.ndarray]) -> str:
    """Compares one batch's gradient from one piece with that from this host's devices."""
    mesh = Mesh(np.array(jax.local_devices()), ("data",))
    batch = next(
        iter(jt.DistributedDataset(examples, 1).batches(min(len(examples[1]), 128), mesh=mesh))
    )
    whole = jax.device_get((params, state, batch))
    spread = *jax.device_put(whole[:2], NamedSharding(mesh, PartitionSpec())), batch

    def run(arguments: Any, **options: Any) -> jt.Accumulated:
        key = jax.random.key(0)
        return jax.device_get(jt.accumulate_grads(model.train_loss, *arguments, key=key, **options))

    cut = f"{mesh.size} device{'s' * (mesh.size > 1)} x {_MICRO_BATCHES} micro-batches"
    results = {
        "one piece": run(whole),
        cut: run(spread, micro_batches=_MICRO_BATCHES, norm_over="batch"),
        "  with per-micro-batch statistics": run(
            spread, micro_batches=_MICRO_BATCHES, norm_over="micro_batch"
        ),
    }
    truth = results["one piece"].grads
    lines = [f"{'One batch, any split':34}  {'loss':>9}  gradient error"]
    for name, result in results.items():
        gap = jt.grad_stats(jax.tree.map(np.subtract, result.grads, truth)).norm
        lines.append(f"{name:34}  {result.loss:9.6f}  {gap / jt.grad_stats(truth).norm:14.1e}")
    return "\n".join(lines)
