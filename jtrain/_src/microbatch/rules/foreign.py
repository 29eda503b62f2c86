"""Rules for code that jtrain cannot read, from what is declared about it.

Such code may loop, index or check its data, so it is only ever given rows of the function.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.jaxprs import resized
from jtrain._src.microbatch.cuts import Cut, Fold, Piece, typed_as
from jtrain._src.microbatch.graph import Op, flatten
from jtrain._src.microbatch.remeshing import bound
from jtrain._src.microbatch.rules.factor import Dim, Factor, Part, Rule, Run, table
from jtrain._src.microbatch.rules.widening import carried


def foreign(
    inputs: Sequence[Dim | None],
    outputs: Sequence[Dim | Fold],
    run: Run,
    cotangents: Collection[int] = (),
) -> Factor:
    """Returns a factor whose `run` sees a copy of a row that the piece owns in place of any other.

    The results that are sums must be linear in the operands that are listed as `cotangents`. Those
    are zero in the copies, which then add nothing.
    """

    def call(part: Part, *args: Any) -> list[Any]:
        results = zip(run(part, *args), outputs, strict=True)
        return [carried(x) if form is Fold.SUM else x for x, form in results]

    def blanks(part: Part, *args: Any) -> list[Any]:
        results = zip(part.op.outputs, part.shapes, outputs, strict=True)
        return [
            typed_as(
                jnp.zeros(shape, form.carrier(v.dtype) if form is Fold.SUM else v.dtype), v.aval
            )
            for v, shape, form in results
        ]

    def guarded(part: Part, *args: Any) -> list[Any]:
        piece, cut, operands = part.piece, part.cut, list(args)
        if piece.owns_all(cut):
            return call(part, *operands)
        for i, dim in enumerate(inputs):
            if dim and (own := dim.lower(cut)):
                zeroed = i in cotangents and Fold.SUM in outputs
                operands[i] = (
                    piece.mask(args[i], own, 0) if zeroed else _copies(piece, own, args[i])
                )
        if not cut.windowed and cut.rows % piece.devices == 0 and piece.block(cut) >= piece.count:
            return call(part, *operands)  # Every piece owns a row.
        branches = (functools.partial(fn, part) for fn in (call, blanks))
        return lax.cond(piece.owned(cut).any(), *branches, *operands)

    return Factor(inputs, outputs, guarded, masks=False)


def _copies(piece: Piece, cut: Cut, x: Any) -> Any:
    shape = cut.outer, piece.size(cut), cut.inner
    owned = piece.owned(cut).reshape(shape)[0, :, 0]
    rows = jnp.where(owned, lax.iota(np.int32, len(owned)), lax.argmax(owned, 0, np.int32))
    source = lax.iota(np.int32, x.shape[cut.axis]).reshape(shape)[:, rows]
    return jnp.take(x, source.ravel(), cut.axis, mode="clip")


def _mapped_call(op: Op) -> Iterator[Factor]:
    """A `vmap_method` speaks of the axes that `vmap` adds, and of no others.

    The equation does not say how many those are. Its traceback does, unless JAX has replaced it by
    an earlier one, which shows fewer. With "sequential", JAX makes a `scan`, which is cut as any.
    """
    traceback = op.eqn.source_info.traceback
    if op.params["vmap_method"] not in ("expand_dims", "broadcast_all") or not traceback:
        return

    def run(part: Part, *args: Any) -> list[Any]:
        results = zip(op.params["result_avals"], part.shapes, strict=True)
        avals = tuple(jax.core.ShapedArray(shape, aval.dtype) for aval, shape in results)
        return part.op.bind(*args, result_avals=avals)

    for axis in range(sum(f.function_name == "ffi_batching_rule" for f in traceback.frames)):
        length = op.outputs[0].shape[axis]
        inputs = [Dim(axis) if value.shape[axis] == length else None for value in op.inputs]
        yield foreign(inputs, [Dim(axis)] * len(op.outputs), run)


def _separable(op: Op) -> Iterator[Factor]:
    declared = op.params["declared"]

    def run(part: Part, *args: Any) -> list[Any]:
        avals = [resized(v.aval, x.shape) for v, x in zip(op.inputs, args, strict=True)]
        with op.eqn.ctx.manager:  # The mesh and the settings of the user's own call.
            program = declared.traced(avals, part.shapes)
        return [jnp.asarray(x) for x in bound(flatten(program), args)]

    for in_axes, out_axes in declared.axes if declared.is_unchanged() else ():
        inputs = [None if axis is None else Dim(axis) for axis in in_axes]
        outputs = [Fold.SUM if axis is None else Dim(axis) for axis in out_axes]
        yield foreign(inputs, outputs, run, np.flatnonzero(declared.cotangents).tolist())


RULES: dict[str, Rule] = table(
    {"pure_callback ffi_call": _mapped_call, "jtrain_separable": _separable}
)
