"""ResNet-18 from jtrain's operations, with timm's ImageNet weights, fine-tuned on digits.

    pip install ".[demo]" huggingface-hub safetensors
    python examples/resnet18.py [model.safetensors]

Without a file, it downloads `timm/resnet18.a1_in1k` (47 MB) from the Hugging Face hub.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import jtrain as jt

MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(1, 1, 1, 3)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(1, 1, 1, 3)


def load(path: str | None = None) -> tuple[Any, Any]:
    """Returns parameters and state by the name of each convolution, with the norm after it."""
    saved = load_file(path or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    params, state = {"fc": {"weight": saved["fc.weight"].T, "bias": saved["fc.bias"]}}, {}
    for name in (key.removesuffix(".weight") for key, value in saved.items() if value.ndim == 4):
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        params[name] = {
            "weight": saved[f"{name}.weight"].transpose(2, 3, 1, 0),
            "norm": jt.BatchNormParams(saved[f"{norm}.weight"], saved[f"{norm}.bias"]),
        }
        state[name] = jt.BatchNormState(saved[f"{norm}.running_mean"], saved[f"{norm}.running_var"])
    return params, state


def network(params: Any, x: jax.Array, after: Callable[[str, jax.Array], jax.Array]) -> jax.Array:
    """Returns the logits of NHWC images in [0, 1]. `after(name, x)` follows each convolution."""

    def conv(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        weight, bias = params[name]["weight"], params[name].get("bias")
        return after(name, jt.conv2d(x, weight, bias, stride=stride, padding=len(weight) // 2))

    x = jt.max_pool(jax.nn.relu(conv("conv1", (x - MEAN) / STD, 2)), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        halves = f"{block}.downsample.0" in params
        y = conv(f"{block}.conv2", jax.nn.relu(conv(f"{block}.conv1", x, 2 if halves else 1)))
        x = jax.nn.relu(y + (conv(f"{block}.downsample.0", x, 2) if halves else x))
    return x.mean((1, 2)) @ params["fc"]["weight"] + params["fc"]["bias"][None]


def apply(params: Any, state: Any, x: jax.Array, *, frozen: bool = True, mask: Any = None) -> Any:
    """Returns the logits and the new state."""
    state = dict(state)

    def norm(name: str, x: jax.Array) -> jax.Array:
        x, state[name] = jt.batchnorm_apply(
            params[name]["norm"], state[name], x, training=not frozen, mask=mask, unbiased=True
        )
        return x

    return network(params, x, norm), state


def fold(params: Any, state: Any) -> Any:
    """Returns the parameters of the same network without batch norm, for `apply_folded`."""
    folded = {"fc": params["fc"]}
    for name, running in state.items():
        weight, bias = jt.fold_batchnorm(
            params[name]["weight"], None, params[name]["norm"], running
        )
        folded[name] = {"weight": weight, "bias": bias}
    return folded


def apply_folded(folded: Any, x: jax.Array) -> jax.Array:
    return network(folded, x, lambda name, x: x)


def loss(params: Any, state: Any, batch: jt.Batch, *, frozen: bool) -> jt.Loss:
    digits, labels = batch.data
    x = jax.image.resize(digits[..., None] / 16, (len(digits), 32, 32, 3), "bilinear")
    logits, state = apply(params, state, x, frozen=frozen, mask=batch.mask)
    values = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jt.Loss(values, state=state, metrics=logits.argmax(-1) == labels)


frozen_loss, live_loss = (functools.partial(loss, frozen=frozen) for frozen in (True, False))


def main(path: str | None = None, steps: int = 40) -> None:
    """Prints the accuracy on held-out digits after each stage."""
    digits = load_digits()
    held_out = np.arange(len(digits.target)) % 5 == 0
    train, test = (
        jt.DistributedDataset((digits.images[rows].astype(np.float32), digits.target[rows]))
        for rows in (~held_out, held_out)
    )

    def report(stage: str, params: Any, state: Any) -> None:
        print(f"{stage}: {jt.evaluate(frozen_loss, params, state, test.batches(120)).metrics:.1%}")

    params, state = load(path)
    params["fc"] = {"weight": jnp.zeros((512, 10)), "bias": jnp.zeros(10)}

    def fine_tune(loss_fn: Any, params: Any, state: Any, rate: float, **split: Any) -> Any:
        optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, rate, steps // 8, steps))
        step = jt.make_train_step(loss_fn, optimizer, micro_batches=2, **split)
        run = jt.train_init(params, state, optimizer)
        for batch in itertools.islice(train.batches(64, seed=0, epochs=None, last="pad"), steps):
            run, _ = step(run, batch)
        return run.params, run.model_state

    # Frozen layers couple no examples, so micro-batches are exact at no cost.
    params, state = fine_tune(frozen_loss, params, state, 4e-4)
    report("with frozen batch norm", params, state)

    # Those weights rely on ImageNet's statistics; recalibrating now would break them. Thawed, they
    # adapt to the digits' own, which the running statistics lag behind in a short run.
    params, state = fine_tune(live_loss, params, state, 4e-3, norm_over=32)
    report("thawed", params, state)
    state = jt.recalibrate(live_loss, params, state, train.batches(256, seed=0, last="pad"))
    report("recalibrated", params, state)


if __name__ == "__main__":
    main(*sys.argv[1:2])
