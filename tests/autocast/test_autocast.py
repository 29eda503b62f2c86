"""Which operations `autocast` narrows, and which values keep their digits."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import jtrain as jt
from benchmarks.precision import ConvNet, Transformer, gradients, loss_of, on_an_h100, variables_of
from jtrain._src.core.jaxprs import equations
from jtrain.integrations import nnx as jnnx
from tests.support import assert_close, assert_same, mesh_of, temporary_bytes

pytestmark = pytest.mark.usefixtures("broadcasting")
narrow = functools.partial(jt.autocast, dtype=jnp.bfloat16)
YEARS = np.float32([2001, 2002, 2003, 2004])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def operands(fn, *args):
    """Returns the dtypes that the products of a function take."""
    found = equations(jax.make_jaxpr(fn)(*args).jaxpr)
    products = {"dot_general", "conv_general_dilated", "jtrain_conv"}
    return {aval.dtype.name for name, avals, _ in found if name in products for aval in avals}


def error(got, want):
    got, want = (np.concatenate(list(map(np.ravel, jax.tree.leaves(x)))) for x in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def layer(w, h):
    return jnp.tanh(h @ w)


def named(w, h):
    return checkpoint_name(jax.nn.gelu(h @ w), "hidden") @ w


def saving(fn):
    return jax.checkpoint(fn, policy=jax.checkpoint_policies.save_only_these_names("hidden"))


@jax.custom_jvp
def with_jvp(w, h):
    return h @ w


with_jvp.defjvp(lambda x, dx: (with_jvp(*x), dx[1] @ x[0] + x[1] @ dx[0]))


@jax.custom_vjp
def with_vjp(w, h):
    return h @ w


with_vjp.defvjp(lambda w, h: (h @ w, (w, h)), lambda x, g: (x[1].T @ g, g @ x[0].T))


@jax.custom_jvp
def product_in_rule(h):
    return 2 * h


product_in_rule.defjvp(lambda x, dx: (2 * x[0], dx[0] @ (2 * jnp.eye(8))))
PLACES = {
    "jit": jax.jit(layer),
    "scan": lambda w, h: lax.scan(lambda h, _: (layer(w, h), h.sum()), h, length=3)[0],
    "cond": lambda w, h: lax.cond(h[0, 0] < 9, layer, lambda w, h: h @ w.T, w, h),
    "checkpoint": jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable),
    "a checkpoint that saves a name": saving(named),
    "such a checkpoint around autocast": saving(narrow(named)),
    "a checkpoint that saves all": jax.checkpoint(
        jax.jit(lambda w, h: layer(w, h) @ w), policy=jax.checkpoint_policies.everything_saveable
    ),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "a rule alone": lambda w, h: layer(w, product_in_rule(h @ w)),
    "relu": lambda w, h: jax.nn.relu(h @ w + 1) @ w,
    "vmap": lambda w, h: jax.vmap(layer, (None, 0))(w, h),
    "microbatch": jt.microbatch(layer, micro_batches=2, in_axes=(None, 0)),
    "shard_map": jax.shard_map(
        lambda w, h: layer(w, layer(w, h)),
        mesh=mesh_of(2),
        in_specs=(P(), P("data")),
        out_specs=P("data"),
    ),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("place", PLACES)
def test_products_are_narrow_wherever_they_and_the_gradient_stand(place):
    def loss(w, h):
        return (PLACES[place](w, layer(w, h)) ** 2).sum()

    args = normal(8, 8) / 3, normal(4, 8)
    orders = jax.grad(narrow(loss), (0, 1)), narrow(jax.grad(loss, (0, 1)))
    assert [operands(fn, *args) for fn in orders] == [{"bfloat16"}] * 2
    want, *got = jax.jit(lambda *x: [fn(*x) for fn in (jax.grad(loss, (0, 1)), *orders)])(*args)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(got)} == {"float32"}
    assert all(0 < error(own, want) < 0.02 for own in got)


@pytest.mark.every_jax
def test_a_while_loop_forward_mode_and_second_derivatives():
    def loop(w, h):
        going = lambda carry: (carry[0] < 2) & ((carry[1] @ w).sum() < 99)  # noqa: E731
        return lax.while_loop(going, lambda c: (c[0] + 1, layer(w, layer(w, c[1]))), (0, h))[1]

    def curvature(fn):
        return jax.grad(lambda w, h: (jax.grad(lambda h: fn(w, h).sum())(h) ** 2).sum())

    args = normal(8, 8) / 3, normal(4, 8)
    for derive, fn in [(jax.jacfwd, loop), (curvature, lambda w, h: layer(w, h) @ w)]:
        assert operands(derive(narrow(fn)), *args) == {"bfloat16"}
        assert error(jax.jit(derive(narrow(fn)))(*args), jax.jit(derive(fn))(*args)) < 0.03


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_years_and_stored_log_probabilities_are_right(dtype):
    def loss_fn(params, state, batch, shift):
        x, year, stored = batch.data
        ratio = jnp.exp(x @ params["logp"] + shift - stored)
        in_bias, in_product = x[:, 1:] @ params["w"][1:] + state, x @ params["w"]
        return jt.Loss((in_bias - year) ** 2 + (in_product - year) ** 2, None, state, ratio)

    x = np.float32([[1, k, 0] for k in (1, 2, 3, 4)])
    params = {"w": np.float32([2000, 1, 0]), "logp": np.float32([-100, -0.25, 0])}
    args = params, 2000.0, (x, YEARS, x @ params["logp"] - 0.01), -0.01
    got = jt.accumulate_grads(loss_fn, *args, micro_batches=2, compute_dtype=dtype)
    assert (got.loss, got.metrics) == (0, pytest.approx(1, 1e-4))


EYE, POSITIONS = np.eye(4, dtype="f"), np.arange(4001.0, 4005, dtype="f")
KEEPING = {
    "a rotary angle": lambda: jnp.sign(jnp.sin(jnp.einsum("i,j->ij", POSITIONS, YEARS))) @ EYE,
    "an angle from a column and a row": lambda: jnp.cos(jnp.matmul(POSITIONS[:, None], EYE[:1])),
    "a norm": lambda: jnp.vdot(YEARS, YEARS) + jnp.einsum("i,i", YEARS, POSITIONS),
    "a stream": lambda: lax.fori_loop(0, 3, lambda _, h: h + jnp.sign(h @ EYE), jnp.array(YEARS)),
    "an operand's other use": lambda: (h := jnp.dot(EYE, EYE) + YEARS) + 0 * (h @ EYE),
    "a hidden shift": lambda: (jnp.dot(EYE, EYE) + YEARS - 2000) @ EYE,
    "a large mask": lambda: jnp.where(EYE > 0, jnp.dot(EYE, EYE), -1e30).max(0) @ EYE,
    "a long sum": lambda: (jnp.ones((1001, 4)) @ EYE).sum(0) - 1000 + jnp.zeros(4) @ EYE,
    "the highest precision": lambda: jnp.dot(YEARS, EYE, precision="highest"),
    "an inner autocast": lambda: jt.autocast(jnp.dot, jnp.float32)(YEARS, EYE),
    "a solver": lambda: jnp.linalg.solve(EYE, YEARS),
    "integers": lambda: jnp.dot(YEARS.astype("i"), EYE.astype("i")),
}


@pytest.mark.parametrize("case", KEEPING)
def test_a_value_keeps_its_digits(case):
    assert_close(jax.jit(narrow(KEEPING[case]))(), jax.jit(KEEPING[case])(), 1e-6)


def test_the_last_product_may_be_transposed():
    x = np.ones((64, 64), "f")
    assert_same(jax.jit(narrow(lambda x, y: jnp.einsum("ik,kj->ij", x, y).T))(x, x), 64 * x)


def test_a_default_precision_does_not_turn_it_off():
    with jax.default_matmul_precision("highest"):
        assert_same(narrow(jnp.dot)(YEARS, EYE), np.full(4, 2000))


def test_a_weight_that_a_loop_reads_often_sums_its_gradient_wide():
    def loss(w):
        return lax.scan(lambda total, x: (total + (x @ w).sum(), None), 0.0, jnp.ones((999, 4)))[0]

    assert_same(jax.grad(narrow(loss))(EYE), np.full((4, 4), 999))


def test_arguments_and_results_need_not_be_arrays():
    def fn(model, x, count, *, name):
        return {name: [jax.vmap(model)(x[:count]), model.activation, count, x]}

    model, x = eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0)), jnp.asarray(EYE)
    got, want = (f(model, x, 2, name="y")["y"] for f in (narrow(fn), fn))
    assert 0 < error(got[0], want[0]) < 0.02
    assert all(a is b for a, b in zip(got[1:], want[1:], strict=True))
    assert_same(narrow(lambda a, b: a @ b)(YEARS, EYE), np.full(4, 2000))
    for args, message in [((fn, "int8"), "float type"), ((jnp.ones(1), "f2"), "a function")]:
        with pytest.raises(TypeError, match=message):
            jt.autocast(*args)


def network():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers, nnx.gelu, nnx.Linear(8, 2, rngs=rngs))


def test_an_nnx_module_moves_as_in_a_plain_call():
    def loss(model, x):
        return (model(x) ** 2).mean()

    ours, plain, x = network(), network(), normal(16, 4)
    steps = nnx.jit(nnx.grad(narrow(loss))), nnx.jit(nnx.grad(loss))
    for _ in range(2):
        assert error(steps[0](ours, x), steps[1](plain, x)) < 0.03
    assert error(*(nnx.state(model, nnx.BatchStat) for model in (ours, plain))) < 1e-3


@pytest.mark.every_jax
@pytest.mark.parametrize("explicit", [False, True])
def test_the_step_in_pieces_on_a_mesh(explicit):
    model, mesh, sgd = network(), mesh_of(2, explicit), optax.sgd(1.0)
    loss_fn, params, state = jnnx.split(model, lambda model, batch: model(batch.data) ** 2)
    want = jt.accumulate_grads(loss_fn, params, state, normal(16, 4))
    step = jt.make_train_step(loss_fn, sgd, micro_batches=2, mesh=mesh, compute_dtype="bfloat16")
    got, _ = step(jt.train_init(params, state, sgd, mesh=mesh), normal(16, 4))
    assert 0 < error(jax.tree.map(np.subtract, params, got.params), want.grads) < 0.02


IDS = np.random.default_rng(0).integers(64, size=(8, 16))
IMAGES, LABELS = normal(32, 8, 8, 3) + np.arange(32)[:, None, None, None] % 2, np.arange(32) % 2
STOCK = {
    "transformer": (Transformer(depth=1), IDS, IDS[::-1]),
    "conv net": (ConvNet(depth=1, residual=True), IMAGES, LABELS),
}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_model_is_narrow_and_near_float32_within_a_budget(name):
    model, *batch = STOCK[name]
    args = *jax.jit(functools.partial(variables_of, model))(batch[0]), *batch
    plain, ours = (jax.grad(fn, has_aux=True) for fn in (loss_of(model), narrow(loss_of(model))))
    assert operands(ours, *args) == {"bfloat16"}
    cut = functools.partial(jt.microbatch, ours, in_axes=(None, None, 0, 0))
    fitted = cut(memory=int(0.7 * cut(micro_batches=1).plan(*args).whole_memory))
    want = jax.jit(plain)(*args)[0]
    assert all(error(jax.jit(fn)(*args)[0], want) < 0.03 for fn in (ours, fitted))


@pytest.mark.parametrize(
    "model",
    [
        Transformer(width=512, depth=1, activation=nnx.relu),
        ConvNet(width=64, depth=1, residual=True),
    ],
    ids=STOCK,
)
def test_an_h100_holds_what_it_does_for_a_model_that_is_narrow_by_hand(model):
    by_hand, ours = (temporary_bytes(fn, *on_an_h100(model)) for fn in gradients(model)[1:])
    assert ours < 1.2 * by_hand


@pytest.mark.every_jax
def test_the_backward_pass_keeps_the_narrow_result_of_a_relu():
    loss = narrow(lambda v, w, x: (jax.nn.relu(x @ v + 1) @ w).sum())
    _, backward = jax.vjp(loss, normal(4, 9), normal(9, 4), normal(16, 4))
    kept = [x for x in jax.tree.leaves(backward) if x.shape == (16, 9) and x.dtype != bool]
    assert [(x.dtype.name, float(x.min())) for x in kept if x.any()] == [("bfloat16", 0)]


@pytest.mark.parametrize("values", [jax.nn.relu, lambda x: jnp.maximum(x, 0)])
def test_a_relu_with_a_rule_of_its_own_keeps_it(values):
    relu = jax.custom_jvp(values)
    relu.defjvps(lambda tangent, *_: tangent)
    grad = jax.grad(narrow(lambda x: (relu(x @ EYE) @ EYE).sum()))
    assert_same(grad(-EYE), np.ones((4, 4)))
