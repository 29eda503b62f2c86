"""Where the rows of an operation's operands go, and whether masked ones reach real ones there.

`microbatch`'s rules say which axes go together. Here only those are trusted that keep each row to
itself, and true reductions. A row that is moved, picked or sorted has met the others.
"""

import dataclasses
from collections.abc import Sequence

from jax import lax

from jtrain._src.microbatch import hints
from jtrain._src.microbatch.cuts import Cut, Fold
from jtrain._src.microbatch.graph import Op
from jtrain._src.microbatch.rules import factors
from jtrain._src.microbatch.rules.counting import counting
from jtrain._src.microbatch.rules.factor import Factor, Way, aligned, other_axes
from jtrain._src.trails.algebra import PRODUCTS, is_infinite, number_of, result_of
from jtrain._src.trails.trail import Cause, Filling, Leak, Rows, Source, Trail, common_fold, telling

# The rules also write a read at some place as a sum, to which all other rows give zero.
_PICKS = {"gather", "slice", "dynamic_slice"}
# A copy of a real row changes none of these.
_IDEMPOTENT = {Fold.MAX, Fold.MIN, Fold.AND, Fold.OR}
# These couple the rows, but pass over one that holds the identity of a fold.
_ORDERED = {"argmax": Fold.MAX, "top_k": Fold.MAX, "argmin": Fold.MIN, "cumsum": Fold.SUM}
# These keep the rows apart, but treat a row and its copy differently, by their places.
_BY_PLACE = {"ragged_dot_general", "random_gamma"}
# Under a named axis, each row meets those of the other devices.
_ACROSS_DEVICES = {"psum", "psum_invariant", "pmax", "pmin", "ppermute"}


def through(op: Op, operands: Sequence[Trail]) -> list[Trail]:
    """Returns the trails of the results of an operation without a body."""
    which = operands[0] if op.name == "select_n" else Trail()
    if which.number is not None and which.degree == 0 and not which.leak:
        return [operands[1 + int(which.number)]]  # As where JAX wraps indices that are an `arange`.
    result = result_of(op, operands)
    given = [(i, cut, rows) for i, trail in enumerate(operands) for cut, rows in trail.rows.items()]
    found: list[dict[Cut, Rows]] = [{} for _ in op.outputs]
    taken: list[Way] = []
    folds, leak, coupled = set(), result.leak, result.coupled
    for index, cut, rows in sorted(given, key=lambda item: -item[2].source):
        if any(_covers(way.inputs[index], cut, rows) for way in taken):
            continue
        if op.name == "concatenate" and rows.source is Source.SHAPE and operands[index].leak:
            continue  # Chunks are put together again, and the result's shape shows the rows.
        way = way_of(op, index, cut)
        if way is None:
            known = op.name != "reshape" and bool(_factors(op))
            coupled |= known
            if op.name == "reshape" and rows.source is Source.SHAPE:
                continue  # The result's shape says as much about it.
            if not _passes_over(op, _ORDERED.get(op.name), rows.filling.number):
                leak = leak or Leak(op, Cause.UNMASKED if known else Cause.LOST)
            elif op.name == "cumsum":
                found[0][cut] = Rows(rows.source, Filling())
            continue
        taken.append(way)
        fillings = list(map(Trail.filling, operands, way.inputs))
        if isinstance(fold := way.outputs[0], Fold):
            folds.add(fold)
            if not _leaves_out(op, fold, fillings):
                crossed = any(other.source is Source.MASK for *_, other in given if other != rows)
                leak = telling([leak, Leak(op, Cause.CROSSED if crossed else Cause.UNMASKED)])
            continue
        numbers = [filling.number for filling in fillings]
        if op.name in PRODUCTS and any(number != number for number in numbers):
            leak = leak or Leak(op, Cause.NAN)
        number = number_of(op, numbers)
        copies = op.name not in _BY_PLACE and all(filling.copies for filling in fillings)
        filling = Filling(number, copies)
        for known_rows, form in zip(found, way.outputs, strict=True):
            known_rows.setdefault(form, Rows(rows.source, filling))  # type: ignore[arg-type]
    result = dataclasses.replace(
        result, leak=leak, coupled=coupled, fold=None if given else result.fold
    )
    if folds:
        result = _folded(op, operands, result, taken[0], pairs=len(taken) > 1)
    return [dataclasses.replace(result, rows=rows) for rows in found]


