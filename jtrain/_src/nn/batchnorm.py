"""Batch normalisation with running statistics."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtrain._src.core.checks import check_flags, check_int, check_mask, check_number
from jtrain._src.core.collectives import AxisName
from jtrain._src.core.tree import dtype_of, is_float, select, wide_dtype
from jtrain._src.cpu.reductions import affine
from jtrain._src.nn.moments import Moments, keep, measure, pool
from jtrain._src.nn.scope import ScopedState, Seen, extent


class BatchNormParams(NamedTuple):
    """The learned scale `gamma` and shift `beta` of each channel."""

    gamma: jax.Array
    beta: jax.Array


class BatchNormState(NamedTuple):
    """The running mean and variance of each channel."""

    mean: jax.Array
    var: jax.Array


def batchnorm_init(
    num_features: int, *, dtype: DTypeLike = jnp.float32
) -> tuple[BatchNormParams, BatchNormState]:
    """Returns the parameters and running statistics of a new batch norm layer.

    Args:
      num_features: the number of channels.
      dtype: the dtype of the parameters. The statistics are in at least float32.

    Returns:
      `BatchNormParams` with scale 1 and shift 0, and a `BatchNormState` with mean 0 and variance 1.

    Raises:
      TypeError: if `dtype` is no real floating-point type.

    Examples:
      >>> params, state = jt.batchnorm_init(2)
      >>> params.gamma.tolist(), state.mean.tolist()
      ([1.0, 1.0], [0.0, 0.0])
    """
    size = check_int("num_features", num_features, 0)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a real floating-point type, got {jnp.dtype(dtype)}.")
    return (
        BatchNormParams(jnp.ones(size, dtype), jnp.zeros(size, dtype)),
        BatchNormState(jnp.zeros(size, wide_dtype(dtype)), jnp.ones(size, wide_dtype(dtype))),
    )


def batchnorm_apply(
    params: BatchNormParams,
    state: BatchNormState,
    x: ArrayLike,
    *,
    training: bool,
    mask: ArrayLike | None = None,
    axis: int = -1,
    axis_name: AxisName = None,
    eps: ArrayLike = 1e-5,
    momentum: ArrayLike = 0.9,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
    unbiased: bool = False,
    group_size: int | None = None,
    output_mean_var: bool = False,
) -> tuple[Any, ...]:
    """Computes `y = gamma * (x - mean) / sqrt(var + eps) + beta` for each channel.

    In training, `mean` and `var` are those of the real elements of `x`, and `running' = momentum *
    running + (1 - momentum) * batch`. A channel with no real element, or with a non-finite one,
    keeps its running statistics.

    Args:
      params: the layer's scale and shift, from `batchnorm_init`.
      state: its running statistics, from `batchnorm_init` or as the loss function was given them.
      x: the input, of real floats. `y` has its dtype; statistics are taken in at least float32.
      training: if false, the running statistics normalise `x`, and do not move.
      mask: true for real elements. It covers the leading non-channel axes: `(B,)`, `(B, T)` and so
        on. Masked outputs and their gradients are 0.
      axis: the channel axis.
      axis_name: under your own `pmap` or `shard_map`, the devices to take statistics over. The
        training step needs none.
      eps: what is added to the variance.
      momentum: the share of the running statistics that stays.
      fix_gamma: whether `gamma` acts as 1, and gets zero gradient.
      use_global_stats: whether the layer is frozen, so that it acts as with `training=False`.
      unbiased: whether the running variance divides by `n - 1`, as in PyTorch.
      group_size: normalises each run of so many examples on its own (ghost batch norm). The last
        may be short. The running statistics follow all groups pooled.
      output_mean_var: whether to return the statistics that normalised `x` too, with a row for each
        group if there are groups.

    Returns:
      `(y, state)`, or `(y, state, (mean, var))`.

    Raises:
      ValueError: if the channels or the mask do not fit `x`, or if a step's batch has padding and
        this layer gets no mask.
      TypeError: if `x` holds no real floats.

    Examples:
      >>> params, state = jt.batchnorm_init(1)
      >>> x = jnp.array([[1.0], [3.0]])
      >>> y, state = jt.batchnorm_apply(params, state, x, training=True, eps=0)
      >>> y.ravel().tolist(), f"{state.mean[0]:.1f}"
      ([-1.0, 1.0], '0.2')

    References:
      - Ioffe and Szegedy, Batch Normalization: Accelerating Deep Network Training by Reducing
        Internal Covariate Shift, 2015.
      - Hoffer et al., Train Longer, Generalize Better, 2017, for ghost batch norm.
    """
    check_flags(
        training=training,
        fix_gamma=fix_gamma,
        use_global_stats=use_global_stats,
        unbiased=unbiased,
        output_mean_var=output_mean_var,
    )
    check_number("eps", eps)
    check_number("momentum", momentum, high=1)
    if group_size is not None:
        check_int("group_size", group_size)
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must hold real floats, got {x.dtype}. Convert it with astype.")
    _check_channels(params, state, "x", x, axis)
    wide = wide_dtype(x.dtype, dtype_of(state.mean))
    channels_last = jnp.moveaxis(x, axis, -1).astype(wide)
    mask = _checked_mask(mask, x, channels_last.shape[:-1])
    gamma = jnp.ones_like(params.gamma, wide) if fix_gamma else jnp.asarray(params.gamma, wide)
    beta, eps = jnp.asarray(params.beta, wide), jnp.asarray(eps, wide)

    if training and not use_global_stats:
        devices, size = extent(state, len(channels_last), mask is not None, axis_name, group_size)
        y, seen, statistics = _train(channels_last, mask, gamma, beta, eps, devices, size)
        seen = lax.stop_gradient(seen)  # Running statistics are constants to a later call.
        state = _record(state, Seen(seen, jnp.asarray(momentum, wide), bool(unbiased)))
    else:
        runs, mask = _as_runs(channels_last, mask, None)
        statistics = jnp.asarray(state.mean, wide), jnp.asarray(state.var, wide)
        mean, var = statistics[0][None], statistics[1][None]
        centered = keep(mask, runs - mean[:, None, None])
        y = _scaled(centered, mask, jnp.zeros_like(mean), var + eps, gamma, beta)
    y = jnp.moveaxis(y.reshape(channels_last.shape), -1, axis).astype(x.dtype)
    return (y, state, statistics) if output_mean_var else (y, state)


def batchnorm_v1(
    params: BatchNormParams,
    state: BatchNormState,
    x: ArrayLike,
    *,
    training: bool,
    axis: int = 1,
    eps: ArrayLike = 1e-3,
    fix_gamma: bool = True,
    **options: Any,
) -> tuple[Any, ...]:
    """Like `batchnorm_apply`, but with the defaults of MXNet's `BatchNorm_v1`.

    Args:
      params: the layer's scale and shift, from `batchnorm_init`.
      state: its running statistics.
      x: the input, of real floats. `y` has its dtype; statistics are taken in at least float32.
      training: if false, the running statistics normalise `x`, and do not move.
      axis: the channel axis.
      eps: what is added to the variance.
      fix_gamma: whether `gamma` acts as 1, and gets zero gradient.
      **options: any other keyword of `batchnorm_apply`.

    Returns:
      `(y, state)`, or with `output_mean_var=True`, `(y, state, (mean, var))`.

    Raises:
      ValueError: if the channels or the mask do not fit `x`.

    Examples:
      >>> y, state = jt.batchnorm_v1(*jt.batchnorm_init(3), jnp.ones((8, 3, 4, 4)), training=True)
      >>> y.shape
      (8, 3, 4, 4)

    References:
      - Ioffe and Szegedy, Batch Normalization: Accelerating Deep Network Training by Reducing
        Internal Covariate Shift, 2015.
    """
    return batchnorm_apply(
        params, state, x, training=training, axis=axis, eps=eps, fix_gamma=fix_gamma, **options
    )


def fold_batchnorm(
    weight: ArrayLike,
    bias: ArrayLike | None,
    params: BatchNormParams,
    state: BatchNormState,
    *,
    eps: ArrayLike = 1e-5,
    axis: int = -1,
    fix_gamma: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Folds a frozen batch norm into the linear layer or convolution before it.

    Args:
      weight: the weight of the layer before.
      bias: its bias, or None.
      params: the batch norm's scale and shift.
      state: its running statistics.
      eps: what the batch norm adds to the variance.
      axis: the axis of `weight` that holds its outputs.
      fix_gamma: whether the batch norm's `gamma` acts as 1.

    Returns:
      The weight and bias of one layer that computes both.

    Raises:
      ValueError: if the outputs of `weight` or `bias` are not the batch norm's channels.
      TypeError: if they hold no floats.

    Examples:
      >>> weight, bias = jt.fold_batchnorm(jnp.ones((1, 2)), None, *jt.batchnorm_init(2), eps=3)
      >>> weight.tolist(), bias.tolist()
      ([[0.5, 0.5]], [0.0, 0.0])

    References:
      - Jacob et al., Quantization and Training of Neural Networks for Efficient
        Integer-Arithmetic-Only Inference, 2018.
    """
    weight = jnp.asarray(weight)
    if not is_float(weight) or not (bias is None or is_float(jnp.asarray(bias))):
        raise TypeError("weight and bias must hold floats, as the result does. Use astype.")
    check_number("eps", eps)
    check_flags(fix_gamma=fix_gamma)
    _check_channels(params, state, "weight", weight, axis)
    if bias is not None and jnp.shape(bias) != state.mean.shape:
        raise ValueError(f"bias has shape {jnp.shape(bias)}, but needs {state.mean.shape}.")
    wide = wide_dtype(weight.dtype, dtype_of(state.var))
    scale = _rsqrt(jnp.asarray(state.var, wide) + eps) * (1 if fix_gamma else params.gamma)
    shift = ((0 if bias is None else bias) - jnp.asarray(state.mean, wide)) * scale + params.beta
    others = [a for a in range(weight.ndim) if a != axis % weight.ndim]
    folded = (weight * jnp.expand_dims(scale, others)).astype(weight.dtype)
    return folded, shift.astype(dtype_of(weight if bias is None else bias))


