"""Timing contenders in turn, after checking that they compute the same thing."""

import dataclasses
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass
class Contender:
    """One way to do a piece of work. `run` does it once; what it returns is waited for."""

    name: str
    run: Callable[[], Any]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    seconds: float = 0.0


@dataclasses.dataclass
class Race:
    """The contenders for a piece of work. Ratios are their times over the first one's."""

    work: str
    contenders: list[Contender]


def optional(module: str) -> Any:
    """Returns a peer's module, or None if it is not installed."""
    return importlib.import_module(module) if importlib.util.find_spec(module) else None


def torch_device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def finished(tensor: Any) -> None:
    if tensor.is_cuda:
        importlib.import_module("torch").cuda.synchronize()


def compiled(name: str, jitted: Any, *args: Any) -> Contender:
    """A contender that calls a jitted function on the same arguments each time."""
    start = time.perf_counter()
    program = jitted.lower(*args).compile()
    seconds = time.perf_counter() - start
    memory = program.memory_analysis().temp_size_in_bytes
    return Contender(name, lambda: jitted(*args), seconds, memory)


def looped(name: str, step: Any, state: Any, calls: list[tuple[Any, ...]]) -> Contender:
    """A contender that threads a donated state through `state, _ = step(state, *call)`."""
    held = [jax.tree.map(jax.numpy.copy, state)]

    def run() -> Any:
        for call in calls:
            held[0], _ = step(held[0], *call)
        return held[0]

    return dataclasses.replace(compiled(name, step, held[0], *calls[0]), run=run)


def check_same(got: Any, want: Any, tolerance: float = 1e-3) -> None:
    """Stops the benchmark unless two trees agree, relative to the norm of the second."""
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (got, want))
    if not (gap := np.linalg.norm(a - b) / np.linalg.norm(b)) <= tolerance:
        raise AssertionError(f"The contenders compute different things: they differ by {gap:.1e}.")


def _wait_for_quiet() -> None:
    """A library's idle threads spin, OpenMP's for up to 0.2 s. They must not slow the next one."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def time_in_turn(race: Race, budget: float) -> None:
    """Sets each contender's median over five rounds or more, of about `budget` seconds in all."""
    times: list[list[float]] = [[] for _ in race.contenders]
    for contender in race.contenders * 2:
        jax.block_until_ready(contender.run())
    end = time.perf_counter() + budget
    while len(times[0]) < 5 or time.perf_counter() < end:
        for contender, own in zip(race.contenders, times, strict=True):
            _wait_for_quiet()
            start = time.perf_counter()
            jax.block_until_ready(contender.run())
            own.append(time.perf_counter() - start)
    for contender, own in zip(race.contenders, times, strict=True):
        contender.seconds = statistics.median(own)
