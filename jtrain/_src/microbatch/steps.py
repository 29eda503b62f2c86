"""Cuts the gradient of a scan along its steps.

After `grad`, one scan stacks what each step computed, and another reads that backwards. Here the
first keeps only its carry at the start of each block of steps, and each block of the second makes
the rest again. Blocks within blocks take memory that grows with the logarithm of the length.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.extend import core, source_info_util
from jtrain._src.core.jaxprs import hoisted, prune
from jtrain._src.core.text import format_bytes
from jtrain._src.microbatch.discrete import Decisions, holds_floats, untie
from jtrain._src.microbatch.graph import Graph, Op, Value, bodies, flatten, nbytes, scan_layout

# Each level runs the forward scan once more.
_MOST_LEVELS = 5
# A block's length moves by up to this factor to divide the steps, which spares a second loop.
_ROUNDING = 1.5
# For no more steps than these, a second level of blocks would save next to no carries.
_FEW_CARRIES = 7
# JAX moves a mask out of a scan. It moves back if it is so many times as large as its sources,
# and no more than a few values lie between.
_INFLATED, _FEW = 8, 64
# These give the same bits wherever they run.
_COPYING = "iota broadcast_in_dim reshape squeeze transpose select_n convert_element_type"
_EXACT = {*_COPYING.split(), "and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge"}
_EXACT_ON_INTEGERS = {"add", "sub", "mul", "neg", "abs", "max", "min", "div", "rem"}

Step = Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]


class _Pair(NamedTuple):
    """Two scans, and the `residuals` that the first stacks for the second alone."""

    forth: Op
    back: Op
    residuals: tuple[Value, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Rearranged:
    """A function with the lengths of the blocks, from the outermost in, for pairs of its scans."""

    graph: Graph
    blocks: dict[_Pair, tuple[int, ...]]

    def traced(self) -> core.ClosedJaxpr:
        types = (value.aval for value in self.graph.inputs)
        traced = jax.make_jaxpr(functools.partial(_run, self.graph, self.blocks))(*types)
        pure, consts = hoisted(traced)
        # Loops within a step still stack the residuals that are not kept now.
        pruned = core.jaxpr_as_fun(core.ClosedJaxpr(prune(pure), []))
        return jax.make_jaxpr(functools.partial(pruned, *consts))(*traced.in_avals)

    @property
    def described(self) -> tuple[str, ...]:
        return tuple(
            f"{pair.forth.params['length']} steps computed again, in blocks of "
            f"{', then '.join(map(str, sizes))}, with {format_bytes(_carried(pair))} kept for "
            f"each: {pair.forth.described()}"
            for pair, sizes in self.blocks.items()
        )


def rearrangements(jaxpr: Any, sweeps: bool) -> list[Rearranged]:
    """Returns forms of a function with loops that take ever less memory and more work.

    The first computes no step again, and without `sweeps` it is the only one.
    """
    graph = flatten(jaxpr)
    if not any(op.name in ("scan", "while", "cond") for op in graph.ops):
        return []
    pairs = _pairs(graph) if sweeps else []
    levels = (tuple(_blocks(pair, n) for pair in pairs) for n in range(_MOST_LEVELS + 1))
    forms = (zip(pairs, sizes, strict=True) for sizes in dict.fromkeys(levels))
    return [Rearranged(graph, {pair: sizes for pair, sizes in form if sizes}) for form in forms]


def without_residuals(
    graph: Graph, scans: Container[Op], small: float, in_blocks: bool
) -> Rearranged | None:
    """Returns a form in which some scans stack only carries for their gradients, if that saves.

    They stack one for each step, or `in_blocks` about twice the root of that many.
    """
    blocks: dict[_Pair, tuple[int, ...]] = {}
    for pair in _pairs(graph) if scans else ():
        length, stacked = pair.forth.params["length"], nbytes(pair.residuals)
        if stacked <= small or not (pair.forth in scans or pair.back in scans):
            continue
        if in_blocks and length > _FEW_CARRIES:
            blocks[pair] = _near(length, math.sqrt(length)), 1
        elif stacked > 2 * length * _carried(pair):
            blocks[pair] = (1,)
    return Rearranged(graph, blocks) if blocks else None


def irreproducible(graph: Graph, scans: Container[Op], small: float) -> list[Op]:
    """Returns those scans that stack much for a gradient, in steps that cannot be run again."""
    sound = {pair.forth for pair in _pairs(graph)} if scans else set()
    found: dict[Op, None] = {}
    for back in (op for op in graph.ops if op.name == "scan"):
        stacks = [
            x for x in _operands(back)[2] if x.op and x.op.name == "scan" and x.op not in sound
        ]
        for forth in dict.fromkeys(x.op for x in stacks if x.op):
            reverses = forth.params["reverse"] != back.params["reverse"]
            large = nbytes(x for x in stacks if x.op is forth) > small
            if reverses and large and forth in scans and back in scans:
                found |= {forth: None, back: None}
    return list(found)


def _pairs(graph: Graph) -> list[_Pair]:
    users: dict[Value, list[Op | None]] = collections.defaultdict(list)
    for op, values in [*((op, op.inputs) for op in graph.ops), (None, graph.outputs)]:
        for value in values:
            users[value].append(op)
    found: dict[Op, _Pair] = {}
    for back in (op for op in graph.ops if op.name == "scan"):
        fixed, xs = _operands(back)[:-1], _operands(back)[-1]
        own = [x for x in xs if set(users[x]) == {back} and not any(x in part for part in fixed)]
        stacks = [x for x in dict.fromkeys(own) if x.op and x.op.name == "scan" and _is_stack(x)]
        forth = max(stacks, key=lambda x: x.nbytes).op if stacks else None
        taken = forth in found or any(pair.back is forth for pair in found.values())
        if forth and not taken and forth.params["reverse"] != back.params["reverse"]:
            residuals = tuple(x for x in stacks if x.op is forth)
            (body,), (consts, carries) = bodies(forth), scan_layout(forth)
            if not forth.effectful and not decides(body, body.inputs[consts : consts + carries]):
                found[forth] = _Pair(forth, back, residuals)
    return list(found.values())


def _operands(scan: Op) -> tuple[list[Value], list[Value], list[Value]]:
    consts, carries = scan_layout(scan)
    first = consts + carries
    return scan.inputs[:consts], scan.inputs[consts:first], scan.inputs[first:]


def _is_stack(value: Value) -> bool:
    assert value.op
    return value.op.outputs.index(value) >= scan_layout(value.op)[1]


def decides(graph: Graph, drifting: Iterable[Value]) -> bool:
    """Says whether a body decides something that could come out otherwise a second time.

    Its `drifting` inputs can themselves differ in their last bit.
    """
    users: dict[Value, list[Op]] = collections.defaultdict(list)
    for op in graph.ops:
        for value in op.inputs:
            users[value].append(op)
    decisions = Decisions(users, lambda _: 0)
    decisions.drifting.update(filter(holds_floats, drifting))
    for op in graph.ops:
        if any(decides(body, body.inputs) for body in bodies(op)):
            return True
        if not untie(op):
            decisions.watch(op)
        if not decisions.drifting.isdisjoint(op.inputs):  # Here scalars are computed again too.
            decisions.drifting.update(filter(holds_floats, op.outputs))
    return bool(decisions.pinned)


def _carried(pair: _Pair) -> int:
    return sum(value.nbytes for value in _operands(pair.forth)[1])


def _blocks(pair: _Pair, levels: int) -> tuple[int, ...]:
    """Returns the blocks' lengths, from the outermost in, so that each level holds as much.

    An outer level holds a carry for each block, and the innermost the residuals of its steps.
    """
    length = pair.forth.params["length"]
    residuals = sum(value.nbytes for value in pair.residuals) / max(length, 1)
    carries_to_residuals = max(_carried(pair), 1) / max(residuals, 1)
    sizes: list[int] = []
    for left in range(levels if length > 1 else 0, 0, -1):
        innermost = max((length * carries_to_residuals**left) ** (1 / (left + 1)), 1)
        wanted = length / (length / min(innermost, length)) ** (1 / left)
        if 0 < (size := _near(length, wanted)) < length:
            sizes.append(length := size)
    return tuple(sizes)


def _near(length: int, wanted: float) -> int:
    """Returns a block's length near the wanted one, which divides the steps if any near does."""
    near = range(math.ceil(wanted / _ROUNDING), math.floor(wanted * _ROUNDING) + 1)
    dividing = [size for size in near if length % size == 0]
    return min(dividing, key=lambda n: abs(math.log(n / wanted)), default=round(wanted))


