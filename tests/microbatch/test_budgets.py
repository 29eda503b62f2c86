"""A budget holds for the temporaries that XLA really takes, or is refused with one that does."""

import cProfile
import gc
import pstats
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from jtrain._src.microbatch.compiler import Compiler
from jtrain._src.microbatch.schedule import Scheduler
from jtrain._src.microbatch.search import Space
from tests.microbatch import models
from tests.support import assert_close, compilations, mesh_of, spread, temporary_bytes


def normalised_chain(weights, x):
    for w in weights:
        x = jnp.tanh(jax.nn.standardize(x @ w, axis=0))
    return jnp.sin(x).mean()


def shapes(depth, rows=1024):
    struct = jax.ShapeDtypeStruct
    return [struct((32, 32), jnp.float32)] * depth, struct((rows, 32), jnp.float32)


def least_of(refusal):
    return int(re.search(r"least that would is memory=(\d+)", str(refusal))[1])


@pytest.mark.parametrize(
    ("model", "share"),
    [(model, 2 ** (1 + index % 3)) for index, model in enumerate(models.MODELS[1::2])],
)
def test_a_budget_holds_on_stock_models(model, share):
    with jax.numpy_rank_promotion("allow"):
        loss, args, in_axes = model(128)
        fn = jax.value_and_grad(loss)
        budget = temporary_bytes(jax.jit(fn), *args) // share
        cut = jt.microbatch(fn, memory=budget, in_axes=in_axes)
        assert temporary_bytes(jax.jit(cut), *args) <= budget


def test_a_smaller_budget_costs_more_work():
    fn, args = jax.grad(normalised_chain), shapes(12)
    whole = temporary_bytes(jax.jit(fn), *args)
    plans = [jt.microbatch(fn, memory=int(whole * part)).plan(*args) for part in (4, 0.5, 0.15)]
    assert (plans[0].micro_batches, plans[0].work) == (1, 1)
    assert 1 < plans[1].work < plans[2].work


@pytest.mark.every_jax
def test_the_budget_that_a_refusal_names_is_the_least_and_holds():
    fn, args = jax.grad(normalised_chain), shapes(3)
    with pytest.raises(ValueError, match="Nothing fits") as refusal:
        jt.microbatch(fn, memory=1000).plan(*args)
    least = least_of(refusal.value)
    assert temporary_bytes(jax.jit(jt.microbatch(fn, memory=least)), *args) <= least
    with pytest.raises(ValueError, match="Nothing fits"):
        jt.microbatch(fn, memory=least - 1).plan(*args)


