"""The step is the whole batch's, for losses that are no sum over examples."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh

import jtrain as jt
from jtrain.integrations import linen as jt_linen
from jtrain.integrations import nnx as jt_nnx
from tests.support import assert_close, collectives, mesh_of, temporary_bytes

pytestmark = pytest.mark.every_jax
SGD, KEY = optax.sgd(1.0), jax.random.key(0)
RNG = np.random.default_rng(0)


def halves(loss_fn, batch, params=1.0, state=None):
    return jt.accumulate_grads(loss_fn, params, state, batch, micro_batches=2)


def test_a_token_mean():  # huggingface/transformers#24725
    batch = np.array([[1.0, 1, 1], [5, 0, 0]]), np.array([[1, 1, 1], [1, 0, 0]])
    got = halves(lambda w, _, b: (w * b.data[0] * b.data[1]).sum() / b.data[1].sum(), batch)
    assert (got.loss, got.grads) == (2, 2)


def test_in_batch_negatives():  # huggingface/sentence-transformers#1822
    def loss_fn(w, _, batch):
        return -jnp.diag(jax.nn.log_softmax(w * jnp.outer(batch.data, batch.data)))

    assert_close(halves(loss_fn, np.array([1.0, 2])).loss, 0.720095, 1e-6)


def test_an_input_gradient_through_batch_norm():  # pytorch/pytorch#61222
    def loss_fn(params, state, batch):
        def critic(x):
            y, new = jt.batchnorm_apply(params, state, x, training=True, mask=batch.mask)
            return jnp.tanh(y + 0.5).sum(), new

        slopes, new = jax.grad(critic, has_aux=True)(batch.data)
        return jt.Loss(slopes**2, state=new)

    got = halves(loss_fn, np.array([[0.0], [1], [2], [4]]), *jt.batchnorm_init(1))
    assert_close(got.loss, 0.019246, 1e-6)


def test_scalar_metrics_come_as_aux_and_are_the_whole_batchs():
    got = halves(lambda w, _, b: (w * b.data, [b.data.sum(), b.data.max()]), np.arange(1.0, 5))
    assert got.metrics == [10, 4]
    got = halves(lambda w, _, b: (w, jnp.bincount(b.data, length=3)), np.array([0, 2, 2, 2]))
    assert got.metrics.tolist() == [1, 0, 3]


def test_padding_does_not_copy_a_token_mask():
    def loss_fn(w, _, batch):
        return jt.Loss((w * batch.data).sum() / batch.data.sum(), batch.data.sum())

    masks = np.array([[1.0, 1], [1, 0], [1, 0]])
    assert halves(loss_fn, masks).weight == 4
    dataset = jt.DistributedDataset(masks)
    with pytest.raises(ValueError, match=r'ignores batch.mask.*last="short".*"drop"'):
        jt.evaluate(loss_fn, 1.0, None, dataset.batches(4, last="pad"))
    assert jt.evaluate(loss_fn, 1.0, None, dataset.batches(2)).weight == 4


def test_time_major_inputs_are_not_masked_along_time():
    model = jt_nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    parts = jt_nnx.split(model, lambda m, b: m(b.data.swapaxes(0, 1)).swapaxes(0, 1) ** 3)
    with pytest.raises(ValueError, match="another axis than the examples"):
        jt.accumulate_grads(*parts, jt.Batch(np.ones((4, 4, 2)), np.arange(4) < 3))


def test_flattened_losses_and_a_scalar_in_the_batch():
    x, mask = RNG.normal(size=(5, 3)), np.arange(5) < 4
    batch = jt.Batch({"x": np.where(mask[:, None], x, np.nan), "heat": 2.0}, mask)
    for norm_over in ("batch", "micro_batch"):
        step = jt.make_train_step(
            lambda w, _, b: (w * b.data["x"] / b.data["heat"]).ravel(),
            SGD,
            micro_batches=2,
            mesh=mesh_of(2),
            norm_over=norm_over,
        )
        _, info = step(jt.train_init(1.0, None, SGD), batch)
        assert_close((info.loss, info.weight), (x[:4].mean() / 2, 12), 1e-6)
    with pytest.raises(ValueError, match="another axis than the examples"):
        halves(lambda w, _, b: (w * b.data["x"]).T.ravel(), batch)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.BatchNorm(False, param_dtype=float)(nn.Dense(4, param_dtype=float)(x))
        return nn.Dropout(0.3, deterministic=False)(jnp.tanh(x)), None


class Stock(nn.Module):
    """Batch norm and dropout, also under flax's transformations, and state of its own."""

    @nn.compact
    def __call__(self, x):
        stacked = {"variable_axes": {"params": 0, "batch_stats": 0}, "length": 2}
        scan = nn.scan(nn.remat(Layer), split_rngs={"params": True, "dropout": True}, **stacked)
        x = scan()(x, None)[0]
        x = nn.MultiHeadAttention(2, dropout_rate=0.3, deterministic=False, param_dtype=float)(x)
        peak = self.variable("peaks", "peak", jnp.zeros, ())
        peak.value = jnp.maximum(0.5 * peak.value, abs(x).max())
        return x.mean(1)


