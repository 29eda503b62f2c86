"""The demo's files, as people save them."""

import gzip
import sys

import numpy as np
import pytest

from jtrain.demo.cli import main
from jtrain.demo.data import load
from tests.support import assert_close

RNG = np.random.default_rng(0)
CLEAN = {
    "x_train": RNG.integers(256, size=(6, 5, 5), dtype=np.uint8),
    "y_train": np.array([0, 1, 2, 2, 1, 0], np.uint8),
    "x_test": RNG.integers(256, size=(3, 5, 5), dtype=np.uint8),
    "y_test": np.array([2, 0, 1], np.uint8),
}
IDX = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]


def idx(folder, name=str, pack=bytes):
    for file, array in zip(IDX, CLEAN.values(), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / name(file)).write_bytes(pack(header + array.tobytes()))
    return folder


def npz(folder, **changes):
    np.savez(
        folder / "my data.npz", **{k: v for k, v in (CLEAN | changes).items() if v is not None}
    )
    return folder / "my data.npz"


def changed(images=np.asarray, labels=np.asarray):
    return lambda folder: npz(
        folder, **{k: (images if k[0] == "x" else labels)(v) for k, v in CLEAN.items()}
    )


@pytest.mark.parametrize(
    "save",
    [
        idx,
        lambda folder: idx(folder, lambda name: name + ".gz", gzip.compress),
        lambda folder: idx(folder, lambda name: name + ".gz"),
        lambda folder: idx(folder, lambda name: name.replace("-idx", ".idx")),
        lambda folder: idx(folder, lambda name: "emnist-digits-" + name.replace("t10k", "test")),
        lambda folder: idx(idx(folder), lambda name: name + ".gz", gzip.compress),
        npz,
        changed(images=lambda x: x / 255),
        changed(images=lambda x: x.astype(np.float16)[..., None]),
        changed(images=lambda x: x[:, None]),
        changed(images=lambda x: x.reshape(len(x), -1)),
        changed(labels=lambda y: y[:, None]),
        changed(labels=lambda y: y + 1.0),
        changed(labels=lambda y: np.eye(3)[y]),
        changed(labels=lambda y: np.array(["ant", "bee", "cat"])[y]),
    ],
)
def test_every_usual_form_reads_like_the_clean_one(tmp_path, save):
    (folder := tmp_path / "a folder").mkdir()
    data = load(str(save(folder)))
    mean, std = CLEAN["x_train"].mean(), CLEAN["x_train"].std()
    want = [
        ((CLEAN[f"x_{part}"][..., None] - mean) / std, CLEAN[f"y_{part}"])
        for part in ("train", "test")
    ]
    assert_close([data.train, data.test], want, 1e-5)
    assert data.classes == 3


def edited(path, edit):
    path.write_bytes(edit(path.read_bytes()))
    return path


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda folder: folder / "absent", "does not exist"),
        (lambda folder: folder, "no train-images-idx3-ubyte"),
        (
            lambda folder: edited(idx(folder) / IDX[0], lambda raw: raw[:-1]).parent,
            "claims 150 bytes",
        ),
        (
            lambda folder: edited(idx(folder) / IDX[0], lambda raw: raw[:4] + b"\xff" * 12).parent,
            "claims",
        ),
        (
            lambda folder: edited(idx(folder) / IDX[1], lambda raw: b"<html>").parent,
            "not an IDX file",
        ),
        (
            lambda folder: (
                edited(idx(folder, pack=gzip.compress) / IDX[2], lambda raw: raw[:30]).parent
            ),
            "cut off",
        ),
        (lambda folder: edited(npz(folder), lambda raw: raw[:-30]), "cut off"),
        (lambda folder: npz(folder, y_test=np.array([{}] * 3)), "pickled"),
        (lambda folder: npz(folder, y_test=None), "has no y_test"),
        (lambda folder: npz(folder, y_test=np.zeros(2)), "3 test images, but labels of shape (2,)"),
        (lambda folder: npz(folder, y_test=np.full(3, 7)), "label 7"),
        (lambda folder: npz(folder, y_test=np.full(3, 0.5)), "whole numbers"),
        (lambda folder: npz(folder, x_test=CLEAN["x_test"][:, 1:]), "test images (4, 5, 1)"),
        (lambda folder: npz(folder, x_test=CLEAN["x_test"] / 255), "different scales"),
        (
            lambda folder: npz(
                folder, x_train=CLEAN["x_train"] / 255, x_test=CLEAN["x_test"] * 1.0
            ),
            "different scales",
        ),
        (lambda folder: npz(folder, x_test=CLEAN["x_test"] * np.uint16(257)), "different scales"),
        (changed(images=lambda x: x * np.nan), "NaN"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, monkeypatch, capsys, save, message):
    monkeypatch.setattr(sys, "argv", ["jtrain", "--data", str(save(tmp_path))])
    assert main() == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
    assert tmp_path.name in error


def test_the_names_in_an_npz_may_have_any_letter_case(tmp_path):
    np.savez(tmp_path / "a.npz", **{name.capitalize(): array for name, array in CLEAN.items()})
    assert load(str(tmp_path / "a.npz")).checksum == load(str(npz(tmp_path))).checksum


@pytest.mark.parametrize("part", ["x_train", "x_test"])
@pytest.mark.parametrize("prepare", [lambda x: 2 * x - 1, lambda x: (x - x.mean()) / x.std()])
def test_images_of_which_one_part_is_centred_are_refused(tmp_path, part, prepare):
    x, y = np.random.default_rng(0).random((2, 100, 5, 5)), np.arange(100) % 3
    arrays = {"x_train": x[0], "y_train": y, "x_test": x[1], "y_test": y}
    assert load(str(npz(tmp_path, **arrays))).classes == 3
    with pytest.raises(ValueError, match="different scales"):
        load(str(npz(tmp_path, **arrays | {part: prepare(arrays[part])})))
