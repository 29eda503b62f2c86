"""Running a loss in a narrower dtype than the parameters', and scaling its gradient."""

from typing import Any

import jax

from jtrain._src.autocast.api import autocast, float_dtype
from jtrain._src.core.batch import Loss
from jtrain._src.core.tree import widen
from jtrain._src.train.call import LossFn
from jtrain._src.train.objective import as_loss


def checked_dtype(dtype: Any) -> Any:
    return None if dtype is None else float_dtype(dtype, "compute_dtype")


def computing_in(dtype: Any, fn: LossFn) -> LossFn:
    return fn if dtype is None else autocast(fn, dtype)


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
