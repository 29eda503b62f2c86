"""A budget computes the layers of a Python loop again, where no cut would help."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from jtrain._src.microbatch.control import partition
from jtrain._src.microbatch.schedule import Scheduler
from tests.microbatch.test_trees import KEY, fitted, normal
from tests.support import assert_close, mesh_of, temporary_bytes

pytestmark = pytest.mark.usefixtures("broadcasting")


def chain(layer, depth=24, wrap=lambda run: run):
    """Layers that mix all rows and all columns, so that every cut meets a join in each."""

    def run(weights, x):
        for index in range(depth):
            x = x + layer(weights[0] @ x @ weights[1], index) / 4
        return x

    def loss(weights, x):
        return (wrap(run)(weights, x[0]) ** 2).mean()

    return loss, ([normal(64, 64), normal(64, 64).T], 8 * normal(1, 64, 64))


def smooth(x, _):
    return jnp.tanh(x)


@pytest.mark.every_jax
def test_half_the_memory_takes_a_quarter_more_work(x64):
    loss, args = chain(smooth)
    plan = fitted(jax.value_and_grad(loss), args, 2)
    assert plan.work <= 1.25 and "values computed again" in str(plan)


def test_random_numbers_decisions_and_effects_are_the_whole_functions(x64):
    seen = []

    def layer(x, index):
        jax.debug.callback(lambda _: seen.append(index), x[0, 0], ordered=True)
        kept = jax.random.bernoulli(jax.random.fold_in(KEY, index), 0.8, x.shape)
        return jnp.sin(x) * kept * (x > 0.3) + x.max(0) / 8

    loss, args = chain(layer, 12)
    assert "values computed again" in str(fitted(jax.grad(loss), args, 1.6))
    jax.effects_barrier()
    assert seen == 2 * list(range(12))


def test_a_checkpoint_in_the_wrong_place_costs_no_memory(x64):
    plain, args = chain(smooth)
    budget = temporary_bytes(jax.jit(jax.grad(plain)), *args) // 3
    cut = jax.jit(jt.microbatch(jax.grad(chain(smooth, wrap=jax.checkpoint)[0]), memory=budget))
    assert temporary_bytes(cut, *args) <= budget
    assert_close(cut(*args), jax.grad(plain)(*args))


@pytest.mark.parametrize(("rows", "explicit"), [(2, False), (1, True)])
def test_on_a_mesh(x64, rows, explicit):
    one, (weights, x) = chain(smooth, 16)
    xs, mesh, sgd = np.concatenate([x, x / 2])[:rows], mesh_of(2, explicit), optax.sgd(1)

    def loss(weights, xs):
        return jax.vmap(lambda x: one(weights, x[None]))(xs).mean()

    step = jt.make_train_step(lambda w, _, b: loss(w, b.data), sgd, mesh=mesh, memory=2**20)
    state = jt.train_init(weights, None, sgd, mesh=mesh)
    assert "values computed again" in str(step.plan(state, xs))
    wanted = jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, xs))
    assert_close(step(state, xs)[0].params, wanted)


def test_loops_over_positions_run_again_too(x64):
    def loss(weights, x):
        for w in weights:
            q, k, v = (jnp.tanh(x @ own) for own in w)
            x = x + jax.nn.softmax(q @ k.mT) @ v
        return (x**2).mean()

    weights = [[np.roll(normal(16, 16), i + j) for j in range(3)] for i in range(8)]
    cut, x = jt.microbatch(jax.grad(loss), memory=2**19), normal(1, 256, 16)
    assert all(words in str(cut.plan(weights, x)) for words in ("computed again", "pieces along"))
    assert_close(cut(weights, x), jax.jit(jax.grad(loss))(weights, x))


@pytest.mark.parametrize("dense", [False, True])
def test_convolutions_with_norms_and_dropout(x64, dense):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(6):
                h = nn.Conv(8, (3, 3), param_dtype=float)(nn.relu(nn.LayerNorm()(x)))
                h = nn.Dropout(0.1, deterministic=False)(h)
                x = jnp.concatenate([x, h], -1) if dense else x + h
            return (x**2).mean()

    image = normal(1, 48, 48, 8)
    params = jax.tree.map(lambda x: normal(*x.shape), jax.eval_shape(Net().init, KEY, image))
    fitted(jax.grad(lambda *args: Net().apply(*args, rngs=KEY)), (params, image), 2)


@pytest.mark.every_jax
def test_convolutions_with_channels_first(x64):
    def loss(weights, x):
        for w in weights:
            x += jax.nn.gelu(jax.lax.conv(x, w, (1, 1), "SAME")) / 8
        return (x**2).mean()

    fitted(jax.grad(loss), ([normal(8, 8, 3, 3) / 4] * 16, normal(1, 8, 48, 48)), 2.5)


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def block(x, channels):
            for _ in range(2):
                x = nn.relu(nn.Conv(channels, (3, 3))(x))
            return x

        skips = []
        for channels in (32, 64, 128):
            skips.append(x := block(x, channels))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = block(x, 256)
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return (nn.Conv(2, (1, 1))(x) ** 2).mean()


def test_a_u_net_on_one_image_fits_half_its_memory_on_an_h100():
    card = jax.sharding.SingleDeviceSharding(jt.compile_only_devices("h100")[0])
    image = jax.ShapeDtypeStruct((1, 1024, 1024, 3), np.float32)
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card),
        (jax.eval_shape(UNet().init, KEY, image), image),
    )
    gradient = jax.grad(UNet().apply)
    budget = temporary_bytes(jax.jit(gradient), *args) // 2
    assert jt.microbatch(gradient, memory=budget).plan(*args).memory <= budget


def unrolled(steps):
    def fn(rate, u):
        for _ in range(steps):
            u += rate * jnp.sin(jnp.roll(u, (1, 1), (0, 1)) - u)
        return u.var()

    return jax.grad(fn), [jax.ShapeDtypeStruct((256, 256), jnp.float32)] * 2


def test_no_pass_runs_a_long_chain_of_cheap_operations_from_its_start():
    def operations(steps):
        fn, args = unrolled(steps)
        scheduler = Scheduler(partition(jax.make_jaxpr(fn)(*args), [None, 0], 2**16, 16))
        return sum(len(loop.nodes) for loop in scheduler.schedule(np.inf).loops)

    assert operations(60) < 3 * operations(30)
