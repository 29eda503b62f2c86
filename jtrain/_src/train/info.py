"""What a step reports."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jtrain._src.core.tree import PyTree, by_path
from jtrain._src.stats import GradientStats, named_stats


class StepInfo(NamedTuple):
    """What one step saw.

    Attributes:
      loss: the whole batch's loss, before the update.
      weight: the sum of the loss's weights.
      metrics: the loss's metrics, over the whole batch.
      grad_stats: the `GradientStats` of the gradient, or a tree of them with `stats_by_leaf`.
      skipped: whether the loss or gradient was not finite, or the batch had no weight.
      loss_scale: with `dynamic_loss_scale`, the scale that this step used, and otherwise None.
    """

    loss: jax.Array
    weight: jax.Array
    metrics: PyTree
    grad_stats: PyTree
    skipped: jax.Array
    loss_scale: jax.Array | None = None

    def scalars(self) -> dict[str, float]:
        """Returns a flat dict for TensorBoard or any logger. This waits for the device.

        Returns:
          Python floats named "loss", "weight", "skipped", `"metrics/<path>"`, and
          `"grad/<statistic>"` or, by leaf, `"grad/<path>/<statistic>"`. "grad/norm" is always that
          of the whole gradient. A metric with axes gets an entry for each element. With
          `dynamic_loss_scale`, "loss_scale" is the scale that this step used.

        Examples:
          >>> jt.StepInfo(0.5, 8, {"top": np.ones(2)}, None, False).scalars()["metrics/top/1"]
          1.0
        """
        info = jax.device_get(self)
        flat = {"loss": info.loss, "weight": info.weight, "skipped": info.skipped}
        for path, metric in by_path({"metrics": info.metrics}):
            flat |= {"/".join([path, *map(str, at)]): x for at, x in np.ndenumerate(metric)}
        stats = named_stats({"grad": info.grad_stats})
        for path, leaf in stats.items():
            flat |= {f"{path}/{name}": getattr(leaf, name) for name in GradientStats._fields}
        if info.loss_scale is not None:
            flat["loss_scale"] = info.loss_scale
        flat["grad/norm"] = math.hypot(*(leaf.norm for leaf in stats.values()))
        return {name: float(value) for name, value in flat.items()}
