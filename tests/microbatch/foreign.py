"""Small models on kernels and other libraries' code, each as a loss with its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental import pallas as pl

from tests.support import ROOT

BLOCK = 16


def assert_documented(name, kept):
    """Holds the share of the memory that was kept to its row in the manual's table."""
    lines = (ROOT / "docs" / "libraries.md").read_text().splitlines()
    row = next(line for line in lines if line.startswith(f"| {name} |"))
    assert abs(float(row.split("|")[-2]) - kept) <= 0.05, f"{name} keeps {kept:.2f}"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def plain_attention(q, k, v):
    """Causal attention on arrays of (batch, time, heads, width)."""
    scores = jnp.einsum("bthd,bshd->bhts", q, k)
    causal = np.tri(q.shape[1], dtype=bool)[None, None]
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.where(causal, scores, -np.inf)), v)


def _weights(q, k, first):
    scores = q @ k.T
    rows, columns = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (0, 1))
    return jax.nn.softmax(jnp.where(first + rows >= columns, scores, -np.inf))


def _forward_kernel(q, k, v, out):
    out[...] = _weights(q[...], k[...], pl.program_id(2) * BLOCK) @ v[...]


def _backward_kernel(q, k, v, dout, dq, dk, dv):
    _, pull_back = jax.vjp(lambda q, k, v: _weights(q, k, 0) @ v, q[...], k[...], v[...])
    dq[...], dk[...], dv[...] = pull_back(dout[...])


@jax.custom_vjp
def pallas_attention(q, k, v):
    batch, time, heads, width = q.shape
    block = pl.BlockSpec((None, BLOCK, None, width), lambda b, h, t: (b, t, h, 0))
    whole = pl.BlockSpec((None, time, None, width), lambda b, h, t: (b, 0, h, 0))
    specs = {"in_specs": [block, whole, whole], "out_specs": block}
    grid, like = (batch, heads, time // BLOCK), jax.ShapeDtypeStruct(q.shape, q.dtype)
    return pl.pallas_call(_forward_kernel, like, grid=grid, interpret=True, **specs)(q, k, v)


def _backward(operands, dout):
    batch, time, heads, width = dout.shape
    whole = pl.BlockSpec((None, time, None, width), lambda b, h: (b, 0, h, 0))
    specs = {"in_specs": [whole] * 4, "out_specs": (whole,) * 3}
    like = (jax.ShapeDtypeStruct(dout.shape, dout.dtype),) * 3
    call = pl.pallas_call(_backward_kernel, like, grid=(batch, heads), interpret=True, **specs)
    return call(*operands, dout)


pallas_attention.defvjp(lambda *operands: (pallas_attention(*operands), operands), _backward)


def dense_layer(p, x):
    return jax.nn.gelu(x @ p["up"][0]) @ p["down"][0]


def _routes(p, x):
    return lax.top_k(jax.nn.softmax(x @ p["router"]), 2)


def plain_experts(p, x):
    """Every expert takes every token, and those that were not chosen get no weight."""
    gates, chosen = _routes(p, x)
    shares = (gates[..., None] * jax.nn.one_hot(chosen, len(p["up"]), dtype=x.dtype)).sum(-2)
    hidden = jax.nn.gelu(jnp.einsum("btd,edh->bteh", x, p["up"]))
    return jnp.einsum("bte,bteh,ehd->btd", shares, hidden, p["down"])


def ragged_experts(p, x, combine="gather"):
    """No token is dropped: all are sorted by expert, and put back by a gather or a scatter."""
    tokens = x.reshape(-1, x.shape[-1])
    gates, chosen = _routes(p, tokens)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(p["up"])).astype(np.int32)
    hidden = jax.nn.gelu(lax.ragged_dot(tokens[order // 2], p["up"], sizes))
    out = lax.ragged_dot(hidden, p["down"], sizes)
    if combine == "scatter":
        weighted = out * gates.ravel()[order, None]
        return jnp.zeros_like(tokens).at[order // 2].add(weighted).reshape(x.shape)
    out = out[jnp.argsort(order)].reshape(len(tokens), 2, -1)
    return (out * gates[..., None]).sum(1).reshape(x.shape)


def transformer(attend=plain_attention, mix=dense_layer, batch=32, time=32, layers=2, width=16):
    def loss(params, ids):
        x = params["table"][ids]
        for p in params["layers"]:
            q, k, v = ((x @ w).reshape(*ids.shape, 2, -1) for w in p["qkv"])
            x += attend(q, k, v).reshape(x.shape)
            x += mix(p, jax.nn.standardize(x))
        logits = x @ params["table"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, 1)).mean()

    shapes = {
        "qkv": (3, width, width),
        "router": (width, 4),
        "up": (4, width, 4 * width),
        "down": (4, 4 * width, width),
    }
    each = [{k: normal(*s, seed=i) / 4 for k, s in shapes.items()} for i in range(layers)]
    ids = np.random.default_rng(0).integers(64, size=(batch, time))
    return loss, jax.tree.map(jnp.asarray, ({"table": normal(64, width) / 2, "layers": each}, ids))
