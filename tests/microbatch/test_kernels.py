"""Pallas kernels, `ragged_dot`, cuDNN's attention and calls that declare how they are mapped."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir

import jtrain as jt
from jtrain._src.microbatch.graph import flatten
from jtrain._src.microbatch.rules import factors
from tests.microbatch import foreign
from tests.microbatch.forced import in_pieces
from tests.microbatch.foreign import normal
from tests.support import assert_close, mesh_of, temporary_bytes

pytestmark = pytest.mark.usefixtures("x64", "broadcasting")
Shape = jax.ShapeDtypeStruct


def axes_of(name, fn, *args):
    """Lists, for each such operation, the axes of its first result along which it can be cut."""
    ops = [op for op in flatten(jax.make_jaxpr(fn)(*args)).ops if op.name.startswith(name)]
    return [sorted(factor.outputs[0].axis for factor in factors(op)) for op in ops]


TRANSFORMERS = {
    "Pallas attention": ({"attend": foreign.pallas_attention}, {}),
    "dropless experts": ({"mix": foreign.ragged_experts}, {"mix": foreign.plain_experts}),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_fits_a_quarter_of_its_memory(name):
    (loss, args), (plain, _) = (foreign.transformer(**o, layers=1) for o in TRANSFORMERS[name])
    whole = temporary_bytes(jax.jit(jax.grad(loss)), *args)
    cut = jt.microbatch(jax.grad(loss), memory=whole // 4)
    assert cut.plan(*args).memory <= whole // 4
    assert_close(cut(*args), jax.jit(jax.grad(plain))(*args))


@pytest.mark.every_jax
@pytest.mark.parametrize("explicit", [False, True])
def test_a_kernel_runs_on_each_device_of_a_mesh(explicit):
    def gradient(attend):
        return jax.grad(lambda x: jnp.sin(attend(x, x, x)).sum())

    mesh, x = mesh_of(2, explicit), normal(10, 16, 2, 4)
    with jax.set_mesh(mesh):
        cut = jt.microbatch(gradient(foreign.pallas_attention), micro_batches=2, mesh=mesh)
        placed = jax.device_put(x, jax.P())
        assert cut.plan(placed).uncut == ()
        got = cut(placed)
    assert_close(got, jax.jit(gradient(foreign.plain_attention))(x))


def test_a_narrow_gradient_of_experts_is_rounded_once():
    def gradient(x):
        product = functools.partial(lax.ragged_dot, x, group_sizes=np.array([4, 0], np.int32))
        return jax.vjp(product, jnp.ones((2, 1, 1), x.dtype))[1](jnp.abs(x))[0]

    x = jnp.array([[200], [200], [-200], [-200]], np.float16)
    assert_close(in_pieces(gradient, 2, x), np.zeros((2, 1, 1)))


def test_groups_are_right_where_rows_were_sliced_away_on_a_mesh():
    w, x, sizes = normal(3, 2, 2), normal(8, 3, 2), np.array([4, 9, 5], np.int32)
    got = in_pieces(lambda x: lax.ragged_dot(x[2:].reshape(18, 2), w, sizes), 2, x, mesh=mesh_of(3))
    assert_close(got, np.einsum("ni,nio->no", x[2:].reshape(18, 2), w.repeat(sizes, 0)))


def rowwise(kernel, out=lambda i: (i, 0), read=lambda i: (i, 0), **options):
    """A kernel on blocks of two rows."""

    def call(x):
        specs = {"in_specs": [pl.BlockSpec((2, 4), read)], "out_specs": pl.BlockSpec((2, 4), out)}
        like, grid = Shape(x.shape, x.dtype), (pl.cdiv(len(x), 2),)
        return pl.pallas_call(kernel, like, grid=grid, interpret=True, **specs, **options)(x)

    return call


def swapping(x, out):
    out[...] = x[...][::-1] * pl.num_programs(0)


def by_place(x, out):
    out[...] = x[...] + pl.program_id(0)


def carrying(x, out, total):
    total[...] = jnp.where(x[0, 0] == 0, 0, total[...]) + x[...]
    out[...] = total[...]


def with_indexed_scratch(x, out, twice):
    twice[0] = 2 * x[...]
    out[...] = twice[0]


def with_scratch(x, out, twice):
    twice[...] = 2 * x[...]
    out[...] = twice[...]


def row_sums(x):
    """The usual way to add up along the last axis of a grid."""

    def kernel(x, out, total):
        @pl.when(pl.program_id(1) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    blocks, sums = (
        pl.BlockSpec((2, 2), lambda i, j: (i, j)),
        pl.BlockSpec((2, 2), lambda i, j: (i, 0)),
    )
    options = {
        "in_specs": [blocks],
        "out_specs": sums,
        "scratch_shapes": [pltpu.VMEM((2, 2), x.dtype)],
    }
    like = Shape((len(x), 2), x.dtype)
    return pl.pallas_call(kernel, like, grid=(len(x) // 2, 2), interpret=True, **options)(x)


def writing_to_a_shared_operand(x):
    def kernel(x, total, out):
        total[...] += x[...]
        out[...] = total[...]

    rows, shared = pl.BlockSpec((2, 4), lambda i: (i, 0)), pl.BlockSpec((2, 4), lambda i: (0, 0))
    options = {"grid": (len(x) // 2,), "in_specs": [rows, shared], "out_specs": rows}
    return pl.pallas_call(kernel, Shape(x.shape, x.dtype), interpret=True, **options)(x, x[:2])


SCRATCH = {"scratch_shapes": [pltpu.VMEM((2, 4), np.float64)]}
# With each, the axes along which it may be cut.
KERNELS = {
    "blocks of rows": (rowwise(swapping), [0]),
    "in place": (rowwise(swapping, input_output_aliases={0: 0}), [0]),
    "scratch for one step": (rowwise(with_scratch, **SCRATCH), [0]),
    "scratch that is written at an index": (
        rowwise(with_indexed_scratch, scratch_shapes=[pltpu.VMEM((1, 2, 4), np.float64)]),
        [0],
    ),
    "scratch for one row of the grid": (row_sums, [0]),
    "mapped": (lambda x: jax.vmap(rowwise(by_place))(x.reshape(5, 4, 4)), [0]),
    "it asks for its place": (rowwise(by_place), []),
    "it carries scratch on": (rowwise(carrying, **SCRATCH), []),
    "it writes to a shared operand": (writing_to_a_shared_operand, []),
    "it reads its neighbour": (rowwise(swapping, read=lambda i: (jnp.maximum(i - 1, 0), 0)), []),
    "it writes backwards": (rowwise(swapping, out=lambda i: (9 - i, 0)), []),
    "its last block is short": (lambda x: rowwise(with_scratch, **SCRATCH)(x[:19]), []),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_is_cut_only_where_its_steps_are_apart(name):
    (fn, axes), x = KERNELS[name], jnp.arange(80.0).reshape(20, 4)
    assert axes_of("pallas", fn, x) == [axes]
    if axes:
        assert_close(in_pieces(fn, 3, x), fn(x))


def test_pieces_of_a_batch_are_made_of_a_kernels_blocks():
    def fn(x):
        return rowwise(swapping)(jnp.tanh(x @ jnp.ones((1, 4)))).sum()

    plan = jt.microbatch(fn, micro_batches=8).plan(Shape((2**15, 1), np.float64))
    assert plan.uncut == () and plan.memory < plan.whole_memory / 4


@pytest.mark.every_jax
def test_a_vmap_method_speaks_of_mapped_axes_alone():
    def running(x, method="expand_dims"):
        return jax.pure_callback(lambda x: np.cumsum(x, -1), x, x, vmap_method=method)

    x = jnp.ones((6, 6))
    assert axes_of("pure", running, x) == [[]]
    assert axes_of("pure", jax.vmap(running), x) == [[0]]
    assert axes_of("pure", jax.vmap(lambda scale: scale * running(x[0])), x) == [[]]


def _scores(q, k, bias, lengths, *, scale, layout, **_):
    q, k = (x if layout else x.swapaxes(1, 2) for x in (q, k))
    scores = scale * q @ k.repeat(q.shape[1] // k.shape[1], 1).mT + (bias if bias.size else 0)
    if not lengths.size:
        return scores
    return jnp.where(np.arange(k.shape[2]) < lengths[:, None, None, None], scores, -1e9)


def _mixed(weights, v, layout):
    v = v if layout else v.swapaxes(1, 2)
    out = weights @ v.repeat(weights.shape[1] // v.shape[1], 1)
    return out if layout else out.swapaxes(1, 2)


def _forward(q, k, v, bias, _, lengths, *unused, is_training, **options):
    scores = _scores(q, k, bias, lengths, **options)
    out = _mixed(jax.nn.softmax(scores), v, options["layout"])
    return [out, jax.nn.logsumexp(scores, -1)][: 1 + is_training]


def _backward(q, k, v, bias, _, lengths, *rest, **options):
    """Like cuDNN, it goes by the statistics and the result of the forward pass."""
    (statistics, out, dout), layout = rest[4:], options["layout"]
    scores, to_operands = jax.vjp(
        functools.partial(_scores, lengths=lengths, **options), q, k, bias
    )
    weights = jnp.exp(scores - statistics[..., None])
    dweights, dv = jax.vjp(lambda weights, v: _mixed(weights, v, layout), weights, v)[1](dout)
    mean = (out * dout).sum(-1, keepdims=True)
    dq, dk, dbias = to_operands(weights * (dweights - (mean if layout else mean.swapaxes(1, 2))))
    return [dq, dk, dv, dbias][: 3 + bool(bias.size)]


@pytest.fixture
def no_card(monkeypatch):
    """Lets JAX trace cuDNN's attention, and gives its primitives a stand-in on the CPU."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(cudnn, "check_layout", lambda *args: None)  # It wants 16 bits.
    mlir.register_lowering(
        cudnn._dot_product_attention_fwd_p_wrapper, mlir.lower_fun(_forward), "cpu"
    )
    mlir.register_lowering(
        cudnn._dot_product_attention_bwd_p_wrapper, mlir.lower_fun(_backward), "cpu"
    )
    with jax.enable_x64(False):
        yield


