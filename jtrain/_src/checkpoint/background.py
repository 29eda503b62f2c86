"""The thread on which checkpoints are written and read, one task after the other.

Python runs signal handlers, and raises KeyboardInterrupt, in the main thread alone. So neither
can stop a task half way, and the task of a handler takes its turn after the one it interrupted.
A caller holds no lock while it waits, which is why this is no `ThreadPoolExecutor`.
"""

import collections
import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import dataclasses
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")
# Python 3.12.0 to 3.12.2 start no thread once the script has ended, and orbax needs new ones.
_CAN_FINISH_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)


@dataclasses.dataclass
class _Line:
    """The tasks that wait for their turn, and the error of a task whose caller had returned."""

    tasks: collections.deque[Callable[[], None]] = dataclasses.field(
        default_factory=collections.deque
    )
    turn: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    failure: BaseException | None = None

    def work(self) -> None:
        with self.turn:
            while self.tasks:
                self.tasks.popleft()()


# By process id, because a forked child has none of its parent's threads.
_lines: dict[int, _Line] = {}


def run(task: Callable[[], T]) -> T:
    """Returns `task()` after all earlier tasks, or raises the failure that one of them left."""
    return start(lambda _: task())


def start(task: Callable[[Callable[[], None]], Any]) -> Any:
    """Like `run`, but `task` is given a function that lets the caller return before it ends."""
    line, x64 = _own_line(), jax.enable_x64.value
    answers: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    released = False

    def release() -> None:
        nonlocal released
        released = True
        if _CAN_FINISH_AT_EXIT:
            answers.put((None, None))

    def answer() -> tuple[Any, BaseException | None]:
        if line.failure is not None:
            return None, line.failure
        try:
            with jax.enable_x64(x64):
                return task(release), None
        except BaseException as error:
            if not released:
                return None, error
            line.failure = error
            return None, None

    line.tasks.append(lambda: answers.put(answer()))
    if _is_exiting():
        line.work()
    else:
        threading.Thread(target=line.work, name="jtrain-checkpoint", daemon=True).start()
    result, error = answers.get()
    if error is None:
        return result
    if error is line.failure:
        line.failure = None
    raise error


def _is_exiting() -> bool:
    """Says whether the script has ended, as it has for a hook of `atexit` that calls `wait`."""
    return not threading.main_thread().is_alive()


def _own_line() -> _Line:
    if os.getpid() not in _lines and not _is_exiting():
        # Orbax needs thread pools, which Python closes before it runs the hooks of `atexit`.
        threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
    return _lines.setdefault(os.getpid(), _Line())


def _finish_at_exit() -> None:
    if line := _lines.get(os.getpid()):
        if _CAN_FINISH_AT_EXIT:
            line.work()
        if line.failure is not None:
            traceback.print_exception(line.failure)