@functools.partial(jax.jit, static_argnames="unbiased")
def advance(
    state: BatchNormState, seen: Moments, momentum: ArrayLike, unbiased: bool
) -> BatchNormState:
    """Moves the running statistics towards those seen."""
    var = seen.var * (seen.count / jnp.maximum(seen.count - 1, 1)) if unbiased else seen.var
    moved = BatchNormState(
        momentum * state.mean + (1 - momentum) * seen.mean,
        momentum * state.var + (1 - momentum) * var,
    )
    return select((seen.count > 0) & jnp.isfinite(seen.mean) & jnp.isfinite(var), moved, state)


def _rsqrt(var: jax.Array) -> jax.Array:
    return jnp.where(var == 0, 0, lax.rsqrt(jnp.where(var == 0, 1, var)))


# Jitted, so that a deep network traces and differentiates it once for each shape.
@functools.partial(jax.jit, static_argnames=("devices", "size"))
def _train(
    x: jax.Array, mask: Any, gamma: Any, beta: Any, eps: Any, devices: AxisName, size: int | None
) -> tuple[jax.Array, Moments, tuple[jax.Array, jax.Array]]:
    """Returns the output as runs, the moments of all of `x`, and the statistics that it used."""
    ragged = size is not None and len(x) % size > 0
    runs, mask = _as_runs(x, mask, 1 if ragged else size)
    centered, used = measure(runs, mask, devices if size is None else None)
    first, var = used.first, used.var
    if size is not None and ragged:
        used, first, var = _in_groups(used, size)
    # Pooling takes two passes over pieces. As one array, the groups' moments are all found in the
    # first, and the network does not wait for the second.
    together = Moments(*jnp.stack(used))
    seen = jax.tree.map(lambda leaf: leaf[0], used) if size is None else pool(together, devices)
    statistics = (seen.mean, seen.var) if size is None else (used.mean, used.var)
    return _scaled(centered, mask, first, var + eps, gamma, beta), seen, statistics


