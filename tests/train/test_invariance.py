"""One batch, any split: the same step as plain float64 code on the whole batch."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.support import assert_close, mesh_of, plain_batchnorm, spread

pytestmark = pytest.mark.usefixtures("x64")
SIZE, TOKENS, WIDTH = 24, 3, 4
MASKS = {
    "none": None,
    "ragged": np.arange(SIZE) < 19,
    # On four devices, the first and the third hold nothing real.
    "holes": np.isin(np.arange(SIZE), [6, 7, 9, 11, 18, 19, 20, 22, 23]),
}


def setup(mask):
    rng = np.random.default_rng(0)
    params, state = {}, {"gain": np.array(1.5)}
    for name in ("stem", "left", "right", "frozen", "head"):
        norm = jt.BatchNormParams(rng.uniform(0.5, 1.5, WIDTH), rng.normal(size=WIDTH))
        params[name] = {"w": rng.normal(size=(WIDTH, WIDTH)), "norm": norm}
        state[name] = jt.BatchNormState(rng.normal(size=WIDTH), rng.uniform(0.5, 2, WIDTH))
    lengths = rng.integers(1, TOKENS + 1, SIZE)
    data = {
        "x": 1000 + rng.normal(size=(SIZE, TOKENS, WIDTH)),
        "y": rng.normal(size=(SIZE, TOKENS)),
        "weights": rng.uniform(0.5, 2, (SIZE, TOKENS)) * (np.arange(TOKENS) < lengths[:, None]),
    }
    return params, state, data, MASKS[mask]


def network(norm, params, state, data, keys):
    """Inputs far from zero, parallel branches, a residual, a frozen layer and dropout."""
    new = dict(state)

    def block(name, x):
        y, new[name] = norm(name, params[name]["norm"], state[name], x @ params[name]["w"])
        return jnp.tanh(y)

    x = block("stem", data["x"])
    x = x + block("left", x) * block("right", x)
    x = x * jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, x.shape[1:]))(keys)
    prediction = state["gain"] * block("head", block("frozen", x)).sum(-1)
    return (prediction - data["y"]) ** 2, new, {"token": prediction, "example": x.sum((1, 2))}


def loss_fn(params, state, batch):
    tokens = batch.mask[:, None] & (batch.data["weights"] > 0)

    def norm(name, p, s, x):
        return jt.batchnorm_apply(p, s, x, training=name != "frozen", mask=tokens)

    values, state, metrics = network(norm, params, state, batch.data, batch.keys)
    return jt.Loss(values, batch.data["weights"], state, metrics)


def plain(params, state, data, mask, key, groups):
    """Drops the masked examples, and differentiates the textbook formulas."""
    rows = np.arange(SIZE) if mask is None else np.flatnonzero(mask)
    data = {name: leaf[rows] for name, leaf in data.items()}
    weights = data["weights"]

    def norm(name, p, s, x):
        if name != "frozen":
            return plain_batchnorm(p, s, x, weights > 0, groups[rows])
        mean, var, gamma, beta = (leaf[None, None] for leaf in (*s, *p))
        return (weights > 0)[..., None] * (gamma * (x - mean) / jnp.sqrt(var + 1e-5) + beta), s

    def mean(x):
        return (weights * x).sum() / weights.sum()

    def objective(params):
        keys = jnp.stack([jax.random.fold_in(key, int(row)) for row in rows])
        values, new, metrics = network(norm, params, state, data, keys)
        return mean(values), (
            new,
            {"token": mean(metrics["token"]), "example": metrics["example"].mean()},
        )

    (loss, (new, metrics)), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(params)
    return jt.Accumulated(grads, loss, weights.sum(), new, metrics, None)


@functools.cache
def truth(mask, norm_over, devices=1, micro_batches=1):
    position = np.arange(SIZE)
    if norm_over == "micro_batch":
        share = SIZE // devices
        groups = position % share // -(-share // micro_batches)
    else:
        groups = position // (SIZE if norm_over == "batch" else norm_over)
    return plain(*setup(mask), jax.random.key(7), groups)


def poisoned(data, mask):
    if mask is None:
        return jt.Batch(data)
    return jt.Batch(
        {k: np.where(mask.reshape(-1, *[1] * (v.ndim - 1)), v, np.nan) for k, v in data.items()},
        mask,
    )


def grid():
    """Every way of running with every mode; devices, micro-batches and masks take turns."""
    runners = ["jit", "pmap", "checked", "unchecked", "vmap", "auto", "explicit"]
    modes = [
        ("batch", [1]),
        ("batch", [2, 5, 24]),
        ("micro_batch", [2, 4, 3]),
        (3, [2, 1, 5]),
        (5, [3, 1]),
    ]
    masks = list(MASKS)  # Three masks and four counts of devices, so that their turns do not align.
    for (i, runner), (j, (norm_over, counts)) in itertools.product(
        enumerate(runners), enumerate(modes)
    ):
        devices = 1 if runner == "jit" else [4, 2, 4, 3][(i + j) % 4]
        yield runner, devices, counts[i % len(counts)], norm_over, masks[(i + 2 * j) % 3]


# These three have all the kinds of type that an array can have.
TYPED = "jit", "checked", "explicit"
CASES = [pytest.param(*row, marks=[pytest.mark.every_jax] * (row[0] in TYPED)) for row in grid()]


def test_the_grid_pairs_every_mask_with_every_count_of_devices_and_every_mode():
    _, devices, _, modes, masks = zip(*grid(), strict=True)
    for column in (devices, modes):
        assert set(zip(column, masks, strict=True)) == set(itertools.product(column, MASKS))


@pytest.mark.parametrize(("runner", "devices", "micro_batches", "norm_over", "mask"), CASES)
def test_every_split_gives_the_whole_batch(runner, devices, micro_batches, norm_over, mask):
    params, state, data, real = setup(mask)

    def fn(shared, batch, axis):
        options = {"micro_batches": micro_batches, "norm_over": norm_over, "axis_name": axis}
        return jt.accumulate_grads(loss_fn, *shared, batch, key=jax.random.key(7), **options)

    got = spread(runner, devices, fn, (params, state), poisoned(data, real))
    split = (devices, micro_batches) if norm_over == "micro_batch" else ()
    assert_close(got, truth(mask, norm_over, *split))


@pytest.mark.parametrize(
    ("devices", "explicit", "micro_batches", "norm_over"),
    [
        (None, False, 5, "batch"),
        pytest.param(4, False, 2, "batch", marks=pytest.mark.every_jax),
        (4, True, 2, 4),
        (3, True, 1, None),
    ],
)
def test_a_step_on_a_batch_that_the_mesh_does_not_divide(
    devices, explicit, micro_batches, norm_over
):
    params, state, data, real = setup("ragged")
    mesh, key = devices and mesh_of(devices, explicit), jax.random.key(1)
    step = jt.make_train_step(
        loss_fn, optax.sgd(1.0), micro_batches=micro_batches, mesh=mesh, norm_over=norm_over
    )
    start = jt.train_init(params, state, optax.sgd(1.0), key=key, mesh=mesh)
    end, info = step(start, {name: leaf[:19] for name, leaf in data.items()})

    groups = np.arange(SIZE) // (4 if norm_over == 4 else SIZE)
    want = plain(params, state, data, real, jax.random.fold_in(key, 0), groups)
    assert_close(end.params, jax.tree.map(np.subtract, params, want.grads))
    assert_close((end.model_state, info.loss, info.metrics), (want.state, want.loss, want.metrics))


def test_a_whole_run_ends_at_the_same_parameters_on_three_splits():
    params, state, data, _ = setup("none")
    optimizer, ends = jt.momentum_sgd(0.02, clip_threshold=1.0, weight_decay=0.01), []
    for mesh, micro_batches in [(None, 1), (None, 4), (mesh_of(3), 2)]:
        step = jt.make_train_step(
            loss_fn, optimizer, micro_batches=micro_batches, mesh=mesh, norm_over="batch"
        )
        run = jt.train_init(params, state, optimizer, key=jax.random.key(0), mesh=mesh)
        for batch in jt.DistributedDataset(data).batches(
            10, seed=0, epochs=8, mesh=mesh, last="pad"
        ):
            run, _ = step(run, batch)
        ends.append((run.params, run.model_state))
    assert np.abs(ends[0][0]["head"]["w"] - params["head"]["w"]).max() > 0.1
    assert_close(ends[1], ends[0])
    assert_close(ends[2], ends[0])
