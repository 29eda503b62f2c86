import collections
import gc
import threading
import tracemalloc

import grain
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jtrain as jt
from tests.data.sources import rows
from tests.support import mesh_of


class Source:
    def __init__(self, size, fail_at=None):
        self.size, self.fail_at, self.reads = size, fail_at, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.fail_at:
            raise OSError("bad sector")
        self.reads.append(index)
        return [index, index], index % 3


def real(batches):
    return [rows(batch) for batch in batches]


def order(size, seed, **options):
    return [
        i
        for batch in real(
            jt.DistributedDataset(np.arange(size)).batches(size, seed=seed, **options)
        )
        for i in batch
    ]


@given(st.integers(0, 20), st.integers(1, 7))
def test_shares_are_contiguous_blocks(size, workers):
    data = np.arange(size * 6).reshape(size, 2, 3), np.arange(size)
    for rank, want in enumerate(np.array_split(data[1], workers)):
        share = jt.DistributedDataset(data, workers, rank)
        assert [label for _, label in share] == list(share.indices) == want.tolist()
        assert (share.is_empty, share.input_shape, share.output_shape) == (
            not len(want),
            (2, 3),
            (),
        )
        assert share.get(len(want)) is share.get(-1) is None


@settings(max_examples=60)
@given(
    st.sampled_from([0, 1, 7, 20, 4500]),
    st.integers(1, 9),
    st.integers(1, 5),
    st.sampled_from([None, 1, 3]),
    st.integers(0, 6),
)
def test_workers_share_one_order_in_steps_of_one_shape(size, batch_size, workers, devices, start):
    batch_size *= 1 + size // 50
    both = order(size, 3, epochs=2) if size else []
    assert sorted(both[:size]) == sorted(both[size:]) == list(range(size))
    want = [
        epoch[i : i + batch_size]
        for epoch in (both[:size], both[size:])
        for i in range(0, size, batch_size)
    ][start:]
    options = {"seed": 3, "epochs": 2, "start": start, "devices": devices, "last": "pad"}
    streams = [
        jt.DistributedDataset(np.arange(size), workers, r).batches(batch_size, **options)
        for r in range(workers)
    ]
    assert {len(stream) for stream in streams} == {len(want)}
    steps = list(zip(*streams, strict=True))
    assert [[i for part in real(step) for i in part] for step in steps] == want
    assert len({batch.data.shape for step in steps for batch in step}) <= 1
    for step in steps:
        mask = np.concatenate([np.ravel(batch.mask) for batch in step]).tolist()
        assert mask == sorted(mask, reverse=True)
        assert devices is None or len(step[0].mask) == devices


@settings(max_examples=60)
@given(
    st.integers(0, 12),
    st.integers(1, 9),
    st.integers(1, 5),
    st.sampled_from([None, 1, 4]),
    st.sampled_from([np.arange, range]),
)
def test_default_batches_hold_the_examples_alone(size, batch_size, workers, devices, source):
    mesh = devices and mesh_of(devices)
    ranks = [
        jt.DistributedDataset(source(size), workers, rank).batches(batch_size, epochs=2, mesh=mesh)
        for rank in range(workers)
    ]
    epoch = [np.arange(size)[i : i + batch_size] for i in range(0, size, batch_size)]
    for step, want in zip(zip(*ranks, strict=True), epoch * 2, strict=True):
        assert real(step) == [part.tolist() for part in np.array_split(want, workers)]
        assert all(batch.mask is None for batch in step)


def test_batches_for_pmap_are_padded_by_default():
    (batch,) = jt.DistributedDataset(np.arange(3)).batches(4, devices=2)
    assert batch.mask.tolist() == [[True, True], [True, False]]


def test_a_mesh_gets_sharded_arrays_and_no_seed_keeps_the_order():
    first, last = jt.DistributedDataset(np.arange(9)).batches(6, mesh=mesh_of(4), last="pad")
    assert real([first, last]) == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]
    assert [shard.data.tolist() for shard in last.data.addressable_shards] == [
        [6, 7],
        [8, 0],
        [0, 0],
        [0, 0],
    ]


def chi_square(counts):
    """Returns by how many standard deviations counts are less even than uniform draws."""
    counts = np.ravel(counts)
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return (statistic - (counts.size - 1)) / np.sqrt(2 * (counts.size - 1))


def test_small_shuffles_are_uniform():
    batches = jt.DistributedDataset(np.arange(4)).batches(
        4, seed=0, epochs=2400, devices=1, prefetch=0
    )
    counts = collections.Counter(map(tuple, real(batches)))
    assert len(counts) == 24
    assert abs(chi_square(list(counts.values()))) < 4


