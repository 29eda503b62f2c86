"""The manual's table of libraries and kernels. `test_solvers.py` holds its rows for solvers."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import jtrain as jt
from tests.microbatch import foreign
from tests.microbatch.foreign import assert_documented, normal
from tests.support import assert_close, temporary_bytes

pytestmark = pytest.mark.usefixtures("broadcasting")
KEY = np.array([0, 1], np.uint32)


def flash_attention(q, k, v):
    attention = pytest.importorskip(
        "jax.experimental.pallas.ops.gpu.attention", reason="The newest jax has no such kernel."
    )
    blocks = attention.BlockSizes(*[16] * 6)
    return attention.mha(q, k, v, None, causal=True, block_sizes=blocks, interpret=True)


def gated(gate):
    """A wide layer, times something that is made from it and has no gradient."""

    def loss(w, x):
        hidden = jnp.tanh(x @ w)
        return jnp.mean(hidden * gate(lax.stop_gradient(hidden)))

    return lambda: (loss, (normal(8, 256), normal(1024, 8)))


def in_numpy(x):
    return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")


def by_own_place(x):
    def kernel(x, out):
        out[pl.program_id(0)] = jnp.sin(x[pl.program_id(0)])

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, like, grid=(len(x),), interpret=True)(x)


def flattened_tokens():
    def loss(table, ids):
        logp = jax.nn.log_softmax(table[ids[:, :-1]] @ table.T).reshape(-1, len(table))
        return -logp[jnp.arange(len(logp)).reshape(-1, 1), ids[:, 1:].reshape(-1, 1)].mean()

    return loss, (normal(512, 8), np.arange(32 * 33).reshape(32, 33) % 512)


def topics():
    import numpyro
    from numpyro import distributions

    def model(params, x):
        with numpyro.plate("documents", len(x)):
            shares = numpyro.sample("shares", distributions.Dirichlet(jnp.ones(16)))
            numpyro.sample("x", distributions.Normal(shares @ params[0]).to_event(1), obs=x)

    def guide(params, x):
        with numpyro.plate("documents", len(x)):
            numpyro.sample("shares", distributions.Dirichlet(jax.nn.softplus(x @ params[1])))

    def loss(params, x):
        return numpyro.infer.Trace_ELBO().loss(KEY, {}, model, guide, params, x) / len(x)

    return loss, ((normal(16, 8), normal(8, 16) / 4), normal(1001, 8))


SAVING = {
    "Pallas attention": lambda: foreign.transformer(flash_attention, layers=1, width=32),
    "`ragged_dot`": lambda: foreign.transformer(mix=foreign.ragged_experts, layers=1),
    "a callback or FFI call under `vmap`": gated(jax.vmap(in_numpy)),
    "any code that is declared `separable`": gated(jt.separable(in_numpy)),
    "PyTorch's `gather` as torchax writes it": flattened_tokens,
    "numpyro": topics,
}
LOSING = {
    "any other callback or FFI call": gated(in_numpy),
    "a Pallas kernel that finds its rows by `program_id`": gated(by_own_place),
    "`poisson` from one key": gated(lambda x: jax.random.poisson(KEY, 1 + x)),
}


@pytest.mark.parametrize("name", SAVING | LOSING)
def test_eight_pieces_keep_what_the_manual_says(name, request):
    if is_wide := name != "Pallas attention":  # JAX's kernel cannot be traced with x64.
        request.getfixturevalue("x64")
    loss, args = (SAVING | LOSING)[name]()
    whole = jax.jit(jax.value_and_grad(loss))
    cut = jax.jit(jt.microbatch(jax.value_and_grad(loss), micro_batches=8))
    warns = pytest.warns(UserWarning, match="saves little memory.*because")
    with warns if name in LOSING else contextlib.nullcontext():
        kept = temporary_bytes(cut, *args) / temporary_bytes(whole, *args)
    assert_documented(name, kept)
    if name in SAVING:
        assert kept <= 1 / 3
        assert_close(cut(*args), whole(*args), 1e-9 if is_wide else 1e-4)
