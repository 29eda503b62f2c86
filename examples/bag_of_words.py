"""Tells from one line of Python's standard library which package it is from.

Words and pairs of words are hashed into a table of a million rows, and each step touches a few
thousand of them. Run `python examples/bag_of_words.py`.
"""

import itertools
import re
import sysconfig
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import jtrain as jt

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "xml")
ROWS, WIDTH, LENGTH = 1_000_000, 16, 24


def read_lines() -> dict[str, np.ndarray]:
    """Returns the distinct lines of five words or more, shuffled. Id 0 pads them."""
    examples = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for line in path.read_text(encoding="utf-8").splitlines():
                if len(words := re.findall(r"[a-z]+", line.lower())) >= 5:
                    terms = [*words, *map(" ".join, itertools.pairwise(words))][:LENGTH]
                    ids = [1 + zlib.crc32(term.encode()) % (ROWS - 1) for term in terms]
                    examples[(*ids, *[0] * (LENGTH - len(ids)))] = label
    order = np.random.default_rng(0).permutation(len(examples))
    return {"ids": np.array(list(examples))[order], "label": np.array([*examples.values()])[order]}


def loss_fn(params: Any, state: None, batch: jt.Batch) -> jt.Loss:
    ids, label = batch.data["ids"], batch.data["label"]
    bag = jt.lookup(params["embed"], ids).mean(1, where=ids[..., None] > 0)
    logits = bag @ params["classify"]
    values = optax.softmax_cross_entropy_with_integer_labels(logits, label)
    return jt.Loss(values, metrics={"accuracy": logits.argmax(-1) == label})


def main() -> tuple[float, float]:
    """Returns the accuracy on held-out lines, and that of guessing the commonest package."""
    lines = read_lines()
    test, train = ({k: v[part] for k, v in lines.items()} for part in (np.s_[:2000], np.s_[2000:]))
    classify = np.random.default_rng(0).normal(size=(WIDTH, len(PACKAGES)))
    params = {"embed": jnp.zeros((ROWS, WIDTH)), "classify": classify}

    optimizer = jt.momentum_sgd(1.0, weight_decay=1e-5, sparse_updates=False, lazy=True)
    step = jt.make_train_step(loss_fn, optimizer, sparse=lambda data: {"embed": data["ids"]})
    state = jt.train_init(params, None, optimizer)
    for batch in jt.DistributedDataset(train).batches(128, seed=0, epochs=4):
        state, _ = step(state, batch)

    params, _ = jt.settle(state.params, state.opt_state)
    result = jt.evaluate(loss_fn, params, None, jt.DistributedDataset(test).batches(500))
    return float(result.metrics["accuracy"]), np.bincount(test["label"]).max() / len(test["label"])


if __name__ == "__main__":
    print("Accuracy {:.1%}; guessing the commonest package gets {:.1%}.".format(*main()))
