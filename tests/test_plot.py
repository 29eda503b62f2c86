"""What a step reports, as numbers and as pictures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.support import assert_close

# The gradient of step i is SCALES[i] times these.
GRADS = {"a": {"w": np.array([3.0, -4.0, 0.0])}, "b": np.array([12.0, 1e-30, 0.25, 0.3])}
SCALES = [1.0, 2.0, np.nan, 100.0]


def loss_fn(params, state, batch):
    total = params["a"]["w"] @ GRADS["a"]["w"] + params["b"] @ GRADS["b"]
    return jt.Loss(batch.data * (total + 1), metrics={"x": batch.data, "pair": jnp.ones(2)})


@functools.cache
def run(**options):
    step = jt.make_train_step(loss_fn, optax.sgd(0), donate=False, **options)
    state = jt.train_init({"a": {"w": jnp.zeros(3)}, "b": jnp.zeros(4)}, None, optax.sgd(0))
    return [step(state, np.array([scale]))[1] for scale in SCALES]


def test_scalars_are_a_flat_dict_of_floats():
    shared = {"loss": 1, "weight": 1, "skipped": 0, "grad/norm": np.sqrt(169.1525)}
    shared |= {"metrics/x": 1, "metrics/pair/0": 1, "metrics/pair/1": 1}
    whole = run()[0].scalars()
    assert {type(value) for value in whole.values()} == {float}
    assert_close(whole, shared | {"grad/min": -4, "grad/max": 12, "grad/mean": 1.65}, 1e-6)
    by_leaf = run(histograms=True)[0].scalars()
    assert_close({name: by_leaf[name] for name in shared}, shared, 1e-6)
    assert (by_leaf["grad/a/w/norm"], by_leaf["grad/b/max"]) == (5, 12)


@pytest.mark.parametrize("steps", [1, 2])
def test_scalars_of_stacked_infos_list_those_of_each_step(steps):
    step = jt.make_train_step(loss_fn, optax.sgd(0), histograms=True)
    state = jt.train_init(jax.tree.map(np.zeros_like, GRADS), None, optax.sgd(0))
    _, stacked = jax.lax.scan(step, state, np.array(SCALES[:steps])[:, None])
    rows = [info.scalars() for info in run(histograms=True)[:steps]]
    assert_close(stacked.scalars(), {name: [row[name] for row in rows] for name in rows[0]}, 1e-6)
    assert jt.plot.loss(stacked).axes[0].lines[0].get_ydata().tolist() == SCALES[:steps]


HALVING = optax.exponential_decay(1.0, 1, 0.5)
INJECTED = optax.inject_hyperparams(optax.sgd)(HALVING)
RATES = {
    "injected": optax.chain(optax.clip(9.0), INJECTED),
    "wrapped": jt.dynamic_loss_scale(optax.apply_if_finite(INJECTED, 3)),
    "momentum": jt.momentum_sgd(HALVING, momentum=0.0),
    "injected momentum": optax.inject_hyperparams(jt.momentum)(HALVING, momentum=0.0),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(3)),
}


def steps_of(optimizer, params):
    """Returns the parameters after two steps along a gradient of ones, and the steps' scalars."""
    step = jt.make_train_step(lambda params, *_: sum(jax.tree.leaves(params)), optimizer)
    state, first = step(jt.train_init(params, None, optimizer), np.ones(1))
    state, second = step(state, np.ones(1))
    return state.params, first.scalars(), second.scalars()


@pytest.mark.parametrize("name", RATES)
def test_the_learning_rate_is_that_by_which_the_step_moved(name):
    params, first, second = steps_of(RATES[name], 0.0)
    assert (first["learning_rate"], second["learning_rate"]) == (1, -params - 1)


def test_several_learning_rates_are_named_and_a_parameter_is_none():
    parts = optax.partition({"body": INJECTED, "head": jt.momentum(2.0)}, ["body", "head"])
    scalars = steps_of(parts, [0.0, 0.0])[2]
    assert (scalars["learning_rate/body"], scalars["learning_rate/head"]) == (0.5, 2)
    assert "learning_rate" not in steps_of(optax.adam(0.1), {"learning_rate": 0.0})[2]


def test_histograms_count_magnitudes_as_numpy_does():
    edges = np.concatenate([[0], 2.0 ** np.arange(-47, 16), [np.inf]])
    for scale, info in zip(SCALES, run(histograms=True), strict=True):
        want = np.histogram(np.abs(scale * GRADS["b"]), edges)[0]
        assert info.grad_stats["b"].histogram.tolist() == want.tolist()
    assert jt.format_stats(info.grad_stats).splitlines()[1].split()[:3] == ["a/w", "-400", "300"]


def test_the_histogram_of_a_table_counts_each_listed_row_once():
    step = jt.make_train_step(
        lambda table, state, batch: jt.lookup(table, batch.data).sum(1),
        optimizer := jt.momentum_sgd(),
        sparse=lambda ids: ids,
        histograms=True,
    )
    _, info = step(jt.train_init(jnp.ones((9, 2)), None, optimizer), np.array([5, 5, 5, 7]))
    counts = np.asarray(info.grad_stats.histogram)
    assert (counts.sum(), counts[48 - 2], counts[48 - 1]) == (4, 2, 2)  # At 1/4 and at 3/4.


def test_the_loss_picture_holds_the_run_and_marks_the_skipped_step():
    left, right = jt.plot.loss(run(), start=10).axes
    np.testing.assert_array_equal(left.lines[0].get_xydata().T, [[10, 11, 12, 13], SCALES])
    np.testing.assert_allclose(right.lines[0].get_ydata(), np.multiply(SCALES, 13.00586), 1e-5)
    assert [line[0, 0] for line in left.collections[0].get_segments()] == [12]


def test_the_layers_picture_has_a_line_for_each_chosen_leaf():
    norm, largest, mean = jt.plot.layers(run(stats_by_leaf=True), only="a/").axes
    for axes, factor in ((norm, 5), (largest, 4), (mean, 1 / 3)):
        (line,) = axes.lines
        np.testing.assert_allclose(line.get_ydata(), np.multiply(SCALES, factor), 1e-6)


def test_the_histogram_picture_shows_the_first_and_the_last_steps():
    (axes,) = jt.plot.histograms(run(histograms=True), only="a/").axes
    peaks = [
        data.edges[:-1][data.values > 0].tolist() for data in (p.get_data() for p in axes.patches)
    ]
    assert peaks == [[2, 4], [256]]
    assert axes.texts[0].get_text() == " 33% zero"


@pytest.mark.parametrize("steps", [slice(None), slice(2, 3)], ids=["all", "only NaN"])
@pytest.mark.parametrize(("options", "count"), [({}, 2), ({"histograms": True}, 6)])
def test_the_summary_draws_what_there_is(options, count, steps):
    figure = jt.plot.summary(run(**options)[steps])
    assert len(figure.axes) == count and figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: jt.plot.loss([]), "one step or more"),
        (lambda: jt.plot.loss(run()[0]), "a list of"),
        (lambda: jt.plot.layers(run()), "stats_by_leaf=True"),
        (lambda: jt.plot.histograms(run(stats_by_leaf=True)), "histograms=True"),
        (lambda: jt.plot.layers(run(stats_by_leaf=True), only="c"), "They are: a/w, b"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake()
