"""One model state from those of devices that each saw a share of the batch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.collectives import AxisName, varying
from jtrain._src.core.tree import (
    PyTree,
    divide,
    is_float,
    is_key,
    structure_of,
    widen,
)


def change(old: PyTree, new: PyTree, examples: jax.Array) -> list[Any]:
    """Returns this device's weighted change of each float, to be summed over devices.

    Averaging changes, not values, keeps a value that did not change exactly as it was.
    """

    def weighted(old: Any, new: jax.Array) -> jax.Array:
        return jnp.where(examples > 0, examples * (widen(new) - _base(old)), 0)

    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return [weighted(old, new) if is_float(old) else None for old, new in pairs]


def averaged(old: PyTree, new: PyTree, changes: Any, examples: jax.Array, axis: AxisName) -> PyTree:
    """Gives all devices one state: the mean of floats, and the largest of what has no mean."""

    def agree(old: Any, new: jax.Array, change: Any) -> jax.Array:
        if is_float(old):
            mean = _base(old) + divide(change, examples)
            return jnp.where(examples > 0, mean, old).astype(new.dtype)
        if is_key(new):
            data = lax.pmax(jax.random.key_data(new), axis)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
        return lax.pmax(varying(new, axis), axis)

    leaves = map(agree, jax.tree.leaves(old), jax.tree.leaves(new), changes)
    return structure_of(old).unflatten(leaves)


def _base(old: Any) -> jax.Array:
    return jnp.where(jnp.isfinite(old), widen(old), 0)
