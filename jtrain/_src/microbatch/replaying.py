"""Runs the body of a scan again, with the decisions of its first run and without its effects.

A value that is computed again can differ in its last bit, so the first run records what
`discrete.py` would pin, and later runs read that record. A flag takes one bit in it.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrain._src.core.extend import source_info_util
from jtrain._src.microbatch.discrete import Decisions, holds_floats, untie
from jtrain._src.microbatch.graph import Graph, Op, Value, bodies, scan_layout

# These need not give the same result twice.
_UNREPEATABLE = {"rng_uniform", "pure_callback", "ffi_call"}
_BITS = 8


class Replay:
    """Two ways to run a body, whose `drifting` inputs may differ in their last bit between them."""

    def __init__(self, graph: Graph, drifting: Iterable[Value]) -> None:
        self._graph = graph
        self._scans: dict[Op, Replay] = {}
        self._once: set[Op] = set()
        for op in filter(_is_delicate, graph.ops):
            if op.name == "scan" and all(map(_is_array, op.inputs)):
                (body,) = bodies(op)
                self._scans[op] = Replay(body, body.inputs)
            else:
                self._once.add(op)
        pinned = _pinned(graph, drifting)
        values = [*graph.inputs, *(value for op in graph.ops for value in op.outputs)]
        self._kept = [v for v in values if v in pinned or (v.op in self._once and _is_array(v))]

    @property
    def is_needed(self) -> bool:
        """Says whether a second run differs from the first in any way."""
        return bool(self._kept or self._once or self._scans)

    def first(self, *args: Any) -> tuple[list[Any], Any]:
        """Returns the body's results, and the record."""
        env, inner = dict(zip(self._graph.inputs, args, strict=True)), []
        for op in self._graph.ops:
            operands = [read(env, value) for value in op.inputs]
            if replay := self._scans.get(op):
                results, record = _scanned(
                    op, lambda _, *xs, r=replay: r.first(*xs), None, operands
                )
                inner.append(record)
            else:
                results = op.replay(*operands)
            env.update(zip(op.outputs, results, strict=True))
        own = [_packed(env[value]) for value in self._kept]
        return [read(env, value) for value in self._graph.outputs], (own, inner)

    def again(self, record: Any, *args: Any) -> tuple[list[Any], None]:
        """Returns the body's results."""
        own, inner = record[0], iter(record[1])
        known = dict(zip(self._kept, map(_unpacked, own, self._kept), strict=True))
        env = dict(zip(self._graph.inputs, args, strict=True)) | known
        for op in (op for op in self._graph.ops if op not in self._once):
            operands = [read(env, value) for value in op.inputs]
            if replay := self._scans.get(op):
                results, _ = _scanned(op, replay.again, next(inner), operands)
            else:
                results = op.replay(*operands)
            env.update((v, x) for v, x in zip(op.outputs, results, strict=True) if v not in known)
        return [read(env, value) for value in self._graph.outputs], None


def read(env: dict[Value, Any], value: Value) -> Any:
    return env.get(value, value.constant)


def scan_as(op: Op, step: Any, carry: Any, xs: Any, length: int) -> Any:
    """Makes a scan in the direction of another, and at its source line."""
    with source_info_util.user_context(op.origin):
        return lax.scan(step, carry, xs, length, reverse=op.params["reverse"])


def runs_once(op: Op) -> bool:
    """Says whether an operation, or one inside it, acts or may give other results each time."""
    inner = (inner for body in bodies(op) for inner in body.ops)
    own = (
        op.effectful or op.name in _UNREPEATABLE or not all(map(_is_array, op.inputs + op.outputs))
    )
    return own or any(map(runs_once, inner))


def decides_inside(op: Op) -> bool:
    """Says whether an operation's bodies decide something that may come out otherwise next time."""
    return any(_pinned(b, b.inputs) or any(map(decides_inside, b.ops)) for b in bodies(op))


def _is_delicate(op: Op) -> bool:
    return runs_once(op) or decides_inside(op)


def _is_array(value: Value) -> bool:
    return isinstance(value.aval, jax.core.ShapedArray)


def _pinned(graph: Graph, drifting: Iterable[Value]) -> set[Value]:
    users: dict[Value, list[Op]] = collections.defaultdict(list)
    for op in graph.ops:
        for value in op.inputs:
            users[value].append(op)
    decisions = Decisions(users, lambda _: 0)
    decisions.drifting.update(filter(holds_floats, drifting))
    for op in graph.ops:
        if not untie(op):
            decisions.watch(op)
        if not decisions.drifting.isdisjoint(op.inputs):  # Here scalars are computed again too.
            decisions.drifting.update(filter(holds_floats, op.outputs))
    return decisions.pinned


def _scanned(op: Op, body: Callable[..., Any], records: Any, args: list[Any]) -> Any:
    """Runs a scan whose body takes a record first, and returns one beside its results."""
    consts, carries = scan_layout(op)

    def step(carry: list[Any], given: Any) -> Any:
        results, record = body(given[0], *args[:consts], *carry, *given[1])
        return results[:carries], (results[carries:], record)

    start, xs = args[consts : consts + carries], args[consts + carries :]
    end, (ys, made) = scan_as(op, step, start, (records, xs), op.params["length"])
    return end + ys, made


def _is_packed(x: Any) -> bool:
    return x.dtype == np.bool_ and bool(x.shape) and x.shape[-1] >= _BITS


def _packed(x: Any) -> Any:
    return jnp.packbits(x, axis=-1) if _is_packed(x) else x


def _unpacked(x: Any, value: Value) -> Any:
    return jnp.unpackbits(x, -1, value.shape[-1]).astype(bool) if _is_packed(value) else x
