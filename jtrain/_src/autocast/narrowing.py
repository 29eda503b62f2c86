"""Running a traced function with narrow products.

Every value keeps the dtype that it was traced with, so loops, branches and custom rules keep their
types, and nothing is rounded but at a product. The compiler fuses the casts into the operations
beside them, and holds the narrow arrays.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jtrain._src.autocast.uses import BODIES, Use, Uses, bodies, keeps_digits, narrows
from jtrain._src.core.extend import core, linear_util, source_info_util
from jtrain._src.core.jaxprs import equations
from jtrain._src.core.tree import wide_dtype
from jtrain._src.microbatch.rules.basic import ELEMENTWISE

_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
# Only a program that holds one of these can change.
_CHANGED = {"dot_general", "ragged_dot_general", "conv_general_dilated", "jtrain_conv", *_CUSTOM}
_MOVES = """
    broadcast_in_dim concatenate iota pad reshape reshard rev sharding_constraint slice split
    squeeze transpose
"""
# Comparisons are kept, so that both passes see one decision.
_CHEAP = {*ELEMENTWISE.split(), *_MOVES.split(), "custom_jvp_call", "jtrain_affine"}
_CHEAP -= {"eq", "ne", "lt", "le", "gt", "ge"}


class Narrowing:
    """Runs programs with their products in `dtype`. One that is called twice is rewritten once."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._uses = dtype, Uses()
        self._rewritten: dict[Any, Any] = {}

    def call(self, fn: Callable[[], Any], last: Sequence[Use] = ()) -> Any:
        """Returns `fn()`, whose last leaves have the uses `last`. Any leaf may be no array."""
        leaves, structure = [], None

        def arrays() -> list[Any]:
            nonlocal leaves, structure
            leaves, structure = jax.tree.flatten(fn())
            return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

        program = jax.make_jaxpr(arrays)()
        traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        uses = [Use.OTHER] * (len(leaves) - len(last)) + list(last)
        results = self._run(program, [uses[i] for i in traced])
        for i, result in zip(traced, results, strict=True):
            leaves[i] = result if isinstance(result, jax.Array) else jnp.asarray(result)
        return jax.tree.unflatten(structure, leaves)

    def _run(self, program: Any, results: Sequence[Use], *args: Any) -> list[Any]:
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        uses = self._uses.within(program, results)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        last_reader = {v: eqn for eqn in jaxpr.eqns for v in eqn.invars if isinstance(v, core.Var)}
        last_reader |= {v: None for v in jaxpr.outvars if isinstance(v, core.Var)}

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else values[var]

        for eqn in jaxpr.eqns:
            source = eqn.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
                found = self._apply(eqn, [uses[v] for v in eqn.outvars], *map(read, eqn.invars))
            values.update(zip(eqn.outvars, found, strict=True))
            for var in eqn.invars:  # Outside `jit`, these are arrays that take memory.
                if isinstance(var, core.Var) and last_reader[var] is eqn:
                    values.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: core.JaxprEqn, uses: list[Use], *args: Any) -> list[Any]:
        primitive, name = eqn.primitive, eqn.primitive.name
        if uses and narrows(eqn, uses[0]):
            return [_product(eqn, self._dtype, keeps_digits(eqn, uses[0]), *args)]
        if name in _CUSTOM:
            params = self._with_rules(eqn, uses)
        elif name == "shard_map":
            params = self._on_each_device(eqn, uses)
        else:
            params = primitive.get_bind_params(self._with_bodies(eqn, uses))
        results = primitive.bind(*args, **params)
        return results if primitive.multiple_results else [results]

    def _with_bodies(self, eqn: core.JaxprEqn, uses: list[Use]) -> dict[str, Any]:
        name = eqn.primitive.name
        if name not in BODIES:
            return eqn.params
        inside = tuple(self._uses.of_body(eqn, uses))
        new = tuple(self._body(body, inside, stacks=name == "scan") for body in bodies(eqn))
        params = eqn.params | {BODIES[name]: new if name == "cond" else new[0]}
        if name == "while":
            params["cond_jaxpr"] = self._body(params["cond_jaxpr"], (Use.OTHER,), stacks=False)
        return params

    def _body(self, program: Any, uses: tuple[Use, ...], *, stacks: bool) -> Any:
        """Returns a program of the same type. One that `stacks` is the body of a scan."""
        jaxpr, key = getattr(program, "jaxpr", program), (program, uses, stacks)
        if key in self._rewritten:
            return self._rewritten[key]
        names = {name for name, _, _ in equations(jaxpr)}
        if names.isdisjoint(_CHANGED):
            return program
        run = functools.partial(self._run, program, uses)
        # A scan's gradient stacks the wide values between its products, where no compiler can
        # fuse them away. So they are computed again, unless the user has said what to keep.
        if stacks and names & (_CHANGED - _CUSTOM) and not (jaxpr.effects or "remat2" in names):
            run = jax.checkpoint(run, prevent_cse=False, policy=_is_costly)
        new = jax.make_jaxpr(run)(*(var.aval for var in jaxpr.invars))
        self._rewritten[key] = new if isinstance(program, core.ClosedJaxpr) else new.jaxpr
        return self._rewritten[key]

    def _on_each_device(self, eqn: core.JaxprEqn, uses: list[Use]) -> dict[str, Any]:
        """The body can only be traced inside the `shard_map`, where its axes have names."""

        def body(*args: Any) -> Any:
            (run,) = eqn.primitive.get_bind_params(self._with_bodies(eqn, uses))["subfuns"]
            return run(*args)

        return eqn.primitive.get_bind_params(eqn.params) | {"subfuns": (body,)}

    def _with_rules(self, eqn: core.JaxprEqn, uses: list[Use]) -> dict[str, Any]:
        """JAX traces a custom rule when it needs it, so each is narrowed when it is called."""

        def narrowed(rule: Any, last: Sequence[Use]) -> Any:
            def run(*args: Any) -> Any:
                return Narrowing(dtype).call(lambda: rule.call_wrapped(*args), last)

            return linear_util.wrap_init(run, debug_info=rule.debug_info)

        params, dtype = eqn.primitive.get_bind_params(eqn.params), self._dtype
        if eqn.primitive.name == "custom_jvp_call":
            # Tangents get transposed, which makes operands of them.
            lasts = [uses, uses + [Use.PRODUCT] * len(uses)]
        else:
            lasts = [uses, uses, []]
        return params | {"subfuns": tuple(map(narrowed, params["subfuns"], lasts))}


