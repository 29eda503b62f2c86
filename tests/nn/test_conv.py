import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.test_util import check_grads

import jtrain as jt
from tests.support import assert_close, assert_same, collectives, mesh_of, spread, temporary_bytes

NHWC = "NHWC", "HWIO", "NHWC"


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def windows(x, window, stride, padding, fill):
    """NHWC images as (N, rows, columns, C, window height, window width)."""
    x = np.pad(x, [(0, 0), *((p, p) for p in padding), (0, 0)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(x, window, (1, 2))[
        :, :: stride[0], :: stride[1]
    ]


def with_gradient(fn, *args):
    return jax.jit(jax.value_and_grad(lambda args: jnp.sin(fn(*args)).sum()))(args)


@given(pairs(5, 8), pairs(1, 4), pairs(1, 3), pairs(0, 2), st.booleans())
def test_conv2d_and_im2col(image, kernel, stride, padding, channels_first):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.normal(size=s) for s in [(2, *image, 3), (*kernel, 3, 4), (4,)])
    patches = windows(x, kernel, stride, padding, 0)

    def ours(x, weight, bias):
        if not channels_first:
            return jt.conv2d(x, weight, bias, stride=stride, padding=padding)
        x, weight = x.transpose(0, 3, 1, 2), weight.transpose(3, 2, 0, 1)
        return jt.conv2d(x, weight, bias, stride=stride, padding=padding, layout="NCHW").transpose(
            0, 2, 3, 1
        )

    def stock(x, weight, bias):
        pads = [(p, p) for p in padding]
        return (
            lax.conv_general_dilated(x, weight, stride, pads, dimension_numbers=NHWC)
            + bias[None, None, None]
        )

    with jax.enable_x64():
        assert_close(
            jax.jit(ours)(x, weight, bias), np.einsum("nyxcij,ijco->nyxo", patches, weight) + bias
        )
        assert_close(with_gradient(ours, x, weight, bias), with_gradient(stock, x, weight, bias))
        columns = jax.jit(lambda x: jt.im2col(x, kernel, stride=stride, padding=padding))(
            x.transpose(0, 3, 1, 2)
        )
        assert_same(columns, patches.transpose(0, 3, 4, 5, 1, 2))


@given(pairs(5, 8), pairs(2, 5), pairs(1, 3), pairs(0, 1))
def test_max_pool(image, window, stride, padding):
    x = np.random.default_rng(0).uniform(-9, -5, (2, *image, 3)).astype(np.float32)
    stride = window if sum(image) % 2 else stride
    ours = functools.partial(jt.max_pool, window=window, stride=stride, padding=padding)

    def stock(x):
        pads = [(0, 0), *((p, p) for p in padding), (0, 0)]
        return lax.reduce_window(x, -np.inf, lax.max, (1, *window, 1), (1, *stride, 1), pads)

    want = windows(x, window, stride, padding, -np.inf).max((4, 5))
    assert_same(
        jax.jit(functools.partial(ours, layout="NCHW"))(x.transpose(0, 3, 1, 2)),
        want.transpose(0, 3, 1, 2),
    )
    assert_close(with_gradient(ours, x), with_gradient(stock, x), 1e-4)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("place", [(0, 0, 0, 0), (1, 1, 1, 1)])
@pytest.mark.every_jax
def test_max_pool_keeps_nan_in_a_large_array(layout, place):
    pooled = jax.jit(functools.partial(jt.max_pool, window=2, layout=layout))
    assert np.isnan(pooled(jnp.ones((32,) * 4).at[place].set(jnp.nan))).sum() == 1


def test_max_pool_with_ties_nan_and_integers():
    assert_same(
        jax.grad(lambda x: jt.max_pool(x, 2).sum())(jnp.ones((1, 2, 2, 1))).ravel(),
        np.full(4, 0.25),
    )
    assert np.isnan(jt.max_pool(jnp.ones((1, 2, 2, 1)).at[0, 1, 0].set(jnp.nan), 2))
    assert jt.max_pool(np.full((1, 1, 1, 1), -5, np.int8), 2, padding="SAME") == -5


def test_conv2d_under_vmap_and_to_second_order(x64):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, 2, 4, 4, 2)), rng.normal(size=(2, 3, 3, 2, 2))
    ours = functools.partial(jt.conv2d, stride=2, padding="SAME")
    stock = functools.partial(
        lax.conv_general_dilated, window_strides=(2, 2), padding="SAME", dimension_numbers=NHWC
    )
    assert_close(
        with_gradient(jax.vmap(ours), x, weight), with_gradient(jax.vmap(stock), x, weight)
    )
    check_grads(ours, (x[0], weight[0]), 2)
    assert ours(x[0].astype(jnp.bfloat16), weight[0], np.ones(2)).dtype == jnp.bfloat16


@pytest.mark.parametrize("runner", ["pmap", "checked", "explicit"])
def test_conv2d_on_devices(x64, runner):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(4, 6, 6, 2)), rng.normal(size=(3, 3, 2, 2))

    def gradient(convolve):
        def fn(weight, x, axis):
            total = lambda w: jnp.sin(jt.max_pool(convolve(convolve(x, w), w), 2)).sum()  # noqa: E731
            return jax.grad(lambda w: lax.psum(total(w), axis) if axis else total(w))(weight)

        return lambda w, x, axis: (
            lax.pmean(fn(w, x, axis), axis) if runner == "pmap" and axis else fn(w, x, axis)
        )

    stock = functools.partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="VALID", dimension_numbers=NHWC
    )
    assert_close(
        spread(runner, 4, gradient(jt.conv2d), weight, x), jax.jit(gradient(stock))(weight, x, None)
    )


