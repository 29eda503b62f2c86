"""Rules that let the pieces' shares of a sum pass through linear operations.

The shares of `f(total)` are `f(share)`. So a loop in the user's function can go on adding to a
weight's gradient without a join, and the pieces are summed when it has ended.

That must hold for every value. A share can be zero, or far larger than the total, or of the other
sign. So a product with an unknown factor needs the total: with an infinite one, shares of 6 and -2
would give NaN. Shares may be moved, added, and scaled down by a constant.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.microbatch.cuts import Fold, Piece
from jtrain._src.microbatch.discrete import constant_of
from jtrain._src.microbatch.graph import PLACING, Op
from jtrain._src.microbatch.rules.factor import Way, table
from jtrain._src.microbatch.rules.widening import widened

# The operands in which an operation can be linear, all at once.
_JOINTLY: dict[str, slice] = table(
    {
        f"""add add_any sub neg copy name stop_gradient broadcast_in_dim reshape transpose squeeze
        rev slice split stack unstack tile concatenate pad reduce_sum cumsum real imag conj complex
        convert_element_type psum psum_invariant pvary optimization_barrier {PLACING}""": slice(
            None
        ),
        "div dynamic_slice gather": slice(1),
        "dynamic_update_slice": slice(2),
        "select_n": slice(1, None),
        "scatter scatter-add scatter-sub": slice(0, 3, 2),
    }
)


def summed(op: Op, shares: Sequence[bool]) -> Way | None:
    """Returns the way to run `op` if it is linear in the operands that come as shares."""
    given = {i for i, share in enumerate(shares) if share}
    if op.name == "mul":
        linear = {min(given)}
    else:
        linear = set(range(len(shares))[_JOINTLY.get(op.name, slice(0))])
    if not given <= linear or not _for_every_value(op, min(given)):
        return None

    def run(piece: Piece, *args: Any) -> list[Any]:
        wide, args = widened(op, args)
        return wide.bind(*args)

    forms = [Fold.SUM if i in linear else None for i in range(len(shares))]
    return Way(forms, [Fold.SUM] * len(op.outputs), run)


def _for_every_value(op: Op, share: int) -> bool:
    """Says whether an operation that is linear over the real numbers is so in its dtypes too."""
    if not all(jnp.issubdtype(value.dtype, jnp.number) for value in op.outputs):
        return False
    match op.name:
        case "mul" | "div":  # Integers are rounded by division.
            factor = constant_of(op.inputs[1 - share])
            if factor is None or not jnp.issubdtype(factor.dtype, jnp.floating):
                return False
            size = abs(float(factor))
            return size <= 1 if op.name == "mul" else size >= 1
        case "convert_element_type":
            return _keeps_shares(op)
        case "gather":  # Each share would count the fill.
            fill = op.params["fill_value"]
            fills = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            return not fills or fill == 0 or (fill is not None and bool(np.isnan(fill)))
        case "scatter":  # As from `x.at[i].apply(f)`.
            return op.params["update_jaxpr"] is None
    return True


def _keeps_shares(cast: Op) -> bool:
    """Says whether a cast can leave its rounding to the total, as one to bfloat16 can.

    One to a smaller range cannot, and a cast there and back is made for the sake of its rounding.
    """
    source, result = cast.inputs[0], cast.outputs[0]
    if not all(jnp.issubdtype(value.dtype, jnp.inexact) for value in (source, result)):
        return source.dtype == result.dtype
    if source.op and source.op.name == cast.name and source.op.inputs[0].nbytes > source.nbytes:
        return False
    old, new = jnp.finfo(source.dtype), jnp.finfo(result.dtype)
    return new.maxexp >= old.maxexp and result.dtype.itemsize > 1
