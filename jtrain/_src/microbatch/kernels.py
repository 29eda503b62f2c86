"""Some nodes as XLA sees them: without views, and with its copies in other layouts and dtypes."""

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from jtrain._src.microbatch.graph import Graph, Op, Value, bodies
from jtrain._src.microbatch.nodes import Kind, Node, Program, Slot, Wait
from jtrain._src.microbatch.rules.cost import CONVOLUTIONS, FUSED, PRODUCTS, VIEWS
from jtrain._src.targets.target import Habits

_REDUCTIONS = ("reduce", "argm")
_IN_PLACE = ("scatter", "dynamic_update_slice", "scan", "while")


class Role(enum.Enum):
    FUSIBLE = enum.auto()  # Can be computed inside the kernels that read it.
    FUSING = enum.auto()  # Is a kernel that can compute its operands.
    PRODUCT = enum.auto()  # Is a kernel that may take the simplest operations in.
    CLOSED = enum.auto()  # Needs its operands in buffers.


@dataclasses.dataclass(eq=False, slots=True)
class Array:
    """A slot's value as XLA may hold it, with `width` times the slot's bytes."""

    slot: Slot
    maker: "Step | None" = None
    width: float = 1
    readers: list["Step"] = dataclasses.field(default_factory=list)
    stored: bool = True

    @property
    def nbytes(self) -> float:
        return self.slot.value.nbytes * self.width


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """An operation of the program, or a copy that XLA adds. It runs at `time` if it is a kernel."""

    name: str
    role: Role
    inputs: list[Array]
    node: Node | None = None
    time: int = 0
    outputs: list[Array] = dataclasses.field(default_factory=list)
    # The buffers that it reads, through all that is fused into it.
    sources: dict[Array, None] = dataclasses.field(default_factory=dict)
    in_place: bool = False  # Whether a result can take the buffer of an operand's last use.
    delays: Sequence[Array] = ()  # The operands whose later readers wait for this step.

    @property
    def is_kernel(self) -> bool:
        return self.role is not Role.FUSIBLE or any(array.stored for array in self.outputs)


def whole(graph: Graph) -> Program:
    """Returns the program, for estimates only, that runs all of a graph whole."""
    slots: dict[Value, Slot] = {}

    def slot(value: Value) -> Slot:
        return slots.get(value) or slots.setdefault(value, Slot(value, None))

    nodes = []
    for op in graph.ops:
        outputs = list(map(slot, op.outputs))
        nodes.append(Node(Kind.WHOLE, list(map(slot, op.inputs)), op.bind, op, (), outputs))
    return Program(list(map(slot, graph.inputs)), nodes, list(map(slot, graph.outputs)))


def programs(node: Node) -> Sequence[Program]:
    """Returns the bodies of a node, whether it runs on a piece or whole."""
    return node.bodies or [whole(body) for body in (bodies(node.op) if node.op else ())]


