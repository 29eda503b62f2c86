import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtrain as jt

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 5)).astype(np.float32)
PARAMS = {"w": RNG.normal(size=(5, 6)), "bias": np.ones((1, 6)), "norm": jt.batchnorm_init(6)[0]}
STATE = {"norm": jt.batchnorm_init(6)[1], "theirs": jnp.zeros(6)}
CAUSES = {
    "no mask": "mask=batch.mask",
    "counts padding": "reads the length of the batch",
    "micro_batch": "depends on the split",
}


def check(fault=None, dtype=jnp.float32, offset=0):
    def loss_fn(params, state, batch):
        state, x = dict(state), (batch.data @ params["w"] + params["bias"]).astype(dtype)
        if fault == "foreign":
            mean = x.mean(0, where=batch.mask[:, None])
            x, state["theirs"] = x - mean[None], 0.9 * state["theirs"] + 0.1 * mean
        else:
            mask = None if fault == "no mask" else batch.mask
            x, state["norm"] = jt.batchnorm_apply(
                params["norm"], state["norm"], x, training=True, mask=mask
            )
        if fault == "shared key":
            x *= jax.random.bernoulli(batch.keys[0], 0.5, x.shape)
        else:
            x *= jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (6,)))(batch.keys)
        values = jnp.tanh(x + 1).sum(1) ** 2
        if fault == "counts padding":
            values *= batch.mask.mean()
        return jt.Loss(values, state=state)

    norm_over = "micro_batch" if fault == "micro_batch" else "batch"
    return jt.check_split(
        loss_fn, PARAMS, STATE, X + offset, norm_over=norm_over, key=jax.random.key(0)
    )


@pytest.mark.parametrize(
    "options",
    [{"dtype": jnp.bfloat16}, {"offset": 1e4}, {"fault": "foreign"}, {"fault": "shared key"}],
)
def test_rounding_alone_does_not_trip_it(options):
    report = check(**options)
    assert report.ok, report
    assert all(name in str(report) for name in ("4 micro-batches", "4 devices", "padding"))


@pytest.mark.parametrize("fault", CAUSES)
def test_each_cause_is_named_and_no_other(fault):
    report = check(fault)
    assert not report.ok
    assert [name for name, words in CAUSES.items() if words in str(report)] == [fault]
    assert fault != "micro_batch" or "Worst leaves: " in str(report)
