"""Momentum, the trainer and its controls."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jtrain as jt
from tests.support import assert_close, assert_same

GRAD = np.array([6.0, 8.0], np.float32)


@given(st.floats(0, 1), st.floats(0, 0.5), st.sampled_from([None, 0.0, 1.0]), st.booleans())
def test_the_trainer_follows_its_formula(mu, decay, threshold, nesterov):
    rng = np.random.default_rng(0)
    p, v = rng.normal(size=3), np.zeros(3)
    with jax.enable_x64():
        trainer = jt.momentum_sgd(
            lambda n: 0.3 / (n + 1.0),
            mu,
            clip_threshold=threshold,
            weight_decay=decay,
            nesterov=nesterov,
        )
        params, state = jnp.array(p), trainer.init(p)
        for n, g in enumerate(rng.normal(size=(4, 3))):
            updates, state = trainer.update(g, state, params)
            params = jt.apply_updates(params, updates)
            scale = 1 if threshold is None else min(1, threshold / np.linalg.norm(g))
            old, v = v, mu * v - np.float64(0.3 / (jnp.int32(n) + 1.0)) * scale * g
            p = (p + (-mu * old + (1 + mu) * v if nesterov else v)) * (1 - decay)
    assert_close(params, p)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("sparse_updates", [False, True])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_gradient_changes_nothing_but_skipped(poison, sparse_updates, lazy):
    trainer = jt.momentum_sgd(
        optax.linear_schedule(1, 0, 9), weight_decay=0.1, sparse_updates=sparse_updates, lazy=lazy
    )
    params, update = [jnp.ones(2), jnp.ones((3, 2))], jax.jit(trainer.update)
    rows = jt.Rows(jnp.array([1]), GRAD[None], 3)
    _, before = update([GRAD, rows], trainer.init(params), params)
    updates, after = update([GRAD * [1, poison], rows], before, params)
    assert_same(
        (jt.apply_updates(params, updates), after), (params, optax.tree.set(before, skipped=1))
    )
    assert jt.status(after)[0] == "[lr=1 clips=1 updates=1 skipped=1]"


def test_counters_can_be_read_and_stop_at_their_limit():
    trainer, limit = jt.momentum_sgd(), 2**31 - 1
    state = optax.tree.set(trainer.init(GRAD), clips=jnp.int32(limit), count=jnp.int32(limit))
    _, state = trainer.update(GRAD, state)
    want = {
        "clips": limit,
        "count": limit,
        "updates": 1,
        "clips_since_status": 1,
        "updates_since_status": 1,
        "clip_scale": 0.5,
        "skipped": 0,
    }
    assert {name: optax.tree.get(state, name) for name in want} == want


def test_velocity_and_update_dtypes():
    params = {"half": jnp.ones(1, jnp.bfloat16), "complex": jnp.ones(1, jnp.complex64), "int": 3}
    grads = {**params, "int": np.zeros((), jax.dtypes.float0)}
    updates, state = jt.momentum_update(grads, jt.momentum_init(params, dtype=jnp.float32), 0.1)
    assert (updates["half"].dtype, state.velocity["half"].dtype) == (jnp.bfloat16, jnp.float32)
    assert state.velocity["complex"].dtype == jnp.complex64
    assert jt.apply_updates(params, {**updates, "half": None})["int"] == 3


PLACES = {
    "alone": jt.momentum_sgd(1.0),
    "lazy": jt.momentum_sgd(1.0, lazy=True),
    "from parts": optax.chain(jt.clip_gradients(5.0), jt.momentum(1.0)),
    "inside": optax.chain(jt.track_grad_stats(), jt.accumulate(jt.momentum_sgd(lambda n: 1.0), 1)),
    "injected": optax.inject_hyperparams(jt.momentum_sgd)(1.0),
}


@pytest.mark.parametrize("replicated", [False, True])
@pytest.mark.parametrize("optimizer", PLACES.values(), ids=PLACES)
def test_controls_find_their_states_and_cause_no_second_trace(optimizer, replicated):
    traces = []

    def update(state):
        traces.append(None)
        return optimizer.update(GRAD, state, jnp.zeros(2))

    if replicated:
        step, state = jax.pmap(update), jax.pmap(lambda _: optimizer.init(GRAD))(np.arange(4))
    else:
        step, state = jax.jit(update), optimizer.init(GRAD)

    def check(state, update, line):
        got, state = step(state)
        assert_close(np.asarray(got).reshape(-1, 2)[-1], np.array(update), 1e-6)
        said, state = jt.status(state)
        assert said == line
        return state

    state = check(state, [-3, -4], "[lr=1 clips=1 updates=1]")
    state = jt.set_hyperparams(state, learning_rate=0.5, momentum=0.5, clip_threshold=None)
    state = check(state, [-4.5, -6], "[lr=0.5 clips=0 updates=1]")
    state = check(jt.restart(state, 0.25), [-1.5, -2], "[lr=0.25 clips=0 updates=1]")
    assert len(traces) == 1
    assert (np.asarray(optax.tree.get(state, "updates")) == 3).all()


def test_weight_decay_can_be_turned_on_later_and_needs_params():
    trainer, table = jt.momentum_sgd(), jnp.ones((2, 1))
    state = jt.set_hyperparams(trainer.init(table), weight_decay=0.5)
    updates, _ = trainer.update(jt.Rows(jnp.array([0]), jnp.zeros((1, 1)), 2), state, table)
    assert_same(jt.apply_updates(table, updates), np.full((2, 1), 0.5))
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        trainer.update(table, state)
    assert optax.tree.get(jax.jit(trainer.update)(table, state)[1], "skipped") == 1


def test_tracking_and_clipping_alone():
    chain = optax.chain(jt.track_grad_stats(), jt.clip_gradients(1.0), optax.adam(0.1))
    _, state = chain.update(GRAD, chain.init(GRAD))
    assert_same(optax.tree.get(state, "grad_stats"), jt.GradientStats(6, 8, 7, 10))
    assert jt.status(state)[0] == "[clips=1 updates=1]"
    assert_same(chain.update(GRAD * np.nan, state)[1][1], state[1])


ADAM = optax.adam(0.1).init(GRAD)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jt.status(ADAM), ValueError, "status needs.*holds none"),
        (lambda: jt.restart(ADAM), ValueError, "restart needs.*holds none"),
        (lambda: jt.has_updated(ADAM), ValueError, "accumulate.*holds none"),
        (lambda: jt.set_hyperparams(ADAM, momentum=0.5), ValueError, "momentum needs"),
        (lambda: jt.set_hyperparams(ADAM, lr=0.5), TypeError, "'lr'.*learning_rate"),
        (lambda: jt.momentum_sgd(clip_threshold=-1), ValueError, "clip_threshold"),
        (lambda: jt.momentum_sgd("0.1"), TypeError, "learning_rate must be a number"),
        (lambda: jt.momentum(0.1, 9), ValueError, r"momentum must lie in \[0, 1\]"),
        (lambda: jt.accumulate(optax.sgd(1), 0), ValueError, "every must be at least 1"),
        (
            lambda: jt.momentum_update({"w": GRAD[:1]}, jt.momentum_init({"w": GRAD}), 1),
            ValueError,
            r"grads\['w'\] has shape",
        ),
        (lambda: jt.apply_updates({"w": GRAD}, {"v": GRAD}), ValueError, r"updates\['v'\]"),
        (lambda: jt.apply_updates({"w": GRAD}, {"w": GRAD[:, None]}), ValueError, "has shape"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
