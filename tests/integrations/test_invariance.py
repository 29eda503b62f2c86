"""Through every integration, each split gives the step of plain float64 code."""

import functools
import itertools

import jax
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.integrations.models import OURS, SIZE, THEIRS, X, plain
from tests.support import assert_close, mesh_of, spread

pytestmark = pytest.mark.usefixtures("x64")
# On four devices, the second holds nothing real.
MASK = np.isin(np.arange(SIZE), [0, 2, 6, 7, 8, 9, 10])
BATCH = jt.Batch(np.where(MASK[:, None, None], X, np.nan), MASK)
GROUPS = {"batch": np.zeros(SIZE), 3: np.arange(SIZE) // 3, "micro_batch": np.arange(SIZE) % 3 // 2}


@functools.cache
def truth(norm_over):
    return plain(np.flatnonzero(MASK), GROUPS[norm_over])


def grid():
    runners = itertools.cycle(["pmap", "checked", "auto", "unchecked", "explicit", "vmap", "auto"])
    for library, mode in itertools.product(OURS, [("batch", 1), *((n, 2) for n in GROUPS)]):
        yield library, next(runners), *mode


@pytest.mark.parametrize(("library", "runner", "norm_over", "micro_batches"), list(grid()))
def test_every_split_gives_the_whole_batch(library, runner, norm_over, micro_batches):
    loss_fn, params, state, read = OURS[library]()

    def fn(shared, batch, axis):
        options = {"micro_batches": micro_batches, "norm_over": norm_over, "axis_name": axis}
        return jt.accumulate_grads(loss_fn, *shared, batch, **options)

    got = spread(runner, 4, fn, (params, state), BATCH)
    assert_close((got.loss, *read(got.grads, got.state)), truth(norm_over))


@pytest.mark.parametrize("library", THEIRS)
def test_a_ragged_step_and_a_checkpoint(library, tmp_path):
    loss_fn, params, state, read = OURS[library]()
    mesh, optimizer = mesh_of(2), optax.sgd(1.0)
    step = jt.make_train_step(loss_fn, optimizer, micro_batches=3, mesh=mesh, norm_over="batch")
    end, info = step(jt.train_init(params, state, optimizer, mesh=mesh), X[MASK])
    jt.checkpoint.save(tmp_path, end)
    end = jt.checkpoint.restore(tmp_path, jt.train_init(params, state, optimizer))
    grads = jax.tree.map(np.subtract, params, end.params)
    assert_close((info.loss, *read(grads, end.model_state)), truth("batch"))


@pytest.mark.parametrize(
    ("library", "runner"), list(zip(THEIRS, ["jit", "auto", "explicit"], strict=True))
)
@pytest.mark.every_jax
def test_a_stock_batch_norm_sees_the_whole_batch_and_refuses_padding(library, runner):
    loss_fn, params, state, _ = THEIRS[library]()

    def fn(shared, batch, _=None):
        return jt.accumulate_grads(loss_fn, *shared, batch, micro_batches=2)

    got, want = spread(runner, 4, fn, (params, state), X), plain(np.arange(SIZE), GROUPS["batch"])
    assert_close((got.loss, jt.grad_stats(got.grads).norm), (want[0], optax.tree.norm(want[1])))
    whole = jax.jit(loss_fn)(params, state, jt.Batch(X, np.ones(SIZE, bool)))
    assert_close(got.state, whole.state, 1e-6)  # flax keeps its statistics in float32.
    with pytest.raises(ValueError, match=r"ignores batch\.mask"):
        jax.eval_shape(fn, (params, state), BATCH)
