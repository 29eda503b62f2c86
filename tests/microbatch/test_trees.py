"""A budget alone finds the axes, cuts again inside, and computes the steps of a scan again."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jtrain as jt
from tests.support import assert_close, collectives, mesh_of, temporary_bytes

pytestmark = pytest.mark.usefixtures("broadcasting")
xent = optax.softmax_cross_entropy_with_integer_labels
KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(len(shape) + shape[0]).normal(size=shape) / shape[-1] ** 0.5


def fitted(fn, args, part, **options):
    """Checks a function in a part of its memory against the whole, and returns its plan."""
    whole = jax.jit(fn).lower(*args).compile()
    budget = int(whole.memory_analysis().temp_size_in_bytes / part)
    cut = jt.microbatch(fn, memory=budget, **options)
    compiled = jax.jit(cut).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget
    assert_close(compiled(*args), whole(*args))
    return cut.plan(*args)


@pytest.mark.every_jax
def test_the_words_of_a_large_vocabulary(x64):
    def loss(table, batch):
        return xent(batch[0] @ table.T, batch[1]).mean()

    args = normal(4001, 16), (normal(1, 61, 16), np.arange(61)[None] * 60)
    plan = fitted(jax.value_and_grad(loss), args, 16)
    assert plan.micro_batches == 1 and plan.work < 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadAttention(2, param_dtype=float)
        x += nn.Dropout(0.1, deterministic=False)(attention(nn.LayerNorm()(x), mask=mask))
        return x + nn.Dense(8, param_dtype=float)(nn.gelu(nn.Dense(32, param_dtype=float)(x))), None


class Language(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, ids):
        x, mask = nn.Embed(500, 8, param_dtype=float)(ids), nn.make_causal_mask(ids, dtype=bool)
        if self.scanned:
            rngs = {"params": True, "dropout": True}
            stack = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs=rngs, in_axes=nn.broadcast, length=3
            )
            x = stack()(x, mask)[0]
        else:
            x = Block()(x, mask)[0]
        return xent(nn.Dense(500, param_dtype=float)(x), jnp.roll(ids, -1, 1)).mean()


def language(batch, scanned=False):
    ids = np.random.default_rng(0).integers(500, size=(batch, 250))
    shapes = jax.eval_shape(Language(scanned).init, KEY, ids)
    params = jax.tree.map(lambda x: normal(*x.shape), shapes)
    return jax.grad(lambda p, ids: Language(scanned).apply(p, ids, rngs=KEY)), (params, ids)


@pytest.mark.parametrize("scanned", [False, True])
def test_the_positions_of_one_sequence(x64, scanned):
    plan = fitted(*language(1, scanned), 8)
    assert ("steps computed again" in str(plan)) == scanned and "test_trees.py" in str(plan)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.25])
@pytest.mark.every_jax
def test_a_mask_that_the_batch_shares_is_cut_inside_its_pieces(x64, explicit, dropout):
    def loss(w, x):
        h = (x @ w)[:, :, None]
        earlier = jnp.tril(jnp.ones((1, 1, 1024, 1024), bool))
        options = {"mask": earlier, "dropout_rate": dropout, "dropout_rng": KEY}
        return (nn.dot_product_attention(h, h, h, **options) ** 2).mean()

    mesh, sgd, w, x = mesh_of(2, explicit), optax.sgd(1), normal(2, 2), normal(2, 1024, 2)
    step = jt.make_train_step(lambda w, _, b: loss(w, b.data), sgd, mesh=mesh, memory=2**19)
    state = jt.train_init(w, None, sgd, mesh=mesh)
    assert_close(step(state, x)[0].params, w - jax.grad(loss)(w, x))


@pytest.mark.parametrize("window", [None, (20, 0)])
def test_the_mask_of_stock_attention_in_scanned_layers(window):
    def layer(x, w):
        h = x @ w
        return jax.nn.dot_product_attention(h, h, x, is_causal=True, local_window_size=window), None

    gradient = jax.grad(lambda ws, x: lax.scan(layer, x, ws)[0].sum())
    args = jnp.ones((3, 4, 4)), jnp.ones((1, 4096, 1, 4))
    assert jt.microbatch(gradient, memory=2**22).plan(*args).memory <= 2**22  # A mask takes 2**24.


FLOAT_MASKS = {
    "causal": lambda x, _: nn.make_causal_mask(x[..., 0]),
    "of flags": lambda x, real: nn.make_attention_mask(real > 0, real > 0, dtype=jnp.bfloat16),
    "of floats": lambda x, real: nn.make_attention_mask(real, real),
    "by hand": lambda x, real: (1 - jnp.triu(jnp.ones((x.shape[1],) * 2), 1)) * real[:, None, None],
    "of times": lambda x, at: abs(at[:, None, :, None] - at[:, None, None]) < 5,
    "combined": lambda x, real: nn.combine_masks(
        nn.make_causal_mask(real), nn.make_attention_mask(real, real, jnp.equal)
    ),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", FLOAT_MASKS)
def test_a_mask_of_floats_is_no_decision_to_store(name, batch):
    def loss(w, data):
        x, mask = data[0][:, :, None], FLOAT_MASKS[name](*data)
        for _ in range(2):
            x = nn.dot_product_attention(x @ w, x, x, mask=mask)
        return (x**2).mean()

    args = jnp.ones((2, 2)), (jnp.ones((batch, 4096, 2)), jnp.ones((batch, 4096)))
    assert jt.microbatch(jax.grad(loss), memory=2**21).plan(*args).memory <= 2**21  # Of 2**24.


def distances(w, clouds):
    z = jnp.tanh(clouds @ w)
    return jax.nn.logsumexp(-((z[:, :, None] - z[:, None]) ** 2).sum(-1), 2).mean()


CLOUDS = normal(3, 4), normal(4, 150, 3)


@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.every_jax
def test_inside_the_pieces_of_a_batch(x64, count):
    plan = fitted(jax.grad(distances), CLOUDS, 40, micro_batches=count)
    assert count is None or (plan.micro_batches == 2 and "   └─ " in str(plan))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.every_jax
def test_on_a_mesh_inner_cuts_send_nothing(x64, explicit, rows):
    mesh, sgd, (w, clouds) = mesh_of(2, explicit), optax.sgd(1), CLOUDS
    state, clouds = jt.train_init(w, None, sgd, mesh=mesh), clouds[:rows]
    step = jt.make_train_step(
        lambda w, _, b: distances(w, b.data), sgd, mesh=mesh, memory=2**17, donate=False
    )
    compiled = step.lower(state, clouds).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**17
    assert all(outside for _, _, outside in collectives(compiled))
    assert_close(step(state, clouds)[0].params, w - jax.grad(distances)(w, clouds))


def test_inside_a_piece_sharded_weights_are_gathered_layer_by_layer(x64):
    def loss(weights, clouds):
        def layer(x, w):
            z = jnp.tanh(x @ w) @ w.T
            return x + jax.nn.softmax(z @ z.mT) @ z, None

        return (lax.scan(layer, clouds @ weights[0], weights[1])[0] ** 2).mean()

    mesh, sgd, clouds = mesh_of(4), optax.sgd(1), normal(4, 96, 64)
    weights = normal(64, 32), normal(24, 32, 512)
    state = jt.train_init(jax.device_put(weights, jt.fsdp(weights, mesh)), None, sgd, mesh=mesh)
    step = jt.make_train_step(
        lambda w, _, b: loss(w, b.data), sgd, mesh=mesh, memory=weights[1].nbytes * 5 // 4
    )
    assert "steps computed again" in str(step.plan(state, clouds))
    wanted = jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, clouds))
    assert_close(step(state, clouds)[0].params, wanted)


def test_the_last_pass_of_attention_does_not_compute_the_scores_again(x64):
    def loss(ws, x):
        q, k, v = (jnp.tanh(x @ ws[0]) @ w for w in ws[1:])
        return jnp.tanh(jax.nn.softmax(q @ k.T) @ v).sum()

    # The first layer's gradient waits for all keys', and takes the queries' from the pass before.
    assert fitted(jax.grad(loss), (normal(4, 8, 8), normal(1024, 8)), 8).work < 1.2


def test_parts_that_need_different_axes(x64):
    def fn(a, b, _):
        return jnp.tanh(jnp.outer(a, a)).sum(1) @ a + jnp.exp(jnp.outer(b, b)).sum(0) @ b

    fitted(jax.grad(fn, (0, 1)), (normal(300), normal(280), np.ones(1)), 10)


def test_an_encoder_and_a_decoder_are_cut_together(x64):
    def loss(w, source, target):
        def attend(x, memory):
            return x + jax.nn.softmax(x @ w @ memory.T) @ memory

        encoded = attend(source, source)
        return (attend(attend(target, target), encoded) ** 2).mean()

    args = normal(4, 4), normal(400, 4), normal(300, 4)
    assert fitted(jax.grad(loss), args, 16, in_axes=(None, None, None)).work < 1.6


def test_the_logits_of_a_recurrent_network_whose_steps_are_computed_again(x64):
    model = nn.Sequential([nn.RNN(nn.LSTMCell(16, param_dtype=float)), nn.Dense(80)])
    x, labels = normal(1, 2001, 2), np.arange(2001)[None] % 80
    params = jax.tree.map(lambda p: normal(*p.shape), jax.eval_shape(model.init, KEY, x))
    plan = fitted(jax.grad(lambda p, x: xent(model.apply(p, x), labels).mean()), (params, x), 4)
    assert all(words in str(plan) for words in ("steps computed again", "pieces along"))


@pytest.mark.parametrize("longer", [lambda x: jnp.append(x, 1), lambda x: jnp.pad(x, (1, 2))])
@pytest.mark.every_jax
def test_an_axis_stays_cut_after_rows_are_added(x64, longer):
    def fn(x):
        return jnp.tanh(longer(x)[:, None] * jnp.arange(300.0)).var(1).sum()

    whole, x = jax.jit(jax.grad(fn)), normal(500)
    cut = jax.jit(jt.microbatch(jax.grad(fn), micro_batches=8))
    assert temporary_bytes(cut, x) < temporary_bytes(whole, x) / 4
    assert_close(cut(x), whole(x))


@pytest.mark.every_jax
def test_the_body_of_a_while_is_planned_where_it_stands(x64):
    def fn(x, _):
        def turn(c):
            return c[0] + 1, jax.nn.softmax(jnp.outer(c[1], c[1])) @ c[1] + c[1]

        return lax.while_loop(lambda c: c[0] < 3, turn, (0, x))[1]

    assert "in while" in str(fitted(fn, (normal(400), np.ones(1)), 10))


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.every_jax
def test_a_softmax_along_the_cut_takes_one_pass(x64, count):
    def fn(w, x):
        scores = jnp.outer(x, w) * jnp.array([1, 1e4, 1, 1]) + jnp.array([0, 0, -1e30, 0])
        scores = jnp.where(
            (jnp.arange(len(x)) < 9000)[:, None] & (jnp.arange(4) == 3), -np.inf, scores
        )
        return jnp.exp(scores - scores.max(0, keepdims=True)).sum(0), jax.nn.logsumexp(scores, 0)

    args, cut = (normal(4), 100 * normal(10_000)), jt.microbatch(fn, micro_batches=count)
    assert cut.plan(*args).passes == 1
    assert_close(cut(*args), fn(*args))


@pytest.mark.parametrize("placed", ["by jax", "by a constraint", "by device_put"])
@pytest.mark.every_jax
def test_a_constant_that_is_placed_on_a_mesh_stores_no_scores(x64, placed):
    """The gradient of `abs`, in a log-sum-exp, compares with a zero that jax 0.10 reshards."""
    everywhere = jax.NamedSharding(mesh_of(1), jax.P())

    def loss(left, right):
        scores = left @ right.T
        if placed == "by jax":
            return jax.nn.logsumexp(scores, 0).sum() + jax.nn.logsumexp(scores, 1).sum()
        if placed == "by a constraint":
            zero = lax.with_sharding_constraint(0.0, everywhere)
        else:
            _, zero = jax.device_put((1.0, 0.0), everywhere)
        return jnp.square(jnp.where(scores > zero, scores, 0).sum(0)).sum()

    fn = jax.grad(loss, (0, 1))
    args = jax.device_put((normal(1024, 4), normal(1025, 4)[1:]), everywhere)
    cut = jt.microbatch(fn, micro_batches=128, in_axes=(0, None))
    assert temporary_bytes(jax.jit(cut), *args) < 1024 * 1024  # A byte for each score.
    assert_close(cut(*args), fn(*args))


@pytest.mark.parametrize("mesh", [None, mesh_of(2)])
@pytest.mark.every_jax
def test_a_microbatch_inside_another_keeps_both_requests(x64, mesh):
    def each_point(points, z):
        return jax.nn.logsumexp(-((points[:, :, None] - z[:, None]) ** 2).sum(-1), 2)

    def loss(inner, w, clouds):
        z = jnp.tanh(clouds @ w)
        return inner(z, z).mean()

    def gradient(inner, count):
        fn = jax.grad(lambda *args: loss(inner, *args))
        return jax.jit(jt.microbatch(fn, micro_batches=count, mesh=mesh))

    inner = jt.microbatch(each_point, micro_batches=10, in_axes=(1, None))
    both, outer = gradient(inner, 2), gradient(each_point, 2)
    assert_close(both(*CLOUDS), jax.grad(distances)(*CLOUDS))
    assert temporary_bytes(both, *CLOUDS) < temporary_bytes(outer, *CLOUDS) / 4
    assert temporary_bytes(both, *CLOUDS) < 0.7 * temporary_bytes(gradient(inner, 1), *CLOUDS)


def test_a_refusal_names_what_sets_the_least_budget():
    def fn(x):
        return jnp.sort(jnp.outer(x, x).ravel())[::7].sum()

    with pytest.raises(ValueError, match=r"(?s)Nothing fits.*sort of float32\[40000\] at .*trees"):
        jt.microbatch(fn, memory=10_000).plan(np.ones(200, np.float32))


@pytest.mark.every_jax
def test_a_last_layer_and_attention_at_full_size_for_an_h100():
    def head(table, x, labels):
        return xent((x @ table.T).astype(jnp.float32), labels).mean()

    def attention(qkv):
        return (jax.nn.dot_product_attention(*qkv).astype(jnp.float32) ** 2).mean()

    def kind(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=card)

    card = jax.sharding.SingleDeviceSharding(jt.compile_only_devices("h100")[0])
    last_layer = kind(256_000, 2304), kind(8192, 2304), kind(8192, dtype=jnp.int32)
    for fn, args, budget, work in [
        (jax.value_and_grad(head, (0, 1)), last_layer, 2**27, 2),
        (jax.value_and_grad(attention), [(kind(1, 65_536, 8, 128),) * 3], 2**30, 1.5),
    ]:
        cut = jt.microbatch(fn, memory=budget)
        assert cut.plan(*args).work <= work and temporary_bytes(jax.jit(cut), *args) <= budget
