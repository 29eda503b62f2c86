"""Fetching and transforming examples, in the training process or in a worker.

A worker runs this file as its program. It imports neither JAX nor jtrain, so it starts quickly.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import io
import os
import pickle
import random
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from typing import Any

import cloudpickle
import numpy as np

Transform = Callable[[Any, np.random.Generator], Any]

_IMMUTABLE = frozenset({bool, int, float, complex, str, bytes, type(None)})
# So many examples are read twice to see if a generator matters, since a few flips may fall alike.
_REREAD = 64


def examples(
    sources: dict[int, Any],
    transform: Transform | None,
    seed: int | None,
    draws: list[list[int]],
    fetched: list[Any] | None,
) -> Iterator[Any]:
    """Yields an example for each `[source, epoch, index]` of `draws`, which share their source.

    Each is copied before the next is read, since a source or a transform may use a buffer again.
    """
    found = fetched or _fetch(sources[draws[0][0]], [draw[2] for draw in draws])
    if transform is None:
        yield from (_map_arrays(_values, example) for example in found)
        return
    # Made in one go, while their code is in the processor's cache, which decoding an image clears.
    entropies = (np.random.SeedSequence(seed or 0, spawn_key=draw) for draw in draws)
    rngs = [np.random.Generator(np.random.PCG64(entropy)) for entropy in entropies]
    for example, rng in zip(found, rngs, strict=True):
        result = transform(copied(example), rng)
        if result is None:
            raise TypeError("transform returned None. It must return the new example.")
        yield _map_arrays(_values, result)


def _fetch(source: Any, indices: list[int]) -> Iterator[Any]:
    together = None
    if hasattr(source, "__getitems__"):
        # If it fails, reading one at a time finds the example that is to blame.
        with contextlib.suppress(Exception):
            together = source.__getitems__(indices)
    if isinstance(together, list) and len(together) == len(indices) and not _overlap(together):
        return iter(together)
    return (source[index] for index in indices)


def _overlap(found: list[Any]) -> bool:
    """Says whether two examples share an array or a container, so one may have replaced another.

    PyTorch's `Subset` gives such a list for a dataset that fills one buffer again and again.
    """
    owners: dict[int, int] = {}
    for number, example in enumerate(found):
        for place in _places(example):
            if owners.setdefault(place, number) != number:
                return True
    return False


def _places(example: Any) -> list[int]:
    """Returns the addresses of all that can be overwritten in an example."""
    places = []

    def note_array(array: Any) -> Any:
        if hasattr(array, "data_ptr"):
            places.append(array.data_ptr())
        elif isinstance(array, np.ndarray | memoryview) or hasattr(array, "block_until_ready"):
            places.append(np.asarray(array).ctypes.data)
        else:
            places.append(id(array))
        return array

    _map_arrays(note_array, example, lambda container: places.append(id(container)))
    return places


def copied(example: Any) -> Any:
    """Returns an example of the same types that can be changed without changing its source."""
    return _map_arrays(_duplicate, example)


def _duplicate(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return copy.deepcopy(array) if array.dtype == object else array.copy()
    if isinstance(array, memoryview):
        return np.array(array).data
    if hasattr(array, "detach"):  # A deep copy of PyTorch's view would hold all that it views.
        return array.detach().clone()
    if hasattr(array, "block_until_ready"):  # JAX's array may lie in the memory of NumPy's.
        return array.copy().block_until_ready()
    if getattr(array, "fp", None) is not None:  # Pillow's open file, which a copy would decode.
        return array
    try:
        return copy.deepcopy(array)
    except (TypeError, ValueError):  # A handle, as to an HDF5 file, for the transform to read.
        return array


def _values(array: Any) -> Any:
    """Copies an array for its batch. PyTorch's stays a tensor, since NumPy lacks its bfloat16."""
    if isinstance(array, np.ndarray) or hasattr(array, "detach"):
        return _duplicate(array)
    return np.asarray(array).copy()


