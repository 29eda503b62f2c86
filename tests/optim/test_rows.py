"""Rows as gradients, eager and lazy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jtrain as jt
from tests.support import assert_close

ROWS = 7
CHANGES = [
    {"momentum": 1.0},
    {"momentum": 0.0},
    {"momentum": 0.95, "weight_decay": 0.05},
    {"weight_decay": 0.0},
    {"learning_rate": 0.3},
]
EVENTS = st.lists(
    st.one_of(
        st.tuples(*[st.integers(0, ROWS)] * 3),
        st.tuples(*[st.integers(0, 2)] * 3),
        st.sampled_from([*CHANGES, "restart", "settle", "poison", "dense"]),
    ),
    min_size=10,
    max_size=30,
)


@functools.cache
def trainer_and_step(**options):
    trainer = jt.momentum_sgd(
        lambda n: 0.125 * (1 + n % 3), 0.8, clip_threshold=2.0, weight_decay=0.01, **options
    )

    def step(table, state, grad):
        updates, state = trainer.update(grad, state, table)
        return jt.apply_updates(table, updates), state

    return trainer, jax.jit(step)


def dense(ids, values):
    table = np.zeros((ROWS + 1, *values.shape[np.ndim(ids) :]))
    np.add.at(table, np.array(ids), values)
    return table[:-1]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("sparse_updates", [False, True])
@given(EVENTS)
def test_any_stream_of_ids_and_changes(sparse_updates, nesterov, lazy, events):
    rng, count = np.random.default_rng(0), 0
    p, v, hyper = (
        rng.normal(size=(ROWS, 2)),
        np.zeros((ROWS, 2)),
        {"momentum": 0.8, "weight_decay": 0.01},
    )
    with jax.enable_x64():
        trainer, step = trainer_and_step(
            sparse_updates=sparse_updates, nesterov=nesterov, lazy=lazy
        )
        table, state = jnp.array(p), trainer.init(p)
        for event in events:
            if isinstance(event, dict):
                hyper, state = hyper | event, jt.set_hyperparams(state, **event)
            elif event == "restart":
                v, state = 0 * v, jt.restart(state)
            elif event == "settle":
                table, state = jt.settle(table, state)
            elif event == "poison":
                table, state = step(
                    table, state, jt.Rows(np.arange(3), np.full((3, 2), np.nan), ROWS)
                )
            else:
                ids = np.arange(ROWS) if event == "dense" else np.array(event)
                values = rng.normal(size=(len(ids), 2))
                table, state = step(
                    table, state, values if event == "dense" else jt.Rows(ids, values, ROWS)
                )
                g, mu = dense(ids, values), hyper["momentum"]
                g *= (
                    2
                    / max(np.linalg.norm(g), 2)
                    * hyper.get("learning_rate", 0.125 * (1 + count % 3))
                )
                moves = np.isin(np.arange(ROWS), ids)[:, None] | (not sparse_updates)
                v, count = np.where(moves, mu * v - g, v), count + 1
                p = (p + moves * (mu * v - g if nesterov else v)) * (1 - hyper["weight_decay"])
        table, state = jt.settle(table, state)
    assert_close((table, optax.tree.get(state, "velocity")), (p, v))


@pytest.mark.parametrize(
    "ours",
    [
        jt.momentum_sgd(0.1, clip_threshold=1.0, sparse_updates=False, lazy=True),
        optax.chain(jt.clip_gradients(1.0), jt.momentum(0.1)),
        optax.chain(jt.densify(), optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9)),
    ],
)
def test_the_dense_rule_is_plain_optax(x64, ours):
    rng, theirs = (
        np.random.default_rng(0),
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9)),
    )
    got = want = jnp.ones((ROWS, 3))
    state, their_state, update = ours.init(got), theirs.init(want), jax.jit(ours.update)
    for _ in range(12):
        ids, values = rng.integers(ROWS + 1, size=(2, 2)), rng.normal(size=(2, 2, 3))
        updates, state = update(jt.Rows(ids, values, ROWS), state, got)
        got = jt.apply_updates(got, updates)
        updates, their_state = theirs.update(dense(ids, values), their_state)
        want = optax.apply_updates(want, updates)
    assert_close(jt.settle(got, state)[0], want)


@pytest.mark.parametrize(("mu", "decay"), [(0.9, 1e-6), (1.0, 0.0), (1 - 2e-6, 2e-6)])
def test_a_gap_of_a_million_steps(x64, mu, decay):
    trainer = jt.momentum_sgd(1e-6, mu, weight_decay=decay, sparse_updates=False, lazy=True)

    def step(n, carry):
        grad = jt.Rows(jnp.minimum(n, 1)[None], jnp.ones(1), 2)
        updates, state = trainer.update(grad, carry[1], carry[0])
        return jt.apply_updates(carry[0], updates), state

    table, state = jax.lax.fori_loop(0, 1_000_001, step, (jnp.ones(2), trainer.init(jnp.ones(2))))
    p, v = (1 - 1e-6) * (1 - decay), -1e-6
    for _ in range(1_000_000):
        v *= mu
        p = (p + v) * (1 - decay)
    assert_close(jt.settle(table, state)[0][0], p)


@pytest.mark.parametrize(
    "stranger", [optax.scale(-0.1), optax.scale(2), optax.clip(1), jt.accumulate(optax.sgd(1), 1)]
)
def test_rows_that_a_stranger_mangled_are_refused(stranger):
    table = jnp.zeros(ROWS)
    with pytest.raises(TypeError, match="densify"):
        jt.apply_updates(
            table,
            stranger.update(jt.Rows(jnp.array([3]), jnp.ones(1), ROWS), stranger.init(table))[0],
        )


@pytest.mark.parametrize("stray", [-1, ROWS + 1])
def test_an_id_out_of_range_is_refused_or_skipped(stray):
    trainer, table = jt.momentum_sgd(), jnp.zeros(ROWS)
    arguments = jt.Rows(jnp.array([stray]), jnp.ones(1), ROWS), trainer.init(table)
    with pytest.raises(ValueError, match=f"id {stray}"):
        trainer.update(*arguments)
    updates, state = jax.jit(trainer.update)(*arguments)
    assert (jt.apply_updates(table, updates).any(), state.skipped) == (False, 1)


def test_a_change_of_momentum_reaches_every_row_of_a_long_table(x64):
    trainer, size = (
        jt.momentum_sgd(1.0, 0.5, clip_threshold=None, sparse_updates=False, lazy=True),
        10_000,
    )
    table, state = jnp.zeros(size), trainer.init(jnp.zeros(size))
    for step, mu in enumerate([0.5, 0.5, 0.25]):
        grad = jt.Rows(np.arange(size) if step == 0 else np.full(size, size), np.ones(size), size)
        updates, state = jax.jit(trainer.update)(
            grad, jt.set_hyperparams(state, momentum=mu), table
        )
        table = jt.apply_updates(table, updates)
    assert_close(jt.settle(table, state)[0], np.full(size, -1.625))
