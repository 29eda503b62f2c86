"""`microbatch` inside and outside JAX's transformations, and what it keeps of a function."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import jtrain as jt
from tests.microbatch.models import normal
from tests.support import ROOT, assert_close, assert_same, temporary_bytes

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("x64")]


def loss(w, x):
    hidden = jnp.tanh(x @ w)
    return jnp.mean(jnp.sin(hidden - hidden.mean(0, keepdims=True)) ** 2)


def cut(fn):
    return jt.microbatch(fn, micro_batches=4)


def arguments():
    return normal(3, 40), normal(51, 3)


def stacked(x):
    return jnp.stack([x, x * x], 1)


TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (jnp.cos(w), jnp.cos(x))),
    "linearize": lambda f: lambda w, x: jax.linearize(lambda w: f(w, x), w)[1](w),
    "grad of grad": lambda f: jax.grad(lambda w, x: jnp.sum(jax.grad(f)(w, x) ** 2)),
    "hessian": lambda f: lambda w, x: jax.hessian(lambda s: f(s[0] * w, s[1] * x))(jnp.ones(2)),
    "vmap of weights": lambda f: lambda w, x: jax.vmap(f, (1, None))(stacked(w), x),
    "vmap of batches": lambda f: lambda w, x: jax.vmap(f, (None, 1))(w, stacked(x)),
    "vmap of grad": lambda f: lambda w, x: jax.vmap(jax.grad(f), (1, None))(stacked(w), x),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(
        lambda w, x: lax.scan(lambda s, _: (s + f(s * w, x), None), 1.0, length=2)[0]
    ),
    "cond": lambda f: jax.grad(lambda w, x: lax.cond(w[0, 0] < 9, f, lambda *_: 0.0, w, x)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_commutes_with_a_transformation(name):
    transform, args = TRANSFORMATIONS[name], arguments()
    want = jax.jit(transform(loss))(*args)
    assert_close(jax.jit(transform(cut(loss)))(*args), want)
    assert_close(cut(transform(loss))(*args), want)


def test_it_works_without_jit_and_inside_itself():
    want = jax.grad(loss)(*arguments())
    assert_close(jax.grad(cut(loss))(*arguments()), want)
    assert_close(cut(jax.grad(cut(loss)))(*arguments()), want)
    with jax.disable_jit():
        assert_close(cut(jax.grad(loss))(*arguments()), want)


def test_a_closure_over_a_tracer_gets_its_gradient():
    w, x = arguments()
    assert_close(jax.grad(lambda w: cut(lambda x: loss(w, x))(x))(w), jax.grad(loss)(w, x))


def test_a_collective_reaches_an_outer_vmap():
    def fn(w, x):
        return loss(w, x - lax.pmean(x**2, "models")), w.sum()

    def mapped(fn):
        return jax.vmap(fn, (None, 1), (0, None), axis_name="models")

    w, x = arguments()
    assert_close(mapped(cut(fn))(w, stacked(x)), mapped(fn)(w, stacked(x)))


def test_per_example_gradients_are_clipped_in_a_fraction_of_the_memory():
    def clipped(w, x):
        grads = jax.vmap(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), (None, 0))(w, x)
        return jnp.sum(grads / jnp.linalg.norm(grads, axis=(1, 2), keepdims=True), 0)

    args = normal(16, 16), normal(512, 16)
    pieces = jax.jit(jt.microbatch(clipped, micro_batches=16))
    assert_close(pieces(*args), clipped(*args))
    assert temporary_bytes(pieces, *args) <= temporary_bytes(jax.jit(clipped), *args) / 4


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


@pytest.mark.parametrize("custom", [clip_gradient, straight_through])
def test_custom_derivatives_are_kept(custom):
    def fn(w, x):
        return jnp.sin(custom(x @ w)).sum()

    want = jax.grad(fn)(*arguments())
    assert_close(cut(jax.grad(fn))(*arguments()), want)
    assert_close(jax.grad(cut(fn))(*arguments()), want)


@pytest.mark.filterwarnings("ignore:microbatch saves little")
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("partitionable", [True, False])
def test_random_numbers_are_those_of_the_whole_batch(impl, partitionable):
    def fn(key, x):
        each = jax.vmap(lambda key: jax.random.bits(key, (40,)))(jax.random.split(key, len(x)))
        return (jax.random.bits(key, (len(x), 40)) ^ each ^ x[:, None]).max(1) >> 16

    with jax.threefry_partitionable(partitionable):
        args = jax.random.key(1, impl=impl), jnp.arange(51, dtype=np.uint64)
        assert_same(cut(fn)(*args), fn(*args))


def noting(seen, callback):
    def fn(w, x):
        callback(lambda x: seen.append(("inputs", x.shape)), x)
        hidden = jnp.tanh(x @ w)
        callback(lambda x: seen.append(("rows", x.shape)), lax.stop_gradient(hidden.sum(1)))
        result = loss(w.T, hidden)
        callback(lambda x: seen.append(("last", x.shape)), x[0])
        return result

    return fn


def debug(fn, x):
    jax.debug.callback(fn, x, ordered=True)


@pytest.mark.parametrize(
    ("callback", "wrap"),
    [
        (debug, lambda f: cut(jax.grad(f))),
        (debug, lambda f: jax.value_and_grad(cut(f))),
        (debug, lambda f: jax.jit(jax.grad(cut(f)))),
        (lambda fn, x: io_callback(fn, None, x, ordered=True), cut),
    ],
)
def test_callbacks_happen_once_in_order_on_whole_values(callback, wrap):
    seen = []
    jax.block_until_ready(wrap(noting(seen, callback))(*arguments()))
    jax.effects_barrier()
    assert seen == [("inputs", (51, 3)), ("rows", (51,)), ("last", (3,))]


def test_refs_are_read_and_written_in_order():
    def fn(ref, w, x):
        ref[...] += jnp.tanh(x @ w).sum()
        result = loss(w * ref[...], x)
        ref[...] = ref[...] * result
        return result

    refs = jax.new_ref(1.0), jax.new_ref(1.0)
    assert_close(cut(fn)(refs[0], *arguments()), fn(refs[1], *arguments()))
    assert_close(refs[0][...], refs[1][...])


def test_checks_fire():
    def fn(w, x):
        checkify.check(jnp.all(x @ w < 1), "too large")
        return loss(w, x)

    for checked in (cut(checkify.checkify(fn)), checkify.checkify(cut(fn))):
        assert "too large" in checked(*arguments())[0].get()


def test_an_operation_without_a_rule_runs_whole_and_is_named():
    def fn(w, x):
        hidden = x @ w
        return jax.pure_callback(lambda h: np.cumsum(h, 0), hidden, hidden).sum()

    with pytest.warns(UserWarning, match=r"pure_callback of .*test_transformations.py:\d+"):
        assert_close(cut(fn)(*arguments()), fn(*arguments()))


@pytest.mark.every_jax
def test_checkpoints_and_custom_rules_work_in_the_form_that_jax_is_moving_to():
    code = """if True:
        import jax, jax.numpy as jnp, numpy as np, jtrain as jt
        def loss(w, x):
            return jax.checkpoint(lambda x: jax.nn.relu(x @ w))(x).var()
        args = jnp.ones((2, 512)), jnp.sin(jnp.arange(512.0)).reshape(-1, 2)
        want = jax.grad(loss)(*args)
        for cut in jt.microbatch(loss, micro_batches=4), jt.microbatch(loss, memory=2**19):
            np.testing.assert_allclose(jax.grad(cut)(*args), want, 1e-4, 1e-6)
            np.testing.assert_allclose(cut(*args), loss(*args), 1e-5)
    """
    flags = dict.fromkeys(("JAX_REMAT3", "JAX_CUSTOM_JVP3", "JAX_CUSTOM_VJP3"), "1")
    subprocess.run([sys.executable, "-c", code], env=os.environ | flags, cwd=ROOT, check=True)
