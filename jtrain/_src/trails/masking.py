"""Reading from a traced loss which results have rows, and whether masked rows reach any."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jtrain._src.core.batch import Batch, PaddingError
from jtrain._src.core.tree import PyTree
from jtrain._src.trails.follow import follow
from jtrain._src.trails.trail import Cause, Leak, telling

_CAUSES = {
    Cause.UNMASKED: (
        "{op} lets examples meet, but ignores batch.mask, so the batch's padding would count. "
        "Leave the masked rows out of it, as x.mean(where=batch.mask) does."
    ),
    Cause.CROSSED: (
        "batch.mask is laid along another axis than the examples in {op}, so the wrong elements "
        "would be left out. Put the examples on the first axis of a batch norm's input and of the "
        "losses, as (examples, tokens, ...), and flatten only in that order."
    ),
    Cause.LOST: (
        "jtrain cannot follow the examples through {op}, so it cannot tell whether the rows that "
        "batch.mask marks as padding reach the others."
    ),
    Cause.STEPWISE: (
        "{op} goes through the examples one by one or in chunks, so jtrain cannot tell whether "
        "the rows that batch.mask marks as padding reach the others."
    ),
    Cause.NAN: (
        "The rows that batch.mask marks as padding are NaN in {op}, which would spoil the "
        "gradient. Leave batch.mask out of what is computed within one example, such as a mean "
        "over its tokens: masked rows hold a real example."
    ),
    Cause.LENGTH: (
        "{op} reads the length of the batch, as a plain mean does, and that counts its padding. "
        "Count the examples with batch.mask.sum(), or write x.mean(where=batch.mask)."
    ),
}
_WITHOUT_MASK = (
    'Any loss is exact on batches without a mask: take batches(..., last="short") or last="drop", '
    "or a stream without batch_size."
)


def check_masked(fn: Callable[..., Any], shared: Sequence[Any], batch: Batch, copies: bool) -> None:
    """Raises unless `fn(*shared, batch)` is shown to be what the real rows alone would give."""
    trails = jax.tree.leaves(follow(fn, shared, batch, doubled=True, copies=copies).results)
    lengths = [Leak(trail.sized_by, Cause.LENGTH) for trail in trails if trail.degree != 0]
    if leak := telling([*(trail.leak for trail in trails), *lengths]):
        op, cause = leak
        raise PaddingError(f"{_CAUSES[cause].format(op=op or 'The loss')} {_WITHOUT_MASK}")


def needs_mask(call: Callable[..., Any], shared: Sequence[Any], batch: Batch) -> bool:
    """Says whether examples meet in a `Called` loss, or leave rows in its state."""
    called = follow(call, shared, batch, doubled=False).results
    meet = any(trail.totals or trail.coupled for trail in jax.tree.leaves(called))
    return meet or any(trail.rows for trail in jax.tree.leaves(called.state))


def row_axes(fn: Callable[..., PyTree], shared: Sequence[Any], batch: Batch) -> list[set[int]]:
    """Returns, for each array that `fn(*shared, batch)` gives, the axes along its examples."""
    followed = follow(fn, shared, batch, doubled=False)
    if not all(trail.rows for trail in jax.tree.leaves(followed.results)):
        followed = follow(fn, shared, batch, doubled=True)
    # A function that takes one size of batch only is believed where its rows were lost from view.
    return [
        {cut.axis for cut in trail.rows} or ({0} if trail.leak and not followed.twins else set())
        for trail in jax.tree.leaves(followed.results)
    ]
