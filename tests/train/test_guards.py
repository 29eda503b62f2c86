"""Ordinary model code that would depend on the split is made right, or refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.support import assert_close, mesh_of, plain_batchnorm, spread

X = np.random.default_rng(0).normal(size=(14, 2)).astype(np.float32)
PARAMS, STATE = jt.batchnorm_init(2)


def model(before=lambda state: state, after=lambda state: state, **options):
    def loss_fn(params, state, batch):
        arguments = {"training": True, "mask": batch.mask} | options
        y, state = jt.batchnorm_apply(params, before(state), batch.data, **arguments)
        return jt.Loss(y**3, state=after(state))

    return loss_fn


def clamped(new):
    return jt.BatchNormState(new.mean, jnp.maximum(new.var, 1e-3))


@pytest.mark.parametrize(
    ("change", "norm_over"),
    [
        ({"before": jax.lax.stop_gradient}, "batch"),
        ({"after": clamped}, "batch"),
        ({"after": clamped}, 7),
    ],
)
def test_a_state_that_the_loss_handles_itself(change, norm_over):
    got = jt.accumulate_grads(
        model(**change), PARAMS, STATE, X, micro_batches=2, norm_over=norm_over
    )
    assert_close(got.state, jt.BatchNormState(0.1 * X.mean(0), 0.9 + 0.1 * X.var(0)), 1e-6)


def test_a_rebuilt_state_cannot_be_pooled():
    loss_fn = model(after=clamped)
    with pytest.raises(ValueError, match="made anew from arrays"):
        jt.accumulate_grads(loss_fn, PARAMS, STATE, X, micro_batches=2, norm_over="micro_batch")
    with pytest.raises(ValueError, match="made anew from arrays"):
        jt.recalibrate(loss_fn, PARAMS, STATE, [X])


def test_a_layer_without_a_mask_on_the_padding_of_a_dataset():
    (batch,) = jt.DistributedDataset(X).batches(16, last="pad")
    with pytest.raises(ValueError, match=r"mask=batch\.mask"):
        jt.accumulate_grads(model(mask=None), PARAMS, STATE, batch)
    report = jt.check_split(model(mask=None), PARAMS, STATE, batch)
    assert not report.ok and "mask=batch.mask" in str(report)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_mask_that_is_made_from_the_data_alone(wrap):
    def loss_fn(params, state, batch):
        return model(mask=batch.data[:, 0] > 0)(params, state, batch)

    def run(x):
        options = {"micro_batches": 2, "norm_over": "micro_batch"}
        return jt.accumulate_grads(wrap(loss_fn), PARAMS, STATE, x, **options)

    assert_close(run(X).state.mean, 0.1 * X[X[:, 0] > 0].mean(0), 1e-6)
    with pytest.raises(ValueError, match=r"test_guards.py.*ignores batch\.mask"):
        run(X[:13])


def test_a_layers_own_groups_that_lie_across_devices():
    sgd = optax.sgd(1)
    step = jt.make_train_step(
        model(group_size=4), sgd, mesh=mesh_of(2), micro_batches=2, norm_over="batch"
    )
    _, info = step(jt.train_init(PARAMS, STATE, sgd), X)
    y, _ = plain_batchnorm(PARAMS, STATE, X, groups=np.arange(14) // 4)
    assert_close(info.loss, (y**3).mean(), 1e-4)
    with pytest.raises(ValueError, match="does not divide the 7 examples"):
        spread(
            "vmap",
            2,
            lambda _, x, axis: jt.accumulate_grads(
                model(group_size=4), PARAMS, STATE, x, axis_name=axis
            ),
            None,
            X,
        )


def test_weights_that_cancel_in_a_piece():
    def loss_fn(w, state, batch):
        return jt.Loss(w * batch.data[0], batch.data[1])

    batch = np.array([5.0, 1, 2, 3]), np.array([1.0, -1, 1, 1])
    assert jt.accumulate_grads(loss_fn, 1.0, None, batch, micro_batches=2).grads == 4.5


def test_check_split_sees_a_metric_that_counts_padding():
    def loss_fn(w, state, batch):
        return jt.Loss(w * batch.data, metrics={"mean": batch.data.mean()})

    report = str(jt.check_split(loss_fn, 1.0, None, np.arange(2.0)))
    assert "test_guards.py" in report and "mask is not passed on" in report


def test_recalibrating_on_nan():
    with pytest.raises(ValueError, match="state saw NaN"):
        jt.recalibrate(model(), PARAMS, STATE, [X, X * np.nan, X])


def test_the_check_for_nan_lets_recalibrate_be_traced():
    state = jax.jit(lambda x: jt.recalibrate(model(), PARAMS, STATE, [x[:7], x[7:]]))(X)
    assert_close(state, jt.BatchNormState(X.mean(0), X.var(0)), 1e-6)


def test_a_lazy_table_that_is_read_whole():
    def loss_fn(table, state, batch):
        return (jt.lookup(table, batch.data) - 1) ** 2

    lazy = jt.momentum_sgd(0.1, clip_threshold=None, sparse_updates=False, lazy=True)
    step = jt.make_train_step(loss_fn, lazy, sparse=lambda ids: ids)
    state = jt.train_init(jnp.zeros(2), None, lazy)
    for row in (0, 1, 1):
        state, _ = step(state, np.array([row]))
    for reader in (jt.accumulate_grads, jt.check_split):
        with pytest.raises(ValueError, match="settle"):
            reader(loss_fn, state.params, None, np.array([0, 0]))
    _, info = jt.make_train_step(loss_fn, lazy)(state, np.array([0]))
    assert_close(info.loss, (0.2 * (1 + 0.9 + 0.81) - 1) ** 2, 1e-6)


@pytest.mark.parametrize("after", [jt.clip_gradients(1), jt.momentum(1), jt.densify()])
def test_a_transformation_after_a_lazy_trainer(after):
    chain, table = optax.chain(jt.momentum_sgd(lazy=True), after), jnp.zeros(3)
    with pytest.raises(ValueError, match="last in the chain"):
        jax.eval_shape(
            chain.update, jt.Rows(np.array([1]), np.ones(1), 3), chain.init(table), table
        )


def test_integers_are_not_truncated():
    ones = np.ones((1, 1, 1, 1), int)
    assert jt.conv2d(ones, ones, np.array([0.5])).item() == 1.5
    with pytest.raises(TypeError, match="must hold floats"):
        jt.fold_batchnorm(np.ones((3, 2), int), None, PARAMS, STATE)


def test_flags_are_booleans():
    with pytest.raises(TypeError, match="average must be True or False"):
        jt.accumulate(optax.sgd(1), 2, average="no")
    with pytest.raises(TypeError, match="fix_gamma must be True or False"):
        jt.fold_batchnorm(X, None, PARAMS, STATE, fix_gamma="no")
