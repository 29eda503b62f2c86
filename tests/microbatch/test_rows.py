"""Rows that a piece holds and does not own, windows of rows, and indices of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jtrain as jt
from jtrain._src.microbatch.graph import flatten
from jtrain._src.microbatch.rules.counting import counting
from tests.microbatch.forced import in_pieces
from tests.microbatch.models import normal
from tests.microbatch.programs import halved
from tests.support import assert_close, mesh_of, temporary_bytes

pytestmark = pytest.mark.every_jax
Shape = jax.ShapeDtypeStruct

EACH = {
    "vmap": jax.vmap(halved),
    "map": lambda xs: lax.map(halved, xs),
    "in a scan": lambda xs: lax.scan(lambda xs, _: (jax.vmap(halved)(xs), None), xs, length=2)[0],
    "in a loop": jax.vmap(lambda x: lax.while_loop(lambda x: x > 1, halved, x)),
}
# Each is finite, but is made from infinities that a piece holds.
STARTS = {
    "a difference": lambda x: 1 / jnp.diff(x),
    "a slice": lambda x: (1 / x)[1:],
    "a section": lambda x: jnp.split(1 / (x * (x < 1)).at[0].set(1), [3])[0],
    "written over": lambda x: (x + np.inf).at[np.arange(8)[::-1]].set(np.arange(8.0)),
}


def test_a_row_that_was_sliced_away_keeps_no_loop_going():
    fn = jt.microbatch(lambda x: jax.vmap(halved)(1 / jnp.diff(x)).sum(), micro_batches=2)
    assert_close(fn(jnp.arange(8.0) / 5), 4.375, 1e-6)


@pytest.mark.parametrize(("count", "devices"), [(3, None), (2, 3)])
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("each", EACH)
def test_only_rows_of_the_function_keep_a_loop_going(each, start, count, devices):
    def fn(x):
        return EACH[each](STARTS[start](x))

    x = jnp.arange(8.0) / 5
    assert_close(in_pieces(fn, count, x, mesh=devices and mesh_of(devices)), fn(x), 1e-6)


def test_a_callback_sees_only_rows_of_the_function():
    def checked(x):
        assert np.isfinite(x)
        return x

    def fn(x):
        return lax.map(lambda x: jax.pure_callback(checked, x, x), (1 / x)[1:])

    assert_close(in_pieces(fn, 3, jnp.arange(8.0)), 1 / np.arange(1, 8), 1e-6)


def test_an_iterative_routine_sees_only_rows_of_the_function():
    def fn(x):
        return jnp.linalg.svd((1 / x)[1:], full_matrices=False)[1]

    x = jnp.asarray(normal(8, 3, 3), np.float32).at[0, 0, 0].set(0)
    assert_close(in_pieces(fn, 3, x), fn(x), 1e-4)


SHIFTS = {
    "roll": lambda ids: jnp.roll(ids, -1, 1),
    "roll back": lambda ids: jnp.roll(ids, 3, 1),
    "concatenate": lambda ids: jnp.concatenate([ids[:, 1:], ids[:, -1:]], 1),
    "a summary in front": lambda ids: jnp.concatenate([ids.max(1, keepdims=True), ids[:, 1:]], 1),
}


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shifted_whole_argument_takes_no_more_than_a_piece(shift):
    def loss(logits, ids):
        labels = SHIFTS[shift](ids)[..., None]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, -1).mean()

    cut = jax.jit(jt.microbatch(loss, micro_batches=32, in_axes=(1, None)))
    assert temporary_bytes(cut, Shape((1, 8192, 1024), "f4"), Shape((1, 8192), "i4")) < 1.2 * 2**20
    args = normal(1, 200, 64).astype("f4"), np.arange(200)[None] % 64
    assert_close(cut(*args), loss(*args), 1e-5)


def test_the_gradient_of_a_shift_does_not_grow_with_the_square_of_the_rows():
    def loss(w, h):
        return jnp.tanh((h + jnp.roll(w, 1, 0)) @ jnp.ones((4, 256))).sum()

    fn, args = jax.grad(loss), [Shape((4096, 4), "f4")] * 2
    cut = jax.jit(jt.microbatch(fn, micro_batches=16))
    assert temporary_bytes(cut, *args) < temporary_bytes(jax.jit(fn), *args) / 4


ROWS = jnp.arange(512)[:, None]
ROW_INDICES = {
    "reshape": lambda n: jnp.arange(n).reshape(-1, 1),
    "new axis": lambda n: jnp.arange(n)[:, None],
    "broadcast": lambda n: jnp.broadcast_to(jnp.arange(n).reshape(n, 1), (n, 1)),
    "squeeze": lambda n: jnp.arange(n).reshape(1, n, 1).squeeze(0),
    "transpose": lambda n: jnp.arange(n)[None].T,
    "narrow": lambda n: jnp.arange(n, dtype=np.int16)[:, None],
    "unsigned": lambda n: jnp.arange(n).astype(np.uint32)[:, None],
    "from floats": lambda n: jnp.arange(float(n)).astype(int)[:, None],
    "there and back": lambda n: jnp.arange(n).reshape(-1, 8).reshape(-1, 1),
    "shifted": lambda n: (jnp.arange(n + 1)[1:] - 1)[:, None],
    "in two parts": lambda n: jnp.concatenate([jnp.arange(3), 3 + jnp.arange(n - 3)])[:, None],
    "clipped": lambda n: jnp.arange(n).clip(0, n - 1)[:, None],
    "NumPy's": lambda n: np.arange(n)[:, None],
    "made before": lambda n: ROWS,
    "indices": lambda n: jnp.indices((n, 1))[0],
    "by batch and time": lambda n: (8 * jnp.arange(n // 8)[:, None] + jnp.arange(8)[None]).reshape(
        n, 1
    ),
}


@pytest.mark.parametrize("spelling", ROW_INDICES)
def test_a_row_index_saves_memory_in_any_spelling(spelling):
    def loss(w, batch):
        logp = jax.nn.log_softmax(batch[0] @ w).reshape(-1, w.shape[1])
        return -logp[ROW_INDICES[spelling](len(logp)), batch[1].reshape(-1, 1)].mean()

    args = (
        normal(4, 512).astype("f4"),
        (normal(16, 32, 4).astype("f4"), np.arange(512).reshape(16, 32)),
    )
    cut, whole = jax.jit(jt.microbatch(jax.grad(loss), micro_batches=8)), jax.jit(jax.grad(loss))
    assert temporary_bytes(cut, *args) < 0.2 * temporary_bytes(whole, *args)
    assert_close(cut(*args), whole(*args), 1e-5)


OTHER_INDICES = {
    "wrapped by its dtype": lambda: jnp.arange(300).astype(np.uint8).astype(int),
    "rounded by its dtype": lambda: jnp.arange(300).astype(jnp.bfloat16).astype(int),
    "transposed": lambda: jnp.arange(300).reshape(10, 30).T.ravel(),
    "reversed": lambda: jnp.arange(300)[::-1],
    "rolled": lambda: jnp.roll(jnp.arange(300), 1),
    "twice": lambda: jnp.concatenate([jnp.arange(150)] * 2),
    "repeated": lambda: jnp.arange(150).repeat(2),
    "shifted": lambda: jnp.arange(300) - 1,
    "clipped": lambda: jnp.arange(300).clip(0, 298),
    "halved": lambda: (jnp.arange(300) * 0.5).astype(int),
    "squared": lambda: jnp.arange(300) * jnp.arange(300),
}


@pytest.mark.parametrize("name", OTHER_INDICES)
def test_what_only_looks_like_a_row_index_is_not_one(name):
    (indices,) = flatten(jax.make_jaxpr(lambda: OTHER_INDICES[name]()[:, None])()).outputs
    assert counting(indices, 0) is None


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32", "uint64", "int64"])
def test_indices_of_any_dtype_under_strict_promotion(dtype, x64):
    gather = lax.GatherDimensionNumbers((), (0,), (0,))
    scatter = lax.ScatterDimensionNumbers((), (0,), (0,))

    def fn(i, x):
        return [
            *(lax.gather(x, i, gather, (1,), mode=m, fill_value=-1) for m in ("clip", "fill")),
            *(lax.scatter_add(x, i, x[:3], scatter, mode=m) for m in ("clip", "drop")),
            lax.dynamic_slice(x, i[1], (2,)),
            lax.dynamic_update_slice(x, x[:2], i[1]),
        ]

    args = np.array([[3], [120], [min(np.iinfo(dtype).max, 2**31 - 1)]], dtype), np.arange(125.0)
    with jax.numpy_dtype_promotion("strict"):
        assert_close(in_pieces(fn, 3, *args), jax.jit(fn)(*args))