def _map_arrays(
    fn: Callable[[Any], Any], node: Any, visit: Callable[[Any], Any] = lambda container: None
) -> Any:
    """Rebuilds an example with `fn` of each array, and shows `visit` each mutable container."""

    def rebuilt(child: Any) -> Any:
        return _map_arrays(fn, child, visit)

    if type(node) in _IMMUTABLE or isinstance(node, np.number | np.bool_ | str | bytes):
        return node
    if isinstance(node, np.ndarray):
        return fn(node)
    if type(node) is tuple:
        return tuple(map(rebuilt, node))
    if isinstance(node, dict | collections.UserDict):
        visit(node)
        new = copy.copy(node)
        for key, value in node.items():
            new[key] = rebuilt(value)
        return new
    if not isinstance(node, list) and _is_array(node):
        return fn(node)
    if isinstance(node, MutableSequence):
        visit(node)
        items = copy.copy(node)
        if not _IMMUTABLE.issuperset(map(type, node)):
            for index, value in enumerate(node):
                items[index] = rebuilt(value)
        return items
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(map(rebuilt, node))
    # Whoever has registered a class as a pytree has imported JAX.
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([node]):
        visit(node)
        return jax.tree.map(rebuilt, node, is_leaf=lambda child: child is not node)
    if isinstance(node, Mapping):
        visit(node)
        return {key: rebuilt(value) for key, value in node.items()}
    is_record = dataclasses.is_dataclass(node) or isinstance(node, types.SimpleNamespace)
    if is_record and not isinstance(node, type):
        visit(node)
        record = copy.copy(node)
        for name in getattr(node, "__dict__", None) or getattr(node, "__slots__", ()):
            object.__setattr__(record, name, rebuilt(getattr(node, name)))
        return record
    return node


def _is_array(node: Any) -> bool:
    if hasattr(type(node), "__array__") or hasattr(type(node), "__array_interface__"):
        return True
    try:
        memoryview(node).release()
    except TypeError:
        return False
    return True


def packed(setup: Any) -> bytes:
    """Pickles `setup` for a worker, and after it a list of the random generators that it holds."""
    kinds: tuple[type, ...] = (np.random.BitGenerator, np.random.RandomState, random.Random)
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    generators = []

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, kinds):
                generators.append(value)
            if isinstance(value, memoryview):  # By default it would arrive as bytes.
                return memoryview, (np.array(value),)
            return super().reducer_override(value)

    file = io.BytesIO()
    # The list is complete by the time that the pickler comes to it.
    Pickler(file).dump((setup, generators))
    return file.getvalue()


def _states(generators: list[Any]) -> bytes:
    def state(generator: Any) -> Any:
        # PyTorch's tensor is pickled with its address, which differs from call to call.
        is_pytorchs = hasattr(generator, "initial_seed")
        return generator.get_state().numpy() if is_pytorchs else generator

    return pickle.dumps([state(generator) for generator in generators])


def _check_repeatable(
    read: Callable[..., Iterator[Any]], draws: list[list[int]], fetched: list[Any] | None
) -> None:
    """Raises unless the generators that a source uses are seeded anew for each example."""

    def as_bytes(array: Any) -> bytes:
        return (array.double().numpy() if hasattr(array, "detach") else array).tobytes()

    def contents() -> Iterator[str]:
        found = read((draws * _REREAD)[:_REREAD], fetched and (fetched * _REREAD)[:_REREAD])
        return (repr(_map_arrays(as_bytes, example)) for example in found)

    if any(first != second for first, second in zip(contents(), contents(), strict=True)):
        raise ValueError(
            "The data source or the transform draws from a random generator of its own. Each "
            "worker has a copy of it, so they would all repeat the same numbers. Draw from the rng "
            "that the transform is given, or pass workers=0"
        )


def _serve() -> None:
    """Answers each request on stdin with `(example, None)` for each example, or `(None, error)`."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the user's code prints must not mix with the replies.

    def reply(example: Any, error: BaseException | None) -> None:
        replies.write(cloudpickle.dumps((example, error)))
        replies.flush()

    sys.path[:], pickled = pickle.load(requests)
    setup: Any = None
    while requests.peek(1):
        draws, fetched = pickle.load(requests)
        try:
            if setup is None:
                setup, generators = pickle.loads(pickled)
                unused = _states(generators)
            read: Callable[..., Iterator[Any]] = functools.partial(examples, *setup)
            for number, example in enumerate(read(draws, fetched), 1):
                if number == len(draws) and generators and _states(generators) != unused:
                    _check_repeatable(read, draws, fetched)
                    generators = []
                reply(example, None)
        except Exception as error:
            reply(None, _portable(error))


def _portable(error: Exception) -> Exception:
    where = "In the worker:\n" + "".join(traceback.format_tb(error.__traceback__))
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(where)
    return error


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, EOFError):  # The training process has gone.
        _serve()
    os._exit(0)
