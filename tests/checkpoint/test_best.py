"""Scores, and restoring into wider floats."""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtrain._src.checkpoint import manifest
from jtrain.checkpoint import restore, save, wait
from tests.support import ROOT, mesh_of


def saved(root, step, **options):
    save(root, {"w": np.full(2, step)}, step=step, **{"keep": 1} | options)
    wait()
    return sorted(map(int, os.listdir(root)))


def best(root, **options):
    return restore(root, {"w": np.zeros(2, int)}, step="best", **options)["w"][0]


def test_the_highest_score_stays_until_a_higher_one_comes(tmp_path):
    assert saved(tmp_path, 0, score=np.nan) == [0]
    with pytest.raises(FileNotFoundError, match="no checkpoint with a score"):
        best(tmp_path)
    history = [
        (-np.inf, [1], 1),
        (jnp.bfloat16(0), [2], 2),
        (None, [2, 3], 2),
        (np.nan, [2, 4], 2),
        (0, [2, 5], 2),
        (np.float64(1e-60), [6], 6),
    ]
    for step, (score, left, highest) in enumerate(history, 1):
        assert saved(tmp_path, step, score=score, wait=step % 2 == 0) == left
        assert best(tmp_path) == highest


def test_a_step_gets_its_score_later_but_only_once(tmp_path):
    for score in (None, 2.0, None, 2.0):
        saved(tmp_path, 1, score=score)
    with pytest.raises(FileExistsError, match=r"has the score 2\.0"):
        saved(tmp_path, 1, score=3.0)
    with pytest.raises(FileExistsError):
        save(tmp_path, {"w": np.full(2, 9)}, step=1, score=9.0)
    assert (saved(tmp_path, 2, score=1.0), best(tmp_path)) == ([1, 2], 1)


def test_each_run_has_its_own_best(tmp_path):
    for step, score in enumerate([9, 1, 2, 0]):
        left = saved(tmp_path, step, score=score, settings={"seed": int(step > 0)})
    assert (left, best(tmp_path), best(tmp_path, settings={"seed": 1})) == ([0, 2, 3], 0, 2)
    with pytest.raises(ValueError, match="was made with seed"):
        best(tmp_path, settings={"seed": 2})


def test_a_damaged_best_step_is_named_and_the_next_best_stays(tmp_path):
    for step, score in enumerate([1, 2, 3]):
        saved(tmp_path, step, score=score, keep=None)
    (tmp_path / "2/arrays/0/0").unlink()
    assert saved(tmp_path, 3, score=0) == [1, 2, 3]
    for damage in ("cannot be read", "its manifest"):
        with pytest.raises(ValueError, match=f"step 2 .*{damage}"):
            best(tmp_path)
        (tmp_path / "2/manifest/metadata").write_text("")


def test_the_best_step_is_found_while_another_process_prunes(tmp_path, monkeypatch):
    saved(tmp_path / "run", 1, score=1), saved(tmp_path / "other", 2, score=2)
    read = manifest.read

    def overtaken(folder):
        if folder.name == "1":
            shutil.move(tmp_path / "other/2", tmp_path / "run")
            shutil.rmtree(folder)
        return read(folder)

    monkeypatch.setattr(manifest, "read", overtaken)
    assert best(tmp_path / "run") == 2


def test_a_step_of_the_first_format_can_take_a_score(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/checkpoint-1/2", tmp_path / "2")
    before = manifest.read(folder)
    manifest.add_score(folder, 0.5)
    assert manifest.read(folder) == before | {"score": 0.5}


@pytest.mark.parametrize("score", ["high", [1.0], jnp.ones(2), 1j, True, {"loss": 1}])
def test_a_score_is_one_number(tmp_path, score):
    with pytest.raises(TypeError, match="one real number"):
        saved(tmp_path, 1, score=score)
    with pytest.raises(ValueError, match='"best"'):
        restore(tmp_path, {}, step="highest")


@pytest.mark.parametrize("place", [None, jax.P(), jax.P("data")])
def test_every_narrow_float_opens_as_a_wider_one(tmp_path, place):
    bits = np.arange(2**16, dtype=np.uint16)
    tree = [bits.view(jnp.bfloat16), bits.view("f2"), bits.astype("u1").view(jnp.float8_e4m3)]
    sharding = None if place is None else jax.NamedSharding(mesh_of(2), place)
    save(tmp_path, tree, step=0)
    with jax.enable_x64(), np.errstate(invalid="ignore"):
        like = [jax.ShapeDtypeStruct(bits.shape, d, sharding=sharding) for d in ("f8", "f4", "f2")]
        for got, stored, own in zip(restore(tmp_path, like), tree, like, strict=True):
            assert got.dtype == own.dtype and sharding in (None, got.sharding)
            np.testing.assert_array_equal(np.asarray(got, "f8"), stored.astype("f8"))


def test_a_dtype_that_would_round_is_refused(tmp_path):
    names = {"bfloat16": "float16", "float16": "bfloat16", "float32": "bfloat16"}
    names |= {"float8_e8m0fnu": "float16", "int8": "float32", "float64": "complex128"}
    tree = {name: np.ones(2, jnp.dtype(name)) for name in names}
    save(tmp_path, tree, step=0)
    for stored, like in names.items():
        with pytest.raises(ValueError, match=rf"{stored}\[2\] there, and {like}\[2\] here"):
            restore(tmp_path, tree | {stored: np.ones(2, jnp.dtype(like))})
