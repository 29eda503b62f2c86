"""Every transformation works wherever optax can put one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtrain as jt
from tests.support import assert_close, mesh_of


def then_sgd(transformation):
    return lambda learning_rate: optax.chain(transformation, optax.sgd(learning_rate, 0.9))


OPTIMIZERS = {
    "momentum": lambda learning_rate: jt.momentum(learning_rate),
    "nesterov": lambda learning_rate: jt.momentum(
        learning_rate, nesterov=True, rate_in_velocity=False
    ),
    "momentum_sgd": lambda learning_rate: jt.momentum_sgd(learning_rate),
    "lazy": lambda learning_rate: jt.momentum_sgd(learning_rate, lazy=True, sparse_updates=False),
    "accumulate": lambda learning_rate: jt.accumulate(jt.momentum(learning_rate), 2),
    "clip_gradients": then_sgd(jt.clip_gradients(5.0)),
    "track_grad_stats": then_sgd(jt.track_grad_stats()),
    "densify": then_sgd(jt.densify()),
}
WRAPPERS = {
    "chain": lambda make: optax.chain(optax.identity(), make(0.05), optax.scale(1.0)),
    "masked": lambda make: optax.chain(
        optax.masked(make(0.05), {"a": True, "b": False}),
        optax.masked(make(0.05), {"a": False, "b": False}),
        optax.masked(optax.sgd(0.1), {"a": False, "b": True}),
    ),
    "partition": lambda make: optax.partition({0: make(0.05), 1: make(0.04)}, {"a": 0, "b": 1}),
    "MultiSteps": lambda make: optax.MultiSteps(make(0.05), 2),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(0.05), 3),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make)(0.05),
}
DTYPES = {jnp.float32: 1e-3, jnp.bfloat16: 0.1, jnp.complex64: 1e-3}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def parabola(dtype):
    target = {"a": jnp.array([1, -1, 0.5, 2], dtype), "b": jnp.array(-0.5, dtype)}
    if dtype == jnp.complex64:
        target = jax.tree.map(lambda x: x * (1 + 1j), target)
    return jax.tree.map(jnp.zeros_like, target), target


def stepper(optimizer, gradient):
    def step(params, state):
        updates, state = optimizer.update(gradient(params), state, params)
        return jt.apply_updates(params, updates), state

    return step


def towards(target):
    return lambda params: jax.tree.map(jnp.subtract, params, target)


def kinds(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def converge(step, params, state, target, tolerance):
    """Runs 800 steps in a scan, which refuses a state that changes its type."""
    end = jax.jit(lambda c: jax.lax.scan(lambda c, _: (step(*c), None), c, length=800)[0])(
        (params, state)
    )
    assert kinds(end) == kinds((params, state))
    assert_close(end[0], target, tolerance)


@each_optimizer
@pytest.mark.parametrize("dtype", DTYPES)
def test_wrappers(make, dtype):
    """All wrappers in one program, each with a parabola of its own."""
    start, target = parabola(dtype)
    wrapped = {name: wrap(make) for name, wrap in WRAPPERS.items()}
    if dtype != jnp.float32:
        # Around any optimizer, optax's own MultiSteps does not keep these dtypes.
        wrapped["MultiSteps"] = optax.MultiSteps(make(0.05), 2, accumulator_dtype=dtype)

    def step(params, states):
        results = {k: stepper(o, towards(target))(params[k], states[k]) for k, o in wrapped.items()}
        return tuple({k: result[i] for k, result in results.items()} for i in range(2))

    states = {name: optimizer.init(start) for name, optimizer in wrapped.items()}
    converge(
        step, dict.fromkeys(wrapped, start), states, dict.fromkeys(wrapped, target), DTYPES[dtype]
    )


@each_optimizer
@pytest.mark.parametrize("dtype", DTYPES)
def test_pmap_and_an_explicit_mesh_trace_once_and_agree_with_one_device(make, dtype):
    optimizer, (start, _) = make(0.05), parabola(dtype)
    traces = []

    def gradient(params):
        traces.append(None)
        return jax.tree.map(lambda p: p - 1, params)

    def run(step, params, state):
        traces.clear()
        for _ in range(3):
            params, state = step(params, state)
        assert len(traces) == 1
        return params, state

    want, _ = run(
        jax.jit(stepper(optimizer, gradient), donate_argnums=1), start, optimizer.init(start)
    )
    stacked = jax.pmap(lambda _: (start, optimizer.init(start)))(np.arange(2))
    got, _ = run(jax.pmap(stepper(optimizer, gradient)), *stacked)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[1], got), want, DTYPES[dtype] / 10)

    mesh = mesh_of(4, explicit=True)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(
            start, {"a": NamedSharding(mesh, P("data")), "b": NamedSharding(mesh, P())}
        )
        before = optimizer.init(sharded)
        got, after = run(jax.jit(stepper(optimizer, gradient)), sharded, before)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, before)
    assert_close(got, want, DTYPES[dtype] / 10)


@each_optimizer
def test_rosenbrock(make):
    optimizer, start = make(5e-4), jnp.array([-1.2, 1.0])
    step = stepper(optimizer, jax.grad(lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2))
    end = jax.jit(lambda c: jax.lax.fori_loop(0, 12_000, lambda _, c: step(*c), c))(
        (start, optimizer.init(start))
    )
    assert_close(end[0], np.ones(2), 1e-2)


@each_optimizer
def test_tree_map_params_shapes_odd_leaves_and_gradients(make):
    optimizer = make(0.05)
    params = {
        "w": jnp.ones(2),
        "numpy": np.ones(2),
        "python": np.float32(1),
        "none": None,
        "empty": jnp.ones(0),
        "int": jnp.arange(2),
    }
    state = optimizer.init(params)
    assert kinds(jax.eval_shape(optimizer.init, params)) == kinds(
        optimizer.init(jax.eval_shape(lambda: params))
    )
    assert kinds(optax.tree_map_params(optimizer, jnp.copy, state)) == kinds(state)

    def two_steps(w):
        step = stepper(optimizer, lambda p: p)
        end, _ = step(*step({**params, "w": w}, state))
        return end["w"].sum(), end

    slope, end = jax.jit(jax.grad(two_steps, has_aux=True))(params["w"])
    # Without clipping, a step is linear in the parameters.
    assert_close((slope, end["numpy"], end["int"]), (end["w"], end["w"], np.arange(2)), 1e-6)
    assert end["python"] < 1


@pytest.mark.parametrize("factory", [jt.momentum, jt.momentum_sgd])
def test_an_injected_schedule_takes_effect(factory):
    optimizer = optax.inject_hyperparams(factory)(
        learning_rate=lambda count: 0.1**count, momentum=0.0
    )
    state, seen = optimizer.init(jnp.zeros(())), []
    for _ in range(3):
        update, state = jax.jit(optimizer.update)(jnp.ones(()), state)
        seen.append(update)
    assert_close(seen, [-1, -0.1, -0.01], 1e-6)
    assert jt.status(state)[0] == "[lr=0.01 clips=0 updates=3]"


def test_the_other_factories_can_be_injected():
    clip = optax.inject_hyperparams(jt.clip_gradients)(threshold=lambda count: 1.0 + count)
    both = optax.inject_hyperparams(jt.accumulate)(clip, every=1)
    _, state = both.update(jnp.array(9.0), both.init(jnp.zeros(())))
    assert both.update(jnp.array(9.0), state)[0] == 2
