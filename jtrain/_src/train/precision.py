"""Running a loss in a narrower dtype than the parameters', and scaling its gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jtrain._src.core.batch import Batch, Loss
from jtrain._src.core.tree import PyTree, dtype_of, find, instance_of, replace, widen
from jtrain._src.optim.loss_scale import LossScaleState, adjusted
from jtrain._src.sparse.lookup import ListedRows
from jtrain._src.train.call import LossFn
from jtrain._src.train.objective import as_loss


def checked_dtype(dtype: Any) -> Any:
    try:
        if dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"compute_dtype must be a float type, such as jnp.bfloat16, got {dtype!r}.")


def computing_in(dtype: Any, fn: LossFn) -> LossFn:
    """Returns `fn` with the real floats of its parameters and its data cast."""

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, ListedRows):
            return leaf.astype(dtype)
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(dtype_of(leaf), jnp.floating) else leaf

    def narrow(params: PyTree, state: PyTree, batch: Batch, *extra: PyTree) -> Any:
        low, data = jax.tree.map(cast, (params, batch.data), is_leaf=instance_of(ListedRows))
        result = fn(low, state, batch._replace(data=data), *extra)
        if not isinstance(result, Loss) or result.params is None:
            return result
        return result._replace(
            params=jax.tree.map(kept, result.params, low, params, is_leaf=_is_none)
        )

    def kept(written: Any, low: Any, stored: Any) -> Any:
        """An element that the loss did not change keeps the digits that it never saw."""
        return (
            None
            if written is None
            else jnp.where(written == low, stored, written.astype(stored.dtype))
        )

    return fn if dtype is None else narrow


def _is_none(node: Any) -> bool:
    return node is None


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
