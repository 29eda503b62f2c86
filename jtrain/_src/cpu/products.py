"""Products of bfloat16 with a float32 result, which the CPU cannot run in every layout.

Before jax 0.12, XLA folds a later transpose into such a product, and then has no kernel for it.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def in_own_layout(result: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
    """Returns the result of a matrix product, behind a step that XLA moves no transpose past."""
    mixed = result.dtype == jnp.float32 and any(
        jnp.result_type(x) == jnp.bfloat16 for x in operands
    )
    if not mixed or jax.__version_info__ >= (0, 12):
        return result
    # This rounds nothing. A GPU would write the result out for it.
    to_float32 = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=23)
    return lax.platform_dependent(result, cpu=to_float32, default=lambda x: x)
