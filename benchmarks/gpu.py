"""Checks `microbatch` on the default device, and prints time and memory beside the whole function.

Run `python -m benchmarks.gpu` in a clone. It needs jax, optax and flax, but jtrain need not be
installed. It starts nothing new after `--minutes`, and fails if a result or a budget is wrong.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jtrain as jt
from benchmarks import stock

_FUSED = stock.Transformer(attention=stock.cudnn_attention)
# Each has `scale` times the examples that it has in `stock.PROBLEMS`, and its count of pieces.
PROBLEMS: dict[str, tuple[Callable[[int], stock.Problem], int]] = {
    "language model": (lambda scale: _repeated(stock.language(stock.Transformer()), scale), 8),
    "cuDNN attention": (lambda scale: _repeated(stock.language(_FUSED), scale), 8),
    "contrastive": (lambda scale: stock.contrastive(*stock.vector_encoder(1024 * scale)), 16),
    "6 batch norms": (lambda scale: stock.classifier(stock.Chain(6), 128 * scale, 16), 8),
    "experts": (lambda scale: _repeated(stock.language(stock.Transformer(experts=4)), scale), 8),
}
FORMS = "whole", "pieces", "budget"
BUDGET, ROUNDS = 4, 5
# As in the other benchmarks. A last bit can flip a ReLU or the choice of an expert.
TOLERANCE = 1e-2


@dataclasses.dataclass
class Figures:
    """What one form of one problem took. Sizes are in bytes, and `peak` is None on the CPU."""

    device: str
    pieces: int
    error: float
    seconds: float
    estimate: int
    temporaries: int
    peak: int | None
    budget: int | None


def _repeated(problem: stock.Problem, times: int) -> stock.Problem:
    return problem._replace(batch=[jnp.concatenate([x] * times) for x in problem.batch])


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x).astype(np.float64) for x in jax.tree.leaves(tree)])


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def measure(name: str, form: str, scale: int) -> Figures:
    """Measures one form. It needs a process of its own, since a device's peak cannot be reset."""
    make, count = PROBLEMS[name]
    problem = make(scale)
    args, device = (problem.params, problem.batch), jax.devices()[0]
    whole = jt.microbatch(problem.gradient, micro_batches=1).plan(*args).memory
    budget = whole // BUDGET if form == "budget" else None
    options = {"memory": budget} if budget else {"micro_batches": count if form == "pieces" else 1}
    cut = jt.microbatch(problem.gradient, **options)
    plan = cut.plan(*args)
    fn = jax.jit(problem.gradient) if form == "whole" else cut
    if budget:  # The plan has XLA's count, and the call runs the program that was counted.
        temporaries = plan.memory
    else:
        fn = jax.jit(fn).lower(*args).compile()
        temporaries = fn.memory_analysis().temp_size_in_bytes
    got = _flat(fn(*args))
    seconds = statistics.median(_seconds(lambda: fn(*args)) for _ in range(ROUNDS))
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    want = got if form == "whole" else _flat(jax.jit(problem.gradient)(*args))
    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    sizes = plan.memory, temporaries, peak, budget
    return Figures(device.device_kind, plan.micro_batches, error, seconds, *sizes)


def _in_child(name: str, form: str, scale: int, deadline: float) -> Figures | None:
    command = ["-m", "benchmarks.gpu", "--child", name, form, "--scale", str(scale)]
    try:
        done = subprocess.run(
            [sys.executable, *command],
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            timeout=max(deadline - time.monotonic(), 0),
            check=True,
        )
    except subprocess.TimeoutExpired:
        return None
    return Figures(**json.loads(done.stdout.splitlines()[-1]))


def _has_card() -> bool:
    """Asks another process, since this one would keep most of the card's memory to itself."""
    code = "import jax; raise SystemExit(jax.default_backend() != 'gpu')"
    return not subprocess.run([sys.executable, "-c", code], check=False).returncode


def _row(name: str, form: str, own: Figures, whole: Figures) -> str:
    sizes = own.estimate, own.temporaries, own.peak
    cells = [name, f"budget 1/{BUDGET}" if own.budget else form, str(own.pieces)]
    cells += [f"{own.error:.0e}", f"{own.seconds * 1e3:.1f}", f"{own.seconds / whole.seconds:.2f}"]
    cells += ["" if size is None else f"{size / 2**20:.0f}" for size in sizes]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("problems", nargs="*", help=f"of {', '.join(PROBLEMS)}; by default, all")
    parser.add_argument("--scale", type=int, default=32, help="multiplies each batch; 1 for a CPU")
    parser.add_argument("--minutes", type=float, default=7.5, help="after which it stops")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.problems) - PROBLEMS.keys():
        parser.error(f"unknown problems: {', '.join(unknown)}")
    if options.child:
        jax.config.update("jax_default_matmul_precision", "highest")
        print(json.dumps(dataclasses.asdict(measure(*options.child, options.scale))))
        return

    deadline, wrong, found = time.monotonic() + 60 * options.minutes, [], {}
    print("| problem | form | pieces | error | ms | ratio | planned MiB | XLA's MiB | peak MiB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    for name in options.problems or PROBLEMS:
        if name == "cuDNN attention" and not _has_card():
            print(f"| {name} | needs a GPU |", flush=True)
            continue
        for form in FORMS:
            if (own := _in_child(name, form, options.scale, deadline)) is None:
                print(f"| {name} | {form} | out of time |", flush=True)
                continue
            found[name, form] = own
            print(_row(name, form, own, found[name, "whole"]), flush=True)
            if not own.error <= TOLERANCE or own.temporaries > (own.budget or own.temporaries):
                wrong.append(f"{name} ({form})")
    if not found:
        sys.exit("Nothing was measured.")
    print(f"\nRun on: {next(iter(found.values())).device}, with jax {jax.__version__}.")
    if wrong:
        sys.exit(f"The result or the budget is wrong for {', '.join(wrong)}.")


main()
