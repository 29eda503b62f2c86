"""The promise, shown on the demo's own model, whose batch norm couples the examples."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jtrain as jt
from jtrain.demo import model

_EXAMPLES, _MICRO_BATCHES = 256, 8


def split_table(params: Any, state: Any, examples: tuple[np.ndarray, np.ndarray]) -> str:
    """Compares one batch's gradient and memory: whole, in jtrain's pieces, and in plain ones."""
    mesh, size = Mesh(np.array(jax.local_devices()), ("data",)), min(len(examples[1]), _EXAMPLES)
    batch = next(iter(jt.DistributedDataset(examples, 1).batches(size, mesh=mesh, last="pad")))
    whole = jax.device_get((params, state, batch))
    spread = *jax.device_put(whole[:2], NamedSharding(mesh, PartitionSpec())), batch

    def run(arguments: Any, **options: Any) -> tuple[jt.Accumulated, int]:
        key = jax.random.key(0)
        gradient = functools.partial(jt.accumulate_grads, model.train_loss, key=key, **options)
        program: Any = jax.jit(gradient).lower(*arguments).compile()
        return jax.device_get(program(*arguments)), program.memory_analysis().temp_size_in_bytes

    cut = f"{mesh.size} device{'s' * (mesh.size > 1)} x {_MICRO_BATCHES} micro-batches"
    results = {
        f"{size} examples at once": run(whole),
        f"jtrain, {cut}": run(spread, micro_batches=_MICRO_BATCHES),
        "plain accumulation, the same pieces": run(
            spread, micro_batches=_MICRO_BATCHES, norm_over="micro_batch"
        ),
    }
    (truth, _), *_ = results.values()
    lines = [f"{'One batch, any split':38}  {'loss':>9}  memory a device  gradient error"]
    for name, (result, memory) in results.items():
        gap = jt.grad_stats(jax.tree.map(np.subtract, result.grads, truth.grads)).norm
        error = gap / jt.grad_stats(truth.grads).norm
        lines.append(f"{name:38}  {result.loss:9.6f}  {memory / 2**20:11.1f} MiB  {error:14.1e}")
    return "\n".join(lines)
