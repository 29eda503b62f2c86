import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jtrain as jt
from tests.support import assert_close, assert_same, plain_batchnorm, spread

train = functools.partial(jt.batchnorm_apply, training=True)


def layer(channels, dtype=float):
    gamma, beta, mean, var = np.random.default_rng(1).uniform(0.5, 2, (4, channels)).astype(dtype)
    return jt.BatchNormParams(gamma, beta), jt.BatchNormState(mean, var)


@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=4),
    st.sampled_from([(jnp.float16, 2e-3), (jnp.bfloat16, 1e-2), (jnp.float32, 2e-5)]),
    st.sampled_from([None, 1, 2, 3]),
    st.data(),
)
def test_shapes_masks_dtypes_and_groups_match_float64(shape, precision, group_size, data):
    (dtype, tolerance), rng = precision, np.random.default_rng(0)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    mask = rng.random(shape[: data.draw(st.integers(1, len(shape) - 1))]) < 0.7
    mask.flat[0] = True
    x = np.asarray(jnp.asarray(300 + 50 * rng.normal(size=shape), dtype))
    dirty = np.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, dtype(np.nan))
    params, state = layer(shape[-1], np.float32)
    run = jax.jit(functools.partial(train, axis=axis, group_size=group_size))
    y, new = run(params, state, np.moveaxis(dirty, -1, axis), mask=mask)
    assert (y.dtype, new.var.dtype) == (dtype, jnp.float32)
    with jax.enable_x64():
        groups = np.arange(len(x)) // (group_size or len(x))
        want = plain_batchnorm(params, state, x.astype(float), mask, groups)
    assert_close(np.moveaxis(y, axis, -1), want[0], tolerance)
    assert_close(new, want[1], 2e-5)


@pytest.mark.parametrize("kind", ["offset", "outlier first", "huge", "step", "tiny", "constant"])
@pytest.mark.parametrize("shape", [(-1, 1), (1, -1, 1)])
def test_the_variance_never_cancels_or_overflows(kind, shape):
    x = np.random.default_rng(0).normal(size=(100_000, 1))
    x = (
        {
            "offset": x + 1e6,
            "outlier first": np.concatenate([[[1e7]], x]),
            "huge": x * 1e18,
            "step": x + 1e4 * (np.arange(len(x)) < len(x) // 16)[:, None],
            "tiny": x * 1e-10,
            "constant": 0 * x + 123456.7,
        }[kind]
        .astype(np.float32)
        .reshape(shape)
    )
    y, _, (_, var) = train(*jt.batchnorm_init(1), x, output_mean_var=True)
    x = x.astype(float)
    np.testing.assert_allclose(var, x.var(), rtol=1e-5, atol=1e-8 * (kind == "constant"))
    assert_close(y, (x - x.mean()) / np.sqrt(x.var() + 1e-5), 2e-5)


def test_counts_past_two_to_the_24():
    x = (jnp.arange(2**25) % 2).astype(jnp.bfloat16).reshape(-1, 1)
    _, _, used = jax.jit(functools.partial(train, output_mean_var=True))(
        *jt.batchnorm_init(1), x, mask=jnp.ones(2**25, bool)
    )
    assert_close(used, (np.array([0.5]), np.array([0.25])), 1e-6)


@pytest.mark.parametrize("group_size", [None, 3])
def test_derivatives_of_any_order_in_both_modes(x64, group_size):
    params, state = layer(2)
    x, mask = np.random.default_rng(0).normal(size=(5, 2)), np.array([1, 1, 0, 1, 1])
    run = jax.jit(lambda params, x: train(params, state, x, mask=mask, group_size=group_size)[0])
    check_grads(run, (params, x), 2, eps=1e-6)


@pytest.mark.parametrize("runner", ["pmap", "vmap", "checked", "unchecked", "auto", "explicit"])
def test_devices_with_uneven_counts(x64, runner):
    params, state = layer(2)
    x, mask = (
        np.random.default_rng(0).normal(size=(8, 3, 2)),
        np.array([0, 0, 1, 1, 0, 1, 1, 1], bool),
    )

    def fn(params, batch, axis):
        y, new = train(params, state, batch[0], mask=batch[1], axis_name=axis)
        return jax.lax.psum((y**3).sum(), axis) if axis else (y**3).sum(), new

    y, want = plain_batchnorm(params, state, x, mask)
    dirty = np.where(mask[:, None, None], x, np.inf)
    assert_close(spread(runner, 4, fn, params, (dirty, mask)), ((y**3).sum(), want))


@pytest.mark.parametrize("runner", ["jit", "checked", "vmap"])
@pytest.mark.every_jax
def test_arrays_large_enough_to_be_folded(x64, runner):
    (params, state), rng = layer(16), np.random.default_rng(0)
    x, mask = rng.normal(size=(8, 1024, 16)) + np.arange(1024)[:, None], np.arange(8) != 2

    def loss_fn(params, state, batch):
        y, _ = train(params[0], state, batch.data * params[1][None, None], mask=batch.mask)
        return jt.Loss(jnp.sin(y), state=state)

    def fn(params, batch, axis):
        return jt.accumulate_grads(loss_fn, params, state, batch, axis_name=axis).grads

    def plain(params):
        return jnp.sin(plain_batchnorm(params[0], state, x[mask] * params[1][None, None])[0]).mean()

    both = params, np.full(16, 1e-5)
    assert_close(spread(runner, 2, fn, both, jt.Batch(x, mask)), jax.jit(jax.grad(plain))(both))
    if runner == "jit":
        run = jax.jit(lambda params, x: jnp.sin(train(params, state, x, group_size=4)[0]).mean())
        check_grads(run, (params, x), 2, eps=1e-5)


def test_a_gradient_taken_outside_vmap(x64):
    (params, state), x = layer(2), np.random.default_rng(0).normal(size=(6, 2))
    mapped = jax.vmap(lambda x: train(params, state, x, axis_name="i")[0], axis_name="i")
    got = jax.jit(jax.grad(lambda x: (mapped(x.reshape(3, 2, 2)) ** 3).sum()))(x)
    assert_close(
        got, jax.jit(jax.grad(lambda x: (plain_batchnorm(params, state, x)[0] ** 3).sum()))(x)
    )


@pytest.mark.parametrize(
    ("x", "mask"), [(np.zeros((0, 2)), None), (np.full((3, 2), np.nan), np.zeros(3))]
)
@pytest.mark.parametrize("group_size", [None, 2])
def test_nothing_real_keeps_the_state_and_gives_zero_gradients(x, mask, group_size):
    params, state = layer(2, np.float32)

    def total(params, x):
        y, new = train(params, state, x, mask=mask, eps=0, unbiased=True, group_size=group_size)
        return y.sum(), new

    grads, new = jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, x)
    assert_same((grads, new), (jax.tree.map(np.zeros_like, (params, x)), state))


