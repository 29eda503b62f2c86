"""What each primitive costs, and how XLA is likely to run it."""

import math
from collections.abc import Callable

from jtrain._src.microbatch.graph import PLACING, Op, Value
from jtrain._src.microbatch.rules.basic import ELEMENTWISE
from jtrain._src.microbatch.rules.factor import table
from jtrain._src.targets.target import Cost

# These need no buffer, since their result is their operand.
VIEWS = {"reshape", "squeeze", "copy", "name", "stop_gradient", "pvary", *PLACING.split()}
# These cost nothing inside the kernel that reads them.
FREE = VIEWS | {"broadcast_in_dim", "iota"}
_COPYING = "transpose slice pad rev concatenate split stack unstack dynamic_slice gather tile"
# These can be part of another operation's kernel.
FUSED = FREE | {"bitcast_convert_type", *ELEMENTWISE.split(), *_COPYING.split()}
# XLA's CPU back end does not compute these in several kernels.
_EXPENSIVE = """acos acosh asin asinh atan atan2 atanh cbrt cosh digamma div erf erf_inv erfc exp
    exp2 expm1 gather lgamma log log1p logistic pow rem rsqrt sinh sqrt tan tanh"""
EXPENSIVE = set(_EXPENSIVE.split())
CONVOLUTIONS = {"conv_general_dilated", "jtrain_conv"}
PRODUCTS = CONVOLUTIONS | {"dot_general"}
# Threefry takes about so many operations for a number.
_HASH = 92


def cost_of(op: Op) -> Cost:
    """Returns the cost of an operation that has no body."""
    if op.name in FREE:
        return Cost()
    if op.name in COSTS:
        return COSTS[op.name](op)
    return Cost(moved=_nbytes(op.outputs)) if op.name in FUSED else _kernel(op)


def _kernel(op: Op) -> Cost:
    largest = max((value.nbytes for value in op.inputs), default=0)
    return Cost(moved=max(_nbytes(op.outputs), largest), launches=1)


def _product(op: Op, terms: float) -> Cost:
    arithmetic = 2 * terms * op.outputs[0].size
    narrow = arithmetic if op.inputs[0].dtype.itemsize <= 2 else 0
    return Cost(arithmetic, narrow, moved=_nbytes(op.inputs + op.outputs), launches=1)


def _dot(op: Op) -> Cost:
    summed = op.params["dimension_numbers"][0][0]
    return _product(op, math.prod(op.inputs[0].shape[axis] for axis in summed))


def _convolution(op: Op) -> Cost:
    kernel, features = op.inputs[1], op.params["dimension_numbers"].rhs_spec[0]
    taps = kernel.size / max(kernel.shape[features], 1)
    return _product(op, taps / math.prod(op.params["lhs_dilation"]))


def _bits(op: Op) -> Cost:
    return Cost(arithmetic=_HASH * op.outputs[0].size, moved=_nbytes(op.outputs))


def _collective(op: Op) -> Cost:
    return _kernel(op) + Cost(sent=max(_nbytes(op.inputs), _nbytes(op.outputs)))


def _nbytes(values: list[Value]) -> int:
    return sum(value.nbytes for value in values)


COSTS: dict[str, Callable[[Op], Cost]] = table(
    {
        "dot_general": _dot,
        " ".join(CONVOLUTIONS): _convolution,
        "random_bits": _bits,
        """psum psum_invariant pmax pmin ppermute all_gather all_gather_invariant all_to_all
        reduce_scatter""": _collective,
    }
)
