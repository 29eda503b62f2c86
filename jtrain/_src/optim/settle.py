"""Bringing the lazy tables of an optimizer state up to date."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jtrain._src.core.tree import PyTree, cast_like, find, named_leaves, replace, structure_of
from jtrain._src.optim.trainer import MomentumSGDState
from jtrain._src.sparse import lazy as lazy_rows
from jtrain._src.sparse.lazy import Backlog, RowBacklog
from jtrain._src.sparse.stale import as_stored, as_unsettled


def settle(params: PyTree, opt_state: optax.OptState) -> tuple[PyTree, optax.OptState]:
    """Applies the weight decay and momentum that the untouched rows of lazy tables have skipped.

    This reads and writes every table once. It changes no later result, and does nothing without
    `momentum_sgd(lazy=True)`.

    Args:
      params: the parameters, as the step returned them.
      opt_state: the optimizer's state from the same step.

    Returns:
      The parameters with their true values, and the state that goes with them.

    Raises:
      ValueError: if `opt_state` was made for other parameters.

    Examples:
      >>> trainer, table = jt.momentum_sgd(weight_decay=0.5, lazy=True), jnp.ones(2)
      >>> grad = jt.Rows(jnp.array([0]), jnp.zeros(1), 2)
      >>> update, state = trainer.update(grad, trainer.init(table), table)
      >>> table = jt.apply_updates(table, update)
      >>> table.round(3).tolist(), jt.settle(table, state)[0].round(3).tolist()
      ([0.5, 1.0], [0.5, 0.5])

    References:
      - Carpenter, Lazy Sparse Stochastic Gradient Descent for Regularized Multinomial Logistic
        Regression, 2008.
    """
    params, unsettled = as_stored(params)
    leaves = dict(named_leaves(params, ""))

    def catch_up(name: str, state: MomentumSGDState) -> MomentumSGDState:
        if state.ledger is None:
            return state
        own = {}
        for path, velocity in named_leaves(state.motion.velocity, ""):
            if np.shape(leaves.get(path, ())) != velocity.shape or path not in leaves:
                raise ValueError(
                    f"opt_state expects params{path} of shape {velocity.shape}. Pass the "
                    "parameters that it was made for."
                )
            own[path] = leaves[path]
        own, state = _each_replica(_settled, state, (own, state))
        leaves.update(own)
        unsettled.difference_update(own)
        return state

    opt_state = replace(opt_state, MomentumSGDState, catch_up)
    return as_unsettled(structure_of(params).unflatten(leaves.values()), unsettled), opt_state


@jax.jit
def _settled(both: tuple[dict[str, Any], Any]) -> tuple[dict[str, Any], MomentumSGDState]:
    params, state = both
    backlog, velocities, settled = state.ledger, dict(named_leaves(state.motion.velocity, "")), {}
    for path, behind in find(backlog.accounts, RowBacklog).items():
        stored = params[path], velocities[path]
        if jnp.issubdtype(stored[1].dtype, jnp.inexact):
            factors = lazy_rows.pending(backlog, behind)
            stored = cast_like(lazy_rows.catch_up(factors, *stored), stored)
        settled[path], velocities[path] = stored
    velocity = structure_of(state.motion.velocity).unflatten(velocities.values())
    accounts = replace(
        backlog.accounts, RowBacklog, lambda _, old: lazy_rows.caught_up(old, backlog.clock)
    )
    return settled, state._replace(
        motion=state.motion._replace(velocity=velocity), ledger=backlog._replace(accounts=accounts)
    )


def lazy_leaves(opt_state: optax.OptState) -> dict[str, tuple[Backlog, RowBacklog, jax.Array]]:
    """Returns the trainer's backlog, and each lazy parameter's own with its velocity."""
    leaves = {}
    for state in find(opt_state, MomentumSGDState).values():
        if state.ledger is not None:
            velocities = dict(named_leaves(state.motion.velocity, ""))
            for path, behind in find(state.ledger.accounts, RowBacklog).items():
                leaves[path] = state.ledger, behind, velocities[path]
    return leaves


def forget_velocity(state: MomentumSGDState) -> MomentumSGDState:
    """Restarts a lazy trainer. Rows keep the drift that they have skipped, and lose the rest."""
    return state._replace(ledger=_each_replica(_spent, state, state.ledger))


@jax.jit
def _spent(backlog: Backlog) -> Backlog:
    return lazy_rows.consolidate(backlog, velocity_kept=0.0)


def _each_replica(fn: Callable[[Any], Any], state: MomentumSGDState, tree: PyTree) -> PyTree:
    """Returns `fn(tree)` placed as `tree`; for each replica, if `state` is stacked for pmap."""
    for _ in range(np.ndim(state.skipped)):
        fn = jax.vmap(fn)

    def place(new: jax.Array, old: Any) -> jax.Array:
        placed = not isinstance(old, jax.core.Tracer) and getattr(old, "committed", False)
        return jax.device_put(new, old.sharding) if placed else new

    return jax.tree.map(place, fn(tree), tree)
