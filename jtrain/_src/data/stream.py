"""Batches from another loader, padded and placed."""

import contextlib
import zlib
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jtrain._src.core.batch import Batch, round_up
from jtrain._src.core.checks import check_alike, check_flags, check_int, check_mask, common_length
from jtrain._src.core.intake import native, stays_on_host
from jtrain._src.core.tree import PyTree
from jtrain._src.data.agreement import from_each_process, gathered, processes_of
from jtrain._src.data.columns import columns, of_one_kind
from jtrain._src.data.padding import padded
from jtrain._src.data.placement import (
    by_rows,
    emptied,
    joined,
    length_of,
    plan_placement,
    rows_of,
    shards_of,
)
from jtrain._src.data.prefetch import ReadAhead

_ENDED, _FAILED, _READ = range(3)


def stream(
    iterable: Iterable[Batch | PyTree],
    *,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] | None = None,
    batch_size: int | None = None,
    prefetch: int = 0,
    local: bool = False,
) -> Iterable[Batch]:
    """Takes batches from any loader, such as PyTorch's, grain's or a generator, and places them.

    If the mesh spans processes, each gives its own batches, and a global batch joins one from each.
    They may differ in length, and a process that runs out goes on until all have, so every example
    counts once and none waits for ever. The order, and resuming it, are the loader's business.

    Args:
      iterable: this process's batches: pytrees of arrays with the examples first, or `Batch`es
        with a mask. Strings stay on the host.
      mesh: yields global arrays that are sharded over this mesh, in place of NumPy arrays.
      data_axes: the mesh's axis or axes that shard the examples. The default is the first.
      batch_size: the number of examples in this process's full batches. Shorter ones are padded
        to it and masked, so that the step compiles once.
      prefetch: how many batches a thread reads ahead. With 0, nothing is taken from `iterable` that
        has not been yielded. If `iterable` is an iterator, the next loop over this stream begins
        with what was read ahead.
      local: says that these batches are for this process alone, though there are several.

    Returns:
      An iterable of `Batch`, which iterates over `iterable` anew each time. The batches have a mask
      only if `batch_size` is given or if they came with one.

    Raises:
      ValueError: if there are several processes, and neither a mesh that joins them nor `local`.
        While iterating, if a batch is longer than `batch_size`, or if the processes' batches
        differ in more than their length.
      RuntimeError: while iterating, if another process's loader has failed.

    Examples:
      >>> loader = [{"x": np.arange(3)}, {"x": np.arange(2)}]
      >>> [batch.mask.tolist() for batch in jt.stream(loader, batch_size=3)]
      [[True, True, True], [True, True, False]]
    """
    if isinstance(iterable, Batch | Mapping | str | jax.Array | np.ndarray):
        raise TypeError(
            f"iterable must yield batches, got one {type(iterable).__name__}. To cut arrays into "
            "batches, use DistributedDataset(data).batches(batch_size)."
        )
    size = None if batch_size is None else check_int("batch_size", batch_size)
    sharding = by_rows(mesh, data_axes)
    check_flags(local=local)
    spans = mesh is not None and mesh.is_multi_process
    if local and spans:
        raise ValueError(
            "local=True keeps the batches in this process, but the mesh spans several."
        )
    if jax.process_count() > 1 and not spans and not local:
        raise ValueError(
            f"Each of the {jax.process_count()} processes would work on its own batches, and "
            "nothing would join them. Give a mesh of all jax.devices() here and to the step or "
            "evaluate. If the batches are meant for this process alone, pass local=True."
        )
    return _Stream(iterable, sharding, size, check_int("prefetch", prefetch, 0))


