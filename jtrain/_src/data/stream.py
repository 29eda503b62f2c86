"""Batches from another loader, padded and placed."""

import dataclasses
import functools
import itertools
import pickle
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jtrain._src.core.batch import Batch, map_rows, round_up, without_scalars
from jtrain._src.core.checks import check_alike, check_int, check_mask, common_length
from jtrain._src.core.intake import native, stays_on_host
from jtrain._src.core.tree import PyTree
from jtrain._src.data.agreement import from_each_process
from jtrain._src.data.placement import by_rows, padded, plan_placement, shards_of
from jtrain._src.data.prefetch import ahead, threads
from jtrain._src.data.sources import columns

_ENDED, _FAILED, _READ = range(3)


def stream(
    iterable: Iterable[Batch | PyTree],
    *,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] | None = None,
    batch_size: int | None = None,
    prefetch: int = 0,
) -> Iterable[Batch]:
    """Takes batches from any loader, such as PyTorch's, grain's or a generator, and places them.

    If the mesh spans processes, each gives its own batches, and a global batch joins one from each.
    A process that runs out goes on with masked rows until all have, so every example counts once
    and none waits for ever. The order, and resuming it, are the loader's business.

    Args:
      iterable: this process's batches: pytrees of arrays with the examples first, or `Batch`es
        with a mask. Strings stay on the host.
      mesh: yields global arrays that are sharded over this mesh, in place of NumPy arrays.
      data_axes: the mesh's axis or axes that shard the examples. The default is the first.
      batch_size: the number of examples in this process's full batches. Shorter ones are padded
        to it, so that the step compiles once.
      prefetch: how many batches a thread reads ahead. With 0, nothing is taken from `iterable` that
        has not been yielded.

    Returns:
      An iterable of `Batch`, which iterates over `iterable` anew each time. The batches have a mask
      if `batch_size` is given, if the mesh spans processes, or if they came with one.

    Raises:
      ValueError: while iterating, if a batch is longer than `batch_size`, or if the processes'
        batches differ in more than their length.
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
    return _Stream(iterable, by_rows(mesh, data_axes), size, check_int("prefetch", prefetch, 0))


@dataclasses.dataclass(frozen=True)
class _Stream:
    iterable: Iterable[Any]
    sharding: NamedSharding | None
    batch_size: int | None
    prefetch: int

    def __iter__(self) -> Iterator[Batch]:
        read = functools.partial(next, map(self._taken, self.iterable), None)
        with threads(1) as pool:
            own = ahead(pool, itertools.repeat(read), self.prefetch)
            if self.sharding is not None and not self.sharding.is_fully_addressable:
                yield from self._joined(own, self.sharding)
                return
            while (batch := next(own)) is not None:
                size, masked = self.batch_size or _length(batch), batch.mask is not None
                placement = plan_placement(max(size, 1), 1, 0, self.sharding, None, masked)
                yield placement.place(padded(batch, len(placement.rows)))

    def _taken(self, item: Any) -> Batch:
        """Checks a loader's batch and copies it, since some loaders use their buffers again."""
        batch = item if isinstance(item, Batch) else Batch(item)
        if batch.keys is not None:
            raise ValueError("A stream takes no Batch.keys. Pass key= to train_init or evaluate.")
        batch = map_rows(lambda leaf: native(np.array(leaf)), columns(batch, "batch"))
        size = _length(batch)
        if self.batch_size is not None and size > self.batch_size:
            raise ValueError(
                f"The loader gave a batch of {size} examples, but batch_size={self.batch_size}. "
                "Give the size of this process's longest batch."
            )
        if batch.mask is not None:
            check_mask(batch.mask)
            common_length((np.asarray(batch.mask), np.empty(size)), "(batch.mask, batch.data)")
            return batch._replace(mask=np.asarray(batch.mask, bool))
        spans = self.sharding is not None and not self.sharding.is_fully_addressable
        needs_mask = self.batch_size or spans or not size
        return batch._replace(mask=np.ones(size, bool)) if needs_mask else batch

    def _joined(self, own: Iterator[Batch | None], sharding: NamedSharding) -> Iterator[Batch]:
        """Before each step the processes tell each other what they hold, with one collective."""
        mesh: Any = sharding.mesh
        processes, shards = len({d.process_index for d in mesh.devices.flat}), shards_of(sharding)
        if len(plan_placement(shards, processes, 0, sharding, None).rows) * processes != shards:
            raise ValueError(
                "On this mesh several processes hold the same examples, but each has its own "
                "stream. Choose data_axes along which the processes differ."
            )
        while True:
            try:
                batch = next(own)
            except Exception:
                from_each_process(mesh, [_FAILED, 0, 0])
                raise
            own_word = [_ENDED, 0, 0]
            if batch is not None:
                shapes = zlib.crc32(repr(jax.tree.map(_describe, _emptied(batch))).encode())
                own_word = [_READ, self.batch_size or _length(batch), shapes]
            words = from_each_process(mesh, own_word)
            if failed := [process for process, word in words.items() if word[0] == _FAILED]:
                raise RuntimeError(f"The loader of process {failed[0]} failed. See its error.")
            if all(word[0] == _ENDED for word in words.values()):
                return
            if len({(word[0], word[2]) for word in words.values()}) > 1:
                empty = _agreed(mesh, batch)
                batch = empty if batch is None else batch
            size = round_up(max(1, *(word[1] for word in words.values())) * processes, shards)
            placement = plan_placement(size, processes, 0, sharding, None)
            yield placement.place(padded(batch, len(placement.rows)))  # type: ignore[arg-type]


def _length(batch: Batch) -> int:
    return common_length(without_scalars(batch.data), "batch.data")


def _emptied(batch: Batch) -> Batch:
    return map_rows(lambda leaf: leaf[:0], batch)


def _describe(leaf: Any) -> str:
    if stays_on_host(leaf):
        return "text"
    return f"{jax.dtypes.canonicalize_dtype(np.result_type(leaf))}{list(np.shape(leaf)[1:])}"


def _agreed(mesh: Mesh, batch: Batch | None) -> Batch:
    """Returns a batch without rows, like those of the processes that still have some."""
    own = b"" if batch is None else pickle.dumps(_emptied(batch))
    lengths = {process: word[0] for process, word in from_each_process(mesh, [len(own)]).items()}
    sent = from_each_process(mesh, list(own.ljust(max(lengths.values()))))
    (name, first), *rest = [
        (f"process {process}'s batch", pickle.loads(bytes(sent[process])))
        for process in lengths
        if lengths[process]
    ]
    fix = "Only their first axis, shown as 0, may differ: pad the others to a fixed length."
    for other_name, other in rest:
        check_alike(other_name, other.data, name, first.data, fix)
        kinds = [jax.tree.map(_describe, each.data) for each in (other, first)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"{other_name} is {kinds[0]}, but {name} is {kinds[1]}. Cast them.")
    return first
