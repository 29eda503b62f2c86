"""Runs scans in blocks of steps, so that the stacks between them never exist whole.

A scan keeps only its carry at the start of each block. A later scan that reads its stacks runs it
again from there, one block at a time. Within a block the same is done with smaller blocks.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.extend import core, source_info_util
from jtrain._src.microbatch.graph import Graph, Op, Value, bodies, nbytes, scan_layout
from jtrain._src.microbatch.masks import is_mask, made_anew
from jtrain._src.microbatch.replaying import Replay, read, scan_as

# As the last length of a block, this says that no carry is kept within the one before.
NO_CARRIES = 0


@dataclasses.dataclass(frozen=True)
class Group:
    """Scans of one length, in their order, and the `stacks` that only they make and read."""

    scans: tuple[Op, ...]
    stacks: frozenset[Value]

    @property
    def length(self) -> int:
        return self.scans[0].params["length"]

    @property
    def repeated(self) -> list[Op]:
        return [scan for scan in self.scans if not self.stacks.isdisjoint(scan.outputs)]

    @property
    def carried(self) -> int:
        """The bytes that are kept for each block."""
        return sum(nbytes(operands(scan).carries) for scan in self.repeated)

    def before(self, scan: Op) -> list[Op]:
        """Returns the scans that must run again for one to have its stacks, in their order."""
        needed = {scan}
        for other in reversed(self.scans):
            if other in needed:
                needed.update(x.op for x in self.stacks.intersection(other.inputs) if x.op)
        return [other for other in self.scans if other in needed and other is not scan]


class Operands(NamedTuple):
    consts: list[Value]
    carries: list[Value]
    xs: list[Value]


def operands(scan: Op) -> Operands:
    consts, carries = scan_layout(scan)
    first = consts + carries
    return Operands(scan.inputs[:consts], scan.inputs[consts:first], scan.inputs[first:])


def stacked(scan: Op) -> list[Value]:
    return scan.outputs[scan_layout(scan)[1] :]


def run(graph: Graph, blocks: dict[Group, tuple[int, ...]], *args: Any) -> list[Any]:
    """Runs a function, and each group of scans in blocks of these lengths, the outermost first."""
    env = dict(zip(graph.inputs, args, strict=True))
    sweeps: dict[Op, _Sweep] = {}
    for group, sizes in blocks.items():
        sweeps |= dict.fromkeys(group.scans, _Sweep(group, sizes, env))
    for op in graph.ops:
        if op in sweeps:
            sweeps[op].run(op)
        elif op.name == "scan" and any(map(is_mask, operands(op).consts)):
            _Sweep(Group((op,), frozenset()), (), env).run(op)
        else:
            env.update(zip(op.outputs, op.replay(*(read(env, x) for x in op.inputs)), strict=True))
    return [read(env, value) for value in graph.outputs]


# What some steps read and what they stack: values of the function, and a record for each scan.
Rows = dict[Value | Op, Any]
# For each scan, its carry, or its carries at the starts of the blocks in each `_Run`.
Carries = dict[Op, Any]


class _Sweep:
    """Runs the scans of a group, each in its turn. It reads and writes the values of `env`."""

    def __init__(self, group: Group, sizes: Sequence[int], env: dict[Value, Any]) -> None:
        self._group, self._sizes, self._env = group, sizes, env
        self._starts: Carries = {}
        self._records: Rows = {}
        self._replays: dict[Op, Replay] = {}
        for scan in group.repeated:
            (body,), fixed = bodies(scan), len(operands(scan).consts)
            pairs = list(zip(body.inputs, scan.inputs, strict=True))[fixed:]
            carries = body.inputs[fixed : sum(scan_layout(scan))]
            replay = Replay(body, [*carries, *(own for own, x in pairs if x in group.stacks)])
            if replay.is_needed:
                self._replays[scan] = replay

    def run(self, scan: Op) -> None:
        """Runs a scan for the first time."""
        before, length = self._group.before(scan), self._group.length
        xs = (x for other in [*before, scan] for x in operands(other).xs)
        rows: Rows = {x: read(self._env, x) for x in xs if x not in self._group.stacks}
        rows |= {other: self._records[other] for other in before if other in self._records}
        carry = [read(self._env, x) for x in operands(scan).carries]
        if self._sizes:
            found = self._blocks(scan, length, self._sizes, self._starts, carry, rows)
            end, made, self._starts[scan] = found
        else:
            end, made = self._steps(scan, length, carry, rows)
        if scan in made:
            self._records[scan] = made.pop(scan)
        self._env.update(zip(scan.outputs, end, strict=False))
        self._env.update(made)  # type: ignore[arg-type]

    def _blocks(
        self, scan: Op, length: int, sizes: Sequence[int], starts: Carries, carry: Any, rows: Rows
    ) -> tuple[Any, Rows, dict["_Run", Any]]:
        """Returns a scan's last carry, what it stacks for good, and its carry at each block."""
        before, kept = self._group.before(scan), self._kept(scan, rows)
        runs = _runs(length, sizes[0], scan.params["reverse"])
        # Some steps of an array would be a copy, unless XLA finds them in what `_joined` was given.
        sliced = [key for key in rows if len(runs) == 1 or _is_stacked(key)]

        def block(part: _Run, carry: Any, given: Any) -> Any:
            carries = dict(zip(before, given[0], strict=True)) | {scan: carry}
            own = dict(zip(sliced, given[1], strict=True))
            own |= {key: part.block(x, given[2]) for key, x in rows.items() if key not in own}
            end, made = self._within(scan, part.size, sizes[1:], carries, own)
            return end, (carry, [made[key] for key in kept])

        own_starts, parts = {}, {}
        for part in runs:
            index = None if len(sliced) == len(rows) else jnp.arange(part.count, dtype=np.int32)
            xs = part.blocks([rows[key] for key in sliced])
            given = [starts[other][part] for other in before], xs, index
            turn = functools.partial(block, part)
            carry, (own_starts[part], parts[part]) = scan_as(scan, turn, carry, given, part.count)
        with source_info_util.user_context(scan.origin):
            return carry, dict(zip(kept, _joined(parts), strict=True)), own_starts

    def _within(
        self, scan: Op, length: int, sizes: Sequence[int], carries: Carries, rows: Rows
    ) -> tuple[Any, Rows]:
        """Runs a scan over one block, from the carries that it and those before it had there."""
        before = self._group.before(scan)
        if before and sizes and length > 1:
            if sizes[0] == NO_CARRIES:
                return self._from_the_start(scan, length, carries, rows)
            starts: Carries = {}
            for other in before:
                starts[other] = self._blocks(other, length, sizes, starts, carries[other], rows)[2]
            return self._blocks(scan, length, sizes, starts, carries[scan], rows)[:2]
        for other in [*before, scan]:
            if length == 1:
                end, made = self._step(other, carries[other], rows)
            else:
                end, made = self._steps(other, length, carries[other], rows)
            rows = rows | made
        return end, made

    def _from_the_start(self, scan: Op, length: int, carries: Carries, rows: Rows) -> Any:
        """Runs the second of a pair over one block, and for each step the first up to there."""
        (forth,), kept = self._group.before(scan), self._kept(scan, rows)

        def place(count: Any) -> Any:
            """Turns a count of the first's steps into an index, and back."""
            return length - 1 - count if forth.params["reverse"] else count

        def row(index: Any) -> Rows:
            def take(x: Any) -> Any:
                return lax.dynamic_index_in_dim(x, index, keepdims=False)

            return {key: jax.tree.map(take, value) for key, value in rows.items()}

        def advance(count: Any, carry: Any) -> Any:
            return self._step(forth, carry, row(place(count)))[0]

        def step(carry: Any, index: Any) -> Any:
            reached = lax.fori_loop(np.int32(0), place(index), advance, carries[forth])
            end, made = self._within(scan, 1, (), {forth: reached, scan: carry}, row(index))
            return end, [made[key] for key in kept]

        end, ys = scan_as(scan, step, carries[scan], jnp.arange(length, dtype=np.int32), length)
        return end, dict(zip(kept, ys, strict=True))

    def _kept(self, scan: Op, rows: Rows) -> list[Value | Op]:
        """Says what outlasts a block: the stacks that others read, and a first run's record."""
        records = [scan] if scan in self._replays and scan not in rows else []
        return [*(x for x in stacked(scan) if x not in self._group.stacks), *records]

    def _steps(self, scan: Op, length: int, carry: Any, rows: Rows) -> tuple[Any, Rows]:
        taken = [key for key in dict.fromkeys([*operands(scan).xs, scan]) if key in rows]
        given = list(dict.fromkeys([*stacked(scan), *self._kept(scan, rows)]))

        def step(carry: Any, xs: Any) -> Any:
            end, made = self._step(scan, carry, dict(zip(taken, xs, strict=True)))
            return end, [made[key] for key in given]

        end, ys = scan_as(scan, step, carry, [rows[key] for key in taken], length)
        return end, dict(zip(given, ys, strict=True))

    def _step(self, scan: Op, carry: Any, row: Rows) -> tuple[Any, Rows]:
        """Runs one step. That is its first run unless the `row` has a record of one."""
        consts, _, xs = operands(scan)
        args = [made_anew(x, self._env) if is_mask(x) else read(self._env, x) for x in consts]
        args += [*carry, *(row[x] for x in xs)]
        made: Rows = {}
        if (replay := self._replays.get(scan)) is None:
            results = core.jaxpr_as_fun(scan.params["jaxpr"])(*args)
        elif scan in row:
            results, _ = replay.again(row[scan], *args)
        else:
            results, made[scan] = replay.first(*args)
        made.update(zip(stacked(scan), results[len(carry) :], strict=True))
        return results[: len(carry)], made


