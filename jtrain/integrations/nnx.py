"""flax NNX modules: a `BatchNorm` to import in place of flax's, `split` and `merge`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp

from jtrain._src.core.batch import Batch, Loss
from jtrain._src.core.extras import need
from jtrain._src.core.tree import PyTree
from jtrain._src.nn.batchnorm import BatchNormState
from jtrain._src.nn.masked import Running, with_mask, without_mask
from jtrain._src.nn.variables import ScopedLayer, put_together, taken_apart, values_of, within
from jtrain._src.train.call import LossFn
from jtrain._src.train.objective import as_loss
from jtrain.integrations._flax import apply_norm

if TYPE_CHECKING:
    from flax import nnx
else:
    nnx = need("flax.nnx", "flax")

__all__ = ["BatchNorm", "merge", "split"]
M = TypeVar("M", bound="nnx.Module")


class BatchNorm(nnx.BatchNorm, ScopedLayer):
    """`nnx.BatchNorm`, with its arguments and variables, that follows the step's `norm_over`.

    Masked examples stay out of its statistics without being passed. Its variance never cancels,
    whatever `use_fast_variance` says, and in training its masked outputs are 0.
    """

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
    ) -> jax.Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:
            raise ValueError("Give use_running_average to BatchNorm, or to its call.")
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        handed = getattr(self, "running", None)
        if handed is None:
            running = Running(BatchNormState(self.mean[...], self.var[...]))
        else:
            running = handed.get_value()
        y, running = apply_norm(self, x, (scale, bias), running, frozen, mask, self.axis_name)
        if frozen:
            return y
        if handed is None:
            self.mean[...], self.var[...] = running.state
        else:
            handed.set_value(running)
        return y


def split(
    model: M, loss: Callable[..., Any], *, wrt: Any = nnx.Param
) -> tuple[LossFn, PyTree, PyTree]:
    """Takes an NNX model apart into what jtrain's functions take.

    `loss_fn` keeps the mode that the model is in now. For one to evaluate with, call `model.eval()`
    and split again. If the run has a key, it is mixed into the model's random streams.

    Args:
      model: any `nnx.Module`. It is not changed, here or by training.
      loss: `loss(model, batch, *extra)`, which gets a `Batch`. It returns a loss for each example
        or token, or a scalar, or either as `(loss, metrics)`, or a `Loss` without a state.
      wrt: a filter for the variables to train. All others go into the state.

    Returns:
      `(loss_fn, params, state)`, for `train_init`, `make_train_step` and `evaluate`.

    Raises:
      TypeError: if `model` is no `nnx.Module`.
      ValueError: if `wrt` selects no variable.

    Examples:
      >>> model = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
      >>> loss_fn, params, state = split(model, lambda model, batch: model(batch.data))
      >>> jt.accumulate_grads(loss_fn, params, state, jnp.ones((4, 3))).grads["kernel"].tolist()
      [[1.0], [1.0], [1.0]]
    """
    graph, params, state = _parts(model, wrt)
    if wrt is not nnx.Param and not jax.tree.leaves(params):
        raise ValueError(f"The model has no variable that is {wrt}, so nothing would train.")

    def loss_fn(params: PyTree, state: PyTree, batch: Batch, *extra: PyTree) -> Loss:
        model = nnx.merge(graph, params, with_mask(state, batch.mask), copy=True)
        with _following(model, batch.keys):
            result = as_loss(loss(model, batch, *extra))
        new_params, new_state = map(within, values_of(model, wrt, ...), (params, state))
        written = jax.tree.map(lambda new, old: None if new is old else new, new_params, params)
        return result._replace(state=without_mask(new_state), params=written)

    return loss_fn, params, state


def merge(model: M, params: PyTree, state: PyTree, *, wrt: Any = nnx.Param) -> M:
    """Undoes `split`.

    Args:
      model: the model that was split.
      params: its parameters, such as `train_state.params`.
      state: its state, such as `train_state.model_state`.
      wrt: the filter that `split` was given.

    Returns:
      A new model like `model`. It holds copies, which later steps leave alone.

    Examples:
      >>> model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
      >>> _, params, state = split(model, lambda model, batch: model(batch.data))
      >>> merge(model, params, state).kernel.shape
      (3, 1)
    """
    return put_together(_parts(model, wrt)[0], *jax.tree.map(jnp.copy, (params, state)))


def _parts(model: M, wrt: Any) -> tuple[Any, PyTree, PyTree]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, got {type(model).__name__}. For other modules, use "
            "jtrain.integrations.linen or jtrain.integrations.equinox."
        )
    return taken_apart(model, wrt, ...)


@contextlib.contextmanager
def _following(model: Any, keys: jax.Array | None) -> Iterator[None]:
    """Mixes the batch's key into the model's streams for a while, so that they follow the run's."""
    if keys is None:
        yield
        return
    salt = jax.random.bits(keys[0], dtype=jnp.uint32)
    streams = [(v, v[...]) for _, v in nnx.iter_graph(model) if isinstance(v, nnx.RngKey)]
    for stream, key in streams:
        mixed = jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), salt)
        stream[...] = mixed.reshape(key.shape)
    spare = nnx.RngStream(jax.random.fold_in(keys[0], salt), tag="dropout")
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, nnx.Dropout) and layer.rngs is None:
            layer.rngs = _Lent(spare)
    yield
    for stream, key in streams:
        stream[...] = key


class _Lent(nnx.RngStream):
    """A stream for a `Dropout` that has none. It adds no variable that a `scan` would have to map.

    As with any stream, flax refuses a draw from inside a transformation that was not given it.
    """

    def __init__(self, stream: nnx.RngStream) -> None:
        self.draw = stream.__call__

    def __call__(self) -> jax.Array:
        return self.draw()
