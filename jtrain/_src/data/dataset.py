"""A dataset that several workers share."""

import operator
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jtrain._src.core.checks import check_int
from jtrain._src.core.tree import PyTree
from jtrain._src.data.agreement import check_agreement
from jtrain._src.data.batches import Batches
from jtrain._src.data.examples import Transform
from jtrain._src.data.placement import by_rows, plan_placement
from jtrain._src.data.reader import Reader
from jtrain._src.data.sources import Source, as_source

_LAST = "pad", "short", "drop"


class Batchable:
    """What a dataset and a mixture of datasets have in common.

    `by_default` says that `num_workers` was not given, but is the number of JAX processes.
    """

    def __init__(
        self,
        sources: tuple[Source, ...],
        weights: tuple[float, ...] | None,
        num_workers: int,
        rank: int,
        by_default: bool,
    ) -> None:
        self._sources, self._weights, self._by_default = sources, weights, by_default
        self.num_workers, self.rank = num_workers, rank

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epochs: int | None = 1,
        start: int = 0,
        mesh: Mesh | None = None,
        devices: int | None = None,
        prefetch: int = 2,
        last: str | None = None,
        data_axes: Hashable | Sequence[Hashable] | None = None,
        transform: Transform | None = None,
        workers: int = 0,
    ) -> Batches:
        """Cuts the data into global batches, and yields this process's part of each.

        Every process takes the same number of steps, and the global batches are the same for any
        number of processes and any `workers`.

        Args:
          batch_size: the number of examples in a global batch. The processes and devices need not
            divide it.
          seed: shuffles each epoch, in an order that depends on the seed and the epoch alone.
            None keeps the order of the data.
          epochs: how often to go through the data. None never ends, and a mixture needs it.
          start: how many batches to skip, without reading them: `int(train_state.step)` resumes.
          mesh: yields global arrays that are sharded over this mesh, in place of NumPy arrays. If
            it spans processes, all must make this call, with the same arguments.
          devices: yields leaves of shape `(devices, rows, ...)`, for `pmap`.
          prefetch: how many batches are read ahead, by each worker if there are any.
          last: what becomes of an epoch's last few examples. "short" gives a smaller batch, which
            compiles once more, and "drop" leaves them out. With those two, no batch has a mask.
            "pad" fills their batch with masked zeros, so all batches have one shape and a mask.
            The default is "short", or "pad" with `devices`, whose arrays must divide.
          data_axes: the mesh's axis or axes that shard the examples. The default is the first.
          transform: `(example, rng) -> example`, to decode, pad or augment. `rng` is a NumPy
            `Generator` that depends on the seed, the epoch and the example alone.
          workers: how many processes read and transform for this one. Each gets a copy of the
            source and the transform, and lives for one loop over the result.

        Returns:
          An iterable of `Batch`, with a `len` unless it never ends. Strings stay on the host.

        Raises:
          ValueError: if several processes have no mesh that joins them or disagree on an argument,
            if `devices` do not divide a batch without padding, or, while iterating, if two
            examples differ in shape or one lacks a value.
          RuntimeError: while iterating, if a worker dies. This and any error of the source or the
            transform names the example's index.

        Examples:
          >>> dataset = jt.DistributedDataset(np.arange(3))
          >>> for batch in dataset.batches(2, transform=lambda x, rng: 10 * x + 1):
          ...     print(batch.data)
          [ 1 11]
          [21]
        """
        batch_size, start = check_int("batch_size", batch_size), check_int("start", start, 0)
        seed = None if seed is None else check_int("seed", seed, 0)
        epochs = None if epochs is None else check_int("epochs", epochs, 0)
        prefetch, workers = check_int("prefetch", prefetch, 0), check_int("workers", workers, 0)
        size = sum(source.size for source in self._sources)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of (example, rng), got {transform!r}.")
        if self._weights and epochs is not None:
            raise ValueError(
                "A mixture has no epochs. Pass epochs=None, and leave the loop after enough steps."
            )
        if seed is not None and seed >= 2**64:
            raise ValueError(f"seed must fit in 64 bits, got {seed}.")
        if epochs is None and not size:
            raise ValueError("The dataset is empty, so epochs=None would never yield a batch.")
        if last is None:
            last = "short" if devices is None else "pad"
        if last not in _LAST:
            raise ValueError(f"last must be 'pad', 'short' or 'drop', got {last!r}.")
        rest = 0 if self._weights else size % batch_size
        if last == "drop" and 0 < size == rest:
            raise ValueError(
                f"last='drop' would drop all {rest} examples. Give a batch_size of at most that."
            )
        sharding = by_rows(mesh, data_axes)
        spans = mesh is not None and mesh.is_multi_process
        if self._by_default and self.num_workers > 1 and not spans and devices is None:
            raise ValueError(
                f"Each of the {self.num_workers} processes would get only its part of each batch, "
                "and nothing would join them. Give a mesh of all jax.devices() here and to the "
                "step or evaluate. Or give DistributedDataset num_workers=1, for all of the data "
                "in this process, or num_workers=jax.process_count(), to join the parts yourself."
            )
        placements = tuple(
            plan_placement(rows, self.num_workers, self.rank, sharding, devices, last == "pad")
            for rows in ([batch_size, rest] if last == "short" and rest else [batch_size])
        )
        if mesh is not None and spans:
            settings = {"batch_size": batch_size, "seed": seed, "epochs": epochs, "start": start}
            settings["index of last in ('pad', 'short', 'drop')"] = _LAST.index(last)
            mixture = repr((self._weights, [source.size for source in self._sources])).encode()
            settings["checksum of the mixture's weights and lengths"] = zlib.crc32(mixture)
            samples = repr([source.checksum() for source in self._sources]).encode()
            settings["checksum of the data, which each must hold whole and in one order"] = (
                zlib.crc32(samples)
            )
            check_agreement(mesh, {"dataset's length": size, **settings})
        order = batch_size, seed, epochs, start
        reading = prefetch, last, transform, workers
        return Batches(self._sources, self._weights, placements, *order, *reading)


