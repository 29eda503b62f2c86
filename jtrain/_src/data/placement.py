"""Which rows of a global batch a worker reads, and how they reach its devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jtrain._src.core.batch import Batch, map_rows, round_up, without_scalars
from jtrain._src.core.checks import check_alike, check_int, common_length
from jtrain._src.core.collectives import axis_names
from jtrain._src.core.intake import for_device, stays_on_host
from jtrain._src.core.sharding import data_axes_of
from jtrain._src.data.agreement import gathered, processes_of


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
        return _across_hosts(batch_size, num_workers, sharding, may_pad)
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


def _across_hosts(
    batch_size: int, num_workers: int, sharding: NamedSharding, may_pad: bool
) -> Placement:
    """Each process reads the rows of its own devices. Two whose devices share rows both do."""
    processes = processes_of(sharding.mesh)
    if num_workers != len(processes):
        raise ValueError(
            f"The mesh spans {len(processes)} processes, but the dataset has num_workers="
            f"{num_workers}. Leave num_workers and rank out, or give those of this mesh."
        )
    size = round_up(batch_size, shards_of(sharding))
    if may_pad or size == batch_size:
        return Placement(rows_of(jax.process_index(), size, sharding), _onto(sharding, size))
    # If each read the whole, a source with randomness of its own would make the replicas differ.
    parts = np.array_split(np.arange(batch_size), num_workers)
    own = parts[processes.index(jax.process_index())]
    return Placement(own, functools.partial(joined, sharding=sharding))


def rows_of(process: int, size: int, sharding: NamedSharding) -> np.ndarray:
    """Returns the rows of a global batch that lie on a process's devices."""
    blocks: Any = sharding.devices_indices_map((size,)).items()
    own = [block for device, block in blocks if device.process_index == process]
    return np.unique([np.arange(size)[block] for block in own])


def joined(batch: Batch, sharding: NamedSharding) -> Batch:
    """Exchanges the processes' batches, of any lengths, and places all their rows as one."""
    mesh: Any = sharding.mesh
    parts = {
        f"process {process}'s batch": part
        for process, part in gathered(mesh, batch).items()
        if length_of(part)
    }
    forms = {
        name: jax.tree.map(lambda leaf: None if stays_on_host(leaf) else leaf, emptied(part).data)
        for name, part in parts.items()
    }
    first = next(iter(forms))
    for name, form in forms.items():
        check_alike(name, form, first, forms[first], "Give all examples one structure and shape.")
    whole = map_rows(lambda *leaves: np.concatenate(leaves), *parts.values())
    size = length_of(whole)
    if size % shards_of(sharding):
        return _onto(_replicated(sharding), size)(whole)
    rows = rows_of(jax.process_index(), size, sharding)
    return _onto(sharding, size)(map_rows(lambda leaf: leaf[rows], whole))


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


def length_of(batch: Batch) -> int:
    return common_length(without_scalars(batch.data), "batch.data")


def emptied(batch: Batch) -> Batch:
    return map_rows(lambda leaf: leaf[:0], batch)