class Steps:
    """The steps for some nodes.

    Args:
        nodes: What runs, in order.
        results: The slots that leave. A body writes them into its loop's buffers as they are made.
        habits: The compiler's.
        is_body: Whether the nodes are a body. Else the results are `returned` in buffers.
    """

    def __init__(
        self, nodes: Iterable[Node], results: Iterable[Slot], habits: Habits, is_body: bool
    ) -> None:
        self.habits = habits
        self.steps: list[Step] = []
        self._arrays: dict[Slot, Array] = {}
        results = dict.fromkeys(results)
        for node in nodes:
            self._add(node)
            for slot in node.outputs:
                if is_body and slot in results:
                    self._step("write", Role.FUSING, [self._array(slot)])
        self.returned = set() if is_body else set(map(self._array, results))

    def _array(self, slot: Slot) -> Array:
        return self._arrays.get(slot) or self._arrays.setdefault(slot, Array(slot))

    def _step(self, name: str, role: Role, inputs: list[Array], node: Node | None = None) -> Step:
        self.steps.append(step := Step(name, role, inputs, node))
        step.in_place = role is Role.FUSIBLE or name.startswith(_IN_PLACE)
        for array in inputs:
            array.readers.append(step)
        return step

    def _copy(self, name: str, array: Array, width: float) -> Array:
        step = self._step(name, Role.FUSIBLE, [array])
        step.outputs = [Array(array.slot, step, width)]
        return step.outputs[0]

    def _shared_copy(self, name: str, array: Array, width: float) -> Array:
        # What has waited is another value to XLA, with copies of its own.
        since = itertools.takewhile(lambda step: array not in step.delays, array.readers[::-1])
        made = (step.outputs[0] for step in since if step.name == name and not step.node)
        return next(made, None) or self._copy(name, array, width)

    def _add(self, node: Node) -> None:
        op, inputs = node.op, list(map(self._array, node.inputs))
        name = op.name if op else "dynamic_slice" if node.kind is Kind.TAKE else "loop"
        if op and self._is_view(op):
            self._arrays.update(zip(node.outputs, inputs, strict=False))
            return
        if isinstance(node, Wait):
            self._step("wait", Role.CLOSED, inputs).delays = inputs[: len(node.outputs)]
            self._arrays.update(zip(node.outputs, inputs, strict=False))
            return
        if name == "remat2":
            self._inline(node, inputs)
            return
        role = self._role(name, node)
        widened = op is not None and role is not Role.FUSIBLE and self.habits.widens(op.eqn)
        turned = self.habits.transposed(op.eqn) if op and name in PRODUCTS else ()
        # Each matrix product has its own layout, and all convolutions have one.
        turn = self._shared_copy if name in CONVOLUTIONS else self._copy
        for index, array in enumerate(inputs):
            if widened and is_narrow(array.slot):
                array = self._shared_copy("convert", array, 2)
            inputs[index] = turn("transpose", array, array.width) if index in turned else array
        step = self._step(name, role, inputs, node)
        for slot in node.outputs:
            step.outputs.append(array := Array(slot, step, 2 if widened and is_narrow(slot) else 1))
            if len(inputs) in turned:
                array = self._copy("transpose", array, array.width)
            self._arrays[slot] = self._copy("convert", array, 1) if array.width > 1 else array

    def _inline(self, node: Node, inputs: list[Array]) -> None:
        """A checkpoint is its body, behind a barrier."""
        (body,) = programs(node)
        self._step("barrier", Role.CLOSED, inputs)
        self._arrays.update(zip(body.inputs, inputs, strict=True))
        for inner in body.nodes:
            self._add(inner)
        self._arrays.update(zip(node.outputs, map(self._array, body.outputs), strict=True))

    def _is_view(self, op: Op) -> bool:
        if op.name == "broadcast_in_dim":
            return op.inputs[0].size == op.outputs[0].size
        if op.name == "transpose":  # Of a product, it is the product in another order.
            source = op.inputs[0].op
            return len(op.inputs[0].shape) == 2 and bool(source and source.name in PRODUCTS)
        if op.name == "rev":
            return self.habits.folds_reversals
        moved = any(a.on_host != b.on_host for a, b in zip(op.inputs, op.outputs, strict=False))
        return op.name in VIEWS and not moved

    def _role(self, name: str, node: Node) -> Role:
        if name == "random_bits":
            looped = self.habits.loops_random_bits and node.kind is Kind.WHOLE
            return Role.CLOSED if looped else Role.FUSIBLE
        if name in FUSED and name not in VIEWS:
            return Role.FUSIBLE
        if name.startswith(_REDUCTIONS) and self.habits.fuses_reductions:
            return Role.FUSING
        return Role.PRODUCT if name == "dot_general" else Role.CLOSED


def is_narrow(slot: Slot) -> bool:
    value = slot.value
    return (
        bool(value.nbytes)
        and value.dtype.itemsize == 2
        and jnp.issubdtype(value.dtype, jnp.floating)
    )
