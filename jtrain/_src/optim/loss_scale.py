"""Dynamic loss scaling, for gradients that are computed in float16."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jtrain._src.core.checks import check_int, check_number
from jtrain._src.core.scalars import counter, increment
from jtrain._src.core.tree import PyTree, find, is_float, select
from jtrain._src.optim.clip import scaled
from jtrain._src.sparse import rows
from jtrain._src.stats import grad_norm

# The scale stays within these powers of two, however long a run of good or of bad steps is.
_LEAST, _MOST = 2.0**-24, 2.0**64
# The scale to begin with, by default. float16 ends just below twice this.
_USUAL = 2.0**15


class LossScaleState(NamedTuple):
    """The state of `dynamic_loss_scale`.

    Attributes:
      loss_scale: what to multiply the next loss by.
      good_steps: the finite gradients since the scale last changed.
      overflows: the gradients that were not finite.
      growth_interval: as given to `dynamic_loss_scale`.
      growth_factor: its `factor`.
      inner_state: the wrapped optimizer's state.
    """

    loss_scale: jax.Array
    good_steps: jax.Array
    overflows: jax.Array
    growth_interval: jax.Array
    growth_factor: jax.Array
    inner_state: optax.OptState


def dynamic_loss_scale(
    inner: optax.GradientTransformation,
    *,
    initial: float = _USUAL,
    growth_interval: int = 2000,
    factor: float = 2.0,
) -> optax.GradientTransformationExtraArgs:
    """Keeps small float16 gradients from underflowing, by the largest loss scale that is safe.

    The step finds the scale in the optimizer's state, multiplies the loss by it, and divides the
    gradient again, so every part of a chain sees true gradients. A gradient that is not finite
    skips the step and lowers the scale, unless the loss is not finite either. A scale that has been
    lowered until the scaled gradient's norm is below one grows back without waiting.

    In a loop of your own, multiply the loss by `state.loss_scale`, make this the outermost
    transformation, and give `update` the gradient as it comes.

    Args:
      inner: any optax optimizer.
      initial: the first scale.
      growth_interval: after so many finite gradients in a row, the scale grows.
      factor: what the scale is multiplied or divided by. A power of two costs no digits.

    Returns:
      A transformation. `optax.tree.get(opt_state, "loss_scale")` reads its scale.

    Raises:
      ValueError: if `initial` is not positive, or `factor` is below 1.

    Examples:
      >>> optimizer = jt.dynamic_loss_scale(optax.sgd(1.0), initial=8.0)
      >>> update, state = optimizer.update(jnp.array(24.0), optimizer.init(0.0))
      >>> float(update), float(optimizer.update(jnp.array(jnp.inf), state)[1].loss_scale)
      (-3.0, 4.0)

    References:
      - Micikevicius et al., Mixed Precision Training, 2018.
    """
    check_number("initial", initial, _LEAST, _MOST)
    check_number("factor", factor, 1, _MOST)
    if not isinstance(growth_interval, jax.Array):  # As `optax.inject_hyperparams` passes it.
        check_int("growth_interval", growth_interval)
    inner = optax.with_extra_args_support(inner)

    def init(params: PyTree) -> LossScaleState:
        growth = jnp.array(growth_interval, jnp.int32), jnp.array(factor, jnp.float32)
        scale = jnp.array(initial, jnp.float32)
        return LossScaleState(scale, counter(), counter(), *growth, inner.init(params))

    def update(
        updates: PyTree, state: LossScaleState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, LossScaleState]:
        grads = unscaled(updates, state.loss_scale)
        finite = jnp.isfinite(norm := grad_norm(grads))
        updates, moved = inner.update(grads, state.inner_state, params, **extra)
        updates = jax.tree.map(lambda x: _or_nothing(finite, x), updates, is_leaf=rows.is_rows)
        moved = select(finite, moved, state.inner_state)
        return updates, adjusted(state, finite, ~finite, norm)._replace(inner_state=moved)

    return optax.GradientTransformationExtraArgs(init, update)


def scale_of(opt_state: optax.OptState) -> jax.Array | None:
    """Returns the loss scale, if an optimizer has one."""
    outer = list(find(opt_state, LossScaleState).values())
    if len(outer) > 1 or any(find(state.inner_state, LossScaleState) for state in outer):
        raise ValueError(
            "The optimizer holds dynamic_loss_scale twice, but a loss has one scale. Wrap the "
            "whole optimizer in it, once."
        )
    return outer[0].loss_scale if outer else None


def unscaled(grads: PyTree, scale: jax.Array) -> PyTree:
    leaves, structure = rows.flatten(grads, "grads")
    return structure.unflatten([scaled(leaf, 1 / scale.astype(float)) for leaf in leaves])


def adjusted(
    state: LossScaleState, good: jax.Array, overflowed: jax.Array, norm: jax.Array
) -> LossScaleState:
    """Counts a gradient of this true norm. One that is neither good nor overflowed does nothing.

    Bad examples make gradients NaN at any scale. If they come more often than the scale grows, they
    would drive it to nothing. So a lowered scale grows back at once while gradients are tiny at it.
    """
    steps, scale = increment(state.good_steps, good), state.loss_scale
    too_low = (state.overflows > 0) & (scale < _USUAL) & (norm * scale < 1)
    grows = good & (too_low | (steps >= state.growth_interval))
    scale = jnp.where(grows, jnp.minimum(scale * state.growth_factor, _MOST), scale)
    return state._replace(
        loss_scale=jnp.where(overflowed, jnp.maximum(scale / state.growth_factor, _LEAST), scale),
        good_steps=jnp.where(grows | overflowed, 0, steps),
        overflows=increment(state.overflows, overflowed),
    )


def _or_nothing(keep: jax.Array, update: Any) -> Any:
    if not rows.is_rows(update):
        return jnp.where(keep, update, 0) if is_float(update) else update
    decay = None if update._decay is None else jnp.where(keep, update._decay, 0)
    return dataclasses.replace(update, values=jnp.where(keep, update.values, 0), _decay=decay)
