"""`evaluate`, `predict` and `recalibrate`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jtrain._src.core.batch import Batch, Loss, batch_size
from jtrain._src.core.checks import check_alike
from jtrain._src.core.host import to_host
from jtrain._src.core.placing import adopt
from jtrain._src.core.tree import PyTree, named_leaves, replace
from jtrain._src.evaluation.scores import check_frozen, normalising, scores
from jtrain._src.evaluation.sweep import Sweep
from jtrain._src.evaluation.tally import Evaluation, Tally
from jtrain._src.microbatch.plan import Memory
from jtrain._src.nn.batchnorm import BatchNormState, advance
from jtrain._src.nn.moments import pool
from jtrain._src.nn.scope import Scope, Seen
from jtrain._src.trails.follow import follow
from jtrain._src.trails.masking import check_masked, row_axes
from jtrain._src.train.call import LossFn, Model, handed
from jtrain._src.train.split import checked_split


def evaluate(
    loss_fn: LossFn,
    params: PyTree,
    state: PyTree,
    batches: Iterable[Batch | PyTree],
    *extra: PyTree,
    micro_batches: int = 1,
    memory: Memory = None,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] | None = None,
    key: jax.Array | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Evaluation:
    """Returns what the loss would return on one batch of all the examples.

    That holds for every loss and metric that is made of sums, means, maxima and minima over the
    examples, such as a token mean, a count, a variance, an F1 score or a confusion matrix. Their
    totals are carried from batch to batch, and finished once. What couples examples in another way,
    as in-batch negatives or a median do, is taken in each batch and averaged by weight.

    The loss is traced at each call, and compiled once for each shape of batch.

    Args:
      loss_fn: `loss_fn(params, state, batch, *extra)`, where `batch` is a `Batch` of all the
        examples. It returns a loss for each example or token, or a scalar, or either as `(loss,
        metrics)`, or a `Loss`. Its layers must not be in training, and it need not return a state.
      params: the parameters.
      state: the model state, or None.
      batches: an iterable of `Batch`es, or of pytrees of arrays with the examples first.
      *extra: arrays or modules, passed on uncut after the batch. NNX modules are updated in place.
      micro_batches: how many pieces each device cuts its examples into. It need not divide them.
      memory: a budget in bytes for each device's temporaries, or "auto" for what the device can
        give. It chooses `micro_batches`, unless that is more than one, and may cut inside examples.
      mesh: the devices to spread each batch over.
      data_axes: the mesh's axis or axes that shard the examples. The default is the first.
      key: a PRNG key from which `batch.keys` are derived, by each example's position in all
        the batches. Without it, there are none.
      compute_dtype: the dtype of matrix products and convolutions, as in `autocast`.

    Returns:
      An `Evaluation`.

    Raises:
      ValueError: if a batch norm is in training, if the loss would count a batch's padding, or if
        `batches` is empty, as a generator is after one loop.
      TypeError: if `batches` is a single batch or a dataset.

    Examples:
      >>> def loss_fn(params, state, batch):
      ...     return batch.data.mean(), {"largest": batch.data.max()}
      >>> result = jt.evaluate(loss_fn, None, None, [jnp.array([1.0, 0.0]), jnp.array([0.5])])
      >>> float(result.loss), float(result.metrics["largest"])
      (0.5, 1.0)
    """
    split = checked_split(micro_batches, memory, None, mesh, data_axes)
    sweep = Sweep(scores, loss_fn, split, params, state, key, extra, compute_dtype)
    placed = sweep.placed(batches)
    _, first = next(placed)
    # The first batch chooses the pivots. It is given blank ones, so that it compiles as the others.
    shapes = sweep.program(first, {}).shapes[0].pivots
    pivots = {number: np.full(x.shape, np.nan, x.dtype) for number, x in shapes.items()}
    found = sweep.run(first, pivots)
    tally, pivots = Tally(found), jax.device_get(found.pivots)
    for _, batch in placed:
        tally.add(sweep.run(batch, pivots, check=tally.check))
    return tally.result()


def predict(
    fn: Callable[..., PyTree],
    params: PyTree,
    state: PyTree,
    batches: Iterable[Batch | PyTree],
    *extra: PyTree,
    micro_batches: int = 1,
    memory: Memory = None,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] | None = None,
    key: jax.Array | None = None,
    compute_dtype: DTypeLike | None = None,
) -> PyTree:
    """Applies a function to batches, and returns its results for the real examples, in order.

    Args:
      fn: `fn(params, state, batch, *extra)`, which gets a `Batch` and returns a pytree of arrays
        with the examples first. Of a `Loss`, as the function from `split` returns, the values are
        kept, or `(values, metrics)` if it has metrics.
      params: the parameters.
      state: the model state, or None.
      batches: an iterable of `Batch`es, or of pytrees of arrays with the examples first.
      *extra: arrays or modules, passed on uncut after the batch. NNX modules are updated in place.
      micro_batches: how many pieces each device cuts its examples into. It need not divide them.
      memory: a budget in bytes for each device's temporaries, or "auto" for what the device can
        give. It chooses `micro_batches`, unless that is more than one, and may cut inside examples.
      mesh: the devices to spread each batch over.
      data_axes: the mesh's axis or axes that shard the examples. The default is the first.
      key: a PRNG key from which `batch.keys` are derived, by each example's position in all
        the batches. Without it, there are none.
      compute_dtype: the dtype of matrix products and convolutions, as in `autocast`.

    Returns:
      The same pytree, of NumPy arrays that join all batches. Every process gets all of it.

    Raises:
      ValueError: if a result has no row for each example, if its rows differ in shape from those
        of the first batch, or if `batches` is empty.

    Examples:
      >>> batches = jt.DistributedDataset(np.arange(3)).batches(2)
      >>> jt.predict(lambda params, state, batch: params * batch.data, 2, None, batches).tolist()
      [0, 2, 4]
    """
    split = checked_split(micro_batches, memory, None, mesh, data_axes)
    sweep = Sweep(_rows, fn, split, params, state, key, extra, compute_dtype)
    parts: list[PyTree] = []

    def check(shapes: PyTree) -> None:
        rows = [
            jax.tree.map(lambda x: np.empty((0, *x.shape[1:])), t) for t in (shapes, *parts[:1])
        ]
        fix = "The examples' axis is shown as 0. Pad the others to one length, or predict apart."
        check_alike(f"batch {len(parts)}'s result", rows[0], "the first", rows[-1], fix)

    for batch, placed in sweep.placed(batches):
        real = slice(batch_size(batch)) if batch.mask is None else to_host(batch.mask) != 0
        rows = sweep.run(placed, check=check)
        parts.append(jax.tree.map(lambda leaf, real=real: to_host(leaf)[real], rows))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def recalibrate(
    loss_fn: LossFn,
    params: PyTree,
    state: PyTree,
    batches: Iterable[Batch | PyTree],
    *extra: PyTree,
    micro_batches: int = 1,
    memory: Memory = None,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] | None = None,
    key: jax.Array | None = None,
    compute_dtype: DTypeLike | None = None,
) -> PyTree:
    """Replaces batch norm's running statistics by those of all of `batches` (precise batch norm).

    Args:
      loss_fn: the loss for training, which calls jtrain's batch norm with `training=True` and
        returns the new state. Each batch is normalised as a whole.
      params: the parameters.
      state: the model state, or None.
      batches: an iterable of `Batch`es, or of pytrees of arrays with the examples first.
      *extra: arrays or modules, passed on uncut after the batch. NNX modules are updated in place.
      micro_batches: how many pieces each device cuts its examples into. It need not divide them.
      memory: a budget in bytes for each device's temporaries, or "auto" for what the device can
        give. It chooses `micro_batches`, unless that is more than one, and may cut inside examples.
      mesh: the devices to spread each batch over.
      data_axes: the mesh's axis or axes that shard the examples. The default is the first.
      key: a PRNG key from which `batch.keys` are derived, by each example's position in all
        the batches. Without it, there are none.
      compute_dtype: the dtype of matrix products and convolutions, as in `autocast`.

    Returns:
      The new model state. Frozen layers, layers that see no real element, and all other state stay
      as they were.

    Raises:
      ValueError: if none of jtrain's layers is in training, if a stock batch norm is, if a layer
        sees NaN or inf in a real example, or if `batches` is empty.

    Examples:
      >>> def loss_fn(params, state, batch):
      ...     y, state = jt.batchnorm_apply(params, state, batch.data, training=True)
      ...     return jt.Loss(y, state=state)
      >>> batches = [jnp.array([[0.0], [2.0]]), jnp.array([[4.0], [6.0]])]
      >>> state = jt.recalibrate(loss_fn, *jt.batchnorm_init(1), batches)
      >>> state.mean.tolist(), state.var.tolist()
      ([3.0], [5.0])

    References:
      - Wu and Johnson, Rethinking "Batch" in BatchNorm, 2021.
    """
    split = checked_split(micro_batches, memory, None, mesh, data_axes)
    sweep = Sweep(_seen, loss_fn, split, params, state, key, extra, compute_dtype)
    seen = functools.reduce(_merge, (sweep.run(batch) for _, batch in sweep.placed(batches)))
    for name, call in seen.items():
        var = call.moments.var  # Traced code cannot raise; such a channel then stays as it was.
        if not isinstance(var, jax.core.Tracer) and not np.isfinite(var).all():
            raise ValueError(
                f"{name} saw NaN or inf in a real example, so it has no statistics. Mask such "
                "examples, or leave them out."
            )
    return _adopt(adopt(state, mesh), seen)


def _rows(fn: LossFn, scope: Scope, params: PyTree, state: PyTree, batch: Batch) -> PyTree:
    @jax.jit
    def model(*args: Any) -> PyTree:
        if not isinstance(result := fn(*args), Loss):
            return result
        return result.values if result.metrics is None else (result.values, result.metrics)

    shared = params, handed(state, scope._replace(evaluating=True))
    check_frozen(follow(model, shared, batch, doubled=False))
    if scope.masked:
        check_masked(model, shared, batch, copies=True)
    rows = model(*shared, batch)
    if scope.rows == 1:  # The function may have squeezed the one example's axis away.
        rows = jax.tree.map(lambda x: x if x.shape[:1] == (1,) else x[None], rows)
    leaves = named_leaves(rows, "fn(...)")
    for (name, leaf), axes in zip(leaves, row_axes(model, shared, batch), strict=True):
        if leaf.shape[:1] != (scope.rows,) or 0 not in axes:
            raise ValueError(
                f"{name} has shape {leaf.shape}, but needs a row for each of the {scope.rows} "
                "examples, on its first axis. For one value over all batches, use evaluate."
            )
    return rows


def _seen(loss_fn: LossFn, scope: Scope, params: PyTree, state: PyTree, batch: Batch) -> Any:
    model = Model(loss_fn, scope._replace(partial=True), params, state, batch)
    calls = model(params, state, batch).seen
    followed = follow(model.call, (params, state), batch, doubled=False)
    stock = [
        n for n in normalising(followed, followed.results.state) if not n.startswith(tuple(calls))
    ]
    if stock or not calls:
        found = f"cannot pool {stock[0]}" if stock else "found no batch norm in training"
        raise ValueError(
            f"recalibrate {found}. It needs jtrain's batch norm, called with training=True, and "
            "the new state. In flax or equinox, import BatchNorm from jtrain.integrations."
        )
    return {name: functools.reduce(_join, seen) for name, seen in calls.items()}


def _join(a: Seen, b: Seen) -> Seen:
    both = jax.tree.map(lambda *pair: jnp.stack(pair), a.moments, b.moments)
    return dataclasses.replace(a, moments=pool(both))


@jax.jit
def _merge(seen: dict[str, Seen], new: dict[str, Seen]) -> dict[str, Seen]:
    return {name: _join(seen[name], new[name]) for name in new}


@jax.jit
def _adopt(state: PyTree, seen: dict[str, Seen]) -> PyTree:
    def adopt(name: str, layer: BatchNormState) -> BatchNormState:
        return advance(layer, seen[name].moments, 0, seen[name].unbiased) if name in seen else layer

    return replace(state, BatchNormState, adopt, "state")
