import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtrain as jt
from tests.support import assert_close, compilations, mesh_of

X = np.random.default_rng(0).normal(1000, 2, size=(23, 2))


def loss(params, state, batch, training):
    y, first = jt.batchnorm_apply(
        params, state["first"], batch.data, training=training, mask=batch.mask, unbiased=True
    )
    y, frozen = jt.batchnorm_apply(params, state["frozen"], y, training=False, mask=batch.mask)
    new = {"first": first, "frozen": frozen, "calls": state["calls"] + 1}
    return jt.Loss(y, batch.data > 1000, new if training else None, {"x": batch.data[:, 0]})


def setup():
    params, layer = jt.batchnorm_init(2, dtype=float)
    return params, {"first": layer, "frozen": layer, "calls": jnp.zeros(())}


@pytest.mark.parametrize("last", ["short", "pad"])
@pytest.mark.parametrize("mesh", [None, mesh_of(4), mesh_of(3, explicit=True)])
def test_each_example_counts_once_and_nothing_compiles_twice(x64, mesh, last):
    params, state = setup()
    for seed in range(2):
        test_loss, train_loss = (functools.partial(loss, training=t) for t in (False, True))
        batches = jt.DistributedDataset(X).batches(5, seed=seed, mesh=mesh, last=last)
        with compilations() as compiled:
            got = jt.evaluate(test_loss, params, state, batches, mesh=mesh)
            new = jt.recalibrate(train_loss, params, state, batches, mesh=mesh)
        assert_close(
            got,
            jt.Evaluation(X[X > 1000].mean() / (1 + 1e-5), (X > 1000).sum(), {"x": X[:, 0].mean()}),
        )
        assert_close(new, {**state, "first": jt.BatchNormState(X.mean(0), X.var(0, ddof=1))})
    assert not compiled


def test_plain_ragged_batches(x64):
    got = jt.evaluate(lambda p, s, b: b.data, None, None, [X[:2], X[2:2], X[2:]], mesh=mesh_of(4))
    assert_close(got.loss, X.mean())


@pytest.mark.parametrize("call", [jt.evaluate, jt.predict, jt.recalibrate])
def test_a_spent_generator_is_an_error(call):
    with pytest.raises(ValueError, match="used it up"):
        call(lambda p, s, batch: batch.data, None, None, iter([]))


def test_predictions_of_several_widths_are_refused_at_the_second_batch():
    batches = iter([np.ones((2, 3)), np.ones((2, 2)), None])
    with pytest.raises(ValueError, match=r"batch 1's result has shape \(0, 2\).*Pad"):
        jt.predict(lambda p, s, batch: batch.data, None, None, batches)
    assert list(batches) == [None]


def test_counts_stay_exact_past_two_to_the_24():
    batches = [np.array([2.0**24])] + [np.ones(1)] * 100
    assert (
        jt.evaluate(lambda p, s, b: jt.Loss(b.data, b.data), None, None, batches).weight
        == 2**24 + 100
    )


def test_mistakes_are_named(x64):
    with pytest.raises(ValueError, match=r"state\['first'\] is in training"):
        jt.evaluate(functools.partial(loss, training=True), *setup(), [X])
    with pytest.raises(ValueError, match="no batch norm in training"):
        jt.recalibrate(lambda p, s, b: jt.Loss(b.data, state=s), *setup(), [X])
    with pytest.raises(TypeError, match="iterable of batches"):
        jt.evaluate(loss, *setup(), jt.Batch(X))


def test_recalibrate_gives_keys_to_dropout():
    def loss_fn(params, state, batch):
        x = jax.vmap(lambda key: jax.random.normal(key, (1,)))(batch.keys)
        return jt.Loss(batch.data, state=jt.batchnorm_apply(params, state, 3 * x, training=True)[1])

    new = jt.recalibrate(
        loss_fn, *jt.batchnorm_init(1), [np.zeros(2000)] * 2, key=jax.random.key(0)
    )
    assert float(new.var[0]) == pytest.approx(9, rel=0.1)


def test_evaluate_gives_each_example_a_key_of_its_own():
    def loss_fn(params, state, batch):
        return jax.vmap(jax.random.normal)(batch.keys) ** 2

    result = jt.evaluate(loss_fn, None, None, [np.zeros(100)] * 100, key=jax.random.key(0))
    assert abs(result.loss - 1) < 0.05
