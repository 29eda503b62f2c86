"""Counts the demo's collectives from its compiled step. Run `python -m benchmarks.traffic`."""

import jax
import numpy as np

import jtrain as jt
from jtrain.demo import model
from tests.support import collectives

jax.config.update("jax_num_cpu_devices", 64)
print(
    "| `norm_over` | micro-batches | devices | all-reduces outside loops | inside loops | others |"
)
print("|---|--:|--:|---|---|--:|")
for norm_over, micro_batches in [(8, 2), ("micro_batch", 2), ("batch", 1), ("batch", 2)]:
    for devices in (2, 64):
        mesh, optimizer = jax.sharding.Mesh(jax.devices()[:devices], ("data",)), jt.momentum_sgd()
        key = jax.random.key(0)
        state = jt.train_init(*model.init(key, (28, 28, 1), 10), optimizer, key=key, mesh=mesh)
        options = {"norm_over": norm_over, "micro_batches": micro_batches, "mesh": mesh}
        batch = np.zeros((16 * devices, 28, 28, 1), np.float32), np.zeros(16 * devices, np.int32)
        step = jt.make_train_step(model.train_loss, optimizer, **options)
        found = collectives(step.lower(state, batch).compile())
        cells = [repr(norm_over), micro_batches, devices]
        for place in (True, False):
            sizes = [size for kind, size, outside in found if outside == place]
            cells.append(f"{len(sizes)}, {4 * sum(sizes):,} bytes")
        print(
            "|", *(f"{c} |" for c in cells), sum(kind != "all-reduce" for kind, _, _ in found), "|"
        )
