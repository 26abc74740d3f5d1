"""Every call into JAX that its API does not promise to keep. A JAX upgrade can break this module alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax, xla_client

Device = Any  # jax.Device is a value, which type checkers do not accept as a type.
LoadedExecutable = Any


def bind_cpu_collectives(address: str) -> None:
    """Left alone, gloo listens on whatever the hostname resolves to, which peers may not reach."""

    def make_client() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
        return xla_bridge.make_cpu_client(collectives=collectives)

    jax.extend.backend.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def barrier(name: str, process_ids: Sequence[int], timeout_seconds: float) -> None:
    """Meets through JAX's coordination service, so it touches no device. A name can be used again."""
    client = distributed.global_state.client
    assert client is not None
    client.wait_at_barrier(name, int(timeout_seconds * 1000), list(process_ids))


def copy_to_device(array: np.ndarray, device: Device) -> jax.Array:
    """On CPU, `jax.device_put` aliases a 64-byte-aligned source even with `may_alias=False`."""
    buffer: jax.Array = xla_client.batched_device_put(
        jax.core.ShapedArray(array.shape, array.dtype),
        jax.sharding.make_single_device_sharding(device),
        [array],
        [device],
        committed=True,
        # An accelerator cannot alias host memory; forcing there would only add a staging copy.
        force_copy=device.platform == "cpu",
    )
    return buffer


def compile_stablehlo(module: str, devices: Sequence[Device]) -> LoadedExecutable:
    backend = devices[0].client
    options = jax.extend.backend.get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([[device.id for device in devices]]),
        backend=backend,
    )
    return backend.compile_and_load(module, xla_client.DeviceList(tuple(devices)), options)


def execute(executable: LoadedExecutable, arguments: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """Each output's local buffers. This checks only byte sizes, and a wrong one can crash the process."""
    results = executable.execute_sharded(arguments)
    outputs: list[list[jax.Array]] = results.disassemble_into_single_device_arrays()
    return outputs
