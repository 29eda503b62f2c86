"""Cuts every operation that can be cut, however small, and whether or not it saves memory."""

import jax
import numpy as np

from jtrain._src.core.jaxprs import hoisted
from jtrain._src.microbatch.control import partition
from jtrain._src.microbatch.run import Devices, run
from jtrain._src.microbatch.schedule import Scheduler


def in_pieces(fn, count, *args, mesh=None):
    """Returns `fn(*args)`, with the first axis of the last argument cut."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, consts = hoisted(traced)
    devices = Devices(mesh, mesh.axis_names) if mesh else Devices()
    axes = [None] * (len(jaxpr.in_avals) - 1) + [0]
    schedule = Scheduler(partition(jaxpr, axes, 0, count * devices.size)).schedule(np.inf)
    results = jax.jit(lambda *args: run(schedule, count, devices, *args))(*consts, *args)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
