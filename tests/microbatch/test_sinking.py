"""A large value that a loop only reads is computed in its body, unless that could change a tie."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jtrain as jt
from tests.microbatch.test_trees import fitted, normal

pytestmark = [pytest.mark.usefixtures("broadcasting", "x64"), pytest.mark.every_jax]
POINTS = normal(301, 2), normal(301)


def squared_distances(x):
    return ((x[:, None] - x[None]) ** 2).sum(-1)


def test_the_kernel_matrix_of_a_solver():
    def fit(x, y):
        kernel = jnp.exp(-squared_distances(x))
        return y @ jax.scipy.sparse.linalg.cg(lambda v: kernel @ v + 9 * v, y, tol=1e-13)[0]

    plan = fitted(jax.value_and_grad(fit, (0, 1)), POINTS, 30)
    assert "computed again in each turn of a loop: exp of float64[301,301]" in str(plan)


def test_what_the_gradient_moved_out_of_a_scan():
    def smoothed(x, y):
        def step(v, rate):
            return jax.nn.logsumexp(rate * v[None] - squared_distances(x), 1), v.mean()

        end, means = lax.scan(step, y, jnp.array([0.5, -1.0, 2.0]), reverse=True)
        return end.var() + means @ jnp.arange(3.0)

    fitted(jax.value_and_grad(smoothed, (0, 1)), POINTS, 30)


def test_the_mask_of_a_while():
    def fn(y):
        earlier = jnp.tri(len(y), dtype=bool)

        def turn(c):
            return c[0] + 1, jnp.where(earlier, jnp.tanh(jnp.outer(c[1], c[1])), 0).max(1)

        return lax.while_loop(lambda c: c[0] < 3, turn, (0, y))[1]

    assert jt.microbatch(fn, memory=2**19).plan(normal(4096)).memory <= 2**19  # A mask takes 2**24.
    fitted(fn, [normal(600)], 30)


def compared_inside(d, y):
    largest = d.max(1, keepdims=True)
    return lax.fori_loop(0, 3, lambda _, v: (d == largest) @ v, y)


def compared_before(d, y):
    near = d < 1
    return lax.fori_loop(0, 3, lambda _, v: near @ v, y)


def compared_afterwards(d, y):
    largest = lax.fori_loop(0, 9, lambda _, v: jnp.maximum(v[::-1], d.max(1)), y)
    return (d == largest[:, None]).sum()


@pytest.mark.parametrize("fn", [compared_inside, compared_before, compared_afterwards])
def test_a_value_that_decides_something_is_computed_once(fn):
    cut = jt.microbatch(lambda x, y: fn(squared_distances(x), y), memory=301**2 // 2)
    with pytest.raises(ValueError, match="Nothing fits") as refusal:
        cut.plan(*POINTS)
    assert "in each turn" not in str(refusal.value)
