"""From arrays as people save them to standardised images and labels from zero."""

import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtrain.demo import files

# Two samples of one kind of image differ far less, and pixels up to 16 beside those up to 1 more.
_MOST_SCALE_RATIO = 8
# So many images cover the range of their kind, to within a margin and apart from rare pixels.
_ENOUGH_IMAGES, _MARGIN, _RARE = 100, 0.1, 0.1


class Data(NamedTuple):
    """Pairs of float32 NHWC images and int32 labels, and a checksum of the training pair."""

    train: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    classes: int
    checksum: str


def load(source: str) -> Data:
    """Loads "digits", a folder of IDX files or an `.npz`. Bad data raises a `ValueError`."""
    arrays = _digits() if source == "digits" else files.read(Path(source).expanduser())
    try:
        return _prepare(*arrays)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _digits() -> list[np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    test = np.arange(len(digits.images)) % 5 == 0
    return [digits.images[~test], digits.target[~test], digits.images[test], digits.target[test]]


def _prepare(
    x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> Data:
    x_train, x_test = _images("training", x_train), _images("test", x_test)
    y_train, y_test = _labels("training", y_train, x_train), _labels("test", y_test, x_test)
    if x_train.shape[1:] != x_test.shape[1:]:
        raise ValueError(
            f"the training images have shape {x_train.shape[1:]}, but the test images "
            f"{x_test.shape[1:]}."
        )
    _check_scales(x_train, x_test)
    classes = np.unique(y_train)
    if len(unknown := np.setdiff1d(y_test, classes)):
        raise ValueError(f"the test label {unknown[0]} is not among the training labels.")
    y_train, y_test = (np.searchsorted(classes, y).astype(np.int32) for y in (y_train, y_test))
    checksum = f"{zlib.crc32(y_train.data, zlib.crc32(x_train.data)):08x}"
    mean, std = float(x_train.mean(dtype=float)), float(x_train.std(dtype=float)) or 1.0
    train, test = ((x_train - mean) / std, y_train), ((x_test - mean) / std, y_test)
    return Data(train, test, len(classes), checksum)


def _check_scales(train: np.ndarray, test: np.ndarray) -> None:
    """Raises if only one of the two was divided by 255, centred or standardised."""

    def size(x: np.ndarray) -> float:
        return float(np.abs(x).mean(dtype=float))

    def exceeds(x: np.ndarray, other: np.ndarray) -> bool:
        if size(x) > _MOST_SCALE_RATIO * size(other) > 0:
            return True
        margin = _MARGIN * np.ptp(other)
        outside = (x < other.min() - margin) | (x > other.max() + margin)
        return len(other) >= _ENOUGH_IMAGES and outside.mean() > _RARE

    if exceeds(train, test) or exceeds(test, train):
        raise ValueError(
            f"the training images run from {train.min():g} to {train.max():g} and the test images "
            f"from {test.min():g} to {test.max():g}, on different scales. Prepare both alike."
        )


def _images(part: str, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "buif" or not x.size:
        raise ValueError(f"the {part} images must be numbers, got {x.dtype} of shape {x.shape}.")
    if x.ndim == 2 and (side := math.isqrt(x.shape[1])) ** 2 == x.shape[1]:
        x = x.reshape(-1, side, side)
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim != 4:
        raise ValueError(f"the {part} images have shape {x.shape}, not (examples, height, width).")
    elif x.shape[1] in (1, 3) and x.shape[3] > 4:
        x = np.moveaxis(x, 1, 3)
    if not np.isfinite(x).all():
        raise ValueError(f"the {part} images hold NaN or infinity.")
    return np.ascontiguousarray(x, np.float32)


def _labels(part: str, y: np.ndarray, images: np.ndarray) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape != (len(images),):
        raise ValueError(f"there are {len(images)} {part} images, but labels of shape {y.shape}.")
    if y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all():
        raise ValueError(f"the {part} labels must be classes, but some are not whole numbers.")
    return y
