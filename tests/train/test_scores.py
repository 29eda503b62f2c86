"""`evaluate` gives the result of one batch of all the examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jtrain as jt
from tests.support import assert_close, compilations, mesh_of

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("broadcasting")]
RNG = np.random.default_rng(0)
DATA = {
    "x": RNG.normal(3, 1, size=(13, 4)),
    "y": RNG.integers(4, size=13),
    "real": np.arange(4) < RNG.integers(1, 5, size=(13, 1)),
}
W = RNG.normal(size=(4, 4))


def f1(guess, y):
    hit = (guess[:, None] == jnp.arange(4)) & (y[:, None] == jnp.arange(4))
    both = jnp.bincount(guess, length=4) + jnp.bincount(y, length=4)
    return (2 * hit.sum(0) / jnp.maximum(both, 1)).mean()


def recurrent(z):
    def step(carry, column):
        h = jnp.tanh(carry[0] + column)
        return (h, carry[1] + h.sum(), jnp.maximum(carry[2], h.max())), (h**2).mean()

    (_, total, top), means = lax.scan(step, (jnp.zeros(len(z)), 0.0, -jnp.inf), z.T)
    return total, top, means


def everything(w, _, batch):
    x, y, real = (batch.data[name] for name in ("x", "y", "real"))
    z = x @ w
    guess, error = z.argmax(1), z - x
    metrics = {
        "sum": z.sum(),
        "extremes": (z.max(), z.min(0), (z > 9).any(), (z > -9).all()),
        "counts": (real.sum(), jnp.ones_like(y).sum(), batch.mask.sum(), len(y), x.size),
        "a quarter of the sum": z.sum() / 4,
        "means": (
            z.mean(),
            z.mean(0),
            z.mean(1).mean(),
            (z / len(z)).sum(),
            z.sum() * (1 / len(z)),
        ),
        "token accuracy": ((error > 0) & real).sum() / real.sum(),
        "normalised weights": (error * (real / real.sum())).sum(),
        "rmse": jnp.sqrt((error**2).mean()),
        "perplexity": jnp.exp(optax.softmax_cross_entropy_with_integer_labels(z, y).mean()),
        "f1": f1(guess, y),
        "confusion": jnp.full((4, 4), 0.5).at[y, guess].add(1),
        "confusion by product": jax.nn.one_hot(y, 4).T @ jax.nn.one_hot(guess, 4),
        "best of each class": jax.ops.segment_max(z[:, 0], y, 4),
        "spread": (z.var(), z.std(0, ddof=1), z.std() / np.sqrt(len(z)), jnp.cov(z.T)),
        "r2": 1 - (error**2).sum() / ((x - x.mean()) ** 2).sum(),
        "total variance": ((z - z.mean(0)) ** 2).sum(1).mean(),
        "pearson": jnp.corrcoef(z[:, 0], x[:, 0])[0, 1],
        "in a scan": recurrent(z),
        "guarded": lax.cond(real.sum() > 0, lambda: z.sum() / real.sum(), lambda: 0.0),
        "finished in a scan": lax.scan(lambda c, t: (c + t.sum() / t.max(), t.std()), 0.0, z.T),
        "in chunks": lax.map(jnp.sin, z).sum(),
        "a NumPy row index": z[np.arange(len(y)), y].sum(),
        "the gradient of a mean": abs(jax.grad(lambda x: jnp.tanh(x @ w).mean())(x)).sum(),
        "fixed": (jnp.eye(4), (w**2).sum()),
    }
    return (error**2 * real).sum() / real.sum() + 0.1 * (w**2).sum(), metrics


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {}),  # As many examples as features, and a last batch of one.
        (1, {}),
        (2, {"micro_batches": 2}),
        (8, {"mesh": mesh_of(4), "micro_batches": 2}),
        (6, {"mesh": mesh_of(2, explicit=True)}),
    ],
)
def test_plain_code_gives_what_it_gives_on_one_batch(x64, size, options):
    loss, metrics = everything(W, None, jt.Batch(DATA, np.ones(13, bool)))
    batches = jt.DistributedDataset(DATA).batches(size, seed=0, mesh=options.get("mesh"))
    got = jt.evaluate(everything, W, None, batches, **options)
    assert_close(got, jt.Evaluation(loss, 13, metrics))


def of(fn):
    return lambda params, state, batch: fn(batch.data)


def test_centred_rows_that_are_summed_or_moved_within_each_example(x64):
    def fn(x):
        c, p = x - x.mean(0), jax.nn.softmax(x)
        images = x.reshape(-1, 2, 2)
        return (c**2).sum(1).mean(), {
            "inception score": jnp.exp((p * (jnp.log(p) - jnp.log(p.mean(0)))).sum(1).mean()),
            "two columns": (c[:, 0] * c[:, -1]).mean(),
            "images": ((images - images.mean(0)).reshape(len(x), -1) ** 3).mean(1).mean(),
            "products": (jax.vmap(jnp.dot)(c, c).mean(), jnp.einsum("bd,bd->d", c, c)),
            "towards the centre": (x @ x.mean(0)).var(),
            "squares": [(y**2).mean() for y in (abs(c), jnp.linalg.norm(c, axis=1))],
            "a float's power": (c**2.0).mean(),
            "in units of the spread": abs(x / x.std(0)).mean(),
            "stacked": jnp.stack([c[:, 0], x[:, 1] / x.sum()], 1).T @ jnp.hstack([c, x]),
            "each column's correlation": jax.vmap(jnp.corrcoef, 1)(x, x**2),
        }

    loss, metrics = fn(jnp.asarray(DATA["x"]))
    got = jt.evaluate(of(fn), None, None, jt.DistributedDataset(DATA["x"]).batches(4))
    assert_close(got, jt.Evaluation(loss, 13, metrics))


@pytest.mark.parametrize("last", ["short", "pad"])
def test_weights_of_a_loss_that_are_divided_by_their_sum(x64, last):
    def loss_fn(params, state, batch):
        x, w = batch.data
        return jt.Loss(x, w / w.sum(where=batch.mask), metrics=x**2)

    w = np.float64(DATA["y"] * (np.arange(13) > 3))  # The first batch has no weight.
    x = DATA["x"][:, 0]
    batches = jt.DistributedDataset((np.where(w, x, np.nan), w)).batches(4, last=last)
    want = jt.Evaluation(np.average(x, weights=w), 1, np.average(x**2, weights=w))
    assert_close(jt.evaluate(loss_fn, None, None, batches), want)


def test_a_complex_mean(x64):
    def coherence(x):
        return abs(jnp.exp(1j * x).mean())

    got = jt.evaluate(of(coherence), None, None, jt.DistributedDataset(DATA["x"]).batches(4))
    assert_close(got.loss, abs(np.exp(1j * DATA["x"]).mean()))


def test_sums_and_maxima():
    batches = jt.DistributedDataset(np.arange(10.0)).batches(4)
    got = jt.evaluate(of(lambda x: (x, [x.sum(), x.max()])), None, None, batches)
    assert got == (4.5, 10, [45, 9])


def test_rows_that_pass_through_foreign_code():
    def fn(x):
        return jax.pure_callback(np.square, x, x).sum()

    assert jt.evaluate(of(fn), None, None, np.split(np.arange(4.0), 2)).loss == 14


def test_masked_batches_and_empty_ones(x64):
    def loss_fn(w, _, batch):
        z, real = batch.data @ w, batch.mask[:, None]
        return z.mean(where=real), [z.var(0, where=real), (-abs(z)).max(), batch.mask.sum()]

    x = DATA["x"]
    nothing = jt.Batch(x[:5] * np.nan, np.zeros(5, bool))
    batches = [nothing, x[:0], *jt.DistributedDataset(x[:9]).batches(5, last="pad"), x[9:]]
    loss, metrics = loss_fn(W, None, jt.Batch(x, np.ones(13, bool)))
    assert_close(jt.evaluate(loss_fn, W, None, batches), jt.Evaluation(loss, 13, metrics))


def test_batches_of_different_widths():  # huggingface/transformers#39241
    def loss_fn(params, state, batch):
        hit, real = batch.data
        return hit.mean(), (hit * real).sum() / real.sum()

    batches = [(np.ones((2, 9)), np.ones((2, 9))), (np.zeros((2, 1)), np.ones((2, 1)))]
    assert_close(jt.evaluate(loss_fn, None, None, batches), jt.Evaluation(0.9, 4, 0.9), 1e-6)
    with pytest.raises(ValueError, match=r"result\.metrics is made of other totals"):
        jt.evaluate(of(lambda x: (x[0], x[0].mean(0))), None, None, batches)


def test_a_matrix_is_not_read_as_rows():
    loss_fn, x = of(lambda x: (x, [jnp.eye(2), x.T @ x, jnp.ones(len(x))])), DATA["x"][:, :2]
    want = [np.eye(2), x.T @ x, 1]
    got = jt.evaluate(loss_fn, None, None, jt.DistributedDataset(x).batches(2))
    assert_close(got.metrics, want, 1e-5)
    assert_close(jt.accumulate_grads(loss_fn, 1.0, None, x[:2]).metrics[0], np.eye(2))
    for fn in (lambda x: jnp.eye(2), lambda x: x.T):
        with pytest.raises(ValueError, match="needs a row for each"):
            jt.predict(of(fn), None, None, [x[:2]])


def test_other_couplings_belong_to_their_batch(x64):
    def negatives(x):
        return -jnp.diag(jax.nn.log_softmax(x @ x.T))

    def coupled(x):
        return negatives(x).mean(), [jnp.median(x), negatives(x).sum(), (x * x[::-1]).max()]

    batches = list(jt.DistributedDataset(DATA["x"]).batches(4))
    each = [coupled(batch.data) for batch in batches]
    loss, metrics = jax.tree.map(lambda *x: np.average(x, weights=[4, 4, 4, 1]), *each)
    assert_close(jt.evaluate(of(coupled), None, None, batches), jt.Evaluation(loss, 13, metrics))
    assert_close(jt.evaluate(of(negatives), None, None, batches).loss, loss)


def test_a_variance_does_not_cancel_and_a_count_stays_exact():
    x = np.float32(RNG.normal(1e4, 1, size=1000))
    loss_fn = of(lambda x: (x.var(), jnp.full(len(x), 2**15 + 1).sum() + 1))
    got = jt.evaluate(loss_fn, None, None, jt.DistributedDataset(x).batches(7))
    assert_close(got.loss, np.float64(x).var(), 1e-3)
    assert int(got.metrics) == 1000 * (2**15 + 1) + 1


def test_a_loss_that_takes_one_size_only():
    loss_fn = of(lambda x: (x.reshape(4, 1).mean(), x.reshape(4).sum()))
    batches = list(np.arange(8.0).reshape(2, 4))
    assert jt.evaluate(loss_fn, None, None, batches) == (3.5, 8, 28)
    assert jt.evaluate(of(lambda x: x.reshape(4, 1).var()), None, None, batches).loss == 5.25
    with pytest.raises(ValueError, match="length of the batch"):  # It may be 25 * len(x).
        jt.evaluate(of(lambda x: x.reshape(4).sum() / 100), None, None, batches)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.map(jnp.sin, x, batch_size=3).var() + len(x),
        lambda x: jnp.concatenate([jnp.sin(x[i : i + 2]) for i in range(0, len(x), 2)]).var(),
        lambda x: x + 16 / len(x),
        lambda x: x[:, None].squeeze() ** 2,
    ],
)
def test_functions_whose_trace_depends_on_the_length(x64, fn):
    x = np.arange(9.0)
    got = jt.evaluate(of(fn), None, None, jt.DistributedDataset(x).batches(4))
    assert_close(got.loss, fn(x).mean())


@pytest.mark.parametrize("fn", [sum, lambda x: lax.scan(lambda c, a: (c + a, None), 0.0, x)[0]])
def test_a_sum_that_is_taken_step_by_step_is_not_averaged(fn):
    with pytest.raises(ValueError, match="one by one"):
        jt.evaluate(of(fn), None, None, [np.ones(4)] * 2)


def test_a_scalar_that_the_batches_share():
    loss_fn, x = of(lambda data: data[0].sum() * data[1]), np.ones(4)
    assert jt.evaluate(loss_fn, None, None, [(x, 2.0), (x, 2.0)]).loss == 16
    assert jt.evaluate(loss_fn, None, None, [(x, 2.0), (x, 4.0)]).loss == 12


def test_totals_beyond_the_range_of_float16():
    loss_fn = of(lambda x: x.sum() / len(x))
    assert jt.evaluate(loss_fn, None, None, [np.ones(600, np.float16)] * 120).loss == 1


def test_a_length_that_does_not_add_up_is_refused():
    with pytest.raises(ValueError, match=r"test_scores.py.*batch\.mask\.sum\(\)"):
        jt.evaluate(of(lambda x: x.sum() / (len(x) + 1)), None, None, [np.ones(4)] * 2)


def test_keys_do_not_depend_on_the_batch_size():
    def loss_fn(params, state, batch):
        return jax.vmap(jax.random.normal)(batch.keys)

    dataset, key = jt.DistributedDataset(np.zeros(10)), jax.random.key(0)
    whole, cut = (jt.evaluate(loss_fn, None, None, dataset.batches(n), key=key) for n in (10, 3))
    assert_close(cut, whole, 1e-6)


def test_many_batches_compile_once_for_each_shape_and_hold_no_more_memory():
    def run(count):
        def batches():
            for index in range(count):
                held.append(len(jax.live_arrays()) if index % 100 == 10 else 0)
                yield np.ones((4, 3 + index % 2))

        held = []
        with compilations() as compiled:
            jt.evaluate(of(lambda x: (x.mean() + count, x.var())), None, None, batches())
        return len(compiled), set(held) - {0}

    run(20)  # What all evaluations share is compiled now.
    few, (many, held) = run(30)[0], run(1000)
    assert many == few <= 3 and len(held) == 1
