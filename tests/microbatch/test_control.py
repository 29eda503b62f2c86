"""Loops, branches and checkpoints in the user's function."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jtrain as jt
from jtrain._src.microbatch import control, units
from tests.microbatch.models import normal
from tests.support import assert_close, temporary_bytes

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("x64")]


def layer(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w.T)


def centred(w, x):
    wide = jnp.tanh(x @ w)
    return jnp.sin(wide - wide.mean(0, keepdims=True)) @ w.T


def repeat(body, times):
    return lambda w, x: lax.scan(lambda x, _: (body(w, x), None), x, length=times)[0]


def until_small(w, x):
    """Each example stops at its own time."""

    def one(x):
        return lax.while_loop(lambda x: x @ x > 0.5, lambda x: 0.7 * layer(w, x) * x, x)

    return jax.vmap(one)(x)


def with_threaded_key(w, x):
    def step(carry, _):
        key, other = jax.random.split(carry[1])
        return (layer(w, carry[0]) * jax.random.uniform(other, x.shape), key), None

    (x, key), _ = lax.scan(step, (x, jax.random.key(0)), length=3)
    return x + jax.random.normal(key)


def with_running_total(w, x):
    def step(carry, _):
        x = layer(w, carry[0])
        return (x, 0.9 * carry[1] + jnp.mean(x**2)), x.sum(0)

    (x, total), sums = lax.scan(step, (x, 1.0), length=3)
    return x * total + sums.mean()


DIFFERENTIABLE = {
    "scan": repeat(layer, 3),
    "scan with a join": repeat(centred, 2),
    "long scan with a join": repeat(centred, 11),
    "scan in a scan": repeat(repeat(layer, 2), 2),
    "scan with a key": with_threaded_key,
    "scan with a total": with_running_total,
    "map": lambda w, x: layer(w, lax.map(lambda row: row * jnp.sin(row), x)),
    "fori_loop": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(w, x) + i, x),
    "cond": lambda w, x: lax.cond(x.sum() > 0, layer, lambda w, x: layer(-w, 2 * x), w, x),
    "cond with a join": lambda w, x: lax.cond(w.sum() < 1e9, centred, layer, w, x),
    "switch": lambda w, x: lax.switch(jnp.argmax(w[0, :3]), [layer, lambda w, x: x, layer], w, x),
    "checkpoint": lambda w, x: jax.checkpoint(layer)(w, jax.checkpoint(layer)(w, x)),
    "checkpoint with a join": lambda w, x: jax.checkpoint(centred)(w, layer(w, x)),
    "jit": lambda w, x: jax.jit(centred)(w, jax.jit(layer)(w, x)),
}
FORWARD = {
    "while": lambda w, x: lax.while_loop(
        lambda c: c[0] < w[0, 0] + 3, lambda c: (c[0] + 1, layer(w, c[1])), (0.0, x)
    )[1],
    "while for each example": until_small,
    "while with a join": lambda w, x: lax.while_loop(
        lambda x: x.var() > 0.01, lambda x: centred(w, x) / 9, x
    ),
}


def case(name):
    def loss(w, x):
        return jnp.mean((DIFFERENTIABLE | FORWARD)[name](w, x) ** 2)

    return jax.value_and_grad(loss) if name in DIFFERENTIABLE else loss


@pytest.mark.parametrize("name", DIFFERENTIABLE | FORWARD)
def test_the_result_is_the_whole_one_in_a_quarter_of_the_memory(name):
    args = normal(3, 128) / 9, normal(1001, 3)
    cut, whole = jax.jit(jt.microbatch(case(name), micro_batches=8)), jax.jit(case(name))
    assert_close(cut(*args), whole(*args))
    assert temporary_bytes(cut, *args) <= temporary_bytes(whole, *args) / 4


def test_a_scan_without_a_join_is_not_unrolled():
    def products(times):
        fn = jax.grad(lambda w, x: repeat(layer, times)(w, x).sum())
        lowered = jax.jit(jt.microbatch(fn, micro_batches=4)).lower(normal(3, 64), normal(64, 3))
        return lowered.as_text().count("dot_general")

    assert products(50) == products(2) > 0


def test_a_branch_that_is_not_taken_gives_no_nan():
    def loss(w, x):
        broken = lambda w, x: jnp.log(-1 - centred(w, x) ** 2)  # noqa: E731
        return lax.cond(w.sum() < 1e9, centred, broken, w, x).var()

    args = normal(3, 32), normal(101, 3)
    assert_close(jt.microbatch(jax.grad(loss), micro_batches=4)(*args), jax.grad(loss)(*args))


def nest(body, *lengths):
    for length in reversed(lengths):
        body = repeat(body, length)
    return body


def partitioned(fn):
    jaxpr = jax.make_jaxpr(jax.grad(lambda w, x: fn(w, x).sum()))(normal(3, 8), normal(64, 3))
    return control.partition(jaxpr, [None, 0], 0, 4)


WITHIN_LOOPS = {
    "a join inside": nest(centred, 100, 50),
    "joins at both levels": repeat(lambda w, x: repeat(centred, 50)(w, centred(w, x)), 10),
    "one after another": lambda w, x: functools.reduce(
        lambda x, _: repeat(centred, 50)(w, x), range(10), x
    ),
}


@pytest.mark.parametrize("name", WITHIN_LOOPS)
def test_long_scans_within_loops_are_cut_and_not_written_out(name):
    program = partitioned(WITHIN_LOOPS[name])
    assert len(list(program.every_node())) < 3000
    assert not program.uncut


def test_short_loops_within_loops_are_cut():
    assert not partitioned(nest(centred, 2, 2, 2)).uncut


def test_deeply_nested_scans_are_partitioned_a_few_times_each(monkeypatch):
    bodies, flatten = [], units.flatten
    monkeypatch.setattr(units, "flatten", lambda *args: bodies.append(args) or flatten(*args))
    assert not partitioned(nest(layer, *[2] * 10)).uncut
    assert 0 < len(bodies) < 20 * 10


def test_a_branch_that_is_not_taken_is_not_run_if_it_might_never_end():
    def fn(x):
        endless = lambda x: jnp.linalg.svd(x / 0 - x.mean(), full_matrices=False)[0]  # noqa: E731
        return lax.cond(x.sum() > 0, lambda x: x - x.mean(), endless, x)

    program = control.partition(jax.make_jaxpr(fn)(normal(8, 3, 3)), [0], 0, 2)
    assert "svd" not in {node.op.name for node in program.nodes if node.op}  # Only in the branch.
