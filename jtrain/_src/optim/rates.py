"""Finding the learning rate in an optimizer's state."""

import re
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import optax

from jtrain._src.core.tree import PyTree, by_path, instance_of
from jtrain._src.optim.momentum import ScheduledMomentumState

_INJECTED: Any = optax.InjectStatefulHyperparamsState | optax.InjectHyperparamsState
_SEARCHED: Any = optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState


def learning_rate_of(opt_state: optax.OptState) -> PyTree:
    """Returns the rate of the latest update, a dict if there are several, or None."""
    found = {
        re.sub("/inner_states?(?=/|$)", "", path).strip("/"): rate
        for path, rate in _rates(opt_state, "")
        if rate is not None and jnp.ndim(rate) == 0
    }
    return found if len(found) > 1 else next(iter(found.values()), None)


def _rates(opt_state: optax.OptState, root: str) -> Iterator[tuple[str, Any]]:
    holders = instance_of(_INJECTED | _SEARCHED | ScheduledMomentumState)
    for name, state in by_path(opt_state, holders):
        path = f"{root}/{name}".rstrip("/")
        if isinstance(state, ScheduledMomentumState):
            yield path, state.lr.value
        elif isinstance(state, _SEARCHED):
            yield path, state.learning_rate
        elif isinstance(state, _INJECTED):
            # An inner rate comes first, since `set_hyperparams` may have overruled this one.
            inner = list(_rates(state.inner_state, path))
            yield from inner or [(path, state.hyperparams.get("learning_rate"))]