def laplacian(weights, x):
    def field(x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    return jnp.sqrt(jnp.mean(jax.vmap(lambda x: jnp.trace(jax.hessian(field)(x)))(x) ** 2))


@pytest.fixture
def misjudge(monkeypatch):
    """Makes the estimate of every schedule wrong by a factor, as it may be for a new model."""
    estimate = Scheduler.memory
    return lambda factor: monkeypatch.setattr(
        Scheduler, "memory", lambda *args: int(estimate(*args) * factor)
    )


@pytest.mark.every_jax
@pytest.mark.parametrize("where", ["one device", "auto", "explicit", "explicit types"])
def test_a_budget_holds_where_xla_takes_more_than_the_estimate(where, misjudge):
    misjudge(0.55)
    fn, options = jax.grad(laplacian), {}
    weights, x = [jnp.ones((2, 64)), *jnp.ones((2, 64, 64))], jnp.ones((4096, 2))
    if where != "one device":
        mesh = mesh_of(4, explicit=where != "auto")
        weights = jax.device_put(weights, jax.NamedSharding(mesh, jax.P()))
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
        options = {} if where == "explicit types" else {"mesh": mesh}
    counted = jt.microbatch(fn, micro_batches=4, **options)
    budget = int(counted.plan(weights, x).memory * 1.21)
    assert temporary_bytes(jax.jit(counted), weights, x) > budget
    fitted = jt.microbatch(fn, memory=budget, **options)
    assert temporary_bytes(jax.jit(fitted), weights, x) == fitted.plan(weights, x).memory <= budget

    with pytest.raises(ValueError, match="Nothing fits") as refusal:
        jt.microbatch(fn, micro_batches=4, memory=1000, **options)(weights, x)
    least = least_of(refusal.value)
    fitted = jt.microbatch(fn, micro_batches=4, memory=least, **options)
    assert temporary_bytes(jax.jit(fitted), weights, x) <= least


@pytest.mark.parametrize("count", [None, 8])
def test_a_budget_that_a_count_meets_is_not_refused_for_a_high_estimate(count, misjudge):
    fn, args = jax.grad(normalised_chain), shapes(2, 512)
    budget = temporary_bytes(jax.jit(jt.microbatch(fn, micro_batches=count or 512)), *args)
    misjudge(2)
    fitted = jt.microbatch(fn, micro_batches=count, memory=budget)
    assert temporary_bytes(jax.jit(fitted), *args) <= budget


def test_a_function_with_a_budget_keeps_none_of_its_arguments():
    weights = list(jnp.ones((2, 32, 32)))
    cut = jt.microbatch(lambda x, by: by * normalised_chain(weights, x), memory=2**16)
    x = jnp.sin(jnp.arange(2.0**15)).reshape(-1, 32)
    assert_close(cut(x, by=np.float32(2)), 2 * normalised_chain(weights, x), 1e-4)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_a_function_that_just_fits_runs_whole():
    fn, args = jax.grad(normalised_chain), shapes(3)
    plan = jt.microbatch(fn, memory=temporary_bytes(jax.jit(fn), *args)).plan(*args)
    assert (plan.micro_batches, plan.work) == (1, 1)


@pytest.mark.every_jax
@pytest.mark.parametrize("devices", [1, 4])
def test_a_call_runs_the_program_that_its_budget_was_checked_with(devices, x64):
    fn, args = jax.grad(normalised_chain), (models.normal(2, 32, 32) / 4, models.normal(1024, 32))
    want, mesh = jax.jit(fn)(*args), mesh_of(devices) if devices > 1 else None
    cut = jt.microbatch(fn, memory=2**19 // devices, mesh=mesh)
    with compilations("microbatched") as seen:
        assert cut.plan(*args).micro_batches > 1
        assert len(seen) == 1
        assert_close([cut(*args), cut(*args)], [want, want])
    assert len(seen) == 1


@pytest.mark.every_jax
@pytest.mark.parametrize("runner", ["pmap", "vmap", "checked", "unchecked"])
def test_a_budget_works_inside_the_users_own_parallelism(runner, x64):
    def own(weights, x, axis_name):
        return jax.lax.pmean(normalised_chain(weights, x), axis_name)

    def cut(weights, x, axis_name):
        return jt.microbatch(lambda *args: own(*args, axis_name), memory=2**16)(weights, x)

    args = models.normal(2, 32, 32) / 4, models.normal(1024, 32)
    assert_close(spread(runner, 4, cut, *args), spread(runner, 4, own, *args))


@pytest.mark.every_jax
@pytest.mark.parametrize("checked", [True, False])
def test_a_budget_is_checked_inside_the_users_own_shard_map(checked, misjudge):
    def own(weights, x):
        return jax.lax.pmean(normalised_chain(weights, x), "data")

    misjudge(0.4)
    options = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": checked}
    cut = jax.shard_map(jt.microbatch(jax.grad(own), memory=2**18), mesh=mesh_of(4), **options)
    assert temporary_bytes(jax.jit(cut), *shapes(2, 4096)) <= 2**18


@pytest.mark.every_jax
def test_a_budget_for_another_platform_compiles_nothing_here():
    def fn(weights, x):
        call = jax.ffi.ffi_call("only_on_a_tpu", jax.ShapeDtypeStruct((), jnp.float32))
        return call(normalised_chain(weights, x))

    export = jax.export.export(
        jax.jit(jt.microbatch(fn, memory=2**16)),
        platforms=["tpu"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("only_on_a_tpu")],
    )
    assert "stablehlo.while" in export(*shapes(2)).mlir_module()


@pytest.mark.every_jax
def test_the_estimate_knows_pooling_and_a_key_for_each_example():
    def loss(scale, batch):
        def one(x, key):
            x = x * scale * jax.random.bernoulli(key, 0.9, x.shape)
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (2, 2, 1), (2, 2, 1), "VALID")

        return jax.vmap(one)(*batch).mean()

    args = 1.0, (jnp.ones((64, 32, 32, 16)), jax.random.split(jax.random.key(0), 64))
    cut = jt.microbatch(jax.grad(loss), micro_batches=4)
    assert 0.6 < temporary_bytes(jax.jit(cut), *args) / cut.plan(*args).memory < 1.2


def test_a_sum_over_examples_takes_no_more_memory_than_plain_accumulation():
    def loss(params, tokens):
        x = jax.nn.standardize(params[0][tokens], axis=-1)
        for w in params[1:]:
            x += jax.nn.gelu(x @ w) @ w.T
        return jnp.sin(x).mean()

    params = [jnp.ones((64, 64)), *jnp.ones((4, 64, 256))]
    fn, args = jax.grad(loss), (params, jnp.ones((64, 64), int))
    plain = temporary_bytes(jax.jit(optax.microbatch(fn, 1, 8)), *args)
    assert temporary_bytes(jax.jit(jt.microbatch(fn, micro_batches=8)), *args) <= 1.02 * plain


def test_a_budget_counts_the_copies_of_large_kernels():
    def loss(kernels, x):
        for kernel in kernels:
            layouts = "NHWC", "HWIO", "NHWC"
            x = jnp.tanh(
                jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layouts)
            )
        return x.mean()

    fn, args = jax.grad(loss), ([jnp.ones((3, 3, 64, 64))] * 12, jnp.ones((64, 4, 4, 64)))
    with pytest.raises(ValueError, match="Nothing fits") as refusal:
        jt.microbatch(fn, memory=1000).plan(*args)
    least = least_of(refusal.value)
    assert temporary_bytes(jax.jit(jt.microbatch(fn, memory=least)), *args) <= least


