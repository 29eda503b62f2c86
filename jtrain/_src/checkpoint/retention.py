"""Which steps are sound, which is the best, and which of the earlier ones a save deletes."""

import contextlib
import functools
import itertools
import re
from typing import Any

import jax

from jtrain._src.checkpoint import folders, reading
from jtrain._src.checkpoint import manifest as manifests
from jtrain._src.checkpoint.hosts import Hosts
from jtrain._src.checkpoint.manifest import Manifest

# For each step that this process has found sound, a hash of its arrays' times, which spares a
# second read while they stay the same.
_sound: dict[Any, int] = {}


def faults_of(hosts: Hosts, folder: Any, manifest: Manifest, now: int) -> str:
    """Names a step's damaged leaves, if any. `now` is a time that the storage's clock has shown."""
    times: dict[str, int] = {}

    def is_unchanged() -> bool:
        every = folders.file_times(folder).items()
        times.update((name, time) for name, time in every if re.match(r"arrays/\d+/", name))
        return _sound.get(folder) == hash(frozenset(times.items()))

    if hosts.first(is_unchanged):
        return ""
    faults = reading.faults_of(hosts, folder, manifest)
    # That clock may count whole seconds, and a file of the present one can still change unseen.
    if jax.process_index() == 0 and not faults and all(time < now for time in times.values()):
        _sound[folder] = hash(frozenset(times.items()))
    return faults


def forget(root: Any) -> None:
    """Has a folder's steps read again before they count. A disk can rot, and no time show it."""
    for folder in [folder for folder in _sound if folder.parent == root]:
        del _sound[folder]


def surplus(
    hosts: Hosts, root: Any, steps: list[int], new: Manifest, keep: int, now: int
) -> list[int]:
    """Returns those of `steps` of the run of `new`, but for the latest `keep` and the best."""
    scores = dict(hosts.first(lambda: _scores_of_run(root, steps, new)))
    if len(scores) <= keep:
        return []

    @functools.cache
    def is_sound(step: int) -> bool:
        folder = root / str(step)
        return not faults_of(hosts, folder, hosts.first(lambda: manifests.read(folder)), now)

    kept = list(itertools.islice(filter(is_sound, reversed(scores)), keep))
    # A best step that is damaged stays to be named, and the next best stays in its place.
    for step in _ranked(scores):
        if "score" in new and new["score"] > scores[step]:
            break
        kept.append(step)
        if is_sound(step):
            break
    return [step for step in scores if step not in kept]


def best(root: Any, steps: list[int], settings: dict[str, Any]) -> int | None:
    """Returns the step with the highest score, of those with these settings if there are any."""
    try:
        found = {step: manifests.read(root / str(step)) for step in steps}
    except ValueError:
        if (left := folders.steps(root)) == steps:
            raise  # Its score may have been the highest.
        return best(root, left, settings)  # Another process has saved and pruned.
    ours = {step: own for step, own in found.items() if not manifests.other_settings(own, settings)}
    return next(iter(_ranked({s: own.get("score") for s, own in (ours or found).items()})), None)


def _ranked(scores: dict[int, Any]) -> list[int]:
    """Returns the steps that have a score, the best first. Of equal ones, the earliest leads."""
    scored = [step for step, score in scores.items() if score is not None]
    return sorted(scored, key=lambda step: (-scores[step], step))


def _scores_of_run(root: Any, steps: list[int], new: Manifest) -> list[tuple[int, Any]]:
    found = []
    for step in steps:
        with contextlib.suppress(ValueError):  # Without a manifest, it is of no known run.
            if manifests.same_run(old := manifests.read(root / str(step)), new):
                found.append((step, old.get("score")))
    return found
