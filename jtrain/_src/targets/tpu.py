"""Google's TPUs. Nothing here has been checked, on a TPU or with its compiler.

The rates of arithmetic and memory are for a chip, as JAX lists them in `pallas/mosaic/tpu_info.py`.
By default, a TPU multiplies float32 as bfloat16. The other rates are orders of magnitude.
"""

from jtrain._src.targets.gpu import HABITS
from jtrain._src.targets.target import Rates, Target


def _rates(arithmetic: float, moved: float) -> Rates:
    return Rates(arithmetic, arithmetic, moved, sent=1e11, launch=1e-6, turn=1e-6)


# By the start of `device_kind`, of which the first that matches is taken.
_CHIPS = {
    "TPU v4": _rates(2.75e14, 1.23e12),
    "TPU v5 lite": _rates(1.97e14, 8.2e11),
    "TPU v5": _rates(4.59e14, 2.46e12),
    "TPU v6": _rates(9.2e14, 1.64e12),
}


def target(kind: str) -> Target:
    known = (rates for name, rates in _CHIPS.items() if kind.startswith(name))
    return Target("tpu", next(known, _CHIPS["TPU v5"]), HABITS)
