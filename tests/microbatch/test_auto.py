"""`memory="auto"`: the limits that it finds, and what then fits."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from jtrain._src.targets import capacity
from tests.microbatch.models import normal
from tests.microbatch.test_cards import cards, kind, on
from tests.support import assert_close, free_address, mesh_of, running

H100 = 84_942_979_072


def attention(w, state, batch):
    """A row for each example, whose positions all meet."""
    x = batch.data @ w
    return jnp.square(jax.nn.softmax(x @ x.mT) @ x).mean((1, 2))


def total_bytes(lowered):
    count = lowered.compile().memory_analysis()
    ends = count.argument_size_in_bytes + count.output_size_in_bytes - count.alias_size_in_bytes
    return ends + count.temp_size_in_bytes


@pytest.fixture
def small_process(monkeypatch):
    monkeypatch.setattr(capacity, "_of_process", lambda: 2**21)


@pytest.mark.every_jax
@pytest.mark.parametrize("share", [None, 0.25])
def test_a_function_without_a_batch_fits_the_allocators_share_of_a_card(share, monkeypatch):
    if share:
        monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", str(share))
    nearest = jt.microbatch(lambda *, x, big: (jax.nn.logsumexp(x @ x.T, 1), big + 1))
    args = on(cards("h100"), {"x": kind(2**18, 64), "big": kind(2**16, 2**15)})
    limit = H100 * (share or 0.75)
    assert limit / 2 < total_bytes(jax.jit(nearest).lower(**args)) <= limit
    assert f"found {limit / 2**30:.1f} GiB" in str(nearest.plan(**args))


@pytest.mark.parametrize("donate", [True, False])
def test_a_step_leaves_room_for_the_state_and_the_optimizer(donate):
    def loss_fn(w, state, batch):
        return jnp.tanh(jnp.tanh(batch.data @ w) @ w.T).sum(1)

    adam, w = optax.adam(1e-3), kind(2**13, 3 * 2**16)  # It takes 6 GiB.
    state = jax.eval_shape(lambda w: jt.train_init(w, None, adam), w)
    step = jt.make_train_step(loss_fn, adam, memory="auto", donate=donate)
    lowered = step.lower(*on(cards("h100"), (state, kind(2**16, 2**13))))
    assert H100 / 2 < total_bytes(lowered) <= H100 * 0.75


def test_a_refusal_says_where_the_memory_went(small_process):
    with pytest.raises(ValueError, match=r"found 59.3 GiB.* take 64.0 GiB.*fsdp"):
        jt.microbatch(jnp.sin).plan(on(cards("h100"), kind(2**17, 2**16)))
    with pytest.raises(ValueError, match=r"The least that would.*found 2.0 MiB.*process's limit"):
        jt.microbatch(lambda x: jnp.sort(jnp.outer(x, x).ravel())[7]).plan(kind(2**10))
    with pytest.raises(ValueError, match=r"cannot tell.*tpu.*number of bytes"):
        jax.export.export(jax.jit(jt.microbatch(jnp.sin)), platforms=["tpu"])(kind(8))


@pytest.mark.parametrize("devices", [None, 4])
def test_a_step_that_fits_is_the_step_without_a_budget(devices):
    sgd, mesh = optax.sgd(1.0), devices and mesh_of(devices)
    args = jt.train_init(normal(4, 8), None, sgd), normal(8, 16, 4)
    auto, plain = (
        jt.make_train_step(attention, sgd, mesh=mesh, memory=memory).lower(*args).as_text()
        for memory in ("auto", None)
    )
    assert auto == plain


@pytest.mark.parametrize(
    ("devices", "explicit", "rows"), [(None, False, 1), (2, False, 2), (2, True, 1), (2, True, 3)]
)
def test_everything_cuts_inside_an_example(devices, explicit, rows, small_process, x64):
    w, x, sgd = normal(4, 8), normal(rows, 512, 4), optax.sgd(1.0)
    options = {"memory": "auto", "mesh": devices and mesh_of(devices, explicit=explicit)}
    each = attention(w, None, jt.Batch(x))
    grad = jax.grad(lambda w: attention(w, None, jt.Batch(x)).mean())(w)
    step = jt.make_train_step(attention, sgd, donate=False, **options)
    state = jt.train_init(w, None, sgd)
    assert total_bytes(step.lower(state, x)) <= 2**21 / (devices or 1)
    assert_close(step(state, x)[0].params, w - grad)
    assert_close(jt.evaluate(attention, w, None, [x], **options).loss, each.mean())
    assert_close(jt.predict(attention, w, None, [x], **options), each)
    if not devices:
        assert_close(jt.accumulate_grads(attention, w, None, x, memory="auto").grads, grad)


def on_a_grid(w):
    points = jnp.linspace(0, w[0], 1001)
    return jax.nn.logsumexp(jnp.outer(points, points), 1).sum()


def of_samples(w):
    return jnp.tanh(jax.random.normal(jax.random.key(0), (50_001, 3)) * w[None]).sum(1).var()


def of_draws(w):
    keys = jax.random.split(jax.random.key(0), 5001)
    return jax.vmap(lambda key: jnp.tanh(jax.random.normal(key, (40, 3)) @ w).prod())(keys).var()


@pytest.mark.every_jax
@pytest.mark.parametrize("fn", [on_a_grid, of_samples, of_draws])
def test_an_axis_that_no_argument_has(fn, x64):
    w, plain = np.array([0.5, 2.0, -3.0]), jax.value_and_grad(fn)
    fitted = jt.microbatch(plain, memory=2**18)
    compiled = jax.jit(fitted).lower(w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**18
    assert_close([compiled(w), fitted(w)], [jax.jit(plain)(w)] * 2)


def test_the_pieces_of_the_noise_scale_keep_to_the_budget(small_process, x64):
    def noise(memory):
        options = {"micro_batches": 2, "memory": memory, "noise_scale": True}
        return jax.jit(lambda w, x: jt.accumulate_grads(attention, w, None, x, **options))

    args = normal(4, 8), normal(2, 512, 4)
    assert total_bytes(noise("auto").lower(*args)) <= 2**21 < total_bytes(noise(None).lower(*args))
    assert_close(noise("auto")(*args), noise(None)(*args))


def test_recalibration_cuts_inside_an_example(small_process, x64):
    def mixed(x):
        return jax.nn.softmax(x @ x.mT) @ x

    def loss_fn(params, state, batch):
        y, state = jt.batchnorm_apply(params, state, mixed(batch.data), training=True)
        return jt.Loss(y, state=state)

    x, layer = normal(1, 1024, 4), jt.batchnorm_init(4)
    state = jt.recalibrate(loss_fn, *layer, [x], memory="auto")
    assert_close((state.mean, state.var), (mixed(x).mean((0, 1)), mixed(x).var((0, 1))), 1e-6)


@pytest.mark.parametrize(
    ("listing", "files", "want"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5"}, [5]),
        ("4:memory:/docker/1\n3:cpu:/\n0::/", {"memory/memory.limit_in_bytes": "7"}, [7]),
    ],
)
def test_the_limits_of_control_groups(listing, files, want, tmp_path):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": listing, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(capacity.cgroup_limits(tmp_path)) == want


LIMITED = """
import os, resource
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
import jax.numpy as jnp, numpy as np, optax, jtrain as jt

