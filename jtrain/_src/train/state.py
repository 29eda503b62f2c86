"""The state of a run, and where on the mesh it begins."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jtrain._src.core.checks import check_arrays, check_key, check_mesh
from jtrain._src.core.placing import adopt, shardings_of, specs_of
from jtrain._src.core.scalars import counter
from jtrain._src.core.sharding import first_sharding
from jtrain._src.core.tree import PyTree, cast_like
from jtrain._src.microbatch.run import Devices
from jtrain._src.optim.calling import check_optimizer
from jtrain._src.optim.following import specs_following
from jtrain._src.sparse.stale import as_stored, check_settled
from jtrain._src.train.frozen import Frozen, frozen_in, thawed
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


def _fields(state: TrainState) -> tuple[list[tuple[Any, PyTree]], None]:
    """Shows JAX an unsettled table as its array, so a run's state keeps one structure."""
    fields = state._asdict() | {"params": as_stored(state.params)[0]}
    return [(jax.tree_util.GetAttrKey(name), field) for name, field in fields.items()], None


jax.tree_util.register_pytree_with_keys(TrainState, _fields, lambda _, xs: TrainState._make(xs))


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
      ValueError: if `trainable` does not fit `params`, or leaves nothing to train, or if a lazy
        table has not been settled.

    Examples:
      >>> int(jt.train_init({"w": jnp.ones(3)}, None, optax.adam(0.1)).step)
      0
    """
    check_arrays(params=params, model_state=model_state)
    check_settled(params, "params")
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

    sharded: Any = first_sharding(params, lambda own: any(own.spec) and isinstance(own.mesh, Mesh))
    mesh = mesh or (sharded.mesh if sharded else None)
    args = adopt((params, model_state, key), mesh)
    abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args))
    if mesh is None:
        return jax.eval_shape(build, *args) if abstract else _alike(build(*args))

    def placed(*args: Any, specs: Any) -> TrainState:
        split = Split().asking(devices=Devices(mesh))
        return on_devices(lambda _, *xs: build(*xs), split, *args, specs=specs)

    shapes = jax.eval_shape(lambda *args: placed(*args, specs=PartitionSpec()), *args)
    own, others, keyed = specs_of(args, mesh)
    following = specs_following(shapes.opt_state, shapes.params, own)
    specs = TrainState._make([PartitionSpec(), own, others, following, keyed, shapes.frozen])
    shardings = shardings_of(specs, mesh, shapes._replace(params=args[0]))
    if abstract:
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)
    return jax.jit(lambda *args: placed(*args, specs=specs), out_shardings=shardings)(*args)


def _alike(state: TrainState) -> TrainState:
    """Commits all leaves to a device if one is, as the step's results will be."""
    leaves = [x for x in jax.tree.leaves(state) if not isinstance(x, jax.core.Tracer)]
    home = next((leaf.sharding for leaf in leaves if leaf.committed), None)
    if home is None:
        return state
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())
    return jax.tree.map(lambda x: x if x.committed else jax.device_put(x, home), state)
