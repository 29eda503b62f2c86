"""Where examples come from: arrays, or any object with `__len__` and `__getitem__`."""

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtrain._src.core.checks import common_length
from jtrain._src.core.intake import native, stays_on_host
from jtrain._src.core.tree import PyTree
from jtrain._src.data.columns import columns, from_table, is_column, is_table, of_one_kind
from jtrain._src.data.examples import copied

# A list of up to so many arrays of one shape and dtype is taken for fields, as [ids, mask, labels].
_MOST_FIELDS = 3
# Hosts compare so many values of each array: enough to tell another order, and quick to read.
_SAMPLED = 64


class Turn:
    """Lets one thread at a time read a source, which may have one buffer or one open file."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> Any:
        return Turn, ()  # A lock cannot be copied, and a copy of the source needs its own.


class Arrays:
    """A pytree of equally long arrays."""

    def __init__(self, data: PyTree) -> None:
        leaves = jax.tree.leaves(data, is_column)
        self.in_memory = not any(isinstance(leaf, np.memmap) for leaf in leaves)
        self._data, self.turn = columns(data, "data"), Turn()
        self.size = common_length(self._data, "data")

    def one(self, index: int) -> PyTree:
        return jax.tree.map(lambda leaf: copied(leaf[index]), self._data)

    def many(self, indices: np.ndarray) -> PyTree:
        return jax.tree.map(lambda leaf: native(leaf[indices]), self._checked)

    def each(self, indices: np.ndarray) -> list[PyTree]:
        """Returns examples as they are, for a transform that may fill in what they lack."""
        leaves, structure = jax.tree.flatten(self._data)
        rows = zip(*(native(leaf[indices]) for leaf in leaves), strict=True)
        return [jax.tree.unflatten(structure, row) for row in rows]

    @functools.cached_property
    def _checked(self) -> PyTree:
        return of_one_kind(self._data, lambda row: f"example {row}")

    def checksum(self) -> int:
        """Covers a sample of the numbers, to a few digits, since hosts may round differently."""
        total = 0
        for leaf in jax.tree.leaves(self._data):
            if leaf.size and not stays_on_host(leaf):
                sample = leaf.flat[np.random.default_rng(0).integers(leaf.size, size=_SAMPLED)]
                total = zlib.crc32(native(sample).real.astype(jnp.bfloat16).tobytes(), total)
        return total


class Indexed:
    """An object that gives examples by their index."""

    in_memory = False

    def __init__(self, data: Any) -> None:
        self.size, self.data, self.turn = len(data), data, Turn()

    def one(self, index: int) -> PyTree:
        with self.turn.lock, naming(lambda: f"example {index} of the data source"):
            return copied(self.data[index])

    def checksum(self) -> int:
        return 0  # Reading may be slow, or random.


class Zipped:
    """A pytree of columns of which some are read by index, as a Hugging Face dataset's are."""

    def __init__(self, data: PyTree) -> None:
        self._columns, self._structure = jax.tree.flatten(data)
        stand_ins = jax.tree.map(lambda column: np.empty((len(column), 0)), data)
        self._size = common_length(stand_ins, "data")

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> PyTree:
        row = [_joined_lists(column[index]) for column in self._columns]
        return jax.tree.unflatten(self._structure, row)


def _joined_lists(value: Any) -> Any:
    """Makes lists of lists of numbers one array, as they would be in a column that is a list."""
    if isinstance(value, list) and is_column(value) and isinstance(value[0], list):
        with contextlib.suppress(ValueError):  # Ragged ones are for a transform to pad.
            return np.array(value)
    return value


Source = Arrays | Indexed


def as_source(data: Any) -> Source:
    """A list is a pytree if it holds arrays, and otherwise a list of examples."""
    if isinstance(data, list):
        if not data or not all(getattr(item, "shape", ()) for item in data):
            return Indexed(data)
        _check_fields(data)
        return _from_tree(data)
    if is_table(data):
        return Arrays(from_table(data))
    if isinstance(data, np.ndarray | jax.Array | memoryview):
        return Arrays(data)
    if not jax.tree_util.all_leaves([data]):
        return _from_tree(data)
    if isinstance(data, Mapping) and set(data) != set(range(len(data))):
        return _from_tree(dict(data))
    if not _is_indexed(data):
        raise TypeError(
            "data must be a pytree of arrays, or a source with __len__ and __getitem__, got "
            f"{type(data).__name__}. For an iterable of batches, use jtrain.stream."
        )
    return Indexed(data)


def _is_indexed(data: Any) -> bool:
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return indexed and not isinstance(data, str)


def _from_tree(data: PyTree) -> Source:
    leaves = jax.tree.leaves(data, is_column)
    if all(hasattr(leaf, "__array__") or is_column(leaf) for leaf in leaves):
        return Arrays(data)
    tree = columns(data, "data")
    lazy = [leaf for leaf in jax.tree.leaves(tree) if not getattr(leaf, "shape", ())]
    if lazy and all(_is_indexed(leaf) and not hasattr(leaf, "dtype") for leaf in lazy):
        return Indexed(Zipped(tree))
    return Arrays(data)


def _check_fields(arrays: list[Any]) -> None:
    kinds = {(tuple(array.shape), str(getattr(array, "dtype", None))) for array in arrays}
    if len(arrays) > _MOST_FIELDS and len(kinds) == 1:
        raise ValueError(
            f"data is a list of {len(arrays)} arrays of one shape. If each is an example, pass "
            "np.stack(data). If each has a row for every example, pass tuple(data)."
        )


@contextlib.contextmanager
def naming(example: Callable[[], str]) -> Iterator[None]:
    """Adds the example to an error's message. Its type stays, for the caller's handlers."""
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} (while reading {example()})",)
        else:
            error.add_note(f"while reading {example()}")
        raise
