"""Runs the benchmarks, prints one Markdown table, and draws it."""

import argparse
import platform
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks import (
    chart,
    convnet,
    data,
    inside,
    microbatch,
    norm_modes,
    parts,
    scaling,
    tables,
    transformer,
)
from benchmarks.harness import Race, optional, time_in_turn

GROUPS = {
    "microbatch": microbatch.races,
    "tools": microbatch.tool_races,
    "inside": inside.races,
    "step": convnet.step_races,
    "devices": convnet.device_races,
    "transformer": transformer.races,
    "batchnorm": parts.batchnorm_races,
    "stats": parts.stats_races,
    "optimizers": parts.optimizer_races,
    "data": data.races,
    "norm_over": norm_modes.races,
    "tables": tables.races,
    "scaling": scaling.races,
}


def show(race: Race) -> None:
    for index, contender in enumerate(race.contenders):
        memory, compiling = contender.temporary_bytes, contender.compile_seconds
        cells = [
            "" if index else race.work,
            contender.name,
            f"{contender.seconds * 1e3:.1f}",
            f"{contender.seconds / race.contenders[0].seconds:.2f}",
            "" if memory is None else f"{memory / 2**20:.1f}",
            "" if compiling is None else f"{compiling:.1f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default, all")
    parser.add_argument("--seconds", type=float, default=4, help="to spend timing each race")
    parser.add_argument("--charts", type=Path, default="build", help="the folder to draw them in")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"unknown groups: {', '.join(unknown)}")
    if options.child:
        jax.config.update("jax_num_cpu_devices", 4 if options.groups == ["devices"] else 1)
        for race in GROUPS[options.groups[0]]():
            time_in_turn(race, options.seconds)
            show(race)
        return

    print(f"jax {jax.__version__}, Python {platform.python_version()}, {platform.machine()}\n")
    print("| work | contender | ms | ratio | temporary MiB | compile s |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    # A process for each group, so that one's memory and devices do not affect the next.
    rows = []
    for group in options.groups or GROUPS:
        command = ["-m", "benchmarks", group, "--child", "--seconds", str(options.seconds)]
        with subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.PIPE, text=True
        ) as child:
            for line in child.stdout:
                print(line, end="", flush=True)
                rows.append([cell.strip() for cell in line.split("|")[1:-1]])
        if child.returncode:
            sys.exit(child.returncode)
    if optional("matplotlib"):
        for path in chart.draw(rows, options.charts, f"jax {jax.__version__}"):
            print(f"\nThere is a chart in {path}.")


main()
