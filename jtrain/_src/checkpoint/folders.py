"""The folders of a run, on a disk or in a bucket: listing, reading and deleting them.

Orbax's own helpers read a folder's name as a pattern, and need the name of each file's owner.
"""

import concurrent.futures
import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from jtrain._src.core.extras import need

_STEP = re.compile("0|[1-9][0-9]*")
# On a disk, orbax writes a step under this suffix and then renames it.
TEMPORARY = ".orbax-checkpoint-tmp"
# In a bucket, it writes these in place, and then the commit file.
_CONTENTS, _COMMIT = {"arrays", "manifest", "_CHECKPOINT_METADATA"}, "commit_success.txt"


def absolute(directory: str | os.PathLike[str]) -> str:
    """Returns an absolute path, or the URL of a bucket."""
    name = os.fspath(directory)
    if "://" not in name:
        return os.path.abspath(os.path.expanduser(name))
    if not name.startswith("gs://"):
        raise ValueError(
            f"Orbax writes to paths and to gs:// URLs, not to {name}. Give the path of a folder "
            "on a disk, or of one where that storage is mounted."
        )
    if special := re.search(r"[][*?#]", name):
        raise ValueError(f"{special[0]!r} has a meaning in a gs:// URL. Leave it out of {name}.")
    return name


def path_of(name: str) -> Any:
    """Returns a path of orbax's kind, for what `absolute` returned."""
    path = need("etils.epath", "checkpoint").Path(name)
    if is_local(name) and not is_local(path):
        raise ValueError(f"Orbax takes the path {name} for {path}. Reach it by a symbolic link.")
    return path


def is_local(path: Any) -> bool:
    return "://" not in os.fspath(path)


def bucket(path: Any) -> Any:
    """Returns the file system that orbax uses for a URL, without the listings that it remembers."""
    files = need("etils.epath.backend", "checkpoint").fsspec_backend.fs(path)
    files.invalidate_cache()
    return files


def names(folder: Any) -> list[str]:
    """Returns what a folder holds. An absent one holds nothing, and an unreadable one raises."""
    try:
        if is_local(folder):
            return os.listdir(folder)
        listed = bucket(folder).ls(str(folder), detail=False)
        return [name for path in listed if (name := _below(folder, path))]
    except FileNotFoundError:
        return []


def _below(folder: Any, listed: str) -> str:
    """Returns a path within a bucket's folder, from a listing, which leaves out the protocol."""
    return listed.removeprefix(str(folder).removeprefix("gs://")).strip("/")


def read_text(file: Any) -> str:
    return (file.read_bytes() if is_local(file) else bucket(file).cat_file(str(file))).decode()


def replace_text(file: Any, text: str) -> None:
    """Replaces a file at once, so that a reader or a kill finds the old text or the new."""
    if not is_local(file):
        bucket(file).pipe_file(str(file), text.encode())
        return
    beside = Path(f"{file}{TEMPORARY}")
    beside.write_text(text)
    flush(beside)
    beside.replace(file)


def steps(root: Any) -> list[int]:
    """Returns the complete steps. Only a folder that is absent or has none gives an empty list."""
    if not is_local(root):
        # Between two requests, a writer can finish a step and prune the only one that was listed.
        return _in_bucket(root)[0] or _in_bucket(root)[0]
    found = [Path(root, name) for name in names(root) if _STEP.fullmatch(name)]
    for link in (Path(root), *Path(root).parents, *found):
        if link.is_symlink() and not link.exists():
            raise OSError(f"{link} is a link to {link.readlink()}, which does not exist.")
    return sorted(int(path.name) for path in found if not path.is_file())


def _in_bucket(root: Any) -> tuple[list[int], list[int]]:
    """Returns the complete steps, and those that a save or a deletion left unfinished."""
    try:
        listed = bucket(root).ls(str(root), detail=True)
    except FileNotFoundError:
        return [], []
    inside = (_below(root, entry["name"]) for entry in listed if entry["type"] == "directory")
    found = sorted({int(name) for name in inside if _STEP.fullmatch(name)})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        contents = pool.map(names, (root / str(step) for step in found))
    unfinished = [s for s, own in zip(found, contents, strict=True) if set(own) <= _CONTENTS]
    return [step for step in found if step not in unfinished], unfinished


def is_step(folder: Any) -> bool:
    if is_local(folder):
        return os.path.isfile(folder / "manifest" / "metadata")
    return "metadata" in names(folder / "manifest")


def file_times(folder: Any) -> dict[str, int]:
    """Returns when each file below a folder last changed in any way, by the storage's own clock."""
    if is_local(folder):
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.stat().st_ctime_ns for path in files}
    found = bucket(folder).find(str(folder), detail=True)
    return {_below(folder, path): int(file["generation"]) for path, file in found.items()}


def flush(folder: Any) -> None:
    """Makes a local folder, and the two names that lead to it, outlast a power cut."""
    if not is_local(folder):
        return
    above = [parent for parent in folder.parents[:2] if os.access(parent, os.R_OK)]
    for path in (*Path(folder).rglob("*"), folder, *above):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def delete(folder: Any) -> None:
    """Deletes a step. It first ceases to be one, so a kill leaves no half of it."""
    if is_local(folder):
        _remove(folder.rename(folder.parent / f"{folder.name}{TEMPORARY}-old"))
    else:
        with contextlib.suppress(FileNotFoundError):
            bucket(folder).rm_file(str(folder / _COMMIT))
        _remove(folder)


def tidy(root: Any) -> None:
    """Deletes what killed and failed saves left. Only the folder's one writer may call it."""
    if is_local(root):
        left = [name for name in names(root) if re.match(f"[0-9]+{re.escape(TEMPORARY)}", name)]
    else:
        left = [str(step) for step in _in_bucket(root)[1]]
    for name in left:
        _remove(root / name)


def _remove(folder: Any) -> None:
    if not is_local(folder):
        with contextlib.suppress(FileNotFoundError):
            bucket(folder).rm(f"{folder}/", recursive=True)
    elif os.path.islink(folder):
        os.unlink(folder)
    else:
        shutil.rmtree(folder)
