"""Totals that are carried from batch to batch, and the steps that finish results from them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtrain._src.core.scalars import two_sum
from jtrain._src.core.tree import wide_dtype
from jtrain._src.microbatch.cuts import Fold


@dataclasses.dataclass(frozen=True, eq=False)
class Late:
    """A value that is computed once, after the last batch.

    Attributes:
        label: What it is. Two batches finish alike if their labels do.
        shape: Its shape.
        run: Computes it from the values of `inputs`, or from the total of `part`.
        inputs: Other such values.
        part: This batch's part of a total, if it is one.
        fold: How the parts combine. With None they are all the same.
    """

    label: str
    shape: tuple[int, ...]
    run: Callable[..., Any]
    inputs: Sequence["Late"] = ()
    part: Any = None
    fold: Fold | None = None


class _Step(NamedTuple):
    label: str
    inputs: tuple[int, ...]
    total: int | None


@dataclasses.dataclass(frozen=True)
class Finish:
    """The steps that make results from totals. It holds no array of a batch."""

    steps: tuple[_Step, ...]
    results: tuple[tuple[str, int], ...]
    folds: tuple[Fold | None, ...]
    runs: tuple[Callable[..., Any], ...] = dataclasses.field(compare=False)

    def __call__(self, totals: Sequence[jax.Array]) -> dict[str, jax.Array]:
        values: list[jax.Array] = []
        for (_, inputs, total), run in zip(self.steps, self.runs, strict=True):
            values.append(
                run(*(values[i] for i in inputs)) if total is None else run(totals[total])
            )
        return {name: values[step] for name, step in self.results}

    def recipe(self, name: str) -> list[str]:
        """Returns the labels of the steps that one result needs."""
        needed = {step for result, step in self.results if result == name}
        for index in reversed(range(len(self.steps))):
            needed.update(self.steps[index].inputs if index in needed else ())
        return [self.steps[index].label for index in sorted(needed)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    """What some batches add up to. `pivots` are those to give to the next batch."""

    parts: list[jax.Array]
    pivots: dict[int, jax.Array]
    finish: Finish = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, results: Mapping[str, Late], pivots: Mapping[int, Late]) -> "Totals":
        """Collects the totals that some results need, in an order that their steps decide."""
        order = ancestors(results.values())
        totals = {late: i for i, late in enumerate(x for x in order if x.part is not None)}
        finish = Finish(
            tuple(_Step(x.label, tuple(order[y] for y in x.inputs), totals.get(x)) for x in order),
            tuple((name, order[late]) for name, late in results.items()),
            tuple(late.fold for late in totals),
            tuple(late.run for late in order),
        )
        used = {number: late.part for number, late in pivots.items() if late in totals}
        return cls([late.part for late in totals], used, finish)


def ancestors(results: Iterable[Late]) -> dict[Late, int]:
    """Numbers some values and all that they need, in an order in which they can be computed."""
    order: dict[Late, int] = {}
    pending = list(results)
    while pending:
        if missing := [late for late in pending[-1].inputs if late not in order]:
            pending += missing
        else:
            order.setdefault(pending.pop(), len(order))
    return order


def late_dtype(dtype: Any) -> Any:
    """The totals of a whole dataset overflow a narrow float that each batch's would fit."""
    return wide_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def merged(
    folds: Sequence[Fold | None], totals: Sequence[Any], errors: Sequence[Any], parts: Sequence[Any]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the totals with one more batch, and what rounding has left out of them so far."""
    new, lost = [], []
    for fold, total, error, part in zip(folds, totals, errors, parts, strict=True):
        if fold is Fold.SUM and jnp.issubdtype(total.dtype, jnp.floating):
            error += two_sum(total, part)[1]
        new.append(part if fold is None else fold.combine(total, part))
        lost.append(error)
    return new, lost
