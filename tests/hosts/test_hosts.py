"""Real processes on 127.0.0.1."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest

from tests.hosts import worker
from tests.support import assert_close, free_address, running


def launch(processes=1, exit_code=0, **settings):
    settings |= {"address": free_address(), "processes": processes}
    commands = [
        ["-m", "tests.hosts.worker", json.dumps({**settings, "index": i})] for i in range(processes)
    ]
    with running(*commands) as started:
        if exit_code and started[0].wait(timeout=200) == exit_code:
            return None  # The others would wait for its heartbeat.
        outputs = [process.communicate(timeout=200) for process in started]
    assert [process.returncode for process in started] == [exit_code] * processes, outputs
    return [json.loads(out.splitlines()[-1]) for out, _ in outputs if not exit_code]


@pytest.fixture(scope="module")
def one_device():
    with jax.enable_x64():
        return worker.run(micro_batches=1, devices=1)


@pytest.fixture(scope="module")
def hosts():
    return launch(2, local_devices=2, disagree=True, stock=True)


@pytest.mark.every_jax
def test_stock_layers_and_a_coupled_loss_on_two_processes(hosts, x64):
    loss, params, state, x = worker.stock()
    for rows in (x[:8], x[8:]):
        grads, state = jax.jit(jax.grad(loss, has_aux=True))(params, state, rows)
        params = jax.tree.map(np.subtract, params, grads)
    for host in hosts:
        assert_close(list(map(np.array, host["stock"])), jax.tree.leaves((params, state, -x)))


@pytest.mark.every_jax
def test_two_processes_of_two_devices_match_one_device_and_notice_disagreement(one_device, hosts):
    for host in hosts:
        assert_close(np.array(host["numbers"]), np.array(one_device["numbers"]))
        assert (host["status"], host["compiled"]) == (one_device["status"], 1)
        for error, name in zip(
            host["errors"], ["length", "batch_size", "seed", "start"], strict=True
        ):
            assert f"{name}: process 0 has" in error
    # A host with no real rows reads one example for its shape.
    assert sorted(hosts[0]["reads"] + hosts[1]["reads"]) == sorted(
        [0, *range(worker.SIZE), *range(worker.SIZE)]
    )


def test_a_run_saved_mid_epoch_on_two_processes_goes_on_in_one_and_three(one_device, tmp_path):
    first, _ = launch(2, checkpoint=str(tmp_path / "2"), stop=2, micro_batches=1)
    for processes in (1, 3):
        folder = shutil.copytree(tmp_path / "2", tmp_path / str(processes))
        rest = launch(processes, checkpoint=str(folder), micro_batches=1)[0]
        assert first["seen"] + rest["seen"] == one_device["seen"]
        assert_close(np.array(rest["numbers"]), np.array(one_device["numbers"]))
    assert sorted(one_device["seen"][: worker.SIZE]) == list(range(worker.SIZE))


def test_a_run_killed_again_and_again_ends_bit_identical(one_device, tmp_path):
    options = {"checkpoint": str(tmp_path / "run"), "micro_batches": 1}
    for death in ({"kill_at": 3}, {"kill_in_save": 6}, {"kill_at": 8}):
        launch(exit_code=-signal.SIGKILL, **options, **death)
    (end,) = launch(**options)
    assert (end["start"], end["numbers"]) == (6, one_device["numbers"])
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["10", "6", "8"]


def test_a_sharded_run_killed_in_an_overlapped_save_resumes_on_any_mesh(tmp_path, x64):
    options = {"sharded": str(tmp_path / "run"), "local_devices": 2}
    launch(2, exit_code=-signal.SIGKILL, kill_in_save=4, **options)
    elsewhere = worker.sharded_run(shutil.copytree(tmp_path / "run", tmp_path / "copy"), (4, 1))
    (resumed, unbroken, rows_shared), _ = launch(2, **options)
    assert (resumed["start"], elsewhere["start"]) == (2, 2)
    assert resumed["w"] == unbroken["w"]
    one_device = np.array(worker.sharded_run(shape=(1, 1))["w"])
    for run in (resumed, elsewhere, rows_shared):
        assert_close(np.array(run["w"]), one_device)


def test_three_processes_share_a_mixture_and_streams(x64):
    for host in launch(3, streams=[], joins=[{"lengths": [[1, 2], [], [2, 2, 1]]}]):
        assert host["mixed"] == worker.mixed_batches(start=2)
        assert host["joins"] == [[[[0, 200, 201], None], [[1, 2, 202, 203], None], [[204], None]]]
        assert host["short"][1] == [[[0, 1, 2.1, 3.2], None], [[4, 5.1, 6.2], None]]


@pytest.fixture(scope="module")
def fed():
    unequal, empty, failing = [[[4, 4, 4, 1], [3]]], [[[], [4, 2]]], [[[4, 4], [4]], True]
    joins = [
        {"lengths": [[2, 3, 1, 0, 0, 4, 1], [2, 1, 1, 0, 2]]},
        {"lengths": [[2, 1], [1]], "batch_size": 2, "prefetch": 2},
        {"lengths": [[2, 1], [1]], "masked": [1]},
    ]
    return launch(2, local_devices=2, streams=[unequal, empty, failing], joins=joins)


def test_streams_of_unequal_length_count_every_example_once(fed, x64):
    for host, error in zip(fed, ["loader of process 1 failed", "bad sector"], strict=True):
        assert host["streams"][:2] == [(np.arange(worker.SIZE) < n).tolist() for n in (16, 6)]
        assert error in host["streams"][2]
        assert host["mixed"] == worker.mixed_batches(start=2)


@pytest.mark.every_jax
def test_streams_without_masks_give_the_real_examples_alone(fed):
    want = [[0, 1, 100, 101], [2, 3, 4, 102], [5, 103], [104, 105], [6, 7, 8, 9], [10]]
    for host in fed:
        assert host["joins"][0] == [[rows, None] for rows in want]
        assert host["mean"] == pytest.approx((1 + 2 + 3 + 1 + 2 + 3 + 10) / 7)


def test_streams_are_masked_by_a_batch_size_or_by_the_loader_of_any_process(fed):
    first = [[0, 1, 100, 0], [True, True, True, False]]
    for host in fed:
        assert host["joins"][1] == [first, [[2, 0, 0, 0], [True, False, False, False]]]
        assert host["joins"][2] == [first, [[2], None]]


def test_each_example_of_a_short_batch_is_read_by_one_process(fed):
    sixes = [[[0, 1, 2, 3.1, 4.1, 5.1], None], [[6], None]]
    fours = [[[0, 1, 2.1, 3.1], None], [[4, 5, 6.1], None]]
    assert [host["short"] for host in fed] == [[sixes, fours]] * 2


def test_processes_that_nothing_joins_are_refused_unless_they_mean_it(fed):
    for host, part in zip(fed, [[0, 1], [2, 3]], strict=True):
        got = host["unjoined"]
        for way in ("batches", "batches on a local mesh", "mixture"):
            assert "num_workers=1" in got[way]
        for way in ("stream", "stream on a local mesh", "local on a global mesh"):
            assert "local=True" in got[way]
        assert got["all"] == got["local"] == [0, 1, 2, 3]
        assert got["part"] == got["part of a mixture"] == got["pmap"][0] == part


def test_processes_that_would_train_apart_are_refused_unless_they_mean_it(fed):
    for host in fed:
        no_mesh, local, seeded = host["apart"]
        assert "jax.local_devices()" in no_mesh and local == -1
        assert "['w'] differs between the processes" in seeded


def test_processes_whose_data_disagree_are_refused(fed):
    for host in fed:
        assert "the same scalars" in host["scalars"]
        assert "in one order" in host["orders"]
