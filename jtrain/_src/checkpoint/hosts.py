"""How the processes of a run take each decision together, and fail together.

They talk through JAX's coordination service. It needs no device, so a save can use it in the
background while training runs its own collectives.
"""

import itertools
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from jtrain._src.checkpoint import storage

T = TypeVar("T")
# How long a process waits for the slowest. JAX itself notices one that has died, much sooner.
_TIMEOUT_MS = 60 * 60 * 1000
# The errors that callers tell apart, each before its base classes.
_KINDS = FileNotFoundError, FileExistsError, BlockingIOError, OSError, ValueError, TypeError
# The service wants a new name for each exchange. All processes count alike.
_exchanges = itertools.count()


class Hosts:
    """The processes that make one call. Each must use the same methods in the same order."""

    def __init__(self) -> None:
        self._failed = False

    def each(self, task: Callable[[], T]) -> list[T]:
        """Runs `task` on each process, and returns all their results, which are JSON values.

        If it raises on any process, this raises on all.
        """
        if jax.process_count() == 1:
            return [task()]
        try:
            result = task()
        except Exception as error:
            if not self._failed:  # Or `task` made an exchange itself, and all know already.
                self._failed = True
                kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
                _exchange({"kind": kind, "error": str(error)})
            raise
        messages = _exchange({"result": result})
        for process, message in enumerate(messages):
            if "error" in message:
                self._failed = True
                raised = RuntimeError if message["kind"] is None else _KINDS[message["kind"]]
                raise raised(f"In process {process}: {message['error']}")
        return [message["result"] for message in messages]

    def first(self, task: Callable[[], T]) -> T:
        """Runs `task` on the first process, and returns its result to all."""
        results: list[Any] = self.each(task if jax.process_index() == 0 else lambda: None)
        return results[0]

    def meet(self) -> None:
        self.each(lambda: None)

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Raises unless all processes have the same JSON values under the same names."""
        texts = {name: json.dumps(value, sort_keys=True) for name, value in facts.items()}
        digests = self.each(lambda: zlib.crc32(json.dumps(texts).encode()))
        if len(set(digests)) == 1:
            return
        other = next(i for i, digest in enumerate(digests) if digest != digests[0])
        every = self.each(lambda: texts if jax.process_index() in (0, other) else {})
        a, b = every[0], every[other]
        name = next((name for name in a | b if a.get(name) != b.get(name)), "The order of leaves")
        raise ValueError(
            f"{name} differs between process 0 ({a.get(name, 'absent')}) and process {other} "
            f"({b.get(name, 'absent')}), but all must give the same. To store a value of each, "
            "first gather them with jax.experimental.multihost_utils.process_allgather."
        )


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    client, number = storage.orbax().multihost.get_jax_distributed_client(), next(_exchanges)
    name = f"jtrain-checkpoint/{number}/"
    client.key_value_set(f"{name}{jax.process_index()}", json.dumps(message))
    client.wait_at_barrier(name, _TIMEOUT_MS)
    if jax.process_index() == 0:  # All have read the one before.
        client.key_value_delete(f"jtrain-checkpoint/{number - 1}/")
    texts = {int(key.rpartition("/")[2]): text for key, text in client.key_value_dir_get(name)}
    return [json.loads(texts[process]) for process in range(jax.process_count())]
