"""What a newcomer gets wrong, and the message that says what to do."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jtrain as jt
from jtrain.integrations.nnx import split

X = np.ones((4, 2), np.float32)


def mean(w, state, batch):
    return w * batch.data


@pytest.mark.parametrize(
    "loss_fn", [lambda w, _, b: b["x"], lambda w, _, b: jax.vmap(jax.random.normal)(b.keys)]
)
def test_an_error_in_the_loss_says_what_it_was_given(loss_fn):
    with pytest.raises(
        (TypeError, ValueError), match=r"batch.data is {'x': 'float32\[4,2.*no key="
    ):
        jt.accumulate_grads(loss_fn, 1.0, None, {"x": X})


def test_another_optimizer_in_the_step():
    with pytest.raises(ValueError, match="the same optimizer"):
        jt.make_train_step(mean, optax.adam(1))(jt.train_init(1.0, None, optax.sgd(1)), X)


def test_a_dataset_of_two_arguments_or_without_batches():
    with pytest.raises(TypeError, match="one tuple"):
        jt.DistributedDataset(X, X)
    with pytest.raises(TypeError, match=r"\.batches\(batch_size\)"):
        jt.evaluate(mean, 1.0, None, jt.DistributedDataset(X))


def test_a_filter_that_matches_nothing():
    with pytest.raises(ValueError, match="nothing would train"):
        split(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), None, wrt=nnx.LoRAParam)


def test_checkpoints(tmp_path):
    state = jt.train_init({"w": X}, None, optax.sgd(1))
    with pytest.raises(TypeError, match="directory first"):
        jt.checkpoint.save(state, str(tmp_path))
    jt.checkpoint.save(tmp_path, state)
    with pytest.raises(ValueError, match='only="params"'):
        jt.checkpoint.restore(tmp_path, state.params)
