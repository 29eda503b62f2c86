"""A training script for the tests with real processes. It takes and prints one JSON object."""

import argparse
import itertools
import json
import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather

import jtrain as jt
from tests.data.sources import table
from tests.support import step_compilations

SIZE, BATCH, EPOCHS = 23, 5, 2


class Source:
    def __init__(self, size):
        self.x, self.reads = np.random.default_rng(0).normal(size=(size, 3)), []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.x[index], np.arange(SIZE) == index


def loss(params, state, batch, training):
    x, which = batch.data
    y, state = jt.batchnorm_apply(
        params["norm"], state, x @ params["w"], training=training, mask=batch.mask
    )
    if training and batch.keys is not None:
        y *= jax.vmap(lambda key: jax.random.bernoulli(key, 0.7, (3,)))(batch.keys)
    return jt.Loss(((jnp.tanh(y) - x) ** 2).sum(1), state=state, metrics=which)


def train_loss(*args):
    return loss(*args, training=True)


def test_loss(*args):
    return loss(*args, training=False)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_before_commit(step):
    """Dies when the checkpoint of `step` is written in full, but not yet renamed."""
    rename = os.rename
    os.rename = lambda a, b, **k: kill() if Path(b).name == str(step) else rename(a, b, **k)


def run(micro_batches=2, checkpoint=None, stop=None, kill_at=None, devices=None):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("data",))
    norm, layer = jt.batchnorm_init(3, dtype=float)
    trainer, source = jt.momentum_sgd(0.1, clip_threshold=1.0), Source(SIZE)
    state = jt.train_init(
        {"w": np.eye(3) + 0.1, "norm": norm}, layer, trainer, key=jax.random.key(0), mesh=mesh
    )
    if checkpoint and Path(checkpoint).exists():
        state = jt.checkpoint.restore(checkpoint, state)
    step = jt.make_train_step(
        train_loss, trainer, mesh=mesh, micro_batches=micro_batches, norm_over="batch"
    )
    dataset, start, seen = jt.DistributedDataset(source), int(state.step), []
    for batch in dataset.batches(
        BATCH, seed=1, epochs=EPOCHS, start=start, mesh=mesh, prefetch=0, last="pad"
    ):
        state, info = step(state, batch)
        seen += np.flatnonzero(info.metrics).tolist()
        if int(state.step) == kill_at:
            kill()
        if checkpoint and int(state.step) % 2 == 0:
            jt.checkpoint.save(checkpoint, state)
        if int(state.step) == stop:
            return {"seen": seen}
    reads, batches = list(source.reads), dataset.batches(BATCH, mesh=mesh, last="pad")
    precise = jt.recalibrate(train_loss, state.params, state.model_state, batches, mesh=mesh)
    score = jt.evaluate(test_loss, state.params, precise, batches, mesh=mesh)
    numbers = jax.tree.leaves((state.params, state.model_state, precise, score))
    numbers = np.concatenate([np.ravel(leaf) for leaf in jax.device_get(numbers)]).tolist()
    line, opt_state = jt.status(state.opt_state)
    step(state._replace(opt_state=jt.restart(opt_state, 0.5)), batch)
    return {
        "numbers": numbers,
        "status": line,
        "seen": seen,
        "reads": reads,
        "start": start,
    }


def stock():
    """Returns `loss(params, state, x)` with flax's batch norm and in-batch negatives, and those."""
    from flax import linen as nn

    norm = nn.BatchNorm(False, param_dtype=float, force_float32_reductions=False)
    model = nn.Sequential([nn.Dense(3, param_dtype=float), norm])
    x = Source(11).x
    with jax.numpy_rank_promotion("allow"):
        variables = jax.tree.map(np.float64, model.init(jax.random.key(0), x))

    def loss(params, state, x):
        with jax.numpy_rank_promotion("allow"):
            z, state = model.apply({"params": params, **state}, x, mutable="batch_stats")
        return -jnp.diag(jax.nn.log_softmax(z @ z.T)).mean(), state

    return loss, variables.pop("params"), variables, x


def stock_run():
    """Takes a step on 8 examples and one on 3, and predicts."""
    (loss, params, state, x), sgd = stock(), optax.sgd(1)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))

    def loss_fn(params, state, batch):
        value, state = loss(params, state, batch.data)
        return jt.Loss(value, state=state)

    run = jt.train_init(params, state, sgd, mesh=mesh)
    step = jt.make_train_step(loss_fn, sgd, mesh=mesh, micro_batches=2)
    for batch in jt.DistributedDataset(x).batches(8, mesh=mesh):
        run, _ = step(run, batch)
    padded = jt.DistributedDataset(x).batches(8, mesh=mesh, last="pad")
    rows = jt.predict(lambda *args: -args[2].data, None, None, padded, mesh=mesh)
    return [leaf.tolist() for leaf in jax.tree.leaves((run.params, run.model_state, rows))]


