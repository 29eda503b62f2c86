"""A traced function as one flat list of operations, with its calls inlined."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jtrain._src.core.extend import core, source_info_util
from jtrain._src.core.spaces import is_host, moved
from jtrain._src.cpu.products import in_own_layout

# These say where an array lies, which the loop over pieces decides for itself.
PLACING = "sharding_constraint reshard layout_constraint relayout device_put"
WITH_BODIES = {
    "scan",
    "while",
    "cond",
    "remat2",
    "shard_map",
    "jtrain_microbatch",
    "jtrain_separable",
}
_LIBRARIES = str(Path(jax.__file__).parents[1]) + os.sep, str(Path(__file__).parents[2]) + os.sep
_PLACEMENTS = ("sharding", "out_sharding")


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array of the whole function: an input, a constant or the result of an operation."""

    aval: Any
    op: "Op | None" = None
    constant: Any = None

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes of an array, and zero for tokens, refs and tangents of integers."""
        return self.size * self.dtype.itemsize if isinstance(self.aval, jax.core.ShapedArray) else 0

    @property
    def on_host(self) -> bool:
        return is_host(self.aval)

    def __repr__(self) -> str:
        return f"{getattr(self.aval, 'dtype', 'token')}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    """One equation, applied to values. `origin` is its traceback, and `callers` its calls'."""

    eqn: core.JaxprEqn
    inputs: list[Value]
    origin: Any
    callers: tuple[Any, ...] = ()
    outputs: list[Value] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.name: str = self.eqn.primitive.name
        self.params: dict[str, Any] = self.eqn.params
        self.outputs = [Value(var.aval, self) for var in self.eqn.outvars]
        self.effectful = any(kind != "NamedAxisEffect" for kind in effect_kinds(self.eqn))

    @functools.cached_property
    def partitionable(self) -> bool:
        """Says whether threefry hashed each element's position when this was traced."""
        with self.eqn.ctx.manager:
            return bool(jax.config.jax_threefry_partitionable)

    def replay(self, *args: Any) -> list[Any]:
        """Runs the operation as it was traced."""
        with self.eqn.ctx.manager:
            return self._bind(args, self.params)

    def bind(self, *args: Any, **changes: Any) -> list[Any]:
        """Runs the operation on one device's piece, where shardings have no meaning."""
        if self.name in PLACING.split():
            return [moved(x, value.aval) for x, value in zip(args, self.outputs, strict=True)]
        unplaced = {name: None for name in _PLACEMENTS if name in self.params}
        with jax.threefry_partitionable(self.partitionable):
            results = self._bind(args, self.params | unplaced | changes)
        return [in_own_layout(results[0], args)] if self.name == "dot_general" else results

    def _bind(self, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        primitive = self.eqn.primitive
        with source_info_util.user_context(self.origin):
            results = primitive.bind(*args, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]

    def __repr__(self) -> str:
        return self.described(str)

    def described(self, file: Callable[[str], str] = os.path.basename) -> str:
        """Names the operation, its largest array and its source line. `file` shortens the path."""
        # Inside a library's jitted function, no line is the user's.
        frames = [frame for at in (self.origin, *self.callers) if at for frame in at.frames]
        own = (f for f in frames if not f.file_name.startswith(_LIBRARIES))
        places = (f"{file(f.file_name)}:{f.line_num} ({f.function_name})" for f in own)
        line = next(places, None) or file(source_info_util.summarize(self.eqn.source_info))
        largest = max(self.inputs + self.outputs, key=lambda value: value.nbytes, default="")
        return f"{self.name} of {largest}" + f" at {line}" * bool(line)


@dataclasses.dataclass
class Graph:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]


def nbytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)


def effect_kinds(traced: Any) -> set[str]:
    """Names the effects of an equation or a jaxpr. Their classes are not public."""
    return {type(effect).__name__ for effect in traced.effects}


def flatten(
    program: Any, inputs: Sequence[Value] | None = None, origin: Any = None, *, merge: bool = True
) -> Graph:
    """Returns the graph of a jaxpr, without calls, repeated operations or dead ones.

    Args:
        program: An open or a closed jaxpr.
        inputs: The values to apply it to. By default they are new.
        origin: The traceback for all of its operations. By default each keeps its own.
        merge: Whether equal numbers and repeated operations become one.
    """
    if inputs is None:
        inputs = [Value(var.aval) for var in getattr(program, "jaxpr", program).invars]
    ops: dict[Any, Op] = {}
    literals: dict[Any, Value] = {}

    def inline(program: Any, inputs: Sequence[Value], callers: Any = ()) -> list[Value]:
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        env = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            env[var] = Value(var.aval, constant=const)

        def read(var: Any) -> Value:
            if not isinstance(var, core.Literal):
                return env[var]
            aval: Any = var.aval
            number = np.asarray(var.val, aval.dtype)  # Without the mesh in its type.
            value = Value(aval, None, number)
            return literals.setdefault((aval, number.tobytes()), value) if merge else value

        for eqn in jaxpr.eqns:
            operands = [read(var) for var in eqn.invars]
            if call := _callee(eqn, operands):
                results = inline(*call, (eqn.source_info.traceback, *callers))
            elif source := _passed_through(eqn, operands) or _transposed_back(eqn, operands):
                results = [source]
            else:
                op = Op(*_untransposed(eqn, operands), origin or eqn.source_info.traceback, callers)
                results = ops.setdefault(_identity(op) if merge else op, op).outputs
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    outputs = inline(program, inputs)
    return Graph(list(inputs), alive(ops.values(), outputs), outputs)


