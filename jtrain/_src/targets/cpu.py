"""The CPU, as two cores of a server run XLA's code."""

from jtrain._src.targets.target import Rates, Target

# Only the ratios matter. 16-bit floats are widened for a product, and so gain nothing.
_RATES = Rates(
    arithmetic=1e11, narrow=1e11, moved=5e10, sent=1e10, launch=2e-7, turn=1e-6, fewest_rows=8
)


def target(kind: str) -> Target:
    return Target("cpu", _RATES)
