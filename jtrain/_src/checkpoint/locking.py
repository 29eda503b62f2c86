"""One writer for a folder at a time. A killed writer holds nothing."""

import contextlib
import errno
import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from jtrain._src.checkpoint import folders

_NAME = ".writer"
# Seconds between two renewals of a lease. Cloud Storage allows an object one write each second.
_RENEWAL = 1.5
# A lease that is watched for so many renewals, and does not change, is that of a dead writer.
_MISSED_RENEWALS = 10


def held(root: Any) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Makes and holds a folder. It gives a function that raises if the folder was lost since."""
    return _locked(root) if folders.is_local(root) else _leased(root)


def _busy(root: Any) -> BlockingIOError:
    return BlockingIOError(
        f"Another process is saving in {root}, and a folder takes one writer at a time. Stop "
        "that process, or give each run a directory of its own."
    )


@contextlib.contextmanager
def _locked(root: Any) -> Iterator[Callable[[], None]]:
    """A POSIX lock ends with its process. Unlike `flock`, it is not kept by a forked child."""
    import fcntl  # Windows has none, and must be able to import jtrain.

    folders.steps(root)  # It says what is wrong with a file or a broken link.
    os.makedirs(root, exist_ok=True)
    with open(path := root / _NAME, "ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _busy(root) from None
            raise OSError(f"Could not lock {path}: {error}") from error

        def is_ours() -> bool:
            try:
                return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
            except FileNotFoundError:
                return False

        def check() -> None:
            if not is_ours():
                raise _busy(root)

        check()  # Another writer may have held and deleted the file since it was opened.
        with contextlib.suppress(OSError):  # After a kill, another user may be the next writer.
            os.fchmod(file.fileno(), 0o666)
        try:
            yield check
        finally:
            if is_ours():
                os.unlink(path)


@contextlib.contextmanager
def _leased(root: Any) -> Iterator[Callable[[], None]]:
    """A writer stores its lease and then looks for others, so of two, one sees the other."""
    lease, done = root / f"{_NAME}-{uuid.uuid4().hex}", threading.Event()

    def check() -> None:
        if lease.name not in folders.names(root):  # This writer stalled, and was taken for dead.
            raise _busy(root)

    def renew() -> None:
        for count in itertools.count(1):
            if done.wait(_RENEWAL):
                return
            with contextlib.suppress(Exception):  # A lease outlasts a few failed requests.
                check()
                folders.bucket(lease).pipe_file(str(lease), str(count).encode())

    folders.bucket(lease).pipe_file(str(lease), b"0")
    renewing = threading.Thread(target=renew, name="jtrain-lease", daemon=True)
    renewing.start()
    try:
        others = (root / name for name in folders.names(root) if name.startswith(f"{_NAME}-"))
        for other in (other for other in others if other != lease):
            _outlast(other)
        check()
        yield check
    finally:
        done.set()
        renewing.join()
        with contextlib.suppress(FileNotFoundError):
            folders.bucket(lease).rm_file(str(lease))


def _outlast(lease: Any) -> None:
    """Raises if a lease is renewed, or returns once it is gone. No clocks are compared."""
    with contextlib.suppress(FileNotFoundError):
        seen = folders.read_text(lease)
        for _ in range(_MISSED_RENEWALS):
            time.sleep(_RENEWAL)
            if folders.read_text(lease) != seen:
                raise _busy(lease.parent)
        folders.bucket(lease).rm_file(str(lease))
