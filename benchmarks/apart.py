"""Runs each contender in a process of its own, so that its peak memory is its own too."""

import argparse
import importlib.util
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Entry(NamedTuple):
    """`prepare` loads and compiles. What it returns does the work once, and gives the loss."""

    work: str
    name: str
    prepare: Callable[[], Callable[[], float]]
    needs: str = "jax"
    repeats: int = 1


def run_apart(module: str, doc: str, entries: list[Entry]) -> None:
    """Is the command line of a module with these entries, and prints their table."""
    works = list(dict.fromkeys(entry.work for entry in entries))
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=doc)
    parser.add_argument("works", nargs="*", help=f"of {', '.join(works)}; by default, all")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.works).difference(works):
        parser.error(f"unknown work: {', '.join(unknown)}")
    if options.child is not None:
        return _measure(entries[options.child])
    print("| work | contender | s | peak resident MiB | first loss |")
    print("|---|---|--:|--:|--:|", flush=True)
    for index, entry in enumerate(entries):
        if entry.work not in (options.works or works):
            continue
        if importlib.util.find_spec(entry.needs):
            subprocess.run([sys.executable, "-m", module, "--child", str(index)], check=True)
        else:
            print(f"| {entry.work} | {entry.name} | needs {entry.needs} | | |", flush=True)


def _measure(entry: Entry) -> None:
    run, seconds, losses = entry.prepare(), [], []
    for _ in range(entry.repeats):
        start = time.perf_counter()
        losses.append(run())
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    cells = f"{statistics.median(seconds):.1f} | {peak:.0f} | {losses[0]:.4f}"
    print(f"| {entry.work} | {entry.name} | {cells} |")
