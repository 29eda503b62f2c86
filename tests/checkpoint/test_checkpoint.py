import json
import os
import resource
import shutil
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtrain as jt
from jtrain.checkpoint import restore, save, wait
from tests.support import ROOT, assert_close, assert_same, grid, mesh_of, running

STORED = ROOT / "tests" / "stored"
OPTIMIZER = optax.partition(
    {
        "table": jt.momentum_sgd(0.5, 0.5, clip_threshold=None, sparse_updates=False, lazy=True),
        "rest": optax.chain(jt.track_grad_stats(), jt.accumulate(jt.momentum(1.0), 3)),
    },
    {"table": "table", "rest": "rest"},
)


def fresh(mesh=None, rows=3):
    rest = {"w": jnp.zeros(()), "half": jnp.ones(2, jnp.bfloat16), "empty": jnp.ones((0, 2))}
    params = {"table": jnp.zeros((rows, 1)), "rest": rest}
    return jt.train_init(
        params, jt.batchnorm_init(1)[1], OPTIMIZER, key=jax.random.key(5), mesh=mesh
    )


def loss_fn(params, state, batch):
    return jt.Loss(
        jt.lookup(params["table"], batch.data)[:, 0] + params["rest"]["w"] * batch.data, state=state
    )


def train(state, ids, mesh=None):
    step = jt.make_train_step(loss_fn, OPTIMIZER, sparse=lambda data: {"table": data}, mesh=mesh)
    for row in ids:
        state, _ = step(state, np.array([row]))
    return state


def check_third_step(state, mesh=None):
    """After the ids 0 and 1, a window is open and row 0 has skipped a step of drift."""
    assert_same(jax.random.key_data(state.key), jax.random.key_data(jax.random.key(5)))
    state = train(state, [2], mesh)
    params, _ = jt.settle(state.params, state.opt_state)
    assert_close(
        (state.step, params["table"][:, 0], params["rest"]["w"]),
        (3, np.array([-0.875, -0.75, -0.5]), -1),
        1e-6,
    )


def at(step):
    return fresh()._replace(step=jnp.int32(step))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.every_jax
def test_a_run_goes_on_from_a_relative_path_on_other_devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("my runs/a", train(fresh(mesh_of(4)), [0, 1], mesh_of(4)))
    for mesh in (None, mesh_of(3, explicit=True)):
        like = fresh(mesh)
        state = restore("my runs/a", like)
        for got, want in zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True):
            assert (got.dtype, got.sharding, got.committed) == (
                want.dtype,
                want.sharding,
                want.committed,
            )
    check_third_step(state, mesh)


@pytest.mark.every_jax
def test_a_checkpoint_of_format_1_still_opens():
    check_third_step(restore(STORED / "checkpoint-1", fresh()))


@pytest.mark.every_jax
def test_the_data_order_of_format_1_still_holds():
    for sample in json.loads((STORED / "order-1.json").read_text()):
        batches = jt.DistributedDataset(range(sample["size"])).batches(
            8, seed=sample["seed"], epochs=None, start=sample["start"], devices=1
        )
        assert next(iter(batches)).data[0].tolist() == sample["batch"]


