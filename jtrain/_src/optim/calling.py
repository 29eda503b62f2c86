"""Calling any optax optimizer, with the extra arguments that it takes."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax

from jtrain._src.core.tree import PyTree, find, floats_of, structure_of
from jtrain._src.sparse import rows

T = TypeVar("T")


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
    """Calls `optimizer.update` with as much of `extra` as it takes, and explains a failure."""
    try:
        return _with_most(lambda taken: optimizer.update(grads, opt_state, params, **taken), extra)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        if structure_of(jax.eval_shape(optimizer.init, params)) != structure_of(opt_state):
            raise ValueError(
                "train_state.opt_state was made for other parameters or another optimizer. Give "
                "train_init and make_train_step the same optimizer and the same trainable."
            ) from error
        names = find(grads, rows.Rows, "params")
        if names and not isinstance(error, rows.NeedsDense):
            raise rows.NeedsDense(
                f"The optimizer failed on the Rows gradient of {', '.join(names)}. {rows.DENSIFY}"
            ) from error
        raise


def _with_most(call: Callable[[dict[str, Any]], T], extra: dict[str, Any]) -> T:
    """Returns `call` of the largest part of `extra` that raises no `TypeError`.

    Signatures cannot tell, since a chain takes everything and hands it to parts that may not.
    """
    errors = []
    for count in range(len(extra), -1, -1):
        for taken in map(dict, itertools.combinations(extra.items(), count)):
            try:
                result = call(taken)
            except TypeError as error:
                errors.append(error)
                continue
            # An optimizer that takes any name has not refused an argument, but has failed on it.
            if errors and _takes_any_name(call, taken):
                raise errors[0]
            return result
    # No part fits. The first error may be a refusal and the last a missing argument, so show both.
    errors[0].add_note(f"Without extra arguments, the optimizer raises: {errors[-1]}")
    raise errors[0]


def _takes_any_name(call: Callable[[dict[str, Any]], Any], taken: dict[str, Any]) -> bool:
    try:
        call({**taken, "unknown": None})
    except TypeError:
        return False
    return True
