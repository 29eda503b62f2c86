"""On a batch with a mask, a result is that of the real rows alone, or it is refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jtrain as jt
from jtrain.integrations import nnx as jt_nnx
from tests.support import assert_close, spread

pytestmark = [pytest.mark.every_jax, pytest.mark.usefixtures("x64", "broadcasting")]
RNG = np.random.default_rng(0)
# As many features as rows, so that no shape gives an axis away.
X, W = RNG.normal(size=(6, 6)), RNG.normal(size=(6, 6)) / 2
MASK = np.array([False, True, True, False, True, True])
xent = optax.softmax_cross_entropy_with_integer_labels


def stock_norm(x, mask=None):
    norm = nn.BatchNorm(False, use_bias=False, use_scale=False, force_float32_reductions=False)
    return norm.init_with_output(jax.random.key(0), x, mask=mask)[0]


def our_norm(x, mask, **options):
    layer = jt.batchnorm_init(x.shape[-1], dtype=float)
    return jt.batchnorm_apply(*layer, x, training=True, mask=mask, **options)[0]


def halved(x):
    return lax.while_loop(lambda c: abs(c).max() > 0.1, lambda c: c / 2, lax.stop_gradient(x))


def twice(fn, x):
    fixed = lax.stop_gradient(x)
    return x * lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, fn(c[1])), (0, fixed))[1]


def scores(x, mask):
    return jnp.where(mask, x @ x.T, -1e9)


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] += lax.stop_gradient(x).sum()
    return x * ref[...]


RIGHT = {
    "rows alone": lambda x, m: jax.nn.softmax(x) * x.mean(1, keepdims=True),
    "labels": lambda x, m: xent(x, (x[:, 0] > 0).astype(int)) + x[jnp.arange(len(x)), x.argmax(1)],
    "a NumPy row index": lambda x, m: x[np.arange(len(x)), x.argmax(1)],
    "a mask within each row": lambda x, m: x.mean(1, where=m[:, None]) * x[:, 0],
    "an associative scan": lambda x, m: lax.associative_scan(jnp.add, x[:, :5], axis=1),
    "a print": lambda x, m: (jax.debug.callback(lambda _: None, x.mean()), x)[1],
    "a mean": lambda x, m: (x - x.mean(0, where=m[:, None])) ** 2,
    "a variance": lambda x, m: x.var(where=m[:, None], ddof=1),
    "a product with the mask": lambda x, m: (x.sum(1) * m).sum() / m.sum(),
    "a matrix product with it": lambda x, m: m.astype(float) @ x**2 @ x[:, :].T / m.sum(),
    "two means whose lengths cancel": lambda x, m: (x[:, 0] * m).mean() / m.mean(dtype=float),
    "a token mask": lambda x, m: x.mean(where=m[:, None] & (x > 0)),
    "flattened tokens": lambda x, m: x.ravel().mean(where=jnp.repeat(m, 6)),
    "two views": lambda x, m: jnp.concatenate([x, x**2]).mean(where=jnp.tile(m, 2)[:, None]),
    "NaN for padding": lambda x, m: jnp.nansum(jnp.where(m, x[:, 0], jnp.nan)),
    "a maximum of copies": lambda x, m: x - x.max() + x.min(0),
    "negatives": lambda x, m: -jnp.diag(jax.nn.log_softmax(scores(x, m))),
    "negatives by label": lambda x, m: xent(scores(x, m), jnp.arange(len(x))),
    "negatives by where": lambda x, m: jax.nn.logsumexp(x @ x.T, 1, where=m),
    "an added mask": lambda x, m: jax.nn.softmax(x @ x.T + (1.0 - m) * -1e30) @ x,
    "hits among negatives": lambda x, m: x[:, 0] * (scores(x, m).argmax(1) == jnp.arange(len(x))),
    "pairs": lambda x, m: ((x @ x.T) ** 2 * (1 - jnp.eye(len(x)))).mean(where=m & m[:, None]),
    "segments": lambda x, m: jax.ops.segment_sum(x * m[:, None], x.argmax(1), 6).var(),
    "a spare segment": lambda x, m: jax.ops.segment_sum(x, jnp.where(m, x.argmax(1), 6), 6).var(),
    "a running sum": lambda x, m: (x * m[:, None]).cumsum(0),
    "flax's batch norm": lambda x, m: stock_norm(x, m[:, None]) ** 3,
    "jtrain's": lambda x, m: our_norm(x, m) ** 3,
    "a slope through it": lambda x, m: jax.grad(lambda x: (our_norm(x, m) ** 3).sum())(x) ** 2,
    "a scan": lambda x, m: lax.scan(lambda h, t: (h * t - t.mean(where=m), h), x[:, 0], x.T)[0],
    "a map over the rows": lambda x, m: lax.map(jnp.sort, x) * jnp.arange(6),
    "a loop for each row": lambda x, m: x * jax.vmap(halved)(x),
    "a loop for all": lambda x, m: twice(lambda c: c - c.mean(where=m[:, None]), x),
    "a branch": lambda x, m: lax.cond(x.sum(where=m[:, None]) > 0, jnp.sin, jnp.cos, x),
    "a checkpoint": lambda x, m: jax.checkpoint(lambda x: x * x.sum(0, where=m[:, None]))(x),
}
WRONG = {
    "a mean": lambda x, m: x - x.mean(0),
    "a scalar mean": lambda x, m: x.mean(),
    "a mean of masked rows": lambda x, m: (x * m[:, None]).mean(),
    "the length": lambda x, m: x / len(x),
    "its logarithm": lambda x, m: x - np.log(len(x)),
    "a count of ones": lambda x, m: x * jnp.ones_like(x).sum(),
    "a NumPy ramp": lambda x, m: x * np.linspace(0, 1, len(x))[:, None],
    "the share of real rows": lambda x, m: x * m.mean(),
    "an unmasked sum": lambda x, m: x - x.sum(0) / m.sum(),
    "a mask that was undone": lambda x, m: jnp.exp(x * m[:, None]).sum() / m.sum(),
    "a mask on one term": lambda x, m: (x * m[:, None] + x).sum(),
    "a mask from its count": lambda x, m: (jnp.arange(len(x)) < m.sum()) @ x.sum(1),
    "the opposite mask": lambda x, m: x.sum(where=~m[:, None]),
    "a mask along the features": lambda x, m: (x * m).sum(),
    "zeros in a maximum": lambda x, m: (-abs(x) * m[:, None]).max(),
    "a reversal": lambda x, m: x * x[::-1],
    "a masked reversal": lambda x, m: x * (x * m[:, None])[::-1],
    "a roll": lambda x, m: x * jnp.roll(x, 1, 0),
    "a permutation": lambda x, m: x * jax.random.permutation(jax.random.key(0), x),
    "a gather": lambda x, m: x * (x * m[:, None])[x.argmax(1) % 2],
    "a scatter": lambda x, m: jnp.zeros_like(x).at[x.argmax(1) % 2].add(x * m[:, None]),
    "the last row": lambda x, m: x * x[-1],
    "a dynamic slice": lambda x, m: x * lax.dynamic_slice_in_dim(x, m.sum(), 1),
    "differences": lambda x, m: jnp.diff(x, axis=0).sum(where=m[1:, None]),
    "a median": lambda x, m: x - jnp.median(x, 0),
    "a running sum": lambda x, m: x.cumsum(0),
    "a transposed square": lambda x, m: x * x.T,
    "negatives": lambda x, m: jax.nn.logsumexp(x @ x.T, 1),
    "pairs with one side masked": lambda x, m: (x @ x.T).sum(where=m),
    "neighbours by reshape": lambda x, m: jnp.repeat(x.reshape(-1, 2, 6).sum(1), 2, 0),
    "a convolution along the rows": lambda x, m: jnp.convolve(x[:, 0], jnp.ones(3), "same"),
    "a histogram": lambda x, m: x * jnp.bincount(x.argmax(1), length=6),
    "flax's batch norm": lambda x, m: stock_norm(x),
    "a scan": lambda x, m: lax.scan(lambda h, _: (h - h.mean(0), None), x, length=2)[0],
    "a scan over the rows": lambda x, m: lax.scan(lambda h, r: (h + r, h), jnp.zeros(6), x)[1],
    "a mean in a while": lambda x, m: twice(lambda c: c - c.mean(0), x),
    "a roll in a while": lambda x, m: twice(lambda c: jnp.roll(c, 1, 0), x),
    "a mask that a while undoes": lambda x, m: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + 1), (0, lax.stop_gradient(x) * m[:, None])
    )[1].sum(),
    "a branch": lambda x, m: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "a callback": lambda x, m: x * jax.pure_callback(np.flipud, x, lax.stop_gradient(x)),
    "a ref": lambda x, m: through_a_ref(x),
    "the length, at one size only": lambda x, m: x.reshape(6, 6) * (1 / len(x)),
    "rows that are emptied": lambda x, m: x.mean(1, where=m[:, None]) * x.sum(where=m[:, None]),
    "one size only": lambda x, m: (x.reshape(6, 6) * m[:, None]).mean(),
    "losses of two views": lambda x, m: jnp.concatenate([x, x]),
}


def of(fn):
    return lambda w, _, batch: fn(batch.data @ w, batch.mask)


def padded():
    return jt.Batch(np.where(MASK[:, None], X, np.nan), MASK)


@pytest.mark.parametrize("name", RIGHT)
def test_a_loss_that_uses_its_mask_is_that_of_the_real_rows(name):
    fn, real = RIGHT[name], X[MASK]
    want = jax.jit(jax.value_and_grad(lambda w: fn(real @ w, jnp.ones(4, bool)).mean()))(W)
    got = jt.accumulate_grads(of(fn), W, None, padded())
    assert_close((got.loss, got.grads), want)


@pytest.mark.parametrize("name", WRONG)
def test_whatever_lets_masked_rows_count_is_refused(name):
    with pytest.raises(ValueError, match=r'batch\.mask.*last="short"'):
        jt.accumulate_grads(of(WRONG[name]), W, None, padded())


@pytest.mark.parametrize(
    "name", ["a scalar mean", "a reversal", "a permutation", "losses of two views", "differences"]
)
def test_and_is_exact_on_default_batches(name):
    fn, (batch,) = WRONG[name], jt.DistributedDataset(X[:3]).batches(8)
    want = jax.value_and_grad(lambda w: fn(X[:3] @ w, jnp.ones(3, bool)).mean())(W)
    got = jt.accumulate_grads(of(fn), W, None, batch, micro_batches=2)
    assert_close((got.loss, got.grads), want)


def test_a_batch_norm_that_is_large_only_at_twice_the_rows():
    x, mask = RNG.normal(size=(4, 64, 200)), np.arange(4) < 3
    loss_fn = lambda w, _, b: our_norm(w * b.data, b.mask) ** 2 / len(b.data)  # noqa: E731
    with pytest.raises(ValueError, match="length of the batch"):
        jt.accumulate_grads(loss_fn, 1.0, None, jt.Batch(x, mask))


def test_a_refusal_names_the_line():
    with pytest.raises(ValueError, match=r"^rev of .*test_masks.py:\d+"):
        jt.accumulate_grads(of(WRONG["a reversal"]), W, None, padded())
    with pytest.raises(ValueError, match=r"^div of .*test_masks.py:\d+.*length of the batch"):
        jt.accumulate_grads(of(WRONG["a mean of masked rows"]), W, None, padded())


def test_a_loss_that_is_written_for_one_size():
    def fn(x, m):
        return x.reshape(6, 2, 3).mean(1).mean(where=m[:, None])

    assert_close(jt.accumulate_grads(of(fn), W, None, padded()).loss, (X[MASK] @ W).mean())


@pytest.mark.parametrize("call", [jt.evaluate, jt.predict])
def test_evaluation_and_prediction_are_checked_too(call):
    with pytest.raises(ValueError, match=r"ignores batch\.mask"):
        call(of(WRONG["a roll"]), W, None, [padded()])


def test_a_stock_batch_norm_is_exact_by_default_and_refused_on_padding():
    model = nnx.BatchNorm(1, momentum=0, rngs=nnx.Rngs(0))
    parts = jt_nnx.split(model, lambda model, batch: model(batch.data))
    dataset = jt.DistributedDataset(np.float32([[0], [10], [20]]))
    assert jt.accumulate_grads(*parts, *dataset.batches(8)).state["mean"] == 10
    with pytest.raises(ValueError, match=r"ignores batch\.mask"):
        jt.accumulate_grads(*parts, *dataset.batches(8, last="pad"))


def test_a_state_or_a_metric_that_counts_padding():
    def loss_fn(w, state, batch, where):
        wrong = {where: batch.data.sum()}
        return jt.Loss(w * batch.data, **{"state": state} | wrong)

    for where in ("state", "metrics"):
        with pytest.raises(ValueError, match=r"ignores batch\.mask"):
            jt.accumulate_grads(lambda *a, w=where: loss_fn(*a, w), 1.0, 0.0, padded())


def test_a_state_with_a_row_for_each_example_sees_the_mask():
    def loss_fn(w, memory, batch):
        return jt.Loss(w * batch.data, state=jnp.where(batch.mask, batch.data[:, 0], memory))

    got = jt.accumulate_grads(loss_fn, 1.0, np.zeros(6), padded())
    assert_close(got.state, X[:, 0] * MASK)


@pytest.mark.parametrize("rows", [1, 3])
def test_collectives_of_the_loss_must_use_the_mask_too(rows):
    def run(fn):
        def each(_, batch, axis):
            return jt.accumulate_grads(of(fn), W, None, batch, axis_name=axis).loss

        batch = jax.tree.map(lambda x: x[: 2 * rows], padded())
        return spread("unchecked", 2, each, None, batch)

    def gathered(x, m):
        others, real = (lax.all_gather(y, "data", tiled=True) for y in (x, m))
        return jax.nn.logsumexp(x @ others.T, 1, where=real)

    z = X[: 2 * rows][MASK[: 2 * rows]] @ W
    assert_close(run(gathered), jax.nn.logsumexp(z @ z.T, 1).mean())
    for wrong in (
        lambda x, m: x - lax.pmean(x, "data"),
        lambda x, m: x - lax.pmax(x.max(), "data"),
    ):
        with pytest.raises(ValueError, match=r"batch\.mask"):
            run(wrong)