def test_the_latest_are_kept_and_none_is_overwritten(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        restore(tmp_path / "absent", fresh())
    for step in (8, 9, 10, 10):
        save(tmp_path, at(step), keep=2, settings={"seed": 1})
    assert (restore(tmp_path, fresh()).step, restore(tmp_path, fresh(), step=9).step) == (10, 9)
    before = contents(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"step 8.*\[9, 10\]"):
        restore(tmp_path, fresh(), step=8)
    for state in (at(3), at(10)._replace(key=jax.random.key(6))):
        with pytest.raises(FileExistsError, match="step 10"):
            save(tmp_path, state)
    with pytest.raises(ValueError, match=r"step 10.*params\['table'\] is float32\[3, 1\] there"):
        restore(tmp_path, fresh(rows=4))
    with pytest.raises(ValueError, match="seed 1, not 2"):
        restore(tmp_path, fresh(), settings={"seed": 2})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", ["cut", "gone", "other values", "manifest", "format"])
def test_damage_is_named_and_nothing_is_touched(tmp_path, damage):
    save(tmp_path, at(4))
    leaf, manifest, message = (
        tmp_path / "4/arrays/0/0",
        tmp_path / "4/manifest/metadata",
        r"step 4.*train_state\.step",
    )
    if damage == "cut":
        leaf.write_bytes(leaf.read_bytes()[:5])
    elif damage == "gone":
        leaf.unlink()
    elif damage == "other values":
        leaf.write_bytes(leaf.read_bytes().replace(b"\4\0\0\0", b"\5\0\0\0"))
    elif damage == "manifest":
        manifest.write_text(manifest.read_text()[:50])
        message = r"step 4.*manifest"
    else:
        manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 99'))
        message = r"format 99.*Upgrade"
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        restore(tmp_path, fresh())
    with pytest.raises(ValueError, match=message):
        save(tmp_path, at(4))
    assert contents(tmp_path) == before


def test_a_numbered_folder_that_is_no_checkpoint_is_never_deleted(tmp_path):
    (tmp_path / "1").mkdir()
    save(tmp_path, at(2), keep=1)
    assert (tmp_path / "1").exists()


# After a failed write, tensorstore may still report to the event loop that orbax has closed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("waiting", [True, False])
def test_a_disk_that_takes_no_more_loses_no_earlier_checkpoint(tmp_path, waiting):
    first = jt.train_init(np.random.default_rng(0).normal(size=2**20), None, optax.sgd(1.0))
    second, limits = first._replace(step=jnp.int32(1)), resource.getrlimit(resource.RLIMIT_FSIZE)
    save(tmp_path, first, keep=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"step 1.*File too large"):
            save(tmp_path, second, keep=1, wait=waiting)
            wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(restore(tmp_path, first), first)
    save(tmp_path, second, keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def steps_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.every_jax
def test_format_1_opens_on_a_mesh_in_part_and_under_a_new_save(tmp_path):
    folder, mesh = shutil.copytree(STORED / "checkpoint-1", tmp_path / "run"), mesh_of(3)
    like = fresh(mesh)
    table = jax.device_put(like.params["table"], NamedSharding(mesh, P("data")))
    state = restore(folder, like._replace(params=like.params | {"table": table}))
    assert state.params["table"].sharding == table.sharding
    part = restore(folder, like.params, only="params")
    assert_close(part["table"][:, 0], np.array([-0.75, -0.5, 0]), 1e-6)
    save(folder, state)
    save(folder, state, step=3, keep=1)
    assert steps_in(folder) == ["3"]
    check_third_step(restore(folder, fresh()))


@pytest.mark.every_jax
def test_the_checksum_of_format_2_is_as_the_manual_defines_it(tmp_path):
    x = np.arange(24.0).reshape(4, 6)
    save(tmp_path, jax.device_put(np.float32(x), NamedSharding(grid(), P("model", "data"))), step=0)
    save(tmp_path, x, step=1)
    for step, array in enumerate([np.float32(x), x]):
        total = 0
        for position, word in enumerate(array.ravel().view("<u4").tolist()):
            word = (word + position * 0x9E3779B9) % 2**32
            word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
            total += word ^ word >> 13
        manifest = json.loads((tmp_path / f"{step}/manifest/metadata").read_text())
        assert manifest["leaves"][0]["sum"] == total % 2**32
        assert manifest.pop("crc32") == zlib.crc32(json.dumps(manifest).encode())


@pytest.mark.parametrize("explicit", [False, True])
def test_a_sharded_state_goes_to_another_mesh_from_an_abstract_target(tmp_path, explicit):
    params, adam = (
        {"w": np.arange(48.0, dtype="f").reshape(4, 12), "b": np.ones(3, "f")},
        optax.adam(1),
    )

    def placed(mesh, put):
        sharded = jax.tree.map(put, params, jt.fsdp(params, mesh, min_size=8))
        return jt.train_init(sharded, None, adam, key=jax.random.key(1), mesh=mesh)

    mesh = grid(explicit)
    with jax.set_mesh(mesh):
        state = placed(mesh, jax.device_put)
        save(tmp_path, state)
        assert_same(restore(tmp_path, jax.eval_shape(lambda: state)).params, params)
    like = placed(mesh_of(3), lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s))
    got = restore(tmp_path, like)
    assert got.opt_state[0].mu["w"].addressable_shards[0].data.shape == (4, 4)
    assert_same(got.params, params)
    assert_same(restore(tmp_path, like.params, only="params"), params)
    with pytest.raises(ValueError, match="no leaves in a field 'weights'"):
        restore(tmp_path, like.params, only="weights")


def test_any_pytree_comes_back_as_it_was(tmp_path):
    arrays = [jnp.arange(3).astype(kind) for kind in ("bool", "bfloat16", "int4", "complex64")]
    host = [np.array([2**40]), np.array([0.1], ">f8"), np.float64(0.1), np.zeros((0, 2))]
    tree = {"arrays": arrays, "host": host, "plain": [2**70, 0.1, "é", True, None, jax.nn.relu]}
    with pytest.raises(TypeError, match="step="):
        save(tmp_path, tree)
    with pytest.raises(TypeError, match=r"tree\['x'\] is object"):
        save(tmp_path, {"x": object()}, step=1)
    save(tmp_path, tree, step=np.int64(1), settings={"seed": np.int64(0), "data": Path("x")})
    like = jax.tree.map(lambda x: x * False if hasattr(x, "dtype") else x, tree)
    like["plain"][:4] = 0, 0, "", False
    got = restore(tmp_path, like, settings={"seed": 0, "data": "x"})
    assert got["plain"] == tree["plain"]
    for new, old in zip(got["arrays"] + got["host"], arrays + host, strict=True):
        assert (type(new), new.dtype.name, new.tolist()) == (
            type(old),
            old.dtype.name,
            old.tolist(),
        )
    assert restore(tmp_path, like["plain"], only="plain") == tree["plain"]


def test_a_tree_may_be_donated_or_changed_while_it_is_saved(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 2**18)).astype("f")
    tree = [jax.device_put(x + 0, NamedSharding(mesh_of(4), P("data"))), jnp.array(x), x.copy()]
    save(tmp_path, tree, step=1, wait=False)
    tree[2][:] = 0
    tree[:2] = [jax.jit(lambda x: x * 0, donate_argnums=0)(leaf) for leaf in tree[:2]]
    assert_same(restore(tmp_path, tree), [x, x, x])


