"""`compute_dtype`, `dynamic_loss_scale` and `trainable`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.microbatch.models import normal
from tests.support import assert_close, assert_same, collectives, grid, mesh_of


def faint(params, state, batch):
    """Its cotangents lie below the smallest float16."""
    return 1e-7 * jnp.tanh(batch.data @ params["w"]).sum(1) ** 2


@pytest.mark.every_jax
@pytest.mark.parametrize("sharded", [False, True])
def test_a_scaled_loss_trains_in_float16_as_in_float32(sharded):
    w, x, mesh = normal(32, 32) / 8, normal(16, 32), grid() if sharded else None
    grad = jax.grad(lambda w: 1e-7 * (jnp.tanh(x @ w).sum(1) ** 2).mean())(w)
    params = jax.device_put({"w": w}, jt.fsdp({"w": w}, mesh, min_size=0) if sharded else None)
    lost = jt.accumulate_grads(faint, {"w": w}, None, x, compute_dtype="float16").grads["w"]
    assert lost.dtype == "f" and np.linalg.norm(lost - grad) > 0.1 * np.linalg.norm(grad)

    limit = float(np.linalg.norm(grad)) / 2
    optimizer = optax.chain(jt.clip_gradients(limit), jt.dynamic_loss_scale(optax.sgd(1e6)))
    step = jt.make_train_step(
        faint, optimizer, micro_batches=2, mesh=mesh, compute_dtype=jnp.float16
    )
    state, info = step(jt.train_init(params, None, optimizer, mesh=mesh), x)
    assert_close(state.params["w"], w - 1e6 * grad / 2, 2e-3)
    assert info.grad_stats.norm == pytest.approx(2 * limit, 1e-2)
    assert info.loss_scale == info.scalars()["loss_scale"] == 2**15


def test_an_overflow_changes_only_the_scale_and_it_survives_a_checkpoint(tmp_path):
    optimizer = jt.dynamic_loss_scale(jt.accumulate(optax.sgd(1.0), 2), growth_interval=2)
    step = jt.make_train_step(
        lambda w, count, batch: jt.Loss(batch.data @ w, state=count + 1),
        optimizer,
        compute_dtype="float16",
        donate=False,
    )
    state, scales = jt.train_init(np.zeros(2), 0, optimizer), []
    for x, real in [(1.0, True), (4.0, True), (1.0, False), (2.0, True), (1.0, True)]:
        old, (state, info) = state, step(state, jt.Batch(np.full((1, 2), x), np.array([real])))
        scales.append(float(optax.tree.get(state.opt_state, "loss_scale")))
        assert info.skipped == (x == 4 or not real)
        if info.skipped:
            kept = [(s.params, s.model_state, s.opt_state.inner_state) for s in (state, old)]
            assert_same(*kept)
    assert (scales, *state.params) == ([2**15, 2**14, 2**14, 2**14, 2**15], -1.5, -1.5)
    jt.checkpoint.save(tmp_path, state._replace(opt_state=old.opt_state))
    restored = jt.checkpoint.restore(tmp_path, jt.train_init(np.zeros(2), 0, optimizer))
    assert restored.opt_state.loss_scale == 2**14


def test_the_scale_in_a_plain_loop_and_with_a_lazy_table():
    optimizer = jt.dynamic_loss_scale(jt.momentum_sgd(1.0, 0.0, lazy=True), initial=4.0)
    table = jnp.zeros((3, 1))
    for value, want in [(8.0, -2), (np.inf, 0)]:
        rows = jt.Rows(jnp.array([1]), jnp.full((1, 1), value), 3)
        updates, _ = optimizer.update(rows, optimizer.init(table), table)
        assert jt.apply_updates(table, updates).ravel().tolist() == [0, want, 0]
    step = jt.make_train_step(
        lambda t, _, b: 2 * jt.lookup(t, b.data), optimizer, sparse=lambda x: x, compute_dtype="f2"
    )
    state, _ = step(jt.train_init(table, None, optimizer), np.array([1]))
    assert jt.settle(state.params, state.opt_state)[0].ravel().tolist() == [0, -2, 0]


def test_statistics_and_evaluation_keep_their_dtype():
    def loss_fn(params, state, batch, training):
        x, shift = batch.data
        y, state = jt.batchnorm_apply(params, state, x + shift, training=training)
        return jt.Loss(y.sum(1), state=state)

    batch, layer = (np.array([[0.0], [2.0]] * 300), 1.0), jt.batchnorm_init(1)
    options = {"compute_dtype": jnp.bfloat16, "micro_batches": 3}
    got = jt.accumulate_grads(lambda *args: loss_fn(*args, True), *layer, batch, **options)
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {np.dtype("f")}
    assert_close(got.state.mean, np.array([0.2]), 1e-6)
    assert jt.evaluate(lambda *args: loss_fn(*args, False), *layer, [batch], **options).loss == (
        pytest.approx(2, 1e-4)
    )


def adapted(params, state, batch):
    h = batch.data
    for w in params["base"]:
        h = jnp.tanh(h @ w)
    return (h @ params["head"]) ** 2


@pytest.mark.every_jax
@pytest.mark.parametrize("mesh", [None, mesh_of(4)])
def test_frozen_weights_cost_what_a_constant_does(mesh):
    params, x = {"base": [normal(256, 256) / 16] * 4, "head": normal(256, 2)}, normal(64, 256)
    optimizer, flags = optax.adamw(0.1, weight_decay=0.1, eps=1e-3), {"base": False, "head": True}

    def plain(head, opt_state, base, x):
        grad = jax.grad(lambda h: adapted({"base": base, "head": h}, None, jt.Batch(x)).mean())(
            head
        )
        updates, opt_state = optimizer.update(grad, opt_state, head)
        return head + updates, opt_state, jnp.linalg.norm(grad)

    args = params["head"], optimizer.init(params["head"]), params["base"], x
    state = jt.train_init(params, None, optimizer, mesh=mesh, trainable=flags)
    step = jt.make_train_step(adapted, optimizer, mesh=mesh, trainable=lambda _: flags)
    ours, theirs = step.lower(state, x).compile(), jax.jit(plain).lower(*args).compile()
    assert ours.cost_analysis()["flops"] < 1.2 * theirs.cost_analysis()["flops"]
    temporary = [program.memory_analysis().temp_size_in_bytes for program in (ours, theirs)]
    assert temporary[0] < 1.2 * temporary[1]
    assert sum(size for _, size, _ in collectives(ours)) < 600
    assert sum(leaf.size for leaf in jax.tree.leaves(state.opt_state)) == 2 * 512 + 1
    state, info = step(state, x)
    assert_same(state.params["base"], params["base"])
    assert_close((state.params["head"], info.grad_stats.norm), theirs(*args)[::2], 1e-4)


def test_a_frozen_leaf_has_no_gradient_and_a_mistake_is_named():
    params, x = {"base": [jnp.eye(2)], "head": jnp.ones((2, 1))}, np.ones((4, 2))
    flags, adam = {"base": False, "head": True}, optax.adam(1)
    grads = jt.accumulate_grads(adapted, params, None, x, trainable=flags).grads
    assert_close(grads, {"base": [None], "head": np.full((2, 1), 4 * np.tanh(1) ** 2)}, 1e-6)
    for wrong, message in [({"head": True}, "prefix"), (False, "no floats"), (1, "True or False")]:
        with pytest.raises((TypeError, ValueError), match=message):
            jt.train_init(params, None, adam, trainable=wrong)
    for first, second in [(flags, True), (flags, {"base": True, "head": False}), (None, flags)]:
        state = jt.train_init(params, None, adam, trainable=first)
        with pytest.raises(ValueError, match="the same trainable"):
            jt.make_train_step(adapted, adam, trainable=second)(state, x)
    with pytest.raises(TypeError, match="compute_dtype must be a float type"):
        jt.make_train_step(adapted, adam, compute_dtype="int8")


def test_an_equinox_module_of_flags_freezes_its_layers():
    import equinox as eqx

    from jtrain.integrations.equinox import split

    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    loss_fn, params, _ = split(model, None, lambda model, _, batch: jax.vmap(model)(batch.data))
    flags = eqx.tree_at(lambda m: m.layers[1].bias, jax.tree.map(lambda _: False, params), True)
    sgd, options = optax.sgd(1), {"trainable": flags}
    step = jt.make_train_step(loss_fn, sgd, compute_dtype="bfloat16", **options)
    state, _ = step(jt.train_init(params, None, sgd, **options), np.ones((4, 2)))
    assert_close(
        state.params,
        eqx.tree_at(lambda m: m.layers[1].bias, params, replace_fn=lambda b: b - 1),
        1e-6,
    )
