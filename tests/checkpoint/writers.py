"""Writers that are interrupted, race or die. Run `python -m tests.checkpoint.writers NAME ...`."""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jtrain.checkpoint import restore, save, wait


def tree_of(step, writer=0):
    values = np.random.default_rng([step, writer]).normal(size=(2, 2**12)).astype("f")
    return {"device": jnp.array(values[0]), "host": values[1], "step": step, "writer": writer}


def check(folder, step=None):
    """Returns the step and the writer of a checkpoint, which must hold what that writer saved."""
    found = restore(folder, tree_of(0), step=step)
    want = tree_of(found["step"], found["writer"])
    assert all(np.array_equal(found[name], want[name]) for name in want)
    return found["step"], found["writer"]


def interrupted(folder, saves):
    """Sends SIGINT at any moment of each save. The handler or an `except` saves the step again."""
    counts, rng = {"inside save": 0, "sound": 0}, random.Random(0)
    for step in range(2):  # The second takes as long as the others will.
        begun = time.perf_counter()
        save(folder, tree_of(step), step=step, keep=2)
    seconds = time.perf_counter() - begun

    def again(*_):
        counts["inside save"] += saving
        save(folder, tree, step=step, keep=2)
        assert check(folder) == (step, 0)

    for step in range(2, saves + 2):
        tree, saving = tree_of(step), True
        signal.signal(signal.SIGINT, again if step % 2 else signal.default_int_handler)
        # Some come within the first millisecond, before anything is written.
        delay = rng.random() * (seconds if step % 5 else 0.001)
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            save(folder, tree, step=step, keep=2, wait=step % 3 > 0)
            wait()
            saving = False
            time.sleep(delay + 0.05 if step % 2 else 60)
        except KeyboardInterrupt:
            again()
        timer.join()
        assert sorted(os.listdir(folder)) == sorted(map(str, (step - 1, step)))
        counts["sound"] += [check(folder, step - 1), check(folder)] == [(step - 1, 0), (step, 0)]
    return counts


def race(folder, writer, steps, patient):
    """Saves each step with `keep=1`, and reads the latest after each. Two of these run at once."""
    counts = {"saved": [], "busy": 0, "late": 0}
    save(f"{folder}-{writer}", tree_of(0), step=0)  # Both are then ready, and start together.
    while not all(Path(f"{folder}-{other}/0").exists() for other in (0, 1)):
        time.sleep(0.001)
    step = 0
    while step < steps:
        try:
            save(folder, tree_of(step, writer), step=step, keep=1)
        except BlockingIOError:
            counts["busy"] += 1
            time.sleep(0.005 if patient else 0.05)
            step += not patient
            continue
        except FileExistsError:
            counts["late"] += 1
        else:
            counts["saved"].append(step)
            latest, author = check(folder)
            assert latest > step or (latest, author) == (step, writer)
        step += 1
    return counts


def stall(folder, step):
    """Stops just before a step's commit. A forked child outlives it, as a data worker may."""

    def rename(source, target):
        if Path(target).name != str(step):
            return os.replace(source, target)
        child = os.fork()
        if child:
            print(child, flush=True)
        time.sleep(100)
        os._exit(1)

    os.rename = rename
    save(folder, tree_of(step, 1), step=step)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:]))))
