"""From the indices of examples to stacked arrays."""

import concurrent.futures
import contextlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jtrain._src.core.checks import check_alike
from jtrain._src.core.intake import native, plain, stays_on_host, to_numpy
from jtrain._src.core.tree import PyTree, named_leaves
from jtrain._src.data.columns import FILL_IN, of_one_kind
from jtrain._src.data.examples import Transform, examples
from jtrain._src.data.sources import Arrays, Indexed, Source, naming
from jtrain._src.data.workers import Worker

_PAD = (
    "Give all examples one structure and shape. To pad them, pass batches a transform that returns "
    "np.pad(x, (0, length - len(x))) with the mask np.arange(length) < len(x)."
)


class Reader:
    """Reads draws, for one loop: arrays with a row of `[source, epoch, index]` for each example."""

    def __init__(
        self, sources: Sequence[Source], transform: Transform | None = None, seed: int | None = None
    ) -> None:
        self._sources, self._transform = sources, transform
        indexed = {n: s.data for n, s in enumerate(sources) if isinstance(s, Indexed)}
        self.setup = indexed, transform, seed
        self.by_example = bool(indexed) or transform is not None
        self._stopped = False
        self._no_rows: PyTree = None
        self._first: tuple[str, PyTree, Any] | None = None  # Its name, itself and its kinds.

    def stop(self) -> None:
        """Makes a thread that is in the middle of a batch give up after its example."""
        self._stopped = True

    def read(self, draws: np.ndarray, worker: Worker | None = None) -> PyTree:
        if not len(draws):
            if self._no_rows is None:
                self._no_rows = self._without_rows(worker)
            return self._no_rows
        if len(self._sources) == 1:
            return self._from_one(draws, worker)
        parts = [draws[draws[:, 0] == source] for source in np.unique(draws[:, 0])]
        trees = [self._from_one(part, worker) for part in parts]
        for part, tree in zip(parts[1:], trees[1:], strict=True):
            _check_mixable(self._name(part[0]), tree, self._name(parts[0][0]), trees[0])
        back = np.argsort(np.argsort(draws[:, 0], kind="stable"))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[back], *trees)

    def _without_rows(self, worker: Worker | None) -> PyTree:
        """Only an example can tell the shapes of a batch without rows."""
        if not self.by_example:
            return self._from_one(np.zeros((0, 3), int), worker)
        first = [[n, 0, 0] for n, source in enumerate(self._sources) if source.size][:1]
        if not first:
            return None
        return jax.tree.map(lambda leaf: leaf[:0], self._from_one(np.array(first), worker))

    def _from_one(self, draws: np.ndarray, worker: Worker | None) -> PyTree:
        source, fetched = self._sources[draws[0, 0] if len(draws) else 0], None
        if isinstance(source, Arrays):
            if self._transform is None:
                return source.many(draws[:, 2])
            fetched = source.each(draws[:, 2])
        request = draws.tolist(), fetched
        names = [self._name(draw) for draw in request[0]]
        found: list[Any] = []
        arriving = worker.examples(*request) if worker else examples(*self.setup, *request)
        turn = contextlib.nullcontext() if worker else source.turn.lock
        with turn, naming(lambda: names[len(found)]):
            for example in arriving:
                if self._stopped:
                    raise concurrent.futures.CancelledError
                found.append(example)
        found = [_arrays(example, name) for example, name in zip(found, names, strict=True)]
        names = [name.removesuffix(" of the data source") for name in names]
        for example, name in zip(found, names, strict=True):
            self._check_kinds(example, name)
        return of_one_kind(_stack(found, names), names.__getitem__)

    def _check_kinds(self, example: PyTree, name: str) -> None:
        """A number, a text or None in one example must be the same in all, in any batch."""
        leaves, structure = jax.tree.flatten(example)
        kinds = structure, [stays_on_host(leaf) for leaf in leaves]
        self._first = self._first or (name, example, kinds)
        first_name, first, first_kinds = self._first
        if kinds == first_kinds:
            return
        own, others = (dict(named_leaves(x, "", lambda x: x is None)) for x in (example, first))
        for path, leaf in own.items():
            other = others.get(path, leaf)
            if (leaf is None, stays_on_host(leaf)) != (other is None, stays_on_host(other)):
                raise ValueError(
                    f"{name}{path} holds {_shown(leaf)}, but {first_name}{path} holds "
                    f"{_shown(other)}. {FILL_IN}"
                )
        check_alike(name, example, first_name, first, _PAD)

    def _name(self, draw: Any) -> str:
        whose = "the data source" if len(self._sources) == 1 else f"dataset {draw[0]}"
        return f"example {draw[2]} of {whose}"


def _shown(leaf: np.ndarray | None) -> str:
    if leaf is None:
        return "None"
    return f"an array of {leaf.dtype}" if leaf.ndim else repr(leaf.item())


def _stack(found: list[Any], names: list[str]) -> PyTree:
    try:
        return jax.tree.map(lambda *leaves: native(np.stack(leaves)), *found)
    except ValueError:
        for name, example in zip(names, found, strict=True):
            check_alike(name, example, names[0], found[0], _PAD)
        raise


def _arrays(example: Any, name: str) -> PyTree:
    leaves, structure = jax.tree.flatten(example, _is_list_of_numbers)
    if any(type(leaf) is not np.ndarray and isinstance(leaf, Mapping) for leaf in leaves):
        return _arrays(plain(example, _is_list_of_numbers), name)
    return jax.tree.unflatten(structure, [to_numpy(leaf, name) for leaf in leaves])


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(isinstance(item, numbers.Number) for item in node)


def _check_mixable(name: str, tree: PyTree, first_name: str, first: PyTree) -> None:
    """A batch's dtypes must not depend on which datasets a process happens to read."""
    rows = [jax.tree.map(lambda leaf: leaf[0, ...], each) for each in (tree, first)]
    check_alike(name, rows[0], first_name, rows[1], _PAD)
    for (path, a), b in zip(named_leaves(tree, ""), jax.tree.leaves(first), strict=True):
        kinds = {stays_on_host(x) or str(jax.dtypes.canonicalize_dtype(x.dtype)) for x in (a, b)}
        if len(kinds) > 1:
            raise ValueError(
                f"{name}{path} is {a.dtype}, but {first_name}{path} is {b.dtype}. Give the "
                "datasets of a mixture the same dtypes."
            )