def _run(graph: Graph, blocks: dict[_Pair, tuple[int, ...]], *args: Any) -> list[Any]:
    env = dict(zip(graph.inputs, args, strict=True))
    sweeps = {pair: _Sweep(pair, env) for pair in blocks}
    starts: dict[_Pair, Any] = {}
    for op in graph.ops:
        pair = next((pair for pair in sweeps if op in pair[:2]), None)
        if pair is None and op.name == "scan" and any(map(_is_inflated, _operands(op)[0])):
            _, carry, xs = ([_read(env, x) for x in part] for part in _operands(op))
            end, ys = _scan(op, _step(op, env), carry, xs, op.params["length"])
            env.update(zip(op.outputs, end + ys, strict=True))
        elif pair is None:
            results = op.replay(*(_read(env, x) for x in op.inputs))
            env.update(zip(op.outputs, results, strict=True))
        elif op is pair.forth:
            starts[pair] = sweeps[pair].first(blocks[pair][0])
        else:
            sweeps[pair].second(blocks[pair], starts[pair])
    return [_read(env, value) for value in graph.outputs]


def _read(env: dict[Value, Any], value: Value) -> Any:
    return env.get(value, value.constant)


def _scan(op: Op, step: Any, carry: Any, xs: Any, length: int) -> Any:
    with source_info_util.user_context(op.origin):
        return lax.scan(step, carry, xs, length, reverse=op.params["reverse"])


