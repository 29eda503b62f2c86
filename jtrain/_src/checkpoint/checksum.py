"""A checksum that is taken of each shard where it lies, and that is the same on any mesh.

It is part of the stored format, and must never change.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

MODULUS = 2**32
HOST_MEMORY = "pinned_host", "unpinned_host"
_SPACING = np.uint32(0x9E3779B9)
# NumPy hashes so many elements at a time, which stay in the processor's cache.
_PIECE = 2**16


def checksums(arrays: Sequence[Any]) -> list[int]:
    """Returns, for each array, the sum modulo 2**32 of a hash of each word and its position.

    A word has 32 bits, or is a narrower element. The hash is one to one, so a change within one
    word always shows. All processes must call this. Of an array that each process has for itself,
    each gets the sum of its own.
    """
    with jax.enable_x64():
        parts = [[of_block(*block, array.shape) for block in _blocks(array)] for array in arrays]
    own = [sum(map(int, each)) % MODULUS for each in parts]
    if jax.process_count() == 1 or not arrays:
        return own
    totals = multihost_utils.process_allgather(np.array(own, np.uint32)).sum(0, np.uint32)
    whole = (getattr(array, "is_fully_addressable", True) for array in arrays)
    return [own[i] if is_whole else int(totals[i]) for i, is_whole in enumerate(whole)]


def _blocks(array: Any) -> list[tuple[Any, Sequence[slice]]]:
    """Returns this process's share of an array, each block with its index."""
    if not array.size:
        return []
    if not isinstance(array, jax.Array):
        return [(array, ())]
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    if array.sharding.memory_kind in HOST_MEMORY:
        return [(np.asarray(shard.data), shard.index) for shard in shards]
    return [(shard.data, shard.index) for shard in shards]


def of_block(block: Any, index: Sequence[slice], shape: Sequence[int]) -> Any:
    """Returns the term in the sum of the block at `index` in an array of `shape`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    first = sum((part.start or 0) * n for part, n in zip(index, strides, strict=False))
    if isinstance(block, jax.Array):
        return _on_device(block, np.array([n % MODULUS for n in (*strides, first)], np.uint32))[0]
    return _on_host(np.atleast_1d(block), strides or [1], first)


def _hashes(words: list[Any], position: Any) -> Any:
    """Returns the sum of the hashes of each element's words, in NumPy or in JAX."""
    hashed = []
    for number, word in enumerate(words):
        word = word + (position * len(words) + number) * _SPACING
        word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
        hashed.append(word ^ (word >> 13))
    return sum(hashed[1:], hashed[0])


@jax.jit
def _on_device(x: jax.Array, layout: jax.Array) -> Sequence[jax.Array]:
    """`layout` holds the whole array's strides, and the position of the block's first element."""
    *strides, first = layout
    places = (lax.broadcasted_iota(np.uint32, x.shape, i) * n for i, n in enumerate(strides))
    # The CPU back end writes a plain sum's operand to memory. With a second result it does not,
    # and is ten times as fast.
    pair, zeros = [_hashes(_words(x), sum(places, first))] * 2, [np.uint32(0)] * 2
    return lax.reduce(pair, zeros, lambda a, b: [a[0] + b[0], a[1] ^ b[1]], range(x.ndim))


def _on_host(x: np.ndarray, strides: list[int], first: int) -> int:
    if x.size > _PIECE:
        axis = next(axis for axis, length in enumerate(x.shape) if length > 1)
        half = x.shape[axis] // 2
        low, high = np.split(x, [half], axis)
        return _on_host(low, strides, first) + _on_host(high, strides, first + half * strides[axis])
    along = zip(x.shape, strides, strict=True)
    places = np.ix_(*(np.arange(length, dtype=np.uint32) * (n % MODULUS) for length, n in along))
    position = sum(places, np.uint32(first % MODULUS))
    return int(_hashes(_words(x), position).sum(dtype=np.uint32))


def _words(x: Any) -> list[Any]:
    if jnp.iscomplexobj(x):
        return _words(x.real) + _words(x.imag)
    if x.dtype == np.bool_:
        return [x.astype(np.uint32)]
    raw, bits = bits_of(x), jax.dtypes.itemsize_bits(x.dtype)
    return [(raw >> shift if shift else raw).astype(np.uint32) for shift in range(0, bits, 32)]


def bits_of(x: Any) -> Any:
    """Returns each element's bits as an unsigned integer, of at least one byte."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if isinstance(x, jax.Array):
        return lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(f"uint{max(bits, 8)}")
    # NumPy keeps a narrower element in the low bits of a byte.
    return x.view(f"uint{bits}") if bits >= 8 else x.view(np.uint8) & np.uint8(2**bits - 1)
