"""What a loss function gets in the place of each `BatchNormState`.

A layer's state finds its way through any model, so it also carries the step's `norm_over`.
"""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax

from jtrain._src.core.batch import PaddingError
from jtrain._src.core.collectives import AxisName, axis_names, axis_size
from jtrain._src.nn.moments import Moments


class Scope(NamedTuple):
    """What a step asks of its layers.

    Attributes:
      rows: the examples that the loss sees.
      masked: whether some of them may be padding.
      group: how many consecutive examples are normalised together, or None for all.
      axis: the devices that hold more of the same batch.
      partial: whether more of the batch is to come, so that the layers must tell what they saw.
      evaluating: whether the layers must be frozen.
      empty: whether the batch has no examples, and its one row only stands in for them.
      ungrouped: whether the layers must do without groups, their own too. The loss is then only
        traced, to see what its mask reaches. Groups change nothing about that, but hide the rows.
    """

    rows: int = 0
    masked: bool = False
    group: int | None = None
    axis: tuple[Hashable, ...] = ()
    partial: bool = False
    evaluating: bool = False
    empty: bool = False
    ungrouped: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Seen:
    """The moments of one call in training, and how they move the running statistics."""

    moments: Moments
    momentum: jax.Array
    unbiased: bool = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScopedState:
    """A `BatchNormState` with its scope. If that is partial, each call adds to `seen`."""

    mean: jax.Array
    var: jax.Array
    name: str = dataclasses.field(metadata={"static": True})
    scope: Scope = dataclasses.field(metadata={"static": True})
    seen: tuple[Seen, ...] = ()

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.mean, self.var))


def extent(
    state: Any, rows: int, has_mask: bool, axis_name: AxisName, group_size: int | None
) -> tuple[tuple[Hashable, ...], int | None]:
    """Returns the devices and the size of group that a call in training normalises over."""
    name, scope = (state.name, state.scope) if isinstance(state, ScopedState) else ("x", Scope())
    axis = axis_names(scope.axis, axis_name)
    if scope.evaluating:
        raise ValueError(
            f"{name} is in training, so the result would depend on the batch size. Give evaluate "
            "a loss_fn that passes training=False, or is split from a model in evaluation mode."
        )
    if scope.masked and not has_mask:
        raise PaddingError(
            f"{name} got no mask, but the batch has one, and the padding would count in its "
            "statistics. Pass mask=batch.mask, or mask=batch.mask[:, None] & real_tokens."
        )
    if scope.ungrouped:
        return axis, None
    if group_size is None and scope.group is not None:
        if rows != scope.rows:
            raise ValueError(
                f"{name} got {rows} rows from {scope.rows} examples, so norm_over={scope.group} "
                "cannot tell its groups. Keep the examples on the first non-channel axis."
            )
        group_size = scope.group
    if group_size is not None and axis_size(axis) > 1 and rows % group_size:
        raise ValueError(
            f"group_size={group_size} does not divide the {rows} examples that {name} has on each "
            f"device, so groups would depend on the split. Choose sizes that divide, or give "
            f"norm_over={group_size} to the step, which aligns them."
        )
    return axis, group_size
