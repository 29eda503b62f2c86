"""equinox models: a `BatchNorm` to import in place of equinox's, `split` and `merge`."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jtrain._src.core.batch import Batch, Loss
from jtrain._src.core.collectives import axis_index, axis_names, axis_size
from jtrain._src.core.extras import need
from jtrain._src.core.tree import PyTree, instance_of, widen
from jtrain._src.nn.batchnorm import BatchNormState, batchnorm_init
from jtrain._src.nn.masked import Running, normalise, with_mask, without_mask
from jtrain._src.nn.scope import ScopedState
from jtrain._src.train.call import LossFn
from jtrain._src.train.objective import as_loss

if TYPE_CHECKING:
    import equinox as eqx
else:
    eqx = need("equinox", "equinox")

__all__ = ["BatchNorm", "from_equinox", "merge", "split"]
M = TypeVar("M")


class BatchNorm(eqx.nn.StatefulLayer):
    """Batch norm of one example with its channels first, under `jax.vmap(axis_name=...)`.

    It takes the arguments of `eqx.nn.BatchNorm(mode="batch")`, and follows the step's `norm_over`.
    Masked examples stay out of its statistics without being passed. The running statistics are a
    plain moving average that starts at mean 0 and variance 1.
    """

    weight: jax.Array | None
    bias: jax.Array | None
    index: eqx.nn.StateIndex
    inference: bool
    axis_name: Hashable = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    momentum: float = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        axis_name: Hashable,
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.99,
        inference: bool = False,
        dtype: DTypeLike | None = None,
        mode: str = "batch",
    ) -> None:
        if mode != "batch":
            raise ValueError(
                f"jtrain's BatchNorm trains on the batch's statistics, got mode={mode!r}. Leave "
                "mode out, or keep eqx.nn.BatchNorm."
            )
        params, state = batchnorm_init(input_size, dtype=jnp.result_type(dtype or float))
        self.weight, self.bias = params if channelwise_affine else (None, None)
        self.index, self.inference = eqx.nn.StateIndex(state), inference
        self.axis_name, self.eps, self.momentum = axis_name, eps, momentum

    def __call__(
        self, x: jax.Array, state: eqx.nn.State, *, key: Any = None, inference: bool | None = None
    ) -> tuple[jax.Array, eqx.nn.State]:
        training = not (self.inference if inference is None else inference)
        old = state.get(self.index)
        if training:
            self._check_axis(old)
        # Under vmap, gathering only shows the batch axis that is there already.
        y, new = normalise(
            lax.all_gather(x, axis_names(self.axis_name)) if training else x[None],
            self.weight,
            self.bias,
            old if isinstance(old, Running) else Running(old),
            training=training,
            axis=1,
            eps=self.eps,
            momentum=self.momentum,
        )
        if not training:
            return y[0], state
        y = lax.dynamic_index_in_dim(y, axis_index(self.axis_name), keepdims=False)
        if not isinstance(old, Running):
            return y, state.set(self.index, new.state)
        # `State.set` refuses a value of another structure, and a scoped state gains its calls.
        return y, eqx.tree_at(lambda state: state.get(self.index), state, new)

    def _check_axis(self, old: Any) -> None:
        axis_size(self.axis_name)
        handed = isinstance(old, Running) and isinstance(old.state, ScopedState)
        if handed and set(axis_names(self.axis_name)) & set(old.state.scope.axis):
            raise ValueError(
                f"BatchNorm's axis_name={self.axis_name!r} also names the devices, which the vmap "
                "then hides from it. Give the layer the vmap's axis alone, under another name."
            )


def from_equinox(model: M, state: eqx.nn.State) -> tuple[M, eqx.nn.State]:
    """Swaps each `eqx.nn.BatchNorm` of a model for jtrain's, with its weights and statistics.

    Use it on a model and state that were saved with equinox's layer, after loading them into that
    layer. In inference, the result computes what the original does.

    Args:
      model: any pytree of modules. Its batch norms may be in either of equinox's modes.
      state: the model's state.

    Returns:
      The new model and its state.

    Examples:
      >>> model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
      >>> model, state = from_equinox(model, state)
      >>> state.get(model.index).var.tolist()
      [1.0, 1.0]
    """

    def convert(node: Any) -> Any:
        if isinstance(node, eqx.nn.StateIndex):
            return eqx.nn.StateIndex(state.get(node))
        if not isinstance(node, eqx.nn.BatchNorm):
            return node
        old: Any = node
        mean, var = map(widen, state.get(old.ema_state_index or old.batch_state_index))
        if old.batch_counter is not None:  # This mode divides by the weight of the batches so far.
            count = state.get(old.batch_counter)[..., None]
            seen = jnp.where(count == 0, 1, 1 - old.momentum**count)
            mean, var = mean / seen, var / seen
        options = old.eps, old.channelwise_affine, old.momentum, old.inference
        return eqx.tree_at(
            lambda new: (new.weight, new.bias, new.index),
            BatchNorm(old.input_size, old.axis_name, *options),
            (old.weight, old.bias, eqx.nn.StateIndex(BatchNormState(mean, var))),
            is_leaf=lambda leaf: leaf is None,
        )

    converted = jax.tree.map(
        convert, model, is_leaf=instance_of((eqx.nn.BatchNorm, eqx.nn.StateIndex))
    )
    return eqx.nn.make_with_state(lambda: converted)()


def split(model: M, state: PyTree, loss: Callable[..., Any]) -> tuple[LossFn, PyTree, PyTree]:
    """Takes an equinox model apart into what jtrain's functions take.

    `params` is the model with None for all but its float arrays. For a `loss_fn` to evaluate with,
    split `eqx.nn.inference_mode(model)`.

    Args:
      model: any pytree. It may hold functions and other leaves that are no arrays.
      state: what `eqx.nn.make_with_state` returned with the model, or None.
      loss: `loss(model, state, batch, *extra)`, which gets a `Batch`. It returns a loss for each
        example or token, or a scalar, or either as `(loss, metrics)`. If there is a state, it
        returns a `Loss` with the new one.

    Returns:
      `(loss_fn, params, state)`, for `train_init`, `make_train_step` and `evaluate`.

    Examples:
      >>> model = eqx.nn.Linear(3, 1, key=jax.random.key(0))
      >>> loss_fn, params, state = split(model, None, lambda m, _, b: jax.vmap(m)(b.data))
      >>> jt.accumulate_grads(loss_fn, params, state, jnp.ones((4, 3))).grads.bias.tolist()
      [1.0]
    """
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss_fn(params: PyTree, state: PyTree, batch: Batch, *extra: PyTree) -> Loss:
        model = eqx.combine(params, rest)
        result = as_loss(loss(model, with_mask(state, batch.mask), batch, *extra))
        return result._replace(state=without_mask(result.state))

    return loss_fn, params, state


def merge(model: M, params: PyTree, state: PyTree) -> tuple[M, PyTree]:
    """Undoes `split`.

    Args:
      model: the model that was split.
      params: its parameters, such as `train_state.params`.
      state: its state, such as `train_state.model_state`.

    Returns:
      A new model like `model`, and its state. They hold copies, which later steps leave alone.

    Examples:
      >>> model = eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))
      >>> _, params, state = split(model, None, lambda m, _, b: jax.vmap(m)(b.data))
      >>> merge(model, params, state)[0](jnp.ones(3)).shape
      (1,)
    """
    params, state = jax.tree.map(jnp.copy, (params, state))
    return eqx.combine(params, model), state
