"""Adding up what the batches of an evaluation give, in flat memory."""

import collections
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtrain._src.core.tree import PyTree, named_leaves, structure_of
from jtrain._src.microbatch.cuts import Fold
from jtrain._src.trails.finish import Finish, Totals, merged
from jtrain._src.trails.totals import AGREED
from jtrain._src.train.objective import Sums


class Evaluation(NamedTuple):
    """What `evaluate` found, over all real examples.

    Attributes:
      loss: the loss, or the weighted mean of the losses.
      weight: the sum of their weights. Without weights, that is the number of losses, or of
        examples for a scalar loss.
      metrics: each metric, or its mean if it has a row for each example.
    """

    loss: jax.Array
    weight: jax.Array
    metrics: PyTree


class _Layout(NamedTuple):
    """Where in which vector each array of a pytree lies, and how each vector adds up."""

    structure: Any
    places: tuple[tuple[int, int, tuple[int, ...]], ...]
    folds: tuple[Fold | None, ...]
    finish: Finish

    def unpacked(self, vectors: list[Any]) -> tuple[Sums, list[Any]]:
        return self.structure.unflatten(
            vectors[vector][start : start + math.prod(shape)].reshape(shape)
            for vector, start, shape in self.places
        )

    def recipes(self) -> dict[str, Any]:
        """Returns, for each result, its shape and how it is finished."""
        sums = self.structure.unflatten([jax.ShapeDtypeStruct(p[2], float) for p in self.places])[0]
        results = named_leaves(Evaluation(sums.loss, sums.weight, sums.metrics), "")
        return {name: (leaf.shape, self.finish.recipe(name)) for name, leaf in results}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """What one batch adds. Each array costs time at every batch, so they travel as few vectors."""

    vectors: list[jax.Array]
    pivots: dict[int, jax.Array]
    layout: _Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sums: Sums, totals: Totals) -> "Scores":
        """`totals` finish the results that are made of such, and `sums` average the others."""
        # A seed depends on the size of the batch, and means nothing without a gradient.
        tree = dataclasses.replace(sums, seed=1.0), totals.parts
        folds = (Fold.SUM,) * len(jax.tree.leaves(sums)) + totals.finish.folds
        groups: dict[Any, list[jax.Array]] = collections.defaultdict(list)
        places = []
        for fold, leaf in zip(folds, map(jnp.asarray, jax.tree.leaves(tree)), strict=True):
            start = sum(x.size for x in groups[fold, leaf.dtype])
            places.append((list(groups).index((fold, leaf.dtype)), start, leaf.shape))
            groups[fold, leaf.dtype].append(leaf.ravel())
        layout = _Layout(
            structure_of(tree), tuple(places), tuple(f for f, _ in groups), totals.finish
        )
        return cls(list(map(jnp.concatenate, groups.values())), totals.pivots, layout)


class Tally:
    """Adds up the scores of batches, with what rounding leaves out of each sum beside it."""

    def __init__(self, first: Scores) -> None:
        self._layout = first.layout
        self._totals, self._errors = first.vectors, _zeros(first.vectors)

    def check(self, other: Scores) -> None:
        """Raises unless scores like these add to the first."""
        if other.layout != self._layout:
            ours, theirs = self._layout.recipes(), other.layout.recipes()
            name = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), "")
            raise ValueError(
                f"The result{name} is made of other totals in this batch than in the first, so the "
                "two do not add up. If it keeps or divides by an axis whose length differs between "
                "batches, sum over that axis together with the examples, or pad all batches to one "
                "width. Count examples with batch.mask.sum(), not with len."
            )

    def add(self, new: Scores) -> None:
        carried = self._totals, self._errors
        self._totals, self._errors = _merged(self._layout.folds, *carried, new.vectors)

    def result(self) -> Evaluation:
        # On the host, the totals lose the types of a mesh, which the steps were traced without.
        return _finished(self._layout, *jax.device_get((self._totals, self._errors)))


@functools.partial(jax.jit, keep_unused=True)  # Only the arguments name the devices.
def _zeros(totals: list[jax.Array]) -> list[jax.Array]:
    return list(map(jnp.zeros_like, totals))


_merged = jax.jit(merged, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _finished(layout: _Layout, totals: list[Any], errors: list[Any]) -> Evaluation:
    sums, parts = layout.unpacked(list(map(jnp.add, totals, errors)))
    exact = layout.finish(parts)

    def best(path: Any, mean: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path)
        result = exact.get(name, mean)
        return jnp.where(exact[name + AGREED], result, mean) if name + AGREED in exact else result

    return jax.tree.map_with_path(best, Evaluation(*sums.means()))
