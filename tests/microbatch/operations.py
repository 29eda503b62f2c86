"""Small functions that together hold every primitive that has a rule.

Each case is a function and the shapes of its float arguments. The tests cut every operation of
the function and, where it has one, of its gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.random import threefry2x32_p
from jax.lax import linalg

import jtrain as jt
from jtrain._src.cpu.convolutions import fast_convolutions
from jtrain._src.cpu.reductions import _affine_p

KEY = jax.random.key(3)
CUBE, MATRICES = (5, 4, 3), (5, 3, 3)


def ints(x, n):
    """Integers from 0 to n - 1 that depend on x."""
    return (jnp.abs(x) * 1000).astype(np.int32) % n


def unit(x):
    return jax.nn.sigmoid(x)


def definite(x):
    return x @ x.mT + 3 * jnp.eye(x.shape[-1])[None]


def keys(x):
    return jax.vmap(jax.random.key)(ints(x, 1000))


def each(names, *args):
    """Calls those of some functions of `lax` that the installed JAX has."""
    return [getattr(lax, name)(*args) for name in names.split() if hasattr(lax, name)]


def convolve(**options):
    settings = {"window_strides": (1, 1), "padding": "SAME"} | options
    numbers = "NHWC", "HWIO", "NHWC"
    return lambda x, w: lax.conv_general_dilated(x, w, dimension_numbers=numbers, **settings)


def pool(x, start, combine, padding="VALID"):
    return lax.reduce_window(x, start, combine, (1, 2, 1), (1, 2, 1), padding)


def scatter(kind, mode):
    """Some indices are out of bounds on either side. Those of `set` and `multiply` are distinct."""

    def fn(x, update):
        distinct = kind in ("set", "multiply")
        rows = np.array([4, 0, 2, 9]) if distinct else ints(update[:, 0], 14) - 7
        options = {"mode": mode, "unique_indices": distinct}
        return getattr(x.at[rows], kind)(update, **options)

    return fn, (6, 3), (4, 3)


def ragged(summed, batch, rows, groups, sizes):
    """The groups are uneven, one is empty, and the last rows belong to none."""
    numbers = lax.RaggedDotDimensionNumbers((summed, batch), [rows], groups)
    return lambda x, w: lax.ragged_dot_general(x, w, np.array(sizes, np.int32), numbers)


def mapped_calls(x):
    def scaled(method):
        return lambda x: jax.pure_callback(np.multiply, x, x, np.arange(3.0), vmap_method=method)

    def factorized(x):
        results = x, jax.ShapeDtypeStruct((3,), np.int32), jax.ShapeDtypeStruct((), np.int32)
        return jax.ffi.ffi_call("lapack_dgetrf_ffi", results, vmap_method="broadcast_all")(x)

    twice = [jax.vmap(jax.vmap(scaled(method)))(x) for method in ("expand_dims", "broadcast_all")]
    return twice, jax.vmap(factorized)(x), linalg.lu(x)  # The last one loads LAPACK.


def batch_norm(x):
    params, state = jt.batchnorm_init(x.shape[-1], dtype=x.dtype)
    return jt.batchnorm_apply(params, state, x, training=True)[0]


DIFFERENTIABLE = {
    "ragged": (ragged(([1], [1]), ([], []), 0, [0], [3, 0, 5, 1]), (10, 2), (4, 2, 3)),
    "separable": (jt.separable(lambda w, x: jnp.sin(w @ x), (None, 1), 1), (3, 2), (2, 8)),
    "unary": (
        lambda x: each(
            """abs acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma erf
            erf_inv erfc exp exp2 expm1 floor lgamma log log1p logistic neg round rsqrt sign sin
            sinh sqrt square stop_gradient tan tanh acospi asinpi atanpi cospi sinpi tanpi exp2m1
            log2 log2p1 one_minus_square""",
            unit(x),
        ),
        (5,),
    ),
    "binary": (
        lambda x, y: each(
            "add atan2 atan2pi div igamma igammac max min mul pow rem sub", x**2, y**2
        ),
        (5, 1),
        (1, 4),
    ),
    "ternary": (
        lambda x, y: [
            lax.clamp(-0.5, x, y**2),
            jnp.where(x > y, x, y),
            each("fma fmuladd", x, y, x),
        ],
        (5, 2),
        (5, 2),
    ),
    "identities": (
        lambda x: [checkpoint_name(x, "x"), jnp.copy(x), lax.optimization_barrier((x, 2 * x))],
        (5, 2),
    ),
    "complex": (lambda x, y: jnp.imag(jnp.conj(lax.complex(x, y)) ** 3), (5,), (5,)),
    "reductions": (lambda x: [x.sum((0, 2)), x.max(1), x.min(), x.prod(0)], CUBE),
    "cumulative": (lambda x: each("cumsum cumprod cummax cummin cumlogsumexp", x, 1), (5, 2)),
    "sorting": (lambda x: [jnp.sort(x, 1), lax.top_k(x, 2)[0], x[:, ::-1]], CUBE),
    "fft": (lambda x: [jnp.fft.irfft(jnp.fft.rfft(x)), jnp.fft.fft2(x).real], (5, 3, 4)),
    "pooling": (
        lambda x: [
            pool(x, 0.0, lax.add),
            pool(x, -np.inf, lax.max),
            pool(x, np.inf, lax.min, "SAME"),
        ],
        (5, 5, 3),
    ),
    "broadcast": (lambda x: jnp.broadcast_to(x[:, None], (4, 5, 2, 3)), (5, 1)),
    "transpose": (lambda x: x.transpose(2, 0, 1)[None].squeeze(0), CUBE),
    "reshape": (
        lambda x: [x.reshape(24, 3), x.reshape(2, 3, 12), x.reshape(4, 18), x.ravel()],
        (6, 4, 3),
    ),
    "permuting reshape": (lambda x: lax.reshape(x, (3, 20), (2, 0, 1)), CUBE),
    "tile and stack": (lambda x: [lax.tile(x, (2, 3)), jnp.unstack(jnp.stack([x, -x], 1))], (4, 3)),
    "concatenate": (lambda x, y: jnp.concatenate([x, y, x]), (4, 3), (8, 3)),
    "split": (lambda x: [jnp.split(x, [1, 5]), jnp.split(x, 2)], (10, 3)),
    "slice": (lambda x: [x[1:], x[4:8, :2], x[3], lax.slice(x, (1, 0), (12, 3), (3, 1))], (12, 3)),
    "pad": (
        lambda x, fill: [
            lax.pad(x, fill, [sides, (0, 0, 0)])
            for sides in [(1, 2, 0), (6, 12, 0), (-1, 3, 0), (1, 0, 2), (-2, -2, 0)]
        ],
        (6, 3),
        (),
    ),
    "dynamic slices": (
        lambda x, y: [
            lax.dynamic_slice(x, (ints(y, 9)[0, 0], np.int32(1)), (2, 3)),
            lax.dynamic_update_slice(x, y, (ints(y, 9)[1, 0], np.int32(2))),
        ],
        (7, 3),
        (2, 3),
    ),
    "gather": (
        lambda x, i: [
            x.at[ints(i, 20) - 10].get(mode="clip"),
            x.at[ints(i, 20) - 10].get(mode="fill", fill_value=2.0),
            x[ints(i, 7), ints(i, 3)],
        ],
        (7, 3),
        (5, 2),
    ),
    "each row's own element": (
        lambda x, i: (
            x[jnp.arange(len(x)), ints(i, 4)],
            x.at[jnp.arange(len(x)), ints(i, 4)].add(x[:, 0]),
            x.at[jnp.arange(len(x))].set(-x),
            jnp.diagonal(x[:4]),
            jnp.take_along_axis(x[:4], jnp.arange(4)[:, None], 1),
        ),
        (5, 4),
        (5,),
    ),
    "collectives under vmap": (
        jax.vmap(lambda x: [lax.psum(x, "i"), lax.pmax(lax.stop_gradient(x), "i")], axis_name="i"),
        (5, 4),
    ),
    "batched gather": (lambda x, i: jnp.take_along_axis(x, ints(i, 4), 1), CUBE, (5, 2, 3)),
    "windows of a gather": (
        lambda x, i: jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, 2))(ints(i, 9)),
        (7, 3),
        (5,),
    ),
    **{
        f"scatter {kind} {mode}": scatter(kind, mode)
        for kind in ("set", "add", "subtract", "multiply", "max", "min")
        for mode in ("drop", "clip")
    },
    "dot": (lambda x, y: jnp.einsum("bik,kjb->bij", x, y), CUBE, (3, 4, 5)),
    "convolution": (convolve(window_strides=(2, 1)), (5, 4, 4, 3), (3, 2, 3, 4)),
    "pointwise convolution": (convolve(), (3, 4, 5, 3), (1, 1, 3, 4)),
    "grouped convolution": (convolve(feature_group_count=3), (4, 3, 3, 6), (2, 2, 2, 9)),
    "jtrain's convolution": (fast_convolutions(convolve()), (5, 4, 4, 3), (3, 3, 3, 4)),
    "jtrain's batch norm": (batch_norm, CUBE),
    "jtrain's affine map": (_affine_p.bind, (2, 5, 4, 3), (2, 3), (2, 3)),
    "cholesky": (lambda x: jnp.linalg.cholesky(definite(x)), MATRICES),
    "solve": (lambda x, y: jnp.linalg.solve(definite(x), y), MATRICES, (5, 3, 4)),
    "eigh": (lambda x: jnp.linalg.eigh(definite(x)), MATRICES),
    "svd": (lambda x: jnp.linalg.svd(x, full_matrices=False), CUBE),
    "qr": (jnp.linalg.qr, CUBE),
    "triangular solve": (
        lambda x, y: linalg.triangular_solve(definite(x)[0], y, left_side=False),
        MATRICES,
        (5, 3),
    ),
}

PLAIN = {
    "special": (
        lambda x: [
            each(
                "nextafter polygamma zeta igamma_grad_a random_gamma_grad", 2 + 0 * x, 1 + unit(x)
            ),
            lax.acosh(1 + unit(x)),
            lax.betainc(unit(x), unit(-x), unit(x)),
            lax.reduce_precision(x, 5, 4),
            lax.is_finite(x),
            each("polynomial", x, [1.0, 2.0]),
        ],
        (5,),
    ),
    "comparisons": (lambda x, y: each("eq ne lt le gt ge", x, y), (5,), (5,)),
    "searching": (lambda x, y: jnp.searchsorted(jnp.sort(x), y, method="compare_all"), (5,), (4,)),
    "total order": (
        lambda x, y: [jnp.searchsorted(x, y, "right", method="compare_all"), jnp.unique(x, size=5)],
        (5,),
        (4,),
    ),
    "integers": (
        lambda x: [
            each("clz population_count bitwise_not", ints(x, 99)),
            each(
                """bitwise_and bitwise_or bitwise_xor mulhi shift_left shift_right_arithmetic
                shift_right_logical""",
                ints(x, 99),
                ints(x, 5),
            ),
            each("reduce_and reduce_or reduce_xor reduce_max reduce_min", ints(x, 99) | 8, (0,)),
        ],
        (5, 2),
    ),
    "flags": (lambda x: [(x > 1).any(0), (x > -1).all(0)], (5, 4)),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, np.uint16), (5, 3)),
    "arguments": (
        lambda x: [x.argmax(1), x.argmin(0), jnp.argsort(x), lax.approx_max_k(x, 2)],
        CUBE,
    ),
    "products": (lambda x: [x.prod(0), each("cumprod cummax cummin cumlogsumexp", x, 1)], (5, 2)),
    "empty": (lambda x: x + jnp.where(False, lax.empty(x.shape, x.dtype), 0), (5, 2)),
    "reduce": (lambda x: lax.reduce(x, 0.0, jnp.hypot, (1,)), CUBE),
    "reduce window": (lambda x: pool(x, 0.0, jnp.hypot), CUBE),
    "pooling forwards": (lambda x: jax.jvp(lambda x: pool(x, -np.inf, lax.max), (x,), (x,)), CUBE),
    "iota": (lambda x: lax.broadcasted_iota(np.int32, x.shape, 1), CUBE),
    "placing": (lambda x: jax.device_put(x), (5, 2)),
    "one key": (
        lambda: [jax.random.bits(KEY, CUBE, kind) for kind in ("uint8", "uint32", "uint64")],
    ),
    "gamma from one key": (
        lambda x: [draw(KEY, 2 * unit(x)) for draw in (jax.random.gamma, jax.random.loggamma)],
        (50,),
    ),
    "many keys": (
        lambda x: jax.vmap(
            lambda key, i: [
                jax.random.bits(jax.random.fold_in(jax.random.clone(key), i), (4, 3)),
                [jax.random.bits(key, (), kind) for kind in ("uint8", "uint64")],
                jax.random.key_data(jax.random.split(key, 3)),
                jax.random.gamma(jax.random.wrap_key_data(jax.random.key_data(key)), 2.0, (2,)),
                jax.random.poisson(key, 3.0, (2,)),
            ]
        )(keys(x), ints(x, 9)),
        (5,),
    ),
    "ragged, with groups for each matrix": (
        ragged(([2], [2]), ([0], [0]), 1, [1], [[2, 0, 2], [1, 3, 1]]),
        (2, 5, 2),
        (2, 3, 2, 2),
    ),
    "ragged batch": (ragged(([2], [1]), ([0], [0]), 0, [], [2, 0, 3]), (5, 2, 2), (5, 2, 2)),
    "mapped calls": (mapped_calls, MATRICES),
    "threefry": (lambda x: threefry2x32_p.bind(*[ints(x, 99).astype(np.uint32)] * 4), (5, 2)),
    "factorizations": (
        lambda x: [
            linalg.eig(x),
            linalg.hessenberg(x),
            linalg.schur(x),
            linalg.tridiagonal(definite(x)),
            linalg.householder_product(x, x[:, 0]),
            linalg.ormqr(x, x[:, 0], x),
            linalg.lu_pivots_to_permutation(linalg.lu(x)[1], 3),
            linalg.symmetric_product(x, x, symmetrize_output=True),
            linalg.tridiagonal_solve(x[:, 0].at[:, 0].set(0), 9 + x[:, 1], 0 * x[:, 2], x),
        ],
        MATRICES,
    ),
}
