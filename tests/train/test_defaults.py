"""Small inputs that went wrong under default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.support import assert_close, assert_same, compilations, mesh_of, spread

SGD, X = optax.sgd(1.0), np.arange(4.0)


@pytest.mark.parametrize("mesh", [None, mesh_of(2)])
def test_what_train_init_freezes_stays_frozen(mesh, tmp_path):
    def begin():
        params = {"base": 1.0, "head": 1.0}
        return jt.train_init(params, None, SGD, trainable={"base": False, "head": True}, mesh=mesh)

    step = jt.make_train_step(lambda p, _, b: (p["base"] + p["head"]) * b.data, SGD, mesh=mesh)
    jt.checkpoint.save(tmp_path, step(begin(), X)[0])
    state, _ = step(jt.checkpoint.restore(tmp_path, begin()), X)
    assert state.params == {"base": 1, "head": -2}


@pytest.mark.parametrize(
    "call",
    [
        lambda fn: jt.accumulate_grads(fn, 1.0, None, X).loss,
        lambda fn: jt.evaluate(fn, 1.0, None, [X]).loss,
        lambda fn: jt.predict(fn, 1.0, None, [X]).mean(),
    ],
)
@pytest.mark.parametrize("kind", [float, np.array, jnp.array, lambda x: jnp.full(2**17, x)])
def test_a_closure_is_read_at_each_call_and_compiles_once(call, kind):
    def loss_fn(w, state, batch):
        return w * batch.data * jnp.max(scale)

    scale = kind(1.0)
    assert call(loss_fn) == 1.5
    scale = kind(2.0)
    assert call(loss_fn) == 3
    with compilations() as compiled:
        assert call(lambda *args: loss_fn(*args)) == 3
    assert not compiled


def test_an_array_that_is_changed_in_place_and_a_closure_of_a_backward_rule():
    scale, strength = np.ones(4), 1.0

    def loss_fn(w, state, batch):
        reverse = jax.custom_vjp(lambda x: x)
        reverse.defvjp(lambda x: (x, None), lambda _, g: (-strength * g,))
        return reverse(w) * batch.data * scale

    assert jt.accumulate_grads(loss_fn, 1.0, None, X).grads == -1.5
    scale[:] = 2
    assert jt.accumulate_grads(loss_fn, 1.0, None, X).grads == -3
    strength = 3.0
    assert jt.accumulate_grads(loss_fn, 1.0, None, X).grads == -9


def test_an_array_that_is_changed_in_place_between_evaluations():
    def loss_fn(w, state, batch):
        return (batch.data * scale).mean(where=batch.mask)

    scale = np.ones(4)
    for factor in (1, 2):
        scale[:] = factor
        assert jt.evaluate(loss_fn, None, None, [jt.Batch(X, X < 9)]).loss == 1.5 * factor


@pytest.mark.parametrize("reduce", [jnp.mean, jnp.cos])
def test_any_loss_on_a_batch_without_examples(reduce):
    got = jt.accumulate_grads(lambda w, _, b: reduce(w + b.data), 1.0, None, X[:0])
    assert (got.loss, got.weight, got.grads) == (0, 0, 0)


def test_no_gradient_flows_through_running_statistics():  # pytorch/pytorch#175024
    x, (params, state) = jnp.array([[0.0], [2.0]]), jt.batchnorm_init(1)

    def fn(w):
        moved = jt.batchnorm_apply(params, state, w * x, training=True)[1]
        return jt.batchnorm_apply(params, moved, x, training=False)[0].sum()

    assert jax.grad(fn)(1.0) == 0


@pytest.mark.parametrize("poison", ["the label", "the gradient alone"])
def test_bad_batches_do_not_wear_the_loss_scale_down(poison):  # pytorch/pytorch#40497
    def loss_fn(w, state, batch):
        label, root = batch.data
        w = (jnp.ones((1, 2)) @ jnp.full(2, w / 2))[0]
        return 1e-3 * (w - label) ** 2 + 0 * jnp.sqrt(root + 0 * w)

    optimizer, bad = jt.dynamic_loss_scale(optax.sgd(0.0)), np.arange(4000)[:, None] % 100 == 50
    labels = np.where(bad & (poison == "the label"), np.nan, 1)
    step = jt.make_train_step(loss_fn, optimizer, compute_dtype=jnp.float16)
    _, infos = jax.lax.scan(step, jt.train_init(0.0, None, optimizer), (labels, 1.0 - bad))
    assert_same(infos.skipped, bad[:, 0])
    assert_close(infos.grad_stats.norm[~bad[:, 0]] / 2e-3, np.ones(3960), 1e-3)


@pytest.mark.parametrize("mesh", [None, mesh_of(2)])
def test_a_teacher_may_share_the_students_buffers(mesh):  # google/flax#5461
    def loss_fn(w, state, batch, teacher):
        return jt.Loss(w * (teacher + state) * batch.data, state=state)

    step = jt.make_train_step(loss_fn, SGD, mesh=mesh)
    state = jt.train_init(jnp.ones(()), jnp.zeros(()), SGD, mesh=mesh)
    teacher = state.params
    state, _ = step(state, X, teacher)
    assert (state.params, teacher) == (-0.5, 1)
    state, _ = step(state._replace(model_state=state.params), X, teacher)
    assert (state.params, state.model_state) == (-1.25, -0.5)


def clipped(params, state, batch):
    w = jnp.clip(jax.lax.stop_gradient(params["w"]), -1, 1)
    values = (w + params["b"]).sum() * batch.data
    return jt.Loss(values, params={"w": w, "b": None})


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batches": 2, "mesh": mesh_of(2)},
        {"micro_batches": 2, "norm_over": "micro_batch", "mesh": mesh_of(2)},
        {"compute_dtype": jnp.bfloat16},
    ],
)
def test_the_update_is_added_to_what_the_loss_wrote(options):
    params = {"w": np.float32([5, 0.123456]), "b": np.zeros(2)}
    step = jt.make_train_step(clipped, SGD, donate=False, **options)
    state = jt.train_init(params, None, SGD)
    assert_same(step(state, X)[0].params, {"w": np.float32([1, 0.123456]), "b": np.full(2, -1.5)})
    assert_same(step(state, X * np.nan)[0].params, params)


def test_accumulate_grads_returns_what_the_loss_wrote():
    def fn(params, batch, axis):
        return jt.accumulate_grads(clipped, params, None, batch, axis_name=axis).params

    params = {"w": jnp.array([5.0]), "b": jnp.array([2.0])}
    for runner in ("jit", "checked"):
        assert_same(spread(runner, 2, fn, params, X), {"w": np.ones(1), "b": np.full(1, 2)})
    with pytest.raises(ValueError, match=r"Loss.params\['v'\].*no counterpart"):
        jt.accumulate_grads(lambda p, s, b: jt.Loss(b.data, params={"v": 1.0}), params, None, X)
