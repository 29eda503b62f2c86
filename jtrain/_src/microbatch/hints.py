"""Where a cut can go: through an operation's factors, or anew after the trail was lost."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.graph import Op, Value
from jtrain._src.microbatch.rules.factor import Dim, Factor, Way

_FEWEST_ROWS = 4
_LENGTHENING = "concatenate", "pad"


class Regroup(NamedTuple):
    """An operation parts the rows. Cutting must start again, with `cut` as its axis of `rows`."""

    rows: int
    cut: Cut

    def apply(self, cut: Cut) -> Cut:
        if cut.rows != self.rows:
            return cut
        outer, inner = cut.outer * self.cut.outer, cut.inner * self.cut.inner
        return self.cut._replace(axis=cut.axis, outer=outer, inner=inner)


def ways(op: Op, factors: Sequence[Factor], given: Iterable[tuple[int, Cut]]) -> Iterator[Way]:
    """Yields the ways in which one of the operands and results, by its index, has a given cut."""
    seen = set()
    for index, cut in given:
        for number, factor in enumerate(factors):
            dim = (*factor.inputs, *factor.outputs)[index]
            lifted = dim.lift(cut) if isinstance(dim, Dim) else None
            if lifted and (number, lifted) not in seen:
                seen.add((number, lifted))
                if way := factor.way(op, lifted):
                    yield way


def guess(value: Value, lengths: Sequence[int]) -> list[Cut]:
    """Returns cuts of the axes that are as long as one at which cutting started."""
    exact = [Cut.along(axis, n) for axis, n in enumerate(value.shape) if n in lengths]
    first = value.shape[0] if value.shape else 0
    return exact or [Cut.along(0, n, first // n) for n in lengths if first and first % n == 0][:1]


def passed_on(
    op: Op, given: Sequence[Cut], found: Sequence[Way], lengths: Sequence[int]
) -> dict[Value, list[Cut]]:
    """Returns the hints for the results of an operation that are whole, or will be joined."""
    passed = {}
    for index, value in enumerate(op.outputs):
        cuts: dict[int, Cut] = {}
        for way in found:
            if isinstance(cut := way.outputs[index], Cut):
                rows = cut.stop - cut.start  # A whole value can be cut anew, without a window.
                cuts.setdefault(cut.axis, cut._replace(rows=rows, start=0, stop=rows))
        if cuts:
            passed[value] = list(cuts.values())
        elif not found:
            # Rows that were added, as a class token is, leave the axis in its place.
            axes = dict.fromkeys(cut.axis for cut in given) if op.name in _LENGTHENING else ()
            passed[value] = guess(value, lengths) or [Cut.along(i, value.shape[i]) for i in axes]
        elif op.name.startswith("scatter"):  # As from a graph's edges to its nodes.
            passed[value] = [
                cut for cut in guess(value, lengths) if cut.inner == 1 and not cut.axis
            ]
    return passed


def seeds(
    op: Op, factors: Sequence[Factor], operands: Sequence[int], lengths: Sequence[int]
) -> list[Way]:
    """Returns the ways to start cutting at some operands. Known and long axes come first."""
    axes = [(i, axis, n) for i in operands for axis, n in enumerate(op.inputs[i].shape)]
    axes.sort(key=lambda item: (item[2] not in lengths, -item[2]))
    given = [(i, Cut.along(axis, n)) for i, axis, n in axes if n >= _FEWEST_ROWS]
    return [way for way in ways(op, factors, given) if isinstance(way.outputs[0], Cut)]


def regroup(op: Op, factors: Sequence[Factor], cut: Cut, pieces: int) -> Regroup | None:
    """Returns coarser rows that a reshape or a kernel's blocks would keep, if there are enough."""
    if op.name not in ("reshape", "pallas_call") or cut.windowed:
        return None
    options, length = [], cut.outer * cut.rows * cut.inner
    for value, dim in (pair for f in factors for pair in zip(op.inputs, f.inputs, strict=True)):
        if isinstance(dim, Dim) and dim.axis == cut.axis and value.shape[dim.axis] == length:
            low = math.lcm(dim.outer, cut.outer)
            high = math.gcd(length // dim.inner, cut.outer * cut.rows)
            if high % low == 0 and (rows := high // low) >= min(pieces, _FEWEST_ROWS):
                options.append(
                    Cut(0, rows, low // cut.outer, cut.outer * cut.rows // high, 0, rows)
                )
    best = max(options, key=lambda option: min(option.rows, pieces), default=None)
    return Regroup(cut.rows, best) if best else None
