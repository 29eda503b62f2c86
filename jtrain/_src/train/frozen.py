"""Parting the parameters that are trained from those that are frozen."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from jtrain._src.core.tree import PyTree, is_float, named_leaves


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frozen:
    """The paths of the parameters that a run does not train. It holds no arrays."""

    paths: frozenset[str]


def frozen_in(trained: PyTree, params: PyTree) -> Frozen | None:
    """Returns the leaves that `thawed` has left out, if there are any."""
    paths = dict(named_leaves(params, "")).keys() - dict(named_leaves(trained, "")).keys()
    return Frozen(frozenset(paths)) if paths else None


def thawed_as_begun(trainable: Any, frozen: Frozen | None, params: PyTree) -> PyTree:
    """`thawed`, by what was given to `train_init`, to the step, or to both."""

    def unless_frozen(path: Any, leaf: Any) -> Any:
        return None if frozen and jax.tree_util.keystr(path) in frozen.paths else leaf

    if trainable is None:
        trained = jax.tree.map_with_path(unless_frozen, params)
    else:
        trained = thawed(trainable, params)
    if frozen and (now := frozen_in(trained, params)) != frozen:
        raise ValueError(
            "train_init and the step disagree on whether "
            f"params{min(frozen.paths ^ (now.paths if now else set()))} is trained. Give both the "
            "same trainable. To train other parameters from here on, call train_init again."
        )
    return trained


def thawed(trainable: Any, params: PyTree) -> PyTree:
    """Returns `params` with None for each frozen leaf."""
    if trainable is None:
        return params
    if isinstance(params, optax.LookaheadParams):
        return params._make(thawed(trainable, part) for part in params)
    # An equinox module of flags can be called, and is a tree all the same.
    function = callable(trainable) and all(map(callable, jax.tree.leaves(trainable)))
    flags = trainable(params) if function else trainable

    def part(path: Any, flag: Any, tree: PyTree) -> PyTree:
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"trainable{jax.tree_util.keystr(path)} must be True or False, got {flag!r}. "
                "Decide by a leaf's name or shape, which are known while the step is traced."
            )
        return tree if flag else jax.tree.map(lambda _: None, tree)

    try:
        kept = jax.tree.map_with_path(part, flags, params)
    except ValueError as error:
        raise ValueError(
            f"trainable must be nested as params is, or be a prefix of that. {error}"
        ) from None
    if not any(map(is_float, jax.tree.leaves(kept))):
        raise ValueError("trainable leaves no floats of params to train. Mark some leaf True.")
    return kept


def rejoined(trained: PyTree, params: PyTree) -> PyTree:
    """Undoes `thawed`: fills each None of `trained` from `params`."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, trained, params, is_leaf=lambda x: x is None
    )
