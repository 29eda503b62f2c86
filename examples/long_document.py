"""Fine-tunes SmolLM2-135M-Instruct with LoRA on a long document, from the plain mathematics.

    pip install ".[examples]"
    python examples/long_document.py [--text FILE] [--tokens 8192] [--memory auto]

The model below has no checkpoint, no tiling and no fused kernel. jtrain cuts its attention and its
logits, and computes its layers again, as far as the budget asks. It downloads 270 MB from the
Hugging Face hub. Without a file, it learns from Python's language reference, which comes with
Python. Run it again to resume. The model is by Allal et al., 2025, and LoRA by Hu et al., 2021.
"""

import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from finetuning import document, fit, held_out, model_file, packed, parser, published

import jtrain as jt

MODEL, RANK, ADAPTED = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, "qv"
MATRICES = {name: f"self_attn.{name}_proj" for name in "qkvo"}
MATRICES |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
GAINS = {"before": "input_layernorm", "after": "post_attention_layernorm"}


@jax.tree_util.register_static
class Config(NamedTuple):
    head_width: int
    theta: float
    eps: float


def logits(lora: Any, base: Any, tokens: jax.Array) -> jax.Array:
    """A Llama, on one sequence."""
    head_width, theta, eps = base["config"]
    at = jnp.arange(len(tokens))
    angles = jnp.outer(at, theta ** -(np.arange(0, head_width, 2) / head_width))[None]

    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + eps) * gain[None]

    def heads(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, head_width).swapaxes(0, 1)

    def rotated(x: jax.Array) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        w, adapters = weights
        h = norm(x, w["before"])
        change = {name: h @ down @ up for name, (down, up) in adapters.items()}
        q, k, v = (heads(h @ w[name] + change.get(name, 0)) for name in "qkv")
        k, v = (jnp.repeat(shared, len(q) // len(k), 0) for shared in (rotated(k), v))
        scores = rotated(q) / head_width**0.5 @ k.mT
        attention = jax.nn.softmax(jnp.where(at[:, None] >= at[None], scores, -jnp.inf))
        x += (attention @ v).swapaxes(0, 1).reshape(len(x), -1) @ w["o"]
        h = norm(x, w["after"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    x, _ = jax.lax.scan(layer, base["words"][tokens], (base["layers"], lora))
    return jnp.einsum("td,vd->tv", norm(x, base["last"]), base["words"])


def loss_fn(lora: Any, state: None, batch: jt.Batch, base: Any) -> jt.Loss:
    """The mean over all real tokens of the batch. Padding is -1."""
    tokens, real = jnp.maximum(batch.data, 0), batch.data[:, 1:] >= 0
    scores = jax.vmap(functools.partial(logits, lora, base))(tokens[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:])
    return jt.Loss(losses, weights=real)


def load(model: str = MODEL) -> tuple[Any, Any, Any]:
    """Returns adapters that change nothing yet, the published weights, and the tokenizer."""
    config = json.loads(model_file(model, "config.json").read_text())
    rope = config.get("rope_parameters") or config
    scaled = config.get("rope_scaling") or rope.get("rope_type", "default") != "default"
    biased = config.get("attention_bias") or config.get("mlp_bias")
    if config["model_type"] != "llama" or not config["tie_word_embeddings"] or scaled or biased:
        raise SystemExit(
            f"{model} is not built as SmolLM2 is: a Llama with tied embeddings, no biases and "
            "unscaled rotations."
        )
    saved, tokenizer = published(model)
    count, width = config["num_hidden_layers"], config["hidden_size"]

    def taken(name: str) -> np.ndarray:
        return saved.pop(f"model.{name}.weight").astype(np.float32)

    layers = {
        short: jnp.stack([taken(f"layers.{i}.{name}").T for i in range(count)])
        for short, name in (MATRICES | GAINS).items()
    }
    rng, head_width = (
        np.random.default_rng(0),
        layers["q"].shape[2] // config["num_attention_heads"],
    )
    lora = {
        name: (
            rng.standard_normal((count, width, RANK), np.float32) / width**0.5,
            np.zeros((count, RANK, layers[name].shape[2]), np.float32),
        )
        for name in ADAPTED
    }
    base = {"words": taken("embed_tokens"), "layers": layers, "last": taken("norm")}
    base["config"] = Config(head_width, rope["rope_theta"], config["rms_norm_eps"])
    return *jax.device_put((lora, base)), tokenizer


def main(*args: str) -> tuple[float, float]:
    defaults = {"steps": 8, "batch": 1, "tokens": 2048, "held_out": 2, "rate": 2e-3}
    defaults |= {"model": MODEL, "memory": "1024", "checkpoint": "runs/long_document"}
    options = parser(__doc__, **defaults).parse_args(args or None)
    text = document(options.text)
    lora, base, tokenizer = load(options.model)
    train, test = held_out(packed(text, tokenizer, options.tokens), options)

    # The published weights are an argument of the loss, so a checkpoint holds the adapters alone.
    optimizer = optax.adamw(options.rate)
    step = jt.make_train_step(loss_fn, optimizer, memory=options.memory)
    state = jt.train_init(lora, None, optimizer)
    print(step.plan(state, next(iter(train.batches(options.batch))), base))

    def perplexity(lora: Any) -> float:
        batches = test.batches(options.batch)
        result = jt.evaluate(loss_fn, lora, None, batches, base, memory=options.memory)
        return float(np.exp(result.loss))

    return fit(lambda *args: step(*args, base), state, train, perplexity, "perplexity", options)


if __name__ == "__main__":
    main()
