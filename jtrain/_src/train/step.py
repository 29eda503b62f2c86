"""The compiled training step."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jtrain._src.core.batch import Batch, as_batch
from jtrain._src.core.checks import check_alive, check_flags
from jtrain._src.core.placing import adopt, check_joined, shard, shardings_of, specs_of, unshared
from jtrain._src.core.sharding import device_bytes
from jtrain._src.core.spaces import is_host
from jtrain._src.core.tree import PyTree, structure_of
from jtrain._src.microbatch.plan import Memory, Plan
from jtrain._src.optim.calling import check_optimizer
from jtrain._src.sparse.stale import as_stored, as_unsettled
from jtrain._src.stats import grad_stats, leaf_stats
from jtrain._src.targets import finding
from jtrain._src.train.call import LossFn
from jtrain._src.train.extra import checked_extra, has_networks, write_back
from jtrain._src.train.info import StepInfo
from jtrain._src.train.precision import checked_dtype
from jtrain._src.train.split import Split, checked_split, located, on_devices
from jtrain._src.train.state import TrainState
from jtrain._src.train.update import Recipe

# With more steps waiting than cores to run them, XLA's collectives on the CPU can hang.
_MOST_AHEAD = 4


def make_train_step(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    *,
    micro_batches: int = 1,
    memory: Memory = None,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] | None = None,
    norm_over: str | int | None = None,
    sparse: Callable[[PyTree], PyTree] | None = None,
    donate: bool = True,
    stats_by_leaf: bool = False,
    histograms: bool = False,
    trainable: Any = None,
    compute_dtype: DTypeLike | None = None,
) -> "TrainStep":
    """Returns a compiled training step that is the same on any number of pieces and devices.

    The step takes the gradient of the whole batch's loss, as one device would, and applies the
    optimizer. If the loss or gradient is not finite, or the batch has no weight, only
    `TrainState.step` changes.

    Args:
      loss_fn: `loss_fn(params, state, batch, *extra)`, where `batch` is a `Batch` of all the
        examples. It returns a loss for each example or token, or a scalar, or either as `(loss,
        metrics)`, or a `Loss`. A model with a state must return the new one, in a `Loss`.
      optimizer: any optax optimizer. It gets those that it takes of the extra arguments `value`,
        `weight`, `grad`, `value_fn`, `obj_fn` and `grad_fn`. If the parameters are
        `optax.LookaheadParams`, the loss gets the fast ones.
      micro_batches: how many pieces each device cuts its examples into. It need not divide them.
      memory: a budget in bytes for each device's temporaries, the gradient included, or "auto" for
        what the device can give beside the state and the optimizer's work. It chooses
        `micro_batches`, unless that is more than one, and may also cut inside an example and
        compute values again.
      mesh: the devices to spread the batch over. Their number need not divide it. Leaves of the
        state that are sharded over the mesh stay so.
      data_axes: the mesh's axis or axes that shard the examples. The default is the first.
      norm_over: what jtrain's batch norm takes its statistics over: "batch", which None means too,
        or each `n` consecutive examples. "micro_batch" shows the loss one micro-batch at a time, as
        plain accumulation does, so the result then depends on the split.
      sparse: maps `batch.data` to the ids that the loss looks up in each embedding table, nested as
        the parameters are: `lambda data: {"embed": data["tokens"]}`. A table may get a tuple of
        arrays. Its gradient is then `Rows`.
      donate: whether the step reuses the memory of the state that it is given, which deletes that
        state.
      stats_by_leaf: whether `StepInfo.grad_stats` is a tree with statistics for each parameter.
      histograms: like `stats_by_leaf`, and adds a `histogram` of magnitudes to each, for
        `jtrain.plot`.
      trainable: which parameters are trained: a tree of bools like `params`, a prefix of one, or a
        function from `params` to one. The others get no gradient, and stay bit for bit. The
        default is what `train_init` was given, and the two must agree.
      compute_dtype: the dtype of matrix products and convolutions, as in `autocast`.

    Returns:
      `step(train_state, batch, *extra) -> (TrainState, StepInfo)`. The batch is a `Batch`, or a
      pytree of arrays with the examples first. `extra` goes on to the loss, and is neither cut,
      differentiated nor stored. An NNX module in it is updated in place, as under `nnx.jit`.
      `step.plan` and `step.lower` take the same arguments, and return a `Plan` and what a jitted
      function's `lower` returns.

    Raises:
      ValueError: if an option is out of range. At the call, if no plan fits `memory`, if the loss
        would count a batch's padding, or if the state was donated to an earlier call.
      TypeError: if `optimizer` has no `init` and `update`. At the call, if the loss returns none of
        the above.

    Examples:
      >>> def loss_fn(w, state, batch):
      ...     return (w - batch.data) ** 2
      >>> optimizer = optax.sgd(0.5)
      >>> step = jt.make_train_step(loss_fn, optimizer, micro_batches=2)
      >>> state, info = step(jt.train_init(0.0, None, optimizer), np.array([1.0, 2.0, 3.0, 6.0]))
      >>> float(state.params), float(info.loss)
      (3.0, 12.5)
    """
    split = checked_split(micro_batches, memory, norm_over, mesh, data_axes)
    check_optimizer(optimizer)
    check_flags(donate=donate, stats_by_leaf=stats_by_leaf, histograms=histograms)
    if sparse is not None and not callable(sparse):
        raise TypeError(
            f"sparse must be a function, such as lambda data: {{'embed': data['tokens']}}, got "
            f"{sparse!r}."
        )
    measure = leaf_stats if histograms else grad_stats if stats_by_leaf else None
    recipe = Recipe(loss_fn, optimizer, sparse, measure, trainable, checked_dtype(compute_dtype))
    return TrainStep(recipe, split, bool(donate))


def _weights(state: TrainState, extra: Any) -> PyTree:
    return state.params, state.model_state, extra


class _Program(NamedTuple):
    """The jitted step, and the paths of the tables whose untouched rows it leaves out of date."""

    jitted: Any
    lazy_tables: set[str]


class TrainStep:
    """A jitted step that checks and places its arguments first."""

    def __init__(self, recipe: Recipe, split: Split, donate: bool) -> None:
        self._recipe, self._split, self._donate = recipe, split, donate
        self._mesh = split.devices.mesh
        self._programs: dict[Any, _Program] = {}
        self._running: collections.deque[jax.Array] = collections.deque()

    def __call__(
        self, train_state: TrainState, batch: Batch | PyTree, *extra: PyTree
    ) -> tuple[TrainState, StepInfo]:
        try:
            state = unshared(train_state, (batch, extra)) if self._donate else train_state
            arguments = self._arguments(state, batch, extra)
            if self._mesh is None and jax.process_count() > 1:
                check_joined(*arguments[:2])
            program = self._program(*arguments)
            state, info, *moved = program.jitted(*arguments)
        except (RuntimeError, ValueError):
            check_alive(train_state, "train_state")
            check_alive(extra, "extra")
            raise
        if moved:
            write_back(extra, *moved)
        if isinstance(info.skipped, jax.core.Tracer):
            return state, info
        self._keep_pace(info.skipped)
        return state._replace(params=as_unsettled(state.params, program.lazy_tables)), info

    def lower(
        self, train_state: TrainState, batch: Batch | PyTree, *extra: PyTree
    ) -> jax.stages.Lowered:
        """Lowers the step for these arguments, as a jitted function's `lower` does."""
        arguments = self._arguments(train_state, batch, extra)
        return self._program(*arguments).jitted.lower(*arguments)

    def plan(self, train_state: TrainState, batch: Batch | PyTree, *extra: PyTree) -> Plan:
        """Says how the gradient would be run in pieces, and runs nothing."""
        state, batch, extra = self._arguments(train_state, batch, extra)
        target = finding.of_arrays(jax.tree.leaves((state, batch, extra)), self._mesh)
        split = self._split.holding(_weights(state, extra)).asking(target=target)
        specs = specs_of((state, extra), self._mesh)

        def traced(*args: Any) -> Plan:
            return on_devices(self._recipe.plan, self._located(split, specs, *args), *args)

        return jax.eval_shape(traced, state, batch, extra)

    def _cache_size(self) -> int:
        return sum(program.jitted._cache_size() for program in self._programs.values())

    def _arguments(self, state: TrainState, batch: Any, extra: Any) -> tuple[Any, Batch, Any]:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"The step takes a TrainState and a batch, got {type(state).__name__} first. "
                "Make one with train_init, and unpack results as state, info = step(state, batch)."
            )
        check_alive(state.step, "train_state.step")
        batch = shard(as_batch(batch), self._mesh, self._split.devices.axes)
        state = state._replace(params=as_stored(state.params)[0])
        return adopt(state, self._mesh), batch, adopt(checked_extra(extra), self._mesh)

    def _program(self, state: TrainState, batch: Batch, extra: Any) -> _Program:
        """Returns the step for arguments that are sharded as these are."""
        mesh = self._mesh
        specs = specs_of((state, extra), mesh)
        leaves, structure = jax.tree.flatten(specs)
        kinds = [is_host(jax.typeof(x)) for x in jax.tree.leaves(state)] if mesh else []
        tables = structure_of((state, batch.data)) if self._recipe.sparse else None
        # Only a step with NNX modules among its arguments has a third result: what moved in them.
        count = 3 if has_networks(extra) else 2
        if (key := (count, tables, structure, *leaves, *kinds)) in self._programs:
            return self._programs[key]
        split = self._split.holding(_weights(state, extra))

        def train_step(state: TrainState, batch: Batch, extra: Any) -> tuple[Any, ...]:
            placed = self._located(split, specs, state, batch, extra)
            own = specs[0] if mesh else specs_of(state, placed.devices.mesh)
            results = own, PartitionSpec(), PartitionSpec()
            return on_devices(self._recipe.step, placed, state, batch, extra, specs=results)[:count]

        results = specs and specs[0], PartitionSpec(), PartitionSpec()
        shardings = shardings_of(results, mesh, (state, 0, 0))[:count] if mesh else None
        jitted = jax.jit(train_step, out_shardings=shardings, donate_argnums=(0,) * self._donate)
        self._programs[key] = _Program(jitted, self._recipe.lazy_tables(state, batch))
        return self._programs[key]

    def _located(
        self, split: Split, specs: Any, state: TrainState, batch: Batch, extra: Any
    ) -> Split:
        """Completes a split with the traced arguments' mesh, and their bytes on each device."""
        mesh, placed = self._mesh, located(split, batch, _weights(state, extra))
        count = functools.partial(device_bytes, mesh=mesh)
        kept, others = jax.tree.map(count, (state, extra), *[specs] * bool(mesh))
        rows = sum(device_bytes(x, PartitionSpec()) for x in jax.tree.leaves(batch))
        sizes = jax.tree.leaves((kept, others, () if self._donate else kept))
        return placed.asking(resident=sum(sizes) + rows // placed.devices.size)

    def _keep_pace(self, result: jax.Array) -> None:
        """On several devices, waits until no more than `_MOST_AHEAD` steps are unfinished."""
        if len(result.devices()) > 1:
            self._running.append(result)
        if len(self._running) > _MOST_AHEAD and not (old := self._running.popleft()).is_deleted():
            old.block_until_ready()
