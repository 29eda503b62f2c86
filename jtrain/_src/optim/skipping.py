"""Whether a step counts, and what a step that does not count leaves behind."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jtrain._src.core.spaces import on_device
from jtrain._src.core.tree import PyTree, find, replace, select
from jtrain._src.cpu.skipping import when
from jtrain._src.optim.loss_scale import LossScaleState, adjusted

Trained: TypeAlias = tuple[PyTree, optax.OptState]


class Verdict(NamedTuple):
    """What a step's loss and gradient mean for the run.

    Attributes:
      counts: whether the batch has weight, and both are finite.
      overflowed: whether the gradient alone is not finite, so that the loss scale may be too large.
      norm: the norm of the true gradient.
    """

    counts: jax.Array
    overflowed: jax.Array
    norm: jax.Array

    @classmethod
    def of(cls, loss: jax.Array, weight: jax.Array, norm: jax.Array) -> "Verdict":
        sound, finite = jnp.isfinite(loss) & (weight != 0), jnp.isfinite(norm)
        return cls(sound & finite, sound & ~finite, norm)


def updated_or_skipped(
    verdict: Verdict, update: Callable[[Trained], Trained], old: Trained, *, sparse: bool
) -> Trained:
    """Returns `update(old)` if the step counts. If not, only a loss scale may change.

    `update` has true gradients, so it sees a loss scale of one.
    """
    scales = find(old[1], LossScaleState)

    def without_scale(name: str, state: LossScaleState) -> LossScaleState:
        return state._replace(loss_scale=jnp.ones_like(state.loss_scale))

    def with_next_scale(name: str, state: LossScaleState) -> LossScaleState:
        return adjusted(scales[name], *verdict)._replace(inner_state=state.inner_state)

    old = on_device((old[0], replace(old[1], LossScaleState, without_scale)))
    # A select fuses into a dense update, but would copy a table that is barely touched.
    go = verdict.counts
    params, opt_state = when(go, update, old) if sparse else select(go, update(old), old)
    return params, replace(opt_state, LossScaleState, with_next_scale)
