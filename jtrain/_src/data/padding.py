"""Adding masked rows to a batch, and keeping them harmless."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jtrain._src.core.batch import Batch, batch_size, map_rows
from jtrain._src.core.tree import PyTree, expand, is_key
from jtrain._src.microbatch.run import Devices


def padded(batch: Batch, size: int) -> Batch:
    """Appends zeros, and so masked rows, until there are `size`. NumPy arrays stay on the host."""

    def extend(leaf: Any) -> Any:
        if len(leaf) >= size:
            return leaf
        xp: Any = jnp if isinstance(leaf, jax.Array) else np
        shape, blank = (size - len(leaf), *leaf.shape[1:]), leaf.dtype == object
        zeros = np.full(shape, "", object) if blank else xp.zeros(shape, leaf.dtype)
        return xp.concatenate([leaf, zeros])

    return map_rows(extend, batch)


def pad(batch: Batch, size: int = 0) -> Batch:
    """Returns a batch of JAX arrays with a boolean mask, and with `size` rows if it has fewer."""
    mask = jnp.ones(batch_size(batch), bool) if batch.mask is None else batch.mask
    return padded(map_rows(jnp.asarray, batch._replace(mask=jnp.asarray(mask, bool))), size)


def filler(batch: Batch, devices: Devices | None = None) -> PyTree:
    """Returns the first real example, or zeros if there is none.

    Masked rows must hold something harmless: a zero cotangent times a NaN activation is NaN in
    the gradient of a weight. Zeros are not harmless to a logarithm or a division; real data is.
    """
    mask: Any = batch.mask
    if devices and devices.size > 1 and len(mask) % devices.size == 0:
        return _from_first_device(batch, devices)

    def first(leaf: jax.Array) -> jax.Array:
        row = lax.dynamic_slice_in_dim(leaf, jnp.argmax(mask), 1)
        return jnp.where(mask.any(), row, jnp.zeros_like(row))

    return map_rows(first, batch.data)


def _from_first_device(batch: Batch, devices: Devices) -> PyTree:
    """Sends one example, where the compiler would gather the batch."""
    axes = devices.axes

    def local(batch: Any) -> PyTree:
        place = jnp.where(batch.mask.any(), lax.axis_index(axes), devices.size)
        offer = filler(batch._replace(mask=batch.mask & (place == lax.pmin(place, axes))))
        return map_rows(send, offer)

    def send(row: jax.Array) -> jax.Array:
        if is_key(row):
            return jax.random.wrap_key_data(
                send(jax.random.key_data(row)), impl=jax.random.key_impl(row)
            )
        return lax.psum(row, axes).astype(row.dtype)

    return devices.map(local, (by_rows(batch, axes),), PartitionSpec())(batch)


def by_rows(batch: Batch, axes: Any) -> PyTree:
    """Returns the specs that share a batch's examples out over these axes of a mesh."""
    return jax.tree.map(lambda x: PartitionSpec(axes) if x.ndim else PartitionSpec(), batch)


def fill(batch: Batch, example: PyTree) -> Batch:
    """Puts `example`, if there is one, in the masked rows."""
    mask: Any = batch.mask
    if example is None:
        return batch
    data = map_rows(lambda x, y: jnp.where(expand(mask, x.ndim), x, y), batch.data, example)
    return batch._replace(data=data)
