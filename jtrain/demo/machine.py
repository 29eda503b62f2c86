"""Processes, devices and signals."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

# When a process dies, the others give up on it after this many seconds.
HEARTBEAT_SECONDS = 20


def connect(options: argparse.Namespace) -> Mesh:
    """Joins the other processes, if there are any, and returns a mesh over all of them."""
    if options.devices:
        jax.config.update("jax_num_cpu_devices", options.devices)
    if options.coordinator:
        # Gloo greets on standard output, which is for results: send it to standard error.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        # With this service on, SIGTERM would not reach the handler below.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    if (options.devices or 0) > jax.local_device_count():
        raise ValueError(
            f"--devices {options.devices} is more than this machine's {jax.local_device_count()} "
            f"{jax.default_backend()} devices. Set JAX_PLATFORMS=cpu to make CPU devices."
        )
    hosts = (jax.local_devices(process) for process in range(jax.process_count()))
    return Mesh(np.array([d for host in hosts for d in host[: options.devices]]), ("data",))


class Interrupts:
    """Notes Ctrl-C or SIGTERM, to stop the run between steps. A second one acts at once."""

    def __init__(self) -> None:
        self.signal = 0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

        def note(number: int, frame: Any) -> None:
            self.signal = number
            signal.signal(number, signal.SIG_DFL)

        for number in before:
            signal.signal(number, note)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def anywhere(self) -> bool:
        """Says whether any process was interrupted. All must ask together."""
        if jax.process_count() == 1:
            return self.signal > 0
        agreed = int(multihost_utils.process_allgather(np.int32(self.signal)).max())
        self.signal = agreed or self.signal
        return agreed > 0
