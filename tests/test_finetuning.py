"""The examples on published weights, which are downloaded from the Hugging Face hub."""

import contrastive_minilm
import jax
import long_document
import lora_gpt2
import numpy as np
import optax
import pytest

import jtrain as jt
from tests.support import assert_close, temporary_bytes

TEXTS = [
    "The cat sat on the mat, and then it left.",
    "Gradients add up.",
    "A b",
    "Hello there, you",
]


def check_gradient(loss_fn, params, batch, trained):
    def whole(own, params):
        loss = loss_fn(params | own, None, jt.Batch(batch))
        return loss.values.mean(where=True if loss.weights is None else loss.weights)

    want = jax.jit(jax.grad(whole))({name: params[name] for name in trained}, params)
    flags = {name: name in trained for name in params}
    got = jt.accumulate_grads(loss_fn, params, None, batch, micro_batches=2, trainable=flags).grads
    gap = optax.tree.sub({name: got[name] for name in trained}, want)
    assert optax.tree.norm(gap) < 1e-4 * optax.tree.norm(want)


@pytest.mark.pytorch
def test_distilgpt2_gives_pytorchs_logits_and_the_whole_gradient(torch):
    from transformers import AutoModelForCausalLM

    params, tokenizer = lora_gpt2.load()
    rows = lora_gpt2.packed(" ".join(TEXTS), tokenizer, 7)
    assert (rows[-1] < 0).any()
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(lora_gpt2.MODEL)(torch.tensor(rows[:2])).logits
    assert_close(jax.jit(lora_gpt2.logits)(params, rows[:2]), want.numpy(), 1e-4)
    check_gradient(lora_gpt2.loss_fn, params, rows, ["lora"])


@pytest.mark.pytorch
def test_minilm_gives_pytorchs_embeddings_and_the_whole_gradient(torch):
    from transformers import AutoModel

    params, tokenizer = contrastive_minilm.load()
    rows = contrastive_minilm.tokenized(list(zip(TEXTS, TEXTS[::-1], strict=True)), tokenizer, 10)
    tokens = torch.tensor(rows[:, 0])
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(contrastive_minilm.MODEL)(tokens, tokens != 0)[0]
    want = torch.nn.functional.normalize((hidden * (tokens != 0)[..., None]).sum(1))
    assert_close(jax.jit(contrastive_minilm.embed)(params, rows[:, 0]), want.numpy(), 1e-4)
    # On so few rows, the totals of the matrices would outweigh the pieces, and it would run whole.
    vectors = [name for name, leaf in params.items() if leaf.ndim == 1]
    check_gradient(contrastive_minilm.loss_fn, params, rows, vectors)


@pytest.mark.pytorch
def test_smollm2_gives_pytorchs_logits_and_a_step_on_8192_tokens_fits_a_gibibyte(torch):
    from transformers import AutoModelForCausalLM

    lora, base, tokenizer = long_document.load()
    tokens = np.array(tokenizer.encode(" ".join(TEXTS)).ids)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(long_document.MODEL, dtype=torch.float32)
        want = model(torch.tensor(tokens[None])).logits[0]
    assert_close(jax.jit(long_document.logits)(lora, base, tokens), want.numpy(), 1e-4)
    adamw, document = optax.adamw(1e-3), np.ones((1, 8193), np.int32)
    step = jt.make_train_step(long_document.loss_fn, adamw, memory=2**30)
    assert temporary_bytes(step, jt.train_init(lora, None, adamw), document, base) <= 2**30


def test_a_short_run_on_one_document_lowers_the_perplexity(tmp_path, capsys):
    options = "--steps", "3", "--tokens", "96", "--held-out", "2", "--memory", "auto"
    before, after = long_document.main(*options, "--checkpoint", str(tmp_path))
    assert after < before and 'memory="auto" found' in capsys.readouterr().out


def test_a_step_on_1024_pairs_fits_a_gibibyte():
    params, adamw = jax.eval_shape(lambda: contrastive_minilm.load()[0]), optax.adamw(1e-4)
    step = jt.make_train_step(contrastive_minilm.loss_fn, adamw, memory=2**30)
    batch = np.ones((1024, 2, 64), np.int32)
    assert temporary_bytes(step, jt.train_init(params, None, adamw), batch) <= 2**30


def test_a_short_run_of_lora_lowers_the_perplexity(tmp_path):
    options = "--steps", "3", "--batch", "4", "--tokens", "32", "--held-out", "8"
    before, after = lora_gpt2.main(*options, "--checkpoint", str(tmp_path))
    assert after < before


def test_a_short_contrastive_run_on_a_users_file_raises_the_recall_and_resumes(tmp_path, capsys):
    """The published model matches the second word, and must learn to match the first."""
    words = "cat dog car sun tree book fish rain".split()  # noqa: SIM905
    lines = [f"{a} {b} {b}\t{a} {a} {c}" for a in words for b in words for c in words if b != c]
    (tmp_path / "pairs.tsv").write_text("\ufeff" + "\r\n".join(lines) + "\r\n\r\n")
    options = ["--text", str(tmp_path / "pairs.tsv"), "--checkpoint", str(tmp_path / "run")]
    options += ["--steps", "6", "--batch", "16", "--tokens", "5", "--held-out", "64"]
    before, after = contrastive_minilm.main(*options)
    assert after > before
    assert contrastive_minilm.main(*options) == (before, after)
    assert "6/6" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("example", [lora_gpt2, contrastive_minilm, long_document])
@pytest.mark.parametrize(
    ("text", "encoding"), [("café\tthé", "cp1252"), ("a\tb", "utf-16"), ("a\tb", "utf-16-le")]
)
def test_text_in_another_encoding_is_refused_before_the_model_loads(
    tmp_path, example, text, encoding
):
    (tmp_path / "mine.txt").write_text(text, encoding)
    with pytest.raises(SystemExit, match=r"mine\.txt .*UTF-8"):
        example.main("--text", str(tmp_path / "mine.txt"), "--model", str(tmp_path))


def test_pairs_as_a_spreadsheet_saves_them(tmp_path):
    (path := tmp_path / "pairs.tsv").write_text('"a ""b"""\tc\t\n\t\n"d" e \t"f"\n')
    assert contrastive_minilm.read_pairs(path) == [('a "b"', "c"), ('"d" e', "f")]
    for line in ("a,b", "a title\t", "\tb", "1\ta\tb"):
        path.write_text(f"a\tb\n{line}\n")
        with pytest.raises(SystemExit, match=r"Line 2 of .*pairs\.tsv"):
            contrastive_minilm.read_pairs(path)
