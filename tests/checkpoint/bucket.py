"""A run in an emulated bucket. Run `python -m tests.checkpoint.bucket` in `environment`.

TensorStore and gcsfs read their addresses once, so this needs a process of its own.
"""

import contextlib
import os
import threading

import jax
import numpy as np
import optax
import pytest

import jtrain as jt
from jtrain._src.checkpoint import folders, locking, storage
from jtrain.checkpoint import restore, save, wait

RUN = "gs://bucket/my runs/a"


def environment(address):
    """Sends every request of each client to the emulator, those for credentials too."""
    return {
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "EPATH_USE_TF": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GCE_METADATA_ROOT": address,
        "GCE_METADATA_HOST": address,
        "NO_GCE_CHECK": "true",
        "no_proxy": "127.0.0.1",
    }


def main():
    import gcsfs
    from orbax.checkpoint._src.path import gcs_utils

    assert os.environ["STORAGE_EMULATOR_HOST"].startswith("http://127.0.0.1:")
    # Orbax asks for the kind of a bucket at an address that no variable changes.
    gcs_utils._get_bucket_info = lambda _: gcs_utils._BucketInfo()
    locking._RENEWAL = 0.1
    files = gcsfs.GCSFileSystem(use_listings_cache=False)  # As another process sees the bucket.

    def names():
        return sorted({path.removeprefix(RUN[5:]).split("/")[1] for path in files.find(RUN)})

    optimizer = optax.sgd(1.0)
    step = jt.make_train_step(lambda w, _, batch: (w * batch.data).sum(1), optimizer)

    def train(steps, **options):
        state = jt.train_init(np.zeros(2, "f"), None, optimizer, key=jax.random.key(0))
        with contextlib.suppress(FileNotFoundError):
            state = restore(RUN, state, settings={"seed": 0})
        start = int(state.step)
        for _ in range(start, steps):
            state, _ = step(state, np.array([[1.0, 2.0]]))
            save(RUN, state, keep=2, settings={"seed": 0}, **options)
        wait()
        assert state.params.tolist() == [-steps, -2 * steps]
        return start, state

    # It resumes and prunes, and deletes nothing else that is named like a step.
    files.pipe_file(f"{RUN}/1-notes/text", b"mine")
    files.pipe_file(f"{RUN}/0", b"mine")
    assert train(2)[0] == 0
    start, state = train(3, wait=False)
    assert (start, names()) == (2, ["0", "1-notes", "2", "3"])
    files.rm([f"{RUN}/0", f"{RUN}/1-notes/text"])
    assert restore(f"{RUN}/2", state).step == 2
    save(RUN, state)
    with pytest.raises(FileExistsError):
        save(RUN, state, step=1)

    # A damaged step does not count as kept, and is named.
    files.pipe_file(f"{RUN}/3/arrays/1/0", files.cat_file(f"{RUN}/2/arrays/1/0"))
    save(RUN, state, step=4, keep=2, settings={"seed": 0})
    assert names() == ["2", "4"]
    files.rm_file(f"{RUN}/4/arrays/1/0")
    with pytest.raises(ValueError, match=r"step 4 in gs://.*params cannot be read"):
        restore(RUN, state)

    # What a killed writer leaves is no step, and does not keep the next one out.
    files.rm_file(f"{RUN}/4/commit_success.txt")
    files.pipe_file(f"{RUN}/.writer-killed", b"7")
    assert (train(3)[0], names()) == (2, ["2", "3"])

    # A live writer does.
    holding, done = threading.Event(), threading.Event()

    def hold():
        with locking.held(folders.path_of(RUN)):
            holding.set()
            done.wait()

    other = threading.Thread(target=hold, daemon=True)
    other.start()
    holding.wait()
    with pytest.raises(BlockingIOError, match="Another process is saving"):
        train(4)
    done.set()
    other.join()
    assert names() == ["2", "3"]

    # One that stalled until it was taken for dead commits and prunes nothing.
    start_write = storage.start_write

    def outlasted(*args, **options):
        files.rm_file(f"{RUN}/{names()[0]}")
        return start_write(*args, **options)

    locking._RENEWAL, storage.start_write = 100, outlasted
    with pytest.raises(BlockingIOError):
        train(4)
    storage.start_write = start_write
    assert (train(4)[0], names()) == (3, ["3", "4"])

    # A step gets its score later, and then stays.
    state = restore(RUN, state)
    save(RUN, state, settings={"seed": 0}, score=1.0)
    save(RUN, state._replace(step=state.step + 1), keep=1, settings={"seed": 0}, score=0.5)
    assert (restore(RUN, state, step="best").step, names()) == (4, ["4", "5"])


if __name__ == "__main__":
    main()
