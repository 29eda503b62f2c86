"""Lazy tables in a checkpoint, whose true values need the parameters and the optimizer's state.

Where one of the two is restored without the other, it is settled, as `settle` would have.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrain._src.checkpoint import manifest as manifests
from jtrain._src.checkpoint.leaves import in_folder
from jtrain._src.checkpoint.manifest import Manifest
from jtrain._src.sparse import lazy as lazy_rows
from jtrain._src.sparse.lazy import Backlog, RowBacklog

PARAMS, OPT_STATE = "train_state.params", "train_state.opt_state"
_OWED = re.compile(r"(?P<trainer>.*?)\.ledger\.accounts(?P<name>.*)\.owed", re.DOTALL)
# From leaves' numbers with their shardings to their arrays.
Read = Callable[[dict[int, Any]], dict[int, Any]]


class _Table(NamedTuple):
    """The numbers of the leaves that a lazy trainer keeps for one parameter."""

    velocity: int
    clock: int
    written: int
    terms: int
    owed: int
    since: int


def settle(
    read: Read, folder: Any, manifest: Manifest, root: str | None, arrays: dict[int, Any]
) -> tuple[dict[int, Any], list[str]]:
    """Returns `arrays`, the leaves within `root`, with what is lazy settled if they are a part.

    With them come the paths, within a whole `TrainState`'s parameters, of those out of date.
    """
    entries = manifest["leaves"]
    numbers = {entry["path"]: i for i, entry in enumerate(entries)}
    arrays, stale = dict(arrays), []
    for trainer, name, table in _tables(manifest, numbers):
        shape = entries[table.velocity]["shape"]
        alike = [i for i in arrays if entries[i]["shape"] == shape]
        if manifests.within(trainer, OPT_STATE):
            involved = root in (None, PARAMS, OPT_STATE)
        else:  # In any other tree, a leaf of its shape and name may be the table, or may not.
            apart = not manifests.within(trainer, root)
            involved = apart and any(entries[i]["path"].endswith(name) for i in alike)
        if not involved:
            continue
        ledger = read(dict.fromkeys(table[1:]))
        factors, cleared = _pending(*(ledger[i] for i in table[1:]))
        owes = not np.array_equal(factors, cleared.owed)
        # As from the step, a table with untouched rows is unsettled even if they owe nothing.
        if root is None and (owes or not np.array_equal(ledger[table.since], cleared.since)):
            stale.append(name)
        if root is None or not owes:
            continue
        if root == OPT_STATE:
            velocity = arrays[table.velocity]
            arrays[table.velocity] = _caught_up(factors, velocity, velocity)[1]
            arrays[table.owed], arrays[table.since] = cleared
        elif root == PARAMS and (i := numbers.get(PARAMS + name)) in alike:
            velocity = read({table.velocity: getattr(arrays[i], "sharding", None)})[table.velocity]
            arrays[i] = _caught_up(factors, arrays[i], velocity)[0]
        else:
            raise ValueError(
                f"{manifests.name_of(folder)} was trained with lazy=True, and rows of {root} may "
                f"lack the momentum and weight decay that {trainer} holds for them. Restore the "
                "whole tree, without only=, and call jtrain.settle."
            )
    return arrays, stale


def _tables(manifest: Manifest, numbers: dict[str, int]) -> list[tuple[str, str, _Table]]:
    """Returns the path of each lazy trainer, with that of a parameter within the parameters."""
    tables = []
    for match in filter(None, map(_OWED.fullmatch, numbers)):
        trainer, name = match["trainer"], match["name"]
        fields = "clock", "written", "terms", f"accounts{name}.owed", f"accounts{name}.since"
        paths = [f"{trainer}.motion.velocity{name}", *(f"{trainer}.ledger.{f}" for f in fields)]
        if all(path in numbers for path in paths):
            table = _Table(*(numbers[path] for path in paths))
            velocity = manifest["leaves"][table.velocity]
            if in_folder(velocity) and jnp.issubdtype(jnp.dtype(velocity["dtype"]), jnp.inexact):
                tables.append((trainer, name, table))
    return tables


def _pending(*ledger: np.ndarray) -> tuple[np.ndarray, RowBacklog]:
    """Returns each row's factors, and its backlog once they are applied."""
    with jax.enable_x64():
        return jax.device_get(_pending_of_replicas(*ledger))


@jax.jit
def _pending_of_replicas(*ledger: jax.Array) -> tuple[jax.Array, RowBacklog]:
    clock, written, terms, owed, since = ledger
    if clock.ndim:  # It is stacked for pmap.
        return jax.vmap(_pending_of_replicas)(*ledger)
    behind = RowBacklog(owed, since)
    factors = lazy_rows.pending(Backlog(clock, written, terms, None), behind)
    return factors, lazy_rows.caught_up(behind, clock)


def _caught_up(factors: np.ndarray, param: Any, velocity: Any) -> tuple[jax.Array, jax.Array]:
    with jax.enable_x64():
        return _applied(factors, param, velocity)


@jax.jit
def _applied(factors: jax.Array, param: jax.Array, velocity: jax.Array) -> tuple[Any, Any]:
    stored = jax.device_put((param, velocity), jax.memory.Space.Device)
    new_param, new_velocity = lazy_rows.catch_up(factors, *stored)
    return new_param.astype(param.dtype), new_velocity.astype(velocity.dtype)
