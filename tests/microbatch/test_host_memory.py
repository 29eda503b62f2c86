"""What a function keeps in the host's memory stays there when it runs in pieces."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jtrain as jt
from tests.microbatch.models import normal
from tests.support import assert_close, mesh_of

pytestmark = pytest.mark.every_jax
DEVICE, HOST = jax.memory.Space.Device, jax.memory.Space.Host
OFFLOADING = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")


def layer(x, w):
    return jnp.tanh(jnp.sin(x @ w) @ w.T)


def offloaded_and_coupled(weights, x):
    for w in weights:
        x = jax.checkpoint(layer, policy=OFFLOADING)(x, w)
        x -= x.mean(0, keepdims=True)
    return (x**2).mean()


def scanned(step):
    return lambda weights, x: (lax.scan(lambda *a: (step(*a), None), x, weights)[0] ** 2).mean()


def fetching(x, w):
    return layer(x, jax.device_put(w, DEVICE))


# Each with whether its weights and its batch lie in the host's memory.
CASES = {
    "offloading": (jax.grad(offloaded_and_coupled), False, False),
    "offloading in a scan": (
        jax.grad(scanned(jax.checkpoint(layer, policy=OFFLOADING))),
        False,
        False,
    ),
    "weights": (jax.grad(scanned(fetching)), True, False),
    "batch": (jax.grad(lambda w, x: scanned(layer)(w, jax.device_put(x, DEVICE))), False, True),
    "results": (
        lambda w, x: jax.device_put(layer(jax.device_put(x, DEVICE), w[0]), HOST),
        False,
        True,
    ),
    "never fetched": (lambda w, x: jnp.sin(x).sum(), False, True),
}


def replicated(mesh, on_host):
    return jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host" if on_host else None)


@pytest.mark.parametrize(("devices", "rows"), [(1, 61), (4, 61), (4, 64)])
@pytest.mark.parametrize("case", CASES)
def test_results_and_their_memory_are_the_whole_functions(case, devices, rows, x64):
    (fn, *on_host), mesh = CASES[case], mesh_of(devices)
    shardings = [replicated(mesh, flag) for flag in on_host]
    args = jax.device_put([normal(3, 16, 16) / 4, normal(rows, 16)], shardings)
    got, want = jt.microbatch(fn, micro_batches=4, mesh=mesh)(*args), jax.jit(fn)(*args)
    assert_close(got, want)
    assert jax.typeof(got).memory_space == jax.typeof(want).memory_space


@pytest.mark.parametrize("case", ["offloading in a scan", "weights", "batch", "results"])
def test_a_card_holds_a_piece_of_what_the_host_holds(case):
    (fn, *on_host), mesh = CASES[case], jax.sharding.Mesh(jt.compile_only_devices("h100"), "x")
    args = [
        jax.ShapeDtypeStruct(shape, np.float32, sharding=replicated(mesh, flag))
        for shape, flag in zip([(4, 128, 128), (2**17, 128)], on_host, strict=True)
    ]
    cut = jt.microbatch(fn, micro_batches=16)
    whole, pieces = (jax.jit(f).lower(*args).compile().memory_analysis() for f in (fn, cut))
    assert pieces.temp_size_in_bytes < whole.temp_size_in_bytes / 8
    assert pieces.host_temp_size_in_bytes == whole.host_temp_size_in_bytes / 16
    assert pieces.host_output_size_in_bytes == whole.host_output_size_in_bytes
    assert 0.6 < cut.plan(*args).memory / pieces.temp_size_in_bytes < 1.6


@pytest.mark.parametrize("devices", [None, 4])
@pytest.mark.parametrize("where", ["batch", "extra", "params"])
def test_a_step_leaves_its_arguments_in_the_hosts_memory(where, devices, x64):
    spaces = []

    def loss_fn(params, _, batch, frozen):
        given = {"batch": batch.data, "extra": frozen, "params": params}
        spaces.append(jax.typeof(given[where]).memory_space)
        x, frozen, params = jax.device_put(list(given.values()), DEVICE)
        return (layer(layer(x, frozen), params) ** 2).mean(1)

    mesh, sgd = devices and mesh_of(devices), optax.sgd(0.1)
    plain = {"params": normal(16, 16) / 4, "batch": normal(32, 16), "extra": normal(16, 16).T / 4}
    given = plain | {where: jax.device_put(plain[where], replicated(mesh or mesh_of(1), True))}
    step = jt.make_train_step(loss_fn, sgd, micro_batches=4, mesh=mesh)
    state = jt.train_init(given["params"], None, sgd, mesh=mesh)
    state, _ = step(state, given["batch"], given["extra"])
    assert set(spaces) == {HOST}
    assert (state.params.sharding.memory_kind == "pinned_host") == (where == "params")
    slope = jax.grad(lambda w: (layer(layer(plain["batch"], plain["extra"]), w) ** 2).mean())
    assert_close(state.params, plain["params"] - 0.1 * slope(plain["params"]))
