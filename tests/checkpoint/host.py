"""One of two processes. Run `python -m tests.checkpoint.host ADDRESS INDEX FOLDER`."""

import json
import os
import resource
import sys
from pathlib import Path

import jax
import numpy as np

from jtrain.checkpoint import restore, save, wait


def cases(index, folder):
    """Yields what each case does in this process. All share one folder, and run in turn."""
    values = np.random.default_rng(0).normal(size=(2, 2**14)).astype("f")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    w = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    tree, run = {"w": w, "n": np.arange(3), "epoch": 1}, folder / "run"

    def saved(step, root=run, keep=2, **options):
        save(root, tree, step=step, keep=keep, **options)
        wait()
        return sorted(os.listdir(root))

    def restored():
        got = restore(run, tree)["w"].addressable_data(0)
        return np.array_equal(got[0], values[index])

    def blind(action):
        """As when a network file system shows one host an old listing."""
        listdir = os.listdir
        os.listdir = lambda path: [] if index and str(path) == str(run) else listdir(path)
        try:
            return action()
        finally:
            os.listdir = listdir

    def full_disk():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**12 if index else limits[0], limits[1]))
        try:
            saved(9, wait=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def after_damage():
        if index == 0:  # The other process reads this shard.
            (run / "3/arrays/2/1.0").write_bytes((run / "3/arrays/2/0.0").read_bytes())
        return saved(4, wait=False)

    def best_and_wider():
        with jax.enable_x64():
            like = tree | {"w": jax.ShapeDtypeStruct(w.shape, "float64", sharding=sharding)}
            got = restore(run, like, step="best")["w"].addressable_data(0)
            return got.dtype == "float64" and np.array_equal(got[0], values[index])

    yield "nothing yet", restored
    yield "first", lambda: saved(1) and saved(2)
    yield "array", lambda: save(run, tree | {"n": np.arange(3) + index}, step=9)
    yield "number", lambda: save(run, tree | {"epoch": index}, step=9)
    yield "leaves", lambda: save(run, tree | {"extra": np.ones(1) if index else None}, step=9)
    yield "step", lambda: saved(9 + index)
    yield "settings", lambda: saved(9, settings={"rank": index})
    yield "like", lambda: restore(run, tree | {"n": np.arange(3 + index)})
    yield "restored step", lambda: restore(run, tree, step=1 + index)
    yield "directories", lambda: saved(1, folder / f"own-{index}")
    yield "full disk", full_disk
    yield "old listing", lambda: blind(lambda: [save(run, tree, step=3, keep=2), restored()])
    yield "damage", after_damage
    yield "last", restored
    yield "score", lambda: saved(9, score=index)
    yield "scored", lambda: [saved(4, score=jax.jit(lambda w: w.max())(w)), saved(5, keep=1)][-1]
    yield "best", best_and_wider


def main(address, index, folder):
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    outcomes = {}
    for name, case in cases(index, folder):
        try:
            outcomes[name] = case()
        except (OSError, ValueError) as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