def sharded_run(folder=None, shape=(2, 2), data_axes="data"):
    """Takes six steps with Adam and a coupled loss, and saves in the background after every two."""
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    mesh, adam = jax.sharding.Mesh(devices, ("data", "model")), optax.adam(0.01, eps=1e-4)
    params = {"w": np.random.default_rng(0).normal(size=(2, 32, 32)) / 6}
    params = jax.device_put(params, jt.fsdp(params, mesh, min_size=0))
    state = jt.train_init(params, None, adam, mesh=mesh)
    if folder and Path(folder).exists():
        state = jt.checkpoint.restore(folder, state)

    def loss_fn(params, _, batch):
        z = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), batch.data, params["w"])[0]
        return -jnp.diag(jax.nn.log_softmax(z @ z.T / 8)).mean()

    where, start = {"mesh": mesh, "data_axes": data_axes}, int(state.step)
    step = jt.make_train_step(loss_fn, adam, micro_batches=2, **where)
    dataset = jt.DistributedDataset(np.random.default_rng(1).normal(size=(48, 32)))
    for number, batch in enumerate(
        dataset.batches(8, start=start, last="drop", **where), start + 1
    ):
        state, _ = step(state, batch)
        if folder and number % 2 == 0:
            jt.checkpoint.save(folder, state, wait=False)
    jt.checkpoint.wait()
    w = jax.jit(jnp.ravel, out_shardings=jax.NamedSharding(mesh, jax.P()))(state.params["w"])
    return {"start": start, "w": np.asarray(w)[::16].tolist()}


def mixed_batches(mesh=None, **options):
    """Returns the real rows of three global batches of an augmented mixture."""
    mixture = jt.mix([np.arange(7.0), 100 + np.arange(4.0)], [2, 1])
    batches = mixture.batches(
        5, seed=3, epochs=None, mesh=mesh, transform=lambda x, rng: x + rng.random(), **options
    )
    first = itertools.islice(batches, 3)
    return jt.predict(lambda *args: args[2].data, None, None, first, mesh=mesh).tolist()


def streamed(mesh, lengths, fail=False):
    """Counts how often `evaluate` sees each example, where each process has its own stream."""
    own = lengths[jax.process_index()]

    def loader():
        first = sum(map(sum, lengths[: jax.process_index()]))
        for rows in np.split(first + np.arange(sum(own)), np.cumsum(own))[:-1]:
            yield {"which": np.eye(SIZE)[rows], "name": [f"{row}.txt" for row in rows]}
        if fail and jax.process_index():
            raise OSError("bad sector")

    def loss_fn(params, state, batch):
        return jt.Loss(batch.data["which"].sum(1), metrics=batch.data["which"])

    try:
        score = jt.evaluate(loss_fn, None, None, jt.stream(loader(), mesh=mesh), mesh=mesh)
    except (OSError, RuntimeError) as error:
        return str(error)
    return np.rint(score.metrics * score.weight).tolist()


def whole(batches):
    """Returns the rows of each global batch, and its mask."""
    return [
        jax.tree.map(lambda x: process_allgather(x, tiled=True).tolist(), (b.data["x"], b.mask))
        for b in batches
    ]


def joined(mesh, lengths, masked=(), **options):
    """Example `i` of process `p` is `100 * p + i`. The processes in `masked` bring masks."""
    own = jax.process_index()

    def loader():
        rows = 100 * own + np.arange(sum(lengths[own]))
        for x in np.split(rows, np.cumsum(lengths[own], dtype=int))[:-1]:
            data = {"x": x, "name": x.astype(str), "scale": 0.5}
            yield jt.Batch(data, np.ones(len(x), bool)) if own in masked else data

    batches = list(jt.stream(loader(), mesh=mesh, **options))
    for batch in batches:  # A process has the strings of the rows that its devices hold.
        here = {x for shard in batch.data["x"].addressable_shards for x in shard.data.tolist()}
        assert batch.mask is not None or list(map(int, batch.data["name"])) == sorted(here)
    return whole(batches)


def outcome(call):
    try:
        return call()
    except ValueError as error:
        return str(error)


