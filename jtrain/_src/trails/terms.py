"""Rows that depend on totals, as sums of products of plain rows and late factors.

A variance is the mean of `(x - mean)**2`, and the mean is known only after the last batch. Written
out, each term is a factor that waits for the mean times rows that do not, and those can be summed
at once. The same serves a covariance, and weights that are divided by their sum.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.microbatch.graph import Op
from jtrain._src.trails.finish import Late, late_dtype

# Enough for the fourth power of a centred value, and for a product of two squares.
_MOST_TERMS = 64
# The product of two sums over features has a summand for each pair of them.
_MOST_PAIRS = 2**12


class Term(NamedTuple):
    """`(rows * factor).sum(0)`. The factor has their rank, and length one along the examples.

    The first axis holds the features that a value has summed over although its factor varies along
    them. It has length one where there are none, and where there is no factor.
    """

    rows: jax.Array
    factor: Late | None = None

    @classmethod
    def of(cls, rows: Any, factor: Late | None = None) -> "Term":
        """Returns the term for `rows * factor`."""
        return cls(rows[None], factor and late("summand", lambda x: x[None], factor))


def late(label: str, fn: Callable[..., Any], *inputs: Late) -> Late:
    """Applies a function after the last batch."""
    shape = jax.eval_shape(fn, *(jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in inputs)).shape
    return Late(label, shape, fn, inputs)


def through(op: Op, operands: Sequence[Any]) -> list[Term] | None:
    """Returns the terms of a result that has rows, or None if the totals do not factor out.

    Each operand is a list of terms.
    """
    shape = op.outputs[0].shape
    if op.name in ("add", "add_any", "sub", "mul", "div", "select_n"):
        operands = [[_ranked(term, len(shape)) for term in each] for each in operands]
    first = operands[0]
    terms: Any
    match op.name:
        case "add" | "add_any":
            terms = first + operands[1]
        case "sub":
            terms = first + [Term(-rows, factor) for rows, factor in operands[1]]
        case "mul":
            terms = _product(*operands)
        case "abs" if [len(rows) for rows, _ in first] == [1]:
            terms = [_each(first[0], "abs", jnp.abs)]
        case "concatenate" | "stack":
            terms = [_padded(op, i, term) for i, each in enumerate(operands) for term in each]
        case "div" if [len(rows) for rows, _ in operands[1]] == [1]:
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
        case "reduce_sum":
            terms = [_within(term, op.params["axes"]) for term in first]
        case "dot_general":
            terms = _inner(op, *operands)
        case _:
            terms = [_moved(op, term) for term in first] if len(operands) == 1 else None
    return _collected(terms, shape)


def power(terms: list[Term], exponent: int, shape: tuple[int, ...]) -> list[Term] | None:
    """Returns the terms of a value to the power of 1 to 4."""
    product: list[Term] | None = terms
    for _ in range(exponent - 1):
        product = _product(product, terms)
    return _collected(product, shape)


def _collected(terms: Any, shape: tuple[int, ...]) -> list[Term] | None:
    if terms is None or any(term is None for term in terms):
        return None
    # The plain rows are added at once, so that a pivot is subtracted before anything is squared.
    if plain := [rows for rows, factor in terms if factor is None]:
        terms = [Term(functools.reduce(jnp.add, plain)), *(term for term in terms if term.factor)]
    if len(terms) > _MOST_TERMS:
        return None
    return [Term(jnp.broadcast_to(rows, (len(rows), *shape)), factor) for rows, factor in terms]


def _each(term: Term, label: str, fn: Callable[[Any], Any]) -> Term:
    """Moves the rows and the factor of each summand alike."""
    return Term(jax.vmap(fn)(term.rows), term.factor and late(label, jax.vmap(fn), term.factor))


def _ranked(term: Term, ndim: int) -> Term:
    """Gives a scalar operand the rank of the others."""
    if term.rows.ndim == 1 + ndim:
        return term
    return _each(term, f"rank {ndim}", lambda x: x.reshape((1,) * ndim))


def _pairs(fn: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Applies a product to each pair of summands."""
    if len(a) == len(b) == 1:
        return fn(a[0], b[0])[None]
    return lax.collapse(jax.vmap(jax.vmap(fn, (None, 0)), (0, None))(a, b), 0, 2)