class _Run(NamedTuple):
    """`count` blocks of `size` steps, from step `first` on. Blocks of one step have no axis."""

    first: int
    count: int  # type: ignore[assignment]
    size: int

    def blocks(self, xs: Any) -> Any:
        shape = (self.count,) if self.size == 1 else (self.count, self.size)
        last = self.first + self.count * self.size
        return jax.tree.map(lambda x: x[self.first : last].reshape(*shape, *x.shape[1:]), xs)

    def block(self, xs: Any, index: Any) -> Any:
        start = self.first + index * self.size
        rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, self.size), xs)
        return jax.tree.map(lambda x: x[0], rows) if self.size == 1 else rows

    def steps(self, ys: Any) -> Any:
        return ys if self.size == 1 else jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)


def _runs(length: int, size: int, reverse: bool) -> list[_Run]:
    """Returns the full blocks and the rest, in the order of a scan."""
    count, rest = divmod(length, size)
    runs = [_Run(0, count, size), _Run(count * size, 1, rest)]
    return [part for part in (runs[::-1] if reverse else runs) if part.count * part.size]


def _is_stacked(key: Value | Op) -> bool:
    return isinstance(key, Op) or bool(key.op and key.op.name == "scan")


def _joined(parts: dict[_Run, Any]) -> Any:
    ordered = (part.steps(parts[part]) for part in sorted(parts))
    return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *ordered)
