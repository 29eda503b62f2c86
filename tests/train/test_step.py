"""The compiled step: what it compiles to, and when it skips."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtrain as jt
from tests.support import (
    assert_close,
    assert_same,
    collectives,
    mesh_of,
    step_compilations,
    temporary_bytes,
)

WIDTH = 16
OPTIMIZER = jt.momentum_sgd()


def conv_net(depth):
    norm, layer = jt.batchnorm_init(WIDTH)
    weights = [jnp.full((3, 3, WIDTH if i else 1, WIDTH), 0.1) for i in range(depth)]
    return [(weight, norm) for weight in weights], [layer] * depth


def conv_loss(params, state, batch):
    x, new = batch.data, []
    for (weight, norm), layer in zip(params, state, strict=True):
        x, layer = jt.batchnorm_apply(
            norm, layer, jt.conv2d(x, weight, padding=1), training=True, mask=batch.mask
        )
        x = jax.nn.relu(x)
        new.append(layer)
    return jt.Loss(x.mean((1, 2, 3)), state=new)


def images(size, side=4):
    return np.random.default_rng(0).normal(size=(size, side, side, 1)).astype(np.float32)


@pytest.mark.parametrize("mesh", [None, mesh_of(4), mesh_of(3, explicit=True)])
def test_one_compilation_for_each_shape(mesh):
    params, state = conv_net(1)
    step = jt.make_train_step(conv_loss, OPTIMIZER, micro_batches=2, norm_over=2, mesh=mesh)
    run = jt.train_init(params, state, OPTIMIZER, key=jax.random.key(0), mesh=mesh)
    with step_compilations() as compilations:
        for batch in jt.DistributedDataset(images(20)).batches(8, seed=0, epochs=2, mesh=mesh):
            run, _ = step(run, batch)
            opt_state = jt.set_hyperparams(jt.status(run.opt_state)[1], clip_threshold=None)
            run = run._replace(opt_state=jt.restart(opt_state, 0.1))
        run, _ = step(run, jax.device_get(batch))
    assert (len(compilations), run.step) == (2, 7)


@pytest.mark.parametrize("norm_over", ["batch", "micro_batch", 2])
@pytest.mark.parametrize("explicit", [False, True])
def test_gradients_cross_devices_once_and_data_never(norm_over, explicit):
    mesh, (params, state) = mesh_of(4, explicit), conv_net(2)
    step = jt.make_train_step(conv_loss, OPTIMIZER, micro_batches=2, norm_over=norm_over, mesh=mesh)
    found = collectives(
        step.lower(jt.train_init(params, state, OPTIMIZER, mesh=mesh), images(16)).compile()
    )
    assert {kind for kind, _, _ in found} == {"all-reduce"}
    assert [outside for _, size, outside in found if size >= 9 * WIDTH] == [True]
    if norm_over == 2:
        assert all(outside for _, _, outside in found)


@pytest.mark.parametrize("explicit", [False, True])
def test_plain_jit_over_a_sharded_batch_all_reduces_once_after_the_loop(explicit):
    batch = jax.device_put(jnp.ones((16, 3)), NamedSharding(mesh_of(4, explicit), P("data")))
    fn = functools.partial(jt.accumulate_grads, lambda w, s, b: b.data @ w, micro_batches=2)
    found = collectives(jax.jit(fn).lower(np.ones(3), None, batch).compile())
    assert [(kind, outside) for kind, _, outside in found] == [("all-reduce", True)]


@pytest.mark.parametrize("norm_over", ["batch", "micro_batch"])
def test_memory_falls_with_micro_batches(norm_over):
    run, batch = jt.train_init(*conv_net(4), OPTIMIZER), images(128, 16)
    steps = (
        jt.make_train_step(conv_loss, OPTIMIZER, micro_batches=k, norm_over=norm_over)
        for k in (1, 16)
    )
    whole, cut = (temporary_bytes(step, run, batch) for step in steps)
    # Whole-batch statistics also keep one layer's activations, for all examples, between passes.
    assert cut <= whole / 10 + (norm_over == "batch") * 128 * 16 * 16 * WIDTH * 4


def test_the_program_does_not_grow_with_micro_batches():
    run = jt.train_init(*conv_net(1), OPTIMIZER)
    steps = {
        k: jt.make_train_step(conv_loss, OPTIMIZER, micro_batches=k, norm_over="batch")
        for k in (4, 40)
    }
    few, many = (step.lower(run, images(2 * k)).as_text().count("\n") for k, step in steps.items())
    assert many == few


@pytest.mark.parametrize("mesh", [None, mesh_of(4)])
def test_bad_steps_change_only_the_step(mesh):
    optimizer = optax.adamw(optax.linear_schedule(0.1, 0, 9))
    step = jt.make_train_step(
        conv_loss,
        optimizer,
        micro_batches=2,
        norm_over=2,
        mesh=mesh,
        donate=False,
        stats_by_leaf=True,
    )
    good = jt.Batch(images(16), np.ones(16, bool))
    before, info = step(jt.train_init(*conv_net(1), optimizer, mesh=mesh), good)
    assert not info.skipped
    one_bad_pixel = np.where(
        np.arange(256).reshape(16, 4, 4, 1) == 255, np.float32("inf"), good.data
    )
    for batch in (good._replace(mask=~good.mask), good._replace(data=one_bad_pixel)):
        after, info = step(before, batch)
        assert info.skipped
        assert_same(after, before._replace(step=2))
    assert np.isnan(info.grad_stats[0][0].norm)


def test_a_finite_loss_with_an_infinite_gradient_is_skipped():
    step = jt.make_train_step(lambda w, s, b: jnp.sqrt(w) * b.data, optax.sgd(1.0))
    run, info = step(jt.train_init(0.0, None, optax.sgd(1.0)), np.ones(2))
    assert (info.skipped, info.loss, run.params) == (True, 0, 0)


@pytest.mark.parametrize("mesh", [None, mesh_of(2)])
def test_donation_spares_the_users_arrays_and_reuse_is_explained(mesh):
    w, key = jnp.ones(2), jax.random.key(0)
    step = jt.make_train_step(lambda p, s, b: b.data @ (p[0] + p[1]), OPTIMIZER, mesh=mesh)
    first = jt.train_init((w, w), None, OPTIMIZER, key=key, mesh=mesh)
    step(first, np.ones((2, 2)))
    assert (first.params[0].is_deleted(), w.is_deleted(), key.is_deleted()) == (True, False, False)
    with pytest.raises(ValueError, match=r"donated.*donate=False"):
        step(first, np.ones((2, 2)))


def test_model_code_may_scan_from_zeros_on_a_mesh_and_the_step_may_be_scanned():
    def loss_fn(w, state, batch):
        return jax.lax.scan(
            lambda h, x: (h + w * x, None), jnp.zeros(len(batch.data)), batch.data.T
        )[0]

    step = jt.make_train_step(loss_fn, optax.sgd(1.0), mesh=mesh_of(4), micro_batches=2)
    run, infos = jax.lax.scan(
        step, jt.train_init(0.0, None, optax.sgd(1.0), mesh=mesh_of(4)), jnp.ones((2, 8, 3))
    )
    assert_close((run.params, infos.loss), (-6, np.array([0, -9])), 1e-6)


def test_each_step_draws_new_keys_and_integer_parameters_stay():
    def loss_fn(params, state, batch):
        return params["w"] * params["n"] * jax.vmap(jax.random.uniform)(batch.keys)

    optimizer, key = optax.adamw(0.0), jax.random.PRNGKey(3)
    step = jt.make_train_step(loss_fn, optimizer)
    run = jt.train_init({"w": 1.0, "n": 2}, None, optimizer, key=key)
    for n in range(2):
        run, info = step(run, np.zeros(1))
        want = 2 * jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, n), 0))
        assert (info.loss, run.params["n"], step._cache_size()) == (want, 2, 1)


def test_an_explicitly_sharded_batch_needs_no_mesh_argument():
    def loss_fn(w, state, batch):
        return w * batch.data

    mesh = mesh_of(4, explicit=True)
    (batch,) = jt.DistributedDataset(np.arange(7.0)).batches(8, mesh=mesh, last="pad")
    step = jt.make_train_step(loss_fn, optax.sgd(1.0), micro_batches=2)
    run, _ = step(jt.train_init(0.0, None, optax.sgd(1.0), mesh=mesh), batch)
    assert_close(jt.evaluate(loss_fn, run.params, None, [batch]).loss, -9, 1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="must be among the mesh's"):
        jt.make_train_step(conv_loss, OPTIMIZER, mesh=mesh_of(2), data_axes="model")
    with pytest.raises(ValueError, match="memory cannot choose it"):
        jt.make_train_step(conv_loss, OPTIMIZER, memory=2**20, norm_over="micro_batch")
    with pytest.raises(TypeError, match="optimizer must have init and update"):
        jt.train_init(1.0, None, jt.momentum_sgd)
    with pytest.raises(TypeError, match="train_init"):
        jt.make_train_step(conv_loss, OPTIMIZER)({}, images(2))
