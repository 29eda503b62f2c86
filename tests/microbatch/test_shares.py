"""A share of a total passes only through what is linear for every value and dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jtrain as jt
from tests.microbatch.forced import in_pieces
from tests.microbatch.models import normal
from tests.support import assert_same, mesh_of

pytestmark = pytest.mark.every_jax

F8, MIXED, LARGE = jnp.float8_e4m3fn, [3.0, 3, -1, -1], [300.0, 300, -300, -299]
PLACES = {
    "plain": lambda fn: fn,
    "scan": lambda fn: lambda c, x: lax.scan(lambda x, _: (x, fn(c, x)), x, length=2)[1][1],
    "cond": lambda fn: lambda c, x: lax.cond(c == c, fn, lambda c, x: fn(c, -x), c, x),
    "while": lambda fn: (
        lambda c, x: lax.while_loop(
            lambda s: s[0] < 1, lambda s: (s[0] + 1, fn(c, x)), (0, jnp.zeros_like(fn(c, x)))
        )[1]
    ),
}
# A function of a whole number and a total, that number, the rows, and the result.
AFTER_THE_TOTAL = {
    "an update function": (lambda c, t: t.at[0].apply(jnp.square), 0, [2.0] * 4, 64),
    "a division by zero": (lambda c, t: t / 0, 0, MIXED, np.inf),
    "a division by an argument": (lambda c, t: t / c, 0, MIXED, np.inf),
    "a product with infinity": (lambda c, t: t * np.inf, 0, MIXED, np.inf),
    "a product with an argument": (lambda c, t: c * t, np.inf, MIXED, np.inf),
    "a matrix product": (lambda c, t: t @ jnp.full((1, 1), c), np.inf, MIXED, np.inf),
    "a large factor": (lambda c, t: t * 2.0**120, 0, LARGE, 2.0**120),
    "a small divisor": (lambda c, t: t / 2.0**-120, 0, LARGE, 2.0**120),
    "a small factor": (lambda c, t: t * 0.5 / 2, 0, LARGE, 0.25),
    "a cast to float8": (lambda c, t: t.astype(F8), 0, LARGE, 1),
    "a cast to float16": (lambda c, t: t.astype(np.float16), 0, [6e4, 6e4, -6e4, -59999], 1),
    "a cast to bfloat16": (lambda c, t: t.astype(jnp.bfloat16), 0, LARGE, 1),
    "a cast that rounds": (lambda c, t: t.astype(F8).astype(t.dtype), 0, [9.0, 9, 9, 8], 36),
    "a cast to integers": (lambda c, t: t.astype(int), 0, [0.25] * 4, 1),
    "a fill": (lambda c, t: t.at[np.array([5])].get(mode="fill", fill_value=2), 0, MIXED, 2),
}


@pytest.mark.parametrize("place", ["scan", "cond", "while"])
@pytest.mark.parametrize("name", AFTER_THE_TOTAL)
def test_what_is_not_linear_gets_the_total(name, place):
    after, number, rows, want = AFTER_THE_TOTAL[name]
    fn = PLACES[place](lambda c, x: after(c, x.sum(0)))
    assert_same(in_pieces(fn, 2, np.float32(number), np.float32(rows)[:, None]), np.array([want]))


NARROW_TOTALS = {
    "product": lambda h: abs(h) @ h,
    "convolution": lambda h: lax.conv(abs(h)[None, :, None], h[None, :, None], (1,), "VALID").sum(),
    "sum": lambda h: lax.reduce_sum(h * 200, (0,)),
    "scatter": lambda h: jnp.zeros(1, h.dtype).at[(h == 0) * 1].add(h * 200)[0],
}


@pytest.mark.parametrize("place", ["plain", "scan"])
@pytest.mark.parametrize("name", NARROW_TOTALS)
def test_a_share_does_not_overflow_float16(name, place):
    fn = PLACES[place](lambda c, h: NARROW_TOTALS[name](h))
    total = in_pieces(fn, 2, np.float32(0), np.float16([200, 200, -200, -200]))
    assert total.dtype == np.float16
    assert total == 0


@pytest.mark.parametrize("devices", [None, 2])
def test_a_share_is_not_rounded_to_bfloat16(devices):
    h = jnp.array([256, 1, 0, 0, -256, 0, 0, 0], jnp.bfloat16)
    cut = jt.microbatch(lambda h: (h == h) @ h, micro_batches=2, mesh=devices and mesh_of(devices))
    assert cut(h) == 1


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float4_e2m1fn", "int8"])
def test_every_dtype_has_the_identities(dtype):
    def fn(x):
        return lax.reduce_max(x, (0,)), lax.reduce_min(x, (0,)), x[3]

    assert_same(in_pieces(fn, 2, jnp.array([1, 2, 3, 4, 3, 2, 2], dtype)), (4, 1, 4))


def test_an_element_that_is_picked_keeps_the_sign_of_its_zero():
    x = np.float32([1, 2, 0, 4, 5])
    assert in_pieces(lambda x: 1 / (-x)[2], 2, x) == -np.inf


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="JAX refuses it itself.")
def test_the_gradient_of_a_complex_maximum():
    def loss(w, x):
        return abs(lax.max(w * x, x.conj())).sum()

    args = np.complex64(1 + 2j), (normal(9) + 1j * normal(9)[::-1]).astype(np.complex64)
    np.testing.assert_allclose(in_pieces(jax.grad(loss), 2, *args), jax.grad(loss)(*args), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_scanned_layers_in_mixed_precision_are_not_written_out(dtype):
    def layer(x, w):
        return jnp.tanh(x @ w.astype(dtype)), None

    def products(layers):
        fn = jax.grad(lambda w, x: lax.scan(layer, x, w)[0].astype(np.float32).sum())
        args = jnp.ones((layers, 8, 8)), jnp.ones((64, 8), dtype)
        return jax.jit(jt.microbatch(fn, micro_batches=4)).lower(*args).as_text().count("dot_gen")

    assert products(20) == products(2) > 0