def coupled(z):
    return -jnp.diag(jax.nn.log_softmax(z @ z.T)).mean() + z.var(0).sum()


@pytest.mark.parametrize(
    ("devices", "explicit", "micro_batches"), [(None, False, 4), (4, False, 2), (2, True, 3)]
)
def test_a_stock_model_with_a_coupled_loss(devices, explicit, micro_batches, x64):
    x, mesh = (
        np.random.default_rng(0).normal(size=(14, 3, 4)),
        devices and mesh_of(devices, explicit),
    )

    def plain(params):
        key = jax.random.fold_in(jax.random.fold_in(KEY, 0), 0)
        z, new = Stock().apply(
            {**variables, "params": params},
            x,
            rngs={"dropout": key},
            mutable=["batch_stats", "peaks"],
        )
        return coupled(z), new

    with jax.numpy_rank_promotion("allow"):
        shapes = jax.eval_shape(Stock().init, KEY, x)
        variables = jax.tree.map(lambda s: np.random.default_rng(1).uniform(size=s.shape), shapes)
        loss_fn, params, state = jt_linen.split(Stock(), variables, lambda m, b: coupled(m(b.data)))
        step = jt.make_train_step(loss_fn, SGD, micro_batches=micro_batches, mesh=mesh)
        end, _ = step(jt.train_init(params, state, SGD, key=KEY, mesh=mesh), x)
        grads, new = jax.jit(jax.grad(plain, has_aux=True))(params)
    want = {"params": jax.tree.map(np.subtract, params, grads), **new}
    assert_close(jt_linen.merge(end.params, end.model_state), want)


def test_an_nnx_model_keeps_its_own_random_streams(x64):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    x, model = RNG.normal(size=(6, 3)), build()
    loss_fn, params, state = jt_nnx.split(build(), lambda m, b: coupled(m(b.data)))
    for _ in range(2):
        got = jt.accumulate_grads(loss_fn, params, state, x, micro_batches=3)
        state = got.state
        assert_close(got.loss, coupled(model(x)))


