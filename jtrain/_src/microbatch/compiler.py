"""Compiles a choice apart from its caller, to learn how much memory XLA gives it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jtrain._src.microbatch.graph import effect_kinds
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
        self._jaxpr, self._devices = jaxpr, devices
        self._args = _stand_ins(jaxpr, axes, devices, target) if args is None else args
        self._jitted: dict[Any, Any] = {}

    def jitted(self, choice: Choice) -> Any:
        """Returns the same function whenever it is asked, so that JAX compiles it once."""
        if (key := (choice.schedule, choice.pieces)) not in self._jitted:
            run = functools.partial(choice.execute, self._jaxpr, self._devices)
            self._jitted[key] = _jit(run, self._devices)
        return self._jitted[key]

    def temporaries(self, choice: Choice) -> int | None:
        """Returns the bytes of each device's temporaries, or None if XLA cannot be asked."""
        if self._args is None:
            return None
        with warnings.catch_warnings():
            # JAX stores what it compiled for a described card, cannot load it, and compiles anew.
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
            analysis = self.jitted(choice).lower(*self._args).compile().memory_analysis()
        return analysis.temp_size_in_bytes if analysis else None


def _jit(fn: Callable[..., Any], devices: Devices) -> Any:
    def microbatched(*args: Any) -> Any:
        return fn(*on_mesh(args, devices.mesh))

    return jax.jit(microbatched)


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


def stands_alone(jaxpr: Any, devices: Devices) -> bool:
    """Says whether a function can be compiled without the program around it."""
    arrays = all(isinstance(aval, jax.core.ShapedArray) for aval in jaxpr.in_avals)
    if not arrays or "NamedAxisEffect" in effect_kinds(jaxpr):
        return False
    return not any(mesh.manual_axes for mesh in _meshes(jaxpr, devices))


def _meshes(jaxpr: Any, devices: Devices) -> list[Any]:
    typed = (aval.sharding.mesh for aval in jaxpr.in_avals)
    meshes = [devices.mesh, jax.sharding.get_abstract_mesh(), *typed]
    return [mesh for mesh in meshes if mesh is not None and not mesh.empty]


def _stand_ins(
    jaxpr: Any, axes: Sequence[int | None], devices: Devices, target: Target
) -> list[jax.ShapeDtypeStruct] | None:
    """Returns abstract arguments on the target's devices, or None if there can be none."""
    if not target.devices or not stands_alone(jaxpr, devices):
        return None
    mesh = next(iter(_meshes(jaxpr, devices)), None)
    if mesh is not None and not isinstance(mesh, Mesh):
        members = target.devices if mesh.size <= len(target.devices) else _peers(target)
        if mesh.size > len(members):
            return None
        grid = np.reshape(members[: mesh.size], mesh.axis_sizes)
        mesh = Mesh(grid, mesh.axis_names, mesh.axis_types)

    def stand_in(aval: Any, axis: int | None) -> jax.ShapeDtypeStruct:
        if mesh is None:
            sharding = NamedSharding(Mesh(target.devices[:1], "device"), PartitionSpec())
        else:
            sharding = NamedSharding(mesh, _spec(aval, axis, devices))
        if aval.memory_space == jax.memory.Space.Host:
            sharding = sharding.with_memory_kind("pinned_host")
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding
        )

    return list(map(stand_in, jaxpr.in_avals, axes))


def _peers(target: Target) -> list[Any]:
    return target.devices[0].client.devices()


def _spec(aval: Any, axis: int | None, devices: Devices) -> PartitionSpec:
    """Says where an argument is taken to lie."""
    if aval.sharding.mesh.explicit_axes or not devices.axes:
        return aval.sharding.spec
    if axis is None:
        return as_spec(devices.layout.parts(aval.shape), aval.ndim)
    return PartitionSpec(*[None] * axis, None if aval.shape[axis] % devices.size else devices.axes)
