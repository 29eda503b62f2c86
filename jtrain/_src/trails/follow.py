"""Follows the examples of a batch through a function, its loops and its branches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jtrain._src.core.batch import Batch, batch_size, map_rows
from jtrain._src.core.tree import PyTree, structure_of
from jtrain._src.microbatch.cuts import Cut
from jtrain._src.microbatch.graph import Graph, Op, Value, scan_layout
from jtrain._src.trails import lengths
from jtrain._src.trails.lengths import Pair
from jtrain._src.trails.meetings import through
from jtrain._src.trails.trail import Cause, Filling, Leak, Rows, Source, Trail, either, inherited

# Each turn of a fixpoint only takes knowledge away, and carries hand on what they lose.
_TURNS_PER_CARRY = 16


@dataclasses.dataclass(frozen=True)
class Followed:
    """A function of a batch, and the trails of its values.

    Attributes:
        graph: Its operations, on `size` examples.
        size: The batch's length, or 2 for a batch of one, in which no axis shows the examples.
        twins: Its values' counterparts on twice as many, if it was traced on those.
        trails: The trail of each of its values.
        results: Those of its results, as a pytree like them.
        fed_back: The totals that reach the rows again, as the statistics of a batch norm do.
    """

    graph: Graph
    size: int
    twins: dict[Any, Any]
    trails: dict[Value, Trail]
    results: PyTree
    fed_back: frozenset[Op]


def follow(
    fn: Callable[..., Any],
    shared: Sequence[Any],
    batch: Batch,
    *,
    doubled: bool,
    copies: bool = False,
) -> Followed:
    """Follows `fn(*shared, batch)`.

    Args:
        fn: The function.
        shared: Its arguments that do not depend on the batch.
        batch: A batch with a mask. Only its types are read.
        doubled: Whether to trace `fn` on twice the examples too, to see where it reads their count.
        copies: Whether the masked rows are copies of a real example.
    """
    size = max(batch_size(batch), 2)
    traced = _traced(fn, shared, batch, size) if size > batch_size(batch) else None
    if traced is None:
        size, traced = batch_size(batch), jax.make_jaxpr(fn, return_shape=True)(*shared, batch)
    twice = _traced(fn, shared, batch, 2 * size) if doubled else None
    pair = Pair.of(traced[0], twice and twice[0])

    def along(source: Source, filling: Filling) -> Trail:
        return Trail({Cut.along(0, size): Rows(source, filling)}, varies=True)

    data, other = along(Source.DATA, Filling(copies=copies)), Trail(varies=True)
    given = Batch(
        jax.tree.map(lambda leaf: data if leaf.ndim else other, batch.data),
        along(Source.MASK, Filling(False)),  # type: ignore[arg-type]
        jax.tree.map(lambda _: other, batch.keys),
    )
    follower = _Follower(size, doubled)
    trails = follower.run(pair, [Trail() for _ in jax.tree.leaves(shared)] + jax.tree.leaves(given))
    results = structure_of(traced[1]).unflatten(trails[value] for value in pair.graph.outputs)
    return Followed(pair.graph, size, pair.twins, trails, results, frozenset(follower.fed_back))


def _traced(fn: Callable[..., Any], shared: Sequence[Any], batch: Batch, size: int) -> Any:
    """Traces a function on a batch of another size, or returns None if it takes no such."""

    def resized(leaf: jax.Array) -> Any:
        return jax.typeof(leaf).update(shape=(size, *leaf.shape[1:]))

    try:
        return jax.make_jaxpr(fn, return_shape=True)(*shared, map_rows(resized, batch))
    except Exception:  # The call on the batch itself reports any error that is not about its size.
        return None


class _Follower:
    def __init__(self, size: int, doubled: bool) -> None:
        self.size, self._doubled = size, doubled
        self.fed_back: set[Op] = set()
        self._pair = functools.cache(Pair.of)  # A loop's body is followed more than once.

    def run(self, pair: Pair, inputs: Sequence[Trail]) -> dict[Value, Trail]:
        graph, twins, _ = pair
        env = dict(zip(graph.inputs, inputs, strict=True))

        def read(value: Value, user: Op | None) -> Trail:
            if value not in env:
                env[value] = lengths.constant(value, twins.get(value), user, self.size)
            return env[value]

        for op in graph.ops:
            operands = [read(value, op) for value in op.inputs]
            if self._doubled and op not in twins:
                operands = lengths.suspected(op, operands, self.size)
                env.update(zip(op.inputs, operands, strict=True))
            results = self._visit(op, twins.get(op), operands)
            if self._doubled and pair.chunks(op, self.size):
                results = [_parted(op, operands[0], trail) for trail in results]
            for value, trail in zip(op.outputs, results, strict=True):
                trail = lengths.grown(trail, value, twins.get(value), op, self.size)
                env[value] = self._noted(trail)
            if op.effectful and any(trail.varies for trail in operands):
                refs = (value for value in op.inputs if isinstance(value.aval, jax.ref.AbstractRef))
                env.update(dict.fromkeys(refs, _unknown(op, operands, Cause.LOST)))
        for value in graph.outputs:
            read(value, None)
        return env

    def _noted(self, trail: Trail) -> Trail:
        if trail.rows:
            self.fed_back.update(trail.totals)
        return dataclasses.replace(trail, coupled=True) if len(trail.rows) > 1 else trail

    def _visit(self, op: Op, twin: Op | None, operands: list[Trail]) -> list[Trail]:
        def body(name: str, branch: int | None = None) -> Callable[[list[Trail]], list[Trail]]:
            programs: list[Any] = [op.params[name], twin and twin.params[name]]
            pair = self._pair(*(p if p is None or branch is None else p[branch] for p in programs))

            def call(inputs: list[Trail]) -> list[Trail]:
                env = self.run(pair, inputs)
                return [env[value] for value in pair.graph.outputs]

            return call

        match op.name:
            case "remat2" | "jtrain_microbatch":
                return body("jaxpr")(operands)
            case "optimization_barrier":
                return operands
            case "cond":
                # The branches of `platform_dependent` are one function, written for several cards.
                platforms = op.params.get("branches_platforms") or ()
                count = len(op.params["branches"])
                taken = [platforms.index(None)] if None in platforms else range(count)
                options = zip(*(body("branches", i)(operands[1:]) for i in taken), strict=True)
                return [functools.reduce(either, each).under(operands[0]) for each in options]
            case "while":
                return _while(op, body("cond_jaxpr"), body("body_jaxpr"), operands)
            case "scan":
                longer = twin is not None and twin.params["length"] != op.params["length"]
                return _scan(op, body("jaxpr"), operands, longer)
        if not any(math.prod(value.shape) for value in op.outputs):
            return [Trail()] * len(op.outputs)
        return through(op, operands)


_Body = Callable[[list[Trail]], list[Trail]]


def _parted(op: Op, whole: Trail, part: Trail) -> Trail:
    """Rows that are only cut into chunks may never meet."""
    if part.leak is None or part.leak.op is not op:
        return part
    return dataclasses.replace(part, coupled=whole.coupled, leak=Leak(op, Cause.STEPWISE))


def _unknown(op: Op, operands: Sequence[Trail], cause: Cause) -> Trail:
    """Returns the trail of a value that may depend on the batch in any way."""
    trail = inherited(operands)
    return dataclasses.replace(trail, varies=True, leak=trail.leak or Leak(op, cause), coupled=True)


def _fixpoint(op: Op, step: _Body, carry: list[Trail]) -> list[Trail]:
    """Returns a step's results once its carries, which come first, hold for any number of turns."""
    for _ in range(_TURNS_PER_CARRY * len(carry) + 1):
        results = step(carry)
        if (wider := list(map(either, carry, results))) == carry:
            return carry + results[len(carry) :]
        carry = wider
    return [_unknown(op, results, Cause.LOST)] * len(results)


