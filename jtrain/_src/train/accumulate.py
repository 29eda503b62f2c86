"""The whole batch's gradient, from micro-batches and devices."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jtrain._src.core.batch import Batch, PaddingError, as_batch
from jtrain._src.core.checks import check_flags
from jtrain._src.core.collectives import AxisName, psum
from jtrain._src.core.placing import specs_of
from jtrain._src.core.programs import Traced
from jtrain._src.core.spaces import on_device
from jtrain._src.core.tree import (
    PyTree,
    cast_like,
    divide,
    floats_of,
    is_float,
    overwritten,
    widen,
    with_floats,
)
from jtrain._src.microbatch.plan import Memory
from jtrain._src.stats import grad_norm
from jtrain._src.train import model_state, pieces
from jtrain._src.train.call import LossFn, check_model, gradient
from jtrain._src.train.extra import Bound, checked_extra, write_back
from jtrain._src.train.frozen import rejoined, thawed
from jtrain._src.train.pieces import Totals
from jtrain._src.train.precision import checked_dtype
from jtrain._src.train.split import Split, checked_split, located, on_devices
from jtrain._src.train.whole import keyed, whole


class Accumulated(NamedTuple):
    """What one device would compute from the whole batch.

    Attributes:
      grads: the gradient of the loss, in the dtypes of the parameters; zeros for integer leaves.
      loss: `sum(weights * values) / sum(weights)` over real examples.
      weight: `sum(weights)`.
      state: the new model state.
      metrics: the loss's metrics, over the whole batch.
      noise_scale: the gradient noise scale in examples, or None if it was not asked for.
      params: None, unless the loss wrote to parameters: then all of them, as it left them. Add
        the optimizer's update to these.
    """

    grads: PyTree
    loss: jax.Array
    weight: jax.Array
    state: PyTree
    metrics: PyTree
    noise_scale: jax.Array | None
    params: PyTree = None


def accumulate_grads(
    loss_fn: LossFn,
    params: PyTree,
    state: PyTree,
    batch: Batch | PyTree,
    *extra: PyTree,
    micro_batches: int = 1,
    memory: Memory = None,
    axis_name: AxisName = None,
    norm_over: str | int | None = None,
    key: jax.Array | None = None,
    noise_scale: bool = False,
    trainable: Any = None,
    compute_dtype: DTypeLike | None = None,
) -> Accumulated:
    """Like `jax.value_and_grad` of the whole batch's mean loss, however the batch is cut.

    This is the training step without its optimizer. The loss is traced on the whole batch, and
    `microbatch` runs it in pieces. Outside `jit`, it is traced at every call, and compiled again
    only if the trace differs, so a loop is faster under `jit`.

    Args:
      loss_fn: `loss_fn(params, state, batch, *extra)`, where `batch` is a `Batch` of all the
        examples. It returns a loss for each example or token, or a scalar, or either as `(loss,
        metrics)`, or a `Loss`.
      params: the pytree to differentiate.
      state: the model state, or None.
      batch: a `Batch`, or a pytree of arrays with the examples first.
      *extra: arrays or modules, passed on uncut after the batch. NNX modules are updated in place.
      micro_batches: how many pieces each device cuts its examples into. It need not divide them.
      memory: a budget in bytes for each device's temporaries, the gradient included, or "auto" for
        what the device can give. It chooses `micro_batches`, unless that is more than one, and may
        also cut inside an example and compute values again.
      axis_name: under your own `pmap`, `shard_map` or `vmap`, the axis whose devices hold the batch
        between them, in order. The loss then sees its device's share, and every device gets the
        result for the whole batch. Floats in the state are averaged by the devices' real examples.
      norm_over: what jtrain's batch norm takes its statistics over: "batch", which None means too,
        or each `n` consecutive examples. "micro_batch" shows the loss one micro-batch at a time, as
        plain accumulation does, so the result then depends on the split.
      key: a PRNG key from which `batch.keys` are derived, unless the batch has some. Each depends
        only on this key and its example's position in the whole batch.
      noise_scale: whether to estimate the gradient noise scale, from two pieces or more. That is
        the trace of the per-example gradient covariance over the squared norm of the true gradient.
        It is infinite if the batch shows no signal, and NaN if only one piece has weight. It runs
        the loss once more, on each piece alone.
      trainable: which parameters are trained: a tree of bools like `params`, a prefix of one, or a
        function from `params` to one. The gradient of any other is None.
      compute_dtype: the dtype of matrix products and convolutions, as in `autocast`.

    Returns:
      An `Accumulated`. If the batch has no weight at all, its loss and gradient are zero.

    Raises:
      ValueError: if the batch's arrays differ in length, if the loss would count the batch's
        padding, or if no plan fits `memory`.
      TypeError: if a leaf is no array, or the loss returns none of the above.

    Examples:
      >>> def loss_fn(w, state, batch):
      ...     return w * batch.data
      >>> result = jt.accumulate_grads(loss_fn, 1.0, None, jnp.arange(5.0), micro_batches=2)
      >>> float(result.grads), float(result.weight)
      (2.0, 5.0)

    References:
      - McCandlish et al., An Empirical Model of Large-Batch Training, 2018, for the noise scale.
    """
    batch, split = as_batch(batch), checked_split(micro_batches, memory, norm_over, axis=axis_name)
    check_model(params, state, key)
    check_flags(noise_scale=noise_scale)
    trained, dtype = thawed(trainable, params), checked_dtype(compute_dtype)
    frozen = jax.tree.map(lambda x, own: x if own is None else None, params, trained)
    fixed = loss_fn, split, dtype, bool(noise_scale)
    args = trained, state, batch, (key, checked_extra(extra), frozen)
    result, moved = Traced(functools.partial(on_any_devices, *fixed), *args)(*args)
    write_back(extra, moved)
    return result._replace(params=overwritten(params, result.params) if result.params else None)


def on_any_devices(
    loss_fn: LossFn, split: Split, dtype: Any, noise: bool, params: Any, state: Any, *args: Any
) -> tuple[Accumulated, dict[str, jax.Array]]:
    """`accumulate`, on the arguments' mesh. `args` are the batch and `(key, extra, frozen)`.

    The result has the whole new state. With it come the variables of second networks that moved.
    """

    def local(split: Split, params: Any, state: Any, batch: Batch, rest: Any) -> Any:
        key, extra, frozen = rest
        bound = Bound(loss_fn, extra, dtype)

        def of_trained(params: PyTree, *args: Any) -> Any:
            return bound.loss_fn(params if frozen is None else rejoined(params, frozen), *args)

        joined = bound.joined(state)
        result = accumulate(of_trained, split, params, joined, keyed(batch, key, split), noise)
        state, moved = bound.parted(overwritten(joined, result.state))
        return result._replace(state=state), moved

    automatic = split.request.micro_batches != 1
    placed = located(split, args[0], (params, args[1]), automatic)
    grads, new = (specs_of(tree, placed.devices.mesh) for tree in (params, state))
    specs = Accumulated._make([PartitionSpec()] * 7)._replace(grads=grads, state=new)
    return on_devices(local, placed, params, state, *args, specs=(specs, PartitionSpec()))


def accumulate(
    loss_fn: LossFn, split: Split, params: PyTree, state: PyTree, batch: Batch, noise: bool = False
) -> Accumulated:
    """`accumulate_grads`, for checked arguments and a batch with its keys.

    The result's `params` and `state` are only the leaves that were written to, by name.
    """

    def piecewise(split: Split, shared: Any, batch: Batch) -> Accumulated:
        params, state = shared
        totals = pieces.piecewise(loss_fn, split, params, state, batch, noise)
        return _means(totals, split, params, state)

    apart: Any = None
    if split.scope.partial or noise:
        try:
            apart = pieces.each_device(piecewise, split, (params, state), batch)
        except PaddingError as error:
            raise PaddingError(
                f"{error} With norm_over='micro_batch' or noise_scale, the pieces are padded to "
                "one size, so micro_batches, devices and groups must also divide every batch."
            ) from None
    if split.scope.partial:
        return apart
    fn, args = whole_gradient(loss_fn, split, params, state, batch)
    grads, outcome = fn(*args)
    result = _means(Totals(grads, outcome.sums, outcome.written), split, params, state)
    return result._replace(noise_scale=apart and apart.noise_scale)


def whole_gradient(
    loss_fn: LossFn, split: Split, params: PyTree, state: PyTree, batch: Batch
) -> tuple[Any, tuple[Any, ...]]:
    """Returns the function in pieces that gives the gradient, and its arguments."""
    fn = functools.partial(gradient, loss_fn)
    return whole(fn, split, params, state, batch, results=floats_of(params))


def _means(totals: Totals, split: Split, params: PyTree, old: PyTree) -> Accumulated:
    """Sums over the user's own devices, in one all-reduce, and divides once."""
    (grads, sums, written, spread), axis = totals, split.scope.axis
    before = written.taken_from(params, old)
    change = model_state.change(before, written, sums.examples) if axis else None
    grads, sums, change, spread = psum(
        (list(map(widen, on_device(grads))), sums, change, spread), axis
    )
    if axis:
        written = model_state.averaged(before, written, change, sums.examples, axis)
    divisor = sums.weight * sums.seed
    means = [divide(total, divisor) for total in grads]
    zeros = jax.tree.map(lambda leaf: leaf if is_float(leaf) else jnp.zeros_like(leaf), params)
    noise = None if spread is None else pieces.noise_scale(spread, grad_norm(means), sums)
    loss, weight, metrics = sums.means()
    grads = with_floats(zeros, cast_like(means, floats_of(params)))
    return Accumulated(grads, loss, weight, written.state, metrics, noise, written.params)
