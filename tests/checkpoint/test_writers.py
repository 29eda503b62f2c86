"""A save that returns has left a sound step, whatever happens around it."""

import contextlib
import json
import os
import pwd
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from jtrain._src.checkpoint import folders, manifest, reading
from jtrain.checkpoint import restore, save, wait
from tests.checkpoint.writers import check, tree_of
from tests.support import running

WRITER = ["-m", "tests.checkpoint.writers"]


def outputs(*commands):
    with running(*([*WRITER, *command] for command in commands)) as processes:
        texts = [process.communicate(timeout=200) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), texts
    return [json.loads(out) for out, _ in texts]


def names(folder):
    return sorted(os.listdir(folder))


@contextlib.contextmanager
def at_commit(step, action):
    """Calls `action` with the folder of a step that is written in full, before it is renamed."""
    rename = os.rename

    def hooked(source, target):
        if Path(target).name == str(step):
            action(Path(source))
        rename(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "rename", hooked)
        yield


def test_saves_that_are_interrupted_and_repeated_are_sound(tmp_path):
    (counts,) = outputs(["interrupted", tmp_path, 10])
    assert counts["sound"] == 10


@pytest.mark.every_jax
def test_a_handler_saves_the_step_that_it_interrupts(tmp_path):
    seen = []

    def handler(*_):
        save(tmp_path, tree_of(1), step=1)
        seen.append(check(tmp_path))

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with at_commit(1, lambda _: os.kill(os.getpid(), signal.SIGUSR1)):
            save(tmp_path, tree_of(1), step=1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (seen, names(tmp_path)) == ([(1, 0)], ["1"])


def test_of_two_racing_writers_one_gets_each_step(tmp_path):
    both = outputs(*(["race", tmp_path / "run", writer, 8, 1] for writer in (0, 1)))
    assert sorted(both[0]["saved"] + both[1]["saved"]) == list(range(8))
    assert (names(tmp_path / "run"), check(tmp_path / "run")) == (["7"], (7, 7 in both[1]["saved"]))


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    save(tmp_path, tree_of(1), step=1)
    with running([*WRITER, "stall", tmp_path, 2]) as (first,):
        child = int(first.stdout.readline())
        try:
            before = names(tmp_path)
            with pytest.raises(BlockingIOError, match="Another process is saving"):
                save(tmp_path, tree_of(3), step=3, keep=1)
            assert (names(tmp_path), check(tmp_path)) == (before, (1, 0))
            first.kill()
            first.wait()
            save(tmp_path, tree_of(2), step=2, keep=1)
        finally:
            os.kill(child, signal.SIGKILL)
    assert (names(tmp_path), check(tmp_path)) == (["2"], (2, 0))


@pytest.mark.parametrize("waiting", [True, False])
@pytest.mark.parametrize("file", ["arrays/0/0", "arrays/1/.zarray", "manifest/metadata"])
def test_a_step_that_is_damaged_as_it_is_written_is_taken_back(tmp_path, file, waiting):
    save(tmp_path, tree_of(1), step=1)
    with (
        at_commit(2, lambda folder: shutil.copy(tmp_path / "1/arrays/0/0", folder / file)),
        pytest.raises(OSError, match=r"step 2.*read back"),
    ):
        save(tmp_path, tree_of(2), step=2, keep=1, wait=waiting)
        wait()
    assert (names(tmp_path), check(tmp_path)) == (["1"], (1, 0))
    save(tmp_path, tree_of(2), step=2, keep=1)


def test_a_reader_whose_step_is_pruned_takes_the_next(tmp_path, monkeypatch):
    for step in (1, 2):
        save(tmp_path / f"from-{step}", tree_of(step), step=step)
    run, read = tmp_path / "from-1", manifest.read

    def overtaken(folder):
        found = read(folder)
        if folder.name == "1":
            shutil.move(tmp_path / "from-2/2", run)
            shutil.rmtree(folder)
        return found

    monkeypatch.setattr(manifest, "read", overtaken)
    assert check(run) == (2, 0)


def test_a_step_is_not_repeated_with_other_settings(tmp_path):
    save(tmp_path, 7, step=1, settings={"seed": 1})
    with pytest.raises(FileExistsError, match="step 1"):
        save(tmp_path, 7, step=1, settings={"seed": 2})


@pytest.mark.parametrize("name", ["layers=[1,2]", "layers=?", "layers*"])
def test_the_name_of_a_folder_is_no_pattern(tmp_path, name):
    unfinished = [tmp_path / own / "5.orbax-checkpoint-tmp" for own in ("layers=1", name)]
    for folder in unfinished:
        folder.mkdir(parents=True)
    for step in (1, 2):
        save(tmp_path / name, tree_of(step), step=step, keep=1)
    assert [folder.exists() for folder in unfinished] == [True, False]
    assert (names(tmp_path / name), check(tmp_path / name)) == (["2"], (2, 0))


def test_the_owner_of_the_files_needs_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for step in (1, 2, 2, 3):
        save(tmp_path, tree_of(step), step=step, keep=2)
        assert check(tmp_path) == (step, 0)


@pytest.mark.parametrize("tick", [1, 10**9, 10**18])
def test_damage_shows_however_coarse_the_clock(tmp_path, monkeypatch, tick):
    exact = folders.file_times
    monkeypatch.setattr(
        folders, "file_times", lambda folder: {k: t // tick for k, t in exact(folder).items()}
    )
    for step in (1, 2):
        save(tmp_path, np.arange(4), step=step)
    chunk = tmp_path / "2/arrays/0/0"
    before = chunk.stat()
    chunk.write_bytes(bytes(before.st_size))
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    save(tmp_path, np.arange(4), step=3, keep=2)
    assert names(tmp_path) == ["1", "3"]


def test_a_kept_step_is_not_read_at_every_save(tmp_path, monkeypatch):
    reads, faults_of = [], reading.faults_of

    def counted(hosts, folder, manifest):
        reads.append(int(folder.name))
        return faults_of(hosts, folder, manifest)

    monkeypatch.setattr(reading, "faults_of", counted)
    monkeypatch.setattr(  # A clock that ticks between a step's arrays and its commit.
        folders, "file_times", lambda _: {"arrays/0/0": 1, "commit_success.txt": 2}
    )
    for step in range(5):
        save(tmp_path, np.arange(4), step=step)
    assert reads == list(range(5))


@pytest.mark.parametrize("url", ["s3://bucket/run", "memory://run", "gs://bucket/[1]", "/hf/run"])
def test_a_place_that_orbax_would_mistake_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folders, "bucket", lambda _: pytest.fail("It was not refused."))
    for call in (lambda: save(url, np.ones(1), step=1), lambda: restore(url, np.ones(1))):
        with pytest.raises(ValueError, match=r"URL|symbolic link"):
            call()
    assert names(tmp_path) == []
