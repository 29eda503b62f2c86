"""The table of rules: for each primitive, the ways in which its work can be cut."""

from collections.abc import Iterable

from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import Op
from jtrain._src.microbatch.rules import basic, equinox, indexing, layout, linalg, random
from jtrain._src.microbatch.rules.factor import Factor, Rule

RULES: dict[str, Rule] = basic.RULES | layout.RULES | indexing.RULES | linalg.RULES | random.RULES
RULES |= equinox.RULES


def can_cut(op: Op) -> bool:
    """Says whether an operation is a pure function of ordinary arrays that are not empty."""
    return not op.effectful and all(value.nbytes for value in op.inputs + op.outputs)


def factors(op: Op) -> list[Factor]:
    """Returns the dimensions along which an operation can be cut. Without a rule it has none."""
    found: Iterable[Factor] = RULES[op.name](op) if op.name in RULES and can_cut(op) else ()
    keys = any(map(is_key, op.outputs))
    return [factor for factor in found if not (keys and isinstance(factor.outputs[0], Fold))]
