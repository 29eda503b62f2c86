"""The parts of JAX that may change from release to release. No other module imports them."""

from jax.extend import core, linear_util, source_info_util
from jax.extend.core import Primitive
from jax.extend.core.primitives import conv_general_dilated_p
from jax.extend.random import threefry2x32_p
from jax.interpreters import ad, batching, mlir, partial_eval

__all__ = [
    "Primitive",
    "ad",
    "batching",
    "conv_general_dilated_p",
    "core",
    "linear_util",
    "mlir",
    "partial_eval",
    "source_info_util",
    "threefry2x32_p",
]
