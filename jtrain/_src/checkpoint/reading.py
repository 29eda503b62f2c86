"""Reading the leaves of one step, and finding the damaged ones."""

import concurrent.futures
import itertools
import math
from collections.abc import Collection
from typing import Any

import jax

from jtrain._src.checkpoint import checksum, leaves, storage
from jtrain._src.checkpoint.hosts import Hosts
from jtrain._src.checkpoint.leaves import Entry
from jtrain._src.checkpoint.manifest import Manifest, damaged

# So many stored blocks, each at most a shard, are in a process's memory while a step is checked.
_READERS = 8


def read(
    hosts: Hosts, folder: Any, manifest: Manifest, shardings: dict[int, Any]
) -> dict[int, Any]:
    """Returns the stored arrays of the numbered leaves. One without a sharding comes from NumPy."""
    entries = {i: entry for i in shardings if leaves.in_folder(entry := manifest["leaves"][i])}
    arrays = storage.read_arrays(folder, {i: shardings[i] for i in entries})
    errors = [error for error in arrays.values() if isinstance(error, Exception)]

    def unread() -> list[int]:
        for error in errors:
            if isinstance(error, MemoryError | jax.errors.JaxRuntimeError):
                raise error  # The devices' fault, and not the files'.
        return [i for i, entry in entries.items() if not leaves.has_shape(arrays[i], entry)]

    lacking = set(itertools.chain(*hosts.each(unread)))
    there = [i for i in entries if i not in lacking]
    sound = leaves.matching([entries[i] for i in there], [arrays[i] for i in there])
    own = [i for i, matches in zip(there, sound, strict=True) if not matches]
    if faults := _faults(entries, lacking, set(itertools.chain(*hosts.each(lambda: own)))):
        raise damaged(folder, faults) from next(iter(errors), None)
    return arrays


def faults_of(hosts: Hosts, folder: Any, manifest: Manifest) -> str:
    """Names a step's damaged leaves, if any. The processes share the reading, and use no device."""
    entries = {i: entry for i, entry in enumerate(manifest["leaves"]) if leaves.in_folder(entry)}
    sums, lacking = dict.fromkeys(entries, 0), set()
    for number, term in itertools.chain(*hosts.each(lambda: _own_terms(folder, entries))):
        if term is None:
            lacking.add(number)
        else:
            sums[number] = (sums[number] + term) % checksum.MODULUS
    changed = [i for i, entry in entries.items() if sums[i] != entry.get("sum", entry.get("crc32"))]
    return _faults(entries, lacking, changed)


def _faults(entries: dict[int, Entry], lacking: Collection[int], changed: Collection[int]) -> str:
    return "; ".join(
        f"{entry['path']} {'cannot be read' if i in lacking else 'does not match its checksum'}"
        for i, entry in entries.items()
        if i in lacking or i in changed
    )


def _own_terms(folder: Any, entries: dict[int, Entry]) -> list[tuple[int, int | None]]:
    """Returns a leaf's number and a term of its checksum, or None, for this process's blocks.

    With all leaves laid end to end, each process takes the blocks that begin in its stretch.
    """
    sizes = {i: math.prod(entry["shape"]) for i, entry in entries.items()}
    offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    stretch, own = math.ceil(sum(sizes.values()) / jax.process_count()), jax.process_index()
    unopened: list[tuple[int, int | None]] = []
    blocks = []
    for i, opening in storage.open_arrays(folder, list(entries)).items():
        if opening.exception() or not leaves.has_shape(array := opening.result(), entries[i]):
            unopened.append((i, None))
            continue
        indices = _indices(array, entries[i])
        for k, index in enumerate(indices):
            if (offsets[i] + sizes[i] * k // len(indices)) // stretch == own:
                blocks.append((i, array, index))

    def term(i: int, array: Any, index: tuple[slice, ...]) -> tuple[int, int | None]:
        try:
            block = array[index].read().result()
        except (ValueError, OSError):
            return i, None
        if "crc32" in entries[i]:
            return i, leaves.crc32(block)
        return i, checksum.of_block(block, index, array.shape)

    with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
        return unopened + list(pool.map(lambda block: term(*block), blocks))


def _indices(array: Any, entry: Entry) -> list[tuple[slice, ...]]:
    """Returns the index of each stored block. Format 1 can check only a whole array."""
    block = array.shape if "crc32" in entry else array.chunk_layout.read_chunk.shape or ()
    along = (
        [slice(start, min(start + size, length)) for start in range(0, length, size)]
        for length, size in zip(array.shape, block, strict=True)
    )
    return list(itertools.product(*along))
