"""Parts a function of a batch into totals over the examples and what is made of them afterwards.

The totals of several batches then give the function's result on one batch of all their examples.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtrain._src.core.tree import is_float, is_key
from jtrain._src.microbatch.cuts import Fold
from jtrain._src.microbatch.graph import WITH_BODIES, Op, Value
from jtrain._src.trails import terms
from jtrain._src.trails.finish import Late, Totals, ancestors, late_dtype
from jtrain._src.trails.follow import Followed
from jtrain._src.trails.meetings import way_of
from jtrain._src.trails.terms import Term
from jtrain._src.trails.trail import Cause

_CARRIED = {Fold.SUM, Fold.MAX, Fold.MIN, Fold.AND, Fold.OR}
# With this after a result's name, a flag says whether the batches agreed on the scalars it read.
AGREED = "?"
# The name of a `weights != 0` that only guards a product with them, and so may err towards true.
WEIGHTED = "jtrain_weighted"


class Splitter:
    """Runs a followed function, and finds what each value would be on all batches together.

    Args:
        followed: The function, followed with its twin.
        args: Its flat arguments.
        real: Whether the batch has any real example.
        repeats: How often each example is in the batch.
        pivots: By number, values near the totals that are subtracted from rows. Sums are taken
            about them, so that nothing cancels. All batches must get the same; one that is missing
            or not finite is taken from this batch.
    """

    def __init__(
        self,
        followed: Followed,
        args: Sequence[Any],
        real: jax.Array,
        repeats: int,
        pivots: Mapping[int, Any],
    ) -> None:
        self._trails, self._twins, self._size = followed.trails, followed.twins, followed.size
        self._real, self._repeats, self._given = real, repeats, pivots
        self._pivots: dict[int, Late] = {}
        self._own = dict(zip(followed.graph.inputs, args, strict=True))
        self._late: dict[Value, Late | None] = {}
        self._terms: dict[Value, list[Term] | None] = {}
        self._agreed: dict[Late, Late] = {}
        for op in followed.graph.ops:
            self._own.update(zip(op.outputs, op.replay(*map(self.own, op.inputs)), strict=True))
            for index, value in enumerate(op.outputs):
                self._visit(op, index, value)

    def own(self, value: Value) -> Any:
        """Returns a value of this batch."""
        return self._own.get(value, value.constant)

    def totals(self, results: Mapping[str, Value]) -> Totals:
        """Returns the totals for those of the results that are made of such."""
        found: dict[str, Late] = {}
        for name, value in results.items():
            trail = self._trails[value]
            if late := self._finished(value):
                found[name] = late
                if agreed := [self._agreed[x] for x in ancestors([late]) if x in self._agreed]:
                    found[name + AGREED] = Late("all", (), _all, agreed)
            elif trail.leak and trail.leak.cause is Cause.STEPWISE and not trail.coupled:
                raise ValueError(
                    f"{trail.leak.op} goes through the examples one by one, so jtrain cannot tell "
                    f"whether the result{name} adds up over batches. Return a value for each "
                    "example, or reduce such an array with sum, mean, max or min."
                )
        return Totals.of(found, self._pivots)

    def _visit(self, op: Op, index: int, value: Value) -> None:
        trail = self._trails[value]
        if not trail.varies or trail.coupled or (trail.rows and self._is_plain(value)):
            return
        if trail.rows and op.name == "name" and op.params["name"] == WEIGHTED:
            self._terms[value] = self._weighted(op.inputs[0].op)
        elif trail.rows and is_float(value) and (power := self._power(op)):
            base = self._as_terms(power[0], op)
            self._terms[value] = base and terms.power(base, power[1], value.shape)
        elif trail.rows:
            operands = [self._as_terms(x, op) for x in op.inputs]
            usable = None not in operands and is_float(value) and len(op.outputs) == 1
            self._terms[value] = terms.through(op, operands) if usable else None
        elif any(self._trails[x].rows for x in op.inputs) or op.name in WITH_BODIES:
            self._late[value] = self._total(op, value) or self._step(op, index, value)
        else:
            self._late[value] = self._step(op, index, value)

    def _is_plain(self, value: Value) -> bool:
        """Says whether a value is the same in this batch as it would be among all examples."""
        trail = self._trails[value]
        unlike = trail.coupled or trail.totals or trail.degree != 0
        return not (trail.varies and unlike)

    # What is computed after the last batch.

    def _finished(self, value: Value) -> Late | None:
        trail = self._trails[value]
        if trail.rows or not value.nbytes or is_key(value):
            return None
        if trail.varies and trail.number is not None and (value.op is None or trail.degree == 1):
            self._late[value] = self._late.get(value) or self._length(value)
        if not trail.varies and value not in self._late:
            self._late[value] = self._fixed(value)
        if value.op is None and not value.shape and value not in self._late:
            self._late[value] = self._shared(value)
        return self._late.get(value)

    def _shared(self, value: Value) -> Late:
        """A scalar of the batch has a value for all of them if their least is their greatest."""
        own = jnp.asarray(self.own(value), value.dtype)
        least, greatest = self._carry(own, Fold.MIN), self._carry(own, Fold.MAX)
        self._agreed[greatest] = Late("equal", (), jnp.equal, [least, greatest])
        return greatest

    def _fixed(self, value: Value) -> Late:
        number, shape, dtype = self._trails[value].number, value.shape, late_dtype(value.dtype)
        if number is None:
            return Late(
                f"fixed {value}", shape, jnp.asarray, part=jnp.asarray(self.own(value), dtype)
            )
        return Late(f"{number} {value}", shape, functools.partial(jnp.full, shape, number, dtype))

    def _length(self, value: Value) -> Late:
        """The count that a mean divides by is one more total, and so is any power of it."""
        trail, dtype = self._trails[value], late_dtype(value.dtype)
        assert trail.number is not None
        degree, sign = trail.degree, -1 if trail.number < 0 else 1
        twin = self._twins.get(value)
        if twin and value.size == 1 and twin.constant == 2 * trail.number + 1:
            # This is `len(x) - 1`, as in an unbiased variance.
            count = self._carry(jnp.full(value.shape, trail.number + 1, float))
            return Late(f"one less {value}", value.shape, lambda n: (n - 1).astype(dtype), [count])
        if not degree:
            return Late(
                f"length {value}", value.shape, functools.partial(_refuse, repr(trail.sized_by))
            )
        count = self._carry(jnp.full(value.shape, abs(trail.number) ** (1 / degree), float))
        return Late(
            f"length {sign} {degree} {value}",
            value.shape,
            lambda count: (sign * count**degree).astype(dtype),
            [count],
        )

    def _step(self, op: Op, index: int, value: Value) -> Late | None:
        inputs: list[Any] = list(map(self._finished, op.inputs))
        inside = self._trails[value].sized_by not in {self._trails[x].sized_by for x in op.inputs}
        if None in inputs or op.effectful or (inside and self._trails[value].degree != 0):
            return None
        label = f"{op.name} {op.params} {index} {value}"
        alone = Op(op.eqn, [], op.origin)  # The finish outlives the graph and its constants.
        return Late(label, value.shape, functools.partial(_widely, alone, index), inputs)

    def _total(self, op: Op, value: Value) -> Late | None:
        trail = self._trails[value]
        rowed = [(i, cut) for i, x in enumerate(op.inputs) for cut in self._trails[x].rows]
        way = None if op.name in WITH_BODIES or not rowed else way_of(op, *rowed[0])
        if way and isinstance(way.inputs[0], Fold):
            return self._scattered(op, way.inputs[0])
        if not all(map(self._is_plain, op.inputs)):
            operands: list[Any] = [self._as_terms(x, op) for x in op.inputs] if way else [None]
            total = None if None in operands else terms.summed(op, operands, self._carry)
            if total or any(self._trails[x].totals for x in op.inputs):
                return total
        if trail.fold not in _CARRIED or trail.degree is None or not rowed:
            return None
        if not trail.degree:
            return self._carry(self.own(value), trail.fold)
        # The length is a factor, as in a mean that was taken inside a loop.
        degree, dtype = trail.degree, late_dtype(value.dtype)
        total = self._carry(self.own(value) * self._size**-degree, trail.fold)
        count = self._carry(jnp.array(self._size, float))
        return terms.late(
            f"times {degree}", lambda x, n: (x * n**degree).astype(dtype), total, count
        )

    def _scattered(self, op: Op, fold: Fold) -> Late | None:
        """What a scatter starts from counts once, not once for each batch."""
        start, *rest = op.inputs
        if fold not in _CARRIED or not all(map(self._is_plain, rest)):
            return None
        nothing = jnp.full_like(self.own(start), fold.identity(start.dtype))
        total = self._carry(op.replay(nothing, *map(self.own, rest))[0], fold)
        first = self._finished(start)
        return first and Late(str(fold), start.shape, fold.combine, [first, total])

    def _carry(self, part: jax.Array, fold: Any = Fold.SUM) -> Late:
        dtype = late_dtype(part.dtype)
        part = part.astype(fold.carrier(dtype))
        if fold is Fold.SUM and self._repeats > 1 and dtype != jnp.bool_:
            part = part / self._repeats if is_float(part) else part // self._repeats
        part = jnp.where(self._real, part, fold.identity(part.dtype))
        label = f"{fold} {dtype}{list(part.shape)}"
        return Late(label, part.shape, lambda total: total.astype(dtype), part=part, fold=fold)

    # Rows that depend on totals.

    def _as_terms(self, value: Value, user: Op) -> list[Term] | None:
        if self._is_plain(value):
            return [Term.of(jnp.asarray(self.own(value), value.dtype))]
        if self._trails[value].rows:
            return self._terms.get(value) or self._without_length(value)
        if not is_float(value) or (total := self._finished(value)) is None:
            return None
        one = jnp.ones(value.shape, value.dtype)
        if user.name in ("mul", "div", "dot_general"):
            return [Term.of(one, total)]
        pivot = self._pivot(value)
        return [Term.of(pivot.part), Term.of(one, terms.late("sub", jnp.subtract, total, pivot))]

    def _weighted(self, comparison: Any) -> list[Term] | None:
        """A weight is zero, whatever the totals come to, where all of its terms are."""
        weights = self._as_terms(comparison.inputs[0], comparison)
        return weights and [Term.of(jnp.concatenate([rows != 0 for rows, _ in weights]).any(0))]

    def _power(self, op: Op) -> tuple[Value, int] | None:
        """Returns the base and the exponent of a small power, such as a norm's square."""
        exponent = {"square": 2, "integer_pow": op.params.get("y")}.get(op.name)
        if op.name == "pow" and not self._trails[op.inputs[1]].varies:
            exponent = self._trails[op.inputs[1]].number
        if exponent not in (1, 2, 3, 4) or op.inputs[0].shape != op.outputs[0].shape:
            return None
        base, inner = op.inputs[0], op.inputs[0].op
        if exponent % 2 or not inner or inner.name not in ("abs", "sqrt"):
            return base, int(exponent)
        halved = int(exponent) // (2 if inner.name == "sqrt" else 1)
        return (inner.inputs[0], halved) if inner.inputs[0].dtype == base.dtype else None

    def _without_length(self, value: Value) -> list[Term] | None:
        """Factors the batch's length out of rows, such as those of a mean's gradient."""
        trail, degree = self._trails[value], self._trails[value].degree
        if trail.coupled or trail.totals or degree is None or not is_float(value):
            return None
        count = self._carry(jnp.full((1,) * len(value.shape), self._size, value.dtype))
        factor = terms.late(f"power {degree}", lambda n: n**degree, count)
        return [Term.of(self.own(value) * self._size**-degree, factor)]

    def _pivot(self, value: Value) -> Late:
        own, number = jnp.asarray(self.own(value), value.dtype), len(self._pivots)
        pivot = jnp.where(jnp.isfinite(own), own, 0)
        if (given := self._given.get(number)) is not None and given.shape == value.shape:
            pivot = jnp.where(jnp.isfinite(given), given, pivot)
        late = Late(f"pivot {number} {value}", value.shape, jnp.asarray, part=pivot)
        return self._pivots.setdefault(number, late)


def _widely(op: Op, index: int, *args: Any) -> Any:
    """Runs an operation in wide floats, unless it has a body that was traced for narrow ones."""
    if op.name in WITH_BODIES or op.name.startswith(("scatter", "pure_callback")):
        types: list[Any] = [var.aval for var in op.eqn.invars]
        result = op.bind(*(x.astype(t.dtype) for x, t in zip(args, types, strict=True)))[index]
        return result.astype(late_dtype(result.dtype))
    named = [name for name in ("new_dtype", "preferred_element_type") if op.params.get(name)]
    return op.bind(*args, **{name: late_dtype(op.params[name]) for name in named})[index]


def _all(*flags: jax.Array) -> jax.Array:
    return jnp.stack(flags).all()


def _refuse(op: str) -> None:
    raise ValueError(
        f"{op} reads the length of the batch in a way that does not add up over batches. Count "
        "the examples with batch.mask.sum() instead."
    )
