"""Reading and rewriting traced programs."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jtrain._src.core.extend import core, partial_eval
from jtrain._src.core.progressions import progression, steps_of
from jtrain._src.core.tree import structure_of

# No device has this platform. It names the branch of a `platform_dependent` that is to be cut.
IN_PIECES = "jtrain_pieces"


def _rewrite(node: Any, change: Callable[[core.JaxprEqn], core.JaxprEqn | None]) -> Any:
    """Changes the equations of a program, nested ones too, or drops them with their effects."""
    if isinstance(node, core.Jaxpr):
        eqns = [eqn for old in node.eqns if (eqn := change(_rewrite_inside(old, change)))]
        if len(eqns) == len(node.eqns) and all(map(operator.is_, eqns, node.eqns)):
            return node
        return node.replace(eqns=eqns, effects=_remaining(node.effects, eqns))
    if isinstance(node, core.ClosedJaxpr):
        inner = _rewrite(node.jaxpr, change)
        return node if inner is node.jaxpr else node.replace(jaxpr=inner)
    if type(node) is tuple:
        items = tuple(_rewrite(item, change) for item in node)
        return node if all(map(operator.is_, items, node)) else items
    return node


def _rewrite_inside(eqn: core.JaxprEqn, change: Any) -> core.JaxprEqn:
    params = {name: _rewrite(value, change) for name, value in eqn.params.items()}
    if all(params[name] is value for name, value in eqn.params.items()):
        return eqn
    return eqn.replace(
        params=params, effects=_remaining(eqn.effects, core.jaxprs_in_params(params))
    )


def _remaining(effects: Any, parts: Iterable[Any]) -> Any:
    """Drops the debugging effects that none of the parts has any more."""
    kept = {effect for part in parts for effect in part.effects}
    return {e for e in effects if e in kept or not type(e).__name__.endswith("DebugEffect")}


def silenced(program: Any) -> Any:
    """Returns a program without its `debug.print`s and `debug.callback`s."""
    return _rewrite(program, lambda eqn: None if eqn.primitive.name.startswith("debug_") else eqn)


def prune(program: Any) -> core.Jaxpr:
    """Drops what the results do not need, inside loops too, from a program without constants."""
    return partial_eval.dce_jaxpr(program.jaxpr, True, instantiate=True)[0]


def hoisted(program: Any) -> tuple[Any, list[Any]]:
    """Returns a program that takes its constants as its first arguments, and those constants.

    One that only counts is computed instead, so that it can still be recognised as a row index.
    """
    if not program.consts:
        return program, []
    old, consts, eqns = program.jaxpr, {}, []
    for var, const in zip(old.constvars, program.consts, strict=True):
        if counting := _counting(var, const):
            eqns += counting
        else:
            consts[var] = const
    inputs, info = [*consts, *old.invars], old.debug_info.with_unknown_names()
    pure = core.Jaxpr([], inputs, old.outvars, [*eqns, *old.eqns], old.effects, info)
    return core.ClosedJaxpr(pure, []), list(consts.values())


def _counting(var: Any, const: Any) -> list[core.JaxprEqn]:
    """Returns equations that give a variable the value of a constant, if that is a progression."""
    if (steps := steps_of(const)) is None:
        return []
    traced = jax.make_jaxpr(functools.partial(progression, steps, var.aval.shape, var.aval.dtype))()
    *eqns, last = traced.eqns
    return [*eqns, last.replace(outvars=[var])] if traced.out_avals == [var.aval] else []


def resized(aval: Any, shape: Sequence[int]) -> Any:
    """Returns the type of an array of another shape, which no axis of a mesh need divide."""
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=jax.P()))


def expanded(program: Any) -> Any:
    """Returns a program without the primitives that JAX replaces by plain ones before it lowers."""
    if not program.jaxpr.is_high:
        return program
    return (
        jax.jit(core.jaxpr_as_fun(program), keep_unused=True).trace(*program.in_avals).lojax.jaxpr
    )


def swapped(program: Any, old: core.Primitive, new: core.Primitive) -> Any:
    """Returns a program with `new` in the place of `old`, in nested programs too."""
    return _rewrite(
        program, lambda eqn: eqn.replace(primitive=new) if eqn.primitive is old else eqn
    )


def with_params(program: Any, primitive: core.Primitive, **params: Any) -> Any:
    """Returns a program with new parameters for every use of a primitive."""
    return _rewrite(
        program,
        lambda eqn: eqn.replace(params=eqn.params | params) if eqn.primitive is primitive else eqn,
    )


def without_checkpoints(program: Any) -> Any:
    """Turns a gradient's checkpoints into calls, whose operations may merge with the first."""

    def opened(eqn: core.JaxprEqn) -> core.JaxprEqn:
        is_closed = eqn.primitive.name == "remat2" and eqn.params["differentiated"]
        return eqn.replace(params=eqn.params | {"differentiated": False}) if is_closed else eqn

    return _rewrite(program, opened)


def for_platform(program: Any, platform: str | None) -> Any:
    """Leaves each `platform_dependent` the one branch that is to be cut, if that is known."""

    def choose(eqn: core.JaxprEqn) -> core.JaxprEqn:
        listed = eqn.params.get("branches_platforms") or ()
        index = {name: i for i, names in enumerate(listed) for name in names or ["default"]}
        wanted = [IN_PIECES, platform, "default"] if platform else [IN_PIECES]
        if not (found := [index[name] for name in wanted if name in index]):
            return eqn
        branch = eqn.params["branches"][found[0]]
        params = eqn.params | {"branches": (branch,), "branches_platforms": (None,)}
        return eqn.replace(params=params, effects=_remaining(eqn.effects, [branch]))

    return _rewrite(program, choose)


def with_own_constants(program: Any) -> Any:
    """Returns a program that holds copies of its NumPy arrays, since those may change."""

    def copied(node: Any) -> Any:
        consts = node.consts if isinstance(node, core.ClosedJaxpr) else ()
        if not any(isinstance(x, np.ndarray) for x in consts):
            return node
        return node.replace(
            consts=[np.array(x) if isinstance(x, np.ndarray) else x for x in consts]
        )

    def change(eqn: core.JaxprEqn) -> core.JaxprEqn:
        params = {name: copied(value) for name, value in eqn.params.items()}
        same = all(map(operator.is_, params.values(), eqn.params.values()))
        return eqn if same else eqn.replace(params=params)

    return copied(_rewrite(program, change))


def equations(jaxpr: core.Jaxpr) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Yields each operation's name, input types and output types, in nested programs too."""
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name, [v.aval for v in eqn.invars], [v.aval for v in eqn.outvars]
        for sub in core.jaxprs_in_params(eqn.params):
            yield from equations(sub)


def hoist(fn: Callable[[Any], Any], example: Any) -> tuple[Callable[[Any, Any], Any], list[Any]]:
    """Returns `pure` and the values that `fn` closes over, with `pure(values, x) == fn(x)`."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(example)
    jaxpr, structure = program.jaxpr, structure_of(shapes)

    def pure(values: list[Any], x: Any) -> Any:
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, values, *jax.tree.leaves(x)))

    return pure, list(program.consts)