def _while(op: Op, test: _Body, body: _Body, operands: list[Trail]) -> list[Trail]:
    tests, consts = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]

    def step(carry: list[Trail]) -> list[Trail]:
        (going,) = test(operands[:tests] + carry)
        return [_kept_while(going, trail) for trail in body(operands[tests:consts] + carry)]

    return _fixpoint(op, step, operands[consts:])


def _kept_while(going: Trail, trail: Trail) -> Trail:
    """Under `vmap` each row has a condition of its own, which lies along the carries' rows."""
    trail = trail.under(going)
    return either(trail, dataclasses.replace(trail, rows=going.rows)) if going.rows else trail


def _scan(op: Op, body: _Body, operands: list[Trail], longer: bool) -> list[Trail]:
    consts, carries = scan_layout(op)
    start, xs = operands[consts : consts + carries], operands[consts + carries :]
    slices = [trail.shifted(-1) for trail in xs]
    steps = [(cut, rows) for trail in xs for cut, rows in trail.rows.items() if cut.axis == 0]
    if steps or longer:
        # Each step has its own examples, so a carry takes some to the others.
        carried = Trail(varies=True, leak=Leak(op, Cause.STEPWISE))
        start = [either(trail, carried) for trail in start]
    results = _fixpoint(op, lambda carry: body(operands[:consts] + carry + slices), start)
    ys = [trail.shifted(1) for trail in results[carries:]]
    ys = [dataclasses.replace(y, coupled=True) if y.leak and y.leak.op is op else y for y in ys]
    if steps:
        cut, rows = max(steps, key=lambda item: item[1].source)
        stacked = {cut: Rows(rows.source, Filling())}
        ys = [
            dataclasses.replace(y, rows={**y.rows, **stacked}, varies=True, fold=None) for y in ys
        ]
    return results[:carries] + ys
