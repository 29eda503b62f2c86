"""Rounding: totals are wide, and a value that is computed twice decides nothing twice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import jtrain as jt
from jtrain._src.microbatch import rules
from tests.microbatch.models import normal
from tests.support import assert_close

pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_totals_of_narrow_floats_are_carried_in_float32(dtype):
    def fn(x):
        return jnp.einsum("bi,bj->ij", x, x, preferred_element_type=dtype)

    total = jt.microbatch(fn, micro_batches=4096)(jnp.ones((4096, 8), dtype))
    assert total.dtype == dtype
    assert_close(total, np.full((8, 8), 4096), 0)


def test_a_piece_of_a_bfloat16_layers_gradient_may_be_transposed():
    grad = jax.grad(lambda w, x: ((x @ w.astype(x.dtype)) ** 2).sum() / 2)
    args = jnp.ones((32, 64)), jnp.ones((8, 16, 32), jnp.bfloat16)
    assert_close(jt.microbatch(grad, micro_batches=2)(*args), np.full((32, 64), 8 * 16 * 32), 0)


def test_rows_that_two_pieces_share_are_selected_away_and_not_multiplied():
    x = np.ones((10, 64), np.float32)
    x[3, 0] = np.inf
    total = jt.microbatch(lambda x: jnp.exp(x).T @ x[:, 1:3], micro_batches=3)(x)
    assert np.isposinf(total[0]).all()
    assert_close(total[1:], np.full((63, 2), 10 * np.e), 1e-6)


@pytest.fixture
def drift(monkeypatch):
    """An identity whose result differs slightly in each place where it is compiled."""
    primitive, places = Primitive("drift"), []

    def lower(x):
        places.append(x)
        return x + 1e-6 * len(places) * jnp.cos(1e9 * x)

    primitive.def_abstract_eval(lambda x: x)
    ad.defjvp(primitive, lambda tangent, x: tangent)
    mlir.register_lowering(
        primitive, mlir.lower_fun(lower, multiple_results=False), cacheable=False
    )
    monkeypatch.setitem(rules.RULES, "drift", rules.RULES["sin"])
    yield primitive.bind
    assert len(places) > 0


def spend_least_memory(fn, *args):
    """Runs with the least that fits, so that all that can be computed again is."""
    with pytest.raises(ValueError, match="least") as refusal:
        jt.microbatch(fn, memory=1, micro_batches=4).plan(*args)
    least = int(str(refusal.value).split("memory=")[2].split()[0])
    return jt.microbatch(fn, memory=least, micro_batches=4)(*args)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_gradient_of_a_maximum_finds_its_element(drift, axis, x64):
    def loss(w, x, drift=drift):
        hidden = drift(x @ w)
        return jnp.sum(jnp.sin(hidden.max(axis).sum()) * hidden.mean(1))

    args = normal(3, 64), normal(200, 3)
    want = jax.grad(loss)(*args, lambda x: x)
    assert_close(spend_least_memory(jax.grad(loss), *args), want, 1e-2)


ROUTERS = {
    "argmax": lambda z: jax.nn.one_hot(z.argmax(1), z.shape[1]),
    "top_k": lambda z: jax.nn.one_hot(lax.top_k(z, 2)[1], z.shape[1]).sum(1),
    "argsort": lambda z: z.argsort(1) < 3,
    "threshold": lambda z: z > 1,
    "floor": jnp.floor,
    "cast": lambda z: z.astype(int),
    "in a scan": lambda z: lax.scan(lambda z, _: ((z > 1) * 2.0, None), z, length=2)[0],
}


@pytest.mark.parametrize("router", ROUTERS)
def test_every_pass_sees_the_same_choices(drift, router, x64):
    def fn(w, x):
        chosen = ROUTERS[router](drift(1 + 1e-9 * (x @ w))) * 1.0  # The drift decides.
        return jnp.sum(chosen - chosen.mean(0, keepdims=True), 0)

    assert_close(spend_least_memory(fn, normal(3, 64), normal(200, 3)), np.zeros(64))


def far(z):
    for _ in range(100):
        z = -z
    return z


MAXIMA = {
    "far away": lambda z: z == far(z.max()),
    "through a function": lambda z: jnp.floor(1e12 * z) == jnp.floor(1e12 * z.max()),
    "from a scan": lambda z: z == lax.scan(lambda z, _: (z, z.max()), z, length=2)[1][0],
    "from a branch": lambda z: z == lax.cond(z.size > 0, jnp.max, lambda z: (-z).max(), z),
}


@pytest.mark.parametrize("name", MAXIMA)
def test_a_maximum_finds_its_element_however_it_comes(drift, name, x64):
    def fn(w, x):
        return MAXIMA[name](drift(x @ w)).sum()

    assert spend_least_memory(fn, normal(3, 64), normal(200, 3)) == 1
