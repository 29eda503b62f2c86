"""Loops with a join inside, which run in place, and loops whose examples stop one by one."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jtrain as jt
from tests.microbatch.forced import in_pieces
from tests.microbatch.models import normal
from tests.support import assert_close, mesh_of

pytestmark = pytest.mark.usefixtures("x64")


def compared(fn, *args, **options):
    """Checks the results in 8 pieces, and returns the share of the memory that they keep."""
    cut = jt.microbatch(fn, **{"micro_batches": 8} | options)
    cut, whole = (jax.jit(f).lower(*args).compile() for f in (cut, fn))
    assert_close(cut(*args), whole(*args))
    return cut.memory_analysis().temp_size_in_bytes / whole.memory_analysis().temp_size_in_bytes


def normed_layers(activation=jax.nn.relu):
    def layer(h, w):
        z = h @ w
        centred = z - z.mean(0, keepdims=True)
        return h + activation(centred * lax.rsqrt(z.var(0, keepdims=True) + 1e-5)), z.mean(0)

    def loss(weights, x):
        h, means = lax.scan(layer, x, weights)
        return jnp.mean(h**2), means

    return jax.value_and_grad(loss, has_aux=True)


@pytest.mark.every_jax
def test_scanned_layers_with_batch_norm_keep_a_quarter():
    assert compared(normed_layers(), normal(25, 16, 16) / 4, normal(1001, 16)) <= 1 / 4


@pytest.mark.parametrize("explicit", [False, True])
def test_scanned_layers_with_batch_norm_on_a_mesh(explicit):
    mesh, args = mesh_of(2, explicit), (normal(9, 8, 8) / 3, normal(512, 8))
    cut = jt.microbatch(normed_layers(), micro_batches=3, mesh=mesh)
    placed = jax.device_put(
        args, tuple(jax.NamedSharding(mesh, s) for s in (jax.P(), jax.P("data")))
    )
    assert_close(cut(*placed), jax.jit(normed_layers())(*args))
    assert "in scan" in str(cut.plan(*placed))


@pytest.mark.filterwarnings("ignore:microbatch saves little")  # These layers are too narrow.
def test_the_program_does_not_grow_with_the_layers():
    def products(layers):
        cut = jax.jit(jt.microbatch(normed_layers(), micro_batches=8))
        return cut.lower(normal(layers, 8, 8), normal(2048, 8)).as_text().count("dot_general")

    assert 0 < products(100) <= products(9)


def test_layers_that_decide_are_computed_again_with_their_first_decisions():
    fn = normed_layers(lambda z: jnp.tanh(z) * (z > z.mean(1, keepdims=True)))
    args = normal(5, 16, 16) / 4, normal(2048, 16)
    assert "computed again" in str(jt.microbatch(fn, micro_batches=8).plan(*args))
    assert compared(fn, *args) <= 1 / 2


def shrunk(w, x):
    return 0.7 * x * jnp.tanh(jnp.tanh(x @ w) @ w.T)


def is_large(x):
    return jnp.sum(x**2, 1, keepdims=True) > 0.01


def with_history(stop):
    """Returns a function that records each turn of a loop, which `stop` says how to end."""

    def fn(w, x):
        def step(carry):
            turn, x, flags, history = carry
            x, flags = stop.step(w, x, flags)
            return turn + 1, x, flags, history.at[turn].set(jnp.cos(x @ w))

        start = 0, x, stop.start(x), jnp.zeros((20, len(x), w.shape[1]))
        turns, x, _, history = lax.while_loop(
            lambda c: stop.test(*c[1:3]) & (c[0] < 20), step, start
        )
        return turns, x.sum(0), jnp.sin(history).sum()

    return fn


class Carried:
    start = is_large

    def test(x, going):
        return going.any()

    def step(w, x, going):
        x = jnp.where(going, shrunk(w, x), x)
        return x, going & is_large(x)


class Done:
    def start(x):
        return ~is_large(x)

    def test(x, done):
        return ~done.all()

    def step(w, x, done):
        x = jnp.where(done, x, shrunk(w, x))
        return x, done | ~is_large(x)


class Recomputed(Carried):
    def test(x, _):
        return is_large(x).any()

    def step(w, x, unused):
        return jnp.where(is_large(x), shrunk(w, x), x), unused


class NotFrozen(Carried):
    """Stopped examples stay so, but still change."""

    def step(w, x, going):
        return shrunk(w, x), going & is_large(x)


class Restarting(Recomputed):
    """An example that has stopped can start again, so the slowest piece does not set the end."""

    def step(w, x, unused):
        return jnp.where(is_large(x), x / 9, 2 * x), unused


@pytest.mark.parametrize("stop", [Carried, Done, Recomputed, NotFrozen])
def test_the_history_of_examples_that_stop_is_never_whole(stop):
    assert compared(with_history(stop), normal(3, 16), normal(203, 3)) <= 1 / 3


@pytest.mark.every_jax
@pytest.mark.parametrize(("stop", "devices"), [(Restarting, 1), (Carried, 2)])
def test_a_loop_takes_the_whole_batchs_turns(stop, devices):
    fn, args = with_history(stop), (normal(3, 4), normal(7, 3) * jnp.arange(7.0)[:, None] ** 2 / 50)
    mesh = mesh_of(devices) if devices > 1 else None
    assert_close(in_pieces(fn, 3, *args, mesh=mesh), jax.jit(fn)(*args))


def test_loops_with_joins_under_vmap_and_with_effects():
    seen = []

    def fn(limits, x):
        def step(x):
            return jnp.tanh(x - x.mean(0, keepdims=True)) / 2

        def noted(x, _):
            jax.debug.callback(seen.append, x.var(), ordered=True)
            return step(x), None

        ends = jax.vmap(lambda limit: lax.while_loop(lambda x: x.var() > limit, step, x))(limits)
        return ends, lax.scan(noted, x, length=6)[0]

    args = jnp.array([0.1, 0.001]), normal(7, 3)
    assert_close(in_pieces(fn, 3, *args), jax.jit(fn)(*args))
    jax.effects_barrier()
    assert_close(seen[:6], seen[6:])
