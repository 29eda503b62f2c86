"""Carrying JAX's configuration to the threads and processes that read, where it can set values."""

import contextlib
import enum
import re
from collections.abc import Iterator
from typing import Any

import jax

# JAX keeps gaining options that change values, so all are carried but those that choose devices.
_ABOUT_DEVICES = re.compile("platform|backend|device|pjrt|mock|cross_host")


def current() -> dict[str, Any]:
    """Returns the options as this thread sees them, inside `with jax.enable_x64()` too."""
    return dict(jax.config.values)


@contextlib.contextmanager
def applied(settings: dict[str, Any]) -> Iterator[None]:
    """Enters, on a new thread, the context managers that `settings` were taken under."""
    with contextlib.ExitStack() as stack:
        for name, value in current().items():
            manager = getattr(jax, name.removeprefix("jax_"), None)
            if manager is not None and value != settings[name]:
                stack.enter_context(manager(settings[name]))
        yield


def environment() -> dict[str, str]:
    """Returns the variables that give a new process this thread's options, on the CPU."""
    carried = {
        name.upper(): value.name.lower() if isinstance(value, enum.Enum) else str(value)
        for name, value in current().items()
        if value is not None and not _ABOUT_DEVICES.search(name)
    }
    # A transform that uses JAX must not take the accelerator.
    return carried | {"JAX_PLATFORMS": "cpu"}
