"""Rules for products, convolutions and batched linear algebra."""

import math
from collections.abc import Iterator

from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import Op, nbytes
from jtrain._src.microbatch.rules.factor import Dim, Factor, Rule, aligned, other_axes, table
from jtrain._src.targets.target import Cost


def _dot(op: Op) -> Iterator[Factor]:
    summed, batch = op.params["dimension_numbers"]
    left, right = (
        other_axes(len(value.shape), *summed[side], *batch[side])
        for side, value in enumerate(op.inputs)
    )
    kept: list[list[Dim | None]] = [[Dim(a), Dim(b)] for a, b in zip(*batch, strict=True)]
    kept += [[Dim(a), None] for a in left]
    kept += [[None, Dim(b)] for b in right]
    yield from (Factor(inputs, [Dim(axis)]) for axis, inputs in enumerate(kept))
    yield from (Factor([Dim(a), Dim(b)], [Fold.SUM]) for a, b in zip(*summed, strict=True))


def _convolution(op: Op) -> Iterator[Factor]:
    images, kernel, result = op.params["dimension_numbers"]
    groups, batch_groups = op.params["feature_group_count"], op.params["batch_group_count"]
    yield Factor([Dim(images[0], batch_groups), None], [Dim(result[0])])
    yield Factor([Dim(images[1], groups), Dim(kernel[1])], [Fold.SUM])
    yield Factor(
        [None, Dim(kernel[0], groups * batch_groups)], [Dim(result[1], groups * batch_groups)]
    )
    if groups > 1:  # This is how `vmap` gives each example a kernel of its own.
        features, outputs = op.inputs[1].shape[kernel[1]], op.inputs[1].shape[kernel[0]] // groups
        yield Factor(
            [Dim(images[1], inner=features), Dim(kernel[0], inner=outputs)],
            [Dim(result[1], inner=outputs)],
            lambda part, *args: part.op.bind(*args, feature_group_count=part.extent),
        )
    for i, (source, window, place) in enumerate(
        zip(images[2:], kernel[2:], result[2:], strict=True)
    ):
        steps = (op.params[name][i] for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
        if set(steps) == {1} and not any(op.params["padding"][i]):
            if op.inputs[1].shape[window] == 1:
                yield Factor([Dim(source), None], [Dim(place)])
            elif op.outputs[0].shape[place] == 1:
                yield Factor([Dim(source), Dim(window)], [Fold.SUM])


def _batched(rank: int) -> Rule:
    """For an operation whose first operand is a batch of vectors or of matrices."""
    return lambda op: aligned(op, range(len(op.inputs[0].shape) - rank))


def _triangular_solve(op: Op) -> Iterator[Factor]:
    ndim = len(op.inputs[0].shape)
    free = ndim - 1 if op.params["left_side"] else ndim - 2
    yield from aligned(op, range(ndim - 2))
    yield Factor([None, Dim(free)], [Dim(free)])


def _affine(op: Op) -> Iterator[Factor]:
    yield Factor([Dim(0)] * 3, [Dim(0)])
    yield from (Factor([Dim(axis), None, None], [Dim(axis)]) for axis in (1, 2))
    yield Factor([Dim(3), Dim(1), Dim(1)], [Dim(3)])


def product_cost(op: Op, terms: float) -> Cost:
    arithmetic = 2 * terms * op.outputs[0].size
    narrow = arithmetic if op.inputs[0].dtype.itemsize <= 2 else 0
    return Cost(arithmetic, narrow, moved=nbytes(op.inputs + op.outputs), launches=1)


def _dot_cost(op: Op) -> Cost:
    summed = op.params["dimension_numbers"][0][0]
    return product_cost(op, math.prod(op.inputs[0].shape[axis] for axis in summed))


def _convolution_cost(op: Op) -> Cost:
    kernel, features = op.inputs[1], op.params["dimension_numbers"].rhs_spec[0]
    taps = kernel.size / max(kernel.shape[features], 1)
    return product_cost(op, taps / math.prod(op.params["lhs_dilation"]))


RULES: dict[str, Rule] = table(
    {
        "dot_general": _dot,
        "conv_general_dilated jtrain_conv": _convolution,
        """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr
        schur svd symmetric_product tridiagonal""": _batched(2),
        "lu_pivots_to_permutation tridiagonal_solve": _batched(1),
        "triangular_solve": _triangular_solve,
        "jtrain_affine": _affine,
    }
)
COSTS = table({"dot_general": _dot_cost, "conv_general_dilated jtrain_conv": _convolution_cost})
