"""Transforms, workers, and the kinds of example that real sources give."""

import collections
import gc
import os
import random
import signal
import threading

import jax
import numpy as np
import pytest

import jtrain as jt
from tests.data.sources import real, table
from tests.support import mesh_of


@pytest.mark.parametrize("source", [np.arange(11), table(11, lambda i: i)], ids=["array", "source"])
def test_a_random_transform_depends_on_the_seed_epoch_and_example_alone(source):
    options = {"seed": 5, "epochs": 2, "transform": lambda x, rng: x + rng.random()}
    order = real(jt.DistributedDataset(source).batches(11, seed=5, epochs=2))
    want = [
        index
        + np.random.default_rng(np.random.SeedSequence(5, spawn_key=(0, n // 11, index))).random()
        for n, index in enumerate(order)
    ]
    for workers, start in [(0, 0), (1, 4), (3, 1)]:
        batches = jt.DistributedDataset(source).batches(4, workers=workers, start=start, **options)
        assert real(batches) == want[4 * start - start // 3 :]
    ranks = [jt.DistributedDataset(source, 3, rank).batches(5, **options) for rank in range(3)]
    assert real(batch for step in zip(*ranks, strict=True) for batch in step) == want


@pytest.mark.parametrize("data", [{"x": np.zeros((2, 1))}, [{"x": np.zeros(1)} for _ in range(2)]])
def test_a_transform_that_works_in_place_leaves_the_data_alone(data):
    def transform(example, rng):
        example["x"] += 1
        return example

    batches = jt.DistributedDataset(data).batches(2, epochs=3, transform=transform)
    assert [batch.data["x"].ravel().tolist() for batch in batches] == [[1, 1]] * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_a_transform_names_the_example(workers):
    batches = jt.DistributedDataset(np.arange(9)).batches(
        2, workers=workers, transform=lambda x, rng: 1 / (int(x) - 5)
    )
    seen = []
    with pytest.raises(ZeroDivisionError, match="example 5"):
        for batch in batches:
            seen.append(batch)
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("die", "code"), [(lambda: os._exit(3), 3), (lambda: os.kill(os.getpid(), signal.SIGKILL), -9)]
)
def test_a_dead_worker_names_the_example(die, code):
    source = table(20, lambda i: die() if i == 7 else i)
    with pytest.raises(RuntimeError, match=f"exit code {code}.*example 7"):
        list(jt.DistributedDataset(source).batches(4, workers=2))


def test_leaving_the_loop_leaves_no_thread_or_process(capfd):
    gc.collect()
    before, pids = set(threading.enumerate()), set()
    source = table(100, lambda i: print("chatter") or os.getpid())
    for batch in jt.DistributedDataset(source).batches(2, workers=2, epochs=None):
        pids.update(batch.data.tolist())
        if len(pids) == 2:
            break
    assert set(threading.enumerate()) == before
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_source_that_cannot_be_copied_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="workers=0"):
        list(jt.DistributedDataset(table(2, lambda i: lock and i)).batches(2, workers=1))


def test_a_source_with_getitems_is_read_a_batch_at_a_time():
    source, calls = table(5, None), []
    type(source).__getitems__ = lambda _, indices: calls.append(indices) or list(indices)
    assert real(jt.DistributedDataset(source).batches(3)) == [0, 1, 2, 3, 4]
    assert calls == [[0, 1, 2], [3, 4]]


def test_unequal_examples_are_both_named():
    examples = [{"ids": [1, 2]}, {"ids": [3, 4]}, {"ids": [5]}]
    with pytest.raises(ValueError, match=r"example 2\['ids'\].*\(1,\).*example 0.*\(2,\).*np.pad"):
        list(jt.DistributedDataset(examples).batches(3))


def mean_of_x(batches, **options):
    return jt.evaluate(lambda p, s, batch: batch.data["x"], None, None, batches, **options)


def test_any_mapping_is_a_tree_of_its_values():  # mosaicml/composer#985
    encoded = collections.UserDict(x=np.arange(5.0), y=np.ones((5, 2)))
    examples = [collections.UserDict(x=x, y=[1, 1]) for x in encoded["x"]]
    for batches in (
        jt.DistributedDataset(encoded).batches(2),
        jt.DistributedDataset(examples).batches(2),
        jt.stream([encoded]),
        [encoded],
    ):
        assert mean_of_x(batches)[:2] == (2, 5)


def test_columns_may_be_lists_as_a_tokenizer_or_a_hugging_face_dataset_gives_them():
    encoded = collections.UserDict(x=[[1, 2], [3, 4], [5, 6]], y=[0.5, 1, 2])
    for batches in (jt.DistributedDataset(encoded).batches(2), jt.stream([encoded])):
        assert mean_of_x(batches)[:2] == (3.5, 6)
    with pytest.raises(ValueError, match=r"data\['x'\] differ in length"):
        jt.DistributedDataset({"x": [[1, 2], [3]]})


@pytest.mark.parametrize("devices", [None, 2])
def test_strings_stay_on_the_host(devices):  # Lightning-AI/pytorch-lightning#10458
    mesh, names = devices and mesh_of(devices), ["a.obj", "b", "cc"]
    examples = [{"x": 3.0, "name": name} for name in names]
    sgd = jt.momentum(1.0)
    step = jt.make_train_step(lambda w, _, batch: w * batch.data["x"], sgd, mesh=mesh)
    for data in (examples, {"x": np.full(3, 3.0), "name": names}):
        (batch,) = jt.DistributedDataset(data).batches(4, mesh=mesh, last="pad")
        assert list(batch.data["name"]) == [*names, ""]
        assert mean_of_x([batch], mesh=mesh).loss == 3
        assert step(jt.train_init(0.0, None, sgd, mesh=mesh), batch)[0].params == -3


def test_arrays_as_other_tools_hand_them_over():
    big_endian = {"x": np.arange(4, dtype=">f4")}
    assert mean_of_x([big_endian]).loss == 1.5
    assert mean_of_x(jt.DistributedDataset(big_endian).batches(3)).loss == 1.5


@pytest.mark.pytorch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorchs_tensors_and_loader(torch, dtype):
    x = torch.arange(5, dtype=getattr(torch, dtype), requires_grad=True)
    loader = torch.utils.data.DataLoader([{"x": v, "name": "a"} for v in x.detach()], 2)
    ours = jt.DistributedDataset({"x": x}).batches(2)
    for batches in ([{"x": x}], loader, jt.stream(loader, batch_size=2), ours):
        assert mean_of_x(batches)[:2] == (2, 5)
    assert next(iter(ours)).data["x"].dtype == jax.numpy.dtype(dtype)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.array([2**31 + 5, 2**40]), "holds 2147483653.*jax_enable_x64"),
        (np.array([1.0, 1e300]), "holds 1e.300"),
        (np.ma.masked_equal([1.0, 2, 3], 3), "is a masked array.*filled"),
    ],
)
def test_values_that_would_change_on_the_way_in_are_refused(x, message):
    for call in (
        lambda: mean_of_x([{"x": x}]),
        lambda: jt.accumulate_grads(lambda w, _, batch: w * batch.data["x"], 0.0, None, {"x": x}),
        lambda: jt.accumulate_grads(lambda w, _, b, e: w * b.data, 0.0, None, np.ones(2), {"x": x}),
        lambda: list(jt.DistributedDataset({"x": x}).batches(2, mesh=mesh_of(2))),
        lambda: list(jt.stream([{"x": x}], mesh=mesh_of(1))),
    ):
        with pytest.raises(ValueError, match=r"\['x'\] " + message):
            call()


