"""Parameters that are sharded over the mesh."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtrain as jt
from tests.microbatch.models import normal
from tests.support import (
    assert_close,
    collectives,
    grid,
    mesh_of,
    step_compilations,
    temporary_bytes,
)


def layer(h, weights):
    return h + jnp.tanh(h @ weights["up"]) @ weights["down"], None


def stack(layers, width):
    shapes = {"up": (layers, width, 2 * width), "down": (layers, 2 * width, width)}
    return {name: normal(*shape) / width for name, shape in shapes.items()}


def coupled(params, x):
    """Has a tied weight, a stack that two towers share, a join, and in-batch negatives."""
    h = x @ params["tied"] + params["bias"][None]
    views = h - h.mean(0, keepdims=True), jnp.sin(h)
    left, right = (lax.scan(layer, view, params["layers"])[0] @ params["tied"].T for view in views)
    return -jnp.diag(jax.nn.log_softmax(left @ right.T)).mean()


def coupled_problem():
    params = {"tied": normal(36, 32) / 16, "bias": normal(32), "layers": stack(4, 32)}
    return params, normal(2, 22, 36)


def plain_run(optimizer):
    params, batches = coupled_problem()

    @jax.jit
    def step(params, state, x):
        grads = jax.grad(coupled)(params, x)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(grads)

    state = optimizer.init(params)
    for x in batches:
        params, state, norm = step(params, state, x)
    return params, norm


ADAM = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01, eps=1e-4))


@pytest.fixture(scope="module")
def one_device():
    with jax.enable_x64():
        return plain_run(ADAM)


def own_specs(mesh, up, down, tied):
    specs = {"layers": {"up": up, "down": down}, "tied": tied, "bias": P(mesh.axis_names[-1])}
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def placement(name, params):
    """Returns the mesh, the data axes and the shardings."""
    mesh = mesh_of(4, "explicit" in name) if "line" in name else grid("explicit" in name)
    axes = mesh.axis_names if "both" in name else None
    if "fsdp" in name:
        return mesh, axes, jt.fsdp(params, mesh, min_size=64)
    if "layers" in name:
        return mesh, axes, own_specs(mesh, P("data"), P(), P("data"))
    specs = P(None, "data", "model"), P(None, "model"), P("model", "data")
    return mesh, axes, own_specs(mesh, *specs)


@pytest.mark.parametrize(
    "name", ["fsdp line", "layers line", "fsdp grid explicit", "tensor grid", "tensor grid both"]
)
@pytest.mark.every_jax
def test_any_sharding_takes_one_devices_steps_and_stays(one_device, name, x64):
    params, batches = coupled_problem()
    mesh, axes, shardings = placement(name, params)
    state = jt.train_init(jax.device_put(params, shardings), None, ADAM, mesh=mesh)
    step = jt.make_train_step(
        lambda p, _, batch: coupled(p, batch.data), ADAM, mesh=mesh, data_axes=axes, micro_batches=2
    )
    with step_compilations() as compilations:
        for x in batches:
            state, info = step(state, x)
        assert_close((state.params, info.grad_stats.norm), one_device)
        state, info = step(state, x * np.nan)
    assert info.skipped and len(compilations) == 1
    assert_close(state.params, one_device[0])
    for tree in (state.params, optax.tree.get(state.opt_state, "nu")):
        assert jax.tree.map(lambda leaf: leaf.sharding, tree) == shardings


@pytest.mark.parametrize("form", ["scan", "loop"])
@pytest.mark.every_jax
def test_weights_are_gathered_and_gradients_scattered_a_layer_at_a_time(form):
    mesh, adam, x = mesh_of(4), optax.adam(0.1), np.ones((32, 128), "f")
    params = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, "f"), stack(16, 128))
    if form == "loop":
        params = [jax.tree.map(lambda w: w.update(shape=w.shape[1:]), params)] * 16

    def loss_fn(params, _, batch):
        h = batch.data
        for weights in params if form == "loop" else ():
            h, _ = layer(h, weights)
        return h if form == "loop" else lax.scan(layer, h, params)[0]

    step = jt.make_train_step(loss_fn, adam, mesh=mesh, micro_batches=2)
    sharded = jax.tree.map(lambda w, s: w.update(sharding=s), params, jt.fsdp(params, mesh))
    states = [jt.train_init(tree, None, adam, mesh=mesh) for tree in (params, sharded)]
    programs = [step.lower(state, x).compile() for state in states]
    whole, parts = (program.memory_analysis() for program in programs)
    assert parts.argument_size_in_bytes < whole.argument_size_in_bytes * 1.01 / 4
    assert parts.temp_size_in_bytes < whole.temp_size_in_bytes / 3
    # A plan leaves out the optimizer's temporaries, of which this one has none.
    plain = jt.make_train_step(loss_fn, sgd := optax.sgd(0.1), mesh=mesh, micro_batches=2)
    for state in (jt.train_init(tree, None, sgd, mesh=mesh) for tree in (params, sharded)):
        assert 0.6 < temporary_bytes(plain, state, x) / plain.plan(state, x).memory < 1.2
    assert all(outside for _, _, outside in collectives(programs[0]))
    assert max(size for _, size, _ in collectives(programs[1])) <= 128 * 256


@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_weights_pass_through_control_flow(explicit, x64):
    def fn(w, x):
        def settle(row):  # Devices take different numbers of turns.
            return lax.while_loop(lambda h: h[0] < 3, lambda h: h + 1 + (h @ w[0]) ** 2, row)

        def loss(w):
            h = lax.cond(w[0, 0, 0] < 9, lambda: jnp.tanh(x @ w[0]), lambda: x)
            h, _ = lax.scan(jax.checkpoint(lambda h, v: (jnp.sin(h @ v @ w[1]), None)), h, w)
            return (h**2).mean()

        return jax.grad(loss)(w), jax.vmap(settle)(x)

    mesh, w, x = mesh_of(4, explicit), normal(2, 32, 32) / 32, normal(96, 32)

    def untyped(w, x):
        return jax.sharding.auto_axes(fn, out_sharding=P())(w, x) if explicit else fn(w, x)

    placed = jax.device_put(w, jt.fsdp(w, mesh, min_size=0))
    rows = jax.device_put(x, NamedSharding(mesh, P("data")))
    want = fn(w, x)
    with jax.set_mesh(mesh):
        assert_close(jt.microbatch(untyped, micro_batches=3, mesh=mesh)(placed, rows), want)


@pytest.mark.parametrize("explicit", [False, True])
def test_the_other_entry_points_take_sharded_parameters(explicit, x64):
    mesh, w, x = grid(explicit), normal(32, 64), normal(22, 32)
    sharding = NamedSharding(mesh, P("data", "model"))
    placed, batches = jax.device_put(w, sharding), jt.DistributedDataset(x).batches(16, mesh=mesh)

    def fn(w, _, batch):
        return jnp.tanh(batch.data @ w)

    options = {"mesh": mesh, "micro_batches": 2}
    assert_close(jt.predict(fn, placed, None, batches, **options), np.tanh(x @ w))
    assert_close(jt.evaluate(fn, placed, None, batches, **options).loss, np.tanh(x @ w).mean())
    want, batch = jax.grad(lambda w: jnp.tanh(x[:16] @ w).mean())(w), next(iter(batches))
    grads = jt.accumulate_grads(fn, placed, None, batch, micro_batches=2).grads
    assert_close(grads, want)
    assert grads.sharding.is_equivalent_to(sharding, 2)
    state = jt.train_init(placed, None, optax.sgd(1), mesh=mesh)
    step = jt.make_train_step(fn, optax.sgd(1), norm_over="micro_batch", donate=False, **options)
    for new, _ in (step(state, batch), jax.jit(step)(state, batch)):
        assert_close(new.params, w - want)
        assert new.params.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")])
def test_a_sharded_table_is_trained_by_its_rows(spec, x64):
    mesh, table, ids = mesh_of(4), normal(4096, 8), np.array([[3, 4000, 3, 9], [9, 1, 2000, 7]])
    lazy = jt.momentum_sgd(0.1, clip_threshold=None, sparse_updates=False, lazy=True)
    state = jt.train_init(jax.device_put(table, NamedSharding(mesh, spec)), None, lazy, mesh=mesh)
    step = jt.make_train_step(
        lambda table, _, batch: jt.lookup(table, batch.data) ** 2,
        lazy,
        mesh=mesh,
        sparse=lambda x: x,
    )
    assert max(size for _, size, _ in collectives(step.lower(state, ids[0]).compile())) < 1000
    velocity = 0
    for row in ids:
        state, _ = step(state, row)
        velocity = 0.9 * velocity - 0.1 * jax.grad(lambda t, row=row: (t[row] ** 2).mean())(table)
        table = table + velocity
    settled = jt.settle(state.params, state.opt_state)[0]
    assert_close(settled, table)
    assert settled.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)


@pytest.mark.parametrize("explicit", [False, True])
def test_every_optimizers_state_follows_its_own_parameter(explicit):
    mesh, w = mesh_of(4, explicit), np.ones((256, 128), "f")
    specs = {"a": P("data"), "b": P(None, "data"), "c": P()}
    params = {name: jax.device_put(w, NamedSharding(mesh, spec)) for name, spec in specs.items()}
    kinds = optax.lbfgs(), optax.adafactor(), optax.MultiSteps(optax.adam(1), 2), jt.momentum_sgd()
    for optimizer in kinds:
        state = jt.train_init(params, None, optimizer)
        for path, leaf in jax.tree.leaves_with_path(state.opt_state):
            if leaf.size >= w.size:
                owner = params[path[-1].key].addressable_shards[0].data
                assert leaf.addressable_shards[0].data.shape[-2:] == owner.shape


def test_fsdp_shards_the_longest_axis_that_divides():
    shapes = [(8, 8), (12, 6, 30), (3, 3, 7), (4,), (0, 4)]
    found = jt.fsdp([jax.ShapeDtypeStruct(shape, "f") for shape in shapes], grid(), min_size=8)
    both = "data", "model"
    assert [sharding.spec for sharding in found] == [P(None, both), P(both), P(), P(), P()]
    assert jt.fsdp(np.ones((2, 6)), grid(), axes="model", min_size=0).spec == P(None, "model")
    with pytest.raises(ValueError, match="axes='rows' must be among"):
        jt.fsdp(np.ones(4), grid(), axes="rows")


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_flaxs_partitioning_metadata_shards_the_state(library, explicit):
    from flax import linen as nn
    from flax import nnx

    ours = importlib.import_module(f"jtrain.integrations.{library}")
    mesh, x, names = grid(explicit), np.float32(normal(8, 32)), ("data", "model")
    ones = nn.initializers.constant(0.01)
    with jax.set_mesh(mesh):
        if library == "nnx":
            model = nnx.Linear(
                32, 64, kernel_init=nnx.with_partitioning(ones, names), rngs=nnx.Rngs(0)
            )
            parts = model, lambda model, batch: model(batch.data) ** 2
        else:
            model = nn.Dense(64, kernel_init=nn.with_partitioning(ones, names))
            with jax.set_mesh(None):
                variables = model.init(jax.random.key(0), x)
            variables = jax.device_put(variables, nn.get_sharding(variables, mesh))
            parts = model, variables, lambda model, batch: model(batch.data) ** 2
        loss_fn, params, state = ours.split(*parts)
        state = jt.train_init(params, state, optax.sgd(1), mesh=mesh)
        state, _ = jt.make_train_step(loss_fn, optax.sgd(1), mesh=mesh, micro_batches=2)(state, x)
        merged = ours.merge(*[model] * (library == "nnx"), *state[1:3])
    kernel = merged.kernel[...] if library == "nnx" else merged["params"]["kernel"].value
    w = np.full((32, 64), 0.01)
    assert_close(kernel, w - x.T @ (x @ w) * 2 / (8 * 64), 1e-6)
    assert kernel.sharding.is_equivalent_to(NamedSharding(mesh, P(*names)), 2)


def test_the_host_never_runs_far_ahead_of_the_devices():
    mesh, sgd = mesh_of(4), optax.sgd(0.1)
    step = jt.make_train_step(lambda w, _, batch: jnp.sin(batch.data @ w @ w), sgd, mesh=mesh)
    state, infos = jt.train_init(np.eye(256, dtype="f"), None, sgd, mesh=mesh), []
    for _ in range(40):
        state, info = step(state, np.ones((64, 256), "f"))
        infos.append(info)
        assert all(old.skipped.is_ready() for old in infos[:-4])