def way_of(op: Op, index: int, cut: Cut) -> Way | None:
    """Returns how an operation treats the rows of an operand, if it keeps them apart or folds."""
    if op.name in ("all_gather", "all_gather_invariant"):
        return Way([cut], [_gathered(op, cut)], op.replay)
    named = op.name in _ACROSS_DEVICES and not all(
        isinstance(axis, int) for axis in op.params.get("axes", [None])
    )
    for way in () if named else hints.ways(op, _factors(op), [(index, cut)]):
        forms = [form for form in (*way.inputs, *way.outputs) if isinstance(form, Cut)]
        picks = op.name in _PICKS and isinstance(way.outputs[0], Fold)
        # Along an indexed axis, a row must be read or written by its own row of indices.
        by_others = index == 0 and cut.axis in _indexed(op) and way.inputs[1] is None
        mixed = len({isinstance(form, Fold) for form in way.outputs}) > 1
        if not (picks or by_others or mixed or any(form.windowed for form in forms)):
            return way
    return _diagonal(op, cut) if op.name == "gather" and index == 0 else None


def _factors(op: Op) -> list[Factor]:
    """No cut passes an empty array, but rows do pass a concatenation that has one."""
    if op.name == "concatenate" and not all(value.size for value in op.inputs):
        return list(aligned(op, other_axes(len(op.outputs[0].shape), op.params["dimension"])))
    return factors(op)


def _diagonal(op: Op, cut: Cut) -> Way | None:
    """In `take_along_axis(pairs, arange(n))`, each row reads its own column. No cut could do so."""
    columns, (source, indices) = list(_indexed(op)), op.inputs
    own = counting(indices, columns.index(cut.axis)) if cut.axis in columns else None
    if own is None or indices.shape[own] != source.shape[cut.axis]:
        return None
    way = way_of(op, 1, cut._replace(axis=own))
    single = op.params["slice_sizes"][cut.axis] == 1
    return way._replace(inputs=[cut, way.inputs[1]]) if way and single else None


def _indexed(op: Op) -> Sequence[int]:
    if op.name == "gather":
        return op.params["dimension_numbers"].start_index_map
    if op.name.startswith("scatter"):
        return op.params["dimension_numbers"].scatter_dims_to_operand_dims
    return range(len(op.inputs[0].shape)) if op.name == "dynamic_update_slice" else ()


def _gathered(op: Op, cut: Cut) -> Cut:
    axis = op.params["all_gather_dimension"]
    if not op.params["tiled"]:
        return cut.shift(axis <= cut.axis)
    return cut._replace(outer=cut.outer * op.params["axis_size"]) if axis == cut.axis else cut


def _covers(form: Cut | Fold | None, cut: Cut, rows: Rows) -> bool:
    along = isinstance(form, Cut) and form.axis == cut.axis
    return form == cut or (along and rows.source is Source.SHAPE)


def _passes_over(op: Op, fold: Fold | None, number: float | None) -> bool:
    """Says whether a number changes nothing in a fold of an operation's last operand."""
    if fold is None or number is None:
        return False
    dtype = op.inputs[-1].dtype
    identity = fold.identity(dtype).item()
    extreme = fold in (Fold.MAX, Fold.MIN) and is_infinite(number, dtype)
    return number == identity or (extreme and (number > 0) == (identity > 0))


def _leaves_out(op: Op, fold: Fold, fillings: Sequence[Filling]) -> bool:
    """Says whether the masked rows change nothing in a reduction, a product or a scatter."""
    if fold in _IDEMPOTENT and all(filling.copies for filling in fillings):
        return True
    if not op.name.startswith("scatter"):
        return any(_passes_over(op, fold, filling.number) for filling in fillings)
    place, lengths = fillings[1].number, [op.inputs[0].shape[axis] for axis in _indexed(op)]
    outside = place is not None and not 0 <= place < min(lengths, default=0)
    dropped = outside and op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return dropped or _passes_over(op, fold, fillings[2].number)


def _folded(op: Op, operands: Sequence[Trail], result: Trail, way: Way, pairs: bool) -> Trail:
    """Marks a reduction over the examples. Only one of single rows adds up over batches."""
    total = dataclasses.replace(result, varies=True, number=None, totals=result.totals | {op})
    forms = list(zip(operands, way.inputs, strict=True))
    if pairs or any(trail.totals for trail, form in forms if not isinstance(form, Fold)):
        return dataclasses.replace(total, coupled=total.coupled or pairs)
    starts = [trail for trail, form in forms if isinstance(form, Fold)]
    own = dataclasses.replace(total, fold=way.outputs[0])  # type: ignore[arg-type]
    return dataclasses.replace(total, fold=common_fold([own, *starts]))
