"""What the rows of a lazy table owe for the steps that passed them by.

A step without a gradient is linear in a row's parameters and velocity:
`v' = mu*v` and `p' = (1 - decay)*(p + drift*v)`. It does not depend on the learning rate, which
is inside the velocity. Any number of such steps is again linear, `p' = a*p + b*v` and `v' = c*v`,
with a closed form while the three terms stay the same. When they change, each row's `(a, b, c)`
so far is written down, and the count starts again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtrain._core import rows
from jtrain._core.control import when
from jtrain._core.tree import PyTree, dtype_of, expand, wide_dtype, widen
from jtrain.optim.setting import as_real, counter

_NOTHING_OWED = (1.0, 0.0, 1.0)
# The count starts again well before it could overflow.
_LONGEST_COUNT = 2**30


class Account(NamedTuple):
    """For each row of one leaf: `(a, b, c)` as written down, and the step that they hold at."""

    owed: jax.Array
    since: jax.Array


class Ledger(NamedTuple):
    """The steps since the count started, their `(decay, mu, drift)`, and an account a leaf."""

    clock: jax.Array
    terms: jax.Array
    accounts: PyTree


def is_account(node: Any) -> bool:
    return isinstance(node, Account)


def open_ledger(params: PyTree) -> Ledger:
    """Any leaf may turn out to be a table, so each gets an account."""

    def account(leaf: Any) -> Account:
        length = jnp.shape(leaf)[:1]
        nothing = jnp.array(_NOTHING_OWED, jnp.finfo(wide_dtype(dtype_of(leaf))).dtype)
        return Account(jnp.broadcast_to(nothing, (*length, 3)), jnp.zeros(length, jnp.int32))

    return Ledger(counter(), jnp.array([0.0, 1.0, 0.0], float), jax.tree.map(account, params))


def owed_now(ledger: Ledger, account: Account) -> jax.Array:
    """Returns each row's `(a, b, c)` at the present step."""
    steps = (ledger.clock - account.since).astype(account.owed.dtype)
    decay, mu, drift = ledger.terms
    # The floor stands in for the logarithm of zero.
    log_keep, log_mu = jnp.maximum(jnp.log1p(-decay), -1e4), jnp.maximum(jnp.log(mu), -1e4)
    high, gap = jnp.maximum(log_keep, log_mu), -jnp.abs(log_keep - log_mu)
    log_keep, log_mu, high, gap, push = (
        x.astype(steps.dtype) for x in (log_keep, log_mu, high, gap, (1 - decay) * drift)
    )
    # The sum of mu**i * keep**(steps - 1 - i), in a form that holds when the two are close.
    series = jnp.where(
        gap == 0, steps, jnp.expm1(steps * gap) / jnp.where(gap == 0, 1, jnp.expm1(gap))
    )
    a, c = jnp.exp(steps * log_keep), jnp.exp(steps * log_mu)
    b = push * jnp.exp(jnp.maximum(steps - 1, 0) * high) * series
    a0, b0, c0 = jnp.unstack(account.owed, axis=-1)
    return jnp.stack([a * a0, a * b0 + b * c0, c * c0], -1)


def catch_up(
    ledger: Ledger, account: Account, param: jax.Array, velocity: jax.Array, ids: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the true parameters and velocity of the rows `ids`, or of all, in a wide dtype."""
    if ids is not None:
        account, param, velocity = jax.tree.map(
            lambda x: rows.take(x, ids), (account, param, velocity)
        )
    param, velocity = widen(param), widen(velocity)
    owed = jnp.unstack(owed_now(ledger, account), axis=-1)
    a, b, c = (expand(as_real(x, param), param.ndim) for x in owed)
    return a * param + b * velocity, c * velocity


def paid(account: Account, step: jax.Array, ids: Any = None) -> Account:
    """Notes that the rows `ids`, or all, owe nothing at `step`."""
    nothing = jnp.array(_NOTHING_OWED, account.owed.dtype)
    if ids is None:
        owed = jnp.zeros_like(account.owed) + jnp.broadcast_to(nothing, account.owed.shape)
        return Account(owed, jnp.full_like(account.since, step))
    return Account(
        account.owed.at[ids].set(nothing[None], mode="drop"),
        account.since.at[ids].set(step, mode="drop"),
    )


def write_down(ledger: Ledger, velocity_kept: float = 1.0) -> Ledger:
    """Starts the count again. This reads one account a row, and no table."""

    def fold(account: Account) -> Account:
        owed = owed_now(ledger, account).at[..., 2].multiply(velocity_kept)
        return Account(owed, jnp.zeros_like(account.since))

    accounts = jax.tree.map(fold, ledger.accounts, is_leaf=is_account)
    return Ledger(jnp.zeros_like(ledger.clock), ledger.terms, accounts)


def with_terms(ledger: Ledger, terms: jax.Array, go: jax.Array) -> Ledger:
    """Prepares for a step with these terms, if it goes ahead."""
    due = go & ((terms != ledger.terms).any() | (ledger.clock >= _LONGEST_COUNT))
    return when(due, lambda ledger: write_down(ledger)._replace(terms=terms), ledger)
