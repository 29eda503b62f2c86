"""Pictures of a run, from the `StepInfo`s of its steps, and of a `Plan`.

Each function returns a matplotlib `Figure`, which shows itself in a notebook and has `savefig`.
They need the extra `plot`.
"""

import io
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jtrain._src.core.extras import need
from jtrain._src.microbatch.plan import Plan
from jtrain._src.stats import GradientStats, LeafStats, bin_edges, named_stats
from jtrain._src.train.info import StepInfo

__all__ = ["histograms", "layers", "loss", "plan", "summary"]
_BLUE, _RED, _GREY = "#2a7ab0", "#c8553d", "#777777"


class _Run(NamedTuple):
    steps: np.ndarray
    infos: list[StepInfo]
    only: str


class _Panel(NamedTuple):
    inches: float
    draw: Callable[[Any], None]


def loss(infos: Iterable[StepInfo], *, start: int = 0) -> Any:
    """Draws the loss and the gradient norm over the steps, and marks skipped steps.

    Args:
      infos: the `StepInfo` of each step, in order, or as `scan` has stacked them.
      start: the number of the first step.

    Returns:
      A matplotlib `Figure`.

    Raises:
      ValueError: if there are no steps.

    Examples:
      >>> sgd = optax.sgd(0.1)
      >>> step = jt.make_train_step(lambda w, _, batch: w * batch.data, sgd)
      >>> _, info = step(jt.train_init(1.0, None, sgd), np.ones(4))
      >>> figure = jt.plot.loss([info])
    """
    return _figure([_loss(_fetch(infos, start))])


def layers(infos: Iterable[StepInfo], *, start: int = 0, only: str = "") -> Any:
    """Draws each leaf's gradient norm, largest magnitude and mean over the steps.

    Args:
      infos: the `StepInfo` of each step, in order, or as `scan` has stacked them.
      start: the number of the first step.
      only: keeps the leaves whose path contains this.

    Returns:
      A matplotlib `Figure`.

    Raises:
      ValueError: if the step was made without `stats_by_leaf=True`, or no leaf matches `only`.

    Examples:
      >>> sgd = optax.sgd(0.1)
      >>> step = jt.make_train_step(lambda w, _, batch: w["a"] * batch.data, sgd,
      ...                           stats_by_leaf=True)
      >>> _, info = step(jt.train_init({"a": 1.0}, None, sgd), np.ones(4))
      >>> figure = jt.plot.layers([info])
    """
    return _figure([_layers(_fetch(infos, start, only))])


def histograms(infos: Iterable[StepInfo], *, start: int = 0, only: str = "") -> Any:
    """Draws each leaf's gradient magnitudes, in the first and the last tenth of the steps.

    Args:
      infos: the `StepInfo` of each step, in order, or as `scan` has stacked them.
      start: the number of the first step.
      only: keeps the leaves whose path contains this.

    Returns:
      A matplotlib `Figure`.

    Raises:
      ValueError: if the step was made without `histograms=True`, or no leaf matches `only`.

    Examples:
      >>> sgd = optax.sgd(0.1)
      >>> step = jt.make_train_step(lambda w, _, batch: w * batch.data, sgd, histograms=True)
      >>> _, info = step(jt.train_init(1.0, None, sgd), np.ones(4))
      >>> figure = jt.plot.histograms([info])
    """
    return _figure([_histograms(_fetch(infos, start, only))])


def summary(infos: Iterable[StepInfo], *, start: int = 0, only: str = "") -> Any:
    """Draws `loss`, and below it `layers` and `histograms` if the steps have their statistics.

    Args:
      infos: the `StepInfo` of each step, in order, or as `scan` has stacked them.
      start: the number of the first step.
      only: keeps the leaves whose path contains this.

    Returns:
      A matplotlib `Figure`.

    Raises:
      ValueError: if there are no steps, or no leaf matches `only`.

    Examples:
      >>> sgd = optax.sgd(0.1)
      >>> step = jt.make_train_step(lambda w, _, batch: w * batch.data, sgd)
      >>> _, info = step(jt.train_init(1.0, None, sgd), np.ones(4))
      >>> figure = jt.plot.summary([info])
    """
    run = _fetch(infos, start, only)
    panels, stats = [_loss(run)], run.infos[0].grad_stats
    panels += [] if isinstance(stats, GradientStats) else [_layers(run)]
    panels += [_histograms(run)] if _has_histograms(run) else []
    return _figure(panels)


