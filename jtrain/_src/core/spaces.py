"""Arrays in the host's memory. An operation takes all of its operands from one memory."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jtrain._src.core.extend import Primitive, mlir

T = TypeVar("T")
_DEVICE, _HOST = jax.memory.Space.Device, jax.memory.Space.Host


def is_host(aval: Any) -> bool:
    return getattr(aval, "memory_space", None) == _HOST


def memory_kind(aval: Any) -> str | None:
    """Returns the `memory_kind` for a sharding of arrays of this type."""
    return "pinned_host" if is_host(aval) else None


def moved(x: Any, aval: Any) -> Any:
    """Returns an array in the memory that a type names."""
    if is_host(jax.typeof(x)) == is_host(aval):
        return x
    return jax.device_put(x, _HOST if is_host(aval) else _DEVICE)


def on_device(tree: T) -> T:
    return jax.tree.map(lambda x: moved(x, None), tree)


def placed_like(tree: T, like: T) -> T:
    return jax.tree.map(lambda x, other: moved(x, jax.typeof(other)), tree, like)


def host_zero(dtype: Any) -> jax.Array:
    """Returns a zero that is typed as the host's, to spread into a buffer that a loop will fill.

    XLA makes such a buffer on the host. One that was moved there would exist on the device first.
    """
    return _zero_p.bind(dtype=dtype)


_zero_p = Primitive("jtrain_host_zero")
_zero_p.def_impl(lambda *, dtype: jax.device_put(jnp.zeros((), dtype), _HOST))
_zero_p.def_abstract_eval(lambda *, dtype: jax.core.ShapedArray((), dtype, memory_space=_HOST))
mlir.register_lowering(
    _zero_p, mlir.lower_fun(lambda *, dtype: jnp.zeros((), dtype), multiple_results=False)
)
