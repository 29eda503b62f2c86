"""How a batch is cut over micro-batches and devices, and running a function that way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jtrain._src.core.batch import Batch
from jtrain._src.core.checks import check_int
from jtrain._src.core.collectives import AxisName, alone, axis_names
from jtrain._src.core.sharding import data_axes_of, first_sharding, restricted
from jtrain._src.microbatch.api import Microbatched, check_budget
from jtrain._src.microbatch.plan import Request
from jtrain._src.microbatch.run import Devices
from jtrain._src.nn.scope import Scope

_EVERYWHERE = PartitionSpec()
# Bytes that pieces fail to save are worth no warning below this.
_QUIET = 2**22


class Split(NamedTuple):
    """The arguments that say how a batch is cut.

    Attributes:
      request: what they ask of `microbatch`. It changes the cost, and no result.
      scope: what they ask of the layers, and the devices of the user's own `pmap`.
    """

    request: Request = Request(1, None, Devices(), quiet=_QUIET)
    scope: Scope = Scope()

    @property
    def devices(self) -> Devices:
        return self.request.devices

    @property
    def micro_batches(self) -> int:
        """The count that was given, which is one where a budget chooses it."""
        return self.request.micro_batches or 1

    def asking(self, **fields: Any) -> "Split":
        return self._replace(request=self.request._replace(**fields))

    def holding(self, weights: Any) -> "Split":
        return self.asking(devices=self.devices.holding(weights))

    def microbatch(self, fn: Callable[..., Any], results: Any = ()) -> Microbatched[Any, Any]:
        """Cuts the last argument of `fn`. Arrays like `results` count as temporaries too."""
        layout, kinds = self.devices.layout, map(jax.typeof, jax.tree.leaves(results))
        held = sum(x.size * x.dtype.itemsize // layout.ways(layout.parts(x.shape)) for x in kinds)
        return Microbatched(fn, None, self.request._replace(held=held))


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
    count, memory = check_int("micro_batches", micro_batches), check_budget(memory)
    devices = Devices(mesh, data_axes_of(mesh, data_axes))
    request = Request(None if memory and count == 1 else count, memory, devices, quiet=_QUIET)
    group = norm_over if isinstance(norm_over, int) else None
    partial = norm_over == "micro_batch" and count > 1
    return Split(request, Scope(group=group, axis=axis_names(axis), partial=partial))


def located(split: Split, batch: Batch, weights: Any, automatic: bool = False) -> Split:
    """Takes the mesh that the types of a batch or of weights show, unless the split names devices.

    An Auto mesh is left to the compiler, since its arrays may lie anywhere, unless `automatic`
    and it has one axis.
    """

    def sharded(own: NamedSharding) -> bool:
        return any(own.spec) and not own.mesh.manual_axes

    def shares_rows(own: NamedSharding) -> bool:
        return sharded(own) or (automatic and own.mesh.axis_types == (AxisType.Auto,))

    rows = first_sharding(batch, shares_rows)
    found = rows or first_sharding(weights, sharded)
    if split.scope.axis or split.devices.mesh or not found:
        return split
    names = found.mesh.axis_names
    axes = () if not rows else names if len(names) == 1 else axis_names(*rows.spec[:1])
    return split.asking(devices=Devices(found.mesh, axes)).holding(weights)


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
        results = alone(lambda: fn(split.asking(devices=devices), *args), axes)
        shardings = jax.tree.map(lambda spec: NamedSharding(inside, spec), specs)
        return jax.lax.with_sharding_constraint(results, shardings)

    if not mesh.explicit_axes:
        return untyped(*args)
    typed = jax.tree.map(lambda spec: restricted(spec, mesh.explicit_axes), specs)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.auto_axes(untyped, out_sharding=typed)(*args)
