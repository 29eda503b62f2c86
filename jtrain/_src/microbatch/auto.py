"""Turns `memory="auto"` into a budget: what a device can hold, less arguments and results."""

from typing import NamedTuple

from jtrain._src.core.text import format_bytes
from jtrain._src.microbatch.compiler import Compiler
from jtrain._src.targets.capacity import capacity
from jtrain._src.targets.target import Target

# Results that a caller holds among its temporaries, as a step does the gradient, are counted as
# results too. That is room for what it makes of them, and takes at most this share of the device.
_MOST_SPARE = 1 / 16


class Budget(NamedTuple):
    """Bytes for each device's temporaries, and a sentence on their `origin` if jtrain set them."""

    nbytes: int
    origin: str = ""


def automatic(compiler: Compiler, target: Target, held: int, resident: int | None) -> Budget:
    """Returns the budget for a function. `held` and `resident` are those of its `Request`."""
    if (total := capacity(compiler.devices)) is None:
        raise ValueError(
            f'memory="auto" cannot tell how much memory this {target.platform} device has. Give '
            "a number of bytes, such as memory=8 * 2**30."
        )
    arguments, results = compiler.ends()
    taken = arguments if resident is None else resident
    taken += max(results - held, 0) + min(held, int(total * _MOST_SPARE))
    origin = (
        f'memory="auto" found {format_bytes(total)} on each device, of which arguments and '
        f"results take {format_bytes(taken)}."
    )
    if taken + held >= total:
        gradient = f" and the gradient {format_bytes(held)}" * bool(held)
        raise ValueError(f"{origin[:-1]}{gradient}. Nothing is left. {way_out(target)}")
    return Budget(total - taken, origin)


def way_out(target: Target) -> str:
    """Says how to get more memory than "auto" found."""
    if target.platform == "cpu":
        return "Raise the process's limit, use narrower dtypes, or give memory in bytes."
    return (
        "Shard the weights over more devices (see jtrain.fsdp), use narrower dtypes, or give JAX "
        "more of a GPU with XLA_PYTHON_CLIENT_MEM_FRACTION."
    )
