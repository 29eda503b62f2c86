"""Plans for GPUs that are only described, against the count of XLA's GPU compiler."""

import functools
import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import jtrain as jt
from tests.support import ROOT, collectives, temporary_bytes

pytestmark = pytest.mark.every_jax
cards = functools.cache(jt.compile_only_devices)


def on(devices, tree, spec=(), **options):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "data"), jax.P(*spec), **options)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def kind(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def dense(weights, x):
    for w in weights:
        x = jax.nn.gelu(x @ w)
    return jnp.square(x).mean()


DENSE = jax.grad(dense), ([kind(256, 256)] * 3, kind(2**15, 256))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(x.shape[-1])(nn.silu(nn.Dense(512)(nn.RMSNorm()(x))))


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(32, (3, 3))(x)))
        return x


@pytest.mark.parametrize("platform", ["cpu", "h100"])
@pytest.mark.parametrize(
    ("model", "shape", "dtype"),
    [(Block(), (128, 128, 128), jnp.bfloat16), (Convolutions(), (128, 32, 32, 8), jnp.float32)],
    ids=["attention", "convolutions"],
)
def test_the_estimate_is_within_a_quarter_of_the_count(platform, model, shape, dtype):
    def loss(variables, x):
        return jnp.square(model.apply(variables, x, mutable="batch_stats")[0]).mean()

    devices = jax.devices()[:1] if platform == "cpu" else cards(platform)
    with jax.numpy_rank_promotion("allow"):
        args = jax.eval_shape(model.init, jax.random.key(0), kind(*shape)), kind(*shape)
        args = on(devices, jax.tree.map(lambda x: x.update(dtype=dtype), args))
        cut = jt.microbatch(jax.grad(loss), micro_batches=8)
        assert 0.75 < cut.plan(*args).memory / temporary_bytes(jax.jit(cut), *args) < 1.25


@pytest.mark.parametrize(("card", "extra_rows"), [("h100", 0), ("h100", 1), ("a100", 0)])
def test_a_budget_holds_on_a_card_and_the_plan_is_the_calls(card, extra_rows):
    """With an odd number of rows, XLA pads operands and takes far more than the estimate."""
    fn, (weights, x) = DENSE
    args = on(cards(card), (weights, kind(x.shape[0] + extra_rows, 256)))
    cut = jt.microbatch(fn, memory=2**26)
    plan = cut.plan(*args)
    assert plan.memory == temporary_bytes(jax.jit(cut), *args) <= 2**26 < plan.whole_memory / 2
    assert card.upper() in str(plan)


def test_a_budget_holds_for_a_long_chain_that_could_all_be_fused():
    def simulated(rate, u):
        for _ in range(20):
            u += rate * jnp.sin(jnp.roll(u, 1, 0) - u)
        return u.var()

    gradient, args = jax.grad(simulated), on(cards("h100"), [kind(1024, 1024)] * 2)
    budget = temporary_bytes(jax.jit(gradient), *args) // 2
    assert temporary_bytes(jax.jit(jt.microbatch(gradient, memory=budget)), *args) <= budget


def test_a_plan_goes_by_the_devices_of_its_arguments():
    fn, args = DENSE
    cut = jt.microbatch(fn, micro_batches=8)
    assert cut.plan(*on(cards("h100"), args)).memory < 0.8 * cut.plan(*args).memory


def test_a_sharded_step_compiles_within_its_budget_for_eight_cards():
    devices, adam = cards("h100", 8), optax.adam(0.1)
    mesh, weights = jax.sharding.Mesh(devices, "data"), [kind(512, 512)] * 3
    params = jax.tree.map(lambda w, s: w.update(sharding=s), weights, jt.fsdp(weights, mesh))
    args = jt.train_init(params, None, adam, mesh=mesh), on(devices, kind(2**17, 512), ["data"])
    step = jt.make_train_step(lambda w, _, b: dense(w, b.data), adam, mesh=mesh, memory=2**26)
    compiled, plan = step.lower(*args).compile(), step.plan(*args)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**26
    assert plan.micro_batches > 1 and "H100" in str(plan)
    assert {"all-gather", "reduce-scatter"} <= {name for name, _, _ in collectives(compiled)}


def test_a_step_without_a_mesh_is_planned_for_its_arguments_card():
    sgd, (_, (weights, x)) = optax.sgd(0.1), DENSE
    state = jax.eval_shape(lambda w: jt.train_init(w, None, sgd), weights)
    step = jt.make_train_step(lambda w, _, b: dense(w, b.data), sgd, memory=2**26)
    args = on(cards("h100"), (state, x))
    assert "H100" in str(step.plan(*args))
    assert temporary_bytes(step, *args) <= 2**26


def test_a_card_takes_thick_pieces_where_it_would_wait_for_its_totals():
    """Each piece reads and writes the gradient, which a card does slowly beside its products."""

    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(jax.nn.standardize(x @ w, axis=0))
        return x.mean()

    args = [kind(2048, 2048)] * 4, kind(2**13, 2048)
    cut = jt.microbatch(jax.grad(loss), memory=300 * 2**20)
    counts = [cut.plan(*on(d, args)).micro_batches for d in (cards("h100"), jax.devices()[:1])]
    assert 1 < counts[0] <= counts[1]


def test_no_work_around_for_the_cpu_reaches_a_card():
    def loss(params, _, batch):
        x = jt.max_pool(jt.conv2d(batch.data, params), 2)
        return jax.random.uniform(jax.random.key(0), x.shape) * (x - x.mean(0, keepdims=True))

    optimizer = jt.accumulate(optax.sgd(0.1), 2)
    state = jax.eval_shape(lambda w: jt.train_init(w, None, optimizer), kind(3, 3, 8, 8))
    step = jt.make_train_step(loss, optimizer, micro_batches=4)
    texts = [
        step.lower(*on(devices, (state, kind(64, 32, 32, 8)))).as_text()
        for devices in (jax.devices()[:1], cards("h100"))
    ]
    passes = step.plan(*on(cards("h100"), (state, kind(64, 32, 32, 8)))).passes
    assert texts[0].count("stablehlo.while") > passes == texts[1].count("stablehlo.while")
    on_arrays = [re.search(r"optimization_barrier .*tensor<\d", text) for text in texts]
    assert on_arrays[0] and not on_arrays[1]


def test_a_card_can_be_described_whatever_jax_platforms_says():
    code = "import jtrain as jt; print(jt.compile_only_devices('a100', 2)[1].device_kind)"
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    cards("a100")
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=ROOT, capture_output=True)
    assert b"A100" in done.stdout, done.stderr


def test_a_missing_compiler_names_its_extra(monkeypatch):
    def unregistered(**options):
        raise NotImplementedError

    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", unregistered)
    monkeypatch.setitem(sys.modules, "jax_plugins.xla_cuda12", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[cuda-compiler\]"):
        jt.compile_only_devices("h100")


@pytest.mark.parametrize(
    ("args", "message"), [(["b200"], "'h100' or 'a100', got 'b200'"), (["h100", 0], "count")]
)
def test_mistakes_are_named(args, message):
    with pytest.raises(ValueError, match=message):
        jt.compile_only_devices(*args)