def _scaled(centered: Any, mask: Any, first: Any, var: Any, gamma: Any, beta: Any) -> jax.Array:
    scale = gamma[None] * _rsqrt(var)
    return keep(mask, affine(centered, scale, beta[None] - first * scale))


def _record(state: Any, seen: Seen) -> Any:
    moved = advance(BatchNormState(*state), seen.moments, seen.momentum, seen.unbiased)
    if not isinstance(state, ScopedState):
        return moved
    calls = (*state.seen, seen) if state.scope.partial else ()
    return dataclasses.replace(state, mean=moved.mean, var=moved.var, seen=calls)


def _as_runs(
    x: jax.Array, mask: jax.Array | None, group_size: int | None
) -> tuple[jax.Array, jax.Array | None]:
    """Lays out a channels-last `x` as `(groups, rows, run, channels)`; a mask entry is a row."""
    examples = x.shape[0]  # Under `jax.export` it may be symbolic, which `len` refuses.
    groups, size = (1, examples) if group_size is None else (examples // group_size, group_size)
    covered = 1 if mask is None else mask.ndim
    rows, run = size * math.prod(x.shape[1:covered]), math.prod(x.shape[covered:-1])
    runs = x.reshape(groups, rows, run, x.shape[-1])
    return runs, None if mask is None else mask.reshape(groups, rows)


def _in_groups(each: Moments, size: int) -> tuple[Moments, jax.Array, jax.Array]:
    """Pools the examples' own moments into groups, of which the last is short.

    Padding the input instead would keep `microbatch` from cutting it.

    Returns:
      The groups' moments, and for each example its group's mean less its own shift, and variance.
    """
    examples, channels = each.count.shape

    def stacked(leaf: jax.Array) -> jax.Array:
        leaf = jnp.pad(leaf, [(0, -examples % size), (0, 0)])
        return leaf.reshape(-1, size, channels).swapaxes(0, 1)

    groups = pool(jax.tree.map(stacked, each))
    own = jax.tree.map(lambda leaf: jnp.repeat(leaf, size, 0)[:examples], groups)
    return groups, own.shift - each.shift + own.first, own.var


def _check_channels(params: Any, state: Any, name: str, x: jax.Array, axis: int) -> None:
    if not isinstance(state, BatchNormState | ScopedState) or not hasattr(params, "gamma"):
        raise TypeError(
            f"Expected BatchNormParams and BatchNormState, got {type(params).__name__} and "
            f"{type(state).__name__}. Pass both results of batchnorm_init, in that order."
        )
    if x.ndim < 2 or not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"{name} has shape {x.shape}, but needs a channel axis (axis={axis}) and at least "
            "one more."
        )
    fields = {"gamma": params.gamma, "beta": params.beta, "mean": state.mean, "var": state.var}
    for field, value in fields.items():
        if jnp.shape(value) != (x.shape[axis],):
            fits = [a for a, n in enumerate(x.shape) if (n,) == jnp.shape(value)]
            fix = f"Did you mean axis={fits[-1]}?" if fits else "Check num_features."
            raise ValueError(
                f"{name} has shape {x.shape}, so {x.shape[axis]} channels on axis={axis}, but "
                f"{field} has shape {jnp.shape(value)}. {fix}"
            )


def _checked_mask(mask: Any, x: jax.Array, others: tuple[int, ...]) -> jax.Array | None:
    if mask is None:
        return None
    check_mask(mask)
    mask = jnp.asarray(mask, bool)
    shapes = [others[:n] for n in range(1, len(others) + 1)]
    if mask.shape not in shapes:
        raise ValueError(
            f"mask has shape {mask.shape}, but must cover the leading non-channel axes of x "
            f"{x.shape}: {' or '.join(map(str, shapes))}."
        )
    return mask
