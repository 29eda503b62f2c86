"""Showing a function the whole batch, and leaving it to `microbatch` to cut."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.batch import Batch, batch_size, map_rows, round_up
from jtrain._src.core.collectives import AxisName, axis_index, axis_size, varying
from jtrain._src.core.tree import PyTree, cast_like
from jtrain._src.data.padding import fill, filler, pad
from jtrain._src.microbatch.api import Microbatched
from jtrain._src.nn.scope import Scope
from jtrain._src.train.split import Split


def keyed(batch: Batch, key: jax.Array | None, split: Split, first: Any = 0) -> Batch:
    """Gives each example a key that depends on its position alone, counted from `first`."""
    if key is None or batch.keys is not None:
        return batch
    size = batch_size(batch)
    positions = first + axis_index(split.scope.axis) * size + jnp.arange(size, dtype=jnp.int32)
    return batch._replace(keys=jax.vmap(jax.random.fold_in, (None, 0))(key, positions))


def whole(
    fn: Callable[[Scope, PyTree, PyTree, Batch], Any],
    split: Split,
    params: PyTree,
    state: PyTree,
    batch: Batch,
    results: Any = (),
) -> tuple[Microbatched[Any, Any], tuple[Any, ...]]:
    """Returns `fn(scope, params, state, batch)` as a function in pieces, and its arguments."""
    size, group, axis = batch_size(batch), split.scope.group, split.scope.axis
    if group and axis_size(axis) > 1 and size % group:
        batch = _regroup(pad(batch), round_up(size, group), axis)
    batch = varying(batch if size else pad(batch, 1), axis)
    masked = size > 0 and batch.mask is not None
    scope = split.scope._replace(rows=batch_size(batch), masked=masked, empty=not size)
    example = filler(pad(batch), split.devices) if masked else None

    def on_all(params: PyTree, state: PyTree, example: PyTree, batch: Batch) -> Any:
        return fn(scope, params, state, fill(varying(pad(batch), axis), example))

    shared = varying((cast_like(params, params), cast_like(state, state)), axis)
    return split.microbatch(on_all, results), (*shared, example, batch)


def _regroup(batch: Batch, size: int, axis: AxisName) -> Batch:
    """Deals the examples out again, `size` to a device, because a group lies across two."""
    batch = map_rows(lambda leaf: lax.all_gather(leaf, axis, tiled=True), varying(batch, axis))
    batch, start = pad(batch, size * axis_size(axis)), size * axis_index(axis)
    return map_rows(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), batch)