def convolution_layouts(jitted, *args):
    return set(re.findall(r"dim_labels=([\w>-]+)", jitted.lower(*args).compile().as_text()))


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.every_jax
def test_gradients_inside_a_loop_have_the_layout_of_the_fast_kernel(kernel):
    def total(weight, x):
        return jt.conv2d(jt.conv2d(x, weight, padding="SAME"), weight, padding="SAME").var()

    looped = jax.jit(lambda w, xs: lax.map(lambda x: jax.grad(total)(w, x), xs))
    layouts = convolution_layouts(
        looped, jnp.ones((kernel, kernel, 4, 4)), jnp.ones((2, 2, 8, 8, 4))
    )
    assert layouts == {"b01f_01io->b01f"}


@pytest.mark.parametrize(
    ("spatial", "options"),
    [
        (2, {}),
        (2, {"feature_group_count": 2}),
        (2, {"rhs_dilation": (2, 1)}),
        (2, {"lhs_dilation": (2, 2)}),
        (1, {}),
        (3, {}),
    ],
)
@pytest.mark.every_jax
def test_a_models_own_convolutions_are_rewritten_and_right(x64, spatial, options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 4, *[9] * spatial))
    weight = rng.normal(size=(4, 4 // options.get("feature_group_count", 1), *[3] * spatial))

    @jax.checkpoint
    def values(weight, x):
        for stride in (1, 2):
            x = jnp.sin(
                lax.conv_general_dilated(
                    x, weight, (stride,) * spatial, [(1, 0)] * spatial, **options
                )
            )
        return x

    ours = jax.jit(
        lambda w, x: (
            jt.accumulate_grads(
                lambda w, s, b: values(w, b.data), w, None, x, micro_batches=2
            ).grads
        )
    )
    assert_close(ours(weight, x), jax.jit(jax.grad(lambda w: values(w, x).mean()))(weight))
    if "feature_group_count" not in options:
        axes = "012"[:spatial]
        assert convolution_layouts(ours, weight, x) == {f"b{axes}f_{axes}io->b{axes}f"}


@pytest.mark.every_jax
@pytest.mark.parametrize("examples", [8, 17])
def test_a_weights_gradient_is_a_product_with_a_slab_of_patches(examples, x64):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(examples, 32, 32, 16)), rng.normal(size=(3, 3, 16, 16))
    stock = functools.partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=NHWC
    )
    ours, stock = (
        jax.jit(lambda w, x, f=f: jax.vjp(lambda w: f(x, w), w)[1](jnp.sin(x))[0])
        for f in (functools.partial(jt.conv2d, padding="SAME"), stock)
    )
    assert_close(ours(weight, x), stock(weight, x))
    assert not convolution_layouts(ours, weight, x)
    assert temporary_bytes(ours, weight, x) < 7 * x.nbytes  # All patches alone would take 9.


@pytest.mark.parametrize(
    ("options", "slabs"),
    [({"micro_batches": 1}, True), ({"memory": 2**32}, True), ({"micro_batches": 2}, False)],
)
def test_memory_goes_to_patches_only_where_there_is_room(options, slabs):
    def loss(weight, x):
        return jnp.sin(jt.conv2d(x, weight, padding="SAME")).sum()

    cut = jax.jit(jt.microbatch(jax.grad(loss), **options))
    text = cut.lower(jnp.ones((3, 3, 16, 16)), jnp.ones((32, 32, 32, 16))).as_text()
    assert ("dot_general" in text) == slabs


@pytest.mark.every_jax
def test_sharded_images_are_not_gathered_for_their_slabs():
    x = jax.device_put(jnp.ones((16, 64, 64, 8)), jax.NamedSharding(mesh_of(4), jax.P("data")))
    gradient = jax.jit(jax.grad(lambda w, x: jnp.sin(jt.conv2d(x, w, padding="SAME")).sum()))
    found = collectives(gradient.lower(jnp.ones((3, 3, 8, 8)), x).compile())
    assert [kind for kind, _, _ in found] == ["all-reduce"]


@pytest.mark.every_jax
def test_accelerators_get_the_stock_convolution():
    gradient = jax.jit(jax.grad(lambda w, x: jt.conv2d(x, w, layout="NCHW").var()))
    traced = gradient.trace(jnp.ones((4, 4, 3, 3)), jnp.ones((2, 4, 8, 8)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.convolution") == 2
    assert "optimization_barrier" not in text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jt.conv2d(x, np.ones((3, 3, 5, 1))), "I=2; check layout"),
        (lambda x: jt.conv2d(x, np.ones((1, 1, 2, 3)), np.ones(2)), r"bias has shape \(2,\)"),
        (lambda x: jt.conv2d(x, np.ones((5, 5, 2, 1))), "does not fit"),
        (lambda x: jt.max_pool(x, 2, layout="nhwc"), "layout must be"),
        (lambda x: jt.max_pool(x, 2, padding=2), "nothing but padding"),
        (lambda x: jt.im2col(x[0], 2), "four axes"),
        (lambda x: jt.im2col(x, 2, stride=0), "stride must be at least 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 4, 4, 2)))
