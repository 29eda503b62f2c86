"""Saving and restoring a `TrainState` or any other pytree, with orbax.

A checkpoint is the folder `directory/<step>`. Each process writes and reads only its own shards.
With several processes, all must make each call, and see the same directory.
"""

import functools
import math
import os
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jtrain._src.checkpoint import (
    background,
    folders,
    leaves,
    reading,
    retention,
    settling,
    writing,
)
from jtrain._src.checkpoint import manifest as manifests
from jtrain._src.checkpoint.hosts import Hosts
from jtrain._src.core.checks import check_alive, check_flags, check_int
from jtrain._src.core.host import to_host
from jtrain._src.core.tree import PyTree
from jtrain._src.sparse.stale import as_stored, as_unsettled
from jtrain._src.train.state import TrainState

__all__ = ["restore", "save", "wait"]
T = TypeVar("T")

# How often `restore` starts again because another process has saved, and pruned what it read.
_RETRIES = 10


def save(
    directory: str | os.PathLike[str],
    tree: PyTree,
    *,
    keep: int | None = 3,
    settings: Mapping[str, Any] | None = None,
    step: int | None = None,
    score: ArrayLike | None = None,
    wait: bool = True,
) -> None:
    """Stores a pytree under its step. It first waits for any earlier save.

    The step is read back before any earlier one is pruned. Ctrl-C leaves this call but does not
    stop the writing, and a signal handler may save again.

    Args:
      directory: a path, or a URL such as "gs://bucket/run". It is made if need be.
      tree: a `TrainState`, whose lazy tables need not be settled, or any pytree of arrays, keys,
        Python numbers and strings. Functions in it are passed over.
      keep: how many of this run's latest sound checkpoints stay; None keeps all. One with other
        settings or leaves is of another run, and always stays.
      settings: JSON values, arrays or paths that a run must share to resume, such as its seed.
      step: the checkpoint's number. The default is that of a `TrainState`.
      score: a number that is higher for a better model, such as an accuracy or minus a loss. The
        run's checkpoint with the highest is never pruned, and stays beside the latest `keep`. NaN
        counts as no score. A step that was saved without one may be saved again with one.
      wait: if False, returns once the shards have left the devices, and writes in the background.
        The tree may then be donated. `checkpoint.wait`, or the next call, raises any failure.

    Raises:
      FileExistsError: if the directory holds this step or a later one. Nothing is ever
        overwritten, and saving the same tree again does nothing.
      BlockingIOError: if another process is saving in the directory.
      OSError: if it cannot be written and read back. No earlier checkpoint is lost.
      ValueError: if the processes of a run give different steps, settings, scores or values.

    Examples:
      >>> jt.checkpoint.save("run", jt.train_init(jnp.ones(3), None, optax.adam(0.1)))
    """
    if tree is None or isinstance(directory, tuple | Mapping):
        raise TypeError("save takes the directory first, and then one pytree to store.")
    check_flags(wait=wait)
    keep = None if keep is None else check_int("keep", keep)
    check_alive(tree, "train_state" if isinstance(tree, TrainState) else "tree")
    step, named = _step_of(tree, step), leaves.leaves_of(tree)
    kinds = [leaves.kind(*pair) for pair in named.items()]
    stored = list(map(leaves.to_stored, named.values(), kinds))
    root, settings = folders.absolute(directory), manifests.as_json(settings)
    request = writing.Request(root, step, kinds, stored, settings, keep, _as_score(score))
    if wait:
        background.run(lambda: writing.save(request, copied=lambda: None))
    else:
        background.start(lambda release: writing.save(request, copied=release))


def wait() -> None:
    """Returns when every save that was begun with `wait=False` is durable.

    Raises:
      OSError: if such a save failed. Any other error of it is raised here too.

    Examples:
      >>> jt.checkpoint.save("run", {"w": jnp.ones(2)}, step=1, wait=False)
      >>> jt.checkpoint.wait()
    """
    background.run(lambda: None)


