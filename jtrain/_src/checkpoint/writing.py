"""The course of one save: hold the folder, write, read back, and only then prune."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from jtrain._src.checkpoint import folders, leaves, locking, reading, retention, storage
from jtrain._src.checkpoint import manifest as manifests
from jtrain._src.checkpoint.hosts import Hosts
from jtrain._src.checkpoint.leaves import Entry
from jtrain._src.checkpoint.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class Request:
    """What is to be saved. `stored` has each leaf's value, and is emptied once it is copied."""

    directory: str
    step: int
    kinds: list[Entry]
    stored: list[Any]
    settings: dict[str, Any]
    keep: int | None
    score: float | None


def save(request: Request, copied: Callable[[], None]) -> None:
    """Calls `copied` when the arrays have left the devices. From then on it uses no device."""
    hosts, root, step = Hosts(), folders.path_of(request.directory), request.step
    folder, manifest = root / str(step), _manifest(hosts, request)
    with contextlib.ExitStack() as lock:
        checks: list[Callable[[], None]] = []  # The first process holds the folder for all.
        hosts.first(lambda: checks.append(lock.enter_context(locking.held(root))))
        earlier = hosts.first(lambda: folders.steps(root))
        if step in earlier and _is_stored(hosts, folder, manifest, request.stored):
            hosts.first(lambda: _rescore(folder, request.score, checks[0]))
            hosts.first(lambda: folders.flush(folder))
        elif earlier and earlier[-1] >= step:
            raise FileExistsError(
                f"{root} holds a checkpoint of step {earlier[-1]}, which would hide or be replaced "
                f"by this one of step {step}. Restore it, move it away, or save to another "
                "directory."
            )
        else:
            hosts.first(lambda: folders.tidy(root))
            written = _start(hosts, folder, manifest, request.stored, lambda: checks[0]())
            copied()
            hosts.each(written)
            now = _read_back(hosts, folder, manifest)
            if request.keep is not None:
                surplus = retention.surplus(hosts, root, earlier, manifest, request.keep - 1, now)
                hosts.first(lambda: _prune(root, surplus, checks[0]))
        hosts.first(lock.close)


def _manifest(hosts: Hosts, request: Request) -> Manifest:
    """Returns the manifest, which must be the same on every process."""
    call = {name: getattr(request, name) for name in ("step", "keep", "settings", "score")}
    # The checksums are added up by a collective, which would hang on trees that differ.
    hosts.agree(call | {entry["path"]: leaves.describe(entry) for entry in request.kinds})
    entries = leaves.with_contents(request.kinds, request.stored)
    hosts.agree({e["path"]: {k: e[k] for k in ("sum", "value") if k in e} for e in entries})
    return manifests.make(entries, request.settings, request.score)


def _is_stored(hosts: Hosts, folder: Any, new: Manifest, stored: list[Any]) -> bool:
    """Says whether a step holds these values and settings already. It raises if it is damaged."""
    old = hosts.first(lambda: manifests.read(folder))
    if not manifests.alike(old, new) or manifests.other_settings(old, new["settings"]):
        return False
    pairs = zip(new["leaves"], stored, strict=True)
    own = [x for entry, x in pairs if not manifests.predates(old, entry["path"])]
    if not all(leaves.matching(old["leaves"], own)):
        return False
    if faults := reading.faults_of(hosts, folder, old):
        raise manifests.damaged(folder, faults)
    return True


def _rescore(folder: Any, score: float | None, check: Callable[[], None]) -> None:
    """A step may be saved first and scored later. Others may have been pruned by an old score."""
    old = manifests.read(folder).get("score")
    if score is None or score == old:
        return
    if old is not None:
        raise FileExistsError(
            f"{manifests.name_of(folder)} has the score {old}, which this one of {score} would "
            "replace. Leave out score=, or save to another directory."
        )
    check()
    manifests.add_score(folder, score)


def _start(
    hosts: Hosts, folder: Any, manifest: Manifest, stored: list[Any], check: Callable[[], None]
) -> Callable[[], None]:
    def before_commit() -> None:
        # TensorStore flushes the arrays, so no power cut leaves a step's name without its files.
        folders.flush(folder.parent / f"{folder.name}{folders.TEMPORARY}" / "manifest")
        check()

    arrays = {i: x for i, x in enumerate(stored) if leaves.in_folder(manifest["leaves"][i])}
    stored.clear()
    return storage.start_write(
        folder, arrays, manifest, barrier=hosts.meet, before_commit=before_commit
    )


def _read_back(hosts: Hosts, folder: Any, manifest: Manifest) -> int:
    """Takes a new step back unless it is sound. Returns the time on the storage's clock."""
    hosts.first(lambda: folders.flush(folder))
    now = hosts.first(lambda: max(folders.file_times(folder).values()))
    if hosts.first(lambda: manifests.is_in(folder, manifest)):
        faults = retention.faults_of(hosts, folder, manifest, now)
    else:
        faults = "its manifest has changed"
    if faults:
        hosts.first(lambda: folders.delete(folder))
        raise OSError(
            f"Could not save step {folder.name} in {folder.parent}: when it was read back, "
            f"{faults}. Check the storage, and that all processes see the same directory."
        )
    return now


def _prune(root: Any, steps: list[int], check: Callable[[], None]) -> None:
    for step in steps:
        check()
        folders.delete(root / str(step))
