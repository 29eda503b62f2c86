"""How much memory a device can give to arrays. None of it depends on what is free at the moment."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

_MIB = 2**20
# JAX's allocator takes this share of a card, unless one of these variables names another.
_CARD_SHARE, _SHARE_VARIABLES = 0.75, ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# Python, JAX, the compiler and the kernels' own workspaces get so many bytes, or this share of the
# limit if that is more. Arrays get the last share whatever happens.
_RUNTIME, _RUNTIME_SHARE, _LEAST_SHARE = 1024 * _MIB, 1 / 8, 1 / 8
# Each thread reserves addresses that it hardly uses: a stack, and an arena of the C library's.
_STACK, _ARENA, _ARENAS_PER_CORE = 8 * _MIB, 64 * _MIB, 8
_THREADS, _THREADS_PER_CORE = 20, 4


def capacity(devices: Sequence[Any]) -> int | None:
    """Returns the bytes that each of a program's devices can hold, or None if that is unknown."""
    if not devices:
        return None
    own = [device for device in devices if device.process_index == jax.process_index()]
    if devices[0].platform != "cpu":
        return _of_accelerator((own or devices)[0])
    if (limit := _of_process()) is None:
        return None
    share = limit // max(len(own), 1)
    return _least_of_hosts(tuple(devices), share) if 0 < len(own) < len(devices) else share


def _of_accelerator(device: Any) -> int | None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # A described card has no allocator.
        if limit := (device.memory_stats() or {}).get("bytes_limit"):
            return limit
    share = next(filter(None, map(os.environ.get, _SHARE_VARIABLES)), _CARD_SHARE)
    return int(getattr(device, "device_memory_bytes_limit", 0) * float(share)) or None


def _of_process() -> int | None:
    if sys.platform == "win32":
        return None
    import resource  # Windows has none, and must be able to import jtrain.

    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [(limit, 0) for limit in (physical, *cgroup_limits())]
    stacks, arenas = _reserved_by_threads()
    for kind, reserved in (resource.RLIMIT_DATA, stacks), (resource.RLIMIT_AS, stacks + arenas):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append((limit, reserved))
    return min(
        int(max(limit - reserved - max(_RUNTIME, limit * _RUNTIME_SHARE), limit * _LEAST_SHARE))
        for limit, reserved in limits
    )


def _reserved_by_threads() -> tuple[int, int]:
    """Returns the bytes of the threads' stacks and of their arenas."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads, named = _THREADS + _THREADS_PER_CORE * cores, os.environ.get("MALLOC_ARENA_MAX", "")
    arenas = (named.isdecimal() and int(named)) or _ARENAS_PER_CORE * cores
    return threads * _STACK, min(threads, arenas) * _ARENA


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the limits of this process's control groups, and of the groups that hold them."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # The first version of cgroups has a folder for each controller. The second names none.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        inner = Path(group.lstrip("/"))
        for folder in inner, *inner.parents:
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or no limit.
                yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())


@functools.cache
def _least_of_hosts(devices: tuple[Any, ...], nbytes: int) -> int:
    """Hosts with different plans would wait for each other's collectives for ever."""
    mesh, own = Mesh(np.array(devices), "all"), np.array([nbytes // _MIB], np.int32)
    spread, everywhere = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in (["all"], []))
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        each = jax.make_array_from_callback((len(devices),), spread, lambda _: own)
        return int(jax.jit(lambda x: x.min(), out_shardings=everywhere)(each)) * _MIB
