"""The stretches of a schedule as functions, so that each can be planned in its turn.

A stretch is the body of a loop over pieces, the whole operations between two such loops, or the
body of one of the user's loops. It is traced once to be planned, and again where it runs, since
only there does it have its mesh and its types. Equal traces share their plan.
"""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jtrain._src.core.extend import core
from jtrain._src.microbatch.cuts import Fold, Piece
from jtrain._src.microbatch.nodes import Kind, Node, Slot, evaluate, read
from jtrain._src.microbatch.search import Choice
from jtrain._src.microbatch.shards import Shard, block_shape, scattered, tied

# Runs a closed jaxpr on arguments, in the memory that its stretch was given.
Planned = Callable[..., list[Any]]
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


@dataclasses.dataclass(eq=False, repr=False)
class Replanned(Node):
    """A node that stands for the `nodes` of a stretch, and the `choices` that were made for it."""

    choices: Sequence[Choice] = ()
    nodes: Sequence[Node] = ()

    @property
    def takes_shards(self) -> bool:
        return True


class Stretch(NamedTuple):
    """Nodes that run together, on a piece or whole, with the slots that enter and leave."""

    kind: Kind
    nodes: list[Node]
    inputs: list[Slot]
    outputs: list[Slot]

    @classmethod
    def of(cls, kind: Kind, nodes: list[Node], wanted: Container[Slot]) -> "Stretch":
        """Makes a stretch that delivers those of the `wanted` slots that its nodes make."""
        made = dict.fromkeys(slot for node in nodes for slot in node.outputs)
        given = (slot for node in nodes for slot in node.inputs if slot not in made)
        inputs = [slot for slot in dict.fromkeys(given) if slot.node or slot.value.constant is None]
        return cls(kind, nodes, inputs, [slot for slot in made if slot in wanted])

    @property
    def is_pure(self) -> bool:
        """Says whether only arrays enter and leave, and no ref or token."""
        slots = self.inputs + self.outputs
        return all(isinstance(slot.value.aval, jax.core.ShapedArray) for slot in slots)

    @property
    def has_bodies(self) -> bool:
        """Says whether it is one loop or branch of the user's, which keeps its place."""
        return self.kind is Kind.WHOLE and len(self.nodes) == 1 and is_control(self.nodes[0])

    def programs(self, piece: Piece) -> list[Any]:
        """Returns the functions to plan."""
        if self.has_bodies:
            op: Any = self.nodes[0].op
            return list(jax.tree.leaves(op.params[_BODIES[op.name]]))
        place = jax.ShapeDtypeStruct((), np.int32)
        whole = self.kind is Kind.WHOLE
        types = [slot.value.aval if whole else _type(slot, piece) for slot in self.inputs]
        return [self._trace(Piece(1) if whole else piece, place, place, *types)[0]]

    def node(self, planned: Planned, choices: Sequence[Choice]) -> Replanned:
        """Returns the node that runs the stretch as it is planned."""

        def run(piece: Piece, *args: Any) -> list[Any]:
            args = (*(jnp.asarray(x, np.int32) for x in (piece.index, piece.device)), *args)
            program, structure = self._trace(piece, *args)
            return structure.unflatten(planned(program, *jax.tree.leaves(_each_turn(args))))

        def in_place(piece: Piece, *args: Any) -> list[Any]:
            def replanned(body: Any) -> Any:
                return jax.make_jaxpr(lambda *xs: planned(body, *xs))(*body.in_avals)

            name = _BODIES[op.name]
            return op.bind(*args, **{name: jax.tree.map(replanned, op.params[name])})

        if self.has_bodies:
            (own,) = self.nodes
            op: Any = own.op
            return Replanned(self.kind, own.inputs, in_place, op, (), own.outputs, choices)
        return Replanned(self.kind, self.inputs, run, None, (), self.outputs, choices, self.nodes)

    def _trace(self, piece: Piece, *args: Any) -> tuple[core.ClosedJaxpr, Any]:
        """Sharded weights and their gradients cross devices inside, where the plan says when."""

        def fn(index: Any, device: Any, *operands: Any) -> list[Any]:
            env = dict(zip(self.inputs, operands, strict=True))
            layout = dataclasses.replace(piece.layout, waits=False)
            evaluate(self.nodes, Piece(piece.count, piece.devices, index, device, layout), env)
            pairs = zip(self.outputs, read(self.outputs, env), strict=True)
            return [scattered(x, piece.parts(slot.value, slot.form)) for slot, x in pairs]

        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return program, jax.tree.structure(shapes)


def _each_turn(args: Sequence[Any]) -> list[Any]:
    """Ties shards to the first argument, the piece's index, or all would be gathered up front."""
    return [tied(x, args[0]) if isinstance(x, Shard) else x for x in args]


def is_control(node: Node) -> bool:
    op = node.op
    return op is not None and op.name in _BODIES and not op.params.get("branches_platforms")


def _type(slot: Slot, piece: Piece) -> Any:
    """Returns the type of what a piece holds of a slot."""
    aval, form = slot.value.aval, slot.form
    dtype = form.carrier(aval.dtype) if isinstance(form, Fold) else aval.dtype
    sharding = aval.sharding.update(spec=PartitionSpec(*[None] * aval.ndim))
    whole = aval.update(shape=piece.shape(aval.shape, form), dtype=dtype, sharding=sharding)
    if form is None and (parts := piece.parts(slot.value, form)):
        return Shard(whole.update(shape=block_shape(aval.shape, parts)), parts)
    return whole
