import gc
import itertools
import queue
import threading

import grain
import numpy as np
import pytest

import jtrain as jt
from tests.data.sources import real
from tests.support import mesh_of


def test_short_batches_are_padded_and_placed():
    batches = jt.stream([np.arange(6), np.arange(6, 9)], mesh=mesh_of(4), batch_size=6)
    assert [[len(s.data) for s in b.data.addressable_shards] for b in batches] == [[2] * 4] * 2
    assert real(batches) == list(range(9))


def test_without_a_batch_size_nothing_is_padded():
    batches = jt.stream([np.arange(4), np.arange(3)], mesh=mesh_of(4))
    assert [(len(batch.data), batch.mask) for batch in batches] == [(4, None), (3, None)]


def test_a_mask_and_a_shared_scalar_are_kept():
    (batch,) = jt.stream([jt.Batch((np.arange(2), 0.5), np.array([0, 1]))], batch_size=3)
    assert (batch.mask.tolist(), batch.data[1]) == ([False, True, False], 0.5)


def test_a_loader_may_use_its_buffer_again():
    def loader(buffer):
        for value in range(5):
            buffer[:] = value
            yield buffer

    assert real(jt.stream(loader(np.zeros(1)), batch_size=1)) == [0, 1, 2, 3, 4]


def test_nothing_is_taken_that_is_not_yielded():  # huggingface/accelerate#3938
    loader = (np.full(1, i) for i in range(13))
    batches = jt.stream(loader)
    assert [x for _ in range(4) for x in real(itertools.islice(batches, 3))] == list(range(12))
    assert next(loader) == 12


def test_grain_resumes_at_the_batch_after_the_last_that_was_yielded():
    dataset = grain.MapDataset.range(12).batch(1).to_iter_dataset()
    loader, resumed = iter(dataset), iter(dataset)
    assert real(itertools.islice(jt.stream(loader), 3)) == [0, 1, 2]
    resumed.set_state(loader.get_state())
    assert next(resumed) == 3


@pytest.mark.parametrize("prefetch", [1, 2, 20])
@pytest.mark.parametrize("closed", [True, False])
def test_what_was_read_ahead_comes_in_the_next_loop(prefetch, closed):
    def loader():
        yield from (np.full(1, i) for i in range(12))
        raise OSError("bad sector")

    batches, still_open, seen = jt.stream(loader(), prefetch=prefetch), [], []
    for _ in range(4):
        still_open.append(iter(batches))
        seen += real(itertools.islice(still_open[-1], 3))
        if closed:
            still_open.clear()
    assert seen == list(range(12))
    with pytest.raises(OSError, match="bad sector"):
        list(batches)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_loader_that_is_no_iterator_begins_anew(prefetch):
    batches = jt.stream([np.full(1, i) for i in range(5)], prefetch=prefetch)
    assert real(itertools.islice(batches, 2)) == [0, 1]
    assert real(batches) == real(batches) == [0, 1, 2, 3, 4]


def test_a_read_that_was_waiting_when_the_loop_was_left_is_delivered():
    waiting, items = threading.Event(), queue.SimpleQueue()

    def loader():
        yield np.zeros(1)
        waiting.set()
        yield from iter(items.get, None)

    batches = jt.stream(loader(), prefetch=2)
    for _ in batches:
        waiting.wait()
        break
    for item in ([1], [2], None):
        items.put(item)
    assert real(batches) == [1, 2]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_scalars_and_memoryviews_do_not_alias_the_loader(prefetch):
    def loader(rows, scalar):
        for value in range(3):
            rows[:] = scalar[...] = value
            yield memoryview(rows), scalar

    batches = list(jt.stream(loader(np.zeros(1), np.zeros(())), prefetch=prefetch))
    assert [(b.data[0].item(), b.data[1].item()) for b in batches] == [(0, 0), (1, 1), (2, 2)]


def test_an_empty_batch_gets_no_mask():
    batches = jt.stream([np.ones(0), np.ones(2)], mesh=mesh_of(2))
    assert [(len(batch.data), batch.mask) for batch in batches] == [(0, None), (2, None)]


def test_leaving_the_loop_leaves_no_thread():
    gc.collect()
    before = set(threading.enumerate())
    for _ in jt.stream(itertools.repeat(np.ones(2)), prefetch=2):
        assert set(threading.enumerate()) > before
        break
    assert set(threading.enumerate()) == before


def test_mistakes_are_named_after_the_batches_before_them():
    batches = iter(jt.stream([np.ones(2), np.ones(3)], batch_size=2))
    assert len(next(batches).data) == 2
    with pytest.raises(ValueError, match="3 examples, but batch_size=2"):
        next(batches)
    with pytest.raises(TypeError, match="must yield batches"):
        jt.stream({"x": np.ones(2)})