def test_a_deep_network_is_cut_though_each_layer_is_small_beside_it():
    plan = jt.microbatch(jax.grad(normalised_chain), micro_batches=8).plan(*shapes(40))
    assert plan.memory < plan.whole_memory / 6
    assert plan.work <= 2.5


def test_a_count_alone_spends_no_work_on_a_trifle_of_memory():
    fn, args = jax.grad(normalised_chain), shapes(40)
    plan = jt.microbatch(fn, micro_batches=16).plan(*args)
    leaner = jt.microbatch(fn, micro_batches=16, memory=int(plan.memory * 0.9)).plan(*args)
    assert plan.work * 1.05 < leaner.work <= 2.5
    assert 0 < plan.memory - leaner.memory < plan.whole_memory / 50


def test_a_budget_does_not_thin_the_pieces_to_save_a_little_work():
    def loss(weights, sequences):
        return normalised_chain(weights, sequences.reshape(-1, 32))

    fn, args = jax.grad(loss), (shapes(12)[0], jax.ShapeDtypeStruct((64, 256, 32), jnp.float32))
    whole = jt.microbatch(fn, micro_batches=1).plan(*args).memory
    counts = [
        jt.microbatch(fn, memory=whole * n // 100).plan(*args).micro_batches for n in range(9, 20)
    ]
    assert max(counts) <= 16, counts


def test_the_memory_of_in_batch_negatives_grows_with_the_batch_not_its_square():
    def loss(w, pairs):
        scores = jnp.tanh(pairs[0] @ w) @ jnp.tanh(pairs[1] @ w).T
        return -jnp.diag(jax.nn.log_softmax(scores)).mean()

    def memory(rows):
        (w,), x = shapes(1, rows)
        cut = jt.microbatch(jax.grad(loss), micro_batches=rows // 64)
        return temporary_bytes(jax.jit(cut), w, (x, x))

    assert memory(4096) < 4.5 * memory(1024)


@pytest.mark.every_jax
@pytest.mark.parametrize("rows", [64, 61])
def test_stored_values_that_are_written_over_stay_right(rows, x64):
    args = list(models.normal(8, 32, 32) / 4), models.normal(rows, 32)
    fn = jax.grad(normalised_chain)
    cut = jt.microbatch(fn, micro_batches=8)
    assert cut.plan(*args).work > 1.2
    assert_close(cut(*args), jax.jit(fn)(*args))


def test_a_plan_is_drawn_among_its_alternatives():
    plan = jt.microbatch(jax.grad(normalised_chain), micro_batches=8).plan(*shapes(3))
    lines = {line.get_label(): line.get_xydata() for line in jt.plot.plan(plan).axes[0].lines}
    memory, work = lines["the best plans"].T
    assert len(memory) > 3 and sorted(memory) == list(memory) and sorted(work) == list(work[::-1])
    assert lines["chosen: 8 micro-batches"].tolist() == [[plan.memory / 2**20, plan.work]]
    with pytest.raises(TypeError, match="must be a Plan"):
        jt.plot.plan(normalised_chain)


@pytest.mark.parametrize("rows", [10**8, 10**8 + 7])
@pytest.mark.parametrize("options", [{"micro_batches": 1000}, {"memory": 2**26}], ids=str)
def test_planning_does_not_grow_with_the_rows(rows, options):
    def calls(rows):
        cut, profile = jt.microbatch(jax.grad(normalised_chain), **options), cProfile.Profile()
        plan = profile.runcall(cut.plan, *shapes(1, rows))
        assert plan.memory < plan.whole_memory / 2
        return pstats.Stats(profile).total_calls

    assert calls(rows) < 3 * calls(10**6)


def sorted_scores(w, x):
    """Every piece of the scores is stacked for the sort, and the pieces come on top of that."""
    return jnp.sort(jnp.tanh(x @ w), 0)[::64]


def wide_layers(weights, x):
    """Whole, each gradient is made where it is returned. A piece's must be added to it."""
    return jax.grad(lambda ws: jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1]).sum())(weights)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (sorted_scores, (jnp.ones((8, 512)), jnp.ones((1024, 8)))),
        (wide_layers, ([jnp.ones((512, 512))] * 2, jnp.ones((16, 512)))),
    ],
    ids=["a sort", "large weights"],
)
def test_pieces_never_take_more_memory_than_the_whole_function(fn, args):
    cut, whole = jt.microbatch(fn, micro_batches=4), temporary_bytes(jax.jit(fn), *args)
    with pytest.warns(UserWarning, match="runs all of it whole"):
        plan = cut.plan(*args)
    assert (plan.micro_batches, plan.work) == (1, 1)
    assert "It all runs whole, since 4 pieces would take more memory" in str(plan)
    with pytest.warns(UserWarning, match="runs all of it whole"):
        assert temporary_bytes(jax.jit(cut), *args) <= whole
    both = jt.microbatch(fn, micro_batches=4, memory=2**30)
    assert temporary_bytes(jax.jit(both), *args) <= whole


def test_a_refusal_for_many_joins_makes_few_schedules_and_names_a_budget_that_holds(monkeypatch):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w - (x @ w).mean(0, keepdims=True))
        return x.sum()

    lengths, measure = [], Space.measured

    def counting(self, schedule, count):
        lengths.append(sum(len(loop.nodes) for loop in schedule.loops))
        return measure(self, schedule, count)

    monkeypatch.setattr(Space, "measured", counting)
    monkeypatch.setattr(Compiler, "temporaries", lambda *_: None)  # XLA would take a minute.
    args = [np.ones((16, 16), np.float32)] * 70, np.ones((1024, 16), np.float32)
    with pytest.raises(ValueError, match="Nothing fits") as refusal:
        jt.microbatch(jax.grad(loss), memory=1000).plan(*args)
    assert len(lengths) <= 4 and max(lengths) < 30_000
    plan = jt.microbatch(jax.grad(loss), memory=least_of(refusal.value)).plan(*args)
    assert plan.memory < plan.whole_memory / 10
