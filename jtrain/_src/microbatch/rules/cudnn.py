"""Rules for cuDNN's attention, forward and backward, along the batch and along the heads."""

import math
from collections.abc import Iterator

from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import Op, nbytes
from jtrain._src.microbatch.rules.factor import Dim, Factor, Rule, table, unchanged
from jtrain._src.microbatch.rules.foreign import foreign
from jtrain._src.targets.target import Cost

_FORWARD, _BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
# The operands are query, key, value, bias, two of lengths, two of offsets and two page tables, of
# which unused ones are empty. The backward pass adds statistics, the result and its cotangent.
_BIAS, _LENGTHS, _PACKING, _STATISTICS, _COTANGENT = 3, (4, 5), slice(6, 10), 10, 12


def _heads_axis(op: Op) -> int:
    return (2, 1)[op.params["layout"]]  # The layouts are BTNH and BNTH.


def _attention(op: Op) -> Iterator[Factor]:
    # Dropout and `score_mod` may depend on the place in the batch, and packing joins the examples.
    if op.params["dropout_rate"] or op.params.get("score_mod") or nbytes(op.inputs[_PACKING]):
        return
    heads = _heads_axis(op)
    query, key = (value.shape for value in op.inputs[:2])
    yield _along(op, 0, 0, query[0])
    # Heads that share a key stay together, unless all share one.
    yield _along(op, heads, 1, key[heads] if key[heads] > 1 else query[heads])


def _along(op: Op, axis: int, in_scores: int, rows: int) -> Factor:
    """The rows lie on an `axis` of the query. Bias and statistics are laid out as the scores."""

    def dim(index: int) -> Dim | None:
        value, own = op.inputs[index], in_scores if index in (_BIAS, _STATISTICS) else axis
        if not value.size or (index in _LENGTHS and axis) or value.shape[own] < rows:
            return None
        return Dim(own, inner=value.shape[own] // rows)

    inputs = list(map(dim, range(len(op.inputs))))
    if op.name == _BACKWARD:
        gradients = [dim or Fold.SUM for dim in inputs[: len(op.outputs)]]
        return foreign(inputs, gradients, unchanged, [_COTANGENT])
    result = Dim(axis, inner=op.inputs[0].shape[axis] // rows)
    return foreign(inputs, [result, result._replace(axis=in_scores)][: len(op.outputs)], unchanged)


def _cost(op: Op) -> Cost:
    """The forward pass takes two products, and the backward pass five."""
    keys = op.inputs[1].shape[3 - _heads_axis(op)]
    arithmetic = 2 * math.prod(op.inputs[0].shape) * keys * (5 if op.name == _BACKWARD else 2)
    return Cost(arithmetic, arithmetic, moved=nbytes(op.inputs + op.outputs), launches=1)


RULES: dict[str, Rule] = table({f"{_FORWARD} {_BACKWARD}": _attention})
COSTS = table({f"{_FORWARD} {_BACKWARD}": _cost})
