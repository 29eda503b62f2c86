"""The manifest of a checkpoint: its format, the caller's settings, and an entry for each leaf."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

from jtrain._src.checkpoint import folders
from jtrain._src.checkpoint.leaves import Entry, describe, fits

Manifest: TypeAlias = dict[str, Any]
_FORMAT = 2
# A field of `accumulate`'s state that format 1 lacks. It is restored as zero.
_SINCE_FORMAT_2 = ".total_weight_error"


def make(entries: list[Entry], settings: dict[str, Any], score: float | None) -> Manifest:
    return _sealed({"format": _FORMAT, "settings": settings, "leaves": entries}, score)


def add_score(folder: Any, score: float) -> None:
    """Gives a score to a step that was stored without one."""
    folders.replace_text(folder / "manifest" / "metadata", json.dumps(_sealed(read(folder), score)))


def _sealed(manifest: Manifest, score: float | None) -> Manifest:
    manifest = manifest if score is None else manifest | {"score": score}
    return manifest | {"crc32": _crc32(manifest)}


def read(folder: Any) -> Manifest:
    """Returns the manifest of a step's folder, in any format up to today's."""
    try:
        manifest = json.loads(_text(folder))
        version, crc32 = manifest["format"], manifest.pop("crc32", None)
        if version == 1:  # It has no checksum of its own.
            keys = [set(entry) for entry in manifest["leaves"]]
            whole = all(own == {"path", "shape", "dtype", "crc32"} for own in keys)
            sound = whole and "settings" in manifest
        else:
            sound = version > _FORMAT or crc32 == _crc32(manifest)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, "its manifest cannot be read") from error
    if not sound:
        raise damaged(folder, "its manifest has changed since it was written")
    if version > _FORMAT:
        raise ValueError(
            f"{name_of(folder)} has format {version}, but this jtrain reads formats up to "
            f"{_FORMAT}. Upgrade jtrain. If no later one wrote it, its manifest is damaged."
        )
    return manifest


def is_in(folder: Any, manifest: Manifest) -> bool:
    """Says whether a step's folder holds exactly this manifest."""
    try:
        return _text(folder) == json.dumps(manifest)
    except (OSError, ValueError):
        return False


def other_settings(manifest: Manifest, settings: dict[str, Any]) -> list[str]:
    """Returns the names of those `settings` that were saved with another value, or not at all."""

    def same(saved: Any, value: Any) -> bool:
        return saved == value or json.dumps(saved) == json.dumps(value)  # NaN is NaN here.

    return [key for key in settings if not same(manifest["settings"].get(key), settings[key])]


def check_settings(folder: Any, manifest: Manifest, settings: dict[str, Any]) -> None:
    for key in other_settings(manifest, settings):
        raise ValueError(
            f"{name_of(folder)} was made with {key} {manifest['settings'].get(key)!r}, not "
            f"{settings[key]!r}. Use the same, or another directory."
        )


def root_of(folder: Any, manifest: Manifest, only: str | None) -> str | None:
    """Returns the path at which a field begins, or None for the whole tree."""
    if only is None:
        return None
    roots = f"train_state.{only}", f"tree.{only}", f"tree[{only!r}]"
    paths = [entry["path"] for entry in manifest["leaves"]]
    if found := [root for root in roots if any(within(path, root) for path in paths)]:
        return found[0]
    raise ValueError(f"{name_of(folder)} has no leaves in a field {only!r}.")


def predates(manifest: Manifest, path: str) -> bool:
    """Says whether a leaf of one of jtrain's states is newer than the manifest's format."""
    if manifest["format"] > 1 or not path.endswith(_SINCE_FORMAT_2):
        return False
    return all(entry["path"] != path for entry in manifest["leaves"])


def matched(folder: Any, manifest: Manifest, like: list[Entry], root: str | None) -> list[int]:
    """Returns the number of each wanted leaf, unless the two trees differ."""
    entries, wanted = manifest["leaves"], {entry["path"]: entry for entry in like}
    numbers = {e["path"]: i for i, e in enumerate(entries) if within(e["path"], root)}
    for path in [*wanted, *numbers]:
        has, needs = entries[numbers[path]] if path in numbers else None, wanted.get(path)
        if not (has and needs and fits(has, needs)):
            part = "" if wanted.keys() & numbers else ' To read one field, pass only="params".'
            raise ValueError(
                f"{name_of(folder)} is of another model or optimizer: {path} is {describe(has)} "
                f"there, and {describe(needs)} here.{part}"
            )
    return [numbers[path] for path in wanted]


def alike(a: Manifest, b: Manifest) -> bool:
    """Says whether two manifests have the same paths, shapes and dtypes."""
    kinds = [
        [(e["path"], describe(e)) for e in own["leaves"] if not predates(other, e["path"])]
        for own, other in ((a, b), (b, a))
    ]
    return kinds[0] == kinds[1]


def same_run(a: Manifest, b: Manifest) -> bool:
    settings = [json.dumps(manifest["settings"], sort_keys=True) for manifest in (a, b)]
    return alike(a, b) and settings[0] == settings[1]


def name_of(folder: Any) -> str:
    return f"The checkpoint of step {folder.name} in {folder.parent}"


def damaged(folder: Any, what: str) -> ValueError:
    return ValueError(
        f"{name_of(folder)} is damaged: {what}. Pass step= to read an earlier one. To train on "
        f"from there, move {folder} away."
    )


def within(path: str, root: str | None) -> bool:
    return root is None or path == root or path.startswith((f"{root}.", f"{root}["))


def _text(folder: Any) -> str:
    return folders.read_text(folder / "manifest" / "metadata")


def _crc32(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def as_json(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist") and not isinstance(value, type):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"settings must hold JSON values, arrays and paths, got {value!r}.")

    return json.loads(json.dumps(dict(settings or {}), default=plain))
