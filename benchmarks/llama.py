"""Llama 3 8B from the plain mathematics, compiled for H100s and never run.

Run `python -m benchmarks.llama`, with the extra `cuda-compiler`. It prints the plan and each card's
memory for a fully sharded step with Adam, on one sequence for each card, under `memory="auto"`.
"""

import argparse
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jtrain as jt
from benchmarks import twice

LAYERS, WIDTH, HIDDEN, HEADS, SHARED, WORDS = 32, 4096, 14336, 32, 8, 128256
SHAPES = {
    "embed": (WORDS, WIDTH),
    "head": (WIDTH, WORDS),
    "last": (WIDTH,),
    "layers": {
        **dict.fromkeys(("before", "after"), (LAYERS, WIDTH)),
        **dict.fromkeys("qo", (LAYERS, WIDTH, WIDTH)),
        **dict.fromkeys("kv", (LAYERS, WIDTH, WIDTH // HEADS * SHARED)),
        **dict.fromkeys(("gate", "up"), (LAYERS, WIDTH, HIDDEN)),
        "down": (LAYERS, HIDDEN, WIDTH),
    },
}


def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return (wide * scale).astype(x.dtype) * gain[None]


def heads(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1, WIDTH // HEADS)


def rotated(x: jax.Array, at: jax.Array) -> jax.Array:
    (a, b), half = jnp.split(x, 2, -1), x.shape[-1] // 2
    angles = jnp.outer(at, 5e5 ** -(jnp.arange(half) / half))[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def loss(over_rows: Any, over_layers: Any, params: Any, batch: jax.Array) -> jax.Array:
    """`over_rows(fn, *arrays)` applies a function to rows, and `over_layers` scans."""

    def layer(x: jax.Array, w: Any) -> jax.Array:
        h, everywhere = norm(x, w["before"]), jnp.arange(len(x))
        k, v = rotated(heads(h @ w["k"]), everywhere), heads(h @ w["v"])

        def rows(x: jax.Array, at: jax.Array) -> jax.Array:
            q = rotated(heads(norm(x, w["before"]) @ w["q"]), at)
            earlier = at[None, :, None] >= everywhere[None, None]
            x += jax.nn.dot_product_attention(q, k, v, mask=earlier).reshape(x.shape) @ w["o"]
            h = norm(x, w["after"])
            return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

        return over_rows(rows, x, everywhere).reshape(x.shape)

    def head(x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = (norm(x, params["last"]) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def sequence(ids: jax.Array) -> jax.Array:
        x = over_layers(layer, params["embed"][ids], params["layers"])
        return over_rows(head, x, jnp.roll(ids, -1))

    return jax.vmap(sequence)(batch).mean()


plain = functools.partial(loss, operator.call, twice.scanned)
by_hand = functools.partial(
    loss,
    lambda fn, *arrays: twice.blockwise(fn, 256, *arrays),
    functools.partial(twice.checkpointed, blocks=[4]),
)


def weights(dtype: Any) -> Any:
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, dtype), SHAPES, is_leaf=lambda s: type(s) is tuple
    )


def loss_fn(params: Any, _: None, batch: jt.Batch) -> jax.Array:
    return plain(params, batch.data)


def with_lora(tokens: int, budget: int, rank: int = 16) -> jt.Plan:
    """Plans the gradient of adapters on the queries and values, for one sequence on one card."""

    def adapted(adapters: Any, params: Any, batch: jax.Array) -> jax.Array:
        changed = {name: params["layers"][name] + a @ b for name, (a, b) in adapters.items()}
        return plain(params | {"layers": params["layers"] | changed}, batch)

    params = weights(jnp.bfloat16)
    adapters = {
        name: [w.update(shape=s) for s in ((*w.shape[:2], rank), (LAYERS, rank, w.shape[2]))]
        for name, w in params["layers"].items()
        if name in ("q", "v")
    }
    card = jax.sharding.SingleDeviceSharding(jt.compile_only_devices("h100")[0])
    kinds = adapters, params, jax.ShapeDtypeStruct((1, tokens), jnp.int32)
    args = jax.tree.map(lambda kind: kind.update(sharding=card), kinds)
    return jt.microbatch(jax.value_and_grad(adapted), memory=budget).plan(*args)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("--cards", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and of Adam's state")
    parser.add_argument("--compute-dtype")
    parser.add_argument("--lora", type=int, metavar="GIB", help="plan LoRA on one card instead")
    options = parser.parse_args()
    if options.lora:
        print(with_lora(options.tokens, options.lora * 2**30))
        return
    mesh = jax.sharding.Mesh(jt.compile_only_devices("h100", options.cards), ("data",))
    kinds = weights(options.dtype)
    params = jax.tree.map(lambda x, s: x.update(sharding=s), kinds, jt.fsdp(kinds, mesh))
    adam, rows = optax.adam(1e-4), jax.NamedSharding(mesh, jax.P("data"))
    step = jt.make_train_step(
        loss_fn, adam, mesh=mesh, memory="auto", compute_dtype=options.compute_dtype
    )
    tokens = jax.ShapeDtypeStruct((options.cards, options.tokens), jnp.int32, sharding=rows)
    arguments = jt.train_init(params, None, adam, mesh=mesh), tokens
    print(step.plan(*arguments), flush=True)
    memory = step.lower(*arguments).compile().memory_analysis()
    state, temporaries = memory.argument_size_in_bytes / 2**30, memory.temp_size_in_bytes / 2**30
    print(f"Each card holds {state:.1f} GiB of state and {temporaries:.1f} GiB of temporaries.")


if __name__ == "__main__":
    main()