@pytest.mark.every_jax
@pytest.mark.usefixtures("no_card")
@pytest.mark.parametrize(
    ("axis", "layout", "key_heads", "bias"),
    [(0, "BTNH", 4, (1, 8)), (2, "BTNH", 4, (5, 1)), (2, "BNTH", 1, (1, 8))],
)
def test_cudnns_attention_is_cut_along_the_batch_and_the_heads(axis, layout, key_heads, bias):
    lengths = np.array([4, 1, 3, 2, 4], np.int32)

    def fused(q, k, v, bias):
        turn = (lambda x: x) if layout == "BTNH" else (lambda x: x.swapaxes(1, 2))
        options = {"mask_type": cudnn.MaskType.PADDING, "qkv_layout": layout}
        operands = *map(turn, (q, k, v)), bias, None, np.full(5, 4, np.int32), lengths
        return turn(cudnn.dot_product_attention(*operands, **options))

    def plain(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k, v, bias, scale=1, key_value_seq_lengths=lengths)

    def gradient(attend, k, v, bias, q):
        q = jnp.moveaxis(q.reshape(-1, 5, 4, 8), 0, 2) if axis else q
        return jax.grad(lambda *xs: jnp.sin(attend(*xs)).sum(), (0, 1, 2, 3))(q, k, v, bias)

    queries = (
        key_heads if key_heads > 1 else 8,
        5 * 4 * 8 * (8 // key_heads if key_heads > 1 else 1),
    )
    shapes = *[(5, 4, key_heads, 8)] * 2, (*bias, 4, 4), queries if axis else (5, 4, 8, 8)
    args = [normal(*shape, seed=i).astype("f4") for i, shape in enumerate(shapes)]
    cut = functools.partial(in_pieces, functools.partial(gradient, fused), 3)
    assert_close(cut(*args), jax.jit(functools.partial(gradient, plain))(*args), 1e-4)
    statistics = re.findall(
        r"f32\[([\d,]+)\] = dot_product_attention_fwd", str(jax.make_jaxpr(cut)(*args))
    )
    assert set(statistics) == {"2,8,4" if not axis else "5,4,4" if key_heads > 1 else "5,3,4"}


@pytest.mark.usefixtures("no_card")
def test_cudnn_is_called_on_pieces_in_a_program_for_a_card():
    def loss(w, x):
        q = (x @ w).reshape(*x.shape[:2], 4, 64)
        return jax.nn.dot_product_attention(q, q, q, is_causal=True, implementation="cudnn").sum()

    args = Shape((8, 256), jnp.bfloat16), Shape((32, 128, 8), jnp.bfloat16)
    traced = jax.jit(jt.microbatch(jax.grad(loss), micro_batches=8)).trace(*args)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "tensor<4x128x4x64xbf16>" in text and "tensor<32x128x4x64xbf16>" not in text


@pytest.mark.usefixtures("no_card")
def test_cudnns_dropout_runs_whole_since_it_depends_on_the_place_in_the_batch():
    q = Shape((8, 4, 2, 8), jnp.bfloat16)
    for rate, axes in ((0.0, [0, 2]), (0.1, [])):
        attend = functools.partial(cudnn.dot_product_attention, dropout_rate=rate)
        assert axes_of("dot_product", attend, q, q, q) == [axes]
