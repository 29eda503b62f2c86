"""One network in each library and in plain code, with the same float64 weights."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jtrain as jt
from jtrain.integrations import equinox as jt_eqx
from jtrain.integrations import linen as jt_linen
from jtrain.integrations import nnx as jt_nnx
from tests.support import plain_batchnorm

SIZE, TOKENS, WIDTH, NAMES = 12, 2, 3, ("a", "b")
RNG = np.random.default_rng(0)
X = RNG.normal(5, 1, (SIZE, TOKENS, WIDTH))
WEIGHTS = {name: RNG.normal(size=(WIDTH, WIDTH)) for name in NAMES}
AFFINE = {name: RNG.uniform(0.5, 1.5, (2, WIDTH)) for name in NAMES}
STATS = {name: RNG.uniform(0.5, 1.5, (2, WIDTH)) for name in NAMES}


def values(y):
    return (y.sum((1, 2)) - 1) ** 2


def plain(rows, groups):
    """Returns the loss, and for each layer its (weight, scale, bias) gradients and statistics."""

    def objective(params):
        x, stats = X[rows], []
        for name, (weight, *affine) in zip(NAMES, params, strict=True):
            x, new = plain_batchnorm(affine, STATS[name], x @ weight, None, groups[rows])
            x = jnp.tanh(x)
            stats.append(tuple(new))
        return values(x).mean(), stats

    params = [(WEIGHTS[name], *AFFINE[name]) for name in NAMES]
    (loss, stats), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(params)
    return loss, grads, stats


class NNXBlock(nnx.Module):
    def __init__(self, name, norm):
        self.weight = nnx.Param(jnp.asarray(WEIGHTS[name]))
        self.norm = norm(WIDTH, momentum=0.9, rngs=nnx.Rngs(0))
        variables = self.norm.scale, self.norm.bias, self.norm.mean, self.norm.var
        for variable, value in zip(variables, (*AFFINE[name], *STATS[name]), strict=True):
            variable.set_value(jnp.asarray(value))

    def __call__(self, x):
        return jnp.tanh(self.norm(x @ self.weight[...]))


def read_nnx(blocks):
    grads = [(b.weight[...], b.norm.scale[...], b.norm.bias[...]) for b in blocks]
    return grads, [(b.norm.mean[...], b.norm.var[...]) for b in blocks]


def in_nnx(norm=jt_nnx.BatchNorm):
    """Like its siblings, returns `split`'s results and a way to read trees as `plain` has them."""
    model = nnx.Sequential(*(NNXBlock(name, norm) for name in NAMES))
    parts = jt_nnx.split(model, lambda model, batch: values(model(batch.data)))
    return *parts, lambda *trees: read_nnx(jt_nnx.merge(model, *trees).layers)


def in_nnx_scan():
    blocks = [NNXBlock(name, jt_nnx.BatchNorm) for name in NAMES]
    model = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)

    def loss(model, batch):
        scan = nnx.scan(nnx.remat(lambda x, block: block(x)), out_axes=nnx.Carry)
        return values(scan(batch.data, model))

    def read(*trees):
        stacked = jt_nnx.merge(model, *trees)
        return read_nnx([jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(NAMES))])

    return *jt_nnx.split(model, loss), read


class LinenBlock(linen.Module):
    norm: type

    @linen.compact
    def __call__(self, x, _=None):
        x = x @ self.param("weight", linen.initializers.zeros, (WIDTH, WIDTH))
        return jnp.tanh(self.norm(False, momentum=0.9, name="norm")(x)), None


class LinenNet(linen.Module):
    norm: type
    scan: bool

    @linen.compact
    def __call__(self, x):
        if self.scan:
            axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "length": len(NAMES)}
            scan = linen.scan(linen.remat(LinenBlock), split_rngs={"params": True}, **axes)
            return scan(self.norm, name="stack")(x, None)[0]
        for name in NAMES:
            x, _ = LinenBlock(self.norm, name=name)(x)
        return x


def in_linen(norm=jt_linen.BatchNorm, scan=False):
    def collection(layer):
        layers = {name: jax.tree.map(jnp.asarray, layer(name)) for name in NAMES}
        return (
            {"stack": jax.tree.map(lambda *x: jnp.stack(x), *layers.values())} if scan else layers
        )

    def layers(tree):
        if scan:
            return [jax.tree.map(lambda x, i=i: x[i], tree["stack"]) for i in range(len(NAMES))]
        return [tree[name] for name in NAMES]

    def read(*trees):
        variables = jt_linen.merge(*trees)
        return (
            [
                (b["weight"], b["norm"]["scale"], b["norm"]["bias"])
                for b in layers(variables["params"])
            ],
            [(b["norm"]["mean"], b["norm"]["var"]) for b in layers(variables["batch_stats"])],
        )

    variables = {
        "params": collection(
            lambda n: {"weight": WEIGHTS[n], "norm": {"scale": AFFINE[n][0], "bias": AFFINE[n][1]}}
        ),
        "batch_stats": collection(lambda n: {"norm": {"mean": STATS[n][0], "var": STATS[n][1]}}),
    }
    module = LinenNet(norm, scan)
    return *jt_linen.split(module, variables, lambda model, batch: values(model(batch.data))), read


def in_equinox(norm=jt_eqx.BatchNorm):
    def build():
        layers = []
        for name in NAMES:
            conv = eqx.nn.Conv1d(WIDTH, WIDTH, 1, use_bias=False, key=jax.random.key(0))
            layer = norm(WIDTH, "examples", momentum=0.9, mode="batch")
            layers += [
                eqx.tree_at(lambda m: m.weight, conv, jnp.asarray(WEIGHTS[name].T[..., None])),
                eqx.tree_at(lambda m: (m.weight, m.bias), layer, tuple(jnp.asarray(AFFINE[name]))),
                eqx.nn.Lambda(jnp.tanh),
            ]
        return eqx.nn.Sequential(layers)

    def loss(model, state, batch):
        mapped = jax.vmap(model, (0, None), (0, None), axis_name="examples")
        y, state = mapped(batch.data.swapaxes(1, 2), state)
        return jt.Loss(values(y), state=state)

    def read(*trees):
        new, state = jt_eqx.merge(model, *trees)
        pairs = list(zip(new.layers[::3], new.layers[1::3], strict=True))
        grads = [(conv.weight[..., 0].T, layer.weight, layer.bias) for conv, layer in pairs]
        return grads, [tuple(state.get(layer.index)) for _, layer in pairs]

    model, state = eqx.nn.make_with_state(build)()
    for name, layer in zip(NAMES, model.layers[1::3], strict=True):
        if isinstance(layer, jt_eqx.BatchNorm):
            state = state.set(layer.index, jt.BatchNormState(*STATS[name]))
    return *jt_eqx.split(model, state, loss), read


OURS = {
    "nnx": in_nnx,
    "nnx scan": in_nnx_scan,
    "linen": in_linen,
    "linen scan": functools.partial(in_linen, scan=True),
    "equinox": in_equinox,
}
THEIRS = {
    "nnx": functools.partial(in_nnx, nnx.BatchNorm),
    "linen": functools.partial(in_linen, linen.BatchNorm),
    "equinox": functools.partial(in_equinox, eqx.nn.BatchNorm),
}
