"""What is known of one value of a function of a batch."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jtrain._src.microbatch.cuts import Cut, Fold
from jtrain._src.microbatch.graph import Op


class Source(enum.IntEnum):
    """What says that an axis runs along the examples."""

    SHAPE = enum.auto()  # Only that it grows with the batch, as that of `arange(len(x))` does.
    MASK = enum.auto()
    DATA = enum.auto()


class Filling(NamedTuple):
    """What the masked rows hold: one known `number`, `copies` of a real row, or anything."""

    number: float | None = None
    copies: bool = False


class Rows(NamedTuple):
    source: Source
    filling: Filling


class Cause(enum.Enum):
    """Why masked rows may change a value."""

    UNMASKED = enum.auto()  # Rows meet, and the masked ones are among them.
    CROSSED = enum.auto()  # The mask was applied along something other than the examples.
    LOST = enum.auto()  # No rule says what the operation does with the rows.
    STEPWISE = enum.auto()  # A loop takes the examples one by one, and may or may not just add.
    NAN = enum.auto()  # The masked rows are NaN in a product, and so would be its gradient.
    LENGTH = enum.auto()  # The length of the batch is read, and it counts the masked rows.


class Leak(NamedTuple):
    op: Op | None
    cause: Cause


@dataclasses.dataclass(frozen=True)
class Trail:
    """How a value depends on the batch. The default is a value that does not.

    Attributes:
        rows: The ways in which the examples lie in it.
        varies: Whether it depends on the batch at all.
        number: The one number that fills it, if that is known.
        natural: Whether it is known not to be negative, as an `arange` is.
        degree: The power of the batch's length that it holds as a factor: -1 for a plain mean. It
            is None if the length enters in any other way.
        sized_by: The first operation that read that length.
        leak: The first operation through which masked rows can reach its real elements.
        totals: The reductions over examples that it depends on.
        coupled: Whether examples meet in it other than through such totals.
        fold: How its values on two batches, without the factor of `degree`, give that on both.
    """

    rows: Mapping[Cut, Rows] = dataclasses.field(default_factory=dict)
    varies: bool = False
    number: float | None = None
    natural: bool = False
    degree: float | None = 0
    sized_by: Op | None = None
    leak: Leak | None = None
    totals: frozenset[Op] = frozenset()
    coupled: bool = False
    fold: Fold | None = None

    @property
    def is_zero(self) -> bool:
        return self.number == 0 and self.degree == 0

    def filling(self, cut: Cut | Fold | None) -> Filling:
        """Returns what meets the masked rows when this value is read with that cut, or whole."""
        if not isinstance(cut, Cut):
            return Filling(self.number, copies=True)
        for own, rows in self.rows.items():
            if own == cut or (own.axis == cut.axis and rows.source is Source.SHAPE):
                return rows.filling
        return Filling(self.number, copies=self.number is not None)

    def shifted(self, by: int) -> "Trail":
        """Returns the trail with an axis added in front, or with the first one taken away."""
        rows = {cut.shift(by): rows for cut, rows in self.rows.items() if cut.axis + by >= 0}
        return dataclasses.replace(self, rows=rows)

    def under(self, *others: "Trail") -> "Trail":
        """Returns the trail of this value when others decide what it is, as a predicate does."""
        both = inherited([self, *others])
        steady = not any(other.varies for other in others)
        return dataclasses.replace(
            both,
            rows=self.rows,
            degree=self.degree if all(other.degree == 0 for other in others) else None,
            fold=self.fold if steady else None,
        )


def telling(leaks: Iterable[Leak | None]) -> Leak | None:
    """Returns the first leak. A crossed mask goes before others, since it explains them."""
    found = [leak for leak in leaks if leak]
    return min(found, key=lambda leak: leak.cause is not Cause.CROSSED, default=None)


def inherited(operands: Sequence[Trail]) -> Trail:
    """Returns what any function of some values takes over from them."""
    return Trail(
        varies=any(trail.varies for trail in operands),
        sized_by=next((t.sized_by for t in operands if t.sized_by and t.degree != 0), None),
        leak=telling(trail.leak for trail in operands),
        totals=frozenset().union(*(trail.totals for trail in operands)),
        coupled=any(trail.coupled for trail in operands),
    )


def common_degree(operands: Sequence[Trail]) -> float | None:
    """Returns the degree of a sum of some values."""
    degrees = {trail.degree for trail in operands if not trail.is_zero} or {0}
    return degrees.pop() if len(degrees) == 1 else None


def common_fold(operands: Sequence[Trail]) -> Fold | None:
    """Returns the fold that some values share. A fixed one may join a maximum, and zero a sum."""
    folds = {trail.fold for trail in operands if trail.varies}
    fold = folds.pop() if len(folds) == 1 else None
    fixed = [trail for trail in operands if not trail.varies]
    return None if fold is Fold.SUM and not all(trail.is_zero for trail in fixed) else fold


def either(a: Trail, b: Trail) -> Trail:
    """Returns the trail of a value that is one of two, as the result of a branch is."""
    found: dict[Cut, Rows] = {}
    for cut, rows in sorted([*a.rows.items(), *b.rows.items()], key=lambda item: -item[1].source):
        taken = cut in found or (
            rows.source is Source.SHAPE and any(other.axis == cut.axis for other in found)
        )
        if not taken:
            left, right = a.filling(cut), b.filling(cut)
            number = left.number if left.number == right.number else None
            found[cut] = Rows(rows.source, Filling(number, left.copies and right.copies))
    return dataclasses.replace(
        inherited([a, b]),
        rows=found,
        number=a.number if a.number == b.number else None,
        natural=a.natural and b.natural,
        degree=common_degree([a, b]),
        fold=common_fold([a, b]),
    )
