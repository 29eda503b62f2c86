"""Which rows of a global batch a worker reads, and how they reach its devices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jtrain._src.core.batch import Batch, map_rows, round_up
from jtrain._src.core.checks import check_int
from jtrain._src.core.collectives import axis_names
from jtrain._src.core.intake import for_device, stays_on_host
from jtrain._src.core.sharding import data_axes_of


class Placement(NamedTuple):
    """This worker's rows of the padded global batch, and what to do with them once read."""

    rows: np.ndarray
    place: Callable[[Batch], Batch]


def plan_placement(
    batch_size: int,
    num_workers: int,
    rank: int,
    sharding: NamedSharding | None,
    devices: int | None,
    may_pad: bool = True,
) -> Placement:
    """Unless it `may_pad`, a batch that the mesh does not divide goes whole to all of it."""
    if sharding is not None and devices is not None:
        raise ValueError("Give mesh (for jit) or devices (for pmap), not both.")
    if sharding is not None and not sharding.is_fully_addressable:
        if not may_pad and batch_size % shards_of(sharding):
            return Placement(np.arange(batch_size), _onto(_replicated(sharding)))
        return _across_hosts(round_up(batch_size, shards_of(sharding)), num_workers, sharding)
    local = 1 if devices is None else check_int("devices", devices)
    if sharding is not None:
        local = shards_of(sharding)
    size = round_up(batch_size, num_workers * local) if may_pad else batch_size
    if devices is not None and size % (num_workers * local):
        raise ValueError(
            f"A batch of {batch_size} examples cannot be shared out over {num_workers * local} "
            'devices without padding. Choose sizes that divide, mesh=, or last="pad".'
        )
    rows = np.array_split(np.arange(size), num_workers)[rank]
    if sharding is not None:
        return Placement(rows, _onto(_replicated(sharding) if len(rows) % local else sharding))
    if devices is None:
        # `jit` moves NumPy arguments itself, in a fraction of the time of `jax.device_put`.
        return Placement(rows, lambda batch: batch)

    def by_device(leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(local, len(rows) // local, *leaf.shape[1:])

    return Placement(rows, lambda batch: jax.tree.map(by_device, batch))


def _replicated(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=PartitionSpec())


def by_rows(mesh: Mesh | None, data_axes: Any) -> NamedSharding | None:
    """Checks `mesh` and `data_axes`, and returns the sharding of a batch."""
    axes = data_axes_of(mesh, data_axes)
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(axes or None))


def _across_hosts(size: int, num_workers: int, sharding: NamedSharding) -> Placement:
    """Each process reads the rows of its own devices. Two whose devices share rows both do."""
    mesh: Any = sharding.mesh
    processes = len({device.process_index for device in mesh.devices.flat})
    if num_workers != processes:
        raise ValueError(
            f"The mesh spans {processes} processes, but the dataset has num_workers="
            f"{num_workers}. Leave num_workers and rank out."
        )

    blocks = sharding.addressable_devices_indices_map((size,)).values()
    rows = np.unique([np.arange(size)[block] for block in blocks])
    return Placement(rows, _onto(sharding, size))


def _onto(sharding: NamedSharding, size: int | None = None) -> Callable[[Batch], Batch]:
    """With a `size`, a batch holds this process's rows of a global one that is so long."""

    def put(leaf: Any) -> Any:
        if stays_on_host(leaf):
            return leaf
        if not np.ndim(leaf):
            return jax.device_put(leaf, _replicated(sharding))
        if size is None:
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_process_local_data(sharding, leaf, (size, *leaf.shape[1:]))

    return lambda batch: jax.tree.map(put, for_device(batch, "batch"))


def shards_of(sharding: NamedSharding) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in axis_names(*sharding.spec))


def padded(batch: Batch, size: int) -> Batch:
    """Appends zeros on the host, and so masked rows, until there are `size`."""

    def extend(leaf: np.ndarray) -> np.ndarray:
        shape, blank = (size - len(leaf), *leaf.shape[1:]), leaf.dtype == object
        filler = np.full(shape, "", object) if blank else np.zeros(shape, leaf.dtype)
        return np.concatenate([leaf, filler]) if len(filler) else leaf

    return map_rows(extend, batch)
