"""An example never shares memory with its source, which may fill one buffer again and again."""

import array
import collections
import dataclasses
import threading
import types

import jax
import numpy as np
import pytest
from PIL import Image

import jtrain as jt
from tests.data.sources import table

Pair = collections.namedtuple("Pair", ["x", "y"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    x: np.ndarray


def refilled(wrap, make=lambda: np.zeros(1)):
    """Returns `read(i)`, which writes `i` into one buffer."""
    buffer = make()

    def read(i):
        buffer[0] = int(i)
        return wrap(buffer)

    return read


def foreign(buffer):
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return buffer

    return Foreign()


def aligned():
    """JAX takes over NumPy's memory without a copy if it lies at a multiple of 64 bytes."""
    room = np.zeros(32, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:1]


READS = {
    "numpy": lambda: refilled(lambda x: x),
    "view": lambda: refilled(lambda x: x[:]),
    "memoryview": lambda: refilled(memoryview),
    "bytearray": lambda: refilled(lambda x: x, lambda: bytearray(1)),
    "array": lambda: refilled(lambda x: x, lambda: array.array("i", [0])),
    "list": lambda: refilled(lambda x: x, lambda: [0]),
    "dict": lambda: refilled(lambda x: x, dict),
    "jax": lambda: refilled(jax.device_put, aligned),
    "nested": lambda: refilled(lambda x: {"a": [Pair((x,), None)]}),
    "mapping": lambda: refilled(lambda x: types.MappingProxyType({"a": x})),
    "pytree": lambda: refilled(Record),
}


def values(batches):
    return [x for batch in batches for x in np.ravel(jax.tree.leaves(batch.data)).tolist()]


def check_every_way(read, **options):
    together = table(4, read)
    type(together).__getitems__ = lambda self, indices: [self[i] for i in indices]
    for source, transform in [
        (table(4, read), None),
        (together, None),
        (together, lambda x, rng: x),
        (np.arange(4), lambda i, rng: read(i)),
    ]:
        batches = jt.DistributedDataset(source).batches(4, transform=transform, **options)
        assert values(batches) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", READS)
def test_a_buffer_that_is_used_again(kind):
    check_every_way(READS[kind]())
    examples = list(jt.DistributedDataset(table(4, READS[kind]())))
    assert values(jt.DistributedDataset(table(4, examples.__getitem__)).batches(4)) == [0, 1, 2, 3]


def test_a_buffer_behind_another_librarys_array():
    batches = jt.DistributedDataset(table(4, refilled(foreign))).batches(4)
    assert values(batches) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["numpy", "memoryview"])
def test_a_buffer_that_is_used_again_in_a_worker(kind):
    buffer, wrap = np.zeros(1), {"numpy": np.asarray, "memoryview": memoryview}[kind]
    check_every_way(lambda i: buffer.fill(i) or wrap(buffer), workers=1)


@pytest.mark.pytorch
def test_pytorchs_buffer_and_subset(torch):
    read = refilled(lambda x: x[:], lambda: torch.zeros(1, dtype=torch.bfloat16))
    check_every_way(read)
    subset = torch.utils.data.Subset(table(4, read), [3, 1, 2])
    assert values(jt.DistributedDataset(subset).batches(3)) == [3, 1, 2]
    tensors = torch.utils.data.TensorDataset(torch.zeros(2, 1))
    batches = jt.DistributedDataset(tensors).batches(
        2, epochs=2, transform=lambda x, _: x[0].add_(1)
    )
    assert values(batches) == [1] * 4


@pytest.mark.parametrize(
    ("example", "part"),
    [
        (lambda: memoryview(np.zeros(1)), lambda x: x),
        (lambda: bytearray(1), lambda x: x),
        (lambda: Record(np.zeros(1)), lambda x: x.x),
        (lambda: types.SimpleNamespace(x=[0]), lambda x: x.x),
    ],
)
def test_a_transform_may_write_into_any_example(example, part):
    def transform(x, rng):
        part(x)[0] += 1
        return part(x)

    source = table(2, [example(), example()].__getitem__)
    assert (
        values(jt.DistributedDataset(source).batches(2, epochs=2, transform=transform)) == [1] * 4
    )


def test_a_transform_may_draw_on_an_image():
    def transform(image, rng):
        image.putpixel((0, 0), image.getpixel((0, 0)) + 1)
        return image

    dataset = jt.DistributedDataset([Image.new("L", (1, 1))])
    assert values(dataset.batches(1, epochs=2, transform=transform)) == [1, 1]


def test_an_indexed_example_of_arrays_is_a_copy():
    x = np.zeros((2, 1))
    jt.DistributedDataset({"x": x})[0]["x"][:] = 1
    assert not x.any()


def test_a_source_is_not_indexed_while_its_batches_are_read_ahead():
    buffer, inside, overwritten = np.zeros(1), threading.Event(), threading.Event()

    def read(i):
        buffer[0] = i
        if i == 1:
            inside.set()
            overwritten.wait(0.2)
        return buffer

    dataset = jt.DistributedDataset(table(3, read))
    batches = iter(dataset.batches(1))
    first = next(batches)
    inside.wait()
    assert dataset[2] == 2
    overwritten.set()
    assert values([first, *batches]) == [0, 1, 2]
