"""Running a function of the loss over batches, without gradients."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrain._src.core.batch import Batch, Loss, as_batch, batch_size
from jtrain._src.core.checks import check_alive
from jtrain._src.core.placing import adopt, shard
from jtrain._src.core.programs import Traced
from jtrain._src.core.tree import PyTree, overwritten, structure_of
from jtrain._src.data.dataset import Batchable
from jtrain._src.nn.scope import Scope
from jtrain._src.nn.variables import stream_counts
from jtrain._src.train.call import LossFn, Model, check_model, handed
from jtrain._src.train.extra import Bound, advanced, checked_extra, write_back
from jtrain._src.train.precision import checked_dtype
from jtrain._src.train.split import Split, located, on_devices
from jtrain._src.train.whole import keyed, whole


class Placed(NamedTuple):
    """A batch on its devices, and how many rows came before it."""

    batch: Batch
    first: np.uint32


class Sweep:
    """Runs `fn(loss_fn, *own, scope, params, state, batch)` in pieces and on devices.

    It is traced once for each type of batch, so it sees what the loss closes over now.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        loss_fn: LossFn,
        split: Split,
        params: PyTree,
        state: PyTree,
        key: jax.Array | None,
        extra: tuple[PyTree, ...],
        compute_dtype: Any,
    ) -> None:
        check_model(params, state, key)
        self._fn, self._loss_fn, self._dtype = fn, loss_fn, checked_dtype(compute_dtype)
        self._extra, extra = extra, checked_extra(extra)
        check_alive((params, state, extra), "(params, state, extra)")
        shared = adopt((params, state, key, extra), split.devices.mesh)
        self._split = split.holding(shared)
        self._leaves, self._structure = jax.tree.leaves(shared), structure_of(shared)
        self._programs: dict[Any, Traced] = {}

    def placed(self, batches: Iterable[Batch | PyTree]) -> Iterator[tuple[Batch, Placed]]:
        """Yields each batch that has rows, as it came and as `run` takes it. There must be one."""
        if isinstance(batches, Batch | Batchable | Mapping | jax.Array | np.ndarray):
            raise TypeError(
                f"batches must be an iterable of batches, got one {type(batches).__name__}. Pass "
                "[batch], or DistributedDataset(data).batches(batch_size)."
            )
        rows, (mesh, axes, _) = 0, self._split.devices
        for batch in filter(batch_size, map(as_batch, batches)):
            yield batch, Placed(shard(batch, mesh, axes), np.uint32(rows % 2**32))
            rows += batch_size(batch)
        if not rows:
            raise ValueError("batches is empty. If it is a generator, an earlier loop used it up.")

    def run(self, batch: Placed, *own: Any, check: Callable[[Any], None] | None = None) -> Any:
        result, counts, moved = self.program(batch, *own, check=check)(self._leaves, batch, own)
        if counts or moved:
            write_back(self._extra, moved)
            params, state, key, extra = self._structure.unflatten(self._leaves)
            shared = params, overwritten(state, counts), key, advanced(extra, moved)
            self._leaves = jax.tree.leaves(shared)
        return result

    def program(
        self, batch: Placed, *own: Any, check: Callable[[Any], None] | None = None
    ) -> Traced:
        """Returns the program for such arguments. A new one shows its `shapes` to `check`."""
        leaves, structure = jax.tree.flatten((batch, own))
        signature = structure, *map(jax.typeof, leaves)
        if (program := self._programs.get(signature)) is None:
            program = self._programs[signature] = Traced(self._placed, self._leaves, batch, own)
            if check:
                check(program.shapes[0])
        return program

    def _placed(self, leaves: list[Any], placed: Placed, own: Any) -> Any:
        shared = self._structure.unflatten(leaves)
        split = located(self._split, placed.batch, shared)
        return on_devices(self._local, split, shared, placed, own)

    def _local(self, split: Split, shared: Any, placed: Placed, own: Any) -> Any:
        params, state, key, extra = shared
        key = None if key is None else jax.random.fold_in(key, 0)
        bound = Bound(self._loss_fn, extra, self._dtype)
        batch = keyed(placed.batch, key, split, placed.first.astype(np.int32))

        def model(params: PyTree, state: PyTree, batch: Batch) -> Any:
            return bound.call(params, state, bound.variables, batch)[0]

        cut, args = whole(functools.partial(self._fn, model, *own), split, params, state, batch)
        result, counts = cut(*args), {}
        # Keys of the batch are mixed into the streams, and make each batch's numbers its own.
        if batch.keys is None and stream_counts(state):
            cut, args = whole(functools.partial(_draws, model), split, params, state, batch)
            counts = cut(*args)
        if bound.variables is None:
            return result, counts, {}
        writes = functools.partial(_writes, bound)
        cut, args = whole(writes, split, (params, state), bound.variables, batch)
        return result, counts, bound.moved(overwritten(bound.variables, cut(*args)))


def _draws(model: LossFn, scope: Scope, params: PyTree, state: PyTree, batch: Batch) -> Any:
    """Returns the counts of the model's streams that a call moves, for the next batch."""
    result, old = model(params, handed(state, scope), batch), stream_counts(state)
    new = stream_counts(result.state) if isinstance(result, Loss) else {}
    return {name: new[name] for name in old if new.get(name, old[name]) is not old[name]}


def _writes(bound: Bound, scope: Scope, shared: Any, variables: PyTree, batch: Batch) -> Any:
    """Returns what a call writes to second networks. The compiler drops the rest of the call."""

    def loss_fn(shared: Any, variables: PyTree, batch: Batch) -> Loss:
        return Loss(jnp.zeros(()), state=bound.call(*shared, variables, batch)[1])

    return Model(loss_fn, scope, shared, variables, batch)(shared, variables, batch).written.state
