"""Which steps are sound, and which of the earlier ones a save deletes."""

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
    """Returns those of `steps` that are of the run of `new`, but for the latest `keep` sound."""
    ours = hosts.first(lambda: [step for step in steps if _is_of_run(root / str(step), new)])
    if len(ours) <= keep:
        return []

    def is_sound(step: int) -> bool:
        folder = root / str(step)
        return not faults_of(hosts, folder, hosts.first(lambda: manifests.read(folder)), now)

    kept = list(itertools.islice(filter(is_sound, reversed(ours)), keep))
    return [step for step in ours if step not in kept]


def _is_of_run(folder: Any, new: Manifest) -> bool:
    try:
        return manifests.same_run(manifests.read(folder), new)
    except ValueError:
        return False
