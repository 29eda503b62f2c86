"""How a batch is cut over micro-batches and devices, and running a function that way."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jtrain._src.core.batch import Batch
from jtrain._src.core.checks import check_int
from jtrain._src.core.collectives import AxisName, alone, axis_names
from jtrain._src.core.sharding import data_axes_of, restricted
from jtrain._src.microbatch.api import Microbatched, check_budget
from jtrain._src.microbatch.plan import Memory, Request
from jtrain._src.microbatch.run import Devices
from jtrain._src.targets.target import Target

_EVERYWHERE = PartitionSpec()


class Split(NamedTuple):
    """The arguments that choose the cost. `axis` names the devices of the user's own `pmap`."""

    micro_batches: int = 1
    memory: Memory = None
    norm_over: str | int = "batch"
    devices: Devices = Devices()
    axis: tuple[Hashable, ...] = ()
    target: Target | None = None  # For `plan`, which cannot see where traced arguments lie.
    resident: int | None = None  # The bytes that a step keeps on each device, for "auto".

    @property
    def group(self) -> int | None:
        return None if isinstance(self.norm_over, str) else self.norm_over

    @property
    def shows_pieces(self) -> bool:
        return self.norm_over == "micro_batch" and self.micro_batches > 1

    def holding(self, weights: Any) -> "Split":
        return self._replace(devices=self.devices.holding(weights))

    def microbatch(self, fn: Callable[..., Any], results: Any = ()) -> Microbatched[Any, Any]:
        """Cuts the last argument of `fn`. Arrays like `results` count as temporaries too."""
        count = None if self.memory and self.micro_batches == 1 else self.micro_batches
        layout, kinds = self.devices.layout, map(jax.typeof, jax.tree.leaves(results))
        held = sum(x.size * x.dtype.itemsize // layout.ways(layout.parts(x.shape)) for x in kinds)
        request = Request(count, self.memory, self.devices, held, 2**22, self.target, self.resident)
        return Microbatched(fn, None, request)


def checked_split(
    micro_batches: Any = 1,
    memory: Any = None,
    norm_over: Any = None,
    mesh: Any = None,
    data_axes: Any = None,
    axis: AxisName = None,
) -> Split:
    if norm_over is not None and not isinstance(norm_over, str):
        norm_over = check_int("norm_over", norm_over)
    elif norm_over not in (None, "batch", "micro_batch"):
        raise ValueError(
            f"norm_over must be 'batch', 'micro_batch', a group size or None, got {norm_over!r}."
        )
    if norm_over == "micro_batch" and memory is not None:
        raise ValueError(
            "With norm_over='micro_batch' the result depends on the count of pieces, so memory "
            "cannot choose it. Give micro_batches alone, or norm_over='batch' or a group size."
        )
    count = check_int("micro_batches", micro_batches)
    devices = Devices(mesh, data_axes_of(mesh, data_axes))
    return Split(count, check_budget(memory), norm_over or "batch", devices, axis_names(axis))


def located(split: Split, batch: Batch, weights: Any, automatic: bool = False) -> Split:
    """Takes the mesh that the types of a batch or of weights show, unless the split names devices.

    An Auto mesh is left to the compiler, since its arrays may lie anywhere, unless `automatic`
    and it has one axis.
    """
    if split.axis or split.devices.mesh:
        return split
    rows, others = ([jax.typeof(x).sharding for x in jax.tree.leaves(t)] for t in (batch, weights))
    for sharding in (s for s in rows + others if not s.mesh.manual_axes):
        mesh, own = sharding.mesh, sharding in rows
        if any(sharding.spec) or (automatic and own and mesh.axis_types == (AxisType.Auto,)):
            axes = axis_names(next(iter(sharding.spec), None)) if own else ()
            axes = mesh.axis_names if own and len(mesh.axis_names) == 1 else axes
            return split._replace(devices=Devices(mesh, axes)).holding(weights)
    return split


def on_devices(fn: Callable[..., Any], split: Split, *args: Any, specs: Any = _EVERYWHERE) -> Any:
    """Calls `fn(split, *args)` as one device would. `specs`, a prefix of its result, places that.

    The code inside needs no sharding types, and a collective over the mesh finds one member.
    """
    mesh, axes, _ = split.devices
    if mesh is None:
        return fn(split, *args)

    def untyped(*args: Any) -> Any:
        inside = jax.sharding.get_abstract_mesh() if mesh.explicit_axes else mesh
        devices = split.devices._replace(mesh=inside)
        results = alone(lambda: fn(split._replace(devices=devices), *args), axes)
        shardings = jax.tree.map(lambda spec: NamedSharding(inside, spec), specs)
        return jax.lax.with_sharding_constraint(results, shardings)

    if not mesh.explicit_axes:
        return untyped(*args)
    typed = jax.tree.map(lambda spec: restricted(spec, mesh.explicit_axes), specs)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.auto_axes(untyped, out_sharding=typed)(*args)