@pytest.mark.parametrize("size", [4097, 60_000])
def test_large_shuffles_are_well_mixed(size):
    first, second = np.reshape(order(size, 0, epochs=2), (2, size))
    pairs = [
        (np.arange(size), first),
        (first[:-1], first[1:]),
        (first, second),
        (first, order(size, 1)),
    ]
    for a, b in pairs:
        for digit in (lambda x: np.asarray(x) * 16 // size, lambda x: np.asarray(x) % 16):
            assert abs(chi_square(np.bincount(digit(a) * 16 + digit(b), minlength=256))) < 4


def test_a_billion_examples_resume_at_once_in_little_memory():
    source = Source(10**9)
    tracemalloc.start()
    batch = next(
        iter(
            jt.DistributedDataset(source, 2, 1).batches(
                64, seed=0, epochs=None, start=10**8, prefetch=0, devices=1
            )
        )
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert batch.data[0][0, :, 0].tolist() == source.reads
    assert len(set(source.reads)) == 32


def test_memory_maps_are_not_copied(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4, 2))
    dataset = jt.DistributedDataset({"x": mapped})
    mapped[1] = 7
    assert dataset[1]["x"].tolist() == [7, 7]


def test_a_worker_without_real_rows_still_yields_the_shape():
    (batch,) = jt.DistributedDataset([({"a": np.ones(3)}, 1)], 2, 1).batches(2, last="pad")
    assert (batch.data[0]["a"].shape, batch.mask.tolist()) == ((1, 3), [False])


def test_float64_survives_the_prefetch_thread():
    with jax.enable_x64():  # In this thread alone.
        assert (
            next(iter(jt.DistributedDataset([1.0, 2.0]).batches(2, mesh=mesh_of(2)))).data.dtype
            == np.float64
        )


def test_a_grain_source_and_dataset():
    source = grain.sources.RangeDataSource(start=10, stop=20, step=2)
    dataset = grain.MapDataset.source(source).map(lambda n: {"x": np.full(2, n), "y": n + 1})
    assert [b.data.tolist() for b in jt.DistributedDataset(source).batches(5)] == [
        [10, 12, 14, 16, 18]
    ]
    _, last = jt.DistributedDataset(dataset).batches(4, mesh=mesh_of(2), last="pad")
    assert jax.tree.map(lambda x: x[:1].tolist(), last.data) == {"x": [[18, 18]], "y": [19]}
    assert last.mask.tolist() == [True, False, False, False]


@pytest.mark.pytorch
def test_a_pytorch_dataset(torch):
    source = torch.utils.data.TensorDataset(torch.arange(6.0).reshape(3, 2), torch.arange(3))
    _, last = jt.DistributedDataset(source).batches(2)
    assert jax.tree.map(lambda x: x.tolist(), last.data) == ([[4, 5]], [2])


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_error_in_the_source_names_the_example_after_the_batches_before_it(prefetch):
    batches = iter(jt.DistributedDataset(Source(9, fail_at=5)).batches(2, prefetch=prefetch))
    assert [next(batches).data[1].tolist() for _ in range(2)] == [[0, 1], [2, 0]]
    with pytest.raises(OSError, match=r"bad sector.*example 5"):
        next(batches)


def test_an_abandoned_iterator_leaves_no_thread():
    gc.collect()
    before = set(threading.enumerate())
    batches = iter(jt.DistributedDataset(Source(9)).batches(2, epochs=None))
    next(batches)
    assert set(threading.enumerate()) > before
    del batches
    assert set(threading.enumerate()) == before


DATASET = jt.DistributedDataset(np.arange(4), 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jt.DistributedDataset((np.ones(3), np.ones(2))),
            ValueError,
            r"data\[1\] has length 2",
        ),
        (lambda: jt.DistributedDataset(np.ones(3), 2, 2), ValueError, "Ranks count from zero"),
        (lambda: jt.DistributedDataset(np.ones(3), 2), ValueError, "Pass rank"),
        (lambda: jt.DistributedDataset(iter([])), TypeError, "__getitem__"),
        (lambda: DATASET[4], IndexError, "4 examples"),
        (lambda: DATASET.batches(0), ValueError, "batch_size"),
        (lambda: DATASET.batches(2, seed=jax.random.key(0)), TypeError, "seed"),
        (lambda: DATASET.batches(2, mesh=mesh_of(2), devices=2), ValueError, "not both"),
        (lambda: len(DATASET.batches(2, epochs=None)), TypeError, "never end"),
        (lambda: jt.DistributedDataset([]).batches(2, epochs=None), ValueError, "empty"),
        (
            lambda: list(jt.DistributedDataset([[1], [1, 2]]).batches(2)),
            ValueError,
            "example 1 has shape",
        ),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("devices", [None, 2, 4])
@pytest.mark.parametrize(("last", "sizes"), [("short", [4, 4, 3]), ("drop", [4, 4])])
def test_a_last_batch_without_padding_keeps_the_order(last, sizes, devices):
    dataset, mesh = jt.DistributedDataset(np.arange(11)), devices and mesh_of(devices)
    padded = real(dataset.batches(4, seed=1, epochs=2, last="pad"))
    want = [batch for batch in padded if len(batch) in sizes]
    for start in (0, 2, 3):
        batches = dataset.batches(4, seed=1, epochs=2, start=start, mesh=mesh, last=last)
        assert len(batches) == 2 * len(sizes) - start
        assert [b.data.tolist() for b in batches] == want[start:]
        assert all(b.mask is None for b in batches)


def test_a_last_batch_that_cannot_be_had_is_refused():
    dataset = jt.DistributedDataset(np.arange(11))
    with pytest.raises(ValueError, match="3 examples cannot be shared out over 2"):
        dataset.batches(4, devices=2, last="short")
    with pytest.raises(ValueError, match="would drop all 11"):
        dataset.batches(12, last="drop")
    with pytest.raises(ValueError, match="last must be"):
        dataset.batches(4, last="skip")
