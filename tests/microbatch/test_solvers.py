"""Solvers from other libraries, each mapped over a batch as its users write it."""

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import optimistix
import pytest
from jax import lax

from tests.microbatch.forced import in_pieces
from tests.microbatch.foreign import assert_documented
from tests.microbatch.models import normal
from tests.microbatch.test_loops import compared
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64", "broadcasting")


def field(params, y):
    return jnp.tanh(y @ params[0]) @ params[1]


DRIFT = diffrax.ODETerm(lambda t, y, params: field(params, y))


def ode(params, x):
    """Each example takes steps of its own, and is saved at times between them."""
    options = {
        "saveat": diffrax.SaveAt(ts=jnp.linspace(0, 1, 3)),
        "stepsize_controller": diffrax.PIDController(rtol=1e-4, atol=1e-6),
        "max_steps": 64,
    }

    def solve(y):
        return diffrax.diffeqsolve(DRIFT, diffrax.Bosh3(), 0, 1, 0.1, y, params, **options).ys

    return jnp.mean(jax.vmap(solve)(x) ** 2)


def sde(params, x):
    def solve(y, key):
        noise = diffrax.VirtualBrownianTree(0, 1, 0.02, y.shape, key)
        terms = diffrax.MultiTerm(DRIFT, diffrax.ControlTerm(lambda t, y, _: jnp.diag(y), noise))
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, 1, 0.1, y, params, max_steps=16).ys

    return jnp.mean(jax.vmap(solve)(x, jax.random.split(jax.random.key(0), len(x))) ** 2)


def root(params, x):
    def solve(x):
        solver = optimistix.Newton(rtol=1e-10, atol=1e-10)
        return optimistix.root_find(lambda y, _: field(params, y) / 4 + x - y, solver, x).value

    return jnp.mean(jax.vmap(solve)(x) ** 2)


def sinkhorn(params, x):
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers.linear import solve

    return solve(PointCloud(field(params, x), normal(300, 4), epsilon=0.5)).reg_ot_cost


SOLVERS = {"diffrax, an ODE": ode, "diffrax, an SDE": sde, "optimistix": root, "ott-jax": sinkhorn}


@pytest.mark.filterwarnings("ignore:JAXopt is no longer maintained")
@pytest.mark.parametrize("name", SOLVERS)
def test_eight_pieces_keep_a_third_of_the_memory(name):
    params = normal(4, 64) / 2, normal(64, 4) / 16
    kept = compared(jax.value_and_grad(SOLVERS[name]), params, normal(203, 4))
    assert kept <= 1 / 3
    assert_documented(name, kept)


@pytest.mark.every_jax
def test_a_reduction_over_examples_of_ones_own_is_over_all_of_them():
    def one(x):
        def step(x, _):
            shifted = x + eqxi.unvmap_max(jnp.floor(x).astype(int))
            return lax.cond(eqxi.unvmap_any(x > 5), jnp.sin, jnp.cos, shifted), None

        return lax.scan(step, x, length=5)[0]

    x = jnp.arange(7.0)
    assert_close(in_pieces(jax.vmap(one), 3, x), jax.vmap(one)(x))


def test_a_check_in_a_loop_raises_only_for_a_real_example():
    def one(x):
        return lax.scan(lambda x, _: (eqx.error_if(x, x < 0, "below zero") - 1, None), x, length=5)[
            0
        ]

    def fn(x):
        return jax.vmap(one)(jnp.diff(x)).sum()

    x = 4 * jnp.arange(8.0)
    assert_close(in_pieces(fn, 3, x), -7.0)
    with pytest.raises(Exception, match="below zero"):
        jax.block_until_ready(in_pieces(fn, 3, x.at[-1].add(-1)))


def test_a_solve_whose_steps_the_batch_shares_takes_no_more_memory_than_whole():
    def loss(params, x):
        options = {"stepsize_controller": diffrax.PIDController(1e-4, 1e-6), "max_steps": 512}
        solution = diffrax.diffeqsolve(DRIFT, diffrax.Heun(), 0, 1, 0.1, x, params, **options)
        return jnp.mean(solution.ys**2)

    with pytest.warns(UserWarning, match="saves little memory"):
        share = compared(jax.grad(loss), (normal(4, 64) / 2, normal(64, 4) / 16), normal(256, 4))
    assert share <= 1.1
