"""Fine-tunes distilgpt2 with LoRA, within a memory budget.

    pip install ".[examples]"
    python examples/lora_gpt2.py [--text FILE]

It downloads 350 MB from the Hugging Face hub. Without a file, it learns from Python's language
reference, which comes with Python. Run it again to resume. LoRA is by Hu et al., 2021.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from finetuning import dense, document, fit, held_out, layer_norm, packed, parser, published

import jtrain as jt

MODEL, RANK, HEAD_WIDTH, EPS = "distilbert/distilgpt2", 8, 64, 1e-5
TRAINABLE = {"base": False, "lora": True}


def load(model: str = MODEL) -> tuple[Any, Any]:
    """Returns the parameters, with adapters that change nothing yet, and the tokenizer."""
    saved, tokenizer = published(model)
    masks = ".attn.bias", ".attn.masked_bias"
    base = {k.removeprefix("transformer."): v for k, v in saved.items() if not k.endswith(masks)}
    rng, width = np.random.default_rng(0), base["wte.weight"].shape[1]

    def adapter() -> Any:
        down = rng.standard_normal((width, RANK), np.float32) / width**0.5
        return {"down": down, "up": np.zeros((RANK, 3 * width), np.float32)}

    lora = [adapter() for name in base if name.endswith("c_attn.weight")]
    return jax.device_put({"base": base, "lora": lora}), tokenizer


def logits(params: Any, tokens: jax.Array) -> jax.Array:
    w = params["base"]
    x = w["wte.weight"][tokens] + w["wpe.weight"][None, : tokens.shape[1]]
    for i, lora in enumerate(params["lora"]):
        h = layer_norm(w, f"h.{i}.ln_1", x, EPS)
        qkv = dense(w, f"h.{i}.attn.c_attn", h) + h @ lora["down"] @ lora["up"]
        q, k, v = jnp.split(qkv.reshape(*tokens.shape, -1, HEAD_WIDTH), 3, 2)
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += dense(w, f"h.{i}.attn.c_proj", h)
        h = dense(w, f"h.{i}.mlp.c_fc", layer_norm(w, f"h.{i}.ln_2", x, EPS))
        x += dense(w, f"h.{i}.mlp.c_proj", jax.nn.gelu(h))
    return jnp.einsum("btd,vd->btv", layer_norm(w, "ln_f", x, EPS), w["wte.weight"])


def loss_fn(params: Any, state: None, batch: jt.Batch) -> jt.Loss:
    """The mean over all real tokens of the batch. Padding is -1."""
    tokens, real = jnp.maximum(batch.data, 0), batch.data[:, 1:] >= 0
    scores = logits(params, tokens[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:])
    return jt.Loss(losses, weights=real)


def main(*args: str) -> tuple[float, float]:
    defaults = {"steps": 30, "batch": 16, "tokens": 128, "held_out": 32, "rate": 2e-3}
    defaults |= {"model": MODEL, "memory": "512", "checkpoint": "runs/lora_gpt2"}
    options = parser(__doc__, **defaults).parse_args(args or None)
    text = document(options.text)
    params, tokenizer = load(options.model)
    train, test = held_out(packed(text, tokenizer, options.tokens), options)

    optimizer, memory = optax.adamw(options.rate), options.memory
    step = jt.make_train_step(loss_fn, optimizer, memory=memory, trainable=TRAINABLE)
    state = jt.train_init(params, None, optimizer, trainable=TRAINABLE)

    def perplexity(params: Any) -> float:
        batches = test.batches(options.batch)
        return float(np.exp(jt.evaluate(loss_fn, params, None, batches, memory=memory).loss))

    return fit(step, state, train, perplexity, "perplexity", options)


if __name__ == "__main__":
    main()
