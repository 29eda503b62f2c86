"""Runs traced code on one device's piece, although its types name the mesh of the whole call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jtrain._src.core.extend import core
from jtrain._src.microbatch.graph import WITH_BODIES, Graph, Op, flatten


def bound(graph: Graph, args: Sequence[Any]) -> list[Any]:
    """Returns the results of a graph."""
    values = dict(zip(graph.inputs, args, strict=True))
    for op in graph.ops:
        results = op.bind(*(values.get(v, v.constant) for v in op.inputs), **params_here(op))
        values.update(zip(op.outputs, results, strict=True))
    return [values.get(value, value.constant) for value in graph.outputs]


def params_here(op: Op) -> dict[str, Any]:
    """Returns an operation's parameters, with its programs typed for the present mesh."""
    if op.name == "pallas_call":
        return op.params | _kernel_here(op.params)
    if op.name in WITH_BODIES - {"shard_map"} | {"run_scoped"}:
        return {name: _program_here(param) for name, param in op.params.items()}
    return {}


def _kernel_here(params: dict[str, Any]) -> dict[str, Any]:
    grid = params["grid_mapping"]
    with grid.trace_env():
        kernel = _program_here(params["jaxpr"])
        if kernel is params["jaxpr"]:
            return {}
        blocks = tuple(
            old.replace(
                index_map_jaxpr=_program_here(old.index_map_jaxpr), **_types_here(vars(old))
            )
            for old in grid.block_mappings
        )
    grid = grid.replace(block_mappings=blocks, **_types_here(vars(grid)))
    return _types_here(params) | {"jaxpr": kernel, "grid_mapping": grid}


def _types_here(fields: dict[str, Any]) -> dict[str, Any]:
    """Retypes the fields that hold types. Their exact names differ between releases of JAX."""
    return {
        name: jax.tree.map(_type_here, field)
        for name, field in fields.items()
        if name.endswith(("_aval", "_avals"))
    }


def _program_here(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_program_here, param))
    if not isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return param
    graph = flatten(param, merge=False)
    if all(_type_here(value.aval) is value.aval for value in graph.inputs + graph.outputs):
        return param
    new = jax.make_jaxpr(functools.partial(bound, graph))(
        [_type_here(v.aval) for v in graph.inputs]
    )
    jaxpr = new.jaxpr.replace(debug_info=getattr(param, "jaxpr", param).debug_info)
    return core.ClosedJaxpr(jaxpr, new.consts) if isinstance(param, core.ClosedJaxpr) else jaxpr


def _type_here(aval: Any) -> Any:
    if hasattr(aval, "inner_aval"):  # A ref.
        inner = _type_here(aval.inner_aval)
        return aval if inner is aval.inner_aval else aval.update(inner_aval=inner)
    mesh = jax.sharding.get_abstract_mesh()
    if not isinstance(aval, jax.core.ShapedArray) or mesh.empty or aval.sharding.mesh == mesh:
        return aval
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P()))
