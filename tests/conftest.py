import os

import jax
import pytest

# Tests never join the developer's own cluster, and never start an accelerator.
for name in (
    "RAY_ADDRESS",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "XLA_USE_IFRT",
    "XRT_STATIC_DISPATCH_BACKENDS",
    "FORCE_COLOR",
    "COLUMNS",
):
    os.environ.pop(name, None)
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

pytest.register_assert_rewrite("benches", "buckets", "contract", "faults", "support")
pytest_plugins = ["groups"]