def _product(left: list[Term] | None, right: list[Term]) -> list[Term] | None:
    if left is None or not _can_pair(left, right):
        return None
    times = functools.partial(_pairs, jnp.multiply)
    return [
        Term(times(a, b), late("mul", times, f, g) if f and g else f or g)
        for (a, f), (b, g) in itertools.product(left, right)
    ]


def _can_pair(*operands: list[Term]) -> bool:
    counts = [max(len(term.rows) for term in terms) for terms in operands]
    return min(counts) == 1 or math.prod(counts) <= _MOST_PAIRS


def _within(term: Term, axes: Sequence[int]) -> Term:
    """Sums within each example. Where the factor varies, the features become summands."""
    rows, factor = term
    summed = [0, *(axis + 1 for axis in axes)]

    def gathered(x: jax.Array) -> jax.Array:
        return lax.collapse(jnp.moveaxis(x, summed, range(len(summed))), 0, len(summed))

    now = [axis for axis in summed if factor is None or factor.shape[axis] == 1]
    rows = gathered(rows.sum(now, keepdims=True))
    return Term(rows, factor and late(f"within {axes}", gathered, factor))


def _inner(op: Op, *operands: list[Term]) -> list[Term] | None:
    """Writes a product with a vector as a sum of products. One with a matrix would be too large."""
    over, batch = op.params["dimension_numbers"]
    free = [
        [axis for axis in range(len(value.shape)) if axis not in (*summed, *paired)]
        for value, summed, paired in zip(op.inputs, over, batch, strict=True)
    ]
    if all(free):
        return None
    ndim, count = max(len(value.shape) for value in op.inputs), len(over[0])

    def lined_up(side: int) -> list[Term]:
        order = (*over[side], *batch[side], *free[side])

        def move(x: jax.Array) -> jax.Array:
            return lax.expand_dims(x.transpose(order), range(len(order), ndim))

        return [_each(term, f"lined up {order} {ndim}", move) for term in operands[side]]

    terms = _product(lined_up(0), lined_up(1))
    return terms and [_within(term, range(count)) for term in terms]


def _moved(op: Op, term: Term) -> Term | None:
    """Applies a linear operation to the rows, and keeps the factor lined up with them."""
    (rows, factor), params, shape = term, op.params, op.outputs[0].shape
    own = factor.shape[1:] if factor else (1,) * (rows.ndim - 1)
    move: Callable[[Any], Any]
    match op.name:
        case "copy" | "name" | "stop_gradient" | "sharding_constraint":
            return term
        case "neg":
            return Term(-rows, factor)
        case "convert_element_type" if jnp.issubdtype(params["new_dtype"], jnp.floating):
            move = functools.partial(jnp.asarray, dtype=late_dtype(params["new_dtype"]))
        case "transpose":
            move = functools.partial(jnp.transpose, axes=params["permutation"])
        case "broadcast_in_dim":
            new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            move = functools.partial(lax.expand_dims, dimensions=new)
        case "slice":
            steps = params["strides"] or [None] * len(own)
            parts = map(slice, params["start_indices"], params["limit_indices"], steps)
            index = tuple(x if n > 1 else slice(None) for x, n in zip(parts, own, strict=True))
            move = functools.partial(_taken, index=index)
        case "reshape" | "squeeze" if op.name == "squeeze" or params["dimensions"] is None:
            if (lengths := _reshaped(own, rows.shape[1:], shape)) is None:
                return None
            move = functools.partial(jnp.reshape, shape=lengths)
        case _:
            return None
    label = f"{op.name} {getattr(move, 'keywords', '')}"
    rows = jax.vmap(lambda x: op.bind(x)[0])(rows)
    return Term(rows, factor and late(label, jax.vmap(move), factor))


