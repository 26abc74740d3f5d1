"""A pytest plugin that spends less of the tests' time in the compiler."""

import contextlib
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

# This spares LLVM's passes alone. XLA partitions, fuses and rewrites as it always does.
UNOPTIMIZED = "JAX_DISABLE_MOST_OPTIMIZATIONS"


def cache_in(folder):
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    compilation_cache.reset_cache()


def optimize(is_wanted):
    os.environ[UNOPTIMIZED] = str(not is_wanted)
    jax.config.update(UNOPTIMIZED.lower(), not is_wanted)


def pytest_configure():
    optimize(False)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def cached(pytestconfig):
    """Only pytest's own process uses it. `pytest --cache-clear` empties it."""
    cache_in(folder := pytestconfig.cache.mkdir("jax"))
    return folder


@pytest.fixture
def uncached(cached):
    cache_in(None)
    yield
    cache_in(cached)


@contextlib.contextmanager
def as_users_do():
    optimize(True)
    try:
        yield
    finally:
        optimize(False)


@pytest.fixture(scope="module")
def optimized():
    """A file's tests, and the processes that they start, compile as a user's do."""
    with as_users_do():
        yield
