"""The user's loss function, run and differentiated on the rows that it is shown."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jtrain._src.core.batch import Batch, Loss, batch_size
from jtrain._src.core.checks import check_alike, check_arrays, check_key
from jtrain._src.core.tree import (
    PyTree,
    find,
    floats_of,
    named_leaves,
    overwritten,
    replace,
    select,
    with_floats,
)
from jtrain._src.nn.batchnorm import BatchNormState
from jtrain._src.nn.scope import Scope, ScopedState, Seen
from jtrain._src.sparse.stale import check_settled
from jtrain._src.trails.masking import check_masked, needs_mask, row_axes
from jtrain._src.train.objective import Sums, add_up, as_loss, may_have_rows
from jtrain._src.train.written import Written, by_name, really_written

LossFn: TypeAlias = Callable[..., Any]
# flax's collection of variables whose gradient is their next value, such as the scales of fp8.
_CARRIED = "['_overwrite_with_gradient']"


class Called(NamedTuple):
    """One call of a loss.

    Attributes:
      loss: its values, weights and metrics.
      state: the new model state.
      seen: in a partial scope, the calls of each batch norm, by name.
      params: the parameters that it handed back, by name.
    """

    loss: Loss
    state: PyTree
    seen: dict[str, tuple[Seen, ...]]
    params: dict[str, jax.Array]


class Outcome(NamedTuple):
    """What is kept of a call: its sums, the leaves that it changed, and `Called.seen`."""

    sums: Sums
    written: Written
    seen: dict[str, tuple[Seen, ...]]


class Model:
    """A loss that has been checked on a batch, which has a mask, for calls on arguments like these.

    Attributes:
      call: `(params, state, batch) -> Called`. It is jitted, so that the checks and the calls
        trace the user's code once between them.
      rowed: for each metric, whether it has a row for each example or loss.
    """

    def __init__(
        self, loss_fn: LossFn, scope: Scope, params: PyTree, state: PyTree, batch: Batch
    ) -> None:
        self._scope = scope
        self.call = jax.jit(functools.partial(_call, loss_fn, scope))
        shapes = jax.eval_shape(self.call, params, state, batch)
        probe = self.call
        if scope.masked or scope.group:
            probe = jax.jit(functools.partial(_call, loss_fn, scope._replace(ungrouped=True)))
        self.rowed = _rowed_metrics(probe, shapes.loss, (params, state), batch)
        self._written = Written({}, {})
        if not scope.evaluating and jax.tree.leaves((shapes.params, state)):
            self._written = really_written(self._handed_back, params, state, batch)
        # Where rows never meet, a mask can only empty them, and a mean over nothing is NaN.
        self._hides_mask = scope.masked and not needs_mask(probe, (params, state), batch)
        if scope.masked:
            # Pieces and the user's own devices are filled from other rows than their own.
            copies = not (scope.axis or scope.partial)
            check_masked(functools.partial(self._summed, probe), (params, state), batch, copies)

    def __call__(self, params: PyTree, state: PyTree, batch: Batch) -> Outcome:
        return self._summed(self.call, params, state, batch)

    def _handed_back(self, params: PyTree, state: PyTree, batch: Batch) -> Written:
        called = self.call(params, state, batch)
        return Written(called.params, dict(named_leaves(called.state, "")))

    def _summed(self, call: Any, params: PyTree, state: PyTree, batch: Batch) -> Outcome:
        mask: Any = batch.mask
        shown = batch._replace(mask=jnp.ones_like(mask)) if self._hides_mask else batch
        called = call(params, state, shown)
        new = self._written.taken_from(overwritten(params, called.params), called.state)
        written = select(mask.any(), new, new.taken_from(params, state))
        return Outcome(add_up(called.loss, batch, self._scope, self.rowed), written, called.seen)


def gradient(
    loss_fn: LossFn, scope: Scope, params: PyTree, state: PyTree, batch: Batch
) -> tuple[list[jax.Array], Outcome]:
    """Returns the gradient of `sums.loss * sums.seed` for each leaf of floats."""
    model = Model(loss_fn, scope, params, state, batch)

    def objective(floats: list[jax.Array], carried: Any) -> tuple[jax.Array, Outcome]:
        outcome = model(with_floats(params, floats), overwritten(state, carried), batch)
        return outcome.sums.loss * outcome.sums.seed, outcome

    carried = {name: leaf for name, leaf in named_leaves(state, "") if _CARRIED in name}
    differentiated = jax.grad(objective, (0, 1), has_aux=True)
    (grads, carried), (sums, written, seen) = differentiated(floats_of(params), carried)
    # Rows without weight may be NaN, and must not spoil what other rows add. Through batch norm,
    # though, they still move the loss of those.
    if scope.axis or scope.partial:
        real, weighted = sums.examples > 0, sums.weighted > 0
        grads = [jnp.where(real & (weighted | jnp.isfinite(grad)), grad, 0) for grad in grads]
    return grads, Outcome(sums, written._replace(state=written.state | carried), seen)


def check_model(params: PyTree, state: PyTree, key: Any) -> None:
    check_arrays(params=params, state=state)
    check_settled(params, "params")
    check_key(key)


def handed(state: PyTree, scope: Scope) -> PyTree:
    """Returns the state as the user's function gets it."""
    return replace(state, BatchNormState, lambda name, old: ScopedState(*old, name, scope), "state")


