"""Running a traced function with narrow products.

Every value keeps the dtype that it was traced with, so loops, branches and custom rules keep their
types. The compiler fuses the casts into the operations beside them, and holds the narrow arrays.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jtrain._src.autocast.stretches import KEPT, Layout, Stretch, variables
from jtrain._src.autocast.uses import BODIES, SCOPE, Use, Uses, bodies, keeps_digits, narrows
from jtrain._src.core.extend import core, linear_util, source_info_util
from jtrain._src.core.jaxprs import equations
from jtrain._src.core.tree import wide_dtype
from jtrain._src.cpu.products import in_own_layout
from jtrain._src.microbatch import declared

_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
# Only a program that holds one of these can change.
_CHANGED = {"dot_general", "ragged_dot_general", "conv_general_dilated", "jtrain_conv", *_CUSTOM}


class Narrowing:
    """Runs programs with their products in `dtype`. One that is called twice is rewritten once.

    `under_policy` says that they lie inside a checkpoint whose policy may save any of their values.
    """

    def __init__(self, dtype: np.dtype, under_policy: bool = False) -> None:
        self._dtype, self._under_policy, self._uses = dtype, under_policy, Uses()
        self._rewritten: dict[Any, Any] = {}

    @functools.cached_property
    def _for_policies(self) -> "Narrowing":
        return self if self._under_policy else Narrowing(self._dtype, under_policy=True)

    def call(self, fn: Callable[[], Any], last: Sequence[Use] = ()) -> Any:
        """Returns `fn()`, whose last leaves have the uses `last`. Any leaf may be no array."""
        leaves: list[Any] = []
        structure: Any = None

        def arrays() -> list[Any]:
            nonlocal leaves, structure
            leaves, structure = jax.tree.flatten(fn())
            return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

        program = jax.make_jaxpr(arrays)()
        traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        uses = [Use.RESULT] * (len(leaves) - len(last)) + list(last)
        results = self._run(program, [uses[i] for i in traced])
        for i, result in zip(traced, results, strict=True):
            leaves[i] = result if isinstance(result, jax.Array) else jnp.asarray(result)
        return jax.tree.unflatten(structure, leaves)

    def _run(self, program: Any, results: Sequence[Use], *args: Any) -> list[Any]:
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        uses = self._uses.within(program, results)
        layout = Layout(jaxpr, uses, self._dtype)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        last_reader = {var: step for step in layout.steps for var in variables(step.invars)}
        last_reader |= dict.fromkeys(variables(jaxpr.outvars))
        for step in layout.steps:
            operands = _read(values, step.invars)
            if isinstance(step, Stretch):
                found = self._stretch(step, uses, layout.rounded, operands)
            elif not layout.maxima.isdisjoint(step.outvars):
                found = [_maximum(step, self._dtype, *operands)]
            else:
                found = self._step(step, uses, operands)
            values.update(zip(step.outvars, found, strict=True))
            for var in variables(step.invars):  # Outside `jit`, these are arrays that take memory.
                if last_reader[var] is step:
                    values.pop(var, None)
        return _read(values, jaxpr.outvars)

    def _stretch(self, stretch: Any, uses: Any, rounded: set[Any], args: list[Any]) -> list[Any]:
        """Runs a `Stretch` as a checkpoint, which rounded values enter and leave narrow."""

        def cast(atoms: list[Any], arrays: Sequence[Any], dtype: np.dtype | None = None) -> Any:
            pairs = zip(atoms, arrays, strict=True)
            return [x.astype(dtype or var.aval.dtype) if var in rounded else x for var, x in pairs]

        def run(*args: Any) -> Any:
            values = dict(zip(stretch.invars, cast(stretch.invars, args), strict=True))
            for eqn in stretch.eqns:
                found = self._step(eqn, uses, _read(values, eqn.invars))
                values.update(zip(eqn.outvars, found, strict=True))
            return cast(stretch.outvars, _read(values, stretch.outvars), self._dtype)

        # A barrier on the other operands would have the compiler write out masks and broadcasts.
        barriers = tuple(var in rounded for var in stretch.invars)
        # JAX miscounts such flags once the policy of an outer checkpoint saves a value in here.
        flags = any(barriers) if self._under_policy or stretch.has_names() else barriers
        again = jax.checkpoint(run, prevent_cse=flags, policy=_is_kept)
        return cast(stretch.outvars, again(*cast(stretch.invars, args, self._dtype)))

    def _step(self, eqn: Any, uses: Any, args: list[Any]) -> list[Any]:
        primitive, name, own = eqn.primitive, eqn.primitive.name, [uses[v] for v in eqn.outvars]
        with _as_written(eqn):
            if own and narrows(eqn, own[0]):
                return [_product(eqn, self._dtype, keeps_digits(eqn, own[0]), *args)]
            if name == "jtrain_separable":
                return self._separable(eqn, own, args)
            if name in _CUSTOM:
                params = self._with_rules(eqn, own)
            elif name == "shard_map":
                params = self._on_each_device(eqn, own)
            else:
                params = primitive.get_bind_params(self._with_bodies(eqn, own))
            results = primitive.bind(*args, **params)
        return results if primitive.multiple_results else [results]

    def _with_bodies(self, eqn: core.JaxprEqn, uses: list[Use]) -> dict[str, Any]:
        name = eqn.primitive.name
        if name not in BODIES:
            return eqn.params
        inside = tuple(self._uses.of_body(eqn, uses))
        inner = self._for_policies if name == "remat2" and eqn.params["policy"] else self
        new = tuple(inner._body(body, inside) for body in bodies(eqn))
        params = eqn.params | {BODIES[name]: new if name == "cond" else new[0]}
        if name == "while":
            params["cond_jaxpr"] = self._body(params["cond_jaxpr"], (Use.OTHER,))
        return params

    def _body(self, program: Any, uses: tuple[Use, ...]) -> Any:
        """Returns a program of the same type."""
        jaxpr, key = getattr(program, "jaxpr", program), (program, uses)
        if key in self._rewritten:
            return self._rewritten[key]
        names = {name for name, _, _ in equations(jaxpr)}
        if names.isdisjoint(_CHANGED):
            return program
        run = functools.partial(self._run, program, uses)
        new = jax.make_jaxpr(run)(*(var.aval for var in jaxpr.invars))
        self._rewritten[key] = new if isinstance(program, core.ClosedJaxpr) else new.jaxpr
        return self._rewritten[key]

    def _on_each_device(self, eqn: core.JaxprEqn, uses: list[Use]) -> dict[str, Any]:
        """The body can only be traced inside the `shard_map`, where its axes have names."""

        def body(*args: Any) -> Any:
            (run,) = eqn.primitive.get_bind_params(self._with_bodies(eqn, uses))["subfuns"]
            return run(*args)

        return eqn.primitive.get_bind_params(eqn.params) | {"subfuns": (body,)}

    def _separable(self, eqn: core.JaxprEqn, uses: list[Use], args: list[Any]) -> list[Any]:
        """The function is narrowed whenever it is called on a piece."""

        def narrowed(fn: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *xs: Narrowing(*settings).call(lambda: fn(*xs), uses)

        settings = self._dtype, self._under_policy
        return declared.transformed(narrowed, args, eqn.params["jaxpr"], eqn.params["declared"])

    def _with_rules(self, eqn: core.JaxprEqn, uses: list[Use]) -> dict[str, Any]:
        """JAX traces a custom rule when it needs it, so each is narrowed when it is called."""

        def narrowed(rule: Any, last: Sequence[Use]) -> Any:
            def run(*args: Any) -> Any:
                return Narrowing(*settings).call(lambda: rule.call_wrapped(*args), last)

            return linear_util.wrap_init(run, debug_info=rule.debug_info)

        params = eqn.primitive.get_bind_params(eqn.params)
        settings = self._dtype, self._under_policy
        if eqn.primitive.name == "custom_jvp_call":
            # Tangents get transposed, which makes operands of them.
            lasts = [uses, uses + [Use.PRODUCT] * len(uses)]
        else:
            lasts = [uses, uses, []]
        return params | {"subfuns": tuple(map(narrowed, params["subfuns"], lasts))}


def _read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]


@contextlib.contextmanager
def _as_written(eqn: core.JaxprEqn) -> Iterator[None]:
    """Gives new operations the source line, names and settings of an old one."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def _is_kept(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    return primitive.name in KEPT


