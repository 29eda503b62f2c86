"""Each recipe of the manual, as it is printed, against a plain flax loop in float64."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jtrain as jt
from jtrain.integrations import nnx as jt_nnx
from tests.support import ROOT, assert_close

pytestmark = pytest.mark.usefixtures("x64", "broadcasting")
SETUP, *RECIPES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
AVERAGE, TEACHER, GAN, STOPPING = RECIPES
X = np.random.default_rng(0).normal(size=(200, 2))
Y = X[:, :1] - X[:, 1:]


def batches(size):
    return zip(X[:160].reshape(-1, size, 2), Y[:160].reshape(-1, size, 1), strict=True)


def after(recipe):
    """Returns the page's names after one recipe, whose networks are made in float64."""
    exec(SETUP, page := {})
    narrow = page["network"]

    def network(*args, **kwargs):
        graph, floats, rest = nnx.split(narrow(*args, **kwargs), (nnx.Param, nnx.BatchStat), ...)
        return nnx.merge(graph, jax.tree.map(jnp.float64, floats), rest)

    page["network"] = network
    exec(recipe, page)
    return page


def plain_step(model, loss):
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, data, *others):
        grads = nnx.grad(lambda m, *others: loss(m, jt.Batch(data), *others).mean())(model, *others)
        optimizer.update(model, grads)

    return lambda *args: step(model, optimizer, *args)


def numbers(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


def numbers_of_run(model, run):
    return numbers(jt_nnx.merge(model, run.params, run.model_state))


def test_an_average_of_the_weights():
    page = after(AVERAGE)
    step, history = plain_step(model := page["network"](0), page["squared_error"]), []
    for batch in batches(16):
        step(batch)
        history.append(jax.device_get(nnx.to_pure_dict(nnx.state(model, nnx.Param))))
    shares = 0.9 ** np.arange(9, -1, -1)
    nnx.update(model, jax.tree.map(lambda *xs: np.average(xs, 0, shares), *history))
    assert_close(numbers(page["averaged"]), numbers(model))


def test_a_teacher_that_follows_its_student():
    page = after(TEACHER)
    student, teacher = map(page["network"], (0, 1))
    nnx.update(teacher, nnx.state(student, nnx.Param))
    step = plain_step(student, page["consistency"])
    for batch in batches(16):
        step(batch, teacher)
        both = (nnx.state(model, nnx.Param) for model in (student, teacher))
        nnx.update(teacher, jax.tree.map(lambda new, old: 0.1 * new + 0.9 * old, *both))
    assert_close(numbers_of_run(student, page["run"]), numbers(student))
    assert_close(numbers(page["teacher"]), numbers(teacher))


def test_a_gan():
    page, rng = after(GAN), np.random.default_rng(1)
    critic, generator = page["network"](0), page["network"](1, outputs=2)
    steps = plain_step(critic, page["critic_loss"]), plain_step(generator, page["generator_loss"])
    for real, _ in batches(16):
        batch = real, rng.normal(size=(16, 2))
        steps[0](batch, generator)
        steps[1](batch, critic)
    assert_close(numbers_of_run(critic, page["c_run"]), numbers(critic))
    assert_close(numbers_of_run(generator, page["g_run"]), numbers(generator))


def test_early_stopping(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = after(STOPPING)
    step, losses, history = plain_step(model := page["network"](0), page["squared_error"]), [], []
    for epoch in itertools.count():
        model.train()
        for batch in batches(32):
            step(batch)
        model.eval()
        losses.append(((model(X[160:]) - Y[160:]) ** 2).mean())
        history.append(numbers(model))
        if epoch - np.argmin(losses) == 2:
            break
    assert page["run"].step == 5 * len(losses) >= 10
    assert_close(page["loss"], losses[-1])
    assert_close(numbers_of_run(model, page["best"]), history[np.argmin(losses)])