def _rowed_metrics(call: Any, loss: Loss, shared: Any, batch: Batch) -> list[bool]:
    """A matrix can have as many rows as the batch has examples, so only the trace can tell."""
    leaves = named_leaves(loss.metrics, "Loss.metrics")
    fitting = may_have_rows(loss, batch_size(batch))
    # Beside a scalar loss, rows in any other layout are reported as they are.
    asked = [i for i, (_, x) in enumerate(leaves) if fitting[i] or (x.ndim and loss.values.ndim)]

    def metrics(*args: Any) -> list[jax.Array]:
        found = jax.tree.leaves(call(*args).loss.metrics)
        return [found[i] for i in asked]

    rowed = [False] * len(leaves)
    for i, axes in zip(asked, row_axes(metrics, shared, batch) if asked else [], strict=True):
        name, leaf = leaves[i]
        rowed[i] = fitting[i] and (0 in axes or (bool(axes) and leaf.shape == loss.values.shape))
        if axes and not rowed[i] and loss.values.ndim:
            raise ValueError(
                f"{name} has shape {leaf.shape}, but needs a row for each of the "
                f"{batch_size(batch)} examples that loss_fn got, or to be reduced over them."
            )
    return rowed


def _check_not_rebuilt(new: PyTree, old: PyTree) -> None:
    layers = find(old, BatchNormState, "state")
    for name, layer in find(new, BatchNormState, "state").items():
        if name in layers and layer.mean is not layers[name].mean:
            raise ValueError(
                f"Loss.{name} is made anew from arrays, which loses the moments that recalibrate "
                "and norm_over='micro_batch' pool. Return the state as batchnorm_apply returns it."
            )


def _given(batch: Batch) -> str:
    keys = "None, because no key= was given" if batch.keys is None else "a key for each example"
    shapes = jax.tree.map(lambda leaf: jax.typeof(leaf).str_short(), batch.data)
    return f"loss_fn got a Batch. batch.data is {shapes}, and batch.keys is {keys}."


def _traces(loss_fn: LossFn, scope: Scope, params: PyTree, state: PyTree, batch: Batch) -> bool:
    try:
        jax.eval_shape(lambda: as_loss(loss_fn(params, handed(state, scope), batch)))
    except (TypeError, ValueError, AttributeError):
        return False
    return True


def _call(loss_fn: LossFn, scope: Scope, params: PyTree, state: PyTree, batch: Batch) -> Called:
    try:
        loss = as_loss(loss_fn(params, handed(state, scope), batch))
    except (TypeError, ValueError, AttributeError) as error:
        error.add_note(_given(batch))
        # Only in a partial scope does a layer's state grow with each call, which a loop refuses.
        if scope.partial and _traces(loss_fn, scope._replace(partial=False), params, state, batch):
            raise ValueError(
                "A batch norm's state is carried through a loop, or moves in only one branch of a "
                "cond. recalibrate and norm_over='micro_batch' cannot tell its calls apart. Use a "
                "Python loop, or stack one state for each turn and scan over those."
            ) from error
        raise
    seen: dict[str, tuple[Seen, ...]] = {}

    def collect(name: str, layer: ScopedState) -> BatchNormState:
        seen.update({name: layer.seen} if layer.seen else {})
        return BatchNormState(*layer)

    new = replace(loss.state, ScopedState, collect, "state")
    if scope.evaluating:
        state = new  # Only to be looked at.
    elif jax.tree.leaves((new, state)):
        if loss.state is None:
            raise ValueError(
                "loss_fn returned no state, but the model has one, so its running statistics "
                "would never move. Return Loss(values, state=new_state), even if it is unchanged."
            )
        if scope.partial:
            _check_not_rebuilt(loss.state, state)
        check_alike("Loss.state", new, "state", state, "Return the state as it came, updated.")
        state = new
    bare = Loss(loss.values, loss.weights, metrics=loss.metrics)
    return Called(bare, state, seen, by_name(loss.params, params))
