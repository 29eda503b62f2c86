"""One step of training, written as if one device held the whole batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jtrain._src.core.batch import Batch, batch_size, map_rows, pad
from jtrain._src.core.scalars import increment
from jtrain._src.core.spaces import on_device, placed_like
from jtrain._src.core.tree import PyTree, named_leaves, overwritten, picked, select, structure_of
from jtrain._src.cpu.skipping import when
from jtrain._src.microbatch.plan import Plan
from jtrain._src.microbatch.run import Devices
from jtrain._src.optim.loss_scale import unscaled
from jtrain._src.optim.rates import learning_rate_of
from jtrain._src.optim.settle import lazy_leaves
from jtrain._src.optim.updates import apply_updates
from jtrain._src.sparse import rows, tables
from jtrain._src.stats import grad_stats
from jtrain._src.train import optimizers, precision
from jtrain._src.train.accumulate import Accumulated, accumulate, whole_gradient
from jtrain._src.train.call import LossFn
from jtrain._src.train.extra import Bound
from jtrain._src.train.frozen import rejoined, thawed_as_begun
from jtrain._src.train.info import StepInfo
from jtrain._src.train.padding import fill, filler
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
        scale = precision.scale_of(state.opt_state)

        @jax.jit  # An optimizer that asks for more values gets the same program again.
        def at(params: PyTree) -> Accumulated:
            result = accumulate(loss_fn, split, params, joined, batch)
            return result if scale is None else result._replace(grads=unscaled(result.grads, scale))

        result = at(read(optimizers.trained(params)))
        grads = tables.as_rows(listed, result.grads)
        stats = grad_stats(grads)
        norm = stats.norm
        finite, weighted = jnp.isfinite(norm), result.weight != 0
        go = jnp.isfinite(result.loss) & finite & weighted
        if self.measure:
            stats = jax.tree.map(self.measure, grads, is_leaf=rows.is_rows)

        def value_fn(params: PyTree) -> jax.Array:
            return optimizers.value_fn(at)(read(params))

        offered = {
            "value": result.loss,
            "weight": result.weight,
            "grad": grads,
            # As pytrees, since the optimizer's `update` may be jitted.
            "value_fn": Partial(value_fn),
            "obj_fn": Partial(value_fn),
            "grad_fn": Partial(lambda params, _: tables.as_rows(listed, at(read(params)).grads)),
        }

        def update(old: tuple[PyTree, optax.OptState]) -> tuple[PyTree, optax.OptState]:
            params = optimizers.map_trained(lambda p: overwritten(p, result.params), old[0])
            try:
                updates, new = optimizers.update(self.optimizer, grads, old[1], params, offered)
            except (TypeError, ValueError, AttributeError, IndexError):
                self._check_made_for(*old)
                raise
            return apply_updates(params, updates), new

        # A select fuses into a dense update, but would copy a table that is barely touched.
        old = on_device((params, precision.without_scale(state.opt_state)))
        params, opt_state = when(go, update, old) if listed else select(go, update(old), old)
        # The loss is not scaled, so if it is not finite, the scale is not to blame.
        overflowed = weighted & ~finite & jnp.isfinite(result.loss)
        opt_state = precision.with_scale(opt_state, state.opt_state, go, overflowed, norm)
        written = select(go, result.state, picked(joined, result.state))
        model_state, moved = bound.parted(overwritten(joined, written))
        rate = learning_rate_of(opt_state)
        info = StepInfo(result.loss, result.weight, result.metrics, stats, ~go, scale, rate)
        params = rejoined(params, state.params)
        new = {"params": params, "model_state": model_state, "opt_state": opt_state}
        return placed_like(state._replace(step=increment(state.step), **new), state), info, moved

    def plan(self, split: Split, state: TrainState, batch: Batch, extra: Any) -> Plan:
        loss_fn, bound, params, batch, _, read = self._problem(split, state, batch, extra)
        shared = read(optimizers.trained(params)), bound.joined(state.model_state)
        if not split.shows_pieces:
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
        return lazy.keys() & self._tables(optimizers.trained(state.params), batch, Devices())

    def _problem(self, split: Split, state: TrainState, batch: Batch, extra: Any) -> _Problem:
        params = thawed_as_begun(self.trainable, state.frozen, state.params)
        every = optimizers.trained(state.params)
        lazy, listed = lazy_leaves(state.opt_state), self._tables(every, batch, split.devices)
        trained = dict(named_leaves(optimizers.trained(params), ""))
        listed = {name: table for name, table in listed.items() if name in trained}
        bound = Bound(self.loss_fn, extra, self.dtype)

        def loss_fn(params: PyTree, *args: Any) -> Any:
            return bound.loss_fn(tables.for_loss(listed, rejoined(params, every)), *args)

        key = None if state.key is None else jax.random.fold_in(state.key, state.step)
        scaled = precision.steeper(precision.scale_of(state.opt_state), loss_fn)
        batch = keyed(batch, key, split)
        read = functools.partial(tables.read, listed, lazy=lazy)
        return _Problem(scaled, bound, params, batch, listed, read)

    def _tables(self, params: PyTree, batch: Batch, devices: Devices) -> dict[str, tables.Table]:
        if self.sparse is None:
            return {}
        padded = pad(batch, max(batch_size(batch), 1))
        example = None if batch.mask is None else filler(padded, devices)
        return tables.find_tables(self.sparse, params, fill(padded, example), devices)

    def _check_made_for(self, params: PyTree, opt_state: optax.OptState) -> None:
        if structure_of(jax.eval_shape(self.optimizer.init, params)) != structure_of(opt_state):
            raise ValueError(
                "train_state.opt_state was made for other parameters or another optimizer. Give "
                "train_init and make_train_step the same optimizer and the same trainable."
            )
