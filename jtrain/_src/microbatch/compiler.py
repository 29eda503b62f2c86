"""Compiles a choice apart from its caller, to learn how much memory XLA gives it."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jtrain._src.core.sharding import device_bytes
from jtrain._src.core.spaces import is_host, memory_kind
from jtrain._src.microbatch.cuts import typed_as
from jtrain._src.microbatch.run import Devices
from jtrain._src.microbatch.search import Choice
from jtrain._src.microbatch.shards import as_spec
from jtrain._src.targets.target import Target


class Compiler:
    """XLA, for one function on the devices of one target.

    Args:
        jaxpr: The function.
        axes: The axis of each input that is cut.
        devices: How the rows and the weights are shared out.
        target: Its devices are those to compile for.
        args: The arguments of the call, if they are known. The call then needs no compilation.
    """

    def __init__(
        self,
        jaxpr: Any,
        axes: Sequence[int | None],
        devices: Devices,
        target: Target,
        args: Sequence[Any] | None = None,
    ) -> None:
        self._jaxpr, self._axes, self._devices, self._target = jaxpr, axes, devices, target
        self._mesh = _mesh(jaxpr, devices, target)
        self._enclosed = any(mesh.manual_axes for mesh in _meshes(jaxpr, devices))
        self._args = args
        if args is None and self._mesh is not None:
            self._args = [self._stand_in(*pair) for pair in zip(jaxpr.in_avals, axes, strict=True)]
        self._jitted: dict[Any, Any] = {}

    @property
    def devices(self) -> Sequence[Any]:
        """All the devices that the program runs on, as far as they are known."""
        members = [] if self._mesh is None else list(self._mesh.devices.flat)
        return max(members, self._target.devices, key=len)

    def ends(self) -> tuple[int, int]:
        """Returns the bytes of the arguments and of the results, on each device.

        A result is taken to lie as an argument of its shape does, or else as the rows do.
        """
        kinds, devices = self._jaxpr.in_avals, self._devices
        given = self._args or [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in kinds]
        sizes = list(map(device_bytes, given))
        shares = {k.shape: n / _nbytes(k) for k, n in zip(kinds, sizes, strict=True) if n}
        rows = {k.shape[a] for k, a in zip(kinds, self._axes, strict=True) if a is not None}

        def share(shape: tuple[int, ...]) -> float:
            return shares.get(shape, 1 / devices.size if rows.intersection(shape) else 1)

        results = (kind for kind in self._jaxpr.out_avals if not is_host(kind))
        return sum(sizes), int(sum(_nbytes(kind) * share(kind.shape) for kind in results))

    def jitted(self, choice: Choice) -> Any:
        """Returns the same function whenever it is asked, so that JAX compiles it once."""
        jaxpr, devices = self._jaxpr, self._devices  # The function must not keep the arguments.

        def microbatched(*args: Any) -> Any:
            return choice.execute(jaxpr, devices, *on_mesh(args, devices.mesh))

        key = choice.schedule, choice.pieces
        return self._jitted.setdefault(key, jax.jit(microbatched))

    def temporaries(self, choice: Choice) -> int | None:
        """Returns the bytes of each device's temporaries, or None if XLA cannot be asked."""
        if self._args is None:
            return None
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            # JAX stores what it compiled for a described card, cannot load it, and compiles anew.
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
            program = self.jitted(choice)
            if self._enclosed:
                stack.enter_context(jax.sharding.use_abstract_mesh(AbstractMesh((), ())))
                program = self._on_each_device(program)
            analysis = program.lower(*self._args).compile().memory_analysis()
        return analysis.temp_size_in_bytes if analysis else None

    def _on_each_device(self, fn: Callable[..., Any]) -> Any:
        """Encloses a function in a `shard_map` like the user's, with its arguments replicated."""
        kinds = self._jaxpr.in_avals
        checked = any(aval.manual_axis_type.varying for aval in [*kinds, *self._jaxpr.out_avals])

        def local(*args: Any) -> Any:
            return [result[None] for result in fn(*map(typed_as, args, kinds))]

        ins, outs = PartitionSpec(), PartitionSpec(self._mesh.axis_names)
        return jax.jit(
            jax.shard_map(local, mesh=self._mesh, in_specs=ins, out_specs=outs, check_vma=checked)
        )

    def _stand_in(self, aval: Any, axis: int | None) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec() if self._enclosed else _spec(aval, axis, self._devices)
        sharding = NamedSharding(self._mesh, spec, memory_kind=memory_kind(aval))
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding
        )


def on_mesh(arrays: Sequence[Any], mesh: Any) -> list[Any]:
    """Tells `jit` of the mesh's devices, which it cannot see inside a primitive.

    An Explicit mesh reaches it through `jax.set_mesh` or the arguments' types.
    """

    def place(x: Any) -> Any:
        if not isinstance(jax.typeof(x), jax.core.ShapedArray):
            return x
        free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * x.ndim)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, free))

    return list(arrays if mesh is None or mesh.explicit_axes else map(place, arrays))


def _nbytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize


def _meshes(jaxpr: Any, devices: Devices) -> list[Any]:
    typed = (aval.sharding.mesh for aval in jaxpr.in_avals)
    meshes = [devices.mesh, jax.sharding.get_abstract_mesh(), *typed]
    return [mesh for mesh in meshes if mesh is not None and not mesh.empty]


def _mesh(jaxpr: Any, devices: Devices, target: Target) -> Any:
    """Returns a mesh of the target's devices for the function, or None if it cannot be compiled."""
    if not target.devices or not all(isinstance(a, jax.core.ShapedArray) for a in jaxpr.in_avals):
        return None
    meshes = _meshes(jaxpr, devices)
    manual = next((mesh for mesh in meshes if mesh.manual_axes), None)
    mesh = manual or next(iter(meshes), AbstractMesh((1,), ("device",), (AxisType.Auto,)))
    # Under a `vmap` with a name, or a `shard_map` of some axes, part of the program is missing.
    bound = set(mesh.manual_axes)
    if bound not in (set(), set(mesh.axis_names)) or not _named_axes(jaxpr) <= bound:
        return None
    if isinstance(mesh, Mesh) and not manual:
        return mesh
    members = (
        target.devices if mesh.size <= len(target.devices) else target.devices[0].client.devices()
    )
    if mesh.size > len(members):
        return None
    kinds = (AxisType.Auto,) * len(bound) or mesh.axis_types
    return Mesh(np.reshape(members[: mesh.size], mesh.axis_sizes), mesh.axis_names, kinds)


def _named_axes(jaxpr: Any) -> set[Hashable]:
    """Returns the axes that a function's collectives name."""
    return {effect.name for effect in jaxpr.effects if type(effect).__name__ == "NamedAxisEffect"}


def _spec(aval: Any, axis: int | None, devices: Devices) -> PartitionSpec:
    """Says where an argument is taken to lie."""
    if aval.sharding.mesh.explicit_axes or not devices.axes:
        return aval.sharding.spec
    if axis is None:
        return as_spec(devices.layout.parts(aval.shape), aval.ndim)
    return PartitionSpec(*[None] * axis, None if aval.shape[axis] % devices.size else devices.axes)
