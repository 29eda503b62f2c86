"""Embedding tables: 4,096 ids into rows of 64."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jtrain as jt
from benchmarks.harness import Contender, Race, check_same, finished, looped, optional, torch_device
from benchmarks.parts import normal, updating

IDS, WIDTH = 4096, 64


def trainer() -> Any:
    return jt.momentum_sgd(clip_threshold=None, sparse_updates=False, lazy=True)


def torch_sparse(rows: int, values: jax.Array, first_ids: np.ndarray, warm_up: int) -> Contender:
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    table = torch.zeros(rows, WIDTH, device=torch_device())
    optimizer, rng = torch.optim.SGD([table], 0.01, 0.9), np.random.default_rng(1)
    ids = itertools.chain([first_ids], (rng.integers(rows, size=IDS) for _ in itertools.count()))
    grad = torch.tensor(np.array(values), device=torch_device())

    def run() -> Any:
        table.grad = torch.sparse_coo_tensor(
            torch.tensor(next(ids))[None].to(grad.device), grad, table.shape
        )
        optimizer.step()
        finished(table)
        return table

    for _ in range(warm_up):
        run()
    return Contender(f"PyTorch, sparse SGD after {warm_up} steps or more", run)


def update_race(rows: int) -> Race:
    ids, (values,) = np.random.default_rng(0).integers(rows, size=IDS), normal((IDS, WIDTH))
    table, sparse = jnp.zeros((rows, WIDTH)), jt.Rows(jnp.asarray(ids), values, rows)
    dense = optax.sgd(0.01, 0.9)
    contenders = [
        updating("jtrain", trainer(), table, [sparse]),
        updating("optax, from the same rows", optax.chain(jt.densify(), dense), table, [sparse]),
        updating("optax, given the dense gradient", dense, table, [table.at[ids].add(values)]),
    ]
    want = np.array(contenders[0].run()[0])
    for contender in contenders[1:]:
        check_same(contender.run()[0], want)
    if optional("torch"):
        check_same(torch_sparse(rows, values, ids, 0).run().cpu().numpy(), want)
        contenders.append(torch_sparse(rows, values, ids, 100))
    return Race("update of a table of 1M rows", contenders)


def stepping(name: str, rows: int, warm_up: int) -> Contender:
    def loss_fn(table: Any, state: None, batch: jt.Batch) -> jax.Array:
        return jnp.square(jt.lookup(table, batch.data).mean(1) - 1).sum(1)

    step, rng = (
        jt.make_train_step(loss_fn, trainer(), sparse=lambda ids: ids),
        np.random.default_rng(0),
    )
    held = [jt.train_init(jnp.zeros((rows, WIDTH)), None, trainer())]

    def ids() -> np.ndarray:
        return rng.integers(rows, size=(IDS // 16, 16), dtype=np.int32)

    def run() -> Any:
        held[0], info = step(held[0], ids())
        return info

    contender = dataclasses.replace(looped(name, step, held[0], [(ids(),)]), run=run)
    for _ in range(warm_up):
        run()
    return contender


def races() -> Iterator[Race]:
    yield update_race(1_000_000)
    sizes = {
        "100k rows": (10**5, 0),
        "1M rows": (10**6, 0),
        "1M rows, after step 1,000": (10**6, 1000),
        "10M rows": (10**7, 0),
    }
    yield Race("lazy sparse step", [stepping(name, *size) for name, size in sizes.items()])
