"""Shared by the tests: comparisons, plain reference code, and ways to spread a batch."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jtrain as jt

ROOT = Path(__file__).parent.parent


def assert_close(got, want, tol=1e-9):
    """Compares two trees in double precision. Nothing is broadcast, and NaN equals nothing."""
    chex.assert_trees_all_equal_structs(got, want)
    got, want = jax.tree.map(
        lambda x: np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64), (got, want)
    )
    chex.assert_trees_all_equal_shapes(got, want)
    chex.assert_trees_all_close(got, want, rtol=tol, atol=tol)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(got))


def assert_same(got, want):
    assert_close(got, want, 0)


def mesh_of(devices, explicit=False):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(np.array(jax.devices()[:devices]), ("data",), axis_types=(kind,))


def grid(explicit=False):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"), axis_types=(kind, kind))


def plain_batchnorm(params, state, x, real=None, groups=None):
    """Textbook batch norm in training. `real` weighs elements; `groups` labels examples."""
    real = np.ones(x.shape[:-1]) if real is None else real
    weight = np.broadcast_to(real.reshape(real.shape + (1,) * (x.ndim - real.ndim)), x.shape)
    axes = tuple(range(x.ndim - 1))

    def moments(weight):
        mean = (weight * x).sum(axes, keepdims=True) / weight.sum(axes, keepdims=True)
        var = (weight * (x - mean) ** 2).sum(axes, keepdims=True) / weight.sum(axes, keepdims=True)
        return mean, var

    groups, y = np.zeros(len(x)) if groups is None else groups, 0
    gamma, beta = (jnp.expand_dims(p, axes) for p in params)
    for group in np.unique(groups):
        member = weight * (groups == group).reshape((-1,) + (1,) * (x.ndim - 1))
        if member.any():
            mean, var = moments(member)
            y += member * (gamma * (x - mean) / jnp.sqrt(var + 1e-5) + beta)
    batch = [moment.ravel() for moment in moments(weight)]
    return y, jt.BatchNormState(
        *(0.9 * old + 0.1 * new for old, new in zip(state, batch, strict=True))
    )


def spread(runner, devices, fn, shared, batch):
    """Returns `fn(shared, rows, axis_name)` with the batch spread over devices in some way."""
    if runner == "jit":
        return jax.jit(lambda shared, batch: fn(shared, batch, None))(shared, batch)
    if runner in ("pmap", "vmap"):
        shared = 0 if shared is None else shared  # pmap misreads in_axes beside a None argument.
        stacked = jax.tree.map(lambda x: np.asarray(x).reshape(devices, -1, *x.shape[1:]), batch)
        mapped = getattr(jax, runner)(
            lambda s, b: fn(s, b, "data"), axis_name="data", in_axes=(None, 0)
        )
        result = jax.device_get((jax.jit(mapped) if runner == "vmap" else mapped)(shared, stacked))
        first = jax.tree.map(lambda x: x[0], result)
        assert_same(jax.tree.map(lambda x: x[-1], result), first)
        return first
    mesh = mesh_of(devices, explicit=runner == "explicit")
    if runner in ("auto", "explicit"):
        shared = jax.device_put(shared, NamedSharding(mesh, P()))
        with jax.set_mesh(mesh):
            return spread(
                "jit", 1, fn, shared, jax.device_put(batch, NamedSharding(mesh, P("data")))
            )
    mapped = jax.shard_map(
        lambda s, b: fn(s, b, "data"),
        mesh=mesh,
        in_specs=(P(), P("data")),
        out_specs=P(),
        check_vma={"checked": True, "unchecked": False}[runner],
    )
    return jax.jit(mapped)(shared, batch)


def collectives(compiled):
    """Lists a program's collectives as (kind, elements, whether outside all loops)."""
    found, entry = [], False
    for line in compiled.as_text().splitlines():
        if line.endswith("{") and not line.startswith(" "):
            entry = line.startswith("ENTRY")
        kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
        if match := re.search(rf" = (.*?) ({kinds})(-start)?\(", line):
            shapes = re.findall(r"\w\[([\d,]*)\]", match[1])
            size = sum(
                np.prod([int(n) for n in shape.split(",") if n], dtype=int) for shape in shapes
            )
            found.append((match[2], int(size), entry))
    return found


def temporary_bytes(step, *args):
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def own_lines(stderr):
    """Yields a child's lines, without those that XLA's GPU compiler logs whenever JAX starts."""
    lines = stderr.splitlines(True) if isinstance(stderr, str) else stderr
    return (line for line in lines if not re.search("absl::InitializeLog|cudart_stub", line))


@contextlib.contextmanager
def running(*commands):
    """Starts Python once for each list of arguments, and leaves none of them behind."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    if len(commands) > 1:  # In jax 0.12.1, collectives between processes can hang if cached.
        pipes["env"] = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            process = subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, **pipes)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield started


@contextlib.contextmanager
def compilations(name=""):
    """Yields a list that gains an entry whenever XLA compiles a function with such a name."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration") and name in details["fun_name"]:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def step_compilations():
    return compilations("train_step")
