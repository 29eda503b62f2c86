"""Seeded random programs give the same results in pieces as whole."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jtrain as jt
from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import hoisted
from jtrain._src.microbatch import plan, search, steps
from tests.microbatch.programs import FAMILIES, WITH_EDGE_CASES, program
from tests.support import assert_close, mesh_of

pytestmark = pytest.mark.filterwarnings("ignore:microbatch saves little")


def seeds(numbers):
    """Every second seed runs on every jax."""
    marks = [pytest.mark.every_jax], []
    return [pytest.param(seed, marks=marks[i % 2]) for i, seed in enumerate(numbers)]


@pytest.mark.parametrize("seed", seeds(range(45)))
def test_a_random_program(seed, x64, monkeypatch):
    if seed % 3:  # These arrays are so small that most operations would stay whole.
        monkeypatch.setattr(search, "_SMALL", (0, 0))
    fn, args = program(seed, families=FAMILIES if seed < 30 else WITH_EDGE_CASES)
    mesh = mesh_of(2 + seed % 2) if seed % 5 == 0 else None
    cut = jt.microbatch(fn, micro_batches=[2, 3, 5, 16][seed % 4], mesh=mesh)
    assert_close(cut(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("seed", seeds(range(100, 112)))
def test_a_random_program_in_the_least_memory(seed, x64, monkeypatch):
    """XLA's count is not asked, since for arrays this small it favours running whole."""
    monkeypatch.setattr(plan, "within", lambda tree, _, count, __: tree.leanest(count, 1)[0])
    fn, args = program(seed, families=WITH_EDGE_CASES if seed % 2 else FAMILIES)
    mesh = mesh_of(2) if seed % 5 == 0 else None
    cut = jt.microbatch(fn, memory=1, micro_batches=[None, None, 2][seed % 3], mesh=mesh)
    assert_close(cut(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("seed", seeds([200, 203, 205, 224]))
def test_a_deep_random_program_that_is_computed_again(seed, x64, monkeypatch):
    def leanest(tree, *_):
        aims = (int(tree.whole.memory * share) for share in (0.4, 0.6, 0.8, 1, 1.15))
        return next(filter(None, map(tree._depth.within, aims)))

    monkeypatch.setattr(plan, "within", leanest)
    fn, args = program(seed, steps=20, families=WITH_EDGE_CASES if seed % 2 else FAMILIES)
    assert_close(jt.microbatch(fn, memory=1)(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("seed", seeds(range(300, 304)))
def test_random_steps_that_are_computed_again(seed, x64):
    body, (w, x) = program(seed, steps=4, differentiated=False)

    def loss(w, x):
        def step(x, push):
            value, _ = body(w, x)
            return jnp.sin(x + value) + push, value

        end, values = lax.scan(step, x, jnp.arange(11) / 11, reverse=bool(seed % 2))
        return end.sum() + values @ values

    fn = jax.grad(loss) if seed % 4 else jax.grad(lambda *args: jax.grad(loss)(*args).std())
    traced, consts = hoisted(jax.make_jaxpr(fn)(w, x))
    form = steps.rearrangements(traced)[-1 - seed % 3]
    assert form.blocks
    assert_close(jax.jit(core.jaxpr_as_fun(form.traced()))(*consts, w, x)[0], jax.jit(fn)(w, x))