def _padded(op: Op, index: int, term: Term) -> Term:
    """Puts a term of one of the arrays that are joined into its place, with zeros elsewhere."""
    if op.name == "stack":
        axis, lengths = op.params["axis"], [1] * len(op.inputs)
        term = _each(term, f"new axis {axis}", lambda x: jnp.expand_dims(x, axis))
    else:
        axis = op.params["dimension"]
        lengths = [value.shape[axis] for value in op.inputs]
    widths = [(0, 0)] * len(op.outputs[0].shape)
    widths[axis] = sum(lengths[:index]), sum(lengths[index + 1 :])
    pad = functools.partial(jnp.pad, pad_width=widths)
    if term.factor and term.factor.shape[axis + 1] == lengths[index]:
        return _each(term, f"padded {widths}", pad)
    return Term(jax.vmap(pad)(term.rows), term.factor)


def _taken(x: jax.Array, index: tuple[slice, ...]) -> jax.Array:
    return x[index]


def _reshaped(own: Sequence[int], old: Sequence[int], new: Sequence[int]) -> Sequence[int] | None:
    """Returns a factor's new shape, if it varies along all or none of the axes that change."""
    start = _common(old, new)
    kept = _common(old[start:][::-1], new[start:][::-1])
    stop, middle = len(old) - kept, new[start : len(new) - kept]
    if math.prod(own[start:stop]) == 1:
        middle = [1] * len(middle)
    elif own[start:stop] != old[start:stop]:
        return None
    return (*own[:start], *middle, *own[stop:])


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    """Counts the leading lengths that two shapes share."""
    return len(list(itertools.takewhile(bool, map(operator.eq, a, b))))


def summed(op: Op, operands: Sequence[list[Term]], carry: Callable[[Any], Late]) -> Late | None:
    """Returns a sum over the examples, from the totals of its terms."""
    parts: list[Any]
    if op.name == "reduce_sum":
        parts = [_finished(_within(term, op.params["axes"]), carry) for term in operands[0]]
    elif op.name == "dot_general" and _can_pair(*operands):
        terms = [_contracted(op, a, b) for a, b in itertools.product(*operands)]
        whole = [term for term in terms if term]
        if len(whole) < len(terms) and not (whole := _inner(op, *operands) or []):
            return None
        parts = [_finished(term, carry) for term in whole]
    else:
        return None
    dtype = late_dtype(op.outputs[0].dtype)
    return late(f"sum {dtype}", lambda *parts: jnp.asarray(sum(parts), dtype), *parts)


def _finished(term: Term, carry: Callable[[Any], Late]) -> Late:
    """Returns the value of a term whose rows are summed over the examples."""
    factors = [term.factor] if term.factor else []
    return late("term", lambda x, factor=1: (x * factor).sum(0), carry(term.rows), *factors)


def _contracted(op: Op, a: Term, b: Term) -> Term | None:
    numbers = over, batch = op.params["dimension_numbers"]
    factors = [term.factor or _one(term.rows) for term in (a, b)]
    if any(f.shape[x + 1] > 1 for f, axes in zip(factors, over, strict=True) for x in axes):
        return None

    def outer(x: jax.Array, y: jax.Array) -> jax.Array:
        left, right = list(x.shape), list(y.shape)
        for i, j in zip(*batch, strict=True):
            left[i] = right[j] = max(left[i], right[j])
        return lax.dot_general(jnp.broadcast_to(x, left), jnp.broadcast_to(y, right), numbers)

    rows = _pairs(lambda x, y: op.bind(x, y)[0], a.rows, b.rows)
    return Term(rows, late(f"dot {numbers}", functools.partial(_pairs, outer), *factors))


def _one(like: jax.Array) -> Late:
    shape = (1,) * like.ndim
    return Late("one", shape, functools.partial(jnp.ones, shape, late_dtype(like.dtype)))
