"""A conditional that copies nothing."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.collectives import varying, varying_axes
from jtrain._src.core.jaxprs import hoist
from jtrain._src.core.tree import cast_like

T = TypeVar("T")


def when(condition: jax.Array, fn: Callable[[T], T], value: T) -> T:
    """Returns `fn(value)` in the dtypes of `value` if `condition` holds, and else `value`.

    On the CPU, `lax.cond` and `jnp.where` copy large arrays that `fn` barely touches, or does not
    run on. A loop of zero or one turn works in place.
    """
    value = cast_like(value, value)
    pure, closed_over = hoist(lambda x: cast_like(fn(x), x), value)
    if axes := varying_axes((condition, closed_over, value)):
        condition, value = varying((condition, value), axes)
        pure, closed_over = hoist(lambda x: varying(cast_like(fn(x), x), axes), value)
    return _loop(pure, condition, closed_over, value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(pure: Callable[..., Any], condition: jax.Array, closed_over: Any, value: Any) -> Any:
    def turn(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        return jnp.logical_not(carry[0]), pure(closed_over, carry[1])

    return lax.platform_dependent(
        cpu=lambda: lax.while_loop(lambda carry: carry[0], turn, (condition, value))[1],
        default=lambda: _branch(pure, condition, closed_over, value),
    )


def _branch(pure: Callable[..., Any], condition: jax.Array, closed_over: Any, value: Any) -> Any:
    return lax.cond(condition, pure, lambda _, x: x, closed_over, value)


@_loop.defjvp
def _loop_jvp(pure: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    # A while loop has no reverse-mode derivative.
    return jax.jvp(functools.partial(_branch, pure, primals[0]), primals[1:], tangents[1:])
