"""What one batch adds to the loss and the metrics of one batch of all the examples."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtrain._src.core.batch import Batch, batch_size, map_rows
from jtrain._src.core.tree import PyTree, dtype_of, named_leaves, structure_of, wide_dtype
from jtrain._src.evaluation.tally import Evaluation, Scores
from jtrain._src.microbatch.graph import Op
from jtrain._src.nn.scope import Scope
from jtrain._src.trails.finish import Totals
from jtrain._src.trails.follow import Followed, follow
from jtrain._src.trails.totals import Splitter
from jtrain._src.trails.unrolling import with_totals_in_view
from jtrain._src.train.call import LossFn, Model
from jtrain._src.train.objective import Sums, add_up


def scores(
    loss_fn: LossFn, pivots: Mapping[int, Any], scope: Scope, params: Any, state: Any, batch: Batch
) -> Scores:
    """Returns what one batch adds to an evaluation."""
    scope = scope._replace(evaluating=True)
    model = Model(loss_fn, scope, params, state, batch)
    followed = follow(model.call, (params, state), batch, doubled=True)
    check_frozen(followed, followed.results.state)
    metrics = named_leaves(followed.results.loss.metrics, "Loss.metrics")
    # A batch of one may have squeezed its axis of examples away.
    for (name, trail), rowed in zip(metrics, model.rowed, strict=True):
        if trail.rows and not rowed and batch_size(batch) > 1:
            raise ValueError(
                f"{name} grows with the batch, but has no row for each example. Put the examples "
                "first, or reduce it over them. To keep every value, use predict."
            )
    trails = jax.tree.leaves(followed.results.loss)
    if all(trail.rows and not trail.totals and trail.degree == 0 for trail in trails):
        sums, totals = model(params, state, batch).sums, Totals.of({}, {})
    else:
        rows = [bool(trail.rows) for _, trail in metrics]
        sums, totals = _with_totals(model, scope, rows, pivots, (params, state), batch)
    return Scores.of(sums, totals)


def check_frozen(followed: Followed, state: PyTree = None) -> None:
    """Refuses any library's batch norm in training. `state` has the trails of the new state."""
    layers = sorted(repr(op) for op in followed.fed_back if _is_batch_norm(op))
    for name in normalising(followed, state) + layers:
        raise ValueError(
            f"{name} takes statistics of the batch that also act on its examples, as a batch norm "
            "does in training, so the result would depend on the batch size. Split the model in "
            "evaluation mode, or pass train=False."
        )


def _is_batch_norm(op: Op) -> bool:
    """Where the new state is not returned, only the name of the layer that was called tells."""
    frames = (frame for at in (op.origin, *op.callers) if at for frame in at.frames)
    return any(frame.function_name.endswith("BatchNorm.__call__") for frame in frames)


def normalising(followed: Followed, state: PyTree) -> list[str]:
    """Names the leaves of a state that keep totals which are fed back to the examples."""
    leaves = named_leaves(state, "state")
    return [name for name, trail in leaves if trail.totals & followed.fed_back and not trail.rows]


def _with_totals(
    model: Model,
    scope: Scope,
    rowed: list[bool],
    pivots: Mapping[int, Any],
    shared: tuple[PyTree, PyTree],
    batch: Batch,
) -> tuple[Sums, Totals]:
    def both(params: PyTree, state: PyTree, batch: Batch) -> tuple[Sums, Evaluation]:
        loss = model.call(params, state, batch).loss
        sums = add_up(loss, batch, scope, rowed)
        mean, weight, means = sums.means()
        # What has no rows is taken as it is, so that a count stays an exact integer.
        pairs = zip(jax.tree.leaves(means), jax.tree.leaves(loss.metrics), rowed, strict=True)
        metrics = [mean if rows else _reported(own, sums.examples) for mean, own, rows in pairs]
        mean = mean if loss.values.ndim else _reported(loss.values, weight).astype(mean.dtype)
        return sums, Evaluation(mean, weight, structure_of(means).unflatten(metrics))

    followed = with_totals_in_view(both, shared, batch)
    repeats = followed.size // batch_size(batch)
    shown = map_rows(lambda leaf: jnp.repeat(leaf, repeats, 0), batch) if repeats > 1 else batch
    mask: Any = batch.mask
    splitter = Splitter(followed, jax.tree.leaves((shared, shown)), mask.any(), repeats, pivots)
    sums, results = structure_of(followed.results).unflatten(followed.graph.outputs)
    own = model(*shared, batch).sums if repeats > 1 else jax.tree.map(splitter.own, sums)
    return own, splitter.totals(dict(named_leaves(results, "")))


def _reported(x: jax.Array, weight: jax.Array) -> jax.Array:
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.integer) else wide_dtype(dtype_of(x))
    return jnp.where(weight != 0, x.astype(dtype), 0)
