"""Settings for all tests and doctests: four CPU devices, and no silent broadcasting."""

import gc
import os

os.environ["JAX_PLATFORMS"] = "cpu"
# The tests compile thousands of small programs and run each once; child processes inherit this.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "false")

import hypothesis
import jax
import pytest

gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=12
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--half", type=int, choices=[0, 1], help="run every second test, from this one"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Deals the tests out in turn, so that each half has some of every parametrised one."""
    if (half := config.getoption("--half")) is not None:
        dealt = [0 if "pytorch" in item.name else index % 2 for index, item in enumerate(items)]
        items[:] = [item for item, own in zip(items, dealt, strict=True) if own == half]


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
