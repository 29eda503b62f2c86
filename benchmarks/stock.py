"""Models and losses in plain flax, written for the whole batch and without jtrain."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
WORDS, TOKENS, WIDTH, CLASSES = 512, 64, 128, 10


class Problem(NamedTuple):
    """`loss(params, batch)` returns a scalar and the model's new state."""

    loss: Callable[[Any, Any], tuple[jax.Array, Any]]
    params: Any
    batch: Any

    @property
    def gradient(self) -> Callable[[Any, Any], Any]:
        return jax.value_and_grad(self.loss, has_aux=True)


class ConvNorm(nn.Module):
    channels: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = nn.Conv(self.channels, (self.size, self.size), self.stride, use_bias=False)
        return nn.BatchNorm(use_running_average=False)(conv(x))


class Chain(nn.Module):
    depth: int = 20

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = nn.relu(ConvNorm(32)(x))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


class ResNet(nn.Module):
    """ResNet-18 for small images, at half its width."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(ConvNorm(32)(x))
        for channels in (32, 32, 64, 64, 128, 128, 256, 256):
            stride = channels // x.shape[-1]
            skip = x if stride == 1 else ConvNorm(channels, 1, stride)(x)
            x = nn.relu(skip + ConvNorm(channels)(nn.relu(ConvNorm(channels, 3, stride)(x))))
        return nn.Dense(CLASSES)(nn.Dropout(0.2, deterministic=False)(x.mean((1, 2))))


def cudnn_attention(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    narrow = (x.astype(jnp.bfloat16) for x in (query, key, value))
    fused = jax.nn.dot_product_attention(*narrow, is_causal=True, implementation="cudnn")
    return fused.astype(query.dtype)


class Block(nn.Module):
    """A transformer block. With experts, each token uses one share of the hidden units."""

    experts: int
    dropout: float
    attention: Callable[..., jax.Array] = nn.dot_product_attention

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, Any]:
        attend = nn.MultiHeadAttention(
            4,
            dropout_rate=self.dropout,
            broadcast_dropout=False,
            deterministic=False,
            attention_fn=self.attention,
        )
        x = x + attend(nn.LayerNorm()(x))
        hidden, imbalance = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))), 0.0
        if self.experts:
            odds = nn.softmax(nn.Dense(self.experts)(x))
            chosen = nn.one_hot(odds.argmax(-1), self.experts)
            imbalance = self.experts * chosen.mean((0, 1)) @ odds.mean((0, 1))
            shares = hidden.reshape(*odds.shape, -1) * (chosen * odds)[..., None]
            hidden = shares.reshape(hidden.shape)
        return x + nn.Dropout(self.dropout, deterministic=False)(nn.Dense(WIDTH)(hidden)), imbalance


class Transformer(nn.Module):
    experts: int = 0
    dropout: float = 0.1
    checkpoint: bool = False
    attention: Callable[..., jax.Array] = nn.dot_product_attention

    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, Any]:
        x, penalty = nn.Embed(WORDS, WIDTH)(tokens), 0.0
        block = nn.remat(Block) if self.checkpoint else Block
        for index in range(4):
            layer = block(self.experts, self.dropout, self.attention, name=f"block{index}")
            x, imbalance = layer(x)
            penalty += 0.1 * imbalance
        return nn.Dense(WORDS)(x), penalty


class Tower(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(64)(nn.gelu(nn.Dense(512)(nn.gelu(nn.Dense(512)(x)))))


def _integers(seed: int, high: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).integers(high, size=shape), jnp.int32)


def _bind(model: nn.Module, example: jax.Array) -> tuple[Any, Callable[[Any, jax.Array], Any]]:
    """Returns the parameters, and a function from them and inputs to the output and new state."""
    variables, rngs = (
        jax.jit(model.init)(jax.random.key(0), example),
        {"dropout": jax.random.key(1)},
    )

    def apply(params: Any, x: jax.Array) -> Any:
        return model.apply({**variables, "params": params}, x, rngs=rngs, mutable="batch_stats")

    return variables["params"], apply


def classifier(model: nn.Module, examples: int, size: int) -> Problem:
    images = jax.random.normal(jax.random.key(2), (examples, size, size, 3))
    params, apply = _bind(model, images[:2])

    def loss(params: Any, batch: Any) -> Any:
        logits, state = apply(params, batch[0])
        return cross_entropy(logits, batch[1]).mean(), state

    return Problem(loss, params, (images, _integers(0, CLASSES, examples)))


def language(model: Transformer, *, masked: bool = True) -> Problem:
    """The mean over the real tokens, which is a sum over examples only if all are real."""
    tokens, targets = _integers(0, WORDS, 2, 64, TOKENS)
    params, apply = _bind(model, tokens[:2])

    def loss(params: Any, batch: Any) -> Any:
        (logits, penalty), state = apply(params, batch[0])
        losses = cross_entropy(logits, batch[1])
        return losses.mean(where=batch[2] if masked else None) + penalty, state

    return Problem(loss, params, (tokens, targets, _integers(1, 2, 64, TOKENS) > 0))


def in_batch_negatives(left: jax.Array, right: jax.Array) -> jax.Array:
    left, right = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in (left, right))
    scores, pairs = 10 * left @ right.T, jnp.arange(len(left))
    return (cross_entropy(scores, pairs) + cross_entropy(scores.T, pairs)).mean()


def text_encoder(model: Transformer) -> tuple[Callable[[Any, jax.Array], jax.Array], Any, Any]:
    """Returns `encode(params, view)`, the parameters and two views of a batch."""
    views = tuple(_integers(0, WORDS, 2, 32, TOKENS))
    params, apply = _bind(model, views[0][:2])
    return lambda params, view: apply(params, view)[0][0].mean(1), params, views


def vector_encoder(examples: int) -> tuple[Callable[[Any, jax.Array], jax.Array], Any, Any]:
    views = tuple(jax.random.normal(jax.random.key(2), (2, examples, WIDTH)))
    params, apply = _bind(Tower(), views[0][:2])
    return lambda params, view: apply(params, view)[0], params, views


def contrastive(encode: Callable[[Any, jax.Array], jax.Array], params: Any, views: Any) -> Problem:
    def loss(params: Any, views: Any) -> Any:
        return in_batch_negatives(*jnp.split(encode(params, jnp.concatenate(views)), 2)), {}

    return Problem(loss, params, views)


# Each with the count of pieces that it is measured at.
PROBLEMS: dict[str, tuple[Callable[[], Problem], int]] = {
    "language model": (lambda: language(Transformer()), 8),
    "experts": (lambda: language(Transformer(experts=4)), 8),
    "contrastive": (lambda: contrastive(*text_encoder(Transformer())), 8),
    "20 batch norms": (lambda: classifier(Chain(), 128, 16), 16),
    "residual net": (lambda: classifier(ResNet(), 64, 32), 16),
    "contrastive, batch 16,384": (lambda: contrastive(*vector_encoder(16_384)), 32),
}
