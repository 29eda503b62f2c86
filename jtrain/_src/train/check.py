"""Checking that a user's own model gives the same step on every split."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jtrain._src.core.batch import Batch, PaddingError, as_batch, batch_size
from jtrain._src.core.host import from_host, to_host
from jtrain._src.core.jaxprs import equations
from jtrain._src.core.text import format_table
from jtrain._src.core.tree import PyTree, dtype_of, is_float, named_leaves
from jtrain._src.data.padding import pad
from jtrain._src.train.accumulate import Accumulated, on_any_devices
from jtrain._src.train.call import LossFn, check_model
from jtrain._src.train.extra import checked_extra
from jtrain._src.train.split import Split, checked_split

_PARTS = ("loss", "gradient", "state")
_PADDING = (
    "A mask is not passed on: padded rows change the result. Use batch.mask in everything that "
    "counts or averages examples."
)
_SHOWN_PIECES = (
    "norm_over='micro_batch' shows the loss one piece at a time, so all that couples examples "
    "depends on the split. Use 'batch' or a group size."
)
_SENSITIVE = (
    "Every split computes the same mathematics, so the model turns rounding into a large "
    "difference, as a near tie does. Compare again in float64."
)


@dataclasses.dataclass(frozen=True)
class SplitReport:
    """What `check_split` found: `ok` says whether only rounding differs. Print it for the rest."""

    ok: bool
    _text: str

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def __bool__(self) -> bool:
        return self.ok


class _Row(NamedTuple):
    """One split: the relative difference of each leaf by part, or why it was refused."""

    name: str
    differences: dict[str, dict[str, float]]
    refusal: str = ""

    def worst(self, part: str) -> float:
        return max(self.differences[part].values(), default=0.0)

    def beyond(self, rounding: dict[str, float]) -> dict[str, float]:
        parts = self.differences.items()
        return {k: v for part, leaves in parts for k, v in leaves.items() if v > rounding[part]}


def check_split(
    loss_fn: LossFn,
    params: PyTree,
    state: PyTree,
    batch: Batch | PyTree,
    *extra: PyTree,
    norm_over: str | int | None = "batch",
    key: jax.Array | None = None,
) -> SplitReport:
    """Runs a loss on the whole batch and on several splits, and compares the results.

    The splits are micro-batches, this process's devices, and added padding.

    Args:
      loss_fn: `loss_fn(params, state, batch, *extra)`, where `batch` is a `Batch` of all the
        examples. It returns a loss for each example or token, or a scalar, or either as `(loss,
        metrics)`, or a `Loss`.
      params: the parameters.
      state: the model state, or None.
      batch: a `Batch`, or a pytree of arrays with the examples first.
      *extra: arrays or modules, passed on uncut after the batch. They are not changed.
      norm_over: what jtrain's batch norm takes its statistics over: "batch", which None means too,
        or each `n` consecutive examples. "micro_batch" shows the loss one micro-batch at a time, as
        plain accumulation does, so the result then depends on the split.
      key: a PRNG key from which `batch.keys` are derived.

    Returns:
      A report whose `ok` says whether only rounding differs. It prints as a table of the
      differences in loss, gradient and state, with the worst leaves and the likely cause.

    Raises:
      ValueError: if the batch has fewer than two examples.

    Examples:
      >>> def loss_fn(w, state, batch):
      ...     return (w - batch.data) ** 2
      >>> jt.check_split(loss_fn, 1.0, None, jnp.arange(4.0)).ok
      True
    """
    whole_split = checked_split(norm_over=norm_over)
    check_model(params, state, key)
    given = params, state, as_batch(batch), (key, checked_extra(extra), None)
    params, state, batch, rest = jax.tree.map(lambda leaf: from_host(to_host(leaf), leaf), given)
    size = batch_size(batch)
    if size < 2:
        raise ValueError(f"check_split needs a batch of two examples or more to cut, got {size}.")

    @functools.partial(jax.jit, static_argnums=0)
    def run(split: Split, *args: Any) -> Accumulated:
        return on_any_devices(loss_fn, split, None, False, *args)[0]

    nudged, jitters = _nudged(params), []

    def result(split: Split, batch: Batch) -> Accumulated:
        both = [run(split, p, state, batch, rest) for p in (nudged, params)]
        jitters.append(_Row("", _differences(*both)))
        return both[1]

    def compare(name: str, split: Split, batch: Batch = batch) -> _Row:
        try:
            return _Row(name, _differences(result(split, batch), whole, metrics=name == "padding"))
        except PaddingError as error:
            return _Row(name, {}, f"A mask is not passed on: {error}")
        except (TypeError, ValueError) as error:
            return _Row(name, {}, str(error))

    try:
        whole = result(whole_split, batch)
    except PaddingError as error:
        return SplitReport(False, f"Likely cause: {error}")
    # Counts that divide the batch come first, so that cutting is tried apart from padding.
    counts = sorted(range(2, min(size, 8) + 1), key=lambda count: size % count != 0)[:2]
    rows = [compare(f"{n} micro-batches", checked_split(n, None, norm_over)) for n in counts]
    if (devices := jax.local_device_count()) > 1:
        mesh = Mesh(np.array(jax.local_devices()), ("jtrain.check_split",))
        rows.append(compare(f"{devices} devices", checked_split(1, None, norm_over, mesh)))
    rows.append(compare("padding", whole_split, pad(batch, 2 * size)))

    program = run.trace(whole_split, params, state, batch, rest).jaxpr.jaxpr
    rounding = _rounding(list(equations(program)), jitters)
    causes = _causes(rows, rounding, norm_over)
    return SplitReport(not causes, _text(rows, rounding, causes))


def _nudged(params: PyTree) -> PyTree:
    """Moves each parameter by about its last digit."""
    rng = np.random.default_rng(0)

    def nudge(leaf: jax.Array) -> jax.Array:
        steps = float(jnp.finfo(leaf.dtype).eps) * rng.choice([-1, 1], leaf.shape)
        return leaf * jnp.asarray(1 + steps, leaf.dtype)

    return jax.tree.map(lambda leaf: nudge(leaf) if is_float(leaf) else leaf, params)


def _rounding(program: list[Any], jitters: list[_Row]) -> dict[str, float]:
    """Returns the differences that rounding can explain.

    They follow from the coarsest float in the program, or from how much the model amplifies a
    nudge. Gradients get more room, because rounding can flip a ReLU or a maximum.
    """
    floats = {dtype_of(kind) for _, _, results in program for kind in results if is_float(kind)}
    eps = max(float(jnp.finfo(dtype).eps) for dtype in floats)
    floor = dict.fromkeys(_PARTS, min(eps**0.5, 0.01)) | {"gradient": min(eps ** (1 / 3), 0.06)}
    seen = {part: [4 * row.worst(part) for row in jitters] for part in _PARTS}
    return {part: max([floor[part], *filter(math.isfinite, seen[part])]) for part in _PARTS}


def _differences(
    got: Accumulated, want: Accumulated, metrics: bool = False
) -> dict[str, dict[str, float]]:
    """Metrics are for padding only: a count of hits jumps on the rounding that cutting brings."""

    def relative(got: PyTree, want: PyTree, root: str) -> dict[str, float]:
        a, b = (
            {k: to_host(v).astype(complex).ravel() for k, v in named_leaves(x, root) if is_float(v)}
            for x in (got, want)
        )
        norms = {name: float(np.linalg.norm(leaf[np.isfinite(leaf)])) for name, leaf in b.items()}
        # A leaf that should be zero, such as a bias before a batch norm, is nothing but rounding.
        least = max(0.01 * math.hypot(*norms.values()), 1e-30)
        with np.errstate(invalid="ignore"):
            gaps = {k: np.linalg.norm(np.where(a[k] == b[k], 0, a[k] - b[k])) for k in b}
        return {
            k: float(np.nan_to_num(gaps[k], nan=np.inf, posinf=np.inf)) / max(norms[k], least)
            for k in b
        }

    return {
        "loss": relative(got.loss, want.loss, "loss")
        | (relative(got.metrics, want.metrics, "metrics") if metrics else {}),
        "gradient": relative(got.grads, want.grads, "grads"),
        "state": relative(got.state, want.state, "state"),
    }


def _causes(rows: list[_Row], rounding: dict[str, float], norm_over: Any) -> list[str]:
    causes = list(dict.fromkeys(row.refusal for row in rows if row.refusal))
    if all(math.isinf(row.worst("loss")) for row in rows if not row.refusal):
        return [*causes, "The loss is not finite on the whole batch either. Mend that first."]
    if any(row.beyond(rounding) for row in rows[:-1]):
        return [*causes, _SHOWN_PIECES if norm_over == "micro_batch" else _SENSITIVE]
    return [*causes, _PADDING] if rows[-1].beyond(rounding) else causes


def _text(rows: list[_Row], rounding: dict[str, float], causes: list[str]) -> str:
    table = [["split", *_PARTS, ""]]
    worst: dict[str, float] = {}
    for row in rows:
        beyond = row.beyond(rounding)
        worst |= {name: max(gap, worst.get(name, 0)) for name, gap in beyond.items()}
        cells = ["-" if row.refusal else f"{row.worst(part):.1e}" for part in _PARTS]
        table.append(
            [row.name, *cells, "REFUSED" if row.refusal else "DIFFERS" if beyond else "ok"]
        )
    table.append(["rounding, up to", *(f"{rounding[part]:.1e}" for part in _PARTS), ""])
    lines = ["Relative difference from the whole batch, in the worst leaf:", format_table(table)]
    if worst:
        names = sorted(worst, key=worst.__getitem__, reverse=True)[:3]
        lines.append("Worst leaves: " + ", ".join(f"{name} ({worst[name]:.1e})" for name in names))
    lines += [f"Likely cause: {cause}" for cause in causes]
    return "\n".join(lines if causes else [*lines, "Every split gives the same step."])
