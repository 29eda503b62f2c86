"""Rows that depend on totals, as sums of products of plain rows and late factors.

A variance is the mean of `(x - mean)**2`, and the mean is known only after the last batch. Written
out, each term is a factor that waits for the mean times rows that do not, and those can be summed
at once. The same serves a covariance, and weights that are divided by their sum.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.microbatch.graph import Op
from jtrain._src.trails.finish import Late, late_dtype

# Enough for the fourth power of a centred value, and for a product of two squares.
_MOST_TERMS = 64


class Term(NamedTuple):
    """`rows * factor`. The factor has their rank, and length one along the examples."""

    rows: jax.Array
    factor: Late | None = None


def late(label: str, fn: Callable[..., Any], *inputs: Late) -> Late:
    """Applies a function after the last batch."""
    shape = jax.eval_shape(fn, *(jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in inputs)).shape
    return Late(label, shape, fn, inputs)


def times(a: Late | None, b: Late | None) -> Late | None:
    return late("mul", jnp.multiply, a, b) if a and b else a or b


def through(op: Op, operands: Sequence[Any]) -> list[Term] | None:
    """Returns the terms of a result that has rows, or None if the totals do not factor out.

    Each operand is a list of terms.
    """
    first, shape = operands[0], op.outputs[0].shape
    match op.name:
        case "add" | "add_any":
            terms = first + operands[1]
        case "sub":
            terms = first + [Term(-rows, factor) for rows, factor in operands[1]]
        case "mul":
            terms = _product(*operands)
        case "square" | "integer_pow" if 0 < op.params.get("y", 2) <= 4:
            terms = functools.reduce(_product, [first] * op.params.get("y", 2))
        case "div" if len(operands[1]) == 1:
            ((divisor, factor),) = operands[1]
            terms = _product(
                first, [Term(1 / divisor, factor and late("1/", jnp.reciprocal, factor))]
            )
        case "select_n" if [term.factor for term in first] == [None]:
            terms = [
                Term(jnp.where(first[0].rows == case, rows, 0), factor)
                for case, option in enumerate(operands[1:])
                for rows, factor in option
            ]
        case _:
            return _moved(op, first) if len(operands) == 1 else None
    # The plain rows are added at once, so that a pivot is subtracted before anything is squared.
    if plain := [rows for rows, factor in terms if factor is None]:
        terms = [Term(functools.reduce(jnp.add, plain)), *(term for term in terms if term.factor)]
    if len(terms) > _MOST_TERMS:
        return None
    return [Term(jnp.broadcast_to(rows, shape), _ranked(f, len(shape))) for rows, f in terms]


def _product(left: list[Term], right: list[Term]) -> list[Term]:
    pairs = itertools.product(left, right)
    return [Term(a.rows * b.rows, times(a.factor, b.factor)) for a, b in pairs]


def _ranked(factor: Late | None, ndim: int) -> Late | None:
    if factor is None or len(factor.shape) == ndim:
        return factor
    return late(f"rank {ndim}", lambda x: x.reshape((1,) * ndim), factor)


def _moved(op: Op, terms: list[Term]) -> list[Term] | None:
    """Applies a linear operation to the rows, and keeps each factor lined up with them."""
    ndim, params = len(op.outputs[0].shape), op.params
    move: Callable[[Any], Any]
    varying = {axis for _, f in terms if f for axis, length in enumerate(f.shape) if length > 1}
    match op.name:
        case "neg" | "copy" | "name" | "stop_gradient" | "sharding_constraint":
            move = jnp.asarray
        case "convert_element_type" if jnp.issubdtype(params["new_dtype"], jnp.floating):
            move = functools.partial(jnp.asarray, dtype=late_dtype(params["new_dtype"]))
        case "transpose":
            move = functools.partial(jnp.transpose, axes=params["permutation"])
        case "broadcast_in_dim":
            new = [axis for axis in range(ndim) if axis not in params["broadcast_dimensions"]]
            move = functools.partial(lax.expand_dims, dimensions=new)
        case "reduce_sum" if varying.isdisjoint(params["axes"]):
            move = functools.partial(lax.squeeze, dimensions=params["axes"])
        case "reshape" | "squeeze" if not varying:
            move = functools.partial(jnp.reshape, shape=(1,) * ndim)
        case _:
            return None
    label = f"{op.name} {getattr(move, 'keywords', '')}"
    return [Term(op.bind(rows)[0], factor and late(label, move, factor)) for rows, factor in terms]


def summed(op: Op, operands: Sequence[list[Term]], carry: Callable[[Any], Late]) -> Late | None:
    """Returns a sum over the examples, from the totals of its terms."""
    if op.name == "reduce_sum":
        parts = [_reduced(term, op.params["axes"], carry) for term in operands[0]]
    elif op.name == "dot_general":
        found = [_contracted(op, a, b, carry) for a, b in itertools.product(*operands)]
        parts = [part for part in found if part]
        if len(parts) < len(found):
            return None
    else:
        return None
    dtype = late_dtype(op.outputs[0].dtype)
    return late(f"sum {dtype}", lambda *parts: jnp.asarray(sum(parts), dtype), *parts)


def _reduced(term: Term, axes: tuple[int, ...], carry: Callable[[Any], Late]) -> Late:
    rows, factor = term
    now = tuple(axis for axis in axes if factor is None or factor.shape[axis] == 1)
    product: Any = times(carry(rows.sum(now, keepdims=True)), factor)
    return late(f"sum {axes}", lambda x: x.sum(axes), product)


def _contracted(op: Op, a: Term, b: Term, carry: Callable[[Any], Late]) -> Late | None:
    numbers = over, batch = op.params["dimension_numbers"]
    factors = [term.factor or _one(term.rows) for term in (a, b)]
    for factor, *paired in zip(factors, over, batch, strict=True):
        if any(factor.shape[axis] > 1 for axis in itertools.chain(*paired)):
            return None
    outer = late(f"dot {numbers}", lambda x, y: lax.dot_general(x, y, numbers), *factors)
    return times(carry(op.bind(a.rows, b.rows)[0]), outer)


def _one(like: jax.Array) -> Late:
    shape = (1,) * like.ndim
    return Late("one", shape, functools.partial(jnp.ones, shape, late_dtype(like.dtype)))
