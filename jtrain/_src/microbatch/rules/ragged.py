"""The rule for `ragged_dot`, whose rows lie in groups of sizes that the data chooses."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import Op
from jtrain._src.microbatch.rules.factor import Dim, Factor, Part, Rule, other_axes, unchanged
from jtrain._src.microbatch.rules.linalg import product_cost
from jtrain._src.targets.target import Cost


def _ragged_dot(op: Op) -> Iterator[Factor]:
    """It is cut as a plain product is. Along the ragged axis, each piece has groups of its own."""
    numbers, (lhs, rhs, sizes) = op.params["ragged_dot_dimension_numbers"], op.inputs
    if op.params["group_offset"] is not None:
        return
    (summed, batch), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    left = other_axes(len(lhs.shape), *summed[0], *batch[0])
    right = other_axes(len(rhs.shape), *summed[1], *batch[1], *numbers.rhs_group_dimensions)
    # The sizes may differ along the axes before the ragged one, in this order.
    order = [*batch[0], *(summed[0] if ragged in summed[0] else left)]
    before = order[: order.index(ragged)] if len(sizes.shape) > 1 else []

    def factor(a: int | None, b: int | None, result: Dim | Fold) -> Factor:
        axes = a, b, before.index(a) if a in before else None
        run = _with_own_groups if a == ragged else unchanged
        return Factor([None if axis is None else Dim(axis) for axis in axes], [result], run)

    kept = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, b) for b in right)]
    first = int(ragged in summed[0])  # A sum over the ragged axis gives a result for each group.
    yield from (factor(a, b, Dim(axis)) for axis, (a, b) in enumerate(kept, first))
    yield from (factor(a, b, Fold.SUM) for a, b in zip(*summed, strict=True))


def _with_own_groups(part: Part, lhs: Any, rhs: Any, sizes: Any) -> list[Any]:
    positions = part.piece.positions(part.cut)
    if not part.piece.owns_all(part.cut):  # Other rows join the group of the row before them.
        positions = lax.cummax(jnp.where(part.piece.owned(part.cut), positions, 0))
    ends = jnp.cumsum(sizes.astype(np.int32), -1, np.int32)
    own_ends = jnp.searchsorted(positions.astype(np.int32), ends, method="compare_all")
    return part.op.bind(lhs, rhs, jnp.diff(own_ends, prepend=np.int32(0)))


def _cost(op: Op) -> Cost:
    numbers, (lhs, _, sizes) = op.params["ragged_dot_dimension_numbers"], op.inputs
    summed = numbers.dot_dimension_numbers[0][0]
    groups = sizes.shape[-1] if numbers.lhs_ragged_dimensions[0] in summed else 1
    return product_cost(op, math.prod(lhs.shape[axis] for axis in summed) / groups)


RULES: dict[str, Rule] = {"ragged_dot_general": _ragged_dot}
COSTS = {"ragged_dot_general": _cost}
