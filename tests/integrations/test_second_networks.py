"""A teacher or a critic among the extra arguments moves as it does in a plain loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx
from flax import linen as nn

import jtrain as jt
from jtrain.integrations import equinox as jt_eqx
from jtrain.integrations import linen as jt_linen
from jtrain.integrations import nnx as jt_nnx
from tests.integrations.test_loops import (
    KEY,
    SGD,
    WIDE,
    Stacked,
    first_key,
    linear,
    numbers,
    wide,
    widened,
)
from tests.support import assert_close, assert_same, mesh_of

pytestmark = pytest.mark.usefixtures("x64", "broadcasting")
BATCHES = np.random.default_rng(0).normal(size=(3, 8, 4))
SPLITS = {"whole": (1, 1), "pieces": (3, 1), "devices": (2, 4)}


def net(seed, norm=nnx.BatchNorm):
    rngs = nnx.Rngs(seed)
    layers = linear(rngs), norm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    return widened(nnx.Sequential(*layers))


def distance(model, batch, teacher):
    return (model(batch.data) - teacher(batch.data)) ** 2


@nnx.jit
def plain(model, optimizer, x, teacher):
    grads = nnx.grad(lambda model, teacher: distance(model, jt.Batch(x), teacher).mean())
    optimizer.update(model, grads(model, teacher))


def trained(parts, batches, *extra, split="pieces", key=None):
    count, devices = SPLITS[split]
    mesh = mesh_of(devices) if devices > 1 else None
    run = jt.train_init(*parts[1:], SGD, key=key, mesh=mesh)
    step = jt.make_train_step(parts[0], SGD, micro_batches=count, mesh=mesh)
    for batch in batches:
        run, _ = step(run, batch, *extra)
    assert mesh or step._cache_size() == 1  # On a mesh, it also counts ways into one program.
    return run.params, run.model_state


def assert_same_models(ours, theirs):
    assert_close(numbers(nnx.state(ours)), numbers(nnx.state(theirs)), 1e-9)


class Shared(nnx.Module):
    """Two layers draw from one stream, and a third writes to its kernel."""

    def __init__(self):
        rngs = nnx.Rngs(1)
        self.first, self.last = nnx.Dropout(0.3, rngs=rngs), nnx.Dropout(0.3)
        self.last.rngs, self.linear = self.first.rngs, nnx.SpectralNorm(linear(rngs), rngs=rngs)

    def __call__(self, x):
        return self.last(self.linear(self.first(x)))


@pytest.mark.parametrize(
    ("make", "split"),
    [
        (lambda: net(1), "whole"),
        (lambda: net(1), "pieces"),
        pytest.param(lambda: net(1), "devices", marks=pytest.mark.every_jax),
        (lambda: net(1, jt_nnx.BatchNorm), "devices"),
        (lambda: widened(Shared()), "pieces"),
    ],
)
def test_an_nnx_teacher_follows_a_plain_loop(make, split):
    theirs, ours = ((net(0), make()) for _ in range(2))
    optimizer = nnx.Optimizer(theirs[0], SGD, wrt=nnx.Param)
    for x in BATCHES:
        plain(theirs[0], optimizer, x, theirs[1])
    end = trained(jt_nnx.split(ours[0], distance), BATCHES, ours[1], split=split)
    assert_same_models((jt_nnx.merge(ours[0], *end), ours[1]), theirs)


def test_a_critic_that_is_called_twice_follows_a_plain_loop_within_a_budget():
    def loss(model, batch, critic):
        return (critic(model(batch.data)) - critic(batch.data)) ** 2

    x = np.random.default_rng(0).normal(size=(4096, 4))
    theirs, ours = (net(0), net(1)), (net(0), net(1))
    grad = nnx.jit(nnx.grad(lambda model, critic: loss(model, jt.Batch(x), critic).mean()))
    nnx.Optimizer(theirs[0], SGD, wrt=nnx.Param).update(theirs[0], grad(*theirs))
    loss_fn, *parts = jt_nnx.split(ours[0], loss)
    run = jt.train_init(*parts, SGD)
    whole = jt.make_train_step(loss_fn, SGD).plan(run, x, ours[1]).memory
    step = jt.make_train_step(loss_fn, SGD, memory=whole * 2 // 3)
    assert step.plan(run, x, ours[1]).micro_batches > 1
    run, _ = step(run, x, ours[1])
    assert_same_models((jt_nnx.merge(ours[0], run.params, run.model_state), ours[1]), theirs)


def test_a_network_that_is_passed_in_the_wrong_way_is_named():
    teacher, x = net(1), BATCHES[0]
    with pytest.raises(errors.TraceContextError, match="as an extra argument"):
        jt.accumulate_grads(lambda w, _, batch: w * teacher(batch.data), 1.0, None, x)
    with pytest.raises(TypeError, match=r"extra\[0\].* must be an array, got Dense"):
        jt.accumulate_grads(scaled, 1.0, None, x, {"teacher": nn.Dense(4)})


def scaled(w, state, batch, nets):
    return w * nets["teacher"](batch.data) ** 3


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit])
def test_accumulate_grads_moves_it_and_leaves_out_padding(jit):
    ours, theirs = (net(1, norm) for norm in (jt_nnx.BatchNorm, nnx.BatchNorm))
    ours.layers[2].rate = theirs.layers[2].rate = 0.0

    @jit
    def grad(batch, teacher):
        return jt.accumulate_grads(scaled, 1.0, None, batch, {"teacher": teacher}, micro_batches=2)

    for x in BATCHES[:2]:
        result = grad(jt.Batch(x, np.arange(8) < 5), ours)
        assert_close(result.grads, (theirs(x[:5]) ** 3).mean(), 1e-9)
    assert result.state is None
    assert_same_models(ours, theirs)


def test_evaluate_and_predict_advance_its_streams_and_refuse_a_batch_norm_in_training():
    ours, theirs = net(1), net(1)
    args = 1.0, None, list(BATCHES), {"teacher": ours}
    for reader in (jt.evaluate, jt.predict):
        with pytest.raises(ValueError, match="in training"):
            reader(scaled, *args)
    ours.layers[1].eval(), theirs.layers[1].eval()
    want = np.concatenate([theirs(x) ** 3 for x in [*BATCHES, *BATCHES]])
    assert_close(jt.predict(scaled, *args, mesh=mesh_of(4)), want[:24], 1e-9)
    assert_close(jt.evaluate(scaled, *args, micro_batches=2).loss, want[24:].mean(), 1e-9)
    assert_same_models(ours, theirs)


def test_its_weights_are_not_copied_and_only_a_step_that_counts_moves_it():
    teacher = widened(Stacked(nnx.Rngs(0)))
    before, weights = nnx.clone(teacher), jax.tree.leaves(nnx.state(teacher, nnx.Param))
    run, step = jt.train_init(1.0, None, SGD), jt.make_train_step(scaled, SGD)
    step.plan(run, BATCHES[0], {"teacher": teacher})
    run, info = step(run, BATCHES[0] * np.nan, {"teacher": teacher})
    assert info.skipped
    assert_same(numbers(nnx.state(teacher)), numbers(nnx.state(before)))
    assert list(map(id, jax.tree.leaves(nnx.state(teacher, nnx.Param)))) == list(map(id, weights))


def test_a_variable_on_its_own_is_written_back():
    def loss(w, state, batch, total, frozen):
        total[...] += batch.data.sum()
        return w * batch.data * frozen["scale"][...]

    total, frozen = nnx.Variable(jnp.zeros(())), nnx.State({"scale": nnx.Param(jnp.ones(()))})
    run, step = jt.train_init(1.0, None, SGD), jt.make_train_step(loss, SGD, micro_batches=2)
    for x in BATCHES:
        run, _ = step(run, x, total, frozen)
    assert_close(total[...], np.sum(BATCHES), 1e-9)


def test_it_moves_under_compute_dtype():
    ours, theirs = net(1), net(1)
    args = scaled, 1.0, None, BATCHES[0], {"teacher": ours}
    result = jt.accumulate_grads(*args, compute_dtype=jnp.bfloat16)
    assert 1e-9 < abs(result.loss - (theirs(BATCHES[0]) ** 3).mean()) < 0.1
    assert_close(numbers(nnx.state(ours)), numbers(nnx.state(theirs)), 0.02)


class Linen(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x):
        x = self.norm(False, momentum=0.5, name="norm", **WIDE)(nn.Dense(4, **WIDE)(x))
        return nn.Dropout(0.3, deterministic=False)(x)


@pytest.mark.parametrize("split", ["pieces", "devices"])
def test_a_linen_teacher_keeps_its_statistics_in_the_state(split):
    student, teacher = nn.Dense(4, **WIDE), wide(Linen(nn.BatchNorm).init(KEY, BATCHES[0]))
    params = student.init(KEY, BATCHES[0])["params"]

    def teach(norm, stats, x, key):
        variables = {"params": teacher["params"], "batch_stats": stats}
        y, new = Linen(norm).apply(variables, x, rngs={"dropout": key}, mutable="batch_stats")
        return y, new["batch_stats"]

    def loss(model, batch):
        stats = model.get_variable("batch_stats", "teacher")
        y, stats = teach(jt_linen.BatchNorm, stats, batch.data, batch.keys[0])
        model.put_variable("batch_stats", "teacher", stats)
        return (model(batch.data) - y) ** 2

    variables = {"params": params, "batch_stats": {"teacher": teacher["batch_stats"]}}
    end = trained(jt_linen.split(student, variables, loss), BATCHES, split=split, key=KEY)
    stats, opt_state = teacher["batch_stats"], SGD.init(params)
    grad = jax.jit(jax.grad(lambda p, x, y: ((student.apply({"params": p}, x) - y) ** 2).mean()))
    for step, x in enumerate(BATCHES):
        y, stats = teach(nn.BatchNorm, stats, x, first_key(step))
        updates, opt_state = SGD.update(grad(params, x, y), opt_state)
        params = optax.apply_updates(params, updates)
    assert_close(jt_linen.merge(*end), {"params": params, "batch_stats": {"teacher": stats}}, 1e-9)


@pytest.mark.parametrize("split", ["pieces", "devices"])
def test_an_equinox_teacher_may_hold_functions_and_flags(split):
    norm = eqx.nn.BatchNorm(4, "examples", mode="batch")
    layers = [eqx.nn.MLP(4, 4, 4, 1, key=KEY), norm, eqx.nn.Dropout(0.3)]
    teacher, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    student = eqx.nn.Linear(4, 4, key=KEY)

    def loss(model, state, batch, teacher):
        mapped = jax.vmap(teacher, (0, None), (0, None), axis_name="examples")
        y, state = mapped(batch.data, state, key=batch.keys)
        return jt.Loss(((jax.vmap(model)(batch.data) - y) ** 2).mean(), state=state)

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def grad(model, state, batch):
        result = loss(model, state, batch, teacher)
        return result.values, result.state

    end = trained(jt_eqx.split(student, state, loss), BATCHES, teacher, split=split, key=KEY)
    opt_state = SGD.init(student)
    for step, x in enumerate(BATCHES):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(KEY, step), jnp.arange(8))
        grads, state = grad(student, state, jt.Batch(x, keys=keys))
        updates, opt_state = SGD.update(grads, opt_state)
        student = eqx.apply_updates(student, updates)
    assert_close(numbers(end), numbers((student, state)), 1e-9)