@pytest.mark.every_jax
def test_a_save_that_nothing_waits_for_ends_before_python_does(tmp_path):
    code = (
        "import atexit, sys, numpy; from jtrain.checkpoint import save, wait;"
        "atexit.register(wait); save(sys.argv[1], numpy.ones(2**22), step=1, wait=False)"
    )
    with running(["-c", code, tmp_path]) as (process,):
        errors = process.communicate(timeout=100)[1]
    assert restore(tmp_path, np.zeros(2**22)).all()
    assert "Traceback" not in errors


def test_every_damaged_shard_and_any_flipped_bit_of_the_manifest_is_named(tmp_path):
    tree = jax.device_put(dict.fromkeys("abc", np.arange(8)), NamedSharding(mesh_of(4), P("data")))
    save(tmp_path, tree, step=1)
    (tmp_path / "1/arrays/0/3").unlink()
    shutil.copy(tmp_path / "1/arrays/2/0", tmp_path / "1/arrays/2/1")
    with pytest.raises(ValueError, match=r"tree\['a'\] cannot be read; tree\['c'\] does not match"):
        restore(tmp_path, tree)
    manifest = tmp_path / "1/manifest/metadata"
    text = manifest.read_bytes()
    for at in range(0, len(text), 3):
        manifest.write_bytes(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        with pytest.raises(ValueError, match="its manifest"):
            restore(tmp_path, tree)


@pytest.mark.parametrize("other", [{"tree": np.ones(2)}, {"settings": {"seed": 2}}])
def test_another_run_is_never_pruned(tmp_path, other):
    run = {"tree": np.ones(1), "settings": {"seed": 1}}
    for step in (10, 20):
        save(tmp_path, step=step, **run)
    for step in (30, 40):
        save(tmp_path, step=step, keep=1, **(run | other))
    assert steps_in(tmp_path) == ["10", "20", "40"]


@pytest.mark.parametrize("restoring", [False, True])
def test_a_damaged_step_does_not_count_as_kept(tmp_path, restoring):
    for step in (1, 2):
        save(tmp_path, np.arange(4), step=step)
    chunk = tmp_path / "2/arrays/0/0"
    before = chunk.stat()
    chunk.write_bytes(bytes(before.st_size * restoring))
    if restoring:  # As when a disk rots, nothing but the contents has changed.
        os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
        restore(tmp_path, np.arange(4), step=1)
    save(tmp_path, np.arange(4), step=3, keep=2)
    assert steps_in(tmp_path) == ["1", "3"]


def test_no_mistaken_path_looks_like_a_fresh_start(tmp_path):
    save(tmp_path / "run", 7, step=5)
    assert restore(tmp_path / "run/5", 0) == 7
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    (tmp_path / "run/6").symlink_to(tmp_path / "unmounted")
    for path in ("file", "file/run", "link", "link/run", "run"):
        with pytest.raises((OSError, ValueError)) as caught:
            restore(tmp_path / path, 0)
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_linked_step_loses_only_its_link(tmp_path):
    save(tmp_path / "warm", 7, step=1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/1").symlink_to(tmp_path / "warm/1")
    save(tmp_path / "run", restore(tmp_path / "run", 0), step=2, keep=1)
    assert (steps_in(tmp_path / "run"), restore(tmp_path / "warm", 0)) == (["2"], 7)


@pytest.mark.every_jax
def test_a_run_of_format_1_goes_on_in_its_folder(tmp_path):
    folder = shutil.copytree(STORED / "checkpoint-1", tmp_path / "run")
    (first,) = folder.iterdir()
    settings = json.loads((first / "manifest" / "metadata").read_text())["settings"]
    state = restore(folder, jax.eval_shape(fresh))
    assert optax.tree.get(state.opt_state, "total_weight_error") == 0
    save(folder, state, settings=settings)
    save(folder, train(state, [2]), keep=1, settings=settings)
    assert [path.name for path in folder.iterdir()] == ["3"]
