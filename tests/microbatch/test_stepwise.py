"""A loss on all steps of a scan fits in less memory than their stack."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jtrain as jt
from tests.microbatch.test_trees import KEY, fitted, normal

pytestmark = pytest.mark.usefixtures("broadcasting", "x64")
STEPS = 307  # No block's length divides it.
ARGS = normal(32, 32), normal(32, 32)[::-1], normal(STEPS, 32, 32)
LOSSES = {
    "distance from a target": lambda path, target: jnp.sqrt(((path - target) ** 2).mean()),
    "the last step": lambda path, _: (path[-1] ** 3).sum(),
    "all but the first steps": lambda path, _: (path[50:] ** 2).mean(),
    "two passes": lambda path, _: path.var(0).sum(),
    "a number for each step": lambda path, _: jnp.cos(path).mean((1, 2)).cumsum().var(),
    "noise": lambda path, _: ((path + jax.random.normal(KEY, path.shape)) ** 2).mean(),
    "another layout": lambda path, _: jax.nn.logsumexp(path.swapaxes(0, 1), (1, 2)).sum(),
}


def gradient(loss, reverse=False):
    def fn(rate, start, target):
        def step(u, _):
            u += 0.1 * rate * jnp.sin(jnp.roll(u, (1, 1), (0, 1)) - u)
            return u, u

        return loss(lax.scan(step, start, None, STEPS, reverse=reverse)[1], target)

    return jax.value_and_grad(fn, (0, 1))


@pytest.mark.parametrize("name", list(LOSSES)[1:])
def test_the_trajectory_never_exists(name):
    plan = fitted(gradient(LOSSES[name]), ARGS, 8, in_axes=(None,) * 3)
    assert plan.memory < ARGS[2].nbytes and "read step by step" in str(plan)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.every_jax
def test_a_target_for_each_step_is_not_copied(reverse):
    plan = fitted(gradient(LOSSES["distance from a target"], reverse), ARGS, 8)
    assert plan.memory < ARGS[2].nbytes and plan.work < 2


def test_steps_that_must_tie_with_their_maximum_are_computed_once():
    cut = jt.microbatch(gradient(lambda path, _: path.max(0).sum()), memory=ARGS[2].nbytes // 2)
    with pytest.raises(ValueError, match="Nothing fits") as refusal:
        cut.plan(*ARGS)
    assert "step by step" not in str(refusal.value)


def test_blocks_of_steps_beat_a_named_axis_with_joins_in_each_step():
    def fn(rate, start):
        def step(_, u):
            return u + rate * jnp.sin(jnp.roll(u, (1, 1), (0, 1)) - u)

        return lax.fori_loop(0, 400, step, start).var()

    plan = jt.microbatch(jax.grad(fn), memory=2**23).plan(normal(128, 128), normal(128, 128))
    assert plan.micro_batches == 1 and plan.work < 2
