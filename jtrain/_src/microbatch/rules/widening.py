"""Makes a piece's share of a total in the total's own dtype, which is at least float32.

A share can be far larger than the total, so rounding it to a narrow dtype could lose every digit
of the total, or overflow. The total is rounded once, when it is complete.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.microbatch.cuts import carrier
from jtrain._src.microbatch.graph import Op

# These take narrow operands at full speed, and can give a wide result.
_PRODUCTS = {"dot_general", "conv_general_dilated", "jtrain_conv", "ragged_dot_general"}
_UPDATES = {
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
    "scatter-max": lax.max,
    "scatter-min": lax.min,
}


def widened(op: Op, args: tuple[Any, ...]) -> tuple[Op, tuple[Any, ...]]:
    """Returns an operation and operands that give the same results, in their carriers' dtypes."""
    dtype = op.outputs[0].dtype
    wide = carrier(dtype)
    if op.name in _PRODUCTS:
        # Rows are masked with zero, which a dtype of scales such as float8_e8m0fnu lacks.
        if not all(np.zeros((), x.dtype) == 0 for x in args):
            args = tuple(map(carried, args))
        return (op if wide == dtype else _with(op, preferred_element_type=wide)), args
    args = tuple(map(carried, args))
    if wide == dtype:
        return op, args
    if op.name in _UPDATES:
        scalar = jax.ShapeDtypeStruct((), wide)
        update = jax.make_jaxpr(_UPDATES[op.name])(scalar, scalar)
        return _with(op, update_jaxpr=update.jaxpr, update_consts=()), args
    if op.name == "convert_element_type":
        return _with(op, new_dtype=wide), args
    if op.params.get("out_dtype"):
        return _with(op, out_dtype=wide), args
    return op, args


def carried(x: Any) -> Any:
    """Returns an array in the dtype of its carrier."""
    wide = carrier(jnp.result_type(x))
    return x if wide == jnp.result_type(x) else lax.convert_element_type(x, wide)


def _with(op: Op, **params: Any) -> Op:
    return dataclasses.replace(op, eqn=op.eqn.replace(params=op.params | params))
