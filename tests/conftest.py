import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Parallel test workers inherit this. Otherwise their BLAS threads spin, and starve each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def use_cpu_device():
    """Run a test on the CPU. JAX's default device is thread-local, and a run propagates it to its threads."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, tmp_path_factory, monkeypatch):
    """Give each test its own working directory and cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
