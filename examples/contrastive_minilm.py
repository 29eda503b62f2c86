"""Fine-tunes all-MiniLM-L6-v2 with in-batch negatives, at a batch that does not fit whole.

    pip install ".[examples]"
    python examples/contrastive_minilm.py [--text FILE]

It downloads 90 MB from the Hugging Face hub. Each line of a file holds a query, a tab and a
passage. Without one, it learns to match the first line of each of SciPy's docstrings with the rest.
Run it again to resume.
"""

import ast
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from finetuning import dense, fit, held_out, layer_norm, parser, published, read_text

import jtrain as jt

MODEL, HEADS, EPS, SHARPNESS = "sentence-transformers/all-MiniLM-L6-v2", 12, 1e-12, 20


def load(model: str = MODEL) -> tuple[Any, Any]:
    saved, tokenizer = published(model)
    used = {k: v for k, v in saved.items() if "pooler" not in k and "position_ids" not in k}
    params = {k: v.T if k.startswith("encoder") else v for k, v in used.items()}
    return jax.device_put(params), tokenizer


def embed(w: Any, tokens: jax.Array) -> jax.Array:
    """Returns a unit vector for each row of tokens. Padding is 0."""
    real = tokens != 0
    x = w["embeddings.word_embeddings.weight"][tokens]
    x += w["embeddings.position_embeddings.weight"][None, : tokens.shape[1]]
    x += w["embeddings.token_type_embeddings.weight"][None, :1]
    x = layer_norm(w, "embeddings.LayerNorm", x, EPS)
    for i in range(sum(name.endswith("query.weight") for name in w)):
        layer = f"encoder.layer.{i}"
        q, k, v = (
            dense(w, f"{layer}.attention.self.{name}", x).reshape(*tokens.shape, HEADS, -1)
            for name in ("query", "key", "value")
        )
        h = jax.nn.dot_product_attention(q, k, v, mask=real[:, None, None]).reshape(x.shape)
        x += dense(w, f"{layer}.attention.output.dense", h)
        x = layer_norm(w, f"{layer}.attention.output.LayerNorm", x, EPS)
        h = jax.nn.gelu(dense(w, f"{layer}.intermediate.dense", x), approximate=False)
        x = layer_norm(
            w, f"{layer}.output.LayerNorm", x + dense(w, f"{layer}.output.dense", h), EPS
        )
    mean = x.mean(1, where=real[..., None])
    return mean / jnp.linalg.norm(mean, axis=1, keepdims=True)


def loss_fn(params: Any, state: None, batch: jt.Batch) -> jt.Loss:
    """Each query must pick its own passage from all those of the batch."""
    scores = SHARPNESS * embed(params, batch.data[:, 0]) @ embed(params, batch.data[:, 1]).T
    own = jnp.arange(len(scores))
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, own)
    return jt.Loss(losses, metrics=scores.argmax(1) == own)


def docstring_pairs() -> list[tuple[str, str]]:
    pairs = {}
    for path in sorted(Path(scipy.__file__).parent.rglob("*.py")):
        tree = ast.parse(b"" if "tests" in path.parts else path.read_bytes())
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            summary, _, rest = (ast.get_docstring(node) or "").partition("\n\n")
            if len(summary.split()) > 3 and len(rest.split()) > 20:
                pairs[summary] = " ".join(rest.replace("---", "").split()[:100])
    return list(pairs.items())


def read_pairs(path: Path) -> list[tuple[str, str]]:
    pairs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        cells = [unquoted(cell.strip()) for cell in line.rstrip().split("\t")]
        if len(cells) != 2 or not all(cells):
            raise SystemExit(f"Line {number} of {path} is not a query, one tab and a passage.")
        pairs.append((cells[0], cells[1]))
    return pairs


def unquoted(cell: str) -> str:
    """A spreadsheet puts a cell in quotes, and doubles those inside it."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def tokenized(pairs: list[tuple[str, str]], tokenizer: Any, length: int) -> np.ndarray:
    """Returns `(pairs, 2, length)` tokens, in a shuffled order."""
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    rows = [row.ids for row in tokenizer.encode_batch([text for pair in pairs for text in pair])]
    return np.random.default_rng(0).permutation(np.array(rows, np.int32).reshape(-1, 2, length))


def main(*args: str) -> tuple[float, float]:
    defaults = {"steps": 10, "batch": 256, "tokens": 64, "held_out": 512, "rate": 1e-4}
    defaults |= {"model": MODEL, "memory": "1024", "checkpoint": "runs/contrastive_minilm"}
    options = parser(__doc__, **defaults).parse_args(args or None)
    pairs = read_pairs(options.text) if options.text else docstring_pairs()
    params, tokenizer = load(options.model)
    train, test = held_out(tokenized(pairs, tokenizer, options.tokens), options)

    optimizer, memory = optax.adamw(options.rate), options.memory
    step = jt.make_train_step(loss_fn, optimizer, memory=memory)

    def recall(params: Any) -> float:
        batches = test.batches(options.held_out, last="drop")
        return float(jt.evaluate(loss_fn, params, None, batches, memory=memory).metrics)

    return fit(step, jt.train_init(params, None, optimizer), train, recall, "recall at 1", options)


if __name__ == "__main__":
    main()
