"""The rule for a Pallas kernel: a piece runs the same kernel on a shorter grid.

That is right along an axis of the grid if each step along it has blocks of its own in all results,
does not ask where it is, and learns nothing from the steps before it.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax

from jtrain._src.core.extend import core
from jtrain._src.microbatch.discrete import constant_of
from jtrain._src.microbatch.graph import Graph, Op, Value, effect_kinds, flatten, nbytes
from jtrain._src.microbatch.remeshing import params_here
from jtrain._src.microbatch.rules.factor import Dim, Factor, Part, Rule, replaced
from jtrain._src.microbatch.rules.foreign import foreign
from jtrain._src.targets.target import Cost

_ON_REFS = {"ReadEffect", "WriteEffect", "AccumEffect"}


class _Entangled(Exception):
    """An array's blocks depend on an axis of the grid in another way than one for each step."""


def _pallas_call(op: Op) -> Iterator[Factor]:
    grid, kernel = op.params["grid_mapping"], op.params["jaxpr"]
    scalars = grid.num_index_operands
    is_plain = len(op.inputs) == scalars + grid.num_inputs and not grid.num_dynamic_grid_bounds
    if not is_plain or op.params.get("mesh") or not effect_kinds(kernel) <= _ON_REFS:
        return
    for axis in range(len(grid.grid)):
        try:
            dims = [*[None] * scalars, *(_dim(grid, axis, b) for b in grid.block_mappings)]
        except _Entangled:
            continue
        inputs, outputs = dims[: len(op.inputs)], dims[len(op.inputs) :]
        in_place = all(inputs[i] == outputs[o] for i, o in op.params["input_output_aliases"])
        if all(outputs) and in_place and _steps_are_apart(op, axis, inputs):
            run = functools.partial(_run, axis)
            yield foreign(inputs, list(filter(None, outputs)), run)


def _dim(grid: Any, axis: int, blocks: Any) -> Dim | None:
    """Returns where an array's blocks follow an axis of the grid, or None if they ignore it."""
    index_map = flatten(blocks.index_map_jaxpr)
    step = index_map.inputs[axis]
    if step not in index_map.outputs and not any(step in op.inputs for op in index_map.ops):
        return None
    reached = {step}
    for op in index_map.ops:
        reached.update(() if reached.isdisjoint(op.inputs) else op.outputs)
    following = [i for i, index in enumerate(index_map.outputs) if index in reached]
    if len(following) != 1 or len(index_map.outputs) != len(blocks.block_shape):
        raise _Entangled
    (own,) = following
    kind = type(block := blocks.block_shape[own]).__name__
    if index_map.outputs[own] is not step or kind not in ("Blocked", "Squeezed"):
        raise _Entangled
    size = getattr(block, "block_size", 1)
    if blocks.array_aval.shape[own] != size * grid.grid[axis]:
        raise _Entangled
    return Dim(own, inner=size)


def _steps_are_apart(op: Op, axis: int, inputs: list[Dim | None]) -> bool:
    grid, kernel = op.params["grid_mapping"], flatten(op.params["jaxpr"])
    if axis in grid.vmapped_dims:
        return True
    # A kernel numbers the axes without those that `vmap` added.
    own = axis - sum(added < axis for added in grid.vmapped_dims)
    if _asks_for_place(op.params["jaxpr"], own):
        return False
    shared = [ref for ref, dim in zip(kernel.inputs, inputs, strict=False) if dim is None]
    if any(_writes(step, ref) for step in kernel.ops for ref in shared):
        return False
    scratch = kernel.inputs[len(op.inputs) + len(op.outputs) :]
    return all(_starts_afresh(kernel, ref, own) for ref in scratch)


def _asks_for_place(kernel: Any, axis: int) -> bool:
    return any(
        eqn.primitive.name == "axis_index"
        or (eqn.primitive.name in ("program_id", "num_programs") and eqn.params["axis"] == axis)
        or any(_asks_for_place(body, axis) for body in core.jaxprs_in_params(eqn.params))
        for eqn in kernel.eqns
    )


def _writes(op: Op, ref: Value) -> bool:
    effects: Any = op.eqn.effects
    written = [effect.input for effect in effects if type(effect).__name__ != "ReadEffect"]
    pairs = zip(op.eqn.invars, op.inputs, strict=True)
    return any(value is ref and var in written for var, value in pairs)


def _starts_afresh(body: Graph, ref: Value, axis: int) -> bool:
    """Says whether a scratch buffer is written over before each step along an axis reads it."""
    first = next((op for op in body.ops if ref in op.inputs), None)
    if first is None:
        return False
    if first.name == "cond" and _is_first_step(first.inputs[0], axis):
        return _starts_afresh(flatten(first.params["branches"][-1], first.inputs[1:]), ref, axis)
    if first.name != "swap" or first.inputs[1].size != ref.size:
        return False
    is_fixed = all(index.constant is not None and not index.shape for index in first.inputs[2:])
    return is_fixed and not any(first.outputs[0] in op.inputs for op in body.ops)


def _is_first_step(flag: Value, axis: int) -> bool:
    """Recognises `pl.when(pl.program_id(later) == 0)`, for an axis that comes after this one."""
    while flag.op and flag.op.name == "convert_element_type":
        flag = flag.op.inputs[0]
    if not (flag.op and flag.op.name == "eq" and constant_of(flag.op.inputs[1]) == 0):
        return False
    place = flag.op.inputs[0].op
    return place is not None and place.name == "program_id" and place.params["axis"] > axis


def _run(axis: int, part: Part, *args: Any) -> list[Any]:
    params = params_here(part.op)
    grid = params["grid_mapping"]
    shapes = [*(x.shape for x in args[grid.num_index_operands :]), *part.shapes]
    blocks = tuple(
        old.replace(array_aval=jax.core.ShapedArray(shape, old.array_aval.dtype))
        for old, shape in zip(grid.block_mappings, shapes, strict=True)
    )
    results = zip(params["out_avals"], part.shapes, strict=True)
    return part.op.bind(
        *args,
        jaxpr=params["jaxpr"],
        grid_mapping=grid.replace(
            grid=replaced(grid.grid, axis, part.extent), block_mappings=blocks
        ),
        out_avals=tuple(aval.update(shape=shape) for aval, shape in results),
        cost_estimate=None,
    )


def _arithmetic(kernel: Any) -> float:
    """Counts the products of one step. A loop of unknown length counts as one turn."""
    total = 0.0
    for eqn in kernel.eqns:
        if eqn.primitive.name == "dot_general":
            summed = (eqn.invars[0].aval.shape[i] for i in eqn.params["dimension_numbers"][0][0])
            total += 2 * math.prod(summed) * eqn.outvars[0].aval.size
        inside = sum(map(_arithmetic, core.jaxprs_in_params(eqn.params)))
        total += inside * eqn.params.get("length", 1)
    return total


def _cost(op: Op) -> Cost:
    steps = math.prod(n for n in op.params["grid_mapping"].grid if isinstance(n, int))
    estimate = op.params["cost_estimate"]
    arithmetic = estimate.flops if estimate else steps * _arithmetic(op.params["jaxpr"])
    narrow = arithmetic if op.outputs and op.outputs[0].dtype.itemsize <= 2 else 0
    return Cost(arithmetic, narrow, moved=nbytes(op.inputs + op.outputs), launches=1)


RULES: dict[str, Rule] = {"pallas_call": _pallas_call}
COSTS = {"pallas_call": _cost}
