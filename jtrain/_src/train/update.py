"""One step of training, written as if one device held the whole batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial

from jtrain._src.core.batch import Batch, batch_size, map_rows
from jtrain._src.core.scalars import increment
from jtrain._src.core.spaces import placed_like
from jtrain._src.core.tree import PyTree, named_leaves, overwritten, picked, select
from jtrain._src.data.padding import fill, filler, pad
from jtrain._src.microbatch.plan import Plan
from jtrain._src.microbatch.run import Devices
from jtrain._src.optim import calling
from jtrain._src.optim.loss_scale import scale_of, unscaled
from jtrain._src.optim.rates import learning_rate_of
from jtrain._src.optim.settle import lazy_leaves
from jtrain._src.optim.skipping import Trained, Verdict, updated_or_skipped
from jtrain._src.optim.updates import apply_updates
from jtrain._src.sparse import rows, tables
from jtrain._src.stats import grad_stats
from jtrain._src.train import precision
from jtrain._src.train.accumulate import Accumulated, accumulate, whole_gradient
from jtrain._src.train.call import LossFn
from jtrain._src.train.extra import Bound
from jtrain._src.train.frozen import rejoined, thawed_as_begun
from jtrain._src.train.info import StepInfo
from jtrain._src.train.split import Split
from jtrain._src.train.state import TrainState
from jtrain._src.train.whole import keyed


class _Problem(NamedTuple):
    """One batch's loss, as a function of what `read` makes of the trained `params`."""

    loss_fn: LossFn
    bound: Bound
    params: PyTree
    batch: Batch
    listed: dict[str, tables.Table]
    read: Callable[[PyTree], PyTree]


class Recipe(NamedTuple):
    """The arguments of `make_train_step` that choose the result."""

    loss_fn: LossFn
    optimizer: Any
    sparse: Callable[[PyTree], PyTree] | None
    measure: Callable[[Any], Any] | None
    trainable: Any
    dtype: Any

    def step(
        self, split: Split, state: TrainState, batch: Batch, extra: Any
    ) -> tuple[TrainState, StepInfo, dict[str, jax.Array]]:
        """Returns the new state, the report, and the variables of second networks that moved."""
        loss_fn, bound, params, batch, listed, read = self._problem(split, state, batch, extra)
        joined = bound.joined(state.model_state)
        scale = scale_of(state.opt_state)

        @jax.jit  # An optimizer that asks for more values gets the same program again.
        def at(params: PyTree) -> Accumulated:
            result = accumulate(loss_fn, split, params, joined, batch)
            return result if scale is None else result._replace(grads=unscaled(result.grads, scale))

        result = at(read(calling.trained(params)))
        grads = tables.as_rows(listed, result.grads)
        stats = grad_stats(grads)
        verdict = Verdict.of(result.loss, result.weight, stats.norm)
        if self.measure:
            stats = jax.tree.map(self.measure, grads, is_leaf=rows.is_rows)

        # A line search of optax's passes on all arguments but its own, and wants them taken.
        def value_fn(params: PyTree, weight: Any = 0, obj_fn: Any = 0, grad_fn: Any = 0) -> Any:
            return calling.value_fn(at)(read(params))

        offered = {
            "value": result.loss,
            "weight": result.weight,
            "grad": grads,
            # As pytrees, since the optimizer's `update` may be jitted.
            "value_fn": Partial(value_fn),
            "obj_fn": Partial(value_fn),
            "grad_fn": Partial(lambda params, _: tables.as_rows(listed, at(read(params)).grads)),
        }

        def update(old: Trained) -> Trained:
            params = calling.map_trained(lambda p: overwritten(p, result.params), old[0])
            updates, new = calling.update(self.optimizer, grads, old[1], params, offered)
            return apply_updates(params, updates), new

        old, go = (params, state.opt_state), verdict.counts
        params, opt_state = updated_or_skipped(verdict, update, old, sparse=bool(listed))
        written = select(go, result.state, picked(joined, result.state))
        model_state, moved = bound.parted(overwritten(joined, written))
        rate = learning_rate_of(opt_state)
        info = StepInfo(result.loss, result.weight, result.metrics, stats, ~go, scale, rate)
        params = rejoined(params, state.params)
        new = {"params": params, "model_state": model_state, "opt_state": opt_state}
        return placed_like(state._replace(step=increment(state.step), **new), state), info, moved

    def plan(self, split: Split, state: TrainState, batch: Batch, extra: Any) -> Plan:
        loss_fn, bound, params, batch, _, read = self._problem(split, state, batch, extra)
        shared = read(calling.trained(params)), bound.joined(state.model_state)
        if not split.scope.partial:
            fn, args = whole_gradient(loss_fn, split, *shared, batch)
            return fn.plan(*args)
        size = -(-batch_size(batch) // (split.devices.size * split.micro_batches))
        fn, args = whole_gradient(loss_fn, Split(), *shared, map_rows(lambda x: x[:size], batch))
        plan, count = fn.plan(*args), split.micro_batches
        return dataclasses.replace(plan, micro_batches=count, whole_memory=plan.memory * count)

    def lazy_tables(self, state: TrainState, batch: Batch) -> set[str]:
        """Returns the paths of the tables whose untouched rows a step leaves out of date."""
        if self.sparse is None or not (lazy := lazy_leaves(state.opt_state)):
            return set()
        return lazy.keys() & tables.listed_names(self.sparse, calling.trained(state.params), batch)

    def _problem(self, split: Split, state: TrainState, batch: Batch, extra: Any) -> _Problem:
        params = thawed_as_begun(self.trainable, state.frozen, state.params)
        every = calling.trained(state.params)
        lazy, listed = lazy_leaves(state.opt_state), self._tables(every, batch, split.devices)
        trained = dict(named_leaves(calling.trained(params), ""))
        listed = {name: table for name, table in listed.items() if name in trained}
        bound = Bound(self.loss_fn, extra, self.dtype)

        def loss_fn(params: PyTree, *args: Any) -> Any:
            return bound.loss_fn(tables.for_loss(listed, rejoined(params, every)), *args)

        key = None if state.key is None else jax.random.fold_in(state.key, state.step)
        scaled = precision.steeper(scale_of(state.opt_state), loss_fn)
        batch = keyed(batch, key, split)
        read = functools.partial(tables.read, listed, lazy=lazy)
        return _Problem(scaled, bound, params, batch, listed, read)

    def _tables(self, params: PyTree, batch: Batch, devices: Devices) -> dict[str, tables.Table]:
        if self.sparse is None:
            return {}
        padded = pad(batch, 1)
        example = None if batch.mask is None else filler(padded, devices)
        return tables.find_tables(self.sparse, params, fill(padded, example), devices)