def restore(
    directory: str | os.PathLike[str],
    like: T,
    *,
    step: int | Literal["best"] | None = None,
    settings: Mapping[str, Any] | None = None,
    only: str | None = None,
) -> T:
    """Reads a checkpoint, onto any devices and hosts. It changes no file.

    Args:
      directory: the one that `save` was given, or the folder of one step.
      like: a tree of the same structure, shapes and dtypes, such as a fresh `TrainState`. Its
        arrays may be `jax.ShapeDtypeStruct`s, and its floats may be wider than the stored ones.
      step: the checkpoint's number, or "best" for the one with the highest `score`, and the
        earliest of equals. The default is the latest.
      settings: values that must equal the saved settings of the same names.
      only: the name of one field or key, such as "params". `like` is then that part alone.
        The lazy tables of a `TrainState` then come settled.

    Returns:
      The stored values, in the structure, the shardings and the memory spaces of `like`.

    Raises:
      FileNotFoundError: if the directory holds no checkpoint, or none of `step`, and in no other
        case.
      ValueError: if it is damaged, or of another model or other settings.

    Examples:
      >>> jt.checkpoint.save("run", {"w": jnp.ones(2)}, step=7, score=0.9)
      >>> jt.checkpoint.save("run", {"w": jnp.zeros(2)}, step=8, score=0.8, keep=1)
      >>> jt.checkpoint.restore("run", {"w": jnp.zeros(2)}, step="best")["w"].tolist()
      [1.0, 1.0]
    """
    if isinstance(step, str) and step != "best":
        raise ValueError(f'step must be a number, "best", or None for the latest, got {step!r}.')
    name, wanted = folders.absolute(directory), manifests.as_json(settings)
    call = {"step": str(step), "only": only, "settings": wanted}
    for path, leaf in leaves.leaves_of(like, "like").items():
        call[path] = leaves.describe(leaves.kind(path, leaf))
    background.run(lambda: Hosts().agree(call))
    folder = background.run(lambda: _find(name, step, wanted))
    for _ in range(_RETRIES):
        try:
            return _restored(folder, like, wanted, only)
        except ValueError:
            tried, folder = folder, background.run(lambda: _find(name, step, wanted))
            if folder == tried:
                raise
    raise OSError(f"Another process prunes the steps in {name} faster than they can be read.")


def _restored(folder: Any, like: T, settings: dict[str, Any], only: str | None) -> T:
    hosts = Hosts()
    manifest = background.run(lambda: hosts.first(lambda: manifests.read(folder)))
    manifests.check_settings(folder, manifest, settings)
    root = manifests.root_of(folder, manifest, only)
    named, entries = leaves.leaves_of(like, root), manifest["leaves"]
    kinds = {path: leaves.kind(path, leaf) for path, leaf in named.items()}
    held = [path for path in named if not manifests.predates(manifest, path)]
    numbers = manifests.matched(folder, manifest, [kinds[path] for path in held], root)
    shardings = {i: leaves.sharding_of(p, named[p]) for i, p in zip(numbers, held, strict=True)}
    read = functools.partial(reading.read, hosts, folder, manifest)
    arrays, stale = background.run(
        lambda: settling.settle(read, folder, manifest, root, read(shardings))
    )
    stored = {path: (arrays.get(i), entries[i]) for i, path in zip(numbers, held, strict=True)}
    found = {p: leaves.from_stored(*stored.get(p, (None, kinds[p])), x) for p, x in named.items()}
    values, like = iter(found.values()), as_stored(like)[0]
    tree = jax.tree.map(lambda leaf: leaf if callable(leaf) else next(values), like)
    if stale and isinstance(tree, TrainState):
        return cast(T, tree._replace(params=as_unsettled(tree.params, stale)))
    return tree


def _step_of(tree: PyTree, step: Any) -> int:
    if step is None and not isinstance(tree, TrainState):
        raise TypeError(
            f"A {type(tree).__name__} is no TrainState from train_init, so give its step=."
        )
    if step is None:
        return int(to_host(tree.step).flat[0])
    return check_int("step", step.item() if getattr(step, "shape", None) == () else step, 0)


def _as_score(score: Any) -> float | None:
    if score is None:
        return None
    traced = isinstance(score, jax.core.Tracer)
    value = to_host(score) if isinstance(score, jax.Array) and not traced else score
    dtype = np.dtype(object) if traced else np.asarray(value).dtype
    if not (dtype.kind in "iu" or jnp.issubdtype(dtype, jnp.floating)) or np.shape(value) != ():
        raise TypeError(f"score must be one real number, such as an accuracy, got {score!r}.")
    return None if math.isnan(value) else float(value)


def _find(directory: str, step: Any, settings: dict[str, Any]) -> Any:
    """Returns the folder of a step, as the first process sees the directory."""
    root = folders.path_of(directory)
    folder = root / Hosts().first(lambda: _name_in(root, step, settings))
    retention.forget(folder.parent)
    return folder


def _name_in(root: Any, step: Any, settings: dict[str, Any]) -> str:
    steps = folders.steps(root)
    if not steps and folders.is_step(root):
        if step is None or root.name == str(step):
            return ""
        raise ValueError(f"{root} is the folder of one step. For step {step}, give its parent.")
    if steps and step == "best":
        if (best := retention.best(root, steps, settings)) is not None:
            return str(best)
        raise FileNotFoundError(
            f"{root} holds no checkpoint with a score; it has the steps {steps}. Give save a "
            "score=, or leave out step= to read the latest."
        )
    if not steps or (step is not None and step not in steps):
        which = "" if step in (None, "best") else f" of step {step}; it has the steps {steps}"
        raise FileNotFoundError(f"{root} holds no checkpoint{which}.")
    return str(steps[-1] if step is None else int(step))
