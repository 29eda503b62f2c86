"""Recognises constants that only count, as `np.arange(n)` does, so that they are not data."""

from typing import Any

import jax
import numpy as np
from jax import lax

# A larger constant is not fetched from its device to be looked at.
_LARGEST = 2**24


def steps_of(constant: Any) -> tuple[int, ...] | None:
    """Returns the step along each axis, if known integers start at zero and rise evenly.

    Flags count if all are false, as those are that mark the negative ones among such indices.
    """
    if isinstance(constant, jax.core.Tracer) or not isinstance(constant, np.ndarray | jax.Array):
        return None
    flags = constant.dtype == np.bool_
    if not (flags or jax.dtypes.issubdtype(constant.dtype, np.integer)):
        return None
    spread = isinstance(constant, jax.Array) and len(constant.sharding.device_set) > 1
    if spread or not 1 < constant.size <= _LARGEST:
        return None
    x = np.asarray(constant)
    if x.flat[0] or (flags and x.any()):
        return None
    steps = []
    for axis in range(x.ndim):
        rises = np.diff(x.astype(np.int64), axis=axis)
        steps.append(int(rises.flat[0]) if rises.size else 0)
        if steps[-1] < 0 or (rises != steps[-1]).any():
            return None
    return tuple(steps)


def progression(steps: tuple[int, ...], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Returns the array that starts at zero and has these steps."""
    total = lax.full(shape, 0, dtype)
    for axis in np.flatnonzero(steps).tolist():
        total += lax.broadcasted_iota(dtype, shape, axis) * np.array(steps[axis], dtype)
    return total
