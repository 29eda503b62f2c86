"""Reading ahead of the training loop on a thread."""

import atexit
import collections
import functools
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from jtrain._src.data import settings

T = TypeVar("T")

# Seconds that a loop which is left waits for a read in progress. A read that takes longer may never
# return, and Python cannot stop a thread, so it is left to end by itself.
_PATIENCE = 1.0


class ReadAhead(Iterator[T]):
    """Gives the items and errors of an iterator in order, while a thread reads `depth` more.

    What has been read stays here through a `pause`, and asking for an item resumes.
    """

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items, self._depth = items, depth
        self._ready: collections.deque[T] = collections.deque()
        self._ending: BaseException | None = None  # What follows `_ready`: an error, or the end.
        self._thread: threading.Thread | None = None
        self._running, self._paused = False, True
        self._changed = threading.Condition()

    def __next__(self) -> T:
        with self._changed:
            self.resume()
            while not self._ready and self._ending is None:
                self._changed.wait()
                self.resume()  # Another loop over the same items may have been left meanwhile.
            if not self._ready and self._ending is not None:
                ending, self._ending = self._ending, None
                raise ending
            self._changed.notify_all()
            return self._ready.popleft()

    def resume(self) -> None:
        with self._changed:
            self._paused = False
            if not self._running and self._ending is None:
                self._running = True
                # A daemon, so that a source which blocks cannot keep the program from ending.
                self._thread = threading.Thread(
                    target=self._run, args=[settings.current()], name="jtrain-prefetch", daemon=True
                )
                self._thread.start()

    def pause(self) -> None:
        """Begins no further read, and gives the one in progress a moment to end."""
        with self._changed:
            thread = None if self._paused else self._thread
            self._paused = True
            self._changed.notify_all()
        # The garbage collector may close an abandoned loop on this very thread.
        if thread is not None and thread is not threading.current_thread():
            thread.join(_PATIENCE)

    def finish(self) -> None:
        """Pauses, and waits for the read in progress however long it takes."""
        self.pause()
        if (thread := self._thread) is not None:
            thread.join()

    def _run(self, options: dict[str, Any]) -> None:
        # Native code can abort the process if the interpreter ends in the middle of a read.
        at_exit = atexit.register(functools.partial(self.pause))
        try:
            with settings.applied(options):
                while self._wait_for_room():
                    item = next(self._items)
                    with self._changed:
                        self._ready.append(item)
                        self._changed.notify_all()
        except BaseException as ending:
            with self._changed:
                self._ending, self._running = ending, False
                self._changed.notify_all()
        finally:
            atexit.unregister(at_exit)

    def _wait_for_room(self) -> bool:
        """Says whether to read on. If not, `resume` starts another thread from now on."""
        with self._changed:
            self._changed.wait_for(lambda: self._paused or len(self._ready) < self._depth)
            self._running = not self._paused
            return self._running
