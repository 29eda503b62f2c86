"""Gradient accumulation across calls of an optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jtrain._src.core.checks import check_flags, check_int, check_number
from jtrain._src.core.scalars import as_real, counter, increment, two_sum
from jtrain._src.core.tree import PyTree, dtype_of, find, is_float, select, wide_dtype, widen
from jtrain._src.cpu.skipping import when
from jtrain._src.optim.controls import require
from jtrain._src.optim.momentum import flatten_grads
from jtrain._src.sparse import rows
from jtrain._src.stats import grad_norm

# The sum or its update, the inner state, and whether the window counts.
_Carry = tuple[PyTree, optax.OptState, jax.Array]


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
      position: the calls so far in the open window.
      window_weight: their weight.
      total_weight: the weight of all calls since `init`.
      dropped: the windows that were dropped.
      poisoned: whether the open window had a non-finite gradient.
      closed: whether the last call closed a window.
      buffer: the open window's weighted sum, in at least float32. It means nothing at position 0.
      inner_state: the wrapped optimizer's state.
      total_weight_error: what rounding has left out of `total_weight` so far.
    """

    position: jax.Array
    window_weight: jax.Array
    total_weight: jax.Array
    dropped: jax.Array
    poisoned: jax.Array
    closed: jax.Array
    buffer: PyTree
    inner_state: optax.OptState
    total_weight_error: jax.Array


