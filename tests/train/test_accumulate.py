"""Losses, metrics, state and mistakes in accumulate_grads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jtrain as jt
from tests.support import assert_close, assert_same, spread

X = np.arange(1.0, 9.0, dtype=np.float32)


def linear(w, state, batch):
    return w * batch.data


@given(
    st.integers(1, 9),
    st.integers(1, 10),
    st.sampled_from([jnp.float16, jnp.bfloat16, jnp.float32]),
    st.integers(0, 99),
)
def test_weighted_least_squares_matches_float64(size, micro_batches, dtype, seed):
    rng = np.random.default_rng(seed)
    w, x = (np.asarray(jnp.asarray(rng.normal(size=s), dtype)) for s in [(2,), (size, 3, 2)])
    weights, mask = rng.integers(0, 3, (size, 3)), rng.random(size) < 0.7

    def loss_fn(w, state, batch):
        return jt.Loss((batch.data[0] @ w) ** 2, batch.data[1])

    batch = jt.Batch((np.where(mask[:, None, None], x, dtype(np.nan)), weights), mask)
    got = jt.accumulate_grads(loss_fn, w, None, batch, micro_batches=micro_batches)
    weights, x = weights * mask[:, None], x.astype(float)
    error, total = x @ w.astype(float), max(weights.sum(), 1)
    want = (
        np.einsum("bt,btc->c", 2 * weights * error, x) / total,
        (weights * error**2).sum() / total,
    )
    assert (got.grads.dtype, got.loss.dtype, got.weight) == (dtype, jnp.float32, weights.sum())
    assert_close((got.grads, got.loss), want, 8 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("micro_batches", [1, 512])
def test_half_precision_sums_neither_overflow_nor_stall(micro_batches):
    x = jnp.full(4096, 3e4, jnp.float16)
    got = jt.accumulate_grads(linear, jnp.float16(1), None, x, micro_batches=micro_batches)
    assert_close((got.grads, got.loss), (3e4, 3e4), 2e-2 if micro_batches == 1 else 2e-3)


def test_masked_rows_hold_data_that_is_safe_for_the_loss():
    batch = jt.Batch(np.where(X > 5, X, 0), X > 5)

    def fn(w, batch, axis):
        return jt.accumulate_grads(
            lambda w, s, b: jnp.log(w * b.data), w, None, batch, axis_name=axis, micro_batches=2
        )

    assert_close(spread("pmap", 2, fn, 2.0, batch).grads, 0.5, 1e-6)


@pytest.mark.parametrize("batch", [X[:0], jt.Batch(X * np.nan, X < 0)])
def test_no_weight_gives_zeros(batch):
    def loss_fn(w, state, batch):
        return jt.Loss(w / batch.data, state=state + 1, metrics=batch.data)

    got = jt.accumulate_grads(loss_fn, 1.0, 5.0, batch, micro_batches=2)
    assert_same(got, jt.Accumulated(0, 0, 0, 5, 0, None))


def test_scalar_losses_and_each_kind_of_metric():
    def loss_fn(w, state, batch):
        count = batch.mask.sum()
        mean = jnp.where(batch.mask, batch.data, 0).sum() / count
        metrics = {
            "scalar": mean,
            "vector": jnp.stack([batch.data, -batch.data], 1),
            "flag": batch.data > 1,
        }
        return jt.Loss(w * mean, count, metrics=metrics)

    got = jt.accumulate_grads(loss_fn, 1.0, None, jt.Batch(X, X < 5), micro_batches=3)
    metrics = {"scalar": 2.5, "vector": np.array([2.5, -2.5]), "flag": 0.75}
    assert_close((got.grads, got.weight, got.metrics), (2.5, 4, metrics), 1e-6)
    plain = jt.accumulate_grads(lambda w, s, b: w * b.data.mean(), 1.0, None, X, micro_batches=4)
    assert (plain.grads, plain.weight) == (4.5, 8)


@pytest.mark.parametrize("runner", ["pmap", "checked"])
def test_other_state_is_threaded_then_averaged(runner):
    def loss_fn(w, state, batch):
        new = {
            "last": 0.5 * state["last"] + batch.data.mean(),
            "calls": state["calls"] + 1,
            "low": state["low"],
        }
        return jt.Loss(w * batch.data, state=new)

    def fn(state, batch, axis):
        return jt.accumulate_grads(
            loss_fn, 1.0, state, batch, axis_name=axis, micro_batches=2, norm_over="micro_batch"
        ).state

    got = spread(runner, 2, fn, {"last": 0.0, "calls": 0, "low": np.inf}, X)
    assert got == {"last": (0.75 + 3.5 + 2.75 + 7.5) / 2, "calls": 2, "low": np.inf}


def test_odd_parameters():
    params = {"z": jnp.array(1 + 2j), "count": jnp.int32(3), "none": None, "empty": np.ones(0)}

    def loss_fn(p, state, batch):
        return jnp.abs(p["z"] * batch.data) ** 2 * p["count"]

    got = jt.accumulate_grads(loss_fn, params, None, X, micro_batches=3).grads
    want = jax.grad(lambda z: loss_fn({**params, "z": z}, None, jt.Batch(X)).mean())(params["z"])
    assert_close(got, {**params, "z": want, "count": 0}, 1e-6)


def test_given_keys_are_kept_and_no_key_gives_none():
    def loss_fn(w, state, batch):
        return w * (batch.data if batch.keys is None else jax.vmap(jax.random.uniform)(batch.keys))

    keys = jax.random.split(jax.random.key(0), 8)
    got = jt.accumulate_grads(loss_fn, 1.0, None, jt.Batch(X, keys=keys), micro_batches=3)
    assert_close(got.loss, jax.vmap(jax.random.uniform)(keys).mean(), 1e-6)
    assert jt.accumulate_grads(loss_fn, 1.0, None, X).loss == 4.5


@pytest.mark.parametrize(
    ("runner", "devices", "micro_batches"), [("jit", 1, 512), ("pmap", 4, 100)]
)
def test_the_noise_scale_of_a_known_distribution(runner, devices, micro_batches):
    # Per-example gradients have mean 1 and variance 9 in each of 50 coordinates.
    x = 1 + 3 * np.random.default_rng(0).normal(size=(4096, 50)).astype(np.float32)

    def fn(w, batch, axis):
        options = {"axis_name": axis, "micro_batches": micro_batches, "noise_scale": True}
        return jt.accumulate_grads(
            lambda w, s, b: b.data @ w, w, None, batch, **options
        ).noise_scale

    assert float(spread(runner, devices, fn, jnp.ones(50), x)) == pytest.approx(9, rel=0.05)


def test_the_noise_scale_from_single_examples_is_the_unbiased_one():
    got = jt.accumulate_grads(linear, 1.0, None, X, micro_batches=8, noise_scale=True).noise_scale
    assert_close(got, X.var(ddof=1) / (X.mean() ** 2 - X.var(ddof=1) / 8), 1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "options", "error", "message"),
    [
        (linear, {"state": {"a": 1.0}}, ValueError, "returned no state"),
        (
            lambda w, s, b: jt.Loss(b.data, state={"b": 1.0}),
            {"state": {"a": 1.0}},
            ValueError,
            r"state\['a'\]",
        ),
        (lambda w, s, b: jt.Loss(b.data, state=b.data), {"state": 1.0}, ValueError, "has shape"),
        (lambda w, s, b: (b.data, s, s), {}, TypeError, "jtrain.Loss, got tuple"),
        (
            lambda w, s, b: b.data.mean(),
            {"micro_batches": 3, "norm_over": "micro_batch"},
            ValueError,
            "padding.*must also divide",
        ),
        (
            lambda w, s, b: b.data.mean(),
            {"batch": jt.Batch(X, X > 0)},
            ValueError,
            r"ignores batch\.mask",
        ),
        (
            lambda w, s, b: jnp.ones(3),
            {"batch": jt.Batch(X, X > 0)},
            ValueError,
            "one row for each example",
        ),
        (lambda w, s, b: jt.Loss(b.data, 1.0), {}, ValueError, "Loss.weights has shape"),
        (
            lambda w, s, b: jt.Loss(b.data, metrics={"m": b.data[None]}),
            {},
            ValueError,
            r"metrics\['m'\]",
        ),
        (linear, {"batch": {"x": X, "y": X[1:]}}, ValueError, r"\['y'\] has length 7"),
        (linear, {"batch": jt.Batch(X, np.ones((8, 1), bool))}, ValueError, "mask has shape"),
        (linear, {"batch": jt.Batch(X, keys=jax.random.key(0))}, ValueError, "one key for each"),
        (linear, {"norm_over": "microbatch"}, ValueError, "'micro_batch'.*got 'microbatch'"),
        (linear, {"micro_batches": 2.0}, TypeError, "micro_batches must be a Python int"),
        (linear, {"key": 0}, TypeError, "PRNG key"),
        (linear, {"axis_name": "data"}, ValueError, "not an axis"),
        (linear, {"noise_scale": True}, ValueError, "only one"),
    ],
)
def test_mistakes_are_named(loss_fn, options, error, message):
    with pytest.raises(error, match=message):
        jt.accumulate_grads(loss_fn, **{"params": 1.0, "state": None, "batch": X, **options})
