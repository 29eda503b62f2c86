"""Memory and traffic for each device, from compiled steps of a 7B transformer that are never run.

Run `python -m benchmarks.large_model`. It compiles for H100s, with the extra `cuda-compiler`.
"""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jtrain as jt

LAYERS, WIDTH, HIDDEN, HEADS, WORDS, TOKENS = 32, 4096, 11008, 32, 32000, 2048
EXAMPLES, GIB = 256, 2**30
SHAPES = {
    "embed": (WORDS, WIDTH),
    "head": (WIDTH, WORDS),
    "layers": {
        **dict.fromkeys("qkvo", (LAYERS, WIDTH, WIDTH)),
        **dict.fromkeys(("gate", "up"), (LAYERS, WIDTH, HIDDEN)),
        "down": (LAYERS, HIDDEN, WIDTH),
    },
}


@jax.checkpoint
def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
    h = jax.nn.standardize(x)
    q, k, v = ((h @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
    h = jax.nn.standardize(x)
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None


def loss_fn(params: Any, _: None, batch: jt.Batch) -> jax.Array:
    x, _ = jax.lax.scan(layer, params["embed"][batch.data], params["layers"])
    logits = jax.nn.standardize(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(batch.data, -1, 1))


def sent(text: str, devices: int) -> float:
    """Returns the bytes that each device sends in a step, if the collectives run as rings."""
    bodies = {m[1]: m[2] for m in re.finditer(r"^(ENTRY|%\S+) .*\{\n((?: .*\n)*)\}", text, re.M)}
    shares = {"all-gather": 1 - 1 / devices, "reduce-scatter": devices - 1}
    shares |= {"all-reduce": 2 - 2 / devices, "all-to-all": 1 - 1 / devices}

    def of_line(line: str) -> float:
        if loop := re.search(r' while\(.*body=(%[\w.-]+).*"known_trip_count":\{"n":"(\d+)', line):
            return int(loop[2]) * of_body(loop[1])
        if call := re.search(rf" = (.*?) ({'|'.join(shares)})(?:-done)?\(", line):
            shapes = re.findall(r"\[([\d,]*)\]", call[1])
            elements = sum(math.prod(map(int, filter(None, s.split(",")))) for s in shapes)
            return 4 * elements * shares[call[2]]
        return 0

    def of_body(name: str) -> float:
        return sum(map(of_line, bodies[name].splitlines()))

    return of_body("ENTRY")


def row(devices: int) -> str:
    mesh, adam = (
        jax.sharding.Mesh(jt.compile_only_devices("h100", devices), ("data",)),
        optax.adam(1e-4),
    )
    kinds = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, np.float32), SHAPES, is_leaf=lambda s: type(s) is tuple
    )
    params = jax.tree.map(lambda x, s: x.update(sharding=s), kinds, jt.fsdp(kinds, mesh))
    step = jt.make_train_step(loss_fn, adam, mesh=mesh, micro_batches=EXAMPLES // devices)
    rows = jax.NamedSharding(mesh, jax.P("data"))
    tokens = jax.ShapeDtypeStruct((EXAMPLES, TOKENS), np.int32, sharding=rows)
    compiled = step.lower(jt.train_init(params, None, adam, mesh=mesh), tokens).compile()
    memory = compiled.memory_analysis()
    sizes = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    cells = [f"{size / GIB:.1f}" for size in (*sizes, sent(compiled.as_text(), devices))]
    return f"| {devices} | {EXAMPLES // devices} | {' | '.join(cells)} |"


print("| devices | micro-batches | state, GiB | temporaries, GiB | sent in a step, GiB |")
print("|--:|--:|--:|--:|--:|")
for count in (8, 64, 256):
    print(row(count), flush=True)
