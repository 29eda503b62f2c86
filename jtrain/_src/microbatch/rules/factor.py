"""What a rule says: which axes of an operation's operands and results can be cut together."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.cuts import Cut, Fold, Form, Piece
from jtrain._src.microbatch.graph import Op
from jtrain._src.microbatch.rules.widening import widened

# These repeat until their values converge, and some never end on an infinity. All end on ones.
ITERATING = {
    *("igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta"),
    *("random_gamma", "random_gamma_grad", "random_poisson"),
    *("eig", "eigh", "schur", "svd"),
}


class Dim(NamedTuple):
    """Where a factor lies in one array.

    The axis is read as `(outer, the factor, inner)`. The array lacks the factor's first `before`
    and last `after` elements.
    """

    axis: int
    outer: int = 1
    inner: int = 1
    before: int = 0
    after: int = 0

    def lift(self, cut: Cut) -> Cut | None:
        """Returns the factor's cut that gives the array this one, if there is any."""
        if cut.axis != self.axis or cut.outer % self.outer or cut.inner % self.inner:
            return None
        outer, inner = cut.outer // self.outer, cut.inner // self.inner
        start, stop = cut.start - self.before // inner, cut.stop + self.after // inner
        lifted = Cut(0, cut.rows, outer, inner, start, stop)
        return lifted if start >= 0 and stop <= cut.rows and self.lower(lifted) else None

    def lower(self, cut: Cut) -> Cut | None:
        """Returns the array's cut when the factor has this one, if there is any."""
        if (self.before or self.after) and (
            cut.outer > 1 or self.before % cut.inner or self.after % cut.inner
        ):
            return None
        start, stop = cut.start + self.before // cut.inner, cut.stop - self.after // cut.inner
        return Cut(self.axis, cut.rows, self.outer * cut.outer, self.inner * cut.inner, start, stop)


@dataclasses.dataclass(frozen=True)
class Part:
    """One operation at one piece, as a rule's `run` sees it."""

    op: Op
    cut: Cut
    piece: Piece
    shapes: list[tuple[int, ...]]  # Of the results.

    @property
    def extent(self) -> int:
        """The length of the factor within the piece."""
        return self.cut.outer * self.piece.size(self.cut) * self.cut.inner


Run: TypeAlias = Callable[..., Sequence[Any]]


def unchanged(part: Part, *args: Any) -> list[Any]:
    return part.op.bind(*args)


def reshaped(name: str) -> Run:
    """For an operation with a parameter that spells out the shape of its result."""
    return lambda part, *args: part.op.bind(*args, **{name: part.shapes[0]})


class Way(NamedTuple):
    """How an operation runs on a piece: `run(piece, *operands)`, with these forms."""

    inputs: Sequence[Form]
    outputs: Sequence[Form]
    run: Run


class Factor(NamedTuple):
    """One dimension of an operation's work.

    Attributes:
        inputs: For each operand, where the dimension lies. None asks for the whole operand, and a
            `Fold` for one that must be counted once.
        outputs: For each result, where the dimension lies, or how the pieces' shares combine.
        run: Computes a piece of the results from a `Part` and pieces of the operands.
        masks: Whether operands are masked and widened for it, where that is needed.
    """

    inputs: Sequence[Dim | Fold | None]
    outputs: Sequence[Dim | Fold]
    run: Run = unchanged
    masks: bool = True

    def way(self, op: Op, cut: Cut) -> Way | None:
        """Returns the way to run `op` when the factor has this cut, if there is any."""
        dims = [*self.inputs, *self.outputs]
        forms = [dim.lower(cut) if isinstance(dim, Dim) else dim for dim in dims]
        if any(dim is not None and form is None for dim, form in zip(dims, forms, strict=True)):
            return None
        inputs, outputs = forms[: len(self.inputs)], forms[len(self.inputs) :]
        return Way(inputs, outputs, functools.partial(self._run, op, cut, inputs, outputs))

    def _run(
        self, op: Op, cut: Cut, inputs: list[Form], outputs: list[Form], piece: Piece, *args: Any
    ) -> Sequence[Any]:
        def masked(fill: Callable[[Any], Any]) -> tuple[Any, ...]:
            return tuple(
                piece.mask(x, form, fill(x.dtype)) if isinstance(form, Cut) and not is_key(x) else x
                for x, form in zip(args, inputs, strict=True)
            )

        if self.masks and isinstance(fold := outputs[0], Fold):
            op, args = widened(op, args)
            args = masked(fold.identity)
        elif op.name in ITERATING:
            args = masked(lambda dtype: np.ones((), dtype))
        shapes = [piece.shape(v.shape, form) for v, form in zip(op.outputs, outputs, strict=True)]
        return self.run(Part(op, cut, piece, shapes), *args)


Rule: TypeAlias = Callable[[Op], Iterable[Factor]]


def aligned(op: Op, axes: Iterable[int], run: Run = unchanged) -> Iterator[Factor]:
    """Yields a factor for each axis that lies at the same place in all operands and results.

    Scalars, and operands that broadcast along the axis, are read whole.
    """
    for axis in axes:
        length = (op.outputs[0].shape[axis],)
        inputs = [Dim(axis) if v.shape[axis : axis + 1] == length else None for v in op.inputs]
        yield Factor(inputs, [Dim(axis)] * len(op.outputs), run)


def other_axes(ndim: int, *axes: int) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes and axis - ndim not in axes]


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def table(rules: dict[str, Any]) -> dict[str, Any]:
    """Gives each name in a key of several names an entry of its own."""
    return {name: rule for names, rule in rules.items() for name in names.split()}