def bodies(op: Op) -> list[Graph]:
    """Returns the graphs inside a loop, a branch, a checkpoint, a `shard_map` or a `microbatch`."""
    if op.name not in WITH_BODIES:
        return []
    params = [*op.params.values(), *op.params.get("branches", ())]
    return [flatten(p) for p in params if isinstance(p, core.Jaxpr | core.ClosedJaxpr)]


def trace(fn: Callable[..., Any], inputs: Sequence[Value], origin: Any) -> Graph:
    """Returns the graph of a function, applied to values."""
    return flatten(jax.make_jaxpr(fn)(*(value.aval for value in inputs)), inputs, origin)


def alive(steps: Iterable[Any], outputs: Iterable[Any]) -> list[Any]:
    """Keeps the steps that the outputs or an effect depend on, in their order."""
    needed, kept = set(outputs), []
    for step in reversed(list(steps)):
        if step.effectful or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def scan_layout(op: Op) -> tuple[int, int]:
    """Returns how many constants and carries a scan has."""
    if "ft_in" in op.params:  # From jax 0.12.
        consts, carries, _ = map(len, op.params["ft_in"].unpack())
        return consts, carries
    return op.params["num_consts"], op.params["num_carry"]


def _passed_through(eqn: core.JaxprEqn, operands: list[Value]) -> Value | None:
    """Returns the operand of one of equinox's markers, which act only under a transformation."""
    match eqn.primitive.name:
        case "nonbatchable" | "nondifferentiable_backward" | "nontraceable":
            return operands[0]
        case "select_if_vmap":
            return operands[1]
    return None


def _transposed_back(eqn: core.JaxprEqn, operands: list[Value]) -> Value | None:
    """Returns `w` for `w.T.T`, which the gradient of `x @ w.T` ends with."""
    before = operands[0].op if eqn.primitive.name == "transpose" else None
    if before is None or before.name != "transpose":
        return None
    order = [before.params["permutation"][axis] for axis in eqn.params["permutation"]]
    return before.inputs[0] if order == sorted(order) else None


def _untransposed(eqn: core.JaxprEqn, operands: list[Value]) -> tuple[core.JaxprEqn, list[Value]]:
    """Lets `x @ w.T` read `w` as it lies, or a copy of it would be held throughout a loop."""
    if eqn.primitive.name != "dot_general":
        return eqn, operands
    (summed, batch), sources = eqn.params["dimension_numbers"], list(operands)
    summed = list(summed)
    for i, value in enumerate(operands):
        swapped = value.op and value.op.name == "transpose" and value.op.params["permutation"]
        if value.op and swapped == (1, 0) and len(summed[i]) == 1 and not batch[i]:
            sources[i], summed[i] = value.op.inputs[0], (1 - summed[i][0],)
    return eqn.replace(params=eqn.params | {"dimension_numbers": (tuple(summed), batch)}), sources


def _identity(op: Op) -> Any:
    """Returns a key that two operations share only if they give the same results."""
    if op.effectful or op.name == "rng_uniform":
        return op
    key = op.eqn.primitive, tuple(op.inputs), tuple(op.params.items())
    try:
        hash(key)
    except TypeError:
        return op
    return (*key, op.partitionable) if op.name.startswith("random") else key


def _callee(eqn: core.JaxprEqn, operands: list[Value]) -> tuple[Any, list[Value]] | None:
    """Returns the program that an equation merely calls, and its arguments.

    Derivatives are taken before a graph is made, so a custom rule has nothing left to say.
    """
    params = eqn.params
    match eqn.primitive.name:
        case "jit" | "composite":
            return params["jaxpr"], operands
        case "remat2" if not params["differentiated"]:
            return params["jaxpr"], operands
        case "custom_jvp_call" | "custom_vjp_call" | "closed_call" | "call" | "eval_jaxpr":
            return params.get("call_jaxpr", params.get("jaxpr")), operands
        case "custom_vmap_call" | "linear_call" | "remat_opt":
            return params.get("call", params.get("callee", params.get("fwd_jaxpr"))), operands
        case "call_hi_primitive":
            hi = params["_prim"]
            expand = jax.make_jaxpr(lambda *xs: hi.expand(*hi.in_tree.unflatten(xs)))
            return expand(*(value.aval for value in operands)), operands
        case "vprim" | "maybe_set" | "linear_solve":  # Of equinox and lineax, written in JAX.
            implementation = functools.partial(eqn.primitive.impl, **params)
            return jax.make_jaxpr(implementation)(*(value.aval for value in operands)), operands
        case "custom_linear_solve":
            lengths = params["const_lengths"]
            first = lengths.matvec + lengths.vecmat
            own = operands[first : first + lengths.solve]
            return params["jaxprs"].solve, own + operands[sum(lengths) :]
        case "cond" if params.get("branches_platforms") == (None,):  # See `for_platform`.
            return params["branches"][0], operands[1:]
    return None
