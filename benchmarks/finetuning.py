"""A step of each fine-tuning example beside PyTorch. Run `python -m benchmarks.finetuning`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.apart import Entry, run_apart

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
GPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = np.random.default_rng(0).integers(1000, 30000, (1, 4097), np.int32)
TEXT = np.random.default_rng(0).integers(1000, 30000, (16, 129), np.int32)
PAIRS = np.random.default_rng(0).integers(1000, 30000, (1024, 2, 64), np.int32)


def _ours(
    example: Any, batch: np.ndarray, memory: int, trainable: Any = None
) -> Callable[[], float]:
    import optax

    import jtrain as jt

    adamw, (params, *extra, _) = optax.adamw(1e-4), example.load()
    held = [jt.train_init(params, None, adamw, trainable=trainable)]
    step = jt.make_train_step(example.loss_fn, adamw, memory=memory, trainable=trainable)
    compiled = step.lower(held[0], batch, *extra).compile()
    print(f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB", file=sys.stderr)

    def run() -> float:
        held[0], info = compiled(held[0], jt.Batch(batch), tuple(extra))
        return float(info.loss)

    return run


def lora_jtrain() -> Callable[[], float]:
    import lora_gpt2

    return _ours(lora_gpt2, TEXT, 2**29, lora_gpt2.TRAINABLE)


def contrastive_jtrain() -> Callable[[], float]:
    import contrastive_minilm

    return _ours(contrastive_minilm, PAIRS, 2**30)


def long_jtrain() -> Callable[[], float]:
    import long_document

    return _ours(long_document, DOCUMENT, 2**30)


def _adapter(layer: Any, ins: int, outs: int) -> Any:
    """Adds LoRA to a layer of PyTorch's, and returns what is to be trained."""
    import torch

    lora = torch.nn.Sequential(torch.nn.Linear(ins, 8, False), torch.nn.Linear(8, outs, False))
    torch.nn.init.zeros_(lora[1].weight)
    layer.register_forward_hook(lambda _, x, y: y + lora(*x))
    return lora


def lora_pytorch() -> Callable[[], float]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval().requires_grad_(False)
    adapters = torch.nn.ModuleList(_adapter(b.attn.c_attn, 768, 2304) for b in model.transformer.h)
    adamw, pieces = (
        torch.optim.AdamW(adapters.parameters(), 1e-4),
        torch.tensor(TEXT).long().chunk(8),
    )

    def run() -> float:
        adamw.zero_grad()
        total = 0.0
        for tokens in pieces:
            logits = model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()) / len(pieces)
            loss.backward()
            total += loss.item()
        adamw.step()
        return total

    return run


def contrastive_pytorch() -> Callable[[], float]:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer(MINILM, device="cpu").eval()  # The example has no dropout either.
    cached, adamw = (
        losses.CachedMultipleNegativesRankingLoss(model),
        torch.optim.AdamW(model.parameters(), 1e-4),
    )
    sides = torch.tensor(PAIRS).long().unbind(1)

    def run() -> float:
        adamw.zero_grad()
        loss = cached([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in sides], None)
        loss.backward()
        adamw.step()
        return loss.item()

    return run


def long_pytorch() -> Callable[[], float]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM, dtype=torch.float32, attn_implementation="sdpa"
    )
    model.train().requires_grad_(False).gradient_checkpointing_enable()
    layers = [x for b in model.model.layers for x in (b.self_attn.q_proj, b.self_attn.v_proj)]
    adapters = [_adapter(layer, layer.in_features, layer.out_features) for layer in layers]
    adamw = torch.optim.AdamW(torch.nn.ModuleList(adapters).parameters(), 1e-4)
    tokens = torch.tensor(DOCUMENT).long()

    def run() -> float:
        adamw.zero_grad()
        labels = dict.fromkeys(("labels", "shift_labels"), tokens[:, 1:].contiguous())
        loss = model(tokens[:, :-1], use_cache=False, **labels).loss
        loss.backward()
        adamw.step()
        return loss.item()

    return run


ENTRIES = [
    Entry("lora", "jtrain, within 512 MiB", lora_jtrain, repeats=3),
    Entry("lora", "PyTorch, accumulating 8 pieces", lora_pytorch, "torch", repeats=3),
    Entry("contrastive", "jtrain, within 1 GiB", contrastive_jtrain),
    Entry("contrastive", "the cached loss", contrastive_pytorch, "sentence_transformers"),
    Entry("long", "jtrain, within 1 GiB", long_jtrain),
    Entry("long", "Hugging Face, with checkpointing and sdpa", long_pytorch, "torch"),
]

if __name__ == "__main__":
    run_apart("benchmarks.finetuning", __doc__, ENTRIES)
