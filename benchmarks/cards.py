"""Gradients that are too large for a card, compiled for an H100 and never run.

Run `python -m benchmarks.cards`, with the extra `cuda-compiler`. It prints the temporaries of the
plain code, of the code by hand, and of the plain code with the latter's memory as its budget,
or else with the least budget that it can have.
"""

import re
import sys
from typing import Any

import jax
import jax.numpy as jnp

import jtrain as jt
from benchmarks import llama, twice

Kind = jax.ShapeDtypeStruct
_WORDS, _SEQUENCE = Kind((256_000, 2304), jnp.bfloat16), Kind((1, 65_536, 8, 128), jnp.bfloat16)
_FILTERS, _IMAGE = Kind((64, 64, 3, 3), jnp.float32), Kind((1, 64, 256, 256), jnp.float32)
# The gradient is taken by the arguments that hold floats.
CASES = {
    "a last layer, 8,192 tokens and 256,000 words": (
        twice.last_layer(),
        (_WORDS, Kind((1, 8192, 2304), jnp.bfloat16), Kind((1, 8192), jnp.int32)),
    ),
    "attention, 65,536 tokens and 8 heads": (twice.attention(), ((_SEQUENCE,) * 2, _SEQUENCE)),
    "64 convolutions on one image": (twice.convolutions(8), ([_FILTERS] * 64, _IMAGE)),
    "a simulation, 32,768 steps on 512x512 cells": (
        twice.simulation(1024, 32),
        (Kind((512, 512), jnp.float32), Kind((32_768,), jnp.float32)),
    ),
    "Llama 3 8B, 131,072 tokens": (
        twice.Pair(llama.plain, llama.by_hand),
        (llama.weights(jnp.bfloat16), Kind((1, 131_072), jnp.int32)),
    ),
}


def _temporaries(fn: Any, args: Any) -> int:
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def _row(pair: twice.Pair, args: Any) -> str:
    floats = [n for n, arg in enumerate(args) if jax.tree.leaves(arg)[0].dtype != jnp.int32]
    plain, by_hand = (jax.value_and_grad(fn, floats) for fn in pair)
    budget = _temporaries(by_hand, args)
    try:
        plan = jt.microbatch(plain, memory=budget).plan(*args)
    except ValueError as refusal:
        least = re.findall(r"memory=(\d+)", str(refusal))[1]
        plan = jt.microbatch(plain, memory=int(least)).plan(*args)
    sizes = (f"{n / 2**20:,.0f}" for n in (_temporaries(plain, args), budget, plan.memory))
    return " | ".join([*sizes, f"{plan.work:.2f}"])


def main(*words: str) -> None:
    """Prints the rows whose names contain all the words."""
    card = jax.sharding.SingleDeviceSharding(jt.compile_only_devices("h100")[0])
    print("| gradient of | plain, MiB | by hand | jtrain | jtrain's work |\n|---|--:|--:|--:|--:|")
    for name, (pair, kinds) in CASES.items():
        if all(word in name for word in words):
            args = jax.tree.map(lambda kind: kind.update(sharding=card), kinds)
            print(f"| {name} | {_row(pair, args)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
