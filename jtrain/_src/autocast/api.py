"""`autocast`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jtrain._src.autocast.narrowing import Narrowing

P = ParamSpec("P")
R = TypeVar("R")


def autocast(fn: Callable[P, R], dtype: DTypeLike) -> Callable[P, R]:
    """Returns `fn` with its matrix products and convolutions in `dtype`.

    Products take their operands in `dtype`, forward and backward, also inside loops, branches,
    checkpoints and custom derivative rules. What passes from one product to the next is kept in
    `dtype` too. All other operations run as they were written, and arguments, results and
    gradients keep their dtypes. A product with `precision="highest"` is left alone, as is the
    inner product of two vectors.

    Args:
      fn: a function that `jit` could trace. Its arguments and results need not all be arrays.
      dtype: a float type, such as `jnp.bfloat16`.

    Returns:
      A function like `fn`. It traces `fn` at every call, so use it under `jit` in a loop.

    Raises:
      TypeError: if `fn` cannot be called, or `dtype` is no real float type.

    Examples:
      >>> def year(w, x):
      ...     return 2000 + x @ w
      >>> x = jnp.array([[1.0, 0.0], [1.001, 1.0]])
      >>> jt.autocast(year, jnp.bfloat16)(jnp.ones(2), x).tolist()
      [2001.0, 2002.0]

    References:
      - Micikevicius et al., Mixed Precision Training, 2018.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}. Write autocast(fn, dtype).")
    narrow = float_dtype(dtype, "dtype")

    @functools.wraps(fn, updated=())
    def narrowed(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = jax.tree.flatten((args, kwargs), _is_variable)
        variables = {id(leaf): leaf for leaf in leaves if _is_variable(leaf)}

        # `fn` closes over its arguments, so that those which are no arrays stay as they are.
        def run() -> tuple[R, dict[int, Any]]:
            # flax lets a variable change only in the trace that made it.
            copies = jax.tree.map(lambda leaf: leaf, variables)
            own = [copies[id(x)] if _is_variable(x) else _for_jax(x) for x in leaves]
            args, kwargs = jax.tree.unflatten(structure, own)
            result = fn(*args, **kwargs)
            return result, {key: copy.get_raw_value() for key, copy in copies.items()}

        result, values = Narrowing(narrow).call(run)
        for key, variable in variables.items():
            old, new = (jax.tree.leaves(x) for x in (variable.get_raw_value(), values[key]))
            if list(map(id, old)) != list(map(id, new)):
                variable.set_raw_value(values[key])
        return result

    return narrowed


def float_dtype(dtype: Any, name: str) -> np.dtype:
    """Returns the real float type that JAX uses for `dtype`, or raises."""
    try:
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"{name} must be a float type, such as jnp.bfloat16, got {dtype!r}.")


def _is_variable(node: Any) -> bool:
    """Says whether a node is a variable of flax NNX, which a call may change in place."""
    return hasattr(type(node), "set_raw_value")


def _for_jax(leaf: Any) -> Any:
    """NumPy would multiply two of its own arrays unseen."""
    is_floats = isinstance(leaf, np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.asarray(leaf) if is_floats else leaf
