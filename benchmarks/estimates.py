"""The planner's estimate of memory beside XLA's count, from programs that are never run.

Run `python -m benchmarks.estimates`. It compiles for an H100 too, with the extra `cuda-compiler`.
"""

import argparse
import itertools
from typing import Any

import jax
import jax.numpy as jnp

import jtrain as jt
from benchmarks import stock

SHARES, DTYPES, TARGETS = (2, 4, 8), ("float32", "bfloat16"), ("cpu", "h100")


def _temporaries(fn: Any, args: Any) -> int:
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def _abstract(problem: stock.Problem, dtype: str, target: str) -> Any:
    devices = jax.devices("cpu")[:1] if target == "cpu" else jt.compile_only_devices(target)
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "device"), jax.P())

    def kind(x: jax.Array) -> jax.ShapeDtypeStruct:
        own = dtype if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        return jax.ShapeDtypeStruct(x.shape, own, sharding=sharding)

    return jax.tree.map(kind, (problem.params, problem.batch))


def _within(problem: stock.Problem, args: Any, whole: int, share: int) -> str:
    try:  # A plan for a budget has XLA's count.
        taken = jt.microbatch(problem.gradient, memory=whole // share).plan(*args).memory
    except ValueError:
        return "refused"
    return f"1/{whole / taken:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {'; '.join(stock.PROBLEMS)}")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--shares", nargs="*", type=int, default=SHARES, help="budgets to try")
    options = parser.parse_args()
    if unknown := set(options.models) - stock.PROBLEMS.keys():
        parser.error(f"unknown models: {'; '.join(unknown)}")
    header = ["model", "dtype", "target", "whole, MiB", "estimate", "in pieces, MiB", "estimate"]
    header += [f"budget of 1/{share}" for share in options.shares]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for name in options.models or stock.PROBLEMS:
        make, count = stock.PROBLEMS[name]
        problem = make()
        for dtype, target in itertools.product(options.dtypes, options.targets):
            args = _abstract(problem, dtype, target)
            cut = jt.microbatch(problem.gradient, micro_batches=count)
            whole, pieces = _temporaries(problem.gradient, args), _temporaries(cut, args)
            plan = cut.plan(*args)
            cells = [
                name,
                dtype,
                target,
                f"{whole / 2**20:.0f}",
                f"{plan.whole_memory / whole:.2f}",
            ]
            cells += [f"{pieces / 2**20:.1f}", f"{plan.memory / pieces:.2f}"]
            cells += [_within(problem, args, whole, share) for share in options.shares]
            print(f"| {' | '.join(cells)} |", flush=True)


main()
