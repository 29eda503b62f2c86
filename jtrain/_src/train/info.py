"""What a step reports."""

import functools
from typing import Any, NamedTuple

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
      learning_rate: that of the latest update, if the optimizer's state holds one, as with
        `optax.inject_hyperparams`. Several rates come as a dict, and none as None.
    """

    loss: jax.Array
    weight: jax.Array
    metrics: PyTree
    grad_stats: PyTree
    skipped: jax.Array
    loss_scale: jax.Array | None = None
    learning_rate: PyTree = None

    def scalars(self) -> dict[str, Any]:
        """Returns a flat dict for TensorBoard or any logger. This waits for the device.

        Returns:
          Python floats named "loss", "weight", "skipped", `"metrics/<path>"`, and
          `"grad/<statistic>"` or, by leaf, `"grad/<path>/<statistic>"`. "grad/norm" is always that
          of the whole gradient. A metric with axes gets an entry for each element. "loss_scale"
          and "learning_rate" are there if the optimizer has them. If `scan` has stacked the infos
          of several steps, each name has a list, with a float for each step.

        Examples:
          >>> jt.StepInfo(0.5, 8, {"top": np.ones(2)}, None, False).scalars()["metrics/top/1"]
          1.0
        """
        info = jax.device_get(self)
        fields, steps, flat = info._asdict(), np.ndim(info.skipped), {}
        stats = named_stats({"grad": fields.pop("grad_stats")})
        for path, leaf in (pair for name in fields for pair in by_path({name: fields[name]})):
            for at in np.ndindex(np.shape(leaf)[steps:]):
                flat["/".join([path, *map(str, at)])] = np.asarray(leaf)[..., *at]
        for path, leaf in stats.items():
            flat |= {f"{path}/{name}": getattr(leaf, name) for name in GradientStats._fields}
        norms = [np.asarray(leaf.norm, float) for leaf in stats.values()]
        flat["grad/norm"] = functools.reduce(np.hypot, norms, np.zeros(np.shape(info.skipped)))
        return {name: np.asarray(value, float).tolist() for name, value in flat.items()}
