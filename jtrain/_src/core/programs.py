"""Compiling a function as it is now.

`jit` goes by a function's identity, so it keeps the values that the function closed over at its
first call. Here the function is traced each time, and only compiling is spared, where the trace is
one that has been compiled before.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jtrain._src.core.extend import core
from jtrain._src.core.garbage import collected_afterwards
from jtrain._src.core.jaxprs import hoisted, with_own_constants
from jtrain._src.core.tree import is_key, structure_of

# So many compiled programs are kept.
_PROGRAMS = 64
# A JAX array of more elements is known by its identity, and not read.
_MOST_READ = 2**16
# Nothing differentiates or maps these programs any more, so their rules have no say.
_RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "custom_vmap_call": {"rule"},
    "remat2": {"policy"},
}


class Traced:
    """A function, traced on arguments like these. `shapes` are those of its results."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        # JAX reuses its conversion of a NumPy array for as long as any trace holds that, even if
        # the array has changed. So this trace keeps copies, and the rest of it is freed at once.
        with collected_afterwards():
            program, self._consts, self.shapes = _trace(fn, args)
        self._results = structure_of(self.shapes)
        under_transformation = any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, self._consts))
        )
        self._run = (
            jax.jit(core.jaxpr_as_fun(program))
            if under_transformation
            else _compiled(_Known(described(program), program))
        )

    def __call__(self, *args: Any) -> Any:
        return self._results.unflatten(self._run(*self._consts, *jax.tree.leaves(args)))


def _trace(fn: Callable[..., Any], args: Any) -> tuple[Any, list[Any], Any]:
    # The new lambda keeps `make_jaxpr` from answering with an earlier trace.
    traced, shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    return *hoisted(with_own_constants(traced)), shapes


@dataclasses.dataclass(frozen=True)
class _Known:
    description: Hashable
    program: Any = dataclasses.field(compare=False)


@functools.lru_cache(_PROGRAMS)
def _compiled(known: _Known) -> Callable[..., Any]:
    return jax.jit(core.jaxpr_as_fun(known.program))


def described(program: Any) -> Hashable:
    """Describes a program so that equal descriptions mean equal results."""
    return _Describer()(program)


class _Describer:
    """A program that is called in several places is described once, and then named by number."""

    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def __call__(self, node: Any) -> Any:
        if isinstance(node, core.Jaxpr | core.ClosedJaxpr):
            if id(node) in self._seen:
                return "program", self._seen[id(node)]
            self._seen[id(node)] = len(self._seen)
            return self._program(getattr(node, "jaxpr", node), getattr(node, "consts", ()))
        if isinstance(node, tuple | list):
            return tuple(map(self, node))
        if isinstance(node, np.ndarray | jax.Array):
            return _contents(node)
        try:
            hash(node)
        except TypeError:
            return object()  # Equal to nothing.
        return type(node), node

    def _program(self, jaxpr: Any, consts: Any) -> Hashable:
        numbers: dict[Any, int] = {}

        def atoms(variables: Any) -> Hashable:
            return tuple(
                (v.aval, _contents(v.val) if isinstance(v, core.Literal) else number(v))
                for v in variables
            )

        def number(variable: Any) -> int:
            return numbers.setdefault(variable, len(numbers))

        def equation(eqn: Any) -> Hashable:
            idle = _RULES.get(eqn.primitive.name, ())
            params = [item for item in eqn.params.items() if item[0] not in idle]
            return eqn.primitive, atoms(eqn.invars), self(params), atoms(eqn.outvars)

        inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
        equations = tuple(map(equation, jaxpr.eqns))
        return inputs, tuple(map(_contents, consts)), equations, atoms(jaxpr.outvars)


def _contents(x: Any) -> Hashable:
    """The program that is kept holds the array, so no other can take on its identity."""
    readable = not isinstance(x, jax.Array | jax.Ref) or (
        isinstance(x, jax.Array) and x.is_fully_addressable and x.size <= _MOST_READ
    )
    if not readable:
        return id(x)
    array = np.asarray(jax.random.key_data(x) if is_key(x) else x)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
