"""Rules for keys and random bits.

Threefry hashes each element's position in the whole array, so a piece can draw its own part of
the whole batch's numbers, bit for bit. Other generators have no such property, and run whole.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.tree import is_key
from jtrain._src.cpu.threefry import threefry
from jtrain._src.microbatch.cuts import typed_as
from jtrain._src.microbatch.graph import Op, Value, nbytes
from jtrain._src.microbatch.rules import gamma
from jtrain._src.microbatch.rules.factor import Dim, Factor, Part, Rule, aligned, table
from jtrain._src.targets.target import Cost

# Threefry takes about so many operations for a number.
_HASH = 92


def _key(op: Op) -> Value:
    return next(value for value in op.inputs + op.outputs if is_key(value))


def _is_threefry(op: Op) -> bool:
    return str(_key(op).dtype) == "key<fry>"


def _each_key(op: Op) -> Iterator[Factor]:
    keys = op.outputs[0] if op.name == "random_fold_in" else _key(op)
    return aligned(op, range(len(keys.shape) * _is_threefry(op)))


def _hashes_places(op: Op) -> bool:
    drawn = op.outputs[0].shape[len(op.inputs[0].shape) :]
    return _is_threefry(op) and op.partitionable and math.prod(drawn) < 2**32


def _hashed(cut: int | None, part: Part, keys: Any) -> tuple[jax.Array, jax.Array]:
    """Returns two words for each element of a piece, from its key and its place in the whole."""
    size, lead, shape = part.shapes[0], keys.ndim, part.op.outputs[0].shape
    flat = lax.full(size, 0, np.uint32)
    for axis in range(lead, len(shape)):
        index = part.piece.positions(part.cut) if axis == cut else lax.iota(int, shape[axis])
        offset = index.astype(np.uint32) * np.uint32(math.prod(shape[axis + 1 :]))
        flat += lax.broadcast_in_dim(offset, size, (axis,))
    words = jax.random.key_data(keys)
    halves = [lax.broadcast_in_dim(words[..., i], size, range(lead)) for i in (0, 1)]
    high, low = threefry(*_typed_alike(*halves, lax.full_like(flat, 0), flat))
    return high, low


def _bits(op: Op) -> Iterator[Factor]:
    def draw(cut: int | None, part: Part, keys: Any) -> list[Any]:
        high, low = _hashed(cut, part, keys)
        if op.params["bit_width"] == 64:
            return [high.astype(np.uint64) << np.uint64(32) | low.astype(np.uint64)]
        return [(high ^ low).astype(op.outputs[0].dtype)]

    if not _hashes_places(op):
        yield from _each_key(op)
        return
    lead = len(op.inputs[0].shape)
    yield from aligned(op, range(lead), functools.partial(draw, None))
    for axis in range(lead, len(op.outputs[0].shape)):
        yield Factor([None], [Dim(axis)], functools.partial(draw, axis))


def _gamma(op: Op) -> Iterator[Factor]:
    """JAX splits off a key for each element. A piece makes its own ones of those keys."""

    def draw(axis: int, part: Part, keys: Any, alpha: Any) -> list[Any]:
        own = jax.random.wrap_key_data(
            jnp.stack(_hashed(axis, part, keys), -1), impl="threefry2x32"
        )
        with jax.threefry_partitionable(True):
            return [gamma.gammas(own, alpha, log_space=op.params["log_space"])]

    yield from _each_key(op)
    if _hashes_places(op):
        for axis in range(len(op.inputs[0].shape), len(op.outputs[0].shape)):
            yield Factor([None, Dim(axis)], [Dim(axis)], functools.partial(draw, axis))


def _typed_alike(first: jax.Array, *rest: jax.Array) -> list[jax.Array]:
    return [first, *(typed_as(x, jax.typeof(first)) for x in rest)]


def _bits_cost(op: Op) -> Cost:
    return Cost(arithmetic=_HASH * op.outputs[0].size, moved=nbytes(op.outputs))


RULES: dict[str, Rule] = table(
    {
        "random_bits": _bits,
        "random_gamma": _gamma,
        """random_clone random_fold_in random_poisson random_seed random_split random_unwrap
        random_wrap""": _each_key,
    }
)
COSTS = table({"random_bits": _bits_cost})
