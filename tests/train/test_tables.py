"""Embedding tables through the step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.support import assert_close, assert_same, collectives, mesh_of, temporary_bytes

RNG = np.random.default_rng(0)
PARAMS = {
    "text": {"words": RNG.normal(size=(30, 3))},
    "users": RNG.normal(size=(9, 3)),
    "w": RNG.normal(size=3),
}


def values(read, params, data):
    words = read(params["text"]["words"], data["title"]).sum((1, 2))
    words += read(params["text"]["words"], data["tag"])
    return (jnp.tanh(words * read(params["users"], data["user"])) @ params["w"] - 1) ** 2


def loss_fn(params, state, batch):
    return values(jt.lookup, params, batch.data)


def sparse(data):
    return {"text": {"words": (data["title"], data["tag"])}, "users": data["user"]}


def batches(count):
    rng = np.random.default_rng(1)
    for _ in range(count):
        data = {
            "title": rng.integers(1, 30, (7, 2, 2)),
            "tag": rng.integers(1, 5, 7),
            "user": rng.integers(9, size=7),
        }
        # The last device of four has no real rows.
        yield jt.Batch(data, (rng.random(7) < 0.8) & (np.arange(7) < 6))


@pytest.mark.parametrize(
    ("sparse_updates", "lazy", "mesh"),
    [
        (False, False, None),
        (False, True, mesh_of(4)),
        (True, False, mesh_of(4, explicit=True)),
        (True, True, None),
    ],
)
def test_the_step_follows_the_rule(x64, sparse_updates, lazy, mesh):
    trainer = jt.momentum_sgd(
        0.1, clip_threshold=1.0, weight_decay=0.02, sparse_updates=sparse_updates, lazy=lazy
    )
    step = jt.make_train_step(loss_fn, trainer, sparse=sparse, mesh=mesh, micro_batches=2)
    run = jt.train_init(PARAMS, None, trainer, mesh=mesh)
    gradient = jax.jit(
        jax.grad(lambda p, b: values(lambda t, i: t[i], p, b.data).mean(where=b.mask))
    )
    params, velocity = PARAMS, jax.tree.map(np.zeros_like, PARAMS)
    for batch in batches(8):
        run, info = step(run, batch)
        run, skipped = step(run, batch._replace(mask=np.zeros(7, bool)))
        grads = jax.device_get(gradient(params, batch))
        flat = np.concatenate([g.ravel() for g in jax.tree.leaves(grads)])
        norm = np.linalg.norm(flat)
        assert_close(
            (info.grad_stats, skipped.skipped),
            (jt.GradientStats(flat.min(), flat.max(), flat.mean(), norm), True),
        )
        moves = jax.tree.map(lambda g: g.any(-1, keepdims=True) | (not sparse_updates), grads)
        rate = 0.1 / max(norm, 1)
        velocity = jax.tree.map(
            lambda m, v, g, rate=rate: np.where(m, 0.9 * v - rate * g, v), moves, velocity, grads
        )
        params = jax.tree.map(lambda m, p, v: (p + m * v) * 0.98, moves, params, velocity)
    assert_close(jt.settle(run.params, run.opt_state)[0], params)


def test_other_optimizers_work_through_densify_or_a_partition(x64):
    def end(optimizer, **options):
        step, run = (
            jt.make_train_step(loss_fn, optimizer, **options),
            jt.train_init(PARAMS, None, optimizer),
        )
        for batch in batches(3):
            run, _ = step(run, batch)
        return jt.settle(run.params, run.opt_state)[0]

    def mixed(for_words, for_rest):
        return optax.partition({0: for_words, 1: for_rest}, {"text": 0, "users": 1, "w": 1})

    lazy = jt.momentum_sgd(0.1, clip_threshold=None, sparse_updates=False, lazy=True)
    got = end(mixed(lazy, optax.chain(jt.densify(), optax.adam(0.1))), sparse=sparse)
    assert_close(got, end(mixed(optax.sgd(0.1, 0.9), optax.adam(0.1))))
    for stranger in (optax.adam(0.1), optax.sgd(0.1)):
        with pytest.raises(TypeError, match=r"\['words'\].*densify"):
            end(stranger, sparse=sparse)


def table_loss(table, state, batch):
    return jt.lookup(table["embed"], batch.data).sum((1, 2)) ** 2


def listing(data):
    return {"embed": data}


@pytest.mark.parametrize("mesh", [None, mesh_of(4)])
@pytest.mark.parametrize(
    ("sparse_updates", "lazy"), [(True, False), (True, True), (False, True), (False, False)]
)
def test_nothing_is_table_sized(mesh, sparse_updates, lazy):
    trainer, table = (
        jt.momentum_sgd(weight_decay=0.01, sparse_updates=sparse_updates, lazy=lazy),
        jnp.zeros((100_000, 32)),
    )
    step = jt.make_train_step(table_loss, trainer, sparse=listing, mesh=mesh, micro_batches=2)
    arguments = (
        jt.train_init({"embed": table}, None, trainer, mesh=mesh),
        np.zeros((16, 4), np.int32),
    )
    assert temporary_bytes(step, *arguments) < table.nbytes / 20
    assert all(size < 3000 for _, size, _ in collectives(step.lower(*arguments).compile()))


@pytest.mark.parametrize(
    ("ids", "listed"), [([1, 2], [1, 3]), ([1, 4], [1, 4]), ([1, -1], [1, -1]), ([1, -1], None)]
)
def test_an_unlisted_or_stray_id_never_trains(ids, listed):
    trainer, params = jt.momentum_sgd(), {"embed": jnp.ones((4, 1))}
    step = jt.make_train_step(
        table_loss, trainer, sparse=listed and (lambda _: {"embed": jnp.array(listed)})
    )
    run, info = step(jt.train_init(params, None, trainer), np.array([ids]))
    assert info.skipped
    assert_same(run.params, params)


def test_narrow_ids_and_half_precision_tables():
    table, ids = jnp.ones((300, 1), jnp.bfloat16), np.full(1000, 255, np.uint8)
    assert jax.grad(lambda t: jt.lookup(t, ids).astype(jnp.float32).sum())(table)[255] == 1000


def test_an_unsettled_table_is_refused_outside_the_step():
    trainer, ids = jt.momentum_sgd(lazy=True, weight_decay=0.5), np.array([[0]])
    step = jt.make_train_step(table_loss, trainer, sparse=listing)
    run = jt.train_init({"embed": jnp.ones((4, 1))}, None, trainer)
    structure = jax.tree.structure(run)
    run, _ = step(run, ids)
    assert jax.tree.structure(run) == structure
    with pytest.raises(ValueError, match=r"params\['embed'\].*settle"):
        jt.evaluate(table_loss, run.params, None, [ids])
    with pytest.raises(ValueError, match="settle"):
        jt.lookup(run.params["embed"], ids)
    with pytest.raises(ValueError, match=r"extra\[0\].params\['embed'\].*settle"):
        jt.accumulate_grads(lambda w, _, batch, other: w, 1.0, None, ids, run)
    copied = jax.jit(lambda params: jax.tree.map(jnp.copy, params))(run.params)
    with pytest.raises(ValueError, match="settle"):
        jt.evaluate(table_loss, copied, None, [ids])
    assert (
        jt.evaluate(table_loss, jt.settle(run.params, run.opt_state)[0], None, [ids + 1]).loss
        == 0.25
    )


@pytest.mark.parametrize(
    ("loss_fn", "sparse", "error", "message"),
    [
        (table_loss, lambda data: {"embd": data}, ValueError, r"\['embd'\] names no table"),
        (table_loss, lambda data: {"embed": data / 2}, TypeError, "integer ids"),
        (lambda p, s, b: b.data @ p["embed"].T, listing, TypeError, "only through jtrain.lookup"),
        (lambda p, s, b: sum((x**2).sum() for x in jax.tree.leaves(p)), listing, TypeError, "key"),
    ],
)
def test_mistakes_are_named(loss_fn, sparse, error, message):
    run = jt.train_init({"embed": jnp.ones((4, 1))}, None, jt.momentum_sgd())
    with pytest.raises(error, match=message):
        jt.make_train_step(loss_fn, jt.momentum_sgd(), sparse=sparse)(run, np.array([[0]]))
