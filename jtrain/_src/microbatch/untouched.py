"""Computes outside the loops those results of a loop or a branch that no piece touches.

Examples are a threaded key, and the steps at which a solver has kept checkpoints.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtrain._src.core.extend import core, partial_eval
from jtrain._src.core.jaxprs import prune
from jtrain._src.microbatch.cuts import typed_as
from jtrain._src.microbatch.graph import Op, Value


def untouched(op: Op, known: Sequence[int], wanted: Sequence[int]) -> core.Jaxpr:
    """Returns the program from the `known` operands to the `wanted` results, by their indices."""

    def fn(*args: Any) -> list[Any]:
        given = dict(zip(known, args, strict=True))
        filled = [given[i] if i in given else _blank(v) for i, v in enumerate(op.inputs)]
        results = _narrowed(op, wanted, filled) if op.name == "while" else op.replay(*filled)
        return [results[i] for i in wanted]

    return prune(jax.make_jaxpr(fn)(*(op.inputs[i].aval for i in known)))


def _blank(value: Value) -> jax.Array:
    sharding = value.aval.sharding if any(value.aval.sharding.spec) else None
    return typed_as(jnp.zeros(value.shape, value.dtype, out_sharding=sharding), value.aval)


def _narrowed(op: Op, wanted: Sequence[int], args: list[Any]) -> list[Any]:
    """Runs a `while` with only the carries that some of them need. JAX prunes no `while`."""
    tests, consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    start = args[tests + consts :]
    going, tested = _pruned(op.params["cond_jaxpr"], [True])
    kept = [i in wanted or read for i, read in enumerate(tested[tests:])]
    for _ in range(len(start) + 1):  # Each round but the last keeps one more carry.
        step, reads = _pruned(op.params["body_jaxpr"], kept)
        needed = [a or b for a, b in zip(kept, reads[consts:], strict=True)]
        if needed == kept:
            break
        kept = needed

    def spread(carry: Sequence[Any]) -> list[Any]:
        rest = iter(carry)
        return [next(rest) if keep else None for keep in kept]

    end = lax.while_loop(
        lambda carry: going(*args[:tests], *spread(carry))[0],
        lambda carry: step(*args[tests : tests + consts], *spread(carry)),
        list(itertools.compress(start, kept)),
    )
    return spread(end)


def _pruned(program: Any, results: list[bool]) -> tuple[Any, list[bool]]:
    """Returns a function for some of a program's results, and which arguments it reads."""
    jaxpr, reads = partial_eval.dce_jaxpr(program.jaxpr, results)

    def fn(*args: Any) -> list[Any]:
        return list(jax.core.eval_jaxpr(jaxpr, program.consts, *itertools.compress(args, reads)))

    return fn, list(reads)
