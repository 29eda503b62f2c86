"""Settings for all tests and doctests: four CPU devices, and no silent broadcasting."""

import gc
import importlib.metadata
import os
import sys
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
# The tests compile thousands of small programs and run each once; child processes inherit this.
# The oldest jax also has a code generator that takes half as long.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
)
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "false")
# Compiled programs are kept between runs, clones and processes. Their keys include jax's version.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache" / "jtrain-tests"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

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


@pytest.fixture(autouse=True)
def _docstring_examples(request, doctest_namespace):
    """They assume the usual imports, and write their files into a folder of their own."""
    if isinstance(request.node, pytest.DoctestItem):
        modules = {
            "jax": "jax",
            "jnp": "jax.numpy",
            "np": "numpy",
            "optax": "optax",
            "jt": "jtrain",
        }
        doctest_namespace.update({k: importlib.import_module(v) for k, v in modules.items()})
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """XLA's GPU compiler exists for Linux alone. There, a missing one is an error."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if sys.platform != "linux" and getattr(error.__cause__, "name", "").startswith(
            "jax_plugins"
        ):
            pytest.skip("It needs the extra cuda-compiler.")
        raise


@pytest.fixture
def x64():
    """It is set for all threads, since a callback may run in any."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def broadcasting():
    """Lets plain code, such as flax's layers, broadcast as it does outside the tests."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def torch(request):
    """PyTorch. CI installs it, so there a missing one is an error and not a skipped test."""
    assert request.node.get_closest_marker("pytorch"), "Mark the test with pytest.mark.pytorch."
    load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
    return load("torch")