def test_a_collective_over_the_mesh_finds_the_whole_batch():
    def loss_fn(w, _, batch):
        return w * (batch.data - jax.lax.pmean(batch.data.mean(), "data")) ** 2

    step = jt.make_train_step(loss_fn, SGD, mesh=mesh_of(2), micro_batches=2)
    assert step(jt.train_init(1.0, None, SGD), np.arange(4.0))[1].loss == 1.25


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_extra_arguments_on_a_mesh_of_two_axes(kind):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("model", "data"), axis_types=(kind,) * 2)
    x, frozen = RNG.normal(size=(8, 3)), jnp.asarray(RNG.normal(size=(3, 3)))

    def loss_fn(w, _, batch, frozen, scale):
        return scale * coupled(batch.data @ frozen @ w)

    step = jt.make_train_step(loss_fn, SGD, mesh=mesh, data_axes="data", micro_batches=2)
    end, _ = step(jt.train_init(jnp.eye(3), None, SGD, mesh=mesh), x, frozen, 0.5)
    want = jnp.eye(3) - jax.grad(loss_fn)(jnp.eye(3), None, jt.Batch(x), frozen, 0.5)
    assert_close(end.params, want, 1e-5)
    assert not frozen.is_deleted()
    assert step.plan(end, x, frozen, 0.5).micro_batches == 2


def deep(weights, _, batch):
    x = batch.data
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.var(x)


def test_a_budget_holds_for_the_whole_step_and_the_plan_tells_how():
    adam, x = optax.adam(0.1), np.ones((2048, 64), np.float32)
    state = jt.train_init([jnp.eye(64)] * 6, None, adam)
    budget = temporary_bytes(jt.make_train_step(deep, adam), state, x) // 6
    step = jt.make_train_step(deep, adam, memory=budget)
    plan = step.plan(state, x)
    assert plan.micro_batches > 6 and plan.passes > 1
    assert plan.memory / 2 < temporary_bytes(step, state, x) <= budget
    apart = jt.make_train_step(deep, adam, micro_batches=4, norm_over="micro_batch").plan(state, x)
    assert (apart.micro_batches, apart.passes) == (4, 1)


def test_gradients_cross_devices_once_and_a_join_costs_a_small_collective():
    mesh, batch = mesh_of(4), np.ones((64, 64), np.float32)
    step = jt.make_train_step(deep, SGD, mesh=mesh, micro_batches=4)
    state = jt.train_init([jnp.eye(64)] * 3, None, SGD, mesh=mesh)
    found = collectives(step.lower(state, batch).compile())
    assert all(outside for _, _, outside in found)
    assert 3 * 64**2 <= sum(size for _, size, _ in found) < 3 * 64**2 + 20
    assert len(found) <= step.plan(state, batch).passes


def test_a_masked_batch_sends_one_example_and_is_not_gathered():
    mesh, mask = mesh_of(4), np.arange(16) > 8
    x = np.where(mask[:, None], 1, np.nan) * np.ones((16, 3))
    batch = jt.Batch((x, mask, jax.random.split(KEY, 16)), mask)
    step = jt.make_train_step(
        lambda w, _, b: jnp.log(b.data[0] @ w) / b.data[1], SGD, mesh=mesh, micro_batches=2
    )
    state = jt.train_init(jnp.ones(3), None, SGD, mesh=mesh)
    found = collectives(step.lower(state, batch).compile())
    assert {kind for kind, _, _ in found} == {"all-reduce"} and sum(n for _, n, _ in found) < 16
    assert_close(step(state, batch)[0].params, np.full(3, 2 / 3), 1e-6)


def test_evaluate_and_predict_in_pieces():
    x, w = RNG.normal(size=(11, 3)), RNG.normal(size=(3, 2))
    mesh = mesh_of(2)
    batches = jt.DistributedDataset(x).batches(4, mesh=mesh, last="pad")

    def fn(w, _, batch, offset):
        return {"y": batch.data @ w + offset}

    options = {"micro_batches": 2, "mesh": mesh}
    rows = jt.predict(fn, w, None, batches, 1.0, **options)
    assert isinstance(rows["y"], np.ndarray)
    assert_close(rows, {"y": x @ w + 1}, 1e-5)
    result = jt.evaluate(lambda *args: fn(*args)["y"], w, None, batches, 1.0, **options)
    assert_close(result.loss, (x @ w + 1).mean(), 1e-5)
    with pytest.raises(ValueError, match="needs a row for each"):
        jt.predict(lambda w, _, batch: w, w, None, batches)