class _Stream:
    def __init__(
        self,
        iterable: Iterable[Any],
        sharding: NamedSharding | None,
        batch_size: int | None,
        prefetch: int,
    ) -> None:
        self._iterable, self._sharding = iterable, sharding
        self._batch_size, self._prefetch = batch_size, prefetch
        self._unfinished: ReadAhead[Batch] | None = None  # Of a loop that has not reached the end.

    def __iter__(self) -> Iterator[Batch]:
        with contextlib.closing(self._own()) as own:
            if self._sharding is not None and not self._sharding.is_fully_addressable:
                yield from self._across_hosts(own, self._sharding)
                return
            for batch in own:
                size, masked = self._batch_size or length_of(batch), batch.mask is not None
                size = max(size, 1) if masked else size
                placement = plan_placement(size, 1, 0, self._sharding, None, masked)
                yield placement.place(padded(batch, len(placement.rows)))

    def _own(self) -> Generator[Batch, None, None]:
        """Yields this process's batches, beginning with any that an earlier loop left."""
        if not self._prefetch:
            yield from map(self._taken, self._iterable)
            return
        ahead = self._unfinished
        if ahead is not None and not isinstance(self._iterable, Iterator):
            ahead.finish()  # The loader begins anew, and may reset what that thread is using.
            ahead = None
        if ahead is None:
            ahead = ReadAhead(map(self._taken, self._iterable), self._prefetch)
        self._unfinished = ahead
        try:
            yield from ahead
            self._unfinished = None
        finally:
            ahead.pause()

    def _taken(self, item: Any) -> Batch:
        """Checks a loader's batch and copies it, since some loaders use their buffers again."""
        batch = item if isinstance(item, Batch) else Batch(item)
        if batch.keys is not None:
            raise ValueError("A stream takes no Batch.keys. Pass key= to train_init or evaluate.")
        batch = jax.tree.map(_copy, columns(batch, "batch"))
        size = length_of(batch)
        batch = batch._replace(
            data=of_one_kind(batch.data, lambda row: f"the batch's example {row}")
        )
        if self._batch_size is not None and size > self._batch_size:
            raise ValueError(
                f"The loader gave a batch of {size} examples, but batch_size={self._batch_size}. "
                "Give the size of this process's longest batch."
            )
        if batch.mask is not None:
            check_mask(batch.mask)
            common_length((np.asarray(batch.mask), np.empty(size)), "(batch.mask, batch.data)")
        return batch if batch.mask is None and self._batch_size is None else _masked(batch)

    def _across_hosts(self, own: Iterator[Batch], sharding: NamedSharding) -> Iterator[Batch]:
        """Before each step the processes tell each other what they hold, with one collective."""
        mesh: Any = sharding.mesh
        processes, shards = processes_of(mesh), shards_of(sharding)
        if any(len(rows_of(p, shards, sharding)) * len(processes) != shards for p in processes):
            raise ValueError(
                "Each process has its own stream, but on this mesh they do not hold equal parts of "
                "the examples. Choose data_axes along which the processes differ."
            )
        while True:
            try:
                batch = next(own, None)
            except Exception:
                from_each_process(mesh, [*_Held(_FAILED)])
                raise
            words = from_each_process(mesh, [*self._held(batch)])
            held = {process: _Held(*word) for process, word in words.items()}
            if failed := [process for process, each in held.items() if each.state == _FAILED]:
                raise RuntimeError(f"The loader of process {failed[0]} failed. See its error.")
            if all(each.state == _ENDED for each in held.values()):
                return
            if batch is None or len({(each.state, each.form) for each in held.values()}) > 1:
                empty = _agreed(mesh, batch)
                batch = empty if batch is None else batch
            lengths = [each.length for each in held.values()]
            if any(each.masked for each in held.values()):
                size = round_up(max(1, *lengths) * len(processes), shards)
                placement = plan_placement(size, len(processes), 0, sharding, None)
                yield placement.place(padded(_masked(batch), len(placement.rows)))
            elif len(set(lengths)) > 1 or sum(lengths) % shards:
                yield joined(batch, sharding)
            elif sum(lengths):
                yield plan_placement(sum(lengths), len(processes), 0, sharding, None).place(batch)

    def _held(self, batch: Batch | None) -> "_Held":
        if batch is None:
            return _Held(_ENDED)
        form = zlib.crc32(repr(jax.tree.map(_describe, batch.data)).encode())
        return _Held(_READ, self._batch_size or length_of(batch), form, batch.mask is not None)


class _Held(NamedTuple):
    """What a process tells the others about its next batch."""

    state: int
    length: int = 0
    form: int = 0  # A checksum of all but the length.
    masked: int = False


def _copy(leaf: Any) -> Any:
    return native(np.array(leaf)) if isinstance(leaf, np.ndarray) else leaf


def _masked(batch: Batch) -> Batch:
    mask: Any = np.ones(length_of(batch)) if batch.mask is None else batch.mask
    return Batch(batch.data, mask.astype(bool))


def _describe(leaf: Any) -> str:
    if stays_on_host(leaf):
        return "text"
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(leaf))
    return f"{dtype}{list(np.shape(leaf)[1:])}" if np.ndim(leaf) else f"{dtype} {leaf}"


def _agreed(mesh: Mesh, batch: Batch | None) -> Batch:
    """Returns a batch without rows, like those of the processes that still have some."""
    forms = gathered(mesh, None if batch is None else emptied(Batch(batch.data)))
    (name, first), *rest = [
        (f"process {process}'s batch", form) for process, form in forms.items() if form is not None
    ]
    fix = "Only their first axis, shown as 0, may differ: pad the others to a fixed length."
    for other_name, other in rest:
        check_alike(other_name, other.data, name, first.data, fix)
        kinds = [jax.tree.map(_describe, each.data) for each in (other, first)]
        if kinds[0] != kinds[1]:
            raise ValueError(
                f"{other_name} is {kinds[0]}, but {name} is {kinds[1]}. Give all the same dtypes "
                "and the same scalars."
            )
    return first
