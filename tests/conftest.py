import gc
import os
import signal
import sys
from collections import Counter

import jax
import pytest

# Tests never join the developer's own cluster, and never start an accelerator.
for name in (
    "RAY_ADDRESS",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "KUBERAY_GEN_RAY_START_CMD",
    "XLA_USE_IFRT",
    "XRT_STATIC_DISPATCH_BACKENDS",
    "FORCE_COLOR",
    "COLUMNS",
    "JAX_COMPILATION_CACHE_DIR",
    "PYTHONDONTWRITEBYTECODE",  # Hundreds of processes would each compile xrt's source.
):
    os.environ.pop(name, None)
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
sys.dont_write_bytecode = False
# A suite in the background has Ctrl-C ignored, and the drivers that it starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

pytest.register_assert_rewrite("benches", "buckets", "contract", "faults", "support")
pytest_plugins = ["compiling", "groups", "processes"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Quick files go last, so that neither worker is idle while the other ends on a slow one."""
    slow = Counter(at.path for at in items if any(map(at.get_closest_marker, ("processes", "lengthy"))))
    items.sort(key=lambda item: -slow[item.path])


def pytest_collection_finish():
    gc.freeze()  # Each full collection would go through all that JAX and Ray imported.
