"""Argument checks. Each error names the argument, what came, and the fix."""

import math
import numbers
from typing import Any

import jax
import numpy as np

from jtrain._src.core.tree import PyTree, is_array, is_key, named_leaves, structure_of


def check_int(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} must be a Python int, got {value!r}. Under jit, close over it or mark it "
            "static."
        )
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(
                f"{name} must be True or False, got {value!r}. It chooses the code that is "
                "compiled, so under jit, close over it or mark it static."
            )


def check_number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> None:
    """Checks a scalar hyper-parameter, and its range unless it is on a device or traced."""
    if not isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if shape := getattr(value, "shape", ()):
        raise ValueError(f"{name} must be a scalar, got shape {shape}.")
    if not isinstance(value, jax.Array) and not low <= float(value) <= high:
        raise ValueError(f"{name} must lie in [{low:g}, {high:g}], got {value}.")


def check_mask(mask: Any) -> None:
    """Refuses weights passed as a mask, where the values are at hand."""
    if isinstance(mask, jax.core.Tracer) or getattr(mask, "dtype", None) == np.bool_:
        return
    if getattr(mask, "is_fully_addressable", True) and not np.isin(mask, (0, 1)).all():
        raise ValueError(
            "mask must hold booleans or 0 and 1, but has other values. To weight examples, "
            "return Loss(values, weights)."
        )


def check_alike(name: str, tree: PyTree, like_name: str, like: PyTree, fix: str) -> None:
    """Checks that two trees have the same structure and shapes."""
    got, expected = dict(named_leaves(tree, "")), dict(named_leaves(like, ""))
    for path in sorted(got.keys() ^ expected.keys()):
        has, lacks = (name, like_name) if path in got else (like_name, name)
        raise ValueError(f"{has}{path} has no counterpart in {lacks}. {fix}")
    if structure_of(tree) != structure_of(like):
        raise ValueError(
            f"{name} has the structure {structure_of(tree)}, but {like_name} has "
            f"{structure_of(like)}. {fix}"
        )
    for path, leaf in got.items():
        if np.shape(leaf) != np.shape(expected[path]):
            raise ValueError(
                f"{name}{path} has shape {np.shape(leaf)}, but {like_name}{path} has shape "
                f"{np.shape(expected[path])}. {fix}"
            )


def common_length(tree: PyTree, name: str) -> int:
    """Returns the length of the leading axis, which all leaves must share."""
    leaves = named_leaves(tree, name)
    if not leaves:
        raise ValueError(
            f"{name} holds no arrays. Pass a pytree of arrays of shape (examples, ...)."
        )
    first_name, first = leaves[0]
    for path, leaf in leaves:
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{path} must be an array with one row per example, got {leaf!r}. Turn lists "
                "into arrays."
            )
        if leaf.shape[0] != first.shape[0]:
            raise ValueError(
                f"{path} has length {leaf.shape[0]}, but {first_name} has length "
                f"{first.shape[0]}. Every leaf needs one row per example."
            )
    return first.shape[0]


def check_arrays(**trees: PyTree) -> None:
    for root, tree in trees.items():
        for path, leaf in named_leaves(tree, root):
            # A linen layer has a dtype too, and `jit` would take it for a scalar.
            if not is_array(leaf) and not isinstance(leaf, numbers.Number):
                raise TypeError(
                    f"{path} must be an array, got {type(leaf).__name__}. To take the arrays out "
                    "of a flax or equinox model, use split of jtrain.integrations."
                )


def check_alive(tree: PyTree, name: str) -> None:
    for path, leaf in named_leaves(tree, name):
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if concrete and leaf.is_deleted():
            raise ValueError(
                f"{path} was donated to an earlier step and is deleted. Go on with the state "
                "that the step returned, or pass donate=False to make_train_step."
            )


def check_mesh(mesh: Any) -> None:
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}.")


def check_key(key: Any) -> None:
    raw = getattr(key, "dtype", None) == np.uint32 and np.ndim(key) == 1
    if key is not None and not raw and not (is_key(key) and key.shape == ()):
        raise TypeError(f"key must be one PRNG key, such as jax.random.key(0), got {key!r}.")