class DistributedDataset(Batchable):
    """A dataset that several processes share: each has a block of it, and a part of each batch.

    Like PyTorch's `DataLoader` with a `DistributedSampler`, but no example is repeated or dropped
    to make the shares even, and the batches do not depend on the number of processes.

    Args:
      data: a pytree of equally long arrays, such as `(inputs, outputs)` or a tokenizer's output, a
        table, or any source with `__len__` and `__getitem__`. One with `__getitems__`, such as a
        Hugging Face dataset, is read a batch at a time. No source is read here.
      num_workers: how many processes share the data. By default, all JAX processes, which
        `batches` must then join by a mesh or for `pmap`.
      rank: which of them this is, from zero. By default, this JAX process.

    Attributes:
      indices: this process's block. The first `n % num_workers` ranks have one example more.

    Raises:
      ValueError: if the arrays differ in length, or `rank` is missing or out of range.
      TypeError: if `data` cannot be indexed.

    Examples:
      >>> [jt.DistributedDataset(np.arange(10), 4, rank).indices for rank in range(4)]
      [range(0, 3), range(3, 6), range(6, 8), range(8, 10)]

    References:
      scirs2's [`DistributedDataset`](https://github.com/cool-japan/scirs).
    """

    def __init__(self, data: Any, num_workers: int | None = None, rank: int | None = None) -> None:
        if getattr(num_workers, "shape", ()):
            raise TypeError(
                "The second argument is num_workers. Pass several arrays as one tuple or dict: "
                "DistributedDataset((x, y))."
            )
        self._source = as_source(data)
        workers = jax.process_count() if num_workers is None else num_workers
        workers = check_int("num_workers", workers)
        if rank is None and workers not in (1, jax.process_count()):
            raise ValueError(
                f"num_workers={num_workers} is not the number of JAX processes, so jtrain cannot "
                "tell which worker this is. Pass rank too."
            )
        if rank is None:
            rank = jax.process_index() if workers > 1 else 0
        rank = check_int("rank", rank, 0)
        super().__init__((self._source,), None, workers, rank, num_workers is None)
        if self.rank >= self.num_workers:
            raise ValueError(
                f"rank={rank} is outside 0..{self.num_workers - 1} for num_workers="
                f"{self.num_workers}. Ranks count from zero."
            )
        size, extra = divmod(self._source.size, self.num_workers)
        first = self.rank * size + min(self.rank, extra)
        self.indices = range(first, first + size + (self.rank < extra))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> PyTree:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is outside this worker's {len(self)} examples.")
        return self._source.one(self.indices[index])

    def get(self, index: int) -> PyTree:
        """Returns an example of this worker's share, or None outside `0..len - 1`."""
        return self[index] if 0 <= index < len(self) else None

    @property
    def is_empty(self) -> bool:
        """Whether this worker's share is empty."""
        return not self.indices

    @property
    def input_shape(self) -> Any:
        """The shape of one input; of one whole example, if examples are not pairs."""
        return self._shapes()[0]

    @property
    def output_shape(self) -> Any:
        """The shape of one output; None if examples are not pairs."""
        return self._shapes()[1]

    def _shapes(self) -> Any:
        none = Reader(self._sources).read(np.zeros((0, 3), int))
        pair = none if isinstance(none, tuple | list) and len(none) == 2 else (none, None)
        return jax.tree.map(lambda leaf: leaf.shape[1:], pair)
