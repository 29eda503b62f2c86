"""What the processes of a mesh tell each other about their data."""

import pickle
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def processes_of(mesh: Any) -> list[int]:
    return sorted({device.process_index for device in mesh.devices.flat})


def from_each_process(mesh: Mesh, words: list[int]) -> dict[int, list[int]]:
    """Returns every process's 32-bit words. All must call it, with as many words."""
    own = np.tile(np.array(words, np.uint32), (len(mesh.local_devices), 1))
    return {process: rows[0].tolist() for process, rows in _all_gather(mesh, own).items()}


def gathered(mesh: Mesh, value: Any) -> dict[int, Any]:
    """Returns every process's value, in the order of the processes. All must call it."""
    own, local = pickle.dumps(value), len(mesh.local_devices)
    # Each device sends a piece. A width that is a power of two leaves few shapes to compile.
    needed = max(word for (word,) in from_each_process(mesh, [len(own) // local + 1]).values())
    width = 2 ** (needed - 1).bit_length()
    pieces = np.frombuffer(own.ljust(local * width), np.uint8).reshape(local, width)
    return {process: pickle.loads(rows.data) for process, rows in _all_gather(mesh, pieces).items()}


def _all_gather(mesh: Mesh, own: np.ndarray) -> dict[int, np.ndarray]:
    """Takes a row for each of this process's devices, and returns the rows of each process."""
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    spread = jax.make_array_from_process_local_data(by_device, own, (mesh.size, own.shape[1]))
    everywhere = NamedSharding(mesh, PartitionSpec())
    rows = np.asarray(jax.device_put(spread, everywhere).addressable_data(0))
    owners = np.array([device.process_index for device in mesh.devices.flat])
    return {process: rows[owners == process] for process in processes_of(mesh)}


def check_agreement(mesh: Mesh, settings: dict[str, int | None]) -> None:
    """Raises on every process of the mesh if any two have different settings."""
    # Three words for each, which survive without x64; the first says whether there is a value.
    words = [word for v in settings.values() for word in (v is not None, *divmod(v or 0, 2**32))]
    told = from_each_process(mesh, words)
    for column, name in enumerate(settings):
        values = {}
        for process, row in told.items():
            given, high, low = row[3 * column : 3 * column + 3]
            values[process] = high * 2**32 + low if given else None
        if len(set(values.values())) > 1:
            listed = ", ".join(
                f"process {process} has {value}" for process, value in values.items()
            )
            raise ValueError(f"The hosts disagree on the {name}: {listed}. Give all the same.")
