"""From the leaves of a pytree to what is stored, and back."""

import json
import re
import zlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from jtrain._src.checkpoint.checksum import HOST_MEMORY, bits_of, checksums
from jtrain._src.core.host import to_host
from jtrain._src.core.tree import PyTree, dtype_of, is_key, named_leaves
from jtrain._src.sparse.stale import as_stored
from jtrain._src.train.state import TrainState

# What the manifest says of one leaf.
Entry: TypeAlias = dict[str, Any]
_PLAIN = "python"
_NUMPY = np.ndarray, np.generic
# The dtypes that TensorStore writes as Zarr.
_IN_ZARR = {
    *("bool", "int2", "int4", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
    *("float4_e2m1fn", "float8_e3m4", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
}
# Those of JAX that it lacks. An element's bits are stored as a uint8, with the same checksum.
_AS_BYTES = {"uint2", "uint4", "float8_e4m3"}


def leaves_of(tree: PyTree, root: str | None = None) -> dict[str, Any]:
    """Returns the leaves by path. Functions, as in an equinox module, are not among them."""
    state = isinstance(tree, TrainState)
    named = named_leaves(as_stored(tree)[0], root or ("train_state" if state else "tree"))
    return {path: _in_jax(x) if state else x for path, x in named if not callable(x)}


def _in_jax(leaf: Any) -> Any:
    """A `TrainState` holds what the step makes of its leaves."""
    return jnp.asarray(leaf) if isinstance(leaf, (*_NUMPY, int, float, complex)) else leaf


def kind(path: str, leaf: Any) -> Entry:
    """Returns a leaf's path, shape and dtype."""
    if isinstance(leaf, int | float | str) and not isinstance(leaf, np.generic):
        return {"path": path, "shape": [], "dtype": _PLAIN}
    leaf = np.asarray(leaf) if isinstance(leaf, complex) else leaf
    if not isinstance(leaf, (*_NUMPY, jax.Array, jax.ShapeDtypeStruct)) or not (
        is_key(leaf) or leaf.dtype.name in _IN_ZARR | _AS_BYTES
    ):
        raise TypeError(
            f"{path} is {getattr(leaf, 'dtype', type(leaf).__name__)}, but a checkpoint holds "
            "arrays of JAX's usual dtypes, PRNG keys, Python numbers and strings. Convert it, or "
            "leave it out."
        )
    return {"path": path, "shape": list(leaf.shape), "dtype": leaf.dtype.name}


def describe(entry: Entry | None) -> str:
    return "absent" if entry is None else f"{entry['dtype']}{entry['shape']}"


def fits(entry: Entry, like: Entry) -> bool:
    """A Python number and a scalar stand for each other, as `jit` turns one into the other."""
    dtypes = entry["dtype"], like["dtype"]
    same = dtypes[0] == dtypes[1] or _PLAIN in dtypes
    return entry["shape"] == like["shape"] and (same or _widens(*dtypes))


def _widens(stored: str, like: str) -> bool:
    """Says whether the second float dtype is larger than the first, and holds all its values."""
    families = [re.match("b?(float|complex)", name) for name in (stored, like)]
    if not (families[0] and families[1] and families[0][1] == families[1][1]):
        return False
    old, new = jnp.finfo(jnp.dtype(stored)), jnp.finfo(jnp.dtype(like))
    reaches = new.maxexp >= old.maxexp and new.minexp - new.nmant <= old.minexp - old.nmant
    return new.bits > old.bits and new.nmant >= old.nmant and reaches


def _widened(stored: Any, dtype: np.dtype) -> Any:
    """Converts each shard in NumPy, since a device may take the smallest numbers for zero."""
    if not isinstance(stored, jax.Array):
        return stored.astype(dtype)
    shards = {str(shard.index): shard.data for shard in stored.addressable_shards}
    return jax.make_array_from_callback(
        stored.shape, stored.sharding, lambda index: np.asarray(shards[str(index)]).astype(dtype)
    )


def to_stored(leaf: Any, entry: Entry) -> Any:
    """Returns a leaf's Python value or an array of numbers that nobody else can change."""
    if entry["dtype"] == _PLAIN:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(f"{entry['path']} has no values. Save arrays, and outside of jit.")
    array = jax.random.key_data(leaf) if is_key(leaf) else leaf
    # Orbax takes an array that is local to one of several processes from NumPy alone.
    if not isinstance(array, jax.Array) or (jax.process_count() > 1 and array.is_fully_addressable):
        array = np.array(array, np.asarray(array).dtype.newbyteorder("="))
    if entry["dtype"] not in _AS_BYTES:
        return array
    return bits_of(_on_device(array)) if isinstance(array, jax.Array) else np.array(bits_of(array))


def _on_device(array: jax.Array) -> jax.Array:
    if array.sharding.memory_kind not in HOST_MEMORY:
        return array
    return jax.device_put(array, array.sharding.with_memory_kind("device"))


def _from_bytes(stored: Any, dtype: np.dtype) -> Any:
    if not isinstance(stored, jax.Array):
        return stored.view(dtype)
    bits = _on_device(stored).astype(f"uint{jax.dtypes.itemsize_bits(dtype)}")
    return lax.bitcast_convert_type(bits, dtype)


def with_contents(entries: list[Entry], stored: list[Any]) -> list[Entry]:
    """Adds each Python value, and each array's checksum."""
    sums = iter(checksums([x for x in stored if hasattr(x, "dtype")]))
    contents = ({"sum": next(sums)} if hasattr(x, "dtype") else {"value": x} for x in stored)
    return list(map(dict.__or__, entries, contents))


def in_folder(entry: Entry) -> bool:
    """Says whether a leaf has files. The manifest describes any other in full."""
    return entry["dtype"] != _PLAIN and 0 not in entry["shape"]


def has_shape(stored: Any, entry: Entry) -> bool:
    """Says whether what was read is an array as the entry describes it, or a key's data."""
    if not hasattr(stored, "dtype"):
        return False
    if entry["dtype"].startswith("key<"):
        return list(stored.shape[:-1]) == entry["shape"]
    dtype = "uint8" if entry["dtype"] in _AS_BYTES else entry["dtype"]
    return (stored.dtype.name, list(stored.shape)) == (dtype, entry["shape"])


def crc32(array: np.ndarray) -> int:
    """Returns the checksum of format 1."""
    return zlib.crc32(np.ravel(array).view(np.uint8).data)


def matching(entries: list[Entry], stored: list[Any]) -> list[bool]:
    """Says which leaves have the contents that their entries record."""
    if any("crc32" in entry for entry in entries):  # Format 1, which took them of whole arrays.
        wholes = (to_host(x) if isinstance(x, jax.Array) else x for x in stored)
        return [entry["crc32"] == crc32(x) for entry, x in zip(entries, wholes, strict=True)]
    pairs = zip(entries, with_contents(entries, stored), strict=True)
    return [json.dumps(old) == json.dumps(new) for old, new in pairs]  # NaN is NaN here.


def sharding_of(path: str, like: Any) -> Any:
    """Returns where a leaf is to be placed, or None if that is open."""
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if sharding is None or not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return sharding
    if (mesh := jax.sharding.get_mesh()).abstract_mesh == sharding.mesh and not mesh.empty:
        return sharding.update(mesh=mesh)
    if any(sharding.spec):
        raise ValueError(
            f"{path} is sharded over a mesh without devices. Restore inside jax.set_mesh(mesh), or "
            "give it a NamedSharding of that mesh."
        )
    if sharding.memory_kind in HOST_MEMORY:
        return jnp.zeros(()).sharding.with_memory_kind(sharding.memory_kind)
    return None


def from_stored(stored: Any, entry: Entry, like: Any) -> Any:
    """Returns a leaf of the kind of `like`. `stored` is None if the leaf has no files."""
    stored = entry.get("value") if stored is None else stored
    if stored is not None and entry["dtype"] in _AS_BYTES:
        stored = _from_bytes(stored, jnp.dtype(entry["dtype"]))
    if not hasattr(like, "dtype"):
        return stored.item() if hasattr(stored, "dtype") else stored
    if isinstance(like, _NUMPY):
        array = np.zeros(like.shape, like.dtype) if stored is None else np.array(stored, like.dtype)
        return array[()] if isinstance(like, np.generic) else array
    if stored is not None and _widens(entry["dtype"], like.dtype.name):
        stored = _widened(stored, dtype_of(like))
    if stored is None:
        stored = jnp.zeros(like.shape, like.dtype)
    elif is_key(like):
        stored = jax.random.wrap_key_data(stored, dtype=like.dtype)
    elif not isinstance(stored, jax.Array):
        stored = jnp.asarray(stored, dtype_of(like))
    sharding = sharding_of(entry["path"], like)
    return stored if sharding is None else jax.device_put(stored, sharding)