def plan(plan: Plan) -> Any:
    """Draws the memory against the work of a function's best plans, and marks the chosen one.

    Args:
      plan: what `microbatch(...).plan` or a step's `plan` returned.

    Returns:
      A matplotlib `Figure`.

    Raises:
      TypeError: if `plan` is no `Plan`.

    Examples:
      >>> spread = jt.microbatch(lambda x: jnp.tanh(x).var(0), micro_batches=4)
      >>> figure = jt.plot.plan(spread.plan(jnp.ones((1024, 64))))
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"plan must be a Plan, got {type(plan).__name__}. Pass microbatch(fn, ...).plan(*args)."
        )
    memory, work = np.array(plan.alternatives()).T

    def draw(figure: Any) -> None:
        axes, chosen = figure.subplots(), f"chosen: {plan.micro_batches} micro-batches"
        axes.step(memory / 2**20, work, ".-", where="post", color=_BLUE, label="the best plans")
        axes.plot(plan.whole_memory / 2**20, 1, "s", color=_GREY, label="run whole")
        axes.plot(plan.memory / 2**20, plan.work, "o", color=_RED, markersize=9, label=chosen)
        axes.set(xscale="log", xlabel="estimated temporary memory (MiB)")
        axes.set(ylim=(0, 1.1 * max(plan.work, min(work.max(), 5))), ylabel="work / the whole's")
        axes.legend(frameon=False)

    return _figure([_Panel(4, draw)])


def _fetch(infos: Iterable[StepInfo], start: int, only: str = "") -> _Run:
    if isinstance(infos, StepInfo) and np.ndim(infos.skipped) == 1:  # As `scan` returns them.
        stacked = jax.device_get(infos)
        infos = [jax.tree.map(operator.itemgetter(i), stacked) for i in range(len(infos.skipped))]
    infos = list(infos)
    if not infos or not all(isinstance(info, StepInfo) for info in infos):
        raise ValueError(
            "infos must be a list of the StepInfo of one step or more. Collect the second result "
            "of each state, info = step(state, batch)."
        )
    return _Run(start + np.arange(len(infos)), jax.device_get(infos), only)


def _by_leaf(run: _Run) -> dict[str, Any]:
    """Returns the chosen leaves' statistics, with the steps along the first axis."""
    stacked = jax.tree.map(lambda *x: np.stack(x), *(info.grad_stats for info in run.infos))
    named = named_stats(stacked)
    if not (chosen := {name: leaf for name, leaf in named.items() if run.only in name}):
        raise ValueError(f"only={run.only!r} is in no leaf's path. They are: {', '.join(named)}.")
    return chosen


def _has_histograms(run: _Run) -> bool:
    leaves = named_stats(run.infos[0].grad_stats).values()
    return any(isinstance(leaf, LeafStats) for leaf in leaves)


def _figure(panels: list[_Panel]) -> Any:
    # Made without pyplot, so that no window opens and no figure is kept.
    class Figure(need("matplotlib.figure", "plot").Figure):  # type: ignore[misc]
        def _repr_png_(self) -> bytes:
            self.savefig(png := io.BytesIO(), format="png")
            return png.getvalue()

    heights = [panel.inches for panel in panels]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(panels), height_ratios=heights, squeeze=False)
    for part, panel in zip(parts.flat, panels, strict=True):
        panel.draw(part)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _curves(axes: Any, title: str, run: _Run, curves: Any, colours: Any) -> None:
    """Draws a line for each curve, with gaps where it is not finite, and marks skipped steps.

    Zeros, which a logarithmic axis cannot show, become dots along its lower edge.
    """
    values = np.array(list(curves), float)
    values[~np.isfinite(values)] = np.nan
    positive = values[values > 0]
    if len(positive) and positive.max() > 10 * positive.min() and not (values < 0).any():
        axes.set_yscale("log")
        if len(zeros := run.steps[(values == 0).any(0)]):
            place = {"transform": axes.get_xaxis_transform(), "color": "black"}
            axes.scatter(zeros, np.full(len(zeros), 0.02), 4, label="zero", **place)
        values[values == 0] = np.nan
    marker = "." if len(run.steps) <= 30 else None
    for curve, colour in zip(values, colours, strict=True):
        axes.plot(run.steps, curve, color=colour, linewidth=1, marker=marker)
    if len(skipped := run.steps[[bool(info.skipped) for info in run.infos]]):
        style = {"color": _RED, "alpha": 0.5, "linewidth": 1, "zorder": 0}
        label = f"skipped ({len(skipped)})"
        axes.vlines(skipped, 0, 1, transform=axes.get_xaxis_transform(), label=label, **style)
    axes.set(title=title, xlabel="step", xlim=(run.steps[0] - 1, run.steps[-1] + 1))
    axes.locator_params("x", integer=True)


