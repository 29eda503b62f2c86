"""flax linen modules: a `BatchNorm` to import in place of flax's, `split` and `merge`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp

from jtrain._src.core.batch import Batch, Loss
from jtrain._src.core.extras import need
from jtrain._src.core.tree import PyTree, replace
from jtrain._src.nn.batchnorm import BatchNormState
from jtrain._src.nn.masked import Running, with_mask
from jtrain._src.nn.scope import ScopedState
from jtrain._src.train.call import LossFn
from jtrain._src.train.objective import as_loss
from jtrain.integrations._flax import apply_norm, channel_axis

if TYPE_CHECKING:
    from flax import errors
    from flax import linen as nn
else:
    nn, errors = need("flax.linen", "flax"), need("flax.errors", "flax")

__all__ = ["BatchNorm", "merge", "split"]
M = TypeVar("M", bound="nn.Module")
_STATS = "batch_stats"
# The streams fold numbers from here on into a key, and leave small ones to the loss's own draws.
_FIRST_STREAM = 2**30


class BatchNorm(nn.BatchNorm):
    """`linen.BatchNorm`, with its arguments and variables, that follows the step's `norm_over`.

    Masked examples stay out of its statistics without being passed. Its variance never cancels,
    whatever `use_fast_variance` says, and in training its masked outputs are 0.
    """

    @nn.compact
    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
    ) -> jax.Array:
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = (jnp.shape(x)[channel_axis(self)],)
        mean = self.variable(_STATS, "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable(_STATS, "var", jnp.ones, shape, jnp.float32)
        affine = (
            self.param("scale", self.scale_init, shape, self.param_dtype)
            if self.use_scale
            else None,
            self.param("bias", self.bias_init, shape, self.param_dtype) if self.use_bias else None,
        )
        handed: Running | None = self.get_variable(_STATS, "running")
        running = Running(BatchNormState(mean.value, var.value)) if handed is None else handed
        axis_name = None if self.is_initializing() else self.axis_name
        y, running = apply_norm(self, x, affine, running, frozen, mask, axis_name)
        if not frozen and not self.is_initializing():
            mean.value, var.value = running.state
            if handed is not None:
                self.put_variable(_STATS, "running", running)
        return y


def split(
    module: M,
    variables: Mapping[str, Any],
    loss: Callable[..., Any],
    *,
    rngs: Sequence[str] = (),
) -> tuple[LossFn, PyTree, PyTree]:
    """Takes a linen model apart into what jtrain's functions take.

    The model's random streams come from `batch.keys`, so give `train_init` a key.

    Args:
      module: a module that is not bound.
      variables: what `module.init` returned, or the same as it was saved. All collections but
        "params" go into the state, and are mutable. Leave out those that `sow` fills: they last for
        one loss.
      loss: `loss(model, batch, *extra)`, which gets the module bound to its variables and a
        `Batch`. It returns a loss for each example or token, or a scalar, or either as `(loss,
        metrics)`, or a `Loss` without a state.
      rngs: the names of further random streams. "dropout" and "params" are always there, and flax
        serves any other name from "params". Name those that a lifted `scan` or `vmap` splits.

    Returns:
      `(loss_fn, params, state)`, for `train_init`, `make_train_step` and `evaluate`.

    Raises:
      TypeError: if `module` is no `linen.Module`, or `variables` has no "params".

    Examples:
      >>> module, x = nn.Dense(1), jnp.ones((4, 3))
      >>> variables = module.init(jax.random.key(0), x)
      >>> loss_fn, params, state = split(module, variables, lambda model, b: model(b.data))
      >>> jt.accumulate_grads(loss_fn, params, state, x).grads["bias"].tolist()
      [1.0]
    """
    if not isinstance(module, nn.Module) or "params" not in variables:
        raise TypeError(
            f"split takes a linen.Module and all its variables, got {type(module).__name__} and "
            f"the collections {list(variables)}. Pass what module.init returns."
        )

    def loss_fn(params: PyTree, state: PyTree, batch: Batch, *extra: PyTree) -> Loss:
        # The variables do not say whose batch norm they are, so each layer gets both forms.
        def both(name: str, running: Running) -> dict[str, Any]:
            return {"mean": running.state.mean, "var": running.state.var, "running": running}

        variables = {"params": params, **replace(with_mask(state, batch.mask), Running, both)}
        mutable = nn.DenyList("params" if _STATS in state else ("params", _STATS))
        apply = nn.apply(lambda model: loss(model, batch, *extra), module, mutable=mutable)
        try:
            result, changed = apply(variables, rngs=_streams(batch.keys, rngs))
        except errors.InvalidRngError as error:
            raise ValueError(
                "The model draws random numbers that it has no key for. Pass "
                "key=jax.random.key(0) to train_init, accumulate_grads or check_split; to "
                f"evaluate, make its layers deterministic. flax says: {error}"
            ) from error
        new = _as_state({name: changed[name] for name in state})
        for name in state.keys() - {_STATS}:
            if len(jax.tree.leaves(new[name])) > len(jax.tree.leaves(state[name])):
                raise ValueError(
                    f"The collection {name!r} grows with each call, as those of sow do. Leave it "
                    f"out of the variables for split; the loss still has model.variables[{name!r}]."
                )
        return as_loss(result)._replace(state=new)

    state = _as_state({name: tree for name, tree in variables.items() if name != "params"})
    return loss_fn, variables["params"], state


def merge(params: PyTree, state: PyTree) -> dict[str, Any]:
    """Undoes `split`.

    Args:
      params: the parameters, such as `train_state.params`.
      state: the state, such as `train_state.model_state`.

    Returns:
      Variables for `module.apply`. They are copies, which later steps leave alone.

    Examples:
      >>> variables = merge({"kernel": jnp.ones((3, 1))}, {})
      >>> nn.Dense(1, use_bias=False).apply(variables, jnp.ones((1, 3))).tolist()
      [[3.0]]
    """
    state = replace(state, BatchNormState, lambda name, layer: layer._asdict())
    return jax.tree.map(jnp.copy, {"params": params, **state})


def _streams(keys: jax.Array | None, names: Sequence[str]) -> dict[str, jax.Array]:
    """Gives each stream a key of its own, since flax does not mix a stream's name into it."""
    if keys is None:
        return {}
    others = enumerate(["params", *names], _FIRST_STREAM)
    return {name: jax.random.fold_in(keys[0], n) for n, name in others} | {"dropout": keys[0]}


def _as_state(collections: Mapping[str, Any]) -> dict[str, Any]:
    """Joins the variables of each batch norm into one state."""

    def join(node: Any) -> Any:
        if not isinstance(node, Mapping):
            return node
        if node.keys() - {"running"} != {"mean", "var"} or isinstance(node["mean"], Mapping):
            return {name: join(child) for name, child in node.items()}
        handed = node["running"].state if "running" in node else None
        if isinstance(handed, ScopedState):
            return dataclasses.replace(handed, mean=node["mean"], var=node["var"])
        return BatchNormState(node["mean"], node["var"])

    return {name: join(tree) if name == _STATS else tree for name, tree in collections.items()}