def _maximum(eqn: Any, dtype: np.dtype, x: jax.Array) -> jax.Array:
    """Runs a max pool or a ReLU in `dtype`, which holds its operand exactly."""
    with _as_written(eqn):
        if eqn.primitive.name == "reduce_window_max":
            return eqn.primitive.bind(x.astype(dtype), **eqn.params).astype(x.dtype)
        return _relu(x.astype(dtype)).astype(x.dtype)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """Its derivative reads its result. Without the barrier, XLA would keep the operand as well."""
    return lax.optimization_barrier(jnp.maximum(x, 0))


_relu.defjvps(lambda tangent, result, _: jnp.where(result > 0, tangent, 0))


def _product(eqn: Any, dtype: np.dtype, wide: bool, *args: Any) -> jax.Array:
    """Returns a product of operands in `dtype`. Unless it is `wide`, its sums are rounded too."""
    result = eqn.outvars[0].aval.dtype
    # A default precision for float32 means nothing to narrow operands, or fails on them.
    changes = {"precision": None} if dtype.itemsize < 4 else {}

    def multiply(sums: np.dtype, *args: Any) -> jax.Array:
        with jax.named_scope(SCOPE):
            return eqn.primitive.bind(
                *args, **eqn.params | changes | {"preferred_element_type": sums}
            )

    # JAX's own rule would multiply by a wide cotangent.
    @jax.custom_jvp
    def unrounded(*args: Any) -> jax.Array:
        return in_own_layout(multiply(wide_dtype(dtype), *args), args)

    @functools.partial(unrounded.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        terms = [
            multiply(dtype, *primals[:i], tangent, *primals[i + 1 :]).astype(wide_dtype(dtype))
            for i, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, SymbolicZero)
        ]
        return unrounded(*primals), sum(terms[1:], terms[0])

    operands = *(jnp.asarray(x).astype(dtype) for x in args[:2]), *args[2:]
    if wide and dtype.itemsize < min(result.itemsize, 4):
        return unrounded(*operands).astype(result)
    return multiply(dtype, *operands).astype(result)
