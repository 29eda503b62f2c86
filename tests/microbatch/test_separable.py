"""`separable`, against the same function in plain JAX, and the warnings about a lost saving."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jtrain as jt
from tests.microbatch.forced import in_pieces
from tests.microbatch.foreign import normal
from tests.support import assert_close, mesh_of, temporary_bytes

pytestmark = pytest.mark.usefixtures("x64", "broadcasting")
Shape = jax.ShapeDtypeStruct
W, X = normal(3, 4), normal(10, 3, seed=1)


def plain(w, x):
    return jnp.tanh(x @ w)


def opaque(seen):
    """The same layer in NumPy, forward and backward. It notes how many rows it is given."""

    def forward(w, x):
        seen.append(x.shape[-2])
        assert np.isfinite(x).all()
        return np.tanh(np.asarray(x) @ np.asarray(w))

    def backward(w, x, dy):
        dz = np.asarray(dy) * (1 - forward(w, x) ** 2)
        return np.asarray(x).T @ dz, dz @ np.asarray(w).T

    @jax.custom_vjp
    def layer(w, x):
        like = Shape((len(x), w.shape[1]), x.dtype)
        return jax.pure_callback(forward, like, w, x, vmap_method="sequential")

    layer.defvjp(
        lambda *args: (layer(*args), args),
        lambda args, dy: jax.pure_callback(backward, args, *args, dy, vmap_method="sequential"),
    )
    return layer


def declared(layer):
    return jt.separable(layer, (None, 0))


def closing(layer):
    return lambda w, x: jt.separable(lambda x: layer(2 * w / 2, x))(x)


def gradient(loss):
    return jax.value_and_grad(loss, (0, 1))


def scanned(layer):
    step = jax.checkpoint(lambda x, w: (layer(w, x)[:, :3], None))
    return gradient(lambda w, x: lax.scan(step, x, jnp.stack([w, -w]))[0].sum())


USES = {
    "a gradient": lambda f: gradient(lambda w, x: f(w, x).var()),
    "jit": lambda f: gradient(lambda w, x: jax.jit(f)(w, x).var()),
    "an ensemble": lambda f: gradient(
        lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, 2 * w]), x).var()
    ),
    "a checkpoint in a scan": scanned,
    "rows that were sliced away": lambda f: gradient(
        lambda w, x: f(w, (x + np.where(np.arange(10) < 4, np.inf, 0)[:, None])[4:]).sum()
    ),
}


@pytest.mark.parametrize(
    ("use", "wrap"),
    [
        *((use, declared) for use in USES),
        pytest.param("a gradient", closing, marks=pytest.mark.every_jax),
        ("an ensemble", closing),
    ],
)
def test_foreign_code_is_called_on_pieces_forward_and_backward(use, wrap):
    seen = []
    got = in_pieces(USES[use](wrap(opaque(seen))), 3, W, X)
    assert_close(got, jax.jit(USES[use](plain))(W, X))
    assert 0 < max(seen) <= 4


def test_devices_without_rows_call_nothing():
    fn = USES["a gradient"](declared(opaque([])))
    assert_close(in_pieces(fn, 2, W, X[:5], mesh=mesh_of(4)), USES["a gradient"](plain)(W, X[:5]))


@pytest.mark.parametrize("runner", ["auto", "explicit", "shard_map"])
def test_a_function_that_closes_over_weights_is_cut_on_each_device(runner):
    def looped(w, x):
        step = jax.checkpoint(lambda h, _: (lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, h), None))
        return lax.scan(step, plain(w, x), length=2)[0]

    def total(layer, reduce=lambda x: x):
        return jax.value_and_grad(lambda w, x: reduce(layer(w, x).sum()))

    mesh, specs = mesh_of(2, runner == "explicit"), (jax.P(), jax.P("data"))
    args = normal(3, 64), normal(100, 3)
    if runner == "shard_map":
        own = total(closing(looped), lambda x: lax.psum(x, "data"))
        cut = jax.shard_map(
            jt.microbatch(own, micro_batches=3), mesh=mesh, in_specs=specs, out_specs=jax.P()
        )
    else:
        cut = jt.microbatch(total(closing(looped)), micro_batches=3, mesh=mesh)
    with jax.set_mesh(mesh):
        got = jax.jit(cut)(*jax.device_put(args, specs))
    assert_close(got, total(looped)(*args))


def test_autocast_narrows_the_products_inside():
    def narrow(layer):
        return jt.autocast(lambda w, x: layer(w, x).sum(1), jnp.bfloat16)

    w, x = W.astype("f4"), X.astype("f4")
    rounded = (a.astype(jnp.bfloat16).astype(float) for a in (w, x))
    want = plain(*rounded).sum(1)
    assert_close(jax.jit(narrow(declared(plain)))(w, x), want, 1e-5)
    assert_close(in_pieces(narrow(declared(plain)), 3, w, x), want, 1e-5)


def test_a_mapped_axis_is_cut_too_and_second_derivatives_are_right():
    def penalty(f):
        slopes = jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum(), 1)
        return gradient(lambda w, x: jnp.square(slopes(w, x)).sum())

    x = normal(5, 2, 3)
    assert_close(in_pieces(penalty(declared(plain)), 2, W, x), jax.jit(penalty(plain))(W, x))


@pytest.mark.every_jax
def test_it_saves_what_is_inside_with_the_gradient_taken_outside():
    def loss(w, x):
        return declared(lambda w, x: plain(w.T, plain(w, x)))(w, x).var()

    args = normal(3, 256) / 16, normal(512, 3)
    cut, whole = jax.jit(jax.grad(jt.microbatch(loss, micro_batches=8))), jax.jit(jax.grad(loss))
    assert temporary_bytes(cut, *args) < temporary_bytes(whole, *args) / 4
    assert_close(cut(*args), jax.grad(lambda w, x: plain(w.T, plain(w, x)).var())(*args))


def test_outside_of_microbatch_it_is_the_function():
    def fn(p, x, act, *, shift):
        return {"y": act(p["w"].T @ x + shift), "norm": jnp.sum(p["w"] ** 2), "top": x.argmax(0)}

    def loss(f, w, x):
        out = f({"w": w}, x.T, jnp.sin, shift=x[:, 0])
        return (out["y"] * out["top"]).sum() * out["norm"]

    same = jt.separable(fn, ({"w": None}, -1, None), {"y": 1, "norm": None, "top": 0})
    want = jax.value_and_grad(loss, 1)(fn, W, X)
    assert_close(jax.value_and_grad(loss, 1)(same, W, X), want)
    assert_close(jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)(same, W, X), want)
    assert_close(in_pieces(lambda w, x: jax.value_and_grad(loss, 1)(same, w, x), 3, W, X), want)


def test_a_function_that_has_changed_since_its_call_runs_as_it_was_called():
    def fn(x):
        for scale in (2.0, 3.0):
            x = jt.separable(lambda x: jnp.sin(scale * x))(x)  # noqa: B023
        return x

    assert_close(in_pieces(fn, 3, X), np.sin(3 * np.sin(2 * X)))


def test_a_step_follows_masked_rows_through_it():
    def trained(layer, batch):
        optimizer = optax.sgd(1.0)
        step = jt.make_train_step(
            lambda w, _, b: layer(w, b.data).sum(1), optimizer, micro_batches=2
        )
        return step(jt.train_init(jnp.array(W), None, optimizer), batch)[0].params

    got = trained(declared(opaque([])), jt.Batch(X, np.arange(10) < 7))
    assert_close(got, W - jax.grad(lambda w: plain(w, X[:7]).sum(1).mean())(W))


MISTAKES = {
    "a total": (lambda x: x.sum(), {}, "names axis 0 of results"),
    "a total of rows": (lambda x: x.sum(0), {}, "took 10 slices, but results has shape"),
    "pairs": (lambda x: x @ x.T, {}, "on a piece, its results must have shapes"),
    "a fixed length": (lambda x: jnp.ones(10) * x.sum(), {}, "on a piece"),
    "no such axis": (jnp.sin, {"in_axes": 2}, r"names axis 2 of args\[0\]"),
    "too many axes": (jnp.sin, {"in_axes": (0, 0)}, "must be a prefix"),
    "no axis": (jnp.sin, {"in_axes": None}, "names no axis"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_shapes_that_contradict_the_declaration_are_refused(name):
    fn, options, message = MISTAKES[name]
    with pytest.raises(ValueError, match=message):
        in_pieces(jt.separable(fn, **options), 2, X)


def centring(w, x):
    hidden = lax.stop_gradient(plain(w, x))
    hidden = lax.while_loop(lambda h: h.var() > 0.01, lambda h: (h - h.mean(0)) / 2, hidden)
    return plain(w.T, hidden).sum()


def permuted(w, x):
    hidden = plain(w, x)
    return (hidden[jnp.argsort(x[:, 0])] * hidden).sum()


LOSSES = {
    "a callback": (
        lambda w, x: opaque([])(w, x).var(),
        r"pure_callback of .*test_separable.py:\d+ .* runs whole.*jtrain.separable",
    ),
    "a loop with a join": (centring, r"while of .*\(centring\) couples the examples at each step"),
    "another generator": (
        lambda w, x: (
            plain(w, x) * jax.random.normal(jax.random.key(0, impl="rbg"), (4096, 64))
        ).var(),
        "random_bits of .* runs whole.* default generator",
    ),
    "rows that the data chooses": (
        permuted,
        r"the result of tanh .* is needed whole by gather .*permuted",
    ),
    "the wrong axes": (
        lambda w, x: plain(w, jnp.ones((4096, 3))).cumsum(0).var() * x[0, 0],
        "the pieces do not reach .* Check that in_axes",
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_lost_saving_warns_and_names_its_cause(name):
    loss, message = LOSSES[name]
    cut = jt.microbatch(jax.grad(loss), micro_batches=8)
    with pytest.warns(UserWarning, match=message):
        plan = cut.plan(Shape((3, 64), float), Shape((4096, 3), float))
    assert bool(re.search("jtrain.separable", str(plan))) == (name == "a callback")
