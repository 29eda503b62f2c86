"""Finding the cheap operations between two products, which the backward pass computes again.

They run wide, so what a gradient would keep of them is twice as large as in a narrow model. Of a
stretch it keeps only the narrow arrays that enter it.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jtrain._src.autocast.uses import CONVOLUTIONS, Use, is_real, keeps_digits, narrows
from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import equations
from jtrain._src.microbatch.rules.basic import ELEMENTWISE

# These are not computed again: their results are small, or as with `eq` must match such a result.
KEPT = {"eq", "reduce", "reduce_max", "reduce_min", "reduce_sum"}
_OTHERS = """
    broadcast_in_dim concatenate custom_jvp_call dynamic_slice gather iota jit jtrain_affine pad
    reduce_window_sum reshape reshard rev sharding_constraint slice split squeeze transpose
"""
_CHEAP = {*ELEMENTWISE.split(), *_OTHERS.split(), *KEPT}


class Stretch(NamedTuple):
    """Cheap operations, with the variables that enter them and those that are read later."""

    eqns: list[core.JaxprEqn]
    invars: list[Any]
    outvars: list[Any]

    def has_names(self) -> bool:
        """Says whether a policy could ask for one of its values by `checkpoint_name`."""
        return any("name" in _names(eqn) for eqn in self.eqns)


class Layout:
    """Holds back the cheap operations on a rounded value, until one of another kind reads them.

    Attributes:
      steps: the program's operations and stretches, in an order in which they can run.
      rounded: the variables that hold no more digits than `dtype` does.
      maxima: those of them that a max pool or a ReLU makes of another, and so may make narrow.
    """

    def __init__(self, jaxpr: core.Jaxpr, uses: dict[Any, Use], dtype: np.dtype) -> None:
        self.steps: list[core.JaxprEqn | Stretch] = []
        self.rounded: set[Any] = set()
        self.maxima: set[Any] = set()
        self._uses, self._dtype, self._results = uses, dtype, set(variables(jaxpr.outvars))
        self._held: dict[Any, core.JaxprEqn] = {}  # By the variables that they make.
        self._readers = defaultdict(list)
        for eqn in jaxpr.eqns:
            for var in variables(eqn.invars):
                self._readers[var].append(eqn)
        for eqn in jaxpr.eqns:
            self._place(eqn)
        if self._held:
            self._release()

    def _place(self, eqn: core.JaxprEqn) -> None:
        operands, use = variables(eqn.invars), self._use(eqn)
        follows = any(var in self._held for var in operands)
        starts = Use.PRODUCT in use and not self.rounded.isdisjoint(operands)
        if (follows or starts) and self._may_hold(eqn):
            self._held |= dict.fromkeys(eqn.outvars, eqn)
            return
        if follows:
            self._release()
        self.steps.append(eqn)
        if not self.rounded.isdisjoint(operands) and (self._pools(eqn) or self._rectifies(eqn)):
            self.maxima.update(eqn.outvars)
            self.rounded.update(eqn.outvars)
        elif narrows(eqn, use) and not keeps_digits(eqn, use):
            self.rounded.update(var for var in eqn.outvars if self._is_wide(var))

    def _may_hold(self, eqn: core.JaxprEqn) -> bool:
        is_cheap = not eqn.effects and _names(eqn) <= _CHEAP
        return is_cheap and not self._joins_stream(eqn) and not self._rectifies(eqn)

    def _release(self) -> None:
        held, eqns = self._held, {id(eqn): eqn for eqn in self._held.values()}
        later = {var: [eqn for eqn in self._readers[var] if id(eqn) not in eqns] for var in held}
        operands = (var for eqn in eqns.values() for var in variables(eqn.invars))
        invars = [var for var in dict.fromkeys(operands) if var not in held]
        outvars = [var for var in held if later[var] or var in self._results]
        self.rounded.update(var for var in outvars if self._may_round(var, later[var]))
        self.steps.append(Stretch(list(eqns.values()), invars, outvars))
        self._held = {}

    def _may_round(self, var: Any, readers: list[core.JaxprEqn]) -> bool:
        if var in self._results or not self._is_wide(var):
            return False
        rounding = [eqn for eqn in readers if self._rounds(eqn)]
        # A feature map that ends in products alone also skips ahead as its convolution reads it.
        convolved = any(eqn.primitive.name in CONVOLUTIONS for eqn in rounding)
        return len(rounding) == len(readers) or (convolved and self._uses[var] is Use.PRODUCT)

    def _rounds(self, eqn: core.JaxprEqn) -> bool:
        return narrows(eqn, self._use(eqn)) or self._pools(eqn) or self._rectifies(eqn)

    def _rectifies(self, eqn: core.JaxprEqn) -> bool:
        """A ReLU between two matrix products runs narrow, and only its result is kept."""
        if not _is_relu(eqn) or not self._is_wide(eqn.outvars[0]):
            return False
        readers = [reader for var in eqn.outvars for reader in self._readers[var]]
        fused = (e.primitive.name == "dot_general" and narrows(e, self._use(e)) for e in readers)
        return self._results.isdisjoint(eqn.outvars) and all(fused)

    def _pools(self, eqn: core.JaxprEqn) -> bool:
        """Rounding before a maximum is the same as after it, where a product would."""
        return eqn.primitive.name == "reduce_window_max" and Use.PRODUCT in self._use(eqn)

    def _joins_stream(self, eqn: core.JaxprEqn) -> bool:
        """A sum with a wide array, as in a residual stream, is less to keep than its two terms."""
        wide = (v for v in variables(eqn.invars) if v not in self._held and v not in self.rounded)
        adds = eqn.primitive.name == "add" and Use.PRODUCT in self._use(eqn)
        return adds and any(v.aval == eqn.outvars[0].aval for v in wide)

    def _is_wide(self, var: Any) -> bool:
        return is_real(var.aval) and var.aval.dtype.itemsize > self._dtype.itemsize

    def _use(self, eqn: core.JaxprEqn) -> Use:
        return self._uses[eqn.outvars[0]] if eqn.outvars else Use.OTHER


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _is_relu(eqn: core.JaxprEqn) -> bool:
    """Only JAX's own counts, since another function with these values may have another rule."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    body, own = eqn.params["call_jaxpr"].jaxpr, inspect.unwrap(jax.nn.relu).__code__
    is_plain = {name for name, _, _ in equations(body)} <= {"jit", "max"}
    source = body.debug_info.func_name, body.debug_info.func_filename
    return is_plain and source == (own.co_name, own.co_filename)


def _names(eqn: core.JaxprEqn) -> set[str]:
    """Returns the name of an operation, and those of all that it holds."""
    inside = (name for sub in core.jaxprs_in_params(eqn.params) for name, _, _ in equations(sub))
    return {eqn.primitive.name, *inside}
