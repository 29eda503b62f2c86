"""The arrays and the manifest of one step, which orbax writes and reads."""

import asyncio
import functools
import itertools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtrain._src.core.extras import need


@functools.cache
def orbax() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Its own, on the newest jax.
        module = need("orbax.checkpoint", "checkpoint")
    logging.getLogger("absl").addFilter(_relevant)
    return module


def _relevant(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in str(record.msg)  # Logged at every save without it.


def start_write(
    folder: Any,
    arrays: dict[int, Any],
    manifest: Any,
    *,
    barrier: Callable[[], None],
    before_commit: Callable[[], None],
) -> Callable[[], None]:
    """Takes this process's shards off the devices. The result waits until the step is committed.

    Every process calls `barrier` where it must wait for the others. The first one calls
    `before_commit` when all have written.
    """
    ocp = orbax()
    # Sharing out a replicated array costs a copy, which pays only if other processes then help.
    shards = ocp.type_handlers.ArrayHandler(use_replica_parallel=jax.process_count() > 1)
    kinds = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, shards), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    # One Zarr array for each leaf, so that damage has a name.
    zarr = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=False, type_handler_registry=kinds
    )
    registry = ocp.handlers.create_default_handler_registry(
        arrays=zarr, manifest=ocp.JsonCheckpointHandler()
    )
    items = {"manifest": ocp.args.JsonSave(manifest)}
    if arrays:
        items["arrays"] = ocp.args.PyTreeSave({str(i): array for i, array in arrays.items()})
    # Orbax's manager would list the folder on each process, and prune before anything is read back.
    writer = ocp.AsyncCheckpointer(
        ocp.CompositeCheckpointHandler(handler_registry=registry),
        async_options=ocp.AsyncOptions(
            barrier_sync_fn=lambda **_: barrier(), post_finalization_callback=before_commit
        ),
    )
    writer.save(folder, args=ocp.args.Composite(**items))

    def finish() -> None:
        try:
            writer.close()
        except ValueError as error:  # How the storage layer reports a full disk.
            cause = str(error).split(" [source locations")[0]
            raise OSError(
                f"Could not save step {folder.name} in {folder.parent}: {cause}"
            ) from error

    return finish


def read_arrays(folder: Any, shardings: dict[int, Any]) -> dict[int, Any]:
    """Reads this process's shards of some leaves, or all of one whose sharding is None.

    A leaf that cannot be read comes as its error, and the others are still read.
    """
    handlers = orbax().type_handlers
    context = handlers.get_ts_context()

    async def one(number: int, sharding: Any) -> Any:
        info = _info(folder, number, context)
        if sharding is None:
            return (await handlers.NumpyHandler().deserialize([info]))[0]
        place = handlers.ArrayRestoreArgs(sharding=sharding)
        return (await handlers.ArrayHandler().deserialize([info], [place]))[0]

    async def every() -> dict[int, Any]:
        reads = itertools.starmap(one, shardings.items())
        found = await asyncio.gather(*reads, return_exceptions=True)
        others = asyncio.all_tasks() - {asyncio.current_task()}  # A failed leaf's other shards.
        await asyncio.gather(*others, return_exceptions=True)
        return dict(zip(shardings, found, strict=True))

    return asyncio.run(every())


def open_arrays(folder: Any, numbers: list[int]) -> dict[int, Any]:
    """Returns a future of each leaf's TensorStore, from which any block can be read."""
    handlers, tensorstore = orbax().type_handlers, need("tensorstore", "checkpoint")
    context = handlers.get_ts_context()
    specs = {i: handlers.get_json_tspec_read(_info(folder, i, context), False) for i in numbers}
    return {i: tensorstore.open(spec, read=True, context=context) for i, spec in specs.items()}


def _info(folder: Any, number: int, context: Any) -> Any:
    return orbax().type_handlers.ParamInfo(
        name=str(number),
        parent_dir=folder / "arrays",
        is_ocdbt_checkpoint=False,
        ts_context=context,
    )
