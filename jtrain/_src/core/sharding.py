"""How arrays lie on a mesh, and a way to shard parameters."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jtrain._src.core.checks import check_arrays, check_int, check_mesh
from jtrain._src.core.collectives import axis_names
from jtrain._src.core.spaces import is_host
from jtrain._src.core.tree import PyTree


def fsdp(
    params: PyTree,
    mesh: Mesh,
    *,
    axes: Hashable | Sequence[Hashable] | None = None,
    min_size: int = 2**14,
) -> PyTree:
    """Returns shardings that spread each large parameter evenly over the devices.

    This is fully sharded data parallelism. Place the parameters with `jax.device_put`, or make them
    with `jax.jit(init, out_shardings=...)`. `train_init` and the step then keep them so.

    Args:
      params: a pytree of arrays or `jax.ShapeDtypeStruct`s.
      mesh: the devices.
      axes: the mesh's axis or axes to shard over. The default is all of them.
      min_size: a leaf with fewer elements is replicated.

    Returns:
      A `NamedSharding` for each leaf. It shards the longest axis that the devices divide, and the
      last of equally long ones. A leaf without such an axis is replicated.

    Raises:
      ValueError: if the mesh has no such `axes`.
      TypeError: if a leaf is no array, or `mesh` is no mesh.

    Examples:
      >>> mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
      >>> jt.fsdp({"w": np.ones((64, 512))}, mesh)["w"].spec == jax.P(None, "data")
      True

    References:
      - Rajbhandari et al., ZeRO: Memory Optimizations Toward Training Trillion Parameter Models,
        2020.
    """
    if mesh is None:
        raise TypeError("mesh must be a jax.sharding.Mesh, got None.")
    check_mesh(mesh)
    check_arrays(params=params)
    names = mesh.axis_names if axes is None else mesh_axes("axes", axes, mesh)
    devices, least = math.prod(mesh.shape[n] for n in names), check_int("min_size", min_size, 0)

    def sharding(leaf: Any) -> NamedSharding:
        shape = np.shape(leaf)
        axis = longest_axis(shape, devices) if names and math.prod(shape) >= least else None
        return NamedSharding(mesh, PartitionSpec(*[] if axis is None else [None] * axis + [names]))

    return jax.tree.map(sharding, params)


def longest_axis(shape: tuple[int, ...], devices: int, first: int = 0) -> int | None:
    """Returns the longest axis from `first` on that so many devices divide."""
    axes = [axis for axis in range(first, len(shape)) if shape[axis] and not shape[axis] % devices]
    return max(axes, key=lambda axis: (shape[axis], axis), default=None)


def mesh_axes(name: str, value: Any, mesh: Mesh) -> tuple[Hashable, ...]:
    """Checks an argument that names one or several of a mesh's axes."""
    names = axis_names(tuple(value) if isinstance(value, list) else value)
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(f"{name}={value!r} must be among the mesh's {mesh.axis_names}.")
    return names


def data_axes_of(mesh: Any, data_axes: Any) -> tuple[Hashable, ...]:
    """Checks `mesh` and `data_axes`, and returns the axes that shard the batch."""
    check_mesh(mesh)
    if mesh is None and data_axes is not None:
        raise ValueError(f"data_axes={data_axes!r} names axes of a mesh. Pass mesh as well.")
    if mesh is None:
        return ()
    return mesh.axis_names[:1] if data_axes is None else mesh_axes("data_axes", data_axes, mesh)


def sharding_of(leaf: Any) -> NamedSharding | None:
    """Returns how an array lies on a mesh, if that can be seen. A traced one shows its type's."""
    known = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
    sharding = getattr(known, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def first_sharding(tree: PyTree, wanted: Callable[[NamedSharding], Any]) -> NamedSharding | None:
    """Finds the mesh of a call that names none, by the first array that lies on a wanted one."""
    return next(filter(wanted, filter(None, map(sharding_of, jax.tree.leaves(tree)))), None)


def spec_of(leaf: Any, mesh: Any) -> PartitionSpec:
    """Returns how an array is sharded over a mesh, where one that lies elsewhere is replicated.

    Only the compiler knows that of a traced array on an Auto mesh, so its spec is unconstrained.
    """
    if isinstance(leaf, jax.core.Tracer):
        free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * np.ndim(leaf))
        return jax.typeof(leaf).sharding.spec if mesh.explicit_axes else free
    return leaf.sharding.spec if lies_on(leaf, mesh) else PartitionSpec()


def device_bytes(x: Any, spec: PartitionSpec | None = None, mesh: Any = None) -> int:
    """Returns the bytes of an array on each device, by its own sharding unless a spec is given."""
    kind = jax.typeof(x)
    if is_host(kind) or kind.dtype == jax.dtypes.float0:
        return 0
    if spec is None:
        own = sharding_of(x)
        spec, mesh = (own.spec, own.mesh) if own else (PartitionSpec(), None)
    names = axis_names(*(part for part in spec if part is not PartitionSpec.UNCONSTRAINED))
    return kind.size * kind.dtype.itemsize // math.prod(mesh.shape[name] for name in names)


def lies_on(leaf: Any, mesh: Any) -> bool:
    """Says whether an array, which must not be traced, is placed on a mesh."""
    own = getattr(getattr(leaf, "sharding", None), "mesh", None)
    return mesh in (own, getattr(own, "abstract_mesh", None)) or own == mesh.abstract_mesh


def restricted(spec: PartitionSpec, axes: Sequence[Hashable]) -> PartitionSpec:
    """Returns a spec without the mesh's other axes."""
    kept = (tuple(name for name in axis_names(part) if name in axes) for part in spec)
    return PartitionSpec(*(names or None for names in kept))
