"""What each value of a traced function goes on to be used for, up to the next product."""

import enum
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.extend import core
from jtrain._src.microbatch.graph import scan_layout


class Use(enum.Flag):
    """Where a value ends up. `SOFTMAX` is a maximum that goes on into an exponential."""

    OTHER = 0
    RESULT = enum.auto()
    PRODUCT = enum.auto()
    EXPONENT = enum.auto()
    ANGLE = enum.auto()
    SOFTMAX = enum.auto()


# The name under which narrow products appear in a trace, and in a profile.
SCOPE = "jtrain_autocast"
CONVOLUTIONS = {"conv_general_dilated", "jtrain_conv"}
# The parameter that holds the program which gives each operation's results. Solvers and kernels
# are absent on purpose: their authors chose their dtypes.
BODIES = {
    "closed_call": "call_jaxpr",
    "cond": "branches",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "jaxpr",
    "jit": "jaxpr",
    "jtrain_microbatch": "jaxpr",
    "jtrain_separable": "jaxpr",
    "remat2": "jaxpr",
    "remat_opt": "fwd_jaxpr",
    "scan": "jaxpr",
    "shard_map": "jaxpr",
    "while": "body_jaxpr",
}
_OWN_USE = {
    **dict.fromkeys(["exp", "exp2", "expm1"], Use.EXPONENT),
    **dict.fromkeys(["sin", "cos", "tan", "sinpi", "cospi", "tanpi"], Use.ANGLE),
}


class Uses:
    """Follows values backwards from a program's results. It reads each inner program once."""

    def __init__(self) -> None:
        self._known: dict[Any, dict[Any, Use]] = {}

    def within(self, program: Any, results: Sequence[Use]) -> dict[Any, Use]:
        """Returns the use of each variable, given those of the program's results."""
        jaxpr = getattr(program, "jaxpr", program)
        key = jaxpr, tuple(results)
        if key not in self._known:
            uses = self._known[key] = defaultdict(lambda: Use.OTHER)
            _note(uses, jaxpr.outvars, results)
            for eqn in reversed(jaxpr.eqns):
                _note(uses, eqn.invars, self._of_operands(eqn, [uses[v] for v in eqn.outvars]))
        return self._known[key]

    def of_body(self, eqn: Any, results: Sequence[Use]) -> list[Use]:
        """Returns the uses of a body's results, which in a loop include those of later turns."""
        if eqn.primitive.name == "scan":
            first, carries = scan_layout(eqn)
        elif eqn.primitive.name == "while":
            first, carries = eqn.params["body_nconsts"], len(results)
        else:
            return list(results)
        (body,), found = bodies(eqn), list(results)
        # A round that changes anything adds a use to a carry, so this many are enough.
        for _ in range(carries * len(Use)):
            again = self._of_arguments(body, found)[first : first + carries]
            if all(new in old for new, old in zip(again, found, strict=False)):
                break
            found[:carries] = [new | old for new, old in zip(again, found, strict=False)]
        return found

    def _of_arguments(self, program: Any, results: Sequence[Use]) -> list[Use]:
        uses = self.within(program, results)
        return [uses[var] for var in getattr(program, "jaxpr", program).invars]

    def _of_operands(self, eqn: core.JaxprEqn, results: list[Use]) -> list[Use]:
        name, count = eqn.primitive.name, len(eqn.invars)
        if name in BODIES:
            inside = [self._of_arguments(body, self.of_body(eqn, results)) for body in bodies(eqn)]
            found = [_union(uses) for uses in zip(*inside, strict=True)]
            # A branch's index and the constants of a loop's condition come first.
            return [Use.OTHER] * (count - len(found)) + found
        use = _union(results)
        if narrows(eqn, use):
            return [Use.PRODUCT] * count
        if name == "reduce_max" and Use.EXPONENT in use:
            use |= Use.SOFTMAX
        return [use | _OWN_USE.get(name, Use.OTHER)] * count


def bodies(eqn: core.JaxprEqn) -> tuple[Any, ...]:
    found = eqn.params[BODIES[eqn.primitive.name]]
    return found if isinstance(found, tuple) else (found,)


def narrows(eqn: Any, use: Use) -> bool:
    """Says whether an operation is a matrix product or a convolution whose operands may round."""
    name = eqn.primitive.name
    if name not in {"dot_general", "ragged_dot_general", *CONVOLUTIONS} or _asks_for_digits(eqn):
        return False
    if SCOPE in str(eqn.source_info.name_stack):
        return False  # The innermost autocast decides.
    lhs, rhs, result = (var.aval for var in (*eqn.invars[:2], *eqn.outvars))
    # Floats of one byte were quantised on purpose.
    if not is_real(result) or not any(is_real(x) and x.dtype.itemsize > 1 for x in (lhs, rhs)):
        return False
    if name != "dot_general":
        return True
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    rows, columns = (x.ndim > len(summed) + len(batch) for x in (lhs, rhs))
    if rows + columns + bool(summed) < 2:
        return False  # The inner product of two vectors is a sum, such as a norm or a total loss.
    # A product that sums nothing gains no speed, and is how positions become angles.
    sums = math.prod(lhs.shape[axis] for axis in summed) != 1
    return sums or use & ~Use.RESULT is Use.PRODUCT


def keeps_digits(eqn: Any, use: Use) -> bool:
    """Says whether a narrow product hands on its sums unrounded, as the last one of a model does.

    Logits are rounded, since they are often the largest array of all. So are convolutions, for
    which cuDNN has no kernel with narrow operands and a wide result.
    """
    if eqn.outvars[0].aval.dtype.itemsize > max(v.aval.dtype.itemsize for v in eqn.invars[:2]):
        return True  # Its author asked for wide sums of narrow operands.
    return eqn.primitive.name not in CONVOLUTIONS and not use & (Use.PRODUCT | Use.SOFTMAX)


def is_real(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)


def _asks_for_digits(eqn: core.JaxprEqn) -> bool:
    """A precision that the whole program has by default says nothing about one product."""
    asked, default = eqn.params["precision"], jax.config.jax_default_matmul_precision
    if isinstance(asked, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return getattr(asked, "name", "") not in ("DEFAULT", default)
    highest = lax.Precision.HIGHEST
    return asked in (highest, (highest, highest)) and default not in ("highest", "float32")


def _note(uses: dict[Any, Use], variables: Sequence[Any], found: Sequence[Use]) -> None:
    """Indices and masks pass on no use: a value that decides one needs its digits."""
    for var, use in zip(variables, found, strict=True):
        if isinstance(var, core.Var) and jnp.issubdtype(
            getattr(var.aval, "dtype", int), jnp.inexact
        ):
            uses[var] |= use


def _union(uses: Sequence[Use]) -> Use:
    total = Use.OTHER
    for use in uses:
        total |= use
    return total
