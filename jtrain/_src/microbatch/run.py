"""Runs a schedule: the whole nodes as they were traced, and each loop as a `fori_loop`."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jtrain._src.core.collectives import axis_index, psum
from jtrain._src.core.spaces import host_zero, moved, on_device
from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.cuts import Cut, Fold, Piece, from_blocks, to_blocks, typed_as
from jtrain._src.microbatch.nodes import InPlace, Kind, Node, Slot, Whole, evaluate, read
from jtrain._src.microbatch.schedule import Loop, Schedule
from jtrain._src.microbatch.shards import Layout, Shard, as_spec, block_shape, names_of, scattered


class Devices(NamedTuple):
    """The mesh, if there is one, and its axes over which the rows are shared out.

    `layout` tells of the weights that those axes shard too.
    """

    mesh: Any = None
    axes: tuple[Hashable, ...] = ()
    layout: Layout = Layout()

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def holding(self, weights: Any) -> "Devices":
        """Takes the layout from a pytree of arrays."""
        leaves = jax.tree.leaves(weights) if self.axes else []
        return self._replace(layout=Layout.of(leaves, self.mesh, self.axes))

    def piece(self, count: int) -> Piece:
        return Piece(count, self.size, layout=self.layout)

    def map(self, fn: Callable[..., Any], ins: Any, outs: Any) -> Callable[..., Any]:
        """Runs `fn` on each device's block. The mesh's other axes stay the compiler's.

        It is unchecked, so that model code needs no types: a scan from zeros would fail the check.
        """
        if not self.axes:
            return fn
        mesh = jax.sharding.get_abstract_mesh() if self.mesh.explicit_axes else self.mesh
        return jax.shard_map(
            fn, mesh=mesh, in_specs=ins, out_specs=outs, axis_names=set(self.axes), check_vma=False
        )

    def spec(self, form: Any) -> P:
        return P(*[None] * form.row_axis, self.axes or None) if isinstance(form, Cut) else P()


def run(schedule: Schedule, count: int, devices: Devices, *args: Any) -> list[Any]:
    """Returns the results of a schedule's program."""
    env = dict(zip(schedule.program.inputs, args, strict=True))
    planned = {node: _in_place(node, bodies, count, devices) for node, bodies in schedule.inner}
    filler = jnp.zeros((), np.int32)
    for nodes, loop in zip(schedule.between, [*schedule.loops, None], strict=True):
        evaluate((planned.get(node, node) for node in nodes), Piece(1), env)
        if loop:
            filler = _pass(loop, count, devices, env, filler)
    return read(schedule.program.outputs, env)


def _in_place(node: Node, bodies: Sequence[Schedule], count: int, devices: Devices) -> Node:
    """Returns a loop or a branch of the user's whose bodies follow their schedules."""
    assert isinstance(node.run, InPlace)
    functions = [functools.partial(run, body, count, devices) for body in bodies]
    return dataclasses.replace(node, run=Whole(functools.partial(node.run.around, functions)))


def _pass(loop: Loop, count: int, devices: Devices, env: dict[Slot, Any], filler: Any) -> Any:
    """Runs one loop on each device's block. In `env`, a cut slot stands for its stored blocks."""
    takes = {n.outputs[0]: n.inputs[0] for n in loop.nodes if _reads_blocks(n, devices.size)}
    inputs = (s for n in loop.nodes if not _reads_blocks(n, devices.size) for s in n.inputs)
    whole = list(dict.fromkeys(slot for slot in inputs if slot.form is None))
    cut, results, first = [*takes, *loop.loads], loop.results, devices.piece(count)
    parts = {slot: first.parts(slot.value, slot.form) for slot in [*whole, *results]}

    def spec(slot: Slot) -> P:
        sharded = parts.get(slot)
        return as_spec(sharded, len(slot.value.shape)) if sharded else devices.spec(slot.form)

    def each_device(filler: Any, shared: Sequence[Any], blocks: Sequence[Any]) -> Any:
        piece = dataclasses.replace(first, device=axis_index(devices.axes))
        shared = [Shard(x, parts[s]) if parts[s] else x for x, s in zip(shared, whole, strict=True)]
        given = dict(zip(whole, shared, strict=True)), dict(zip(cut, blocks, strict=True))
        filler, totals = _loop(loop, piece, filler, *given)
        return filler, _across(piece, devices.axes, results, totals) if devices.axes else totals

    def on_mesh(filler: Any, shared: Any, taken: Any, loaded: Any) -> Any:
        blocks = [to_blocks(x, s.cut, devices.size) for x, s in zip(taken, takes, strict=True)]
        *ins, outs = (list(map(spec, slots)) for slots in (whole, cut, results))
        mapped = devices.map(each_device, (P(), *ins), (P(), outs))
        filler, found = mapped(filler, shared, blocks + loaded)
        totals = dict(zip(results, found, strict=True))
        joined = [finished(join.inputs[0], totals[join.inputs[0]]) for join in loop.joins]
        return filler, [totals[slot] for slot in loop.stores] + joined

    outputs = loop.stores + [join.outputs[0] for join in loop.joins]
    specs = [devices.spec(s.form) if s.form else s.value.aval.sharding.spec for s in outputs]
    operands = [read(slots, env) for slots in (whole, takes.values(), loop.loads)]
    filler, found = _untyped(on_mesh, devices, (P(), specs))(filler, *operands)
    env.update(zip(outputs, found, strict=True))
    return filler


