"""Running a loss in a narrower dtype than the parameters', and scaling its gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jtrain._src.autocast.api import autocast, float_dtype
from jtrain._src.core.batch import Loss
from jtrain._src.core.tree import find, replace, widen
from jtrain._src.optim.loss_scale import LossScaleState, adjusted
from jtrain._src.train.call import LossFn
from jtrain._src.train.objective import as_loss


def checked_dtype(dtype: Any) -> Any:
    return None if dtype is None else float_dtype(dtype, "compute_dtype")


def computing_in(dtype: Any, fn: LossFn) -> LossFn:
    return fn if dtype is None else autocast(fn, dtype)


def scale_of(opt_state: optax.OptState) -> jax.Array | None:
    """Returns the loss scale, if an optimizer has one."""
    outer = list(find(opt_state, LossScaleState).values())
    if len(outer) > 1 or any(find(state.inner_state, LossScaleState) for state in outer):
        raise ValueError(
            "The optimizer holds dynamic_loss_scale twice, but a loss has one scale. Wrap the "
            "whole optimizer in it, once."
        )
    return outer[0].loss_scale if outer else None


def steeper(scale: jax.Array | None, loss_fn: LossFn) -> LossFn:
    """Returns a loss with the same values, whose derivative is `scale` times as large."""

    def scaled(*args: Any) -> Loss:
        loss = as_loss(loss_fn(*args))
        return loss._replace(values=_steeper(widen(loss.values), scale))

    return loss_fn if scale is None else scaled


@jax.custom_jvp
def _steeper(x: jax.Array, scale: Any) -> jax.Array:
    return x


_steeper.defjvp(lambda primals, tangents: (primals[0], tangents[0] * primals[1]))


def without_scale(opt_state: optax.OptState) -> optax.OptState:
    """Returns the state for an update with true gradients."""
    return _each(opt_state, lambda _, s: s._replace(loss_scale=jnp.ones_like(s.loss_scale)))


def with_scale(
    new: optax.OptState,
    old: optax.OptState,
    good: jax.Array,
    overflowed: jax.Array,
    norm: jax.Array,
) -> optax.OptState:
    """Gives the updated state the scale that follows from the old one and this step."""
    before = find(old, LossScaleState)

    def follow(name: str, state: LossScaleState) -> LossScaleState:
        scaled = adjusted(before[name], good, overflowed, norm)
        return scaled._replace(inner_state=state.inner_state)

    return _each(new, follow)


def _each(opt_state: optax.OptState, fn: Callable[[str, LossScaleState], Any]) -> optax.OptState:
    return replace(opt_state, LossScaleState, fn)
