"""What a loss function takes and returns."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrain._src.core.checks import check_mask, common_length
from jtrain._src.core.intake import for_device, is_text_column, plain, stays_on_host
from jtrain._src.core.tree import PyTree


class PaddingError(ValueError):
    """The masked rows of a batch could change a result."""


class Batch(NamedTuple):
    """Examples along a leading axis of length B.

    Attributes:
      data: a pytree of `(B, ...)` arrays, and of scalars that all examples share.
      mask: `(B,)`, true for real examples. A loss function always gets one. It may ignore that of
        a batch that came without, which is all true.
      keys: `(B,)` PRNG keys, one for each example, or None where no key was given.
    """

    data: PyTree
    mask: jax.Array | None = None
    keys: jax.Array | None = None


class Loss(NamedTuple):
    """A loss with all that comes with it. The objective is `sum(weights * values) / sum(weights)`.

    Attributes:
      values: `(B, ...)`, one loss for each example or token, or those flattened, or a scalar.
      weights: a weight for each of `values`, such as a mask of real tokens. No gradient flows
        through them.
      state: the new model state. It is required in training if the state has leaves.
      metrics: a pytree. A leaf with a row for each example is averaged over the real ones, and
        with `weights` if it has the shape of `values`. Any other is reported as it is.
      params: new values for parameters, as when a layer clips its weights. It is nested as they
        are, with None for those that stay. The step adds its update to these.
    """

    values: jax.Array
    weights: jax.Array | None = None
    state: PyTree = None
    metrics: PyTree = None
    params: PyTree = None


def as_batch(batch: Batch | PyTree) -> Batch:
    """Wraps a plain pytree, puts None for its strings, and checks the shapes."""
    batch = plain(batch if isinstance(batch, Batch) else Batch(batch))
    batch = jax.tree.map(lambda x: None if stays_on_host(x) else x, batch, is_leaf=is_text_column)
    batch = for_device(batch, "batch")
    size = common_length(without_scalars(batch.data), "batch.data")
    if batch.mask is not None:
        if np.shape(batch.mask) != (size,):
            raise ValueError(
                f"batch.mask has shape {np.shape(batch.mask)}, but needs ({size},): one entry "
                "for each example. Mask tokens with Loss(values, weights)."
            )
        check_mask(batch.mask)
        if isinstance(batch.mask, list | tuple):
            batch = batch._replace(mask=jnp.asarray(batch.mask))
    if batch.keys is not None and np.shape(batch.keys)[:1] != (size,):
        raise ValueError(
            f"batch.keys has shape {np.shape(batch.keys)}, but needs one key for each of the "
            f"{size} examples. Pass a single key as key=, and jtrain derives them."
        )
    return batch


def without_scalars(data: PyTree) -> PyTree:
    """Leaves in those of a list, which are far more likely to be a row for each example."""

    def keep(node: Any) -> Any:
        shared = isinstance(node, numbers.Number) or getattr(node, "shape", None) == ()
        return None if shared else node

    def is_column(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(x, numbers.Number) for x in node)

    return jax.tree.map(keep, data, is_leaf=is_column)


def batch_size(batch: Batch) -> int:
    return next(leaf.shape[0] for leaf in jax.tree.leaves(batch.data) if np.ndim(leaf))


def map_rows(fn: Callable[..., Any], tree: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` that passes over scalars."""
    return jax.tree.map(lambda leaf, *xs: fn(leaf, *xs) if np.ndim(leaf) else leaf, tree, *rest)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
