"""The processor time that planning takes for long functions. Run `python -m benchmarks.planning`.

It includes tracing. It leaves out XLA's check of a budget, which takes as long as a compilation.
"""

import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jtrain as jt
from jtrain._src.microbatch.compiler import Compiler


def residual(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = x + jnp.tanh(x @ w)
    return jnp.mean(x**2)


def normalised(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = x @ w
        x = jax.nn.relu((x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5))
    return jnp.mean(x**2)


PROBLEMS = {"10,000 equations": (residual, 910), "200 batch norms": (normalised, 200)}
REQUESTS = {
    "8 pieces": {"micro_batches": 8},
    "100 MiB": {"memory": 100 * 2**20},
    "a refusal": {"memory": 1000},
}


def _seconds(loss: Any, layers: int, request: dict[str, Any]) -> float:
    w, x = (jax.ShapeDtypeStruct((rows, 64), jnp.float32) for rows in (64, 4096))
    start = time.process_time()
    try:
        jt.microbatch(jax.grad(loss), **request).plan([w] * layers, x)
    except ValueError as error:
        if "Nothing fits" not in str(error):
            raise
    return time.process_time() - start


def main() -> None:
    print(f"| seconds | {' | '.join(REQUESTS)} |\n|---|{'--:|' * len(REQUESTS)}")
    with mock.patch.object(Compiler, "temporaries", return_value=None):
        for name, problem in PROBLEMS.items():
            cells = (f"{_seconds(*problem, request):.1f}" for request in REQUESTS.values())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
