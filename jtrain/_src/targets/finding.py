"""Finds the target of a lowering, or of some arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jtrain._src.targets import cpu, gpu, tpu
from jtrain._src.targets.target import Target

# Any other platform is taken to be like a GPU.
_TARGETS = {"cpu": cpu.target, "tpu": tpu.target}


def target_of(devices: Sequence[Any]) -> Target:
    found = _described(_platform_of(devices[0]), devices[0].device_kind)
    return found._replace(devices=tuple(devices))


def of_lowering(platform: str, backend: Any, count: int) -> Target:
    """Returns the target of a program for `count` devices. An export may have another back end."""
    local = backend.local_devices() if backend else []
    devices = local if len(local) >= count or not backend else backend.devices()
    if not devices or _platform_of(devices[0]) != platform:
        return _described(platform, "")
    return target_of(devices[:count])


def of_arrays(arrays: Iterable[Any], mesh: Any = None) -> Target:
    """Returns the target of the mesh, or of the first array that was placed, or the default."""
    if isinstance(mesh, jax.sharding.Mesh):
        return target_of(list(mesh.devices.flat))
    for sharding in filter(None, map(placement, arrays)):
        return target_of(sorted(sharding.device_set, key=lambda device: device.id))
    chosen = jax.config.jax_default_device
    default = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    return target_of([default])


def placement(x: Any) -> Any:
    """Returns the sharding that binds an array, which may be abstract, to devices, or None."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "committed", True):
        return None
    sharding = getattr(x, "sharding", None)
    abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return None if abstract else sharding


def _described(platform: str, kind: str) -> Target:
    return _TARGETS.get(platform, gpu.target)(kind)._replace(platform=platform)


def _platform_of(device: Any) -> str:
    """Returns the name that lowering uses. A device calls itself "gpu" whoever made it."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
