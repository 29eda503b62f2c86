"""Settings for all tests and doctests: four CPU devices, and no silent broadcasting."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
# The tests compile thousands of small programs and run each once; child processes inherit this.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
