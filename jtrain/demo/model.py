"""Two convolution blocks and a hidden layer, with batch norm and dropout.

Nothing here knows about devices or micro-batches.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jtrain as jt

CHANNELS, HIDDEN, DROPOUT = (32, 64), 256, 0.3


@functools.partial(jax.jit, static_argnums=(1, 2))
def init(key: jax.Array, image: tuple[int, int, int], classes: int) -> tuple[Any, Any]:
    """Returns the parameters and the state for images of shape (height, width, channels)."""
    height, width, channels = image
    shapes = {
        "conv1": (3, 3, channels, CHANNELS[0]),
        "conv2": (3, 3, *CHANNELS),
        "hidden": (math.ceil(height / 4) * math.ceil(width / 4) * CHANNELS[1], HIDDEN),
    }
    params, state = {}, {}
    for (name, shape), own_key in zip(shapes.items(), jax.random.split(key, 3), strict=True):
        norm, state[name] = jt.batchnorm_init(shape[-1])
        params[name] = {"weight": jax.nn.initializers.he_normal()(own_key, shape), "norm": norm}
    params["output"] = {"weight": jnp.zeros((HIDDEN, classes)), "bias": jnp.zeros((1, classes))}
    return params, state


def loss(params: Any, state: Any, batch: jt.Batch, *, training: bool) -> jt.Loss:
    (x, labels), state = batch.data, dict(state)

    def normalise(name: str, x: jax.Array) -> jax.Array:
        x, state[name] = jt.batchnorm_apply(
            params[name]["norm"], state[name], x, training=training, mask=batch.mask
        )
        return x

    for name in ("conv1", "conv2"):
        x = normalise(name, jt.conv2d(x, params[name]["weight"], padding=1))
        x = jax.nn.relu(jt.max_pool(x, 2, padding="SAME"))
    x = jax.nn.relu(normalise("hidden", x.reshape(len(x), -1) @ params["hidden"]["weight"]))
    if training:
        # One key for each example, so that dropout is the same on every split.
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - DROPOUT, (HIDDEN,)))(batch.keys)
        x = jnp.where(kept, x / (1 - DROPOUT), 0)
    logits = x @ params["output"]["weight"] + params["output"]["bias"]
    values = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jt.Loss(values, state=state, metrics={"accuracy": logits.argmax(-1) == labels})


train_loss = functools.partial(loss, training=True)
test_loss = functools.partial(loss, training=False)
