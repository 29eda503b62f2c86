import gc
import itertools
import threading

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
