"""An optax optimizer takes the same steps in the step as in a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jtrain as jt
from tests.support import assert_close, mesh_of, temporary_bytes

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(10, 3)), RNG.normal(size=(3, 2))
SEARCH, ASCENT = ("value", "grad", "value_fn"), optax.chain(contrib.normalize(), optax.sgd(0.1))
ADAM = optax.adam(0.1)
# Each with the extra arguments that its documentation asks for.
OPTIMIZERS = {
    "lbfgs": (optax.lbfgs(), SEARCH),
    "backtracking": (optax.chain(optax.sgd(9), optax.scale_by_backtracking_linesearch(8)), SEARCH),
    "sam": (contrib.sam(optax.sgd(0.1), ASCENT), ()),
    "opaque sam": (contrib.sam(optax.sgd(0.1), ASCENT, opaque_mode=True), ("grad_fn",)),
    "sophia": (contrib.sophia(0.1, update_interval=2), ("obj_fn",)),
    "polyak": (optax.MultiSteps(optax.polyak_sgd(), 2), ("value",)),
    "jitted": (optax.GradientTransformation(ADAM.init, jax.jit(ADAM.update)), ()),
    "lookahead": (optax.lookahead(optax.sgd(0.1), 2, 0.5), ()),
}


def loss(w, x):
    return jnp.var(jnp.tanh(x @ w)) + jnp.sin(w).sum() ** 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_gets_the_extra_arguments_that_it_asks_for(name, x64):
    (optimizer, wanted), ahead = OPTIMIZERS[name], name == "lookahead"
    params = optax.LookaheadParams.init_synced(W) if ahead else W

    @jax.jit
    def plain(params, opt_state):
        value, grad = jax.value_and_grad(loss)(params.fast if ahead else params, X)
        extra = {"value": value, "grad": grad, "grad_fn": lambda w, _: jax.grad(loss)(w, X)}
        extra["value_fn"] = extra["obj_fn"] = lambda w: loss(w, X)
        updates, opt_state = optimizer.update(
            grad, opt_state, params, **{key: extra[key] for key in wanted}
        )
        return optax.apply_updates(params, updates), opt_state

    mesh = mesh_of(2) if "value_fn" in wanted else None
    step = jt.make_train_step(
        lambda w, _, b: loss(w, b.data), optimizer, micro_batches=3, mesh=mesh
    )
    state, opt_state = jt.train_init(params, None, optimizer), optimizer.init(params)
    for _ in range(4):
        (state, _), (params, opt_state) = step(state, X), plain(params, opt_state)
    assert_close(state.params, params)
    assert abs(jax.tree.leaves(params)[0] - W).max() > 1e-3


def test_it_need_not_name_the_arguments_that_it_refuses():
    def update(grads, state, params, *, value, **others):
        if others:
            raise TypeError("Too much.")
        return -value * grads, state

    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    step = jt.make_train_step(lambda w, _, batch: w * batch.data, optimizer)
    assert step(jt.train_init(1.0, None, optimizer), np.full(2, 3.0))[0].params == 1 - 3 * 3


def test_an_optimizer_that_fails_on_an_argument_is_not_run_without_it():
    def update(grads, state, params, *, value=None, **others):
        return grads if value is None else grads * len(value), state

    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    step = jt.make_train_step(lambda w, _, batch: w * batch.data, optimizer)
    with pytest.raises(TypeError, match="len"):
        step(jt.train_init(1.0, None, optimizer), np.ones(2))


def test_full_batch_lbfgs_runs_in_bounded_memory():
    x, lbfgs = np.ones((4096, 8), np.float32), optax.lbfgs(memory_size=2)
    state = jt.train_init(jnp.ones((8, 64)), None, lbfgs)
    whole, cut = (
        temporary_bytes(
            jt.make_train_step(lambda w, _, b: loss(w, b.data), lbfgs, micro_batches=count),
            state,
            x,
        )
        for count in (1, 32)
    )
    assert cut < whole / 8
