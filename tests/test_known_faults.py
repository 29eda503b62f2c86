"""Small inputs with their right answers, many from other libraries' public bug reports."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.support import assert_close, assert_same, collectives, mesh_of, spread

NAN = float("nan")


def descend(optimizer, grads, **last):
    w = jnp.zeros(())
    state = optimizer.init(w)
    for index, grad in enumerate(grads, 1):
        updates, state = optimizer.update(
            jnp.array(grad), state, w, **(last if index == len(grads) else {})
        )
        w = jt.apply_updates(w, updates)
    return float(w)


def normalise(values, mask=None, **options):
    x = jnp.asarray(values, jnp.float32)[:, None]
    return jt.batchnorm_apply(
        *jt.batchnorm_init(1), x, training=True, mask=mask, output_mean_var=True, **options
    )


def test_unequal_micro_batches():  # huggingface/transformers#24725
    def loss_fn(w, state, batch):
        return jt.Loss(w * batch.data[0], batch.data[1])

    batch = jnp.array([[3.0, 0], [0, 9]]), jnp.array([[1, 1], [1, 0]])
    assert jt.accumulate_grads(loss_fn, 0.0, None, batch, micro_batches=2).grads == 1


def test_nan_in_a_window():  # speechbrain/speechbrain#1936
    assert descend(jt.accumulate(optax.sgd(1.0), 2), [NAN, 1.0, 1.0, 1.0, 1.0, 1.0]) == -2


def test_last_short_window():  # Lightning-AI/pytorch-lightning#19987
    assert descend(jt.accumulate(optax.sgd(1.0), 2), [1.0, 1.0, 1.0], flush=True) == -2


def test_cancelling_variance():  # google/flax#1491
    y, _, (_, var) = normalise([4096, 4097])
    assert_close((y.ravel(), var[0]), (np.array([-0.99998, 0.99998]), 0.25), 1e-6)


def test_padding_in_statistics():  # tensorflow/tensorflow#30161
    x, mask = jnp.array([1, 3, NAN]), jnp.array([True, True, False])
    assert_same(normalise(x, mask)[2], (np.array([2]), np.array([1])))
    assert np.isfinite(jax.grad(lambda x: (normalise(x, mask)[0] ** 3).sum())(x)).all()


def test_nothing_real_in_a_batch():  # pytorch/pytorch#36530
    assert_same(normalise([1, 3], jnp.zeros(2, bool))[1], jt.batchnorm_init(1)[1])


def test_uneven_devices():  # pytorch/pytorch#22192
    batch = jnp.array([0, 0, 3, NAN]), jnp.array([1, 1, 1, 0])
    got = spread("pmap", 2, lambda _, b, axis: normalise(*b, axis_name=axis)[2], None, batch)
    assert_close(got, (np.array([1]), np.array([2])), 1e-6)


def test_batch_norm_under_accumulation():  # pytorch/pytorch#46516
    def loss_fn(params, state, batch):
        x, place = batch.data
        y, state = jt.batchnorm_apply(params, state, x, training=True, mask=batch.mask)
        return jt.Loss(y[:, 0], state=state, metrics=4 * y * place)

    batch = jnp.array([[0.0], [2], [10], [12]]), jnp.eye(4)
    got = jt.accumulate_grads(
        loss_fn, *jt.batchnorm_init(1), batch, micro_batches=2, norm_over="batch"
    )
    assert_close(got.metrics, np.array([-1.177, -0.784, 0.784, 1.177]), 5e-4)
    assert_close(got.state, jt.BatchNormState(np.array([0.6]), np.array([3.5])), 1e-6)


def test_repeats_in_evaluation():  # pytorch/pytorch#25162
    workers = [jt.DistributedDataset(np.array([1.0, 0, 0]), 2, rank) for rank in range(2)]
    batches = [batch for worker in workers for batch in worker.batches(2, last="pad")]
    assert jt.evaluate(lambda p, s, batch: batch.data, None, None, batches).loss == pytest.approx(
        1 / 3
    )


def test_workers_out_of_step():  # pytorch/pytorch#33148
    workers = [jt.DistributedDataset(np.arange(3), 2, rank) for rank in range(2)]
    assert [len(list(worker.batches(2))) for worker in workers] == [2, 2]


def clip(grad, threshold, **options):
    transformation = jt.clip_gradients(threshold, **options)
    return transformation.update(grad, transformation.init(grad))[0]


def test_overflow_in_a_norm():  # facebookresearch/fairscale#263
    grad = jnp.array([300, 400], jnp.float16)
    assert jt.grad_stats(grad).norm == 500
    assert_same(clip(grad, 1.0), np.array([0.6, 0.8], np.float16))


def test_a_shards_norm():  # pytorch/pytorch#72548
    clipped = jax.pmap(lambda grad: clip(grad, 1.0, axis_name="i"), "i")(jnp.array([3.0, 4.0]))
    assert_close(clipped, np.array([0.6, 0.8]), 1e-6)


def test_zero_over_zero():  # google-deepmind/optax#1752
    assert clip(jnp.zeros(1), 0.0) == 0
    assert np.isfinite(jax.grad(clip)(0.0, 0.0))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("sparse_updates", "want"), [(False, -3.75), (True, -3.5)])
def test_untouched_rows(sparse_updates, want, lazy):  # clab/dynet#70
    trainer = jt.momentum_sgd(1.0, 0.5, sparse_updates=sparse_updates, lazy=lazy)
    table = jnp.zeros(1)
    state = trainer.init(table)
    for row, grad in [(0, 1.0), (1, NAN), (0, 2.0)]:
        updates, state = trainer.update(
            jt.Rows(jnp.array([row]), jnp.array([grad]), 1), state, table
        )
        table = jt.apply_updates(table, updates)
    assert float(jt.settle(table, state)[0][0]) == pytest.approx(want)


@pytest.mark.parametrize(("inside", "want"), [(True, -2.0), (False, -1.19)])
def test_rate_changes(inside, want):  # apache/mxnet#15533
    optimizer = jt.momentum(lambda count: 0.1**count, rate_in_velocity=inside)
    assert descend(optimizer, [1.0, 1.0]) == pytest.approx(want)


@pytest.mark.parametrize(("unbiased", "want"), [(False, 1.0), (True, 1.1)])
def test_variance_convention(unbiased, want):  # pytorch/pytorch#1410
    assert float(normalise([0, 2], unbiased=unbiased)[1].var[0]) == pytest.approx(want)


def window(optimizer, grads):
    state = optimizer.init(jnp.zeros_like(grads[0]))
    for grad in grads:
        update, state = jax.jit(optimizer.update)(grad, state)
    return update, state


def test_a_sum_that_outgrows_its_dtype():  # deepspeedai/DeepSpeed#1800
    grads, guarded = jnp.full(2, 40000, jnp.float16), optax.apply_if_finite(optax.sgd(0.5), 1)
    update, _ = window(jt.accumulate(guarded, 2, average=False), grads)
    assert (update, update.dtype) == (-40000, jnp.float16)
    for inner in (optax.sgd(1.0), optax.sgd(0.5, 0.9)):  # No update, or no velocity, can hold it.
        update, state = window(jt.accumulate(inner, 2, average=False), grads)
        assert (update, state.dropped) == (0, 1)
        assert_same(state.inner_state, inner.init(grads[0]))


@pytest.mark.parametrize("average", [False, True])
def test_overflow_on_adding(average):
    optimizer, grads = jt.accumulate(optax.sgd(1.0), 2, average=average), [3e38, 3e38, 1.0, 1.0]
    assert descend(optimizer, grads) == (-1 if average else -2)
    assert window(optimizer, jnp.array(grads))[1].dropped == 1


def test_the_total_weight_goes_on_past_float32s_integers():
    optimizer = jt.accumulate(optax.sgd(1.0), 3)
    state, update = optimizer.init(0.0), jax.jit(optimizer.update)
    for weight in [2.0**24] + [1.0] * 100:
        _, state = update(1.0, state, weight=weight)
    assert state.total_weight == 2**24 + 100


def test_inputs_far_from_zero_lose_no_more_in_pieces_than_whole():
    rng = np.random.default_rng(0)
    x, w, y = (rng.normal(size=shape).astype("f4") for shape in [(256, 16), (16, 16), (256, 16)])
    x, (norm, state) = x + 1e4, jt.batchnorm_init(16)

    def loss_fn(w, state, batch):
        h, state = jt.batchnorm_apply(norm, state, batch.data[0] @ w, training=True)
        return jt.Loss((jnp.tanh(h) - batch.data[1]) ** 2, state=state)

    def plain(w):
        h = np.float64(x) @ w
        h = (h - h.mean(0, keepdims=True)) / jnp.sqrt(h.var(0, keepdims=True) + 1e-5)
        return ((jnp.tanh(h) - y) ** 2).mean()

    with jax.enable_x64():
        truth = np.asarray(jax.grad(plain)(np.float64(w)))
    whole, cut = (
        np.linalg.norm(
            jt.accumulate_grads(loss_fn, w, state, (x, y), micro_batches=k).grads - truth
        )
        for k in (1, 4)
    )
    assert cut < 2 * whole < 0.02 * np.linalg.norm(truth)


@pytest.mark.parametrize("norm_over", [None, "micro_batch"])
def test_frozen_weights_in_the_state_stay_where_they_are(norm_over):
    def loss_fn(w, state, batch):
        return jt.Loss(batch.data @ state["base"] @ w, state=state | {"n": state["n"] + 1})

    w, state, x = jnp.ones(512), {"base": jnp.eye(512), "n": jnp.zeros(())}, jnp.ones((8, 512))
    options, sgd, mesh = {"micro_batches": 2, "norm_over": norm_over}, optax.sgd(1), mesh_of(4)
    own = jax.shard_map(
        lambda *args: jt.accumulate_grads(loss_fn, *args, axis_name="data", **options).state,
        mesh=mesh,
        in_specs=(jax.P(), jax.P(), jax.P("data")),
        out_specs=jax.P(),
    )
    assert_same(jax.jit(own)(w, state, x), state | {"n": 2 if norm_over else 1})
    step = jt.make_train_step(loss_fn, sgd, mesh=mesh, **options)
    for lowered in jax.jit(own).lower(w, state, x), step.lower(jt.train_init(w, state, sgd), x):
        program = lowered.compile()
        assert sum(size for _, size, _ in collectives(program)) < 600
        assert program.memory_analysis().temp_size_in_bytes < state["base"].nbytes / 10


def test_a_wide_tree_shares_its_reductions():
    grads = [np.full(3, n, np.float32) for n in range(-100, 220)]
    program = jax.jit(jt.grad_stats).lower(grads).compile()
    assert program.as_text().count(" reduce(") < len(grads) / 4
    whole = np.float64(grads)
    assert_close(tuple(program(grads)), (-100, 219, whole.mean(), np.linalg.norm(whole)), 1e-6)


def test_layers_export_with_a_symbolic_batch_size():
    norm = jt.batchnorm_init(4)

    def model(x):
        x = jt.conv2d(x, jnp.ones((3, 3, 1, 4)), padding=1)
        x, _ = jt.batchnorm_apply(*norm, x, training=False, mask=x[:, 0, 0, 0] > 0, eps=3)
        return jt.max_pool(x, 2), jt.im2col(x, 2)

    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 1"), jnp.float32)
    pooled, _ = jax.export.export(jax.jit(model))(kind).call(jnp.ones((5, 4, 4, 1)))
    assert_close(pooled, np.full((5, 2, 2, 4), 4.5), 1e-6)
