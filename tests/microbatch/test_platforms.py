"""A function keeps the code of the platform that it is lowered for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jtrain as jt
from tests.support import assert_close, temporary_bytes

pytestmark = pytest.mark.every_jax


def by_platform(x):
    return lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.tanh, default=jnp.exp)


def without_default(x):
    return lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.tanh)


def by_default(x):
    return lax.platform_dependent(x, tpu=jnp.exp, default=jnp.sin)


PLACES = {
    "plain": lambda f, x: f(x),
    "scan": lambda f, x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "cond": lambda f, x: lax.cond(x[0, 0] > 0, f, lambda x: f(-x), x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
}


@pytest.mark.parametrize(
    ("place", "chosen"),
    [*((place, by_platform) for place in PLACES), ("plain", without_default), ("scan", by_default)],
)
def test_the_cpus_branch_is_taken_and_cut(place, chosen, x64):
    def loss(f):
        return lambda w, x: (PLACES[place](f, x @ w) @ w.T).sum()

    rng = np.random.default_rng(0)
    args = rng.normal(size=(2, 128)), rng.normal(size=(512, 2))
    whole = jax.jit(jax.value_and_grad(loss(jnp.sin)))
    inside = jax.jit(jt.microbatch(jax.value_and_grad(loss(chosen)), micro_batches=8))
    outside = jax.value_and_grad(jt.microbatch(loss(chosen), micro_batches=8))
    assert_close([inside(*args), outside(*args)], [whole(*args)] * 2)
    assert temporary_bytes(inside, *args) < temporary_bytes(whole, *args) / 3


def test_a_function_with_effects_takes_the_cpus_branch():
    def fn(x):
        jax.experimental.io_callback(lambda: None, None)
        return by_platform(x).sum()

    assert_close(jt.microbatch(fn, micro_batches=4)(jnp.ones((8, 2))), 16 * np.sin(1), 1e-6)


@pytest.mark.parametrize("platforms", [["cpu"], ["cuda"], ["tpu"], ["tpu", "cpu"]], ids="+".join)
def test_an_export_holds_the_branches_of_its_platforms(platforms):
    cut = jax.jit(jt.microbatch(lambda x: by_platform(x).sum(), micro_batches=4))
    x = jnp.ones((8, 2))
    exported = jax.export.export(cut, platforms=platforms)(x)
    text = exported.mlir_module()
    marks = {"cpu": "stablehlo.sine", "cuda": "stablehlo.tanh", "tpu": "stablehlo.exponential"}
    assert {platform for platform, mark in marks.items() if mark in text} == set(platforms)
    assert text.count("stablehlo.while") == len(platforms)
    if "cpu" in platforms:
        assert_close(exported.call(x), 16 * np.sin(1), 1e-6)


def test_a_platform_without_a_branch_is_refused_as_jax_refuses_it():
    cut = jax.jit(jt.microbatch(lambda x: without_default(x).sum(), micro_batches=4))
    with pytest.raises(NotImplementedError, match="tpu"):
        jax.export.export(cut, platforms=["tpu"])(jnp.ones((8, 2)))
