"""Sharding an optimizer's state as the parameters are that it belongs to."""

import collections
import itertools
import operator
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jtrain._src.core.tree import PyTree


def specs_following(opt_state: PyTree, params: PyTree, specs: PyTree) -> PyTree:
    """Returns a spec for each leaf of an optimizer's state, from the parameter that it belongs to.

    That is the one whose path ends most like the leaf's, among those whose shape fits. A shape fits
    if it is the same, if the leaf stacks several such, or if the leaf has as many rows.
    """
    if not any(map(any, jax.tree.leaves(specs))):
        return jax.tree.map(lambda _: PartitionSpec(), opt_state)
    by_shape: dict[Any, list[Any]] = collections.defaultdict(list)
    by_rows: dict[Any, list[Any]] = collections.defaultdict(list)
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(specs), strict=True)
    for (path, leaf), spec in pairs:
        by_shape[leaf.shape].append((path, spec))
        by_rows[leaf.shape[:1]] += [(path, PartitionSpec(*spec[:1]))] * (leaf.ndim > 1)

    def follow(own: Any, leaf: Any) -> PartitionSpec:
        stacked = by_shape[leaf.shape[1:]] if leaf.ndim else []
        found = [*by_shape[leaf.shape], *((p, PartitionSpec(None, *spec)) for p, spec in stacked)]
        found += [(p, spec) for p, spec in by_rows[leaf.shape[:1]] if _alike_end(own, p) == len(p)]
        best = max(found, key=lambda pair: _alike_end(own, pair[0]), default=None)
        return best[1] if best and any(best[1]) else PartitionSpec()

    return jax.tree.map_with_path(follow, opt_state)


def _alike_end(own: Any, path: Any) -> int:
    """Counts the last keys of `path` that end `own` too, or end it but for one more field."""
    equal = (map(operator.eq, reversed(keys), reversed(path)) for keys in (own, own[:-1]))
    return max(sum(itertools.takewhile(bool, flags)) for flags in equal)
