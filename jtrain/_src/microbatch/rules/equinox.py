"""Rules for equinox's `unvmap_any` and its like, which reduce over the examples of a `vmap`.

They are known by name, so equinox need not be installed. `graph.py` inlines its other primitives.

In general such a reduction is a join. But equinox's loops and checks, diffrax and lineax use it
only to skip work that no example needs, and promise each example the result that it would have
alone. Where one of them made it, a piece may therefore reduce over its own examples.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jtrain._src.core.extend import core
from jtrain._src.core.jaxprs import equations
from jtrain._src.microbatch.cuts import Cut, Fold, Piece
from jtrain._src.microbatch.graph import Op, bodies
from jtrain._src.microbatch.rules.factor import Dim, Factor, Rule, Way

_FOLDS = {"unvmap_any": Fold.OR, "unvmap_all": Fold.AND, "unvmap_max": Fold.MAX}
_SOLVERS = "/diffrax/_", "/lineax/_"


def _reduction(op: Op) -> Iterator[Factor]:
    return (Factor([Dim(axis)], [_FOLDS[op.name]]) for axis in range(len(op.inputs[0].shape)))


def _caller(eqn: core.JaxprEqn) -> str:
    """Returns the file that called a reduction, or an empty string if that is not known."""
    traceback, own = eqn.source_info.traceback, Path(jax.__file__).parent.as_posix() + "/"
    frames: list[Any] = traceback.frames if traceback else []
    files = (Path(frame.file_name).as_posix() for frame in frames)
    return next((f for f in files if not (f.startswith(own) or f.endswith("/_unvmap.py"))), "")


def reduces_examples(jaxpr: core.Jaxpr) -> bool:
    """Says whether a program has one of these reductions, of more than a scalar."""
    return any(name in _FOLDS and inputs[0].shape for name, inputs, _ in equations(jaxpr))


def is_own_loop(op: Op) -> bool:
    """Says whether equinox made a `while`, whose condition then ends in a marker that says so."""
    last = op.params["cond_jaxpr"].jaxpr.eqns[-1:]
    return any("equinox.internal.while_loop" in str(eqn.params.get("msg")) for eqn in last)


def within_piece(op: Op, cut: Cut, users: dict[Any, list[Op]]) -> Way | None:
    """Returns the way to reduce over a piece's own examples alone, if that changes no result."""
    if op.name not in _FOLDS:
        return None
    if not (_raises(op, users) or any(folder in _caller(op.eqn) for folder in _SOLVERS)):
        return None

    def run(piece: Piece, x: Any) -> list[Any]:
        return op.bind(piece.mask(x, cut, _FOLDS[op.name].identity(x.dtype)))

    return Way([cut], [None], run)


def _raises(op: Op, users: dict[Any, list[Op]]) -> bool:
    """Says whether a result serves only `error_if`, which any one piece may as well raise."""
    if op.name == "cond":
        return any(map(_is_error, bodies(op)[-1].ops))
    readers = [user for value in op.outputs for user in users[value]]
    passes = op.name in _FOLDS or op.name == "convert_element_type"
    return passes and bool(readers) and all(_raises(user, users) for user in readers)


def _is_error(op: Op) -> bool:
    function = getattr(op.params.get("callback"), "callback_func", None)
    return getattr(function, "__module__", None) == "equinox._errors"


RULES: dict[str, Rule] = dict.fromkeys(_FOLDS, _reduction)