def loss_fn(w, state, batch):
    return jnp.square(jnp.maximum(batch.data @ w, 0) @ w.T / w.shape[1]).sum(1)

sgd, x = optax.sgd(2.0**11), np.ones((2**17 + 2**15, 2), np.float32)
state = jt.train_init(jnp.full((2, 2**14), 0.5), None, sgd)
whole = jt.make_train_step(loss_fn, sgd).lower(state, x).compile()
print(whole.memory_analysis().temp_size_in_bytes)
state, info = jt.make_train_step(loss_fn, sgd, memory="auto")(state, x)
print(info.loss, state.params.min(), state.params.max())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_a_process_limited_to_4_gib_trains_a_batch_that_needs_20():
    with running(["-c", LIMITED]) as (child,):
        out, errors = child.communicate(timeout=300)
    assert child.returncode == 0, errors
    whole, *results = map(float, out.split())
    assert whole >= 20 * 2**30
    # Each output is 1/2, and each weight's gradient is 2**-13.
    np.testing.assert_allclose(results, [0.5, 0.25, 0.25], rtol=1e-3)


HOST = """
import json, resource, sys
import jax, jax.numpy as jnp, numpy as np, jtrain as jt
address, index = sys.argv[1], int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_DATA, ((2 + index) * 2**30,) * 2)
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
x = jax.ShapeDtypeStruct((2**16, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("data")))
fn = jt.microbatch(lambda x: jax.nn.logsumexp(x @ jnp.ones((8, 2**15)), 1), mesh=mesh)
print(json.dumps([jax.jit(fn).lower(x).as_text(), str(fn.plan(x))]))
"""


def test_hosts_with_different_limits_make_one_plan():
    address = free_address()
    with running(*(["-c", HOST, address, index] for index in range(2))) as hosts:
        outputs = [host.communicate(timeout=200) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    first, second = (json.loads(out.splitlines()[-1]) for out, _ in outputs)
    assert first == second and "pieces" in first[1]