def accumulate(
    inner: optax.GradientTransformation, every: int, *, average: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Like `optax.MultiSteps`, but weighs each call, and can close a window early.

    It runs `inner` once for each window of `every` calls, and returns zero updates in between. Call
    `update(grads, state, params, weight=1.0, flush=False)` with the mean gradient `g` of a
    micro-batch and its total weight `w`. `flush=True` closes the window early.

    A call of zero weight adds nothing, whatever it holds. A window is dropped whole if it has no
    weight, or if a gradient or their sum is not finite. The next starts clean.

    Args:
      inner: any optax optimizer.
      every: the number of calls in a window.
      average: whether `inner` gets `sum(w*g) / sum(w)`. If false, it gets `sum(w*g)`, and runs in
        at least float32; a window whose update or state would overflow its own dtype is dropped.

    Returns:
      An optax transformation. `optax.tree.get` reads `position`, `window_weight`, `total_weight`
      and `dropped` from its state.

    Raises:
      ValueError: if `every` is below one.
      TypeError: from `update`, if a gradient is `Rows`. Put `densify` before it.

    Examples:
      >>> optimizer = jt.accumulate(optax.sgd(1.0), every=2)
      >>> _, state = optimizer.update(3.0, optimizer.init(0.0), weight=1)
      >>> float(optimizer.update(7.0, state, weight=3)[0])
      -6.0
    """
    # `optax.inject_hyperparams` turns every number into an array.
    if not isinstance(every, jax.Array):
        check_int("every", every)
    check_flags(average=average)
    inner = optax.with_extra_args_support(inner)

    def init(params: PyTree) -> AccumulateState:
        zeros = jax.tree.map(lambda p: jnp.zeros_like(p, wide_dtype(dtype_of(p))), params)
        weights = jnp.zeros((), float), jnp.zeros((), float)
        flags = jnp.zeros((), bool), jnp.zeros((), bool)
        rest = zeros, inner.init(params), jnp.zeros((), float)
        return AccumulateState(counter(), *weights, counter(), *flags, *rest)

    def update(
        updates: PyTree,
        state: AccumulateState,
        params: PyTree = None,
        *,
        weight: ArrayLike = 1.0,
        flush: ArrayLike = False,
        **extra: Any,
    ) -> tuple[PyTree, AccumulateState]:
        check_number("weight", weight)
        for name in find(updates, rows.Rows, "grads"):
            raise rows.NeedsDense(
                f"{name} is a Rows, but accumulate sums whole tables. {rows.DENSIFY}"
            )
        flatten_grads(updates, state.buffer)
        state = _add(state, updates, jnp.asarray(weight, state.window_weight.dtype))
        closes = (state.position >= every) | jnp.asarray(flush, bool)
        runs = closes & ~state.poisoned & (state.window_weight > 0)

        # Gradients that are each finite may still overflow in their sum.
        runs = when(
            runs, lambda _: jnp.isfinite(grad_norm((state.buffer, state.window_weight))), runs
        )
        offered = {"weight": state.window_weight, "flush": flush, **extra}

        def on_mean(carry: _Carry) -> _Carry:
            def mean(total: jax.Array, grad: Any) -> jax.Array:
                return (total / as_real(state.window_weight, total)).astype(_dtype(grad))

            means = jax.tree.map(mean, carry[0], updates)
            new = inner.update(means, carry[1], params, **offered)
            return new[0], new[1], carry[2]

        def on_sum(carry: _Carry) -> _Carry:
            # A sum may outgrow the gradients' dtype, although its update does not.
            totals = jax.tree.map(
                lambda x, g: x if is_float(g) else x.astype(_dtype(g)), carry[0], updates
            )
            new = inner.update(totals, _widened(carry[1]), _widened(params), **offered)
            fits = _fits(new, (updates, carry[1]))
            return new[0], select(fits, new[1], carry[1]), fits

        # The updates take the place of the sum, so a call in between writes no array of zeros.
        carry = state.buffer, state.inner_state, runs
        buffer, inner_state, runs = when(runs, on_mean if average else on_sum, carry)
        updates = jax.tree.map(
            lambda x, g: jnp.where(runs, x, 0).astype(_dtype(g)), buffer, updates
        )

        def clear(x: jax.Array) -> jax.Array:
            return jnp.where(closes, jnp.zeros_like(x), x)

        return updates, state._replace(
            position=clear(state.position),
            window_weight=clear(state.window_weight),
            dropped=increment(state.dropped, closes & ~runs),
            poisoned=clear(state.poisoned),
            closed=closes,
            buffer=buffer,
            inner_state=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _add(state: AccumulateState, grads: PyTree, weight: jax.Array) -> AccumulateState:
    """Adds one call to the window. What is not finite is noted, and stays out of the state."""
    valid = jnp.isfinite(weight) & (weight >= 0)
    adds = valid & (weight > 0) & jnp.isfinite(weight * grad_norm(grads))

    def add(total: jax.Array, grad: Any) -> jax.Array:
        if not is_float(grad):
            return jnp.zeros_like(total)
        weighted = as_real(weight, total) * jnp.asarray(grad, total.dtype)
        return jnp.where(state.position == 0, 0, total) + jnp.where(adds, weighted, 0)

    total, error = two_sum(
        state.total_weight, state.total_weight_error + jnp.where(valid, weight, 0)
    )
    return state._replace(
        position=state.position + 1,
        window_weight=state.window_weight + jnp.where(valid, weight, 0),
        total_weight=total,
        total_weight_error=error,
        poisoned=state.poisoned | (~adds & (weight != 0)),
        buffer=jax.tree.map(add, state.buffer, grads),
    )


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: widen(leaf) if is_float(leaf) else leaf, tree)


def _fits(wide: PyTree, like: PyTree) -> jax.Array:
    """Says whether all that is finite stays so in the dtypes of `like`."""
    fits = jnp.array(True)
    for x, narrow in zip(jax.tree.leaves(wide), jax.tree.leaves(like), strict=True):
        if is_float(narrow) and dtype_of(narrow) != dtype_of(x):
            fits &= (jnp.isfinite(x.astype(dtype_of(narrow))) | ~jnp.isfinite(x)).all()
    return fits


def _dtype(grad: Any) -> Any:
    """Optimizers cannot compute with `float0`, so such a gradient becomes integer zeros."""
    return jnp.int32 if dtype_of(grad) == jax.dtypes.float0 else dtype_of(grad)


def has_updated(opt_state: optax.OptState) -> jax.Array:
    """Says whether the last call closed a window of `accumulate`.

    A window that was dropped has closed too; `optax.tree.get(opt_state, "dropped")` counts those.

    Args:
      opt_state: an optax state that holds that of `accumulate`. If it holds several, any of them
        counts.

    Returns:
      A boolean scalar.

    Raises:
      ValueError: if `opt_state` holds no such state.

    Examples:
      >>> optimizer = jt.accumulate(optax.sgd(1.0), every=2)
      >>> bool(jt.has_updated(optimizer.update(1.0, optimizer.init(0.0))[1]))
      False
    """
    states = require(opt_state, AccumulateState, "has_updated", "accumulate").values()
    return jnp.stack([state.closed for state in states]).any(0)
