"""Takes a softmax's maximum and its sum in one pass, where the summed axis is cut.

Each piece sums its exponentials about its own maximum, and the shares are rescaled as they combine
(Milakov and Gimelshein, Online normalizer calculation for softmax, 2018).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jtrain._src.microbatch.cuts import Cut, Fold, Piece, carrier, finite_or_zero
from jtrain._src.microbatch.graph import Op, Value


class Exponentials(NamedTuple):
    """`sum(exp(scores - shift), axes)`, with a shift that is the same along those axes."""

    scores: Value
    shift: Value
    axes: tuple[int, ...]

    @classmethod
    def of(cls, op: Op) -> "Exponentials | None":
        power = op.inputs[0].op if op.name == "reduce_sum" else None
        difference = power.inputs[0].op if power and power.name == "exp" else None
        if difference is None or difference.name != "sub":
            return None
        (scores, shift), axes = difference.inputs, tuple(op.params["axes"])
        alike = not shift.shape or all(shift.shape[axis] == 1 for axis in axes)
        wide = jnp.issubdtype(scores.dtype, jnp.floating) and carrier(scores.dtype) == scores.dtype
        return (
            cls(scores, shift, axes)
            if alike and wide and scores.shape == op.inputs[0].shape
            else None
        )

    def pair(self, scores: Any) -> Any:
        """Returns the maximum, and the logarithm of the sum about it."""
        top = scores.max(self.axes, keepdims=True)
        return jnp.stack(
            [top, jnp.log(jnp.exp(scores - finite_or_zero(top)).sum(self.axes, keepdims=True))]
        )

    def share(self, cut: Cut, piece: Piece, scores: Any) -> list[Any]:
        return [self.pair(piece.mask(scores, cut, Fold.MAX.identity(scores.dtype)))]

    def finish(self, pair: Any, shift: Any) -> Any:
        """Returns the sum. The two maxima cancel first, so that it keeps its digits."""
        return jnp.exp(pair[1] + (finite_or_zero(pair[0]) - shift)).squeeze(self.axes)
