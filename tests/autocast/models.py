"""Stock flax models. `dtype=None` is how they are usually written."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn


class Block(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x, _=None):
        own, width = {"dtype": self.dtype}, x.shape[-1]
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(4, **own)(nn.LayerNorm(**own)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, **own)(nn.LayerNorm(**own)(x)))
        return x + nn.Dense(width, **own)(hidden), None


class Transformer(nn.Module):
    dtype: Any = None
    width: int = 32
    words: int = 64
    depth: int = 2
    scanned: bool = False

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(self.words, self.width, dtype=self.dtype)(ids)
        if self.scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=self.depth, **axes)(self.dtype)(x, None)
        for _ in range(0 if self.scanned else self.depth):
            x, _ = Block(self.dtype)(x)
        return nn.Dense(self.words, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))


class ConvNet(nn.Module):
    dtype: Any = None
    width: int = 8
    depth: int = 2
    norm: bool = True
    residual: bool = False
    pool: Any = nn.max_pool

    @nn.compact
    def __call__(self, x):
        def layer(x):
            x = nn.Conv(self.width, (3, 3), dtype=self.dtype)(x)
            return nn.BatchNorm(False, dtype=self.dtype)(x) if self.norm else x

        x = nn.relu(layer(x))
        for _ in range(self.depth):
            x = nn.relu(x + layer(nn.relu(layer(x)))) if self.residual else nn.relu(layer(x))
            x = self.pool(x, (2, 2), (2, 2)) if self.pool else x
        return nn.Dense(10, dtype=self.dtype)(x.mean((1, 2)))


def loss_of(model):
    def loss(params, rest, x, y):
        logits, rest = model.apply({"params": params, **rest}, x, mutable=list(rest))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y)
        return losses.mean(), rest

    return loss


def variables_of(model, x):
    rest = dict(model.init(jax.random.key(0), x))
    return rest.pop("params"), rest
