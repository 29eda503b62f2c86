"""Keeping Python's garbage collector out of work that makes many small objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collected_afterwards() -> Iterator[None]:
    """Collects once, at the end, while what the block has dropped is young and cheap to find."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if enabled:
            gc.enable()
