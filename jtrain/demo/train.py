"""The training loop, which is the part to copy."""

import argparse
import math
import sys
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from tqdm import tqdm

import jtrain as jt
from jtrain.demo import model
from jtrain.demo.data import Data


def train(
    options: argparse.Namespace, data: Data, mesh: Mesh, interrupted: Callable[[], bool]
) -> tuple[jt.TrainState, list[jt.StepInfo]]:
    """Trains until the last epoch ends or `interrupted()`.

    Returns the state, and the last step's info after those that are to be plotted.
    """
    per_epoch = math.ceil(len(data.train[1]) / options.batch_size)
    steps = options.epochs * per_epoch
    rate = optax.warmup_cosine_decay_schedule(0.01, 0.1, steps // 10, max(steps, 1))
    optimizer = jt.momentum_sgd(rate, weight_decay=2e-4)

    init_key, key = jax.random.split(jax.random.key(options.seed))
    params, model_state = model.init(init_key, data.train[0].shape[1:], data.classes)
    state = jt.train_init(params, model_state, optimizer, key=key, mesh=mesh)
    settings = {"data": data.checksum, "seed": options.seed, "batch size": options.batch_size}
    if options.checkpoint:
        try:
            state = jt.checkpoint.restore(options.checkpoint, state, settings=settings)
            say(f"Resuming from step {int(state.step)}.")
        except FileNotFoundError:
            say(f"No checkpoint in {options.checkpoint} yet.")

    step = jt.make_train_step(
        model.train_loss,
        optimizer,
        mesh=mesh,
        micro_batches=options.micro_batches,
        norm_over=options.norm_over,
        stats_by_leaf=True,
        histograms=bool(options.plot),
    )
    start, info = int(state.step), None
    infos: list[jt.StepInfo] = []
    batches = jt.DistributedDataset(data.train).batches(
        options.batch_size,
        seed=options.seed,
        epochs=options.epochs,
        start=start,
        mesh=mesh,
        last="pad",  # One shape, so the step compiles once.
    )
    quiet = jax.process_index() > 0
    with tqdm(batches, total=steps, initial=start, unit="step", disable=quiet) as progress:
        for done, batch in enumerate(progress, start + 1):
            previous, (state, info) = info, step(state, batch)
            if previous is not None:  # One step behind, so that the devices never wait for this.
                progress.set_postfix(loss=f"{np.asarray(previous.loss):.3f}", refresh=False)
                infos += [jax.device_get(previous)] if options.plot else []
            if done % per_epoch == 0:
                line, opt_state = jt.status(state.opt_state)
                state = state._replace(opt_state=opt_state)
                say(f"epoch {done // per_epoch}: loss {np.asarray(info.loss):.3f} {line}")
            stop = interrupted()
            if options.checkpoint and (stop or done % per_epoch == 0):
                jt.checkpoint.save(options.checkpoint, state, settings=settings)
            if stop:
                break
    return state, infos if info is None else [*infos, info]


def say(line: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(line, file=sys.stderr)