def unjoined(mesh):
    """Returns what becomes of each way to read without a mesh over all processes."""
    x, local = np.arange(4), jax.sharding.Mesh(np.array(jax.local_devices()), ("data",))
    own = jt.DistributedDataset(x, jax.process_count())
    ways = {
        "batches": lambda: jt.DistributedDataset(x).batches(4),
        "batches on a local mesh": lambda: jt.DistributedDataset(x).batches(4, mesh=local),
        "mixture": lambda: jt.mix([x], [1]).batches(4, epochs=None),
        "stream": lambda: jt.stream([x]),
        "stream on a local mesh": lambda: jt.stream([x], mesh=local),
        "all": lambda: jt.DistributedDataset(x, num_workers=1).batches(4, mesh=local),
        "part": lambda: own.batches(4),
        "part of a mixture": lambda: jt.mix([own], [1]).batches(4, epochs=None),
        "pmap": lambda: jt.DistributedDataset(x).batches(4, devices=1),
        "local": lambda: jt.stream([x], mesh=local, local=True),
        "local on a global mesh": lambda: jt.stream([x], mesh=mesh, local=True),
    }
    return {k: outcome(lambda way=way: next(iter(way())).data.tolist()) for k, way in ways.items()}


def apart(mesh):
    """Returns what becomes of runs whose processes would each train a model of their own."""
    local, sgd = jax.sharding.Mesh(np.array(jax.local_devices()), ("data",)), optax.sgd(1)

    def train(mesh):
        step = jt.make_train_step(lambda w, _, batch: w * batch.data, sgd, mesh=mesh)
        return step(jt.train_init(0.0, None, sgd, mesh=mesh), np.ones(2))[0].params.item()

    def seeded():
        return jt.train_init({"w": jnp.full(2, 1.0 + jax.process_index())}, None, sgd, mesh=mesh)

    return [outcome(lambda: train(None)), outcome(lambda: train(local)), outcome(seeded)]


def short(mesh):
    """Returns default batches from a source that tells which process read each example."""
    source = table(7, lambda i: {"x": i + jax.process_index() / 10})
    return [whole(jt.DistributedDataset(source).batches(size, mesh=mesh)) for size in (6, 4)]


def feeding(streams, joins=()):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    own = jax.process_index()
    uneven = [np.arange(1.0, 4), np.array([10.0])][: 2 - min(own, 1)]
    shuffled = np.random.default_rng(own).permutation(9)
    return {
        "unjoined": unjoined(mesh),
        "apart": apart(mesh),
        "short": short(mesh),
        "mixed": mixed_batches(mesh, start=2, workers=own),
        "streams": [streamed(mesh, *arguments) for arguments in streams],
        "joins": [joined(mesh, **arguments) for arguments in joins],
        "mean": jt.evaluate(
            lambda p, s, b: b.data.mean(), None, None, jt.stream(uneven, mesh=mesh), mesh=mesh
        ).loss.item(),
        "scalars": outcome(lambda: list(jt.stream([(np.ones(2), own)], mesh=mesh))),
        "orders": outcome(lambda: len(jt.DistributedDataset(shuffled).batches(4, mesh=mesh))),
    }


def disagreements():
    mesh, own, errors = (
        jax.sharding.Mesh(np.array(jax.devices()), ("data",)),
        jax.process_index(),
        [],
    )
    for size, options in [
        (SIZE + own, {}),
        (SIZE, {"batch_size": 4 + own}),
        (SIZE, {"seed": [None, 0][own]}),
        (SIZE, {"start": own}),
    ]:
        try:
            jt.DistributedDataset(Source(size)).batches(**{"batch_size": 4, **options}, mesh=mesh)
        except ValueError as error:
            errors.append(str(error))
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("settings", type=json.loads)
    settings = parser.parse_args().settings
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", settings.pop("local_devices", 1))
    address, processes, index = (settings.pop(name) for name in ("address", "processes", "index"))
    if processes > 1:
        jax.distributed.initialize(
            address,
            processes,
            index,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    if step := settings.pop("kill_in_save", None):
        kill_before_commit(step)
    if folder := settings.pop("sharded", None):
        runs = [sharded_run(folder), sharded_run(), sharded_run(data_axes="model")]
        print("\n" + json.dumps(runs))
        raise SystemExit
    if "streams" in settings:
        print("\n" + json.dumps(feeding(**settings)))
        raise SystemExit
    errors = disagreements() if settings.pop("disagree", False) else []
    coupled = stock_run() if settings.pop("stock", False) else None
    with step_compilations() as compilations:
        results = run(**settings) | {"stock": coupled}
    print("\n" + json.dumps({**results, "errors": errors, "compiled": len(compilations)}))
