"""Leaving a loop ends it, and no worker outlives its parent."""

import contextlib
import signal

import psutil
import pytest

from tests.support import own_lines, running

BLOCKED = """
import queue, threading, time, numpy as np, jtrain as jt

def read(index):
    if index:
        waiting.set()
        queue.SimpleQueue().get()
    return np.zeros(1)

class Source:
    __len__ = lambda self: 9
    __getitem__ = lambda self, index: read(index)

for make in (
    lambda: jt.DistributedDataset(Source()).batches(1),
    lambda: jt.stream(map(read, range(9)), prefetch=2),
):
    waiting = threading.Event()
    for batch in make():
        waiting.wait()
        break
    try:
        for batch in make():
            print("waiting", flush=True)
    except KeyboardInterrupt:
        pass
still_open = iter(make())
next(still_open)
"""

HANGING = """
import re, subprocess, sys, numpy as np, jtrain as jt

def hang(x, rng):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("hanging", flush=True)
    re.match("(a+)+b", "a" * 99)  # This holds the interpreter's lock.

list(jt.DistributedDataset(np.zeros(1)).batches(1, transform=hang, workers=1))
"""


def test_break_and_ctrl_c_end_a_loop_and_the_program_while_the_source_blocks():
    # A job in the background inherits that Ctrl-C is ignored.
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with running(["-c", handler + BLOCKED]) as (process,):
        for _ in range(2):
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
        assert (out, list(own_lines(err))) == ("", [])
        assert process.returncode == 0


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM])
def test_a_hanging_worker_and_its_children_die_with_the_parent(death):
    with running(["-c", HANGING]) as (process,):
        assert next(own_lines(process.stderr)) == "hanging\n"
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(death)
        try:
            # All of them hold the other end of this pipe, which closes when the last has gone.
            assert process.communicate(timeout=60) == ("", "")
        finally:
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
