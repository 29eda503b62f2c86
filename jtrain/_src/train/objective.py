"""From what a loss function returns to sums that add over pieces."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jtrain._src.core.batch import Batch, Loss, PaddingError
from jtrain._src.core.tree import (
    PyTree,
    divide,
    dtype_of,
    expand,
    structure_of,
    wide_dtype,
    widen,
)
from jtrain._src.nn.scope import Scope
from jtrain._src.trails.totals import WEIGHTED


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sums:
    """Sums over real examples.

    Attributes:
      loss: the sum of `weights * values`.
      weight: the sum of `weights`.
      weighted: the number of weights that are not zero; negative ones may cancel in `weight`.
      examples: the number of real examples.
      metrics: the sum of each metric.
      metric_weights: the sum of the weights that each metric is averaged with.
      seed: the factor to differentiate `loss` with, about one over the count of losses. Cotangents
        are then as large as those of a mean, which float16 needs. It is a power of two, so
        dividing by it later is exact.
    """

    loss: jax.Array
    weight: jax.Array
    weighted: jax.Array
    examples: jax.Array
    metrics: PyTree
    metric_weights: PyTree
    seed: float = dataclasses.field(metadata={"static": True})

    def means(self) -> tuple[jax.Array, jax.Array, PyTree]:
        """Returns the loss, its weight and the metrics."""
        metrics = jax.tree.map(divide, self.metrics, self.metric_weights)
        return divide(self.loss, self.weight), self.weight, metrics


def as_loss(result: Any) -> Loss:
    pair = type(result) is tuple and len(result) == 2
    loss = Loss(result[0], metrics=result[1]) if pair else result
    loss = loss if isinstance(loss, Loss) else Loss(loss)
    if not isinstance(loss.values, jax.Array | float) and not hasattr(loss.values, "__array__"):
        raise TypeError(
            f"loss_fn must return an array, (array, metrics) or a jtrain.Loss, got "
            f"{type(loss.values).__name__}. Return Loss(values, state=new_state) to bring a state."
        )
    if jnp.iscomplexobj(loss.values):
        raise TypeError("Loss.values is complex. Return a real loss, such as its squared modulus.")
    return loss


def may_have_rows(loss: Loss, size: int) -> list[bool]:
    """Says for each metric whether its shape would allow a row for each example or loss."""
    shapes = map(jnp.shape, jax.tree.leaves(loss.metrics))
    return [bool(shape) and (shape[0] == size or shape == loss.values.shape) for shape in shapes]


def add_up(loss: Loss, batch: Batch, scope: Scope, rowed: Sequence[bool]) -> Sums:
    """Sums the loss and the metrics of a batch. `rowed` says which metrics are averaged."""
    mask: Any = batch.mask
    values = widen(loss.values)
    weights = _weights(loss, values, mask, scope)
    examples = mask.sum().astype(values.dtype)

    def total(x: jax.Array, weights: jax.Array, axis: Any = None) -> jax.Array:
        # Select, don't multiply: what has no weight may be NaN.
        weighted = checkpoint_name(weights != 0, WEIGHTED) if scope.evaluating else weights != 0
        return (jnp.where(weighted, x, 0) * weights).sum(axis)

    sums, norms = [], []
    for leaf, rows in zip(jax.tree.leaves(loss.metrics), rowed, strict=True):
        leaf = jnp.asarray(leaf, wide_dtype(values.dtype, dtype_of(leaf)))
        if leaf.shape == values.shape and (rows or not leaf.ndim):
            sums.append(total(leaf, weights))
            norms.append(weights.sum())
        else:
            sums.append(
                total(leaf, expand(mask, leaf.ndim), 0) if rows else total(leaf, examples, ())
            )
            norms.append(examples)
    tree = structure_of(loss.metrics).unflatten
    seed = 2.0 ** -math.ceil(math.log2(max(values.size, len(mask))))
    counts = weights.sum(), (weights != 0).sum().astype(values.dtype), examples
    return Sums(total(values, weights), *counts, tree(sums), tree(norms), seed)


def _weights(loss: Loss, values: jax.Array, mask: jax.Array, scope: Scope) -> jax.Array:
    if loss.weights is not None:
        if jnp.shape(loss.weights) != values.shape:
            raise ValueError(
                f"Loss.weights has shape {jnp.shape(loss.weights)}, but Loss.values has shape "
                f"{values.shape}. Broadcast the weights to it."
            )
        weights = lax.stop_gradient(jnp.asarray(loss.weights, values.dtype))
    elif values.ndim:
        weights = jnp.ones_like(values)
    else:
        weights = mask.sum().astype(values.dtype)
    if not values.ndim:
        return jnp.where(mask.any(), weights, 0)
    if not scope.masked:
        return jnp.zeros_like(weights) if scope.empty else weights
    if len(values) % len(mask) or not len(values):
        raise PaddingError(
            f"Loss.values has shape {values.shape}, but loss_fn got {len(mask)} examples, so "
            "batch.mask cannot be laid over it. Return one row for each example, with the examples "
            "first, or take batches without padding."
        )
    real = jnp.broadcast_to(mask[:, None], (len(mask), len(values) // len(mask))).ravel()
    return jnp.where(expand(real, values.ndim), weights, 0)
