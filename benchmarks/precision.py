"""`autocast` beside float32, and beside stock flax models with `dtype=bfloat16` in every layer.

Run `python -m benchmarks.precision`. It compiles for an H100, with the extra `cuda-compiler`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jtrain as jt


class Block(nn.Module):
    dtype: Any
    activation: Any

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        own, width = {"dtype": self.dtype}, x.shape[-1]
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(8, **own)(nn.LayerNorm(**own)(x), mask=mask)
        hidden = self.activation(nn.Dense(4 * width, **own)(nn.LayerNorm(**own)(x)))
        return x + nn.Dense(width, **own)(hidden), None


class Transformer(nn.Module):
    dtype: Any = None
    width: int = 32
    words: int = 64
    depth: int = 2
    scanned: bool = False
    activation: Any = nn.gelu

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(self.words, self.width, dtype=self.dtype)(ids)
        if self.scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=self.depth, **axes)(self.dtype, self.activation)(x, None)
        for _ in range(0 if self.scanned else self.depth):
            x, _ = Block(self.dtype, self.activation)(x)
        return nn.Dense(self.words, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))


class ConvNet(nn.Module):
    dtype: Any = None
    width: int = 8
    depth: int = 2
    norm: bool = True
    residual: bool = False
    pool: Any = nn.max_pool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array) -> jax.Array:
            x = nn.Conv(self.width, (3, 3), dtype=self.dtype)(x)
            return nn.BatchNorm(False, dtype=self.dtype)(x) if self.norm else x

        x = nn.relu(layer(x))
        for _ in range(self.depth):
            x = nn.relu(x + layer(nn.relu(layer(x)))) if self.residual else nn.relu(layer(x))
            x = self.pool(x, (2, 2), (2, 2)) if self.pool else x
        return nn.Dense(10, dtype=self.dtype)(x.mean((1, 2)))


def loss_of(model: nn.Module) -> Any:
    def loss(params: Any, rest: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        logits, rest = model.apply({"params": params, **rest}, x, mutable=list(rest))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y)
        return losses.mean(), rest

    return loss


def variables_of(model: nn.Module, x: Any) -> tuple[Any, Any]:
    rest = dict(model.init(jax.random.key(0), x))
    return rest.pop("params"), rest


def gradients(model: nn.Module) -> list[Any]:
    """Returns the gradient in float32, with a dtype in every layer, and under `autocast`."""
    plain, by_hand = loss_of(model), loss_of(model.clone(dtype=jnp.bfloat16))
    losses = plain, by_hand, jt.autocast(plain, jnp.bfloat16)
    return [jax.jit(jax.grad(loss, has_aux=True)) for loss in losses]


def on_an_h100(model: nn.Module) -> Any:
    """Returns the shapes of a gradient's arguments, for 32 texts or 64 images."""
    card = jax.sharding.SingleDeviceSharding(jt.compile_only_devices("h100")[0])
    ids, images = jax.ShapeDtypeStruct((32, 256), "i"), jax.ShapeDtypeStruct((64, 64, 64, 3), "f")
    x, y = (ids, ids) if isinstance(model, Transformer) else (images, ids.update(shape=(64,)))
    args = *jax.eval_shape(functools.partial(variables_of, model), x), x, y
    return jax.tree.map(lambda leaf: leaf.update(sharding=card), args)


def errors(model: nn.Module) -> list[float]:
    """Returns how far the two narrow gradients are from float32's, on random data and labels."""
    rng = np.random.default_rng(0)
    if isinstance(model, Transformer):
        x, y = rng.integers(model.words, size=(2, 8, 32))
    else:
        x, y = rng.normal(size=(32, 16, 16, 3)), rng.integers(10, size=32)
    args = *jax.jit(functools.partial(variables_of, model))(x), x, y
    want, *narrow = (gradient(*args)[0] for gradient in gradients(model))
    return [optax.tree.norm(optax.tree.sub(got, want)) / optax.tree.norm(want) for got in narrow]


MODELS = {
    "transformer, GELU": Transformer(width=512),
    "transformer, ReLU": Transformer(width=512, activation=nn.relu),
    "transformer, 4 scanned layers": Transformer(width=512, depth=4, scanned=True),
    "conv net": ConvNet(width=64, norm=False),
    "conv net, batch norm": ConvNet(width=64),
    "residual net, batch norm": ConvNet(width=64, residual=True, pool=None),
}

if __name__ == "__main__":
    print("| model | MiB: float32 | by hand | `autocast` | error: by hand | `autocast` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, model in MODELS.items():
        programs = (gradient.lower(*on_an_h100(model)).compile() for gradient in gradients(model))
        sizes = [f"{p.memory_analysis().temp_size_in_bytes / 2**20:.0f}" for p in programs]
        print(
            "|", " | ".join([name, *sizes, *map("{:.1%}".format, errors(model))]), "|", flush=True
        )
