"""Placing a step's arguments on a mesh, so that where they came from causes no compilation."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jtrain._src.core.batch import Batch, batch_size
from jtrain._src.core.host import from_host, to_host
from jtrain._src.core.sharding import lies_on, spec_of
from jtrain._src.core.spaces import memory_kind
from jtrain._src.core.tree import PyTree, structure_of

_ABSTRACT = (jax.core.Tracer, jax.ShapeDtypeStruct)


def adopt(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Replicates the leaves that do not lie on the mesh already."""

    def place(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, _ABSTRACT) or lies_on(leaf, mesh):
            return leaf
        try:
            return _put(leaf, mesh, PartitionSpec())
        except AssertionError:  # JAX compares what the processes put.
            raise ValueError(
                f"An argument's leaf {jax.tree_util.keystr(path[1:])} differs between the "
                "processes. Give all the same values, and initialise them from the same seed."
            ) from None

    return tree if mesh is None else jax.tree.map_with_path(place, tree)


def unshared(donated: PyTree, others: PyTree) -> PyTree:
    """Copies each leaf whose buffer is also another's, so that donating it deletes nothing else."""
    taken = set(map(_buffer, filter(_is_concrete, jax.tree.leaves(others))))
    leaves, shared = jax.tree.leaves(donated), False
    for index, leaf in enumerate(leaves):
        if _is_concrete(leaf):
            if (buffer := _buffer(leaf)) in taken:
                leaves[index], shared = leaf.copy(), True
            taken.add(buffer)
    return structure_of(donated).unflatten(leaves) if shared else donated


def _is_concrete(leaf: Any) -> bool:
    return not isinstance(leaf, jax.core.Tracer) and isinstance(leaf, jax.Array)


def _buffer(leaf: jax.Array) -> int:
    return leaf.unsafe_buffer_pointer() if leaf.sharding.num_devices == 1 else id(leaf)


def check_joined(state: PyTree, batch: Batch) -> None:
    """Refuses a step without a mesh whose arguments all belong to one of several processes."""
    leaves = jax.tree.leaves((state, batch))
    if all(
        not isinstance(x, _ABSTRACT) and getattr(x, "is_fully_addressable", True) for x in leaves
    ):
        raise ValueError(
            f"There are {jax.process_count()} processes, but the step has no mesh, so each would "
            "train a model of its own. Give train_init, make_train_step and the batches a mesh "
            "over jax.devices(). If they are meant to train apart, give one over "
            "jax.local_devices()."
        )


def specs_of(tree: PyTree, mesh: Any) -> PyTree:
    return None if mesh is None else jax.tree.map(lambda leaf: spec_of(leaf, mesh), tree)


def shardings_of(specs: PyTree, mesh: Any, like: PyTree) -> PyTree:
    """Returns `out_shardings` for `jit`, with None for what is left to the compiler.

    A leaf of `like` that lies in the host's memory stays there.
    """

    def sharding(spec: PartitionSpec, leaf: Any) -> NamedSharding | None:
        kind = memory_kind(jax.typeof(leaf))
        free = PartitionSpec.UNCONSTRAINED in spec
        return None if free else NamedSharding(mesh, spec, memory_kind=kind)

    return jax.tree.map(sharding, specs, like)


def shard(batch: Batch, mesh: Any, axes: tuple[Hashable, ...]) -> Batch:
    """Shares the examples out over these axes, or replicates them if those do not divide them."""
    if mesh is None:
        return batch
    rows = [x for x in jax.tree.leaves(batch) if np.ndim(x) and not isinstance(x, _ABSTRACT)]
    if mesh.is_multi_process and any(getattr(x, "is_fully_addressable", True) for x in rows):
        raise ValueError(
            "The mesh spans several processes, but the batch is local to this one. Take batches "
            "from DistributedDataset.batches(..., mesh=mesh)."
        )
    devices = math.prod(mesh.shape[axis] for axis in axes)
    spec = PartitionSpec(None if batch_size(batch) % devices else axes)
    return jax.tree.map(lambda x: _put(x, mesh, spec if np.ndim(x) else PartitionSpec()), batch)


def _put(leaf: Any, mesh: Any, spec: PartitionSpec) -> Any:
    kind = memory_kind(jax.typeof(leaf)) if isinstance(leaf, jax.Array) else None
    sharding = NamedSharding(mesh, spec, memory_kind=kind)
    if isinstance(leaf, _ABSTRACT) or getattr(leaf, "sharding", None) == sharding:
        return leaf
    if not sharding.is_fully_addressable and getattr(leaf, "is_fully_addressable", True):
        return from_host(to_host(leaf), leaf, sharding)
    return jax.device_put(leaf, sharding)