def _is_costly(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    return primitive.name not in _CHEAP


def _product(eqn: core.JaxprEqn, dtype: np.dtype, wide: bool, *args: Any) -> jax.Array:
    """Returns a product of operands in `dtype`. Unless it is `wide`, its sums are rounded too."""
    result = eqn.outvars[0].aval.dtype
    if all(var.aval.dtype == dtype for var in eqn.invars[:2]):
        return eqn.primitive.bind(*args, **eqn.params)

    def multiply(sums: np.dtype, *args: Any) -> jax.Array:
        params = eqn.params | {"preferred_element_type": sums, "precision": None}
        return eqn.primitive.bind(*args, **params)

    # JAX's own rule would multiply by a wide cotangent.
    @jax.custom_jvp
    def unrounded(*args: Any) -> jax.Array:
        return multiply(wide_dtype(dtype), *args)

    @functools.partial(unrounded.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        terms = [
            multiply(dtype, *primals[:i], tangent, *primals[i + 1 :]).astype(wide_dtype(dtype))
            for i, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, SymbolicZero)
        ]
        return unrounded(*primals), sum(terms[1:], terms[0])

    operands = *(jnp.asarray(x).astype(dtype) for x in args[:2]), *args[2:]
    if wide and wide_dtype(dtype) != dtype:
        return unrounded(*operands).astype(result)
    return multiply(dtype, *operands).astype(result)
