"""The run that commit 2c0818b stored in `tests/stored/checkpoint-2`, after the rows 0 and 1.

`checkpoint-2.json` beside it records each leaf as it was in memory before that save.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtrain as jt

SETTINGS = {"seed": 5, "rates": [0.5, 1.0], "data": "rows/é"}
PARTS = {
    "table": jt.momentum_sgd(0.5, 0.5, clip_threshold=None, sparse_updates=False, lazy=True),
    "half": optax.chain(jt.track_grad_stats(), jt.accumulate(jt.momentum(1.0), 3)),
    "wide": optax.adam(0.25, 0.5, 0.5, eps=0),
}
OPTIMIZER = jt.dynamic_loss_scale(
    optax.partition(PARTS, {name: name for name in PARTS}), initial=8.0, growth_interval=2
)


def fresh(mesh=None):
    wide = np.arange(8, dtype="f").reshape(2, 4)
    if mesh:
        wide = jax.device_put(wide, NamedSharding(mesh, P(None, "data")))
    params = {"table": jnp.zeros((3, 1)), "half": jnp.array([1.5, -3], jnp.bfloat16), "wide": wide}
    model_state = {"norm": jt.batchnorm_init(1)[1], "empty": jnp.ones((0, 2))}
    return jt.train_init(params, model_state, OPTIMIZER, key=jax.random.key(5), mesh=mesh)


def loss_fn(params, state, batch):
    rows = jt.lookup(params["table"], batch.data)[:, 0]
    return jt.Loss(rows + params["half"][0] * batch.data + params["wide"].sum(), state=state)


def train(state, ids, mesh=None):
    step = jt.make_train_step(loss_fn, OPTIMIZER, sparse=lambda data: {"table": data}, mesh=mesh)
    for row in ids:
        state, _ = step(state, np.full(4, row))
    return state


def record(state):
    """Returns each leaf's dtype and values, by path."""
    leaves = jax.tree.leaves_with_path(state._replace(key=jax.random.key_data(state.key)))
    return {jax.tree_util.keystr(path): [x.dtype.name, x.tolist()] for path, x in leaves}