def _loss(run: _Run) -> _Panel:
    def draw(figure: Any) -> None:
        rows = [info.scalars() for info in run.infos]
        titles = {"loss": "loss", "grad/norm": "gradient norm"}
        for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            _curves(axes, title, run, [[row[name] for row in rows]], [_BLUE])
            if axes.collections:
                axes.legend(fontsize="small")

    return _Panel(3, draw)


def _layers(run: _Run) -> _Panel:
    if isinstance(run.infos[0].grad_stats, GradientStats):
        raise ValueError(
            "These steps have statistics of the whole gradient only. Pass stats_by_leaf=True to "
            "make_train_step."
        )
    leaves = _by_leaf(run)
    statistics = {
        "gradient norm": [leaf.norm for leaf in leaves.values()],
        "largest magnitude": [np.maximum(leaf.max, -leaf.min) for leaf in leaves.values()],
        "magnitude of the mean": [np.abs(leaf.mean) for leaf in leaves.values()],
    }
    columns = max(100 // (max(map(len, leaves)) + 6), 1)

    def draw(figure: Any) -> None:
        colours = need("matplotlib", "plot").colormaps["turbo"](
            np.linspace(0.05, 0.95, len(leaves))
        )
        for axes, (title, curves) in zip(figure.subplots(1, 3), statistics.items(), strict=True):
            _curves(axes, title, run, curves, colours)
        style = {"loc": "outside lower center", "fontsize": "small", "frameon": False}
        figure.legend(axes.lines, list(leaves), ncols=columns, **style)

    return _Panel(3.2 + 0.2 * -(-len(leaves) // columns), draw)


def _histograms(run: _Run) -> _Panel:
    if not _has_histograms(run):
        raise ValueError("These steps have no histograms. Pass histograms=True to make_train_step.")
    leaves, edges, part = _by_leaf(run), bin_edges(), -(-len(run.steps) // 10)
    periods = {_GREY: slice(part), _BLUE: slice(-part, None)}

    def draw(figure: Any) -> None:
        axes, used = figure.subplots(), np.zeros(len(edges) - 1, bool)
        for row, leaf in enumerate(leaves.values()):
            for colour, period in periods.items():
                counts, steps = leaf.histogram[period].sum(0), run.steps[period]
                # The first bin holds the zeros, which would dwarf the rest.
                heights = 0.9 * counts[1:] / max(counts[1:].max(), 1)
                used[1:] |= heights > 0.01
                label = None if row else f"steps {steps[0]} to {steps[-1]}"
                style = {"color": colour, "alpha": 0.55, "fill": True, "label": label}
                axes.stairs(heights - row, edges[1:], baseline=-row, **style)
            note = f" {counts[0] / max(counts.sum(), 1):.0%} zero"
            place = axes.get_yaxis_transform()
            axes.text(1, -row, note, transform=place, fontsize="small", color=_BLUE)
        shown = np.flatnonzero(used if used.any() else ~used)
        limits = edges[shown[0]] / 2, edges[shown[-1] + 1] * 2
        axes.set(xscale="log", xlim=limits, xlabel="magnitude")
        axes.set_title("elements of the gradient", loc="left")
        axes.set_yticks(0.3 - np.arange(len(leaves)), list(leaves), fontsize="small")
        axes.legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=2, fontsize="small", frameon=False
        )

    return _Panel(1.3 + 0.3 * len(leaves), draw)
