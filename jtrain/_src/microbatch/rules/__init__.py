"""The table of rules: for each primitive, the ways in which its work can be cut."""

from collections.abc import Iterable

from jtrain._src.core.tree import is_key
from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import Op
from jtrain._src.microbatch.rules import (
    basic,
    cudnn,
    equinox,
    foreign,
    indexing,
    layout,
    linalg,
    pallas,
    ragged,
    random,
)
from jtrain._src.microbatch.rules.factor import Factor, Rule

# These run code that jtrain has not read, and which may never end on the wrong data.
FOREIGN: dict[str, Rule] = cudnn.RULES | foreign.RULES | pallas.RULES
RULES: dict[str, Rule] = (
    basic.RULES
    | equinox.RULES
    | layout.RULES
    | indexing.RULES
    | linalg.RULES
    | ragged.RULES
    | random.RULES
    | FOREIGN
)


def can_cut(op: Op) -> bool:
    """Says whether an operation is a pure function of ordinary arrays that are not empty."""
    operands = op.inputs[:3] if op.name in cudnn.RULES else op.inputs  # Unused ones are empty.
    return not op.effectful and all(value.nbytes for value in operands + op.outputs)


def factors(op: Op) -> list[Factor]:
    """Returns the dimensions along which an operation can be cut. Without a rule it has none."""
    found: Iterable[Factor] = RULES[op.name](op) if op.name in RULES and can_cut(op) else ()
    keys = any(map(is_key, op.outputs))
    return [factor for factor in found if not (keys and isinstance(factor.outputs[0], Fold))]
