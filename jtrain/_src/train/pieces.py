"""Showing the loss one micro-batch at a time, for `norm_over="micro_batch"` and `noise_scale`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jtrain._src.core.batch import Batch, batch_size, map_rows, round_up
from jtrain._src.core.collectives import axis_size, varying
from jtrain._src.core.tree import (
    PyTree,
    cast_like,
    divide,
    expand,
    find,
    floats_of,
    overwritten,
    picked,
    replace,
    widen,
)
from jtrain._src.cpu.convolutions import fast_convolutions
from jtrain._src.data.padding import by_rows, fill, filler, pad
from jtrain._src.microbatch.run import Devices
from jtrain._src.nn.batchnorm import BatchNormState, advance
from jtrain._src.nn.moments import pool
from jtrain._src.nn.scope import Seen
from jtrain._src.stats import grad_norm
from jtrain._src.train.call import LossFn, gradient
from jtrain._src.train.objective import Sums
from jtrain._src.train.split import Split
from jtrain._src.train.written import Written


class Totals(NamedTuple):
    """What one device adds up. `spread` is for `noise_scale`."""

    grads: list[jax.Array]
    sums: Sums
    written: Written
    spread: jax.Array | None = None


def each_device(fn: Callable[..., Any], split: Split, shared: PyTree, batch: Batch) -> Any:
    """Calls `fn(split, shared, this device's rows)`, whose result must be the same on all."""
    mesh, axes, _ = split.devices
    if mesh is None:
        return fn(split, shared, batch)
    size = round_up(max(batch_size(batch), 1), split.devices.size)
    batch = pad(batch, size) if size > batch_size(batch) else batch
    own = split.asking(devices=Devices())._replace(scope=split.scope._replace(axis=axes))
    specs = PartitionSpec(), by_rows(batch, axes)
    return split.devices.map(functools.partial(fn, own), specs, PartitionSpec())(shared, batch)


def piecewise(
    loss_fn: LossFn, split: Split, params: PyTree, state: PyTree, batch: Batch, noise: bool
) -> Totals:
    """Loops over runs of this device's rows, padded at the end, and threads the state."""
    axis, size = split.scope.axis, batch_size(batch)
    rows = round_up(-(-max(size, 1) // split.micro_batches), split.scope.group or 1)
    count = -(-max(size, 1) // rows)
    if noise and count * axis_size(axis) < 2:
        raise ValueError(
            "noise_scale compares pieces of the batch, but there is only one. Use two "
            "micro_batches or more, or several devices."
        )
    masked = batch.mask is not None or count * rows > size
    scope = split.scope._replace(rows=rows, masked=masked)
    batch = varying(pad(batch, count * rows), axis)
    example = filler(batch) if masked else None
    params, state = varying((params, cast_like(state, state)), axis)

    of_piece: Callable[..., Any] = functools.partial(gradient, loss_fn, scope)
    if split.request.memory is not None:  # A piece's gradient is held beside the total.
        of_piece = split.asking(micro_batches=None).microbatch(of_piece, [floats_of(params)] * 2)

    def turn(carry: tuple[Any, PyTree], start: jax.Array) -> tuple[Any, Any]:
        piece = map_rows(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, rows), batch)
        piece = fill(piece, example)
        grads, (sums, written, seen) = of_piece(params, carry[1], piece)
        totals = [total + widen(grad) for total, grad in zip(carry[0], grads, strict=True)]
        norm = grad_norm(grads) / sums.seed if noise else None
        new = _moved(overwritten(carry[1], written.state), carry[1], dict.fromkeys(seen, ()))
        # The state goes on in the carry, so only the names of its leaves are stacked.
        written = written._replace(state=dict.fromkeys(written.state))
        return varying((totals, new), axis), (sums, written, seen, norm)

    start = varying(([widen(jnp.zeros_like(leaf)) for leaf in floats_of(params)], state), axis)
    starts = jnp.arange(count, dtype=jnp.uint32) * rows
    (totals, new), (each, written, seen, norms) = lax.scan(fast_convolutions(turn), start, starts)
    sums = jax.tree.map(lambda stacked: stacked.sum(0), each)
    spread = _spread(norms, each.weight) if noise else None
    first = {name: stacked[0] for name, stacked in written.params.items()}
    moved = picked(_moved(new, state, seen), written.state)
    return Totals(totals, sums, Written(first, moved), spread)


def _moved(new: PyTree, old: PyTree, seen: dict[str, tuple[Seen, ...]]) -> PyTree:
    """Moves each batch norm in `seen` from `old`, once for each call, over all pieces pooled."""
    layers = find(old, BatchNormState, "state")

    def move(name: str, layer: BatchNormState) -> BatchNormState:
        layer = layers[name] if name in seen else layer
        for call in seen.get(name, ()):
            momentum = expand(call.momentum[0], layer.mean.ndim)
            layer = advance(layer, pool(call.moments), momentum, call.unbiased)
        return layer

    return replace(new, BatchNormState, move, "state")


def _spread(norms: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the sum over pieces of `weight * |mean gradient|**2`, and how many have weight."""
    return jnp.stack([(divide(norms, weights) * norms).sum(), (weights != 0).sum()])


def noise_scale(spread: jax.Array, norm: jax.Array, sums: Sums) -> jax.Array:
    """A one-way analysis of variance, with each piece's size in proportion to its weight."""
    between = jnp.maximum(divide(spread[0], sums.weight) - norm**2, 0)
    noise_of_mean = divide(between, spread[1] - 1)
    signal = norm**2 - noise_of_mean
    scale = sums.examples * divide(noise_of_mean, signal)
    scale = jnp.where((signal <= 0) & (between > 0), jnp.inf, scale)
    return jnp.where(spread[1] == 1, jnp.nan, scale)
