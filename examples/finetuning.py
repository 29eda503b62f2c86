"""What the fine-tuning examples share: their options, and a loop that resumes."""

import argparse
import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jtrain as jt

# A step is saved if it ends so long after the last one that was.
SECONDS_AT_RISK = 20


def parser(doc: str, **defaults: Any) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = options.add_argument
    add("--text", type=Path, help="your own file, in UTF-8")
    add("--model", help="a name on the Hugging Face hub, or a folder (%(default)s)")
    add("--steps", type=int, help="in all, with those of earlier runs (%(default)s)")
    add("--batch", type=int, help="examples in a step (%(default)s)")
    add("--tokens", type=int, help="in an example (%(default)s)")
    add("--held-out", type=int, help="examples that are never trained on (%(default)s)")
    add("--rate", type=float, help="the learning rate (%(default)s)")
    add(
        "--memory",
        type=budget,
        help="MiB of temporaries that a step may take, or auto (%(default)s)",
    )
    add("--checkpoint", type=Path, help="the folder to save in and resume from (%(default)s)")
    options.set_defaults(**defaults)
    return options


def budget(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"needs a number of MiB or auto, got {text!r}")
    return text if text == "auto" else int(text) * 2**20


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise SystemExit(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not in UTF-8: {error}. Save it as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    return text


def document(path: Path | None) -> str:
    """Returns the text of a file, or else Python's language reference."""
    if path:
        return read_text(path)
    # The reference repeats itself from topic to topic, so each paragraph is taken once.
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def packed(text: str, tokenizer: Any, length: int) -> np.ndarray:
    """Cuts a text into rows of `length + 1` tokens, and pads the last."""
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    return np.pad(ids, (0, -len(ids) % (length + 1)), constant_values=-1).reshape(-1, length + 1)


def model_file(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def published(model: str) -> tuple[dict[str, np.ndarray], Tokenizer]:
    """Returns a model's weights by name, and its tokenizer."""
    tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
    return load_file(model_file(model, "model.safetensors")), tokenizer


def dense(weights: Any, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + jnp.expand_dims(weights[f"{name}.bias"], (0, 1))


def layer_norm(weights: Any, name: str, x: jax.Array, eps: float) -> jax.Array:
    scale, shift = (jnp.expand_dims(weights[f"{name}.{k}"], (0, 1)) for k in ("weight", "bias"))
    return jax.nn.standardize(x, epsilon=eps, algorithm="stable") * scale + shift


def held_out(examples: np.ndarray, options: Any) -> tuple[Any, Any]:
    """Returns a dataset to train on, and one of the last examples."""
    if len(examples) < options.batch + options.held_out:
        raise SystemExit(
            f"The text gives {len(examples)} examples, but --batch and --held-out need "
            f"{options.batch + options.held_out}. Lower them, or give more text."
        )
    return tuple(map(jt.DistributedDataset, np.split(examples, [-options.held_out])))


def fit(
    step: Any, state: Any, train: Any, score: Callable[[Any], float], name: str, options: Any
) -> tuple[float, float]:
    """Trains from the latest checkpoint on, and returns the held-out figure before and after."""
    before = score(state.params)
    print(f"Held-out {name} of the published model: {before:.3f}")
    settings = {key: getattr(options, key) for key in ("text", "model", "batch", "tokens", "rate")}
    with contextlib.suppress(FileNotFoundError):
        state = jt.checkpoint.restore(options.checkpoint, state, settings=settings)
    done = int(state.step)
    batches = train.batches(options.batch, seed=0, epochs=None, start=done, last="drop")
    remaining = itertools.islice(batches, max(options.steps - done, 0))
    with tqdm(remaining, initial=done, total=options.steps, unit="step") as progress:
        saved = time.monotonic()
        for batch in progress:
            state, info = step(state, batch)
            progress.set_postfix(loss=f"{info.loss:.3f}")
            if time.monotonic() > saved + SECONDS_AT_RISK or state.step == options.steps:
                saved = time.monotonic()
                jt.checkpoint.save(options.checkpoint, state, keep=1, settings=settings, wait=False)
    jt.checkpoint.wait()
    after = score(state.params)
    print(f"Held-out {name} after {state.step} steps: {after:.3f}")
    return before, after
