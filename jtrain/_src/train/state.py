"""The state of a run, and where on the mesh it begins."""

import collections
import itertools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jtrain._src.core.checks import check_arrays, check_key, check_mesh
from jtrain._src.core.scalars import counter
from jtrain._src.core.tree import PyTree, cast_like
from jtrain._src.microbatch.run import Devices
from jtrain._src.train.devices import adopt, shardings_of, specs_of
from jtrain._src.train.frozen import Frozen, frozen_in, thawed
from jtrain._src.train.optimizers import check_optimizer
from jtrain._src.train.split import Split, on_devices


class TrainState(NamedTuple):
    """All that a run carries from step to step.

    Attributes:
      step: the batches consumed, skipped or not. Resume the data with `start=int(step)`.
      params: what is trained.
      model_state: running statistics and the like.
      opt_state: the optimizer's state.
      key: the run's PRNG key, or None. It never changes; each step folds in `step`.
      frozen: which parameters `train_init` was told not to train, or None. It holds no arrays.
    """

    step: jax.Array
    params: PyTree
    model_state: PyTree
    opt_state: optax.OptState
    key: jax.Array | None
    frozen: Frozen | None = None


def train_init(
    params: PyTree,
    model_state: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    key: jax.Array | None = None,
    mesh: Mesh | None = None,
    trainable: Any = None,
) -> TrainState:
    """Returns the state of a run before its first step.

    Args:
      params: the arrays to train. Given `jax.ShapeDtypeStruct`s, the result holds those too, with
        their shardings, for `checkpoint.restore` and `step.lower`.
      model_state: running statistics and the like, or None.
      optimizer: any optax optimizer.
      key: the PRNG key from which each step derives `batch.keys`.
      mesh: the devices. A leaf that is sharded over them keeps its sharding, and its optimizer
        state is made in the same shards. All other leaves are replicated.
      trainable: which parameters are trained: a tree of bools like `params`, a prefix of one, or a
        function from `params` to one. The others get no optimizer state, and the step leaves them
        bit for bit.

    Returns:
      A `TrainState` that holds copies, so donating it never deletes the arrays given here.

    Raises:
      TypeError: if a leaf is no array, or `optimizer` has no `init` and `update`.
      ValueError: if `trainable` does not fit `params`, or leaves nothing to train.

    Examples:
      >>> int(jt.train_init({"w": jnp.ones(3)}, None, optax.adam(0.1)).step)
      0
    """
    check_arrays(params=params, model_state=model_state)
    check_optimizer(optimizer)
    check_key(key)
    check_mesh(mesh)

    def build(params: PyTree, model_state: PyTree, key: jax.Array | None) -> TrainState:
        # A weakly typed leaf would come back from the step with another type, and compile again.
        params = cast_like(params, params)
        trained = thawed(trainable, params)
        frozen = frozen_in(trained, params)
        state = TrainState(counter(), params, model_state, optimizer.init(trained), key, frozen)
        return jax.tree.map(jnp.copy, cast_like(state, state))

    mesh = mesh or _sharding_mesh(params)
    args = adopt((params, model_state, key), mesh)
    abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args))
    if mesh is None:
        return jax.eval_shape(build, *args) if abstract else _alike(build(*args))

    def placed(*args: Any, specs: Any) -> TrainState:
        return on_devices(
            lambda _, *xs: build(*xs), Split(devices=Devices(mesh)), *args, specs=specs
        )

    shapes = jax.eval_shape(lambda *args: placed(*args, specs=PartitionSpec()), *args)
    own, others, keyed = specs_of(args, mesh)
    following = _following(shapes.opt_state, shapes.params, own)
    specs = TrainState._make([PartitionSpec(), own, others, following, keyed, shapes.frozen])
    shardings = shardings_of(specs, mesh, shapes._replace(params=args[0]))
    if abstract:
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)
    return jax.jit(lambda *args: placed(*args, specs=specs), out_shardings=shardings)(*args)


def _sharding_mesh(params: PyTree) -> Mesh | None:
    """Returns the mesh over which some parameter is sharded, if there is one."""
    leaves = (x for x in jax.tree.leaves(params) if not isinstance(x, jax.core.Tracer))
    named = (s for x in leaves if isinstance(s := getattr(x, "sharding", None), NamedSharding))
    return next((s.mesh for s in named if any(s.spec) and isinstance(s.mesh, Mesh)), None)


def _following(opt_state: PyTree, params: PyTree, specs: PyTree) -> PyTree:
    """Returns a spec for each leaf of an optimizer's state, from the parameter that it belongs to.

    That is the one whose path ends most like the leaf's, among those whose shape fits. A shape fits
    if it is the same, if the leaf stacks several such, or if the leaf has as many rows.
    """
    if not any(map(any, jax.tree.leaves(specs))):
        return jax.tree.map(lambda _: PartitionSpec(), opt_state)
    by_shape: dict[Any, list[Any]] = collections.defaultdict(list)
    by_rows: dict[Any, list[Any]] = collections.defaultdict(list)
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(specs), strict=True)
    for (path, leaf), spec in pairs:
        by_shape[leaf.shape].append((path, spec))
        by_rows[leaf.shape[:1]] += [(path, PartitionSpec(*spec[:1]))] * (leaf.ndim > 1)

    def follow(own: Any, leaf: Any) -> PartitionSpec:
        stacked = by_shape[leaf.shape[1:]] if leaf.ndim else []
        found = [*by_shape[leaf.shape], *((p, PartitionSpec(None, *spec)) for p, spec in stacked)]
        found += [(p, spec) for p, spec in by_rows[leaf.shape[:1]] if _alike_end(own, p) == len(p)]
        best = max(found, key=lambda pair: _alike_end(own, pair[0]), default=None)
        return best[1] if best and any(best[1]) else PartitionSpec()

    return jax.tree.map_with_path(follow, opt_state)


def _alike_end(own: Any, path: Any) -> int:
    """Counts the last keys of `path` that end `own` too, or end it but for one more field."""
    equal = (map(operator.eq, reversed(keys), reversed(path)) for keys in (own, own[:-1]))
    return max(sum(itertools.takewhile(bool, flags)) for flags in equal)


def _alike(state: TrainState) -> TrainState:
    """Commits all leaves to a device if one is, as the step's results will be."""
    leaves = [x for x in jax.tree.leaves(state) if not isinstance(x, jax.core.Tracer)]
    home = next((leaf.sharding for leaf in leaves if leaf.committed), None)
    if home is None:
        return state
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())
    return jax.tree.map(lambda x: x if x.committed else jax.device_put(x, home), state)
