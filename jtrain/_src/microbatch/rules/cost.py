"""The table of costs, and the classes of primitives that XLA treats alike."""

from collections.abc import Callable

from jtrain._src.microbatch.graph import PLACING, Op, nbytes
from jtrain._src.microbatch.rules import basic, cudnn, linalg, pallas, ragged, random
from jtrain._src.targets.target import Cost

# These need no buffer, since their result is their operand.
VIEWS = {"reshape", "squeeze", "copy", "name", "stop_gradient", "pvary", *PLACING.split()}
# These cost nothing inside the kernel that reads them.
FREE = VIEWS | {"broadcast_in_dim", "iota"}
_COPYING = "transpose slice pad rev concatenate split stack unstack dynamic_slice gather tile"
# These can be part of another operation's kernel.
FUSED = FREE | {"bitcast_convert_type", *basic.ELEMENTWISE.split(), *_COPYING.split()}
# XLA's CPU back end does not compute these in several kernels.
_EXPENSIVE = """acos acosh asin asinh atan atan2 atanh cbrt cosh digamma div erf erf_inv erfc exp
    exp2 expm1 gather lgamma log log1p logistic pow rem rsqrt sinh sqrt tan tanh"""
EXPENSIVE = set(_EXPENSIVE.split())
CONVOLUTIONS = {"conv_general_dilated", "jtrain_conv"}
PRODUCTS = CONVOLUTIONS | {"dot_general"}
COSTS: dict[str, Callable[[Op], Cost]] = (
    basic.COSTS | cudnn.COSTS | linalg.COSTS | pallas.COSTS | ragged.COSTS | random.COSTS
)


def cost_of(op: Op) -> Cost:
    """Returns the cost of an operation that has no body. By default, that is its traffic."""
    if op.name in FREE:
        return Cost()
    if op.name in COSTS:
        return COSTS[op.name](op)
    written = nbytes(op.outputs)
    if op.name in ("all_gather", "reduce_scatter"):
        whole = max(written, nbytes(op.inputs))
        return Cost(moved=whole, sent=whole * (1 - 1 / op.params["axis_size"]), launches=1)
    if op.name in FUSED:
        return Cost(moved=written)
    return Cost(moved=max([written, *(value.nbytes for value in op.inputs)]), launches=1)
