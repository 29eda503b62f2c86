"""A budget computes the steps of scans again, in blocks within blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jtrain._src.core.extend import core
from jtrain._src.microbatch.graph import flatten
from jtrain._src.microbatch.replaying import Replay
from jtrain._src.microbatch.steps import rearrangements
from tests.microbatch.test_trees import KEY, fitted, normal
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("broadcasting")


def simulation(length, reverse=False, change=lambda u, push: u):
    def loss(w, pushes):
        def step(u, push):
            u = change(jnp.sin(u * w + jnp.roll(u, 1)) * 0.9 + push, push)
            return u, (u**2).mean()

        end, energies = lax.scan(step, jnp.zeros_like(w), pushes, reverse=reverse)
        return end.sum() + energies @ jnp.arange(length) / length

    return loss, (normal(256), normal(length))


@pytest.mark.every_jax
@pytest.mark.parametrize(("length", "reverse", "part"), [(256, False, 5), (499, True, 20)])
def test_the_steps_of_a_scan(x64, length, reverse, part):
    loss, args = simulation(length, reverse)
    plan = fitted(jax.value_and_grad(loss, (0, 1)), args, part)
    assert f"{length} steps computed again" in str(plan) and plan.work < 3


@pytest.mark.every_jax
def test_decisions_random_numbers_and_effects_are_the_whole_functions(x64):
    seen = []

    def change(u, push):
        jax.debug.callback(lambda push: seen.append(float(push)), push, ordered=True)
        noise = jax.random.normal(jax.random.fold_in(KEY, (push * 1e4).astype(int)), u.shape)
        return u * (u > -0.1) + u[u.argmax()] / 4 + noise / 16

    loss, args = simulation(301, change=change)
    assert "steps computed again" in str(fitted(jax.grad(loss), args, 8))
    jax.effects_barrier()
    np.testing.assert_allclose(seen, 2 * list(args[1]), 1e-6)


def test_a_second_run_follows_the_first_decisions_also_in_an_inner_loop():
    def body(x):
        gated = jnp.sin(x) * (jnp.sin(x) > 0)
        return lax.scan(lambda u, _: (u * (1 + (u < 0.5)), None), gated, length=2)[0]

    x = np.linspace(-1, 1, 11, dtype=np.float32) + 0.05
    graph = flatten(jax.make_jaxpr(body)(x))
    replay = Replay(graph, graph.inputs)
    (first,), record = replay.first(x)
    assert_close(first, body(x))
    assert_close(replay.again(record, -x)[0][0], -first)


def test_scanned_experts_that_gather_a_sum(x64):
    def layer(x, w):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ w[0]), 2)
        every = jnp.einsum("tef,efd->ted", jnp.tanh(jnp.einsum("td,edf->tef", x, w[1])), w[2])
        x += (jnp.take_along_axis(every, chosen[..., None], 1) * gates[..., None]).sum(1)
        return x + jax.nn.softmax(x @ x.T / 8) @ x / 4, None

    weights = normal(4, 8, 4), normal(4, 4, 8, 64), normal(4, 4, 64, 8)
    gradient = jax.grad(lambda weights, x: (lax.scan(layer, x[0], weights)[0] ** 2).mean())
    fitted(gradient, (weights, normal(1, 256, 8)), 12)


@pytest.mark.parametrize(("length", "reverse"), [(32, False), (27, True)])
def test_few_steps_with_large_carries_keep_none_within_a_block(x64, length, reverse):
    loss, args = simulation(length, reverse, lambda u, _: u * (u > -0.1))
    gradient = jax.grad(loss, (0, 1))
    form = rearrangements(jax.make_jaxpr(gradient)(*args))[-1]
    assert "in blocks of 8, then from their start" in form.described[0]
    assert_close(tuple(jax.jit(core.jaxpr_as_fun(form.traced()))(*args)), gradient(*args))


def test_loops_in_loops(x64):
    def loss(w, starts):
        def outer(u, start):
            return lax.fori_loop(0, 400, lambda _, u: jnp.sin(u * w + u.mean()) + start, u), None

        return lax.scan(outer, w, starts)[0].sum()

    assert "400 steps computed again" in str(fitted(jax.grad(loss), (normal(64), normal(4)), 24))


def test_scans_that_feed_each_other(x64):
    def loss(w, xs):
        for _ in range(2):
            xs = lax.scan(lambda h, x: (jnp.tanh(jnp.sin(h * w) + x),) * 2, w, xs)[1]
        return lax.scan(lambda total, x: (total + x @ x, None), 0.0, xs)[0]

    for part in (2, 10):
        fitted(jax.grad(loss), (normal(128), normal(400, 1)), part)


@pytest.mark.parametrize("outer", ["forward", "reverse"])
def test_second_derivatives(x64, outer):
    loss, args = simulation(400)

    def second(w, pushes):
        if outer == "forward":
            return jax.jvp(lambda w: jax.grad(loss)(w, pushes), (w,), (w,))[1]
        return jax.grad(lambda w: (jax.grad(loss)(w, pushes) ** 2).sum())(w)

    assert fitted(second, args, 10).work < 3
