"""Arrays with a row for each example, from lists, tables and other libraries' arrays."""

import array
import contextlib
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtrain._src.core.intake import is_text_column, plain, to_numpy
from jtrain._src.core.tree import PyTree

FILL_IN = "Fill in or leave out missing values, for instance in a transform."


def columns(data: PyTree, root: str) -> PyTree:
    """Returns a tree of NumPy arrays. A list of strings or of rows of numbers is one of them."""

    def convert(path: Any, leaf: Any) -> Any:
        if is_text_column(leaf):
            return np.array(leaf, object)
        name = root + jax.tree_util.keystr(path)
        if isinstance(leaf, list):
            return _from_list(leaf, name)
        if is_table(leaf):
            return _stacked(to_numpy(leaf, name))
        is_array = hasattr(leaf, "__array__") or isinstance(leaf, memoryview | array.array)
        return to_numpy(leaf, name) if is_array else leaf

    return jax.tree.map_with_path(convert, plain(data, is_column), is_leaf=is_column)


def is_column(node: Any) -> bool:
    first = node
    while isinstance(first, list) and first:
        first = first[0]
    if first is not node and isinstance(first, int | float):
        return True
    with_gaps = isinstance(node, list) and all(
        isinstance(x, str | numbers.Number | None) for x in node
    )
    return is_text_column(node) or (with_gaps and any(x is not None for x in node))


def _from_list(rows: list[Any], name: str) -> np.ndarray:
    try:
        column = np.array(rows)
    except ValueError:
        raise ValueError(f"The lists of {name} differ in length. Pad them to one.") from None
    # For one string among them, NumPy turns all numbers into strings.
    return np.array(rows, object) if column.dtype.kind in "US" else column


def is_table(data: Any) -> bool:
    """Says whether this is a table as of pandas, Polars or Arrow, whose `[0]` is no example."""
    return hasattr(data, "__array__") and (hasattr(data, "columns") or hasattr(data, "iloc"))


def from_table(table: Any) -> PyTree:
    """Returns a dict of the columns if they have names, and otherwise the one array."""
    names = list(getattr(table, "column_names", getattr(table, "columns", ())))
    if names == list(range(len(names))):
        return _stacked(np.asarray(table))
    return {name: _stacked(np.asarray(table[name])) for name in names}


def _stacked(column: np.ndarray) -> np.ndarray:
    """Makes a column of equally long lists one array. Ragged ones are for a transform to pad."""
    of_objects = column.dtype == object and column.ndim == 1
    if of_objects and all(isinstance(row, list | np.ndarray) for row in column):
        with contextlib.suppress(ValueError):
            return _from_list(list(column), "the column")
    return column


def of_one_kind(tree: PyTree, name_of: Callable[[int], str]) -> PyTree:
    """Turns arrays of Python's numbers into numeric ones, and raises if a value is missing."""

    def convert(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype != object or not leaf.size:
            return leaf
        kinds = {_kind(cls) for cls in set(map(type, leaf.flat))}
        if len(kinds) == 1:
            return np.array(leaf.tolist()) if kinds == {"number"} else leaf
        values, key = leaf.ravel(), jax.tree_util.keystr(path)
        odd = next(i for i, x in enumerate(values) if _kind(type(x)) != _kind(type(values[0])))
        raise ValueError(
            f"{name_of(odd * len(leaf) // leaf.size)}{key} holds {values[odd]!r}, but "
            f"{name_of(0)}{key} holds {values[0]!r}. {FILL_IN}"
        )

    return jax.tree.map_with_path(convert, tree)


def _kind(cls: type) -> str:
    if issubclass(cls, numbers.Number | np.bool_):
        return "number"
    return "none" if cls is type(None) else "other"
