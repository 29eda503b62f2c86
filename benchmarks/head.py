"""The gradient of a last layer of 256,000 words, from plain code and by two special tools.

Run `python -m benchmarks.head`. "run" times a narrow layer in float32. "h100" compiles Gemma 2 2B's
in bfloat16, which needs the extra `cuda-compiler`, and prints its temporaries. tokamax needs
Python 3.12 and `pip install tokamax`.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.apart import Entry, run_apart

WORDS, TOKENS, WIDTH, BUDGET = 256_000, 2048, 256, 2**27
GEMMA_TOKENS, GEMMA_WIDTH = 8192, 2304


def _arrays() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    table, x = (rng.standard_normal((n, WIDTH), np.float32) for n in (WORDS, TOKENS))
    return table, x / np.float32(WIDTH**0.5), rng.integers(WORDS, size=TOKENS, dtype=np.int32)


def plain() -> Any:
    import jax
    import optax

    def loss(table: Any, x: Any, labels: Any) -> Any:
        logits = (x @ table.T).astype(np.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return jax.value_and_grad(loss, (0, 1))


def fitted() -> Any:
    import jtrain as jt

    return jt.microbatch(plain(), memory=BUDGET)


def chunked() -> Any:
    """tokamax's version for any device. It wants the words along the table's last axis."""
    import jax
    import tokamax

    def loss(table: Any, x: Any, labels: Any) -> Any:
        options = {"reduction": "mean", "implementation": "chunked_xla"}
        return tokamax.linear_softmax_cross_entropy_loss(x, labels, table, **options)

    return jax.value_and_grad(loss, (0, 1))


def _in_jax(make: Callable[[], Any]) -> Callable[[], float]:
    import jax

    table, *rest = _arrays()
    args = jax.device_put((table.T.copy() if make is chunked else table, *rest))
    compiled = jax.jit(make()).lower(*args).compile()
    return lambda: float(jax.block_until_ready(compiled(*args))[0])


def _in_pytorch() -> Callable[[], float]:
    import torch

    table, x, labels = map(torch.from_numpy, _arrays())
    table.requires_grad_(), x.requires_grad_()
    # By default its chunks would have a few rows. These make logits of about jtrain's budget.
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=128, chunking_method=None)

    def run() -> float:
        loss = torch.nn.functional.linear_cross_entropy(x, table, labels.long(), options=options)
        loss.backward()
        return loss.item()

    return run


def compile_for_h100() -> None:
    import jax

    import jtrain as jt

    card = jax.NamedSharding(jax.sharding.Mesh(jt.compile_only_devices("h100"), "x"), jax.P())
    kind = functools.partial(jax.ShapeDtypeStruct, sharding=card)
    batch = kind((GEMMA_TOKENS, GEMMA_WIDTH), "bfloat16"), kind((GEMMA_TOKENS,), "int32")
    print("| contender | temporary MiB |\n|---|--:|")
    for make in [plain, fitted] + [chunked] * bool(importlib.util.find_spec("tokamax")):
        table = kind((WORDS, GEMMA_WIDTH)[:: -1 if make is chunked else 1], "bfloat16")
        memory = jax.jit(make()).lower(table, *batch).compile().memory_analysis()
        print(f"| {NAMES[make]} | {memory.temp_size_in_bytes / 2**20:.0f} |", flush=True)


NAMES = {plain: "plain JAX", fitted: "jtrain, within 128 MiB", chunked: "tokamax, chunked_xla"}
ENTRIES = [
    Entry("run", NAMES[plain], functools.partial(_in_jax, plain), repeats=3),
    Entry("run", NAMES[fitted], functools.partial(_in_jax, fitted), repeats=3),
    Entry("run", NAMES[chunked], functools.partial(_in_jax, chunked), "tokamax", repeats=3),
    Entry("run", "PyTorch, in chunks of 128 tokens", _in_pytorch, "torch", repeats=3),
]

if __name__ == "__main__":
    if sys.argv[1:] == ["h100"]:
        compile_for_h100()
    else:
        run_apart("benchmarks.head", __doc__, ENTRIES)
