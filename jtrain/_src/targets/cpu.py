"""The CPU, as two cores of a server run XLA's code."""

import jax

from jtrain._src.targets.expansions import expanded_bytes
from jtrain._src.targets.target import Equation, Habits, Rates, Target

# Newer releases keep 16-bit floats in loops, scatters and products of two matrices.
_KEEPS_NARROW = jax.__version_info__ >= (0, 11)
# Only the ratios matter. 16-bit floats are widened for a product, and so gain nothing.
_RATES = Rates(
    arithmetic=1e11, narrow=1e11, moved=5e10, sent=1e10, launch=2e-7, turn=1e-6, fewest_rows=8
)


def _transposed(eqn: Equation) -> list[int]:
    """Products want (batch, rows, summed) and (batch, summed, columns), or channels last."""
    params, ranks = eqn.params, [var.aval.ndim for var in eqn.invars]
    if eqn.primitive.name != "dot_general":
        last = ranks[0] - 1
        images, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
        pairs = zip(params["dimension_numbers"], (images, kernel, images), strict=True)
        return [i for i, (given, fast) in enumerate(pairs) if given != fast]
    (left, right), batches = params["dimension_numbers"]
    batch = len(batches[0])
    fits = [
        sorted(left) == list(range(ranks[0] - len(left), ranks[0])),
        sorted(right) == list(range(batch, batch + len(right))) or ranks[1] == 2,
    ]
    return [i for i in (0, 1) if not (fits[i] and sorted(batches[i]) == list(range(batch)))]


def _scratch(eqn: Equation, sizes: list[float]) -> float:
    match eqn.primitive.name:
        case "random_bits":  # The state of the hash is carried twice.
            return 3 * sizes[-1]
        case "select_and_scatter_add":  # It becomes a scatter, with an index for each axis.
            return eqn.outvars[0].aval.ndim * sum(sizes[:-1])
    return expanded_bytes(eqn, sizes)


def _widens(eqn: Equation) -> bool:
    if not _KEEPS_NARROW:
        return True
    if eqn.primitive.name == "dot_general":
        return bool(eqn.params["dimension_numbers"][1][0])
    return eqn.primitive.name not in ("scan", "while", "cond", "scatter-add")


_HABITS = Habits(
    _transposed,
    _scratch,
    _widens,
    emulates_narrow=True,
    widens_loops=not _KEEPS_NARROW,
    calls_reductions=True,
    breadth_first=True,
    loops_random_bits=True,
    shares_host_memory=True,
)
CPU = Target("cpu", _RATES, _HABITS)


def target(kind: str) -> Target:
    return CPU
