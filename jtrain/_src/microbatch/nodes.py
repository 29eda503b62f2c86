"""A partitioned function: each operation runs whole or on a piece, and joins lead between them."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jtrain._src.core.extend import source_info_util
from jtrain._src.core.spaces import moved, on_device
from jtrain._src.microbatch.cuts import Cut, Form, Piece
from jtrain._src.microbatch.graph import PLACING, Op, Value
from jtrain._src.microbatch.rules.factor import Run
from jtrain._src.microbatch.shards import Shard, gathered


class Kind(enum.Enum):
    WHOLE = enum.auto()  # Runs once, between the loops.
    PIECE = enum.auto()  # Runs for each piece.
    TAKE = enum.auto()  # Reads a piece of a whole value.
    JOIN = enum.auto()  # Stacks or folds the pieces into a whole value, when the loop has ended.


@dataclasses.dataclass(eq=False, repr=False)
class Slot:
    """A value in one form.

    Attributes:
        value: The value of the whole function.
        form: How it is cut or folded, or None if it is whole.
        node: What computes it, or None for an input or a constant.
        level: How many loops must have ended before it can be computed.
    """

    value: Value
    form: Form
    node: "Node | None" = None
    level: int = 0

    @property
    def cut(self) -> Cut:
        assert isinstance(self.form, Cut)
        return self.form


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One step. `run(piece, *inputs)` gives its outputs, and `bodies` are the programs it calls."""

    kind: Kind
    inputs: list[Slot]
    run: Run
    op: Op | None = None
    bodies: Sequence["Program"] = ()
    outputs: list[Slot] = dataclasses.field(default_factory=list)

    @property
    def effectful(self) -> bool:
        return self.op is not None and self.op.effectful

    @property
    def takes_shards(self) -> bool:
        """Says whether it gathers sharded weights by itself, each when it is needed."""
        return bool(self.bodies)

    @property
    def programs(self) -> Sequence["Program"]:
        """The bodies that have loops over pieces of their own."""
        return self.run.programs if isinstance(self.run, InPlace) else ()


@dataclasses.dataclass(frozen=True, eq=False)
class Whole:
    """The `run` of a node that takes no notice of pieces."""

    fn: Callable[..., Sequence[Any]]

    def __call__(self, piece: Piece, *args: Any) -> Sequence[Any]:
        return self.fn(*args)


@dataclasses.dataclass(frozen=True, eq=False)
class InPlace(Whole):
    """The `run` of a loop or a branch that runs once, with loops over pieces in its bodies.

    Without schedules for those, it can still run as it was traced.

    Attributes:
        programs: The bodies, from whole inputs to whole results.
        around: Runs the operation, given a function for each body and then the operands.
    """

    programs: Sequence["Program"]
    around: Callable[..., Sequence[Any]]


class Wait(Node):
    """Hands on its first operands, one for each result, once the others have been computed."""


@dataclasses.dataclass
class Program:
    """Nodes in an order in which they can run.

    Attributes:
        pinned: The values that may be computed only once.
        eager: Those of them that must be computed in the first loop that can.
        uncut: The large operations that a cut reached and could not pass.
        recomputed: Describes the scans whose steps are computed again.
    """

    inputs: list[Slot]
    nodes: list[Node]
    outputs: list[Slot]
    pinned: set[Value] = dataclasses.field(default_factory=set)
    eager: set[Value] = dataclasses.field(default_factory=set)
    uncut: list[Op] = dataclasses.field(default_factory=list)
    recomputed: tuple[str, ...] = ()

    def every_node(self) -> Iterator[Node]:
        """Yields the nodes, and those of the bodies that are planned in place."""
        for node in self.nodes:
            yield node
            for body in node.programs:
                yield from body.every_node()

    def __call__(self, piece: Piece, *args: Any) -> list[Any]:
        """Runs a program without joins on one piece."""
        env = dict(zip(self.inputs, args, strict=True))
        evaluate(self.nodes, piece, env)
        return read(self.outputs, env)


def read(slots: Iterable[Slot], env: dict[Slot, Any]) -> list[Any]:
    return [
        env[slot] if slot.value.constant is None or slot.node else slot.value.constant
        for slot in slots
    ]


def evaluate(nodes: Iterable[Node], piece: Piece, env: dict[Slot, Any]) -> None:
    for node in nodes:
        run = _run_on_device if _computes_on_host(node) else _run
        # A loop that is made anew here keeps the user's line, for a plan of this piece to name.
        with source_info_util.user_context(node.op.origin if node.op else None):
            env.update(zip(node.outputs, run(node, piece, read(node.inputs, env)), strict=True))


def _computes_on_host(node: Node) -> bool:
    """Says whether a rule would mix a value in the host's memory with its masks and indices."""
    if node.kind is Kind.WHOLE or node.bodies or (node.op and node.op.name in PLACING.split()):
        return False
    return any(slot.value.on_host for slot in node.inputs + node.outputs)


def _run_on_device(node: Node, piece: Piece, args: list[Any]) -> Sequence[Any]:
    results = _run(node, piece, on_device(args))
    return [
        jax.tree.map(functools.partial(moved, aval=slot.value.aval), result)
        for result, slot in zip(results, node.outputs, strict=True)
    ]


def _run(node: Node, piece: Piece, args: list[Any]) -> Sequence[Any]:
    """Runs a node. Shards stay shards in a body, and in a sum of nothing else."""
    if node.takes_shards or not any(isinstance(x, Shard) for x in args):
        return node.run(piece, *args)
    alike = len({jax.tree.structure(x) for x in args}) == 1
    if alike and node.op and node.op.name in ("add_any", "copy"):
        return [jax.tree.map(lambda *blocks: sum(blocks[1:], blocks[0]), *args)]
    cut = (x for x, slot in zip(args, node.inputs, strict=True) if isinstance(slot.form, Cut))
    rows = next(cut, None) if piece.layout.waits else None
    return node.run(piece, *(gathered(x, rows) for x in args))