def test_one_example_and_poison_leave_a_finite_state():
    _, new = train(*jt.batchnorm_init(2), jnp.array([[2.0, jnp.inf]]), unbiased=True)
    assert_close(new, jt.BatchNormState(np.array([0.2, 0]), np.array([0.9, 1])), 1e-6)


def test_frozen_layers_mask_too():
    params, state = layer(1, np.float32)
    y, new = jt.batchnorm_apply(
        params, state, jnp.array([[1.0], [jnp.nan]]), training=False, mask=[1, 0]
    )
    first = params.gamma * (1 - state.mean) / np.sqrt(state.var + 1e-5) + params.beta
    assert_close((y, new), (np.array([first, [0]]), state), 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 1}, ValueError, "Did you mean axis=2"),
        ({"axis": 5}, ValueError, "axis=5"),
        ({"mask": np.ones(3, bool)}, ValueError, r"mask has shape \(3,\).*\(4,\) or \(4, 3\)"),
        ({"mask": np.full(4, 0.5)}, ValueError, "Loss"),
        ({"training": jnp.array(True)}, TypeError, "training must be True or False"),
        ({"momentum": 9}, ValueError, "momentum must lie in"),
        ({"group_size": 0}, ValueError, "group_size"),
        ({"axis_name": "nowhere"}, ValueError, "axis_name.*nowhere"),
        ({"x": np.ones((4, 2), int)}, TypeError, "real floats"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        train(*jt.batchnorm_init(2), **{"x": np.ones((4, 3, 2)), **options})


@pytest.mark.parametrize(("axis", "layout"), [(-1, "NHWC"), (0, "NCHW")])
@pytest.mark.parametrize("bias", [None, np.array([1.0, -2, 3])])
def test_folding_gives_the_same_outputs(x64, axis, layout, bias):
    rng, (params, state) = np.random.default_rng(0), layer(3)
    x, weight = rng.normal(size=(2, 3, 3, 3)), rng.normal(size=(3, 3, 3, 3))
    state = state._replace(var=state.var * [1, 1, 1e-310])
    y = jt.conv2d(x, weight, bias, layout=layout)
    want, _ = jt.batchnorm_apply(params, state, y, training=False, axis=layout.index("C"))
    assert_close(
        jt.conv2d(x, *jt.fold_batchnorm(weight, bias, params, state, axis=axis), layout=layout),
        want,
    )
