"""The batches of a dataset or a mixture: batch `step` is a function of the step alone."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jtrain._src.core.batch import Batch
from jtrain._src.data import workers
from jtrain._src.data.examples import Transform
from jtrain._src.data.order import mixed, shuffled
from jtrain._src.data.padding import padded
from jtrain._src.data.placement import Placement
from jtrain._src.data.prefetch import ReadAhead
from jtrain._src.data.reader import Reader
from jtrain._src.data.sources import Source

# The order is worked out for about so many examples at a time, to spread NumPy's overhead.
_ORDER_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class Batches:
    """What `DistributedDataset.batches` returns. Each iteration begins again at `start`."""

    _sources: tuple[Source, ...]
    _weights: tuple[float, ...] | None  # Of a mixture.
    _placements: tuple[Placement, ...]  # For a full batch, and for a short one if there is any.
    _batch_size: int
    _seed: int | None
    _epochs: int | None
    _start: int
    _prefetch: int
    _last: str
    _transform: Transform | None
    _workers: int

    @property
    def steps_per_epoch(self) -> int:
        if self._weights:
            raise TypeError(
                "A mixture has no epochs: each of its datasets repeats at its own pace."
            )
        full, rest = divmod(self._sources[0].size, self._batch_size)
        return full + (rest > 0 and self._last != "drop")

    def __len__(self) -> int:
        if self._epochs is None:
            raise TypeError("With epochs=None the batches never end, so they have no length.")
        return max(self._epochs * self.steps_per_epoch - self._start, 0)

    def __iter__(self) -> Iterator[Batch]:
        reader = Reader(self._sources, self._transform, self._seed)
        # Copying from memory takes less than handing over between threads, and JAX's asynchronous
        # dispatch overlaps it with the step before.
        at_hand = not reader.by_example and all(source.in_memory for source in self._sources)
        with contextlib.ExitStack() as stack:
            if at_hand or not (self._prefetch or self._workers):
                reads = self._reads(reader)
            else:
                reads = stack.enter_context(self._ahead(reader))
            for placement, batch in reads:
                # On the caller's thread, since processes must keep their collectives in one order.
                yield placement.place(batch)

    @contextlib.contextmanager
    def _ahead(self, reader: Reader) -> Iterator[Iterator[tuple[Placement, Batch]]]:
        """Gives what `_reads` does. A thread for each worker, or one in all, takes its turns."""
        threads: list[ReadAhead[tuple[Placement, Batch]]] = []
        try:
            # The workers end first, which frees the threads that wait for them.
            with contextlib.ExitStack() as stack:
                pool: Sequence[workers.Worker | None] = [None]
                if self._workers and reader.by_example:
                    pool = stack.enter_context(workers.started(self._workers, *reader.setup))
                for first, worker in enumerate(pool):
                    reads = self._reads(reader, worker, first, len(pool))
                    threads.append(ReadAhead(reads, max(self._prefetch, 1)))
                    threads[-1].resume()
                yield map(next, itertools.cycle(threads))
        finally:
            reader.stop()
            for thread in threads:
                thread.pause()

    def _reads(
        self, reader: Reader, worker: workers.Worker | None = None, first: int = 0, every: int = 1
    ) -> Iterator[tuple[Placement, Batch]]:
        steps = self._mixed_steps(self._weights) if self._weights else self._epoch_steps()
        for placement, draws in itertools.islice(steps, first, None, every):
            mask: Any = np.ones(len(draws), bool) if self._last == "pad" else None
            yield placement, padded(Batch(reader.read(draws, worker), mask), len(placement.rows))

    def _epoch_steps(self) -> Iterator[tuple[Placement, np.ndarray]]:
        """Yields, for each step, its placement and the draws of this process's real examples."""
        size, step = self._sources[0].size, self._start
        alike = self.steps_per_epoch + 1 - len(self._placements)
        while size and (self._epochs is None or step < self._epochs * self.steps_per_epoch):
            epoch, first = divmod(step, self.steps_per_epoch)
            placement = self._placements[first == alike]
            positions = self._positions(placement, first)[: max(alike - first, 1)]
            real = positions < size
            found = positions[real]
            if self._seed is not None:
                found = shuffled(found, size, self._seed, epoch)
            draws = np.stack(np.broadcast_arrays(0, epoch, found), axis=1)
            yield from ((placement, part) for part in np.split(draws, real.sum(1).cumsum()[:-1]))
            step += len(positions)

    def _mixed_steps(self, weights: tuple[float, ...]) -> Iterator[tuple[Placement, np.ndarray]]:
        (placement,), sizes = self._placements, [source.size for source in self._sources]
        for first in itertools.count(self._start, len(self._positions(placement, 0))):
            positions = self._positions(placement, first)
            draws = mixed(positions.ravel(), sizes, weights, self._seed)
            yield from ((placement, part) for part in draws.reshape(*positions.shape, 3))

    def _positions(self, placement: Placement, first: int) -> np.ndarray:
        """Returns this process's places in the order, with a row for each of some steps."""
        steps = first + np.arange(max(_ORDER_CHUNK // max(len(placement.rows), 1), 1))
        return steps[:, None] * self._batch_size + placement.rows[placement.rows < self._batch_size]
