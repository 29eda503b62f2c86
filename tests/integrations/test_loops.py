"""Stock layers with state, streams and hooks train as in a plain loop of their own library."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jtrain as jt
from jtrain.integrations import equinox as jt_eqx
from jtrain.integrations import linen as jt_linen
from jtrain.integrations import nnx as jt_nnx
from tests.support import assert_close, mesh_of

pytestmark = pytest.mark.usefixtures("x64", "broadcasting")
RNG, KEY, WIDE = np.random.default_rng(0), jax.random.key(0), {"param_dtype": jnp.float64}
SGD = optax.sgd(0.1, momentum=0.5)
BATCHES = RNG.normal(size=(3, 6, 2, 4))


def wide(tree):
    return jax.tree.map(lambda x: x.astype(float) if x.dtype == jnp.float32 else x, tree)


def numbers(tree):
    return [x for x in jax.tree.leaves(tree) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


def train(loss_fn, params, state, batches, key=None, **options):
    run = jt.train_init(params, state, SGD, key=key, mesh=options.get("mesh"))
    step = jt.make_train_step(loss_fn, SGD, **{"micro_batches": 2} | options)
    for batch in batches:
        run, _ = step(run, batch)
    return run.params, run.model_state


def first_key(step):
    return jax.random.fold_in(jax.random.fold_in(KEY, step), 0)


def objective(y):
    return ((y - 0.5) ** 2).mean()


class Positive(nnx.Param):
    def get_value(self, **options):
        return jnp.exp(super().get_value(**options))


class Clipped(nnx.Module):
    def __init__(self, rngs):
        self.w = nnx.Param(jnp.array([5.0, -3, 0.5, 0.99]))
        self.calls = nnx.Variable(jnp.zeros((), int))

    def __call__(self, x):
        self.calls[...] += 1
        self.w[...] = jnp.clip(self.w[...], -1, 1)
        return x * self.w[...]


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.rngs = linear(rngs), nnx.Rngs(noise=1)

    def __call__(self, x):
        return self.linear(x) + jax.random.normal(self.rngs.noise(), x.shape)


class Stacked(nnx.Module):
    def __init__(self, rngs):
        def block(key):
            rngs = nnx.Rngs(key)
            return nnx.Sequential(
                linear(rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
            )

        self.blocks = nnx.vmap(block)(jax.random.split(rngs(), 2))

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, block: block(x)), out_axes=nnx.Carry)(x, self.blocks)


def linear(rngs):
    return nnx.Linear(4, 4, **WIDE, rngs=rngs)


NNX = {
    "batch norm": lambda r: nnx.Sequential(linear(r), nnx.BatchNorm(4, rngs=r)),
    "dropout": lambda r: nnx.Sequential(linear(r), nnx.Dropout(0.3, rngs=r)),
    "attention": lambda r: nnx.MultiHeadAttention(
        2, 4, dropout_rate=0.3, decode=False, deterministic=False, rngs=r
    ),
    "spectral norm": lambda r: nnx.SpectralNorm(linear(r), rngs=r),
    "weight norm": lambda r: nnx.WeightNorm(linear(r), rngs=r),
    "a recurrent cell": lambda r: nnx.RNN(nnx.GRUCell(4, 4, **WIDE, rngs=r), rngs=r),
    "a write": Clipped,
    "a stream": Noisy,
    "a scan": Stacked,
}


def widened(model):
    nnx.update(model, wide(nnx.state(model)))
    return model


@pytest.mark.parametrize("name", NNX)
def test_nnx(name):
    @nnx.jit
    def plain(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: objective(model(x)))(model))

    theirs, ours = (widened(NNX[name](nnx.Rngs(0))) for _ in range(2))
    optimizer = nnx.Optimizer(theirs, SGD, wrt=nnx.Param)
    for x in BATCHES:
        plain(theirs, optimizer, x)
    end = train(*jt_nnx.split(ours, lambda model, batch: objective(model(batch.data))), BATCHES)
    assert_close(numbers(nnx.state(jt_nnx.merge(ours, *end))), numbers(nnx.state(theirs)))


def test_a_get_value_of_its_own_runs_once():
    model = nnx.Dict(w=Positive(jnp.zeros(())))
    loss_fn, params, state = jt_nnx.split(model, lambda model, batch: model.w.get_value())
    result = jt.accumulate_grads(loss_fn, params, state, np.ones(2))
    assert (result.loss, result.grads, result.params) == (1, {"w": 1}, None)
    assert jt_nnx.merge(model, params, state).w.get_value() == 1


def test_parameters_that_flaxs_transformations_hand_back_are_not_written():
    parts = jt_nnx.split(widened(Stacked(nnx.Rngs(0))), lambda model, b: model(b.data))
    assert jt.accumulate_grads(*parts, BATCHES[0]).params is None


def test_an_nnx_dropout_without_a_stream_draws_from_the_runs_key():
    parts = jt_nnx.split(nnx.Dropout(0.5), lambda drop, b: (drop(b.data) - drop(b.data)) ** 2)
    a, b = (jt.accumulate_grads(*parts, np.ones(4000), key=jax.random.key(i)).loss for i in (0, 1))
    assert a != b and abs(a - 2) < 0.1


class Linen(nn.Module):
    name_of_layer: str

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, **WIDE)(x)
        match self.name_of_layer:
            case "batch norm":
                return nn.BatchNorm(False, force_float32_reductions=False, **WIDE)(x)
            case "dropout":
                return nn.Dropout(0.3, deterministic=False)(x)
            case "spectral norm":
                return nn.SpectralNorm(nn.Dense(4, **WIDE), **WIDE)(x, update_stats=True)
            case "weight norm":
                return nn.WeightNorm(nn.Dense(4, **WIDE))(x)
        return nn.RNN(nn.OptimizedLSTMCell(4, **WIDE))(x)


@pytest.mark.parametrize("name", ["batch norm", "dropout", "spectral norm", "weight norm", "lstm"])
def test_linen(name):
    module = Linen(name)
    start = wide(module.init(KEY, BATCHES[0]))

    @jax.jit
    def plain(params, state, opt_state, x, key):
        def loss(params):
            y, new = module.apply(
                {"params": params, **state}, x, rngs={"dropout": key}, mutable=list(state)
            )
            return objective(y), new

        grads, state = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = SGD.update(grads, opt_state)
        return optax.apply_updates(params, updates), state, opt_state

    state = {name: tree for name, tree in start.items() if name != "params"}
    theirs = start["params"], state, SGD.init(start["params"])
    for step, x in enumerate(BATCHES):
        theirs = plain(*theirs, x, first_key(step))
    parts = jt_linen.split(module, start, lambda model, batch: objective(model(batch.data)))
    assert_close(jt_linen.merge(*train(*parts, BATCHES, KEY)), {"params": theirs[0], **theirs[1]})


class Streams(nn.Module):
    @nn.compact
    def __call__(self, names, size):
        return [jax.random.normal(self.make_rng(name), (size,)) for name in names]


@pytest.mark.parametrize("names", [("dropout", "latent"), ("latent", "noise"), ("params", "noise")])
def test_linens_streams_are_independent(names):
    def loss(model, batch):
        return jnp.subtract(*model(names, len(batch.data))) ** 2

    parts = jt_linen.split(Streams(), {"params": {}}, loss, rngs=["noise"])
    assert abs(jt.accumulate_grads(*parts, np.ones(10_000), key=KEY).loss - 2) < 0.1


EQUINOX = {
    "batch norm": lambda: eqx.nn.BatchNorm(4, "examples", mode="batch"),
    "a moving batch norm": lambda: eqx.nn.BatchNorm(4, "examples", mode="ema"),
    "spectral norm": lambda: eqx.nn.SpectralNorm(eqx.nn.Linear(4, 4, key=KEY), "weight", key=KEY),
    "weight norm": lambda: eqx.nn.WeightNorm(eqx.nn.Linear(4, 4, key=KEY)),
    "dropout": lambda: eqx.nn.Dropout(0.3),
}


def equinox_parts(name):
    layers = [eqx.nn.Linear(4, 4, key=KEY), EQUINOX[name]()]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(layers)


def equinox_loss(model, state, batch):
    mapped = jax.vmap(model, (0, None), (0, None), axis_name="examples")
    y, state = mapped(batch.data[:, 0], state, key=batch.keys)
    return jt.Loss(objective(y), state=state)


@pytest.mark.parametrize("name", EQUINOX)
def test_equinox(name):
    @eqx.filter_jit
    def plain(model, state, opt_state, batch):
        def loss(model):
            result = equinox_loss(model, state, batch)
            return result.values, result.state

        grads, state = eqx.filter_grad(loss, has_aux=True)(model)
        updates, opt_state = SGD.update(grads, opt_state)
        return eqx.apply_updates(model, updates), state, opt_state

    model, state = equinox_parts(name)
    theirs = model, state, SGD.init(eqx.filter(model, eqx.is_inexact_array))
    for step, x in enumerate(BATCHES):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(KEY, step), np.arange(6))
        theirs = plain(*theirs, jt.Batch(x, keys=keys))
    ours = jt_eqx.merge(model, *train(*jt_eqx.split(model, state, equinox_loss), BATCHES, KEY))
    assert_close(*(numbers(eqx.filter(tree, eqx.is_array)) for tree in (ours, theirs[:2])))


def test_predict_takes_what_split_returns():
    x = np.concatenate(BATCHES)[:, 0]
    batches = np.split(x, [7])
    model = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    model.eval()
    assert_close(jt.predict(*jt_nnx.split(model, lambda m, b: m(b.data)), batches), model(x))

    variables = nn.Dense(3).init(KEY, x)
    parts = jt_linen.split(nn.Dense(3), variables, lambda m, b: (m(b.data), {"x": b.data}))
    assert_close(jt.predict(*parts, batches), (nn.Dense(3).apply(variables, x), {"x": x}))

    linear = eqx.nn.Linear(4, 3, key=KEY)
    parts = jt_eqx.split(linear, None, lambda m, _, b: jax.vmap(m)(b.data).argmax(1))
    assert_close(jt.predict(*parts, batches), jax.vmap(linear)(x).argmax(1))


@pytest.mark.parametrize("options", [{}, {"mesh": mesh_of(2), "memory": 2**20}])
def test_the_streams_of_a_model_advance_from_batch_to_batch(options):
    model = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    parts = jt_nnx.split(model, lambda model, batch: model(batch.data) ** 2)
    want = np.concatenate([model(x) ** 2 for x in BATCHES])
    assert_close(jt.predict(*parts, list(BATCHES), **options), want)
    assert_close(jt.evaluate(*parts, list(BATCHES), **options).loss, want.mean())


def stock_norms():
    def loss(model, batch):
        return model(batch.data)

    module = Linen("batch norm")
    yield jt_nnx.split(widened(NNX["batch norm"](nnx.Rngs(0))), loss)
    yield jt_nnx.split(widened(Stacked(nnx.Rngs(0))), loss)
    yield jt_linen.split(module, module.init(KEY, BATCHES[0]), loss)
    yield jt_eqx.split(*equinox_parts("batch norm"), equinox_loss)


def test_a_stock_batch_norm_in_training_is_neither_evaluated_nor_recalibrated():
    for parts in stock_norms():
        with pytest.raises(ValueError, match=r"in training.*evaluation mode"):
            jt.evaluate(*parts, list(BATCHES))
        with pytest.raises(ValueError, match=r"in training.*evaluation mode"):
            jt.predict(*parts, list(BATCHES))
        with pytest.raises(ValueError, match="import BatchNorm from jtrain"):
            jt.recalibrate(*parts, list(BATCHES))


def test_a_stock_batch_norm_beside_jtrains_is_not_passed_over():
    norms = (kind(4, rngs=nnx.Rngs(0)) for kind in (jt_nnx.BatchNorm, nnx.BatchNorm))
    parts = jt_nnx.split(widened(nnx.Sequential(*norms)), lambda model, b: model(b.data))
    with pytest.raises(ValueError, match=r"cannot pool state\['layers'\]\[1\]"):
        jt.recalibrate(*parts, list(BATCHES))


def test_state_that_only_watches_may_move_in_evaluation():
    def loss_fn(params, peak, batch):
        return jt.Loss(batch.data, state=jnp.maximum(peak, batch.data.max()))

    assert_close(jt.evaluate(loss_fn, None, 0.0, list(BATCHES)).loss, BATCHES.mean())


class Residual(nnx.Module):
    def __init__(self, rngs):
        self.stem, self.head = nnx.Conv(1, 4, (3, 3), rngs=rngs), nnx.Linear(4, 3, rngs=rngs)
        self.convs = nnx.List([nnx.Conv(4, 4, (3, 3), use_bias=False, rngs=rngs) for _ in range(2)])
        self.norms = nnx.List([nnx.BatchNorm(4, momentum=0.9, rngs=rngs) for _ in range(2)])

    def __call__(self, x):
        x = self.stem(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(x + norm(conv(x)))
        return self.head(x.mean((1, 2)))


def mixup(model, x, y, key):
    share, partner = jax.random.beta(key, 0.4, 0.4), jax.random.permutation(key, len(x))
    labels = jax.nn.one_hot(y, 3)
    x, labels = (share * a + (1 - share) * a[partner] for a in (x, labels))
    return optax.softmax_cross_entropy(model(x), labels).mean()


@pytest.mark.every_jax
@pytest.mark.parametrize("devices", [1, 4])
def test_a_residual_net_with_mixup_follows_a_plain_loop_on_default_batches(devices):
    @nnx.jit
    def plain(model, optimizer, x, y, key):
        optimizer.update(model, nnx.grad(mixup)(model, x, y, key))

    dataset = jt.DistributedDataset((RNG.normal(size=(19, 5, 5, 1)), RNG.integers(3, size=19)))
    theirs, ours = (widened(Residual(nnx.Rngs(0))) for _ in range(2))
    optimizer, mesh = nnx.Optimizer(theirs, SGD, wrt=nnx.Param), mesh_of(4) if devices > 1 else None
    for step, batch in enumerate(dataset.batches(8, seed=0, epochs=2)):
        plain(theirs, optimizer, *batch.data, first_key(step))
    parts = jt_nnx.split(ours, lambda model, batch: mixup(model, *batch.data, batch.keys[0]))
    end = train(
        *parts, dataset.batches(8, seed=0, epochs=2, mesh=mesh), KEY, mesh=mesh, micro_batches=1
    )
    assert_close(numbers(nnx.state(jt_nnx.merge(ours, *end))), numbers(nnx.state(theirs)))