@pytest.mark.every_jax
@pytest.mark.parametrize("options", [{"prefetch": 2}, {"workers": 1}])
def test_threads_and_workers_have_the_callers_configuration_of_jax(options):
    def transform(x, rng):
        import jax

        return jax.random.uniform(jax.random.key(int(x)))

    offset = jax.config.jax_random_seed_offset
    jax.config.update("jax_random_seed_offset", 3)
    try:
        with jax.default_prng_impl("rbg"), jax.enable_x64(), jax.threefry_partitionable(False):
            want = [transform(x, None).item() for x in range(3)]
            batches = jt.DistributedDataset(np.arange(3)).batches(2, transform=transform, **options)
            assert real(batches) == want
            loader = (transform(x, None)[None] for x in range(3))
            assert real(jt.stream(loader, prefetch=1)) == want
    finally:
        jax.config.update("jax_random_seed_offset", offset)


def check_own_generator(generator, draw):
    idle = table(4, lambda i: i if generator else None)
    assert real(jt.DistributedDataset(idle).batches(2, workers=1)) == [0, 1, 2, 3]
    dataset = jt.DistributedDataset(table(4, lambda i: draw(generator)))
    with pytest.raises(ValueError, match=r"generator of its own.*workers=0"):
        next(iter(dataset.batches(2, workers=1)))
    assert len(set(real(dataset.batches(2)))) == 4


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_workers_refuse_to_repeat_the_numbers_of_a_sources_own_generator(make):
    check_own_generator(make(0), lambda generator: generator.random())


@pytest.mark.pytorch
def test_workers_refuse_to_repeat_the_numbers_of_pytorchs_generator(torch):
    check_own_generator(torch.Generator(), lambda own: torch.rand((), generator=own).item())


def test_workers_take_a_generator_that_is_seeded_anew_for_each_example():
    """That is how grain's `random_map` keeps its generators."""
    own = np.random.RandomState()
    source = table(4, lambda i: own.seed(i) or own.random(2))
    want = [np.random.RandomState(i).random(2).tolist() for i in range(4)]
    assert real(jt.DistributedDataset(source).batches(2, workers=1)) == want