def _reads_blocks(node: Node, devices: int) -> bool:
    """Says whether a node takes its piece from the device's block, and not from the whole value.

    The blocks of a window are a padded copy. That pays only if they share out most of the rows.
    """
    if node.kind is not Kind.TAKE:
        return False
    cut = node.outputs[0].cut
    return not cut.windowed or (devices > 1 and not cut.is_sliver(devices))


def _loop(
    loop: Loop, first: Piece, filler: Any, whole: dict[Slot, Any], blocks: dict[Slot, Any]
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the next `filler`, and the blocks or totals of the loop's results.

    XLA makes a buffer as early as it can, so all loops' buffers would exist from the start. Each
    loop therefore hands on a number that XLA cannot foresee, the filler, and the next fills its
    buffers with it. A block that is written over is read one turn ahead, or XLA would copy it.
    """
    nodes = [node for node in loop.nodes if not _reads_blocks(node, first.devices)]
    over = loop.overwritten

    def ahead(piece: Piece, totals: Sequence[Any]) -> list[Any]:
        found = dict(zip(loop.results, totals, strict=True))
        return [piece.take(found[slot], slot.cut) for slot in over]

    def turn(index: Any, carry: Any) -> Any:
        filler, totals, old = carry
        piece = dataclasses.replace(first, index=jnp.asarray(index, np.int32))
        env = whole | {slot: piece.take(block, slot.cut) for slot, block in blocks.items()}
        env.update(zip(over.values(), old, strict=True))
        evaluate(nodes, piece, env)
        env.update({new: piece.spare(env[new], env[old], new.cut) for new, old in over.items()})
        totals = [
            added(piece, s, total, env[s]) for s, total in zip(loop.results, totals, strict=True)
        ]
        following = dataclasses.replace(piece, index=piece.index + 1)
        return filler ^ piece.index, totals, ahead(following, totals)

    start = [blocks.pop(over[s]) if s in over else started(first, s, filler) for s in loop.results]
    return lax.fori_loop(0, first.count, turn, (filler, start, ahead(first, start)))[:2]


def started(piece: Piece, slot: Slot, filler: jax.Array) -> jax.Array:
    """Returns an empty total, or the block that a slot's pieces are written into."""
    form, value = slot.form, slot.value
    if isinstance(form, Cut):
        if value.on_host:
            fill = host_zero(value.dtype)
        else:
            fill = jnp.zeros((), value.dtype) if is_key(value) else filler.astype(value.dtype)
        empty = lax.broadcast(fill, form.unfold(value.shape, piece.block(form)))
    else:
        assert form is not None
        shape = block_shape(value.shape, piece.parts(value, form))
        identity = jnp.asarray(form.identity(form.carrier(value.dtype)))
        empty = lax.full(shape, jnp.where(filler < 0, filler.astype(identity.dtype), identity))
    return typed_as(empty, value.aval)


def added(piece: Piece, slot: Slot, total: jax.Array, x: jax.Array) -> jax.Array:
    if isinstance(slot.form, Cut):
        return piece.put(total, moved(x, slot.value.aval), slot.form)
    assert slot.form is not None
    x = on_device(x)  # Totals are kept on the device, which adds to them.
    (block,) = jax.tree.leaves(scattered(x, piece.parts(slot.value, slot.form)))
    return slot.form.combine(total, block)


def finished(slot: Slot, total: jax.Array) -> jax.Array:
    if isinstance(slot.form, Cut):
        return from_blocks(total, slot.form, slot.value.shape)
    return moved(total.astype(slot.value.dtype), slot.value.aval)


def _across(piece: Piece, axes: tuple[Hashable, ...], slots: list[Slot], totals: Any) -> list[Any]:
    """Combines the devices' totals. All sums that are still to cross do so in one all-reduce."""
    found = dict(zip(slots, totals, strict=True))
    sums = [s for s in slots if s.form is Fold.SUM and s.value.dtype != np.bool_]
    groups = collections.defaultdict(list)
    for slot in sums:
        done = names_of(piece.parts(slot.value, slot.form))
        groups[tuple(axis for axis in axes if axis not in done)].append(slot)
    for rest, group in groups.items():
        found.update(zip(group, psum([found[slot] for slot in group], rest), strict=True))
    for slot in set(slots).difference(sums):
        if isinstance(slot.form, Fold):
            found[slot] = functools.reduce(slot.form.combine, lax.all_gather(found[slot], axes))
    return list(found.values())


def _untyped(fn: Callable[..., Any], devices: Devices, specs: Any) -> Callable[..., Any]:
    """Runs `fn` without the shardings that an Explicit mesh puts into types."""
    if devices.mesh is None or not devices.mesh.explicit_axes:
        return fn

    def automatic(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(devices.mesh.abstract_mesh):
            return jax.sharding.auto_axes(fn, out_sharding=specs)(*args)

    return automatic
