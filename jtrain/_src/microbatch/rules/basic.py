"""Rules for elementwise operations, reductions, and operations along some axes."""

from collections.abc import Callable, Iterator
from typing import Any

from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import PLACING, Op, nbytes
from jtrain._src.microbatch.rules.factor import Dim, Factor, Rule, aligned, other_axes, table
from jtrain._src.targets.target import Cost

ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow pvary random_gamma_grad real reduce_precision regularized_incomplete_beta
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sinpi sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 threefry4x32 philox2x32
    philox4x32 xor zeta
"""
_FOLDS = {
    "psum": Fold.SUM,
    "psum_invariant": Fold.SUM,
    "pmax": Fold.MAX,
    "pmin": Fold.MIN,
    "reduce_sum": Fold.SUM,
    "reduce_prod": Fold.PRODUCT,
    "reduce_max": Fold.MAX,
    "reduce_min": Fold.MIN,
    "reduce_and": Fold.AND,
    "reduce_or": Fold.OR,
    "reduce_xor": Fold.XOR,
}


def _elementwise(op: Op) -> Iterator[Factor]:
    return aligned(op, range(len(op.outputs[0].shape)))


def _alike(op: Op) -> bool:
    return len({value.shape for value in op.inputs}) == 1


def _barrier(op: Op) -> Iterator[Factor]:
    return _elementwise(op) if _alike(op) else iter(())


def _collective(op: Op) -> Iterator[Factor]:
    """Under `vmap`, a collective names axes of the array, and is a plain reduction."""
    positional = [isinstance(axis, int) for axis in op.params.get("axes", ())]
    if not any(positional):
        return _barrier(op)
    return _reduction(op) if all(positional) and len(op.inputs) == 1 else iter(())


def _bitcast(op: Op) -> Iterator[Factor]:
    return aligned(op, range(min(len(op.inputs[0].shape), len(op.outputs[0].shape))))


def _reduction(op: Op) -> Iterator[Factor]:
    axes = op.params.get("axes", op.params.get("dimensions", ()))
    for place, axis in enumerate(other_axes(len(op.inputs[0].shape), *axes)):
        inputs = [Dim(axis) if value.shape else None for value in op.inputs]
        yield Factor(inputs, [Dim(place)] * len(op.outputs))
    if op.name in _FOLDS:
        yield from (Factor([Dim(axis)], [_FOLDS[op.name]]) for axis in axes)


def _along(name: str) -> Rule:
    """For an operation that works along the one axis that a parameter names."""
    return lambda op: aligned(op, other_axes(len(op.inputs[0].shape), op.params.get(name, -1)))


def _apart_from(axes: Callable[[Op], Any]) -> Rule:
    return lambda op: aligned(op, other_axes(len(op.inputs[0].shape), *axes(op)))


def _windowed_axes(op: Op) -> list[int]:
    ndim = len(op.inputs[0].shape)
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    steps = [op.params.get(name, (1,) * ndim) for name in names]
    return [
        axis
        for axis in range(ndim)
        if any(step[axis] != 1 for step in steps) or any(op.params["padding"][axis])
    ]


def _collective_cost(op: Op) -> Cost:
    larger = max(nbytes(op.inputs), nbytes(op.outputs))
    return Cost(moved=larger, sent=larger, launches=1)


RULES: dict[str, Rule] = table(
    {
        ELEMENTWISE: _elementwise,
        PLACING + " optimization_barrier": _barrier,
        "psum psum_invariant pmax pmin ppermute": _collective,
        "bitcast_convert_type": _bitcast,
        " ".join(_FOLDS) + " argmax argmin reduce": _reduction,
        "cumsum cumprod cummax cummin cumlogsumexp top_k": _along("axis"),
        "sort": _along("dimension"),
        "approx_top_k": _along("reduction_dimension"),
        "rev": _apart_from(lambda op: op.params["dimensions"]),
        "fft": _apart_from(lambda op: range(-len(op.params["fft_lengths"]), 0)),
        """reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_scatter
        select_and_scatter_add select_and_gather_add""": _apart_from(_windowed_axes),
    }
)
COSTS = table(
    {
        """psum psum_invariant pmax pmin ppermute all_gather all_gather_invariant all_to_all
        reduce_scatter""": _collective_cost
    }
)