def _step(scan: Op, env: dict[Value, Any]) -> Step:
    """Returns a scan's body. Its inflated constants are made inside, where they can be cut."""
    carries = scan_layout(scan)[1]

    def sunk(value: Value) -> Any:
        op = value.op
        if op is None or not _is_exact(op):
            return _read(env, value)
        return op.replay(*map(sunk, op.inputs))[0]

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        consts = [sunk(x) if _is_inflated(x) else _read(env, x) for x in _operands(scan)[0]]
        results = core.jaxpr_as_fun(scan.params["jaxpr"])(*consts, *carry, *xs)
        return results[:carries], results[carries:]

    return step


def _is_exact(op: Op) -> bool:
    return op.name in _EXACT or (op.name in _EXACT_ON_INTEGERS and not holds_floats(op.outputs[0]))


def _is_inflated(value: Value) -> bool:
    """Says whether a few exact operations make a value from far smaller ones."""
    pending = [value]
    for _ in range(_FEW):
        if not pending:
            return True
        source = pending.pop()
        if source.op and _is_exact(source.op):
            pending += source.op.inputs
        elif source.nbytes * _INFLATED > value.nbytes:
            return False
    return False


class _Sweep:
    """Runs a pair of scans in blocks. It reads and writes the values of `env`."""

    def __init__(self, pair: _Pair, env: dict[Value, Any]) -> None:
        self._forth, self._back, self._residuals = pair
        self._env = env
        self._advance, self._retreat = _step(pair.forth, env), _step(pair.back, env)
        self._stacks = pair.forth.outputs[scan_layout(pair.forth)[1] :]
        self._kept = [x for x in self._stacks if x not in pair.residuals]
        self._others = [x for x in _operands(pair.back)[2] if x not in pair.residuals]

    def first(self, size: int) -> list[Any]:
        """Runs the forward scan, and returns the carries at the starts of its blocks."""
        _, carry, xs = ([_read(self._env, x) for x in part] for part in _operands(self._forth))
        end, ys, starts = self._forward(self._forth.params["length"], size, carry, xs)
        self._env.update(zip(self._forth.outputs[: len(end)] + self._kept, end + ys, strict=True))
        return starts

    def second(self, sizes: Sequence[int], starts: list[Any]) -> None:
        values = _operands(self._back)[1], _operands(self._forth)[2], self._others
        carry, *xs = ([_read(self._env, x) for x in part] for part in values)
        end, ys = self._backward(self._back.params["length"], sizes, starts, carry, xs)
        self._env.update(zip(self._back.outputs, end + ys, strict=True))

    def _forward(self, length: int, size: int, carry: Any, xs: Any) -> tuple[Any, Any, list[Any]]:
        def step(carry: Any, x: Any) -> Any:
            carry, ys = self._advance(carry, x)
            return carry, [y for y, x in zip(ys, self._stacks, strict=True) if x in self._kept]

        def block(size: int, carry: Any, xs: Any) -> Any:
            end, ys = step(carry, xs) if size == 1 else _scan(self._forth, step, carry, xs, size)
            return end, (carry, ys)

        starts, parts = [], {}
        for run in _runs(length, size, self._forth.params["reverse"]):
            turn = functools.partial(block, run.size)
            carry, (start, ys) = _scan(self._forth, turn, carry, run.blocks(xs), run.count)
            starts.append(start)
            parts[run] = ys
        return carry, _joined(parts), starts

    def _backward(self, length: int, sizes: Sequence[int], starts: Any, carry: Any, xs: Any) -> Any:
        def block(size: int, carry: Any, given: Any) -> Any:
            start, (own, others) = given
            if size > 1 and sizes[1:]:
                inner = self._forward(size, sizes[1], start, own)[2]
                return self._backward(size, sizes[1:], inner, carry, (own, others))
            if size == 1:
                return self._retreat(carry, self._rows(self._advance(start, own)[1], others))
            stacks = _scan(self._forth, self._advance, start, own, size)[1]
            return _scan(self._back, self._retreat, carry, self._rows(stacks, others), size)

        parts = {}
        runs = _runs(length, sizes[0], self._forth.params["reverse"])
        for run, start in reversed(list(zip(runs, starts, strict=True))):
            turn = functools.partial(block, run.size)
            carry, parts[run] = _scan(self._back, turn, carry, (start, run.blocks(xs)), run.count)
        return carry, _joined(parts)

    def _rows(self, stacks: list[Any], others: list[Any]) -> list[Any]:
        """Returns what the backward scan reads, in its order."""
        found = dict(zip(self._stacks + self._others, stacks + others, strict=True))
        return [found[x] for x in _operands(self._back)[2]]


class _Run(NamedTuple):
    """`count` blocks of `size` steps, from step `first` on. Blocks of one step have no axis."""

    first: int
    count: int  # type: ignore[assignment]
    size: int

    def blocks(self, xs: Any) -> Any:
        shape = (self.count,) if self.size == 1 else (self.count, self.size)
        last = self.first + self.count * self.size
        return jax.tree.map(lambda x: x[self.first : last].reshape(*shape, *x.shape[1:]), xs)

    def steps(self, ys: list[Any]) -> list[Any]:
        return ys if self.size == 1 else [lax.collapse(y, 0, 2) for y in ys]


def _runs(length: int, size: int, reverse: bool) -> list[_Run]:
    """Returns the full blocks and the rest, in the order of the forward scan."""
    count, rest = divmod(length, size)
    runs = [
        run for run in (_Run(0, count, size), _Run(count * size, 1, rest)) if run.count * run.size
    ]
    return runs[::-1] if reverse else runs


def _joined(parts: dict[_Run, list[Any]]) -> list[Any]:
    ordered = (run.steps(parts[run]) for run in sorted(parts))
    return [jnp.concatenate(pieces) for pieces in zip(*ordered, strict=True)]
