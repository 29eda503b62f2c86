"""`python -m jtrain`, as a user runs it."""

import json
import re
import signal

import matplotlib.image
import numpy as np
import pytest

from jtrain.demo.machine import HEARTBEAT_SECONDS
from tests.support import free_address, running

DEMO = ["-m", "jtrain"]


def run(*arguments, exit_code=0):
    with running([*DEMO, *arguments]) as (process,):
        out, error = process.communicate(timeout=300)
    assert process.returncode == exit_code, error
    return out, error


def wait_for(process, words):
    assert any(words in line for line in process.stderr)


@pytest.fixture
def tiny(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(20, 4, 4)), np.arange(20) % 2
    np.savez(tmp_path / "tiny.npz", x_train=x, y_train=y, x_test=x[:7], y_test=y[:7])
    return ["--data", tmp_path / "tiny.npz", "--batch-size", 8, "--json"]


def test_digits(monkeypatch, tmp_path):
    monkeypatch.delenv("XLA_FLAGS")
    out, error = run("--devices", 4, "--micro-batches", 2, "--plot", tmp_path / "run.png")
    assert matplotlib.image.imread(tmp_path / "run.png").std() > 0.05
    assert float(re.search(r"accuracy ([\d.]+)% on 360", out)[1]) >= 97
    assert re.search(r"epoch 10: .* \[lr=\S+ clips=\d+ updates=12\]", error)
    assert "conv2/weight" in out
    table, fitted = out.split("\n\n")[-2:]
    exact, inexact = (float(line.split()[-1]) for line in table.splitlines()[-2:])
    assert exact < 1e-3 < 1e-2 < inexact
    whole, cut, _ = map(float, re.findall(r"([\d.]+) MiB", table))
    assert cut < whole / 4
    plain, taken = re.search(r"(?s)needs (\d+) GiB.* ([\d.]+) MiB of temporary", fitted).groups()
    assert int(plain) >= 8 and float(taken) <= 64 and float(fitted.split()[-1]) < 1e-4


def test_sigterm_saves_and_the_run_resumes_with_the_same_settings_only(tiny, tmp_path):
    arguments = [*tiny, "--checkpoint", tmp_path / "run"]
    with running([*DEMO, *arguments, "--epochs", 1000]) as (process,):
        wait_for(process, "epoch 1:")
        process.terminate()
        step = int(re.search(r"Stopped at step (\d+) and saved", process.stderr.read())[1])
        assert process.wait(60) == 128 + signal.SIGTERM
    out, error = run(*arguments, "--epochs", step // 3 + 1)
    assert f"Resuming from step {step}." in error
    assert json.loads(out).items() >= {"steps": step // 3 * 3 + 3, "test_examples": 7}.items()
    assert "seed 0, not 1" in run(*arguments, "--seed", 1, exit_code=1)[1]


def test_a_picture_that_cannot_be_saved_is_refused_before_the_run(tmp_path):
    assert "no folder" in run("--plot", tmp_path / "absent" / "run.png", exit_code=2)[1]


def pair(*arguments):
    shared = [*DEMO, *arguments, "--coordinator", free_address(), "--processes", 2]
    return running(*([*shared, "--process-id", index] for index in range(2)))


def test_only_process_0_prints_results(tiny):
    with pair(*tiny, "--epochs", 1, "--devices", 2) as processes:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert (json.loads(outputs[0])["test_examples"], outputs[1]) == (7, "")


def test_when_one_worker_dies_the_other_exits(tiny):
    with pair(*tiny, "--epochs", 100_000) as (first, second):
        wait_for(first, "epoch 1:")
        second.kill()
        first.communicate(timeout=3 * HEARTBEAT_SECONDS)
        assert first.returncode != 0
