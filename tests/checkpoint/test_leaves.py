"""Dtypes, memory spaces and lazy tables."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtrain as jt
from jtrain.checkpoint import restore, save
from tests.support import assert_close, assert_same, grid, mesh_of

pytestmark = pytest.mark.every_jax
DTYPES = """bool int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64
float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2
float8_e5m2fnuz float8_e8m0fnu bfloat16 float16 float32 float64 complex64 complex128"""


def test_every_dtype_of_jax_comes_back_from_the_host_or_from_devices(tmp_path, x64):
    values = np.array([[1, -2, 0.5, 3], [-1, 2, 1.5, 1]])
    host = {}
    for name in DTYPES.split():
        floats = jnp.issubdtype(jnp.dtype(name), jnp.inexact)
        host[name] = (values if floats else values.astype(int)).astype(jnp.dtype(name))
    host["float8_e8m0fnu"] = np.exp2(values.astype(int)).astype(jnp.float8_e8m0fnu)
    host["scalar"] = np.array(3, jnp.uint4)
    spread = NamedSharding(mesh_of(2), P("data"))
    devices = {k: jax.device_put(x, spread if x.ndim else None) for k, x in host.items()}
    for step, (tree, like) in enumerate([(host, devices), (devices, host)]):
        save(tmp_path, tree, step=step)
        for name, got in restore(tmp_path, like).items():
            want = type(like[name]), host[name].dtype, host[name].tolist()
            assert (type(got), got.dtype, got.tolist()) == want


@pytest.mark.parametrize("dtype", [np.longdouble, "m8[s]", ml_dtypes.float6_e2m3fn, "U1"])
def test_any_other_dtype_is_refused_before_anything_is_written(tmp_path, dtype):
    with pytest.raises(TypeError, match=r"tree\['x'\] is .*Convert it"):
        save(tmp_path / "run", {"x": np.zeros(2, dtype)}, step=1)
    assert not (tmp_path / "run").exists()


def test_a_large_array_has_the_manuals_checksum_on_the_host_and_in_shards(tmp_path):
    x = np.random.default_rng(0).integers(2**32, size=(2, 3, 50_002), dtype=np.uint32)
    words = (x.ravel() + 0x9E3779B9 * np.arange(x.size, dtype=np.uint64)) % 2**32
    words = (words ^ words >> 16) * 0x85EBCA6B % 2**32
    sharded = jax.device_put(x, NamedSharding(grid(), P("model", None, "data")))
    save(tmp_path, [x, np.asfortranarray(x), sharded], step=0)
    entries = json.loads((tmp_path / "0/manifest/metadata").read_text())["leaves"]
    assert [entry["sum"] for entry in entries] == [(words ^ words >> 13).sum() % 2**32] * 3


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("saved", ["pinned_host", "device"])
def test_a_leaf_comes_back_in_the_memory_space_of_like(tmp_path, saved, explicit):
    values = {"w": np.arange(8, dtype="f"), "narrow": np.arange(8).astype(jnp.uint4)}
    mesh = mesh_of(4, explicit)

    def placed(kind):
        whole = NamedSharding(mesh, P(), memory_kind=kind)
        return jax.device_put(values, whole.update(spec=P("data"))) | {
            "one": jax.device_put(1.5, jnp.zeros(()).sharding.with_memory_kind(kind)),
            "key": jax.device_put(jax.random.key(3), whole),
            "empty": jax.device_put(np.ones(0, "f"), whole),
        }

    save(tmp_path, placed(saved), step=1)
    for kind in ("pinned_host", "device"):
        like = placed(kind)
        abstract = {
            k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for k, x in like.items()
        }
        for got in (restore(tmp_path, like), restore(tmp_path, abstract)):
            for name, leaf in got.items():
                assert leaf.sharding.memory_kind == kind
                assert leaf.sharding.is_equivalent_to(like[name].sharding, leaf.ndim)
            assert_same([got["w"], got["narrow"], got["one"]], [np.arange(8), np.arange(8), 1.5])
            assert jax.random.key_data(got["key"]).tolist() == [0, 3]
    on_host = NamedSharding(mesh.abstract_mesh, P(), memory_kind="pinned_host")
    got = restore(tmp_path, jax.ShapeDtypeStruct((8,), "f", sharding=on_host), only="w")
    assert got.sharding.memory_kind == "pinned_host"


TRAINER = jt.momentum_sgd(
    0.5, 0.5, clip_threshold=None, weight_decay=0.25, sparse_updates=False, lazy=True
)
OPTIMIZER = optax.chain(jt.track_grad_stats(), TRAINER)


def trained(state, ids, mesh=None):
    def loss_fn(params, _, batch):
        return jt.lookup(params["table"], batch.data)[:, 0] + params["bias"]

    step = jt.make_train_step(loss_fn, OPTIMIZER, sparse=lambda data: {"table": data}, mesh=mesh)
    for row in ids:
        state, _ = step(state, np.full(2, row))
    return state


def fresh(mesh=None):
    table = jax.device_put(np.ones((4, 1), "f"), mesh and NamedSharding(mesh, P("data")))
    return jt.train_init({"table": table, "bias": jnp.ones(())}, None, OPTIMIZER, mesh=mesh)


def by_the_dense_rule(ids):
    values, velocity = np.ones(5), np.zeros(5)
    for row in ids:
        velocity = 0.5 * velocity - 0.5 * np.isin(range(5), [row, 4])
        values = 0.75 * (values + velocity)
    return {"table": values[:4, None], "bias": values[4]}


@pytest.fixture(scope="module")
def lazy_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lazy")
    save(folder, trained(fresh(), [0, 1, 1]))
    return folder


@pytest.mark.parametrize("place", ["device", "numpy", "auto", "explicit", "pinned_host"])
def test_parameters_that_are_read_alone_are_settled(lazy_run, place):
    like = fresh(None if place in ("device", "numpy") else mesh_of(2, place == "explicit")).params
    if place == "pinned_host":
        like = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(place)), like)
    like = jax.device_get(like) if place == "numpy" else like
    got = restore(lazy_run, like, only="params")
    assert_close(got, by_the_dense_rule([0, 1, 1]), 1e-6)
    placements = [
        (type(x), x.dtype, getattr(x, "sharding", None)) for x in (got["table"], like["table"])
    ]
    assert placements[0] == placements[1]


def test_a_lazy_run_goes_on_from_parts_that_were_read_apart(lazy_run):
    like = fresh()
    parts = {
        name: restore(lazy_run, getattr(like, name), only=name) for name in ("params", "opt_state")
    }
    state = trained(like._replace(**parts), [2, 0])
    assert_close(
        jt.settle(state.params, state.opt_state)[0], by_the_dense_rule([0, 1, 1, 2, 0]), 1e-6
    )


def test_a_whole_state_is_as_unsettled_as_it_was(lazy_run):
    state = restore(lazy_run, fresh())
    with pytest.raises(ValueError, match="settle"):
        jt.lookup(state.params["table"], np.array([0]))
    assert_close(jt.settle(state.params, state.opt_state)[0], by_the_dense_rule([0, 1, 1]), 1e-6)


def test_a_state_that_is_stacked_for_pmap_is_settled_too(lazy_run, tmp_path):
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), restore(lazy_run, fresh()))
    save(tmp_path, stacked)
    want = jax.tree.map(lambda x: np.stack([x, x]), by_the_dense_rule([0, 1, 1]))
    assert_close(restore(tmp_path, stacked.params, only="params"), want, 1e-6)


def test_a_part_of_another_tree_is_refused_while_it_may_be_unsettled(lazy_run, tmp_path):
    state, want = restore(lazy_run, fresh()), by_the_dense_rule([0, 1, 1])
    tree = {"model": state.params, "optimizer": state.opt_state, "epoch": 3}
    save(tmp_path, tree, step=1)
    with pytest.raises(ValueError, match=r"lazy=True.*whole tree.*settle"):
        restore(tmp_path, state.params, only="model")
    assert restore(tmp_path, 0, only="epoch") == 3
    whole = restore(tmp_path, tree)
    params, opt_state = jt.settle(whole["model"], whole["optimizer"])
    save(tmp_path, {"model": params, "optimizer": opt_state}, step=2)
    assert_close(restore(tmp_path, params, only="model"), want, 1e-6)
