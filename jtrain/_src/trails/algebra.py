"""What an operation makes of known numbers, of factors of the batch's length, and of totals."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import PLACING, Op
from jtrain._src.microbatch.rules.factor import table
from jtrain._src.trails.trail import Trail, common_degree, common_fold, inherited

Number = float | None

# Each element of the result is an element of the first operand.
_MOVES = frozenset(
    f"""broadcast_in_dim reshape transpose squeeze rev slice split unstack tile copy name pvary
    stage stop_gradient dynamic_slice all_gather all_gather_invariant {PLACING}""".split()
)
# Each is an element of some operand.
_JOINS = frozenset({"concatenate", "stack", "pad", "select_n", "dynamic_update_slice"})
_EXTREMES: dict[str, Fold] = table(
    {
        "max reduce_max cummax pmax": Fold.MAX,
        "min reduce_min cummin pmin": Fold.MIN,
        "and reduce_and": Fold.AND,
        "or reduce_or": Fold.OR,
    }
)
_SUMS = frozenset(
    "add add_any sub neg reduce_sum cumsum psum psum_invariant scatter-add gather".split()  # noqa: SIM905
)
PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated", "jtrain_conv"})
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "abs": 1, "convert_element_type": 1}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ELEMENTWISE: dict[str, Any] = {
    **_COMPARISONS,
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sign", "sqrt", "square", "tanh")},
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "is_finite": np.isfinite,
    "convert_element_type": np.asarray,
}
# Masks are often written as -1e9 where -inf is meant. Beside that, any score is as nothing.
_AS_INFINITE = 1e8


def is_infinite(number: Number, dtype: Any) -> bool:
    """Says whether a number stands for an infinity of its sign."""
    if number is None or not jnp.issubdtype(dtype, jnp.floating):
        return False
    return abs(number) >= min(_AS_INFINITE, float(jnp.finfo(dtype).max) / 2)


def as_number(x: Any) -> Number:
    """Returns a real scalar as Python's, with one object for every NaN so that trails compare."""
    number = np.asarray(x).item()
    if isinstance(number, complex) and not number.imag:
        number = number.real  # As the count that a complex mean divides by.
    if not isinstance(number, int | float):
        return None
    return math.nan if number != number else number


def number_of(op: Op, numbers: Sequence[Number]) -> Number:
    """Returns the number that an operation gives wherever its operands hold these."""
    name = op.name
    if name in _MOVES or (name in _EXTREMES and len(numbers) == 1):
        return numbers[0]
    if name == "select_n" and numbers[0] is not None:
        return numbers[1 + int(numbers[0])]
    if name in _JOINS:
        options = set(_mixed(op, numbers))
        return options.pop() if len(options) == 1 else None
    if name in ("pow", "integer_pow") and numbers[0] == 0:
        return 0 if (op.params.get("y", numbers[-1]) or 0) > 0 else None
    if name in _ELEMENTWISE and None not in numbers:
        with np.errstate(all="ignore"):
            pairs = zip(numbers, op.inputs, strict=True)
            result = _ELEMENTWISE[name](*(np.asarray(x).astype(v.dtype) for x, v in pairs))
            return as_number(np.asarray(result).astype(op.outputs[0].dtype))
    return _absorbed(op, numbers)


def _absorbed(op: Op, numbers: Sequence[Number]) -> Number:
    """Returns the result where one operand settles it, whatever finite number the other is."""
    name = op.name
    if (name in PRODUCTS or name == "and") and 0 in numbers:
        return 0
    if name == "div" and numbers[0] == 0:
        return 0
    if name == "or" and op.outputs[0].dtype == np.bool_ and 1 in numbers:
        return True
    if name in _SUMS and name != "gather" and all(x == 0 for x in _mixed(op, numbers)):
        return 0
    if name in ("add", "sub"):
        for number, sign in zip(numbers, (1, 1 if name == "add" else -1), strict=True):
            if number is not None and is_infinite(number, op.outputs[0].dtype):
                return math.copysign(math.inf, sign * number)
    return None


def _mixed(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """Returns those of the operands whose elements are moved or summed: no index or predicate."""
    match op.name:
        case "select_n":
            return operands[1:]
        case "gather" | "dynamic_slice":
            return operands[:1]
        case "dynamic_update_slice":
            return operands[:2]
        case "scatter-add":
            return operands[::2]
    return operands


def result_of(op: Op, operands: Sequence[Trail]) -> Trail:
    """Returns the trail of an operation's results, apart from where their rows lie."""
    number = number_of(op, [trail.number for trail in operands])
    if op.name == "lt" and operands[0].natural and operands[1].is_zero:
        number = False
    signless = op.name in _MOVES or op.name in ("convert_element_type", "add", "mul")
    natural = signless and all(
        t.natural or (t.number is not None and t.number >= 0) for t in operands
    )
    return dataclasses.replace(
        inherited(operands),
        number=number,
        natural=natural or op.name == "iota",
        degree=_degree(op, operands),
        fold=_fold(op, operands),
    )


def _degree(op: Op, operands: Sequence[Trail]) -> float | None:
    degrees: list[Any] = [trail.degree for trail in operands]
    if None in degrees:
        return None
    vanishes = op.name in PRODUCTS and any(trail.is_zero for trail in operands)
    if not any(degrees) or vanishes or op.name == "is_finite":
        return 0
    if op.name in PRODUCTS:
        return sum(degrees)
    if op.name in _COMPARISONS:
        return None if common_degree(operands) is None else 0
    if not jnp.issubdtype(op.outputs[0].dtype, jnp.inexact) and op.name not in _MOVES:
        rounds = op.name != "convert_element_type" or op.inputs[0].dtype.kind not in "iu"
        return None if rounds else degrees[0]
    if op.name == "div":
        return degrees[0] - degrees[1]
    if op.name in _POWERS or op.name == "integer_pow":
        return degrees[0] * _POWERS.get(op.name, op.params.get("y"))
    if op.name in _MOVES | _JOINS | _SUMS | _EXTREMES.keys() and _only_mixed(op, degrees):
        return common_degree(_mixed(op, operands))
    return None


def _fold(op: Op, operands: Sequence[Trail]) -> Fold | None:
    varying = [trail.varies for trail in operands]
    if not any(varying):
        return None
    if op.name in ("mul", "div"):
        # The batch's length is a factor that `degree` accounts for.
        totals = [trail for trail in operands if trail.varies and trail.number is None]
        scaled = len(totals) == 1 and (op.name == "mul" or totals[0] is operands[0])
        return Fold.SUM if scaled and totals[0].fold is Fold.SUM else None
    fold = common_fold(_mixed(op, operands)) if _only_mixed(op, varying) else None
    widens = op.name == "convert_element_type" and jnp.issubdtype(op.outputs[0].dtype, jnp.floating)
    keeps = op.name in _SUMS if fold is Fold.SUM else _EXTREMES.get(op.name) is fold
    return fold if keeps or widens or op.name in _MOVES | _JOINS else None


def _only_mixed(op: Op, marks: Sequence[Any]) -> bool:
    """Says whether no index or predicate is marked."""
    mixed = _mixed(op, range(len(marks)))
    return not any(mark for index, mark in enumerate(marks) if index not in mixed)
