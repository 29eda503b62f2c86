"""Turns what a function does with a scan's stacked outputs into scans over the same steps.

A loss on a whole trajectory holds that trajectory, and its cotangent. Cut into single steps, each
of its passes is a scan that reads the first one's stacks, and `sweeps.py` can do without those.
"""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.extend import core, source_info_util
from jtrain._src.microbatch.cuts import Cut, Piece
from jtrain._src.microbatch.graph import Graph, Op, Value, flatten, nbytes
from jtrain._src.microbatch.nodes import Kind, Node, Program, Slot, Whole, evaluate, read
from jtrain._src.microbatch.partition import Partition, Settings
from jtrain._src.microbatch.run import added, finished, started
from jtrain._src.microbatch.schedule import Loop, Schedule, Scheduler
from jtrain._src.microbatch.steps import public_stacks
from jtrain._src.microbatch.sweeps import operands

# Operations stay whole while they make less than this share of the largest stack.
_SMALL = 1 / 64


def step_by_step(graph: Graph, largest: Value) -> core.ClosedJaxpr | None:
    """Returns the function with scans for the readers of a stack, if less then stays whole."""
    stacks = public_stacks(graph)
    program = _partitioned(graph, stacks, largest)
    cut = (node for node in program.nodes if node.kind is not Kind.WHOLE)
    # The steps will be computed again, and an element could then miss the maximum that it gave.
    if any(slot.value in program.pinned for node in cut for slot in node.inputs + node.outputs):
        return None
    run = functools.partial(_run, Scheduler(program).schedule(0), largest.shape[0])
    traced = jax.make_jaxpr(run)(*(value.aval for value in graph.inputs))
    return traced if nbytes(public_stacks(flatten(traced))) < nbytes(stacks) else None


def _partitioned(graph: Graph, stacks: Collection[Value], largest: Value) -> Program:
    length = largest.shape[0]
    steps = Cut.along(0, length)

    def scan(parts: Partition, op: Op) -> bool:
        """Runs a scan whole, between a join of what it reads and a cut of what it stacks."""
        if op.name != "scan" or op.params["length"] != length:
            return False
        consts, carries, xs = operands(op)
        inputs = [*(parts.get(value, None) for value in consts + carries), *map(by_step, xs)]
        results = [Value(value.aval) if value in stacks else value for value in op.outputs]
        node = parts.add(
            Node(Kind.WHOLE, inputs, Whole(op.replay), op), results, [None] * len(results)
        )
        for value, slot in zip(op.outputs, node.outputs, strict=True):
            if value in stacks:
                parts.add(Node(Kind.TAKE, [slot], lambda *_: ()), [value], [steps])
                parts.decisions.drifting.add(value)
        return True

    def by_step(value: Value) -> Slot:
        if value.nbytes <= small or not (value.op and (value in stacks or parts.factors(value.op))):
            return parts.get(value, None)
        join = Node(Kind.JOIN, [parts.get(value, steps)], lambda *_: ())
        return parts.add(join, [value], [None]).outputs[0]

    small = largest.nbytes * _SMALL
    parts = Partition(Settings(small, (length,), length, scan, []))
    inputs = [parts.hint(value, None) for value in graph.inputs]
    return parts.program(inputs, [parts.get(value, None) for value in parts.splice(graph)])


def _run(schedule: Schedule, length: int, *args: Any) -> list[Any]:
    env = dict(zip(schedule.program.inputs, args, strict=True))
    for nodes, loop in zip(schedule.between, [*schedule.loops, None], strict=True):
        evaluate(nodes, Piece(1), env)
        if loop:
            _scan(loop, length, env)
    return read(schedule.program.outputs, env)


def _scan(loop: Loop, length: int, env: dict[Slot, Any]) -> None:
    """Runs one pass. What is cut by steps enters and leaves as a stack, and the rest is carried."""
    steps, first = Cut.along(0, length), Piece(length)
    takes = [n for n in loop.nodes if n.kind is Kind.TAKE and n.outputs[0].form == steps]
    stacking = [join for join in loop.joins if join.inputs[0].form == steps]
    carrying = [join for join in loop.joins if join not in stacking]
    nodes = [node for node in loop.nodes if node not in takes]
    carried = [join.inputs[0] for join in carrying]

    def step(totals: list[Any], given: Any) -> Any:
        index, rows, loaded = given
        piece, own = Piece(length, index=index), dict(zip(loop.loads, loaded, strict=True))
        own = env | own | {take.outputs[0]: x[None] for take, x in zip(takes, rows, strict=True)}
        evaluate(nodes, piece, own)
        totals = [added(piece, s, total, own[s]) for s, total in zip(carried, totals, strict=True)]
        return totals, [own[join.inputs[0]][0] for join in stacking] + read(loop.stores, own)

    given = jnp.arange(length, dtype=np.int32), read((take.inputs[0] for take in takes), env)
    start = [started(first, slot, jnp.zeros((), np.int32)) for slot in carried]
    with source_info_util.user_context(next((n.op.origin for n in nodes if n.op), None)):
        totals, stacks = lax.scan(step, start, (*given, read(loop.loads, env)))
    made = [*(join.outputs[0] for join in carrying + stacking), *loop.stores]
    env.update(zip(made, [*map(finished, carried, totals), *stacks], strict=True))
