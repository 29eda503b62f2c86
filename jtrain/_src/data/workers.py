"""Processes that fetch and transform examples.

They are new interpreters, because a fork of a process that runs JAX can deadlock. They never run
the user's script, so it needs no `__main__` guard. Each sends its examples one by one, so that a
crash can be laid to one of them.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from jtrain._src.data import examples, settings

# The leader of the workers' process group. Its input ends when the training process closes it or
# dies, however that comes about, and it then kills the group. A thread in each worker could not,
# while the worker hangs in native code.
_GUARD = "import os, signal; os.read(0, 1); os.killpg(0, signal.SIGKILL)"


class Worker:
    def __init__(self, setup: bytes, group: int) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", examples.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pipesize=2**20,  # Several images fit, so the worker seldom waits for the reader.
            env=os.environ | settings.environment(),
            process_group=group,
        )
        self._unsent = [(sys.path, setup)]

    def examples(self, draws: list[list[int]], fetched: list[Any] | None) -> Iterator[Any]:
        messages, self._unsent = [*self._unsent, (draws, fetched)], []
        with self._alive():
            for message in messages:
                pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
        for _ in draws:
            with self._alive():
                example, error = pickle.load(self._process.stdout)
            if error is not None:
                raise error
            yield example

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RuntimeError(
                f"A data worker died with exit code {self._process.wait()}. A negative code is a "
                "signal: -9 often means that memory ran out. workers=0 reads in this process"
            ) from None

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()


@contextlib.contextmanager
def started(count: int, *setup: Any) -> Iterator[list[Worker]]:
    """Gives `count` workers, each of which runs `functools.partial(examples, *setup)`."""
    try:
        pickled = examples.packed(setup)
    except Exception as error:
        raise TypeError(
            f"Workers get a copy of the data source and the transform, which failed: {error}. "
            "Open files and connections in __getitem__, not in __init__, or pass workers=0."
        ) from error
    # In a group of their own, Ctrl-C reaches the training process alone, which ends the workers.
    guard: Any = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0
    )
    workers: list[Worker] = []
    try:
        workers.extend(Worker(pickled, guard.pid) for _ in range(count))
        yield workers
    finally:
        # A byte, since a fork of this process may hold the pipe open.
        guard.communicate(b"\n")
        for worker in workers:
            worker.end()
