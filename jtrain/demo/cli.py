"""The command line."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import jax

import jtrain as jt
from jtrain.demo import fitting, machine, model, promise
from jtrain.demo.data import load


def main() -> int:
    options = _parse()
    try:
        return _run(options)
    except ModuleNotFoundError as error:
        hint = f'{error}. In a clone of jtrain, run: pip install ".[demo]"'
        message = hint if error.name else str(error)  # jtrain's own has the command, and no name.
    except (OSError, ValueError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print("jtrain: error:", *message.split(), file=sys.stderr)
    return 1


def _run(options: argparse.Namespace) -> int:
    from jtrain.demo.train import say, train  # Here, because it needs the extra.

    if options.plot:
        import matplotlib  # noqa: F401  Now, and not when the run is over.
    data = load(options.data)
    mesh, interrupts = machine.connect(options), machine.Interrupts()
    with interrupts.deferred():
        state, infos = train(options, data, mesh, interrupts.anywhere)
        if options.plot and not infos:
            say(f"No step was taken, so {options.plot} is not drawn.")
        elif options.plot and jax.process_index() == 0:
            jt.plot.summary(infos, start=int(state.step) - len(infos)).savefig(options.plot)
        if interrupts.anywhere():
            saved = " and saved; run the same command to resume" if options.checkpoint else ""
            say(f"Stopped at step {int(state.step)}{saved}.")
            return 128 + interrupts.signal

    batches = jt.DistributedDataset(data.test).batches(256, mesh=mesh, last="pad")
    test = jt.evaluate(model.test_loss, state.params, state.model_state, batches, mesh=mesh)
    results = {
        "test_accuracy": float(test.metrics["accuracy"]),
        "test_examples": int(test.weight),
        "test_loss": float(test.loss),
        "steps": int(state.step),
    }
    if jax.process_index() > 0:
        return 0
    if options.json:
        print(json.dumps(results))
        return 0
    print(
        "Test accuracy {test_accuracy:.2%} on {test_examples} examples, loss {test_loss:.4f}, "
        "after {steps} steps".format(**results)
    )
    if infos:
        print(f"\nGradients of the last step\n{jt.format_stats(infos[-1].grad_stats)}")
    print(f"\n{promise.split_table(state.params, state.model_state, data.test)}\n")
    for line in fitting.report():
        print(line, flush=True)
    return 0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m jtrain", description="Trains a small image classifier with jtrain."
    )
    add, count = parser.add_argument, _at_least(1)
    add("--data", default="digits", help="digits (default), a folder of IDX files, or an .npz")
    add("--epochs", type=_at_least(0), default=10, metavar="N", help="default: 10")
    add("--batch-size", type=count, default=128, metavar="N", help="over all devices; default: 128")
    add("--devices", type=count, metavar="N", help="in this process; made on the CPU if need be")
    add("--micro-batches", type=count, default=1, metavar="K", help="on each device; default: 1")
    add(
        "--norm-over",
        type=_norm_over,
        default="batch",
        metavar="batch|micro_batch|N",
        help="what batch norm takes its statistics over; default: batch",
    )
    add("--seed", type=_at_least(0), default=0, metavar="N", help="default: 0")
    add("--checkpoint", metavar="DIR", help="saves there each epoch and on Ctrl-C, and resumes")
    add("--plot", type=_picture, metavar="FILE.png", help="draws the loss and gradients there")
    add("--json", action="store_true", help="prints the results as one JSON object")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens for the others")
    add("--processes", type=count, metavar="N", help="how many processes take part")
    add("--process-id", type=_at_least(0), metavar="I", help="which of them this is, from 0")
    options = parser.parse_args()
    given = [x is not None for x in (options.coordinator, options.processes, options.process_id)]
    if any(given) and not all(given):
        parser.error("--coordinator, --processes and --process-id go together")
    if all(given) and options.process_id >= options.processes:
        parser.error("--process-id counts from 0, so it must be below --processes")
    if all(given) and not options.coordinator.rpartition(":")[2].isdecimal():
        parser.error(f"--coordinator must be HOST:PORT, got {options.coordinator!r}")
    return options


def _at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"needs a whole number from {minimum}, got {text!r}")
        return int(text)

    return parse


def _picture(text: str) -> Path:
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".png", ".pdf", ".svg") or path.is_dir():
        raise argparse.ArgumentTypeError(f"needs a .png, .pdf or .svg file, got {text!r}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{path.parent} is no folder that can be written to")
    return path


def _norm_over(text: str) -> str | int:
    if text in ("batch", "micro_batch"):
        return text
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs batch, micro_batch or a group size, got {text!r}")
    return int(text)
