"""Calling any optax optimizer, with the extra arguments that it takes."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jtrain._src.core.tree import PyTree, find
from jtrain._src.sparse import rows
from jtrain._src.train.call import floats_of


def check_optimizer(optimizer: Any) -> None:
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        raise TypeError(
            f"optimizer must have init and update, as jtrain.momentum_sgd() has, got {optimizer!r}."
        )


def trained(params: PyTree) -> PyTree:
    """Returns the parameters that the loss is taken at."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def map_trained(fn: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    """Changes the parameters that the loss is taken at."""
    if isinstance(params, optax.LookaheadParams):
        return params._replace(fast=fn(params.fast))
    return fn(params)


def value_fn(accumulate: Callable[[PyTree], Any]) -> Callable[[PyTree], jax.Array]:
    """Returns the loss as a function of the parameters, whose derivative is accumulated too."""

    @jax.custom_jvp
    def value(params: PyTree) -> jax.Array:
        return accumulate(params).loss

    @value.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        result = accumulate(*primals)
        pairs = zip(floats_of(result.grads), floats_of(tangents), strict=True)
        slope = sum((grad * tangent).real.sum(dtype=result.loss.dtype) for grad, tangent in pairs)
        return result.loss, slope

    return value


def update(
    optimizer: Any, grads: PyTree, opt_state: optax.OptState, params: PyTree, extra: dict[str, Any]
) -> tuple[PyTree, optax.OptState]:
    """Offers all of `extra`, and takes back what the optimizer refuses by name.

    Signatures cannot tell, since a chain takes everything and hands it to parts that may not.
    """
    try:
        return optimizer.update(grads, opt_state, params, **extra)
    except (TypeError, ValueError) as error:
        text = str(error)
        taken = {name: value for name, value in extra.items() if f"'{name}'" not in text}
        if "unexpected keyword" in text.lower() and len(taken) < len(extra):
            return update(optimizer, grads, opt_state, params, taken)
        names = find(grads, rows.Rows, "params")
        if not names or "densify" in text:
            raise
        raise TypeError(
            f"The optimizer failed on the Rows gradient of {', '.join(names)}. {rows.DENSIFY}"
        ) from error
