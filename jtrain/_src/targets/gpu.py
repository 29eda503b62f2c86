"""NVIDIA's cards, and descriptions of them that XLA's GPU compiler accepts in their place.

The cards' figures are from the OpenXLA Authors' `xla/backends/gpu/target_config/specs/`, in
`h100_sxm.txtpb` and `a100_sxm_80.txtpb`. No rate has been checked on a card.
"""

import math
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jtrain._src.core.checks import check_int
from jtrain._src.core.extras import need
from jtrain._src.targets.expansions import expanded_bytes
from jtrain._src.targets.target import Equation, Habits, Rates, Target

# A link of NVLink carries so many bytes a second each way.
_LINK = 25e9
# These are orders of magnitude, in seconds.
_LAUNCH, _TURN = 3e-6, 1e-5
# XLA splits the sum of a product until it has so many results, or its parts so few terms.
_RESULTS_TO_FILL, _FEWEST_TERMS = 2**20, 64


class _Card(NamedTuple):
    """One model of card. `products` are the 16-bit multiply-adds of one core in a cycle."""

    name: str
    capability: str
    cores: int
    fpus: int
    gigahertz: float
    products: int
    memory: int
    bandwidth: int
    cache: int
    shared_memory: int
    links: int

    @property
    def rates(self) -> Rates:
        narrow = 2 * self.products * self.cores * self.gigahertz * 1e9
        # By default, float32 is multiplied as TensorFloat-32, at half that rate.
        return Rates(narrow / 2, narrow, self.bandwidth, self.links * _LINK, _LAUNCH, _TURN)

    @property
    def description(self) -> str:
        """The card as a `GpuTargetConfigProto`, in the text format."""
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 10 }}
            runtime_version {{ major: 12 minor: 8 }}
            gpu_device_info {{
                cuda_compute_capability {{ {self.capability} }}
                core_count: {self.cores}
                fpus_per_core: {self.fpus}
                clock_rate_ghz: {self.gigahertz}
                device_memory_size: {self.memory}
                memory_bandwidth: {self.bandwidth}
                l2_cache_size: {self.cache}
                shared_memory_per_core: {self.shared_memory}
                shared_memory_per_block_optin: {self.shared_memory - 1024}
                shared_memory_per_block: 49152
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: 2048
                registers_per_block_limit: 65536
                registers_per_core_limit: 65536
                block_dim_limit_x: 2147483647
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
            }}"""


_CARDS = {
    "h100": _Card(
        name="NVIDIA H100 80GB HBM3",
        capability="major: 9 feature_extension: ACCELERATED_FEATURES",
        cores=132,
        fpus=128,
        gigahertz=1.98,
        products=2048,
        memory=84_942_979_072,
        bandwidth=3_352_320_000_000,
        cache=50 * 2**20,
        shared_memory=228 * 2**10,
        links=18,
    ),
    "a100": _Card(
        name="NVIDIA A100-SXM4-80GB",
        capability="major: 8",
        cores=108,
        fpus=64,
        gigahertz=1.41,
        products=1024,
        memory=85_100_068_864,
        bandwidth=2_039_040_000_000,
        cache=40 * 2**20,
        shared_memory=164 * 2**10,
        links=12,
    ),
}


def _transposed(eqn: Equation) -> list[int]:
    """A matrix product wants its batch first, and cuDNN wants kernels as (out, ..., in)."""
    if eqn.primitive.name != "dot_general":
        _, kernel, result = eqn.params["dimension_numbers"]
        window = math.prod(eqn.invars[1].aval.shape[axis] for axis in kernel[2:])
        is_gradient = math.prod(eqn.outvars[0].aval.shape[axis] for axis in result[2:]) < window
        return [2] if is_gradient else [1]
    batches = eqn.params["dimension_numbers"][1]
    return [i for i in (0, 1) if sorted(batches[i]) != list(range(len(batches[i])))]


def _scratch(eqn: Equation, sizes: list[float]) -> float:
    """A product with too few results to fill the card is summed in parts, each held in float32."""
    if eqn.primitive.name != "dot_general" or eqn.params["dimension_numbers"][1][0]:
        return expanded_bytes(eqn, sizes, loops=0.55)
    widths = (var.aval.dtype.itemsize for var in (*eqn.invars, *eqn.outvars))
    left, right, results = (max(n / width, 1) for n, width in zip(sizes, widths, strict=True))
    terms = math.sqrt(left * right / results)
    parts = min(_RESULTS_TO_FILL // results, terms // _FEWEST_TERMS)
    return 4 * parts * results if parts > 1 else 0


HABITS = Habits(
    _transposed,
    _scratch,
    fuses_reductions=True,
    fuses_products=True,
    weighs_traffic=True,
    folds_reversals=True,
)


def target(kind: str) -> Target:
    """Any other card counts as an H100."""
    known = (card for name, card in _CARDS.items() if name in kind.lower())
    return Target("cuda", next(known, _CARDS["h100"]).rates, HABITS)


def compile_only_devices(kind: str, count: int = 1) -> list[Any]:
    """Returns GPUs that this machine need not have, to plan and compile for.

    Put them into the shardings of `jax.ShapeDtypeStruct`s. A function of such arguments can be
    planned, lowered and compiled by XLA's GPU compiler, but not run. That needs the extra
    `cuda-compiler`, which exists for Linux, and neither a driver nor a card.

    Args:
      kind: "h100" or "a100", each the SXM model with 80 GB.
      count: how many cards there are, all in one host. Devices of different calls cannot be mixed.

    Returns:
      A list of devices.

    Raises:
      ValueError: if `kind` is neither, or `count` is not positive.
      ModuleNotFoundError: if the extra is not installed.

    Examples:
      >>> card = jax.NamedSharding(jax.sharding.Mesh(jt.compile_only_devices("h100"), "x"), jax.P())
      >>> x = jax.ShapeDtypeStruct((2**20, 64), jnp.float32, sharding=card)
      >>> nearest = jt.microbatch(lambda x: jax.nn.logsumexp(x @ x.T, 1), memory=2**33)
      >>> jax.jit(nearest).lower(x).compile().memory_analysis().temp_size_in_bytes <= 2**33
      True
    """
    if not isinstance(kind, str) or kind.lower() not in _CARDS:
        raise ValueError(f"kind must be {' or '.join(map(repr, _CARDS))}, got {kind!r}.")
    options = {
        "target_config": _CARDS[kind.lower()].description,
        "topology": f"1x1x{check_int('count', count)}",
    }
    try:
        return topologies.get_topology_desc(platform="cuda", **options).devices
    except NotImplementedError:
        _register_compiler()
    return topologies.get_topology_desc(platform="cuda", **options).devices


def _register_compiler() -> None:
    """JAX drops its CUDA plugin for want of CUDA's libraries, unless it is told to use the CPU."""
    plugin = need("jax_plugins.xla_cuda12", "cuda-compiler")
    jax.devices()  # Once the back ends are chosen, the plugin cannot become one.
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")
    try:
        plugin.initialize()
    finally:
        jax.config.update("jax_platforms", platforms)
