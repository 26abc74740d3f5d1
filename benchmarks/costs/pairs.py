"""The time outside timed samples for all ordered pairs of four devices."""

import itertools
import time

import jax
import numpy as np
from alone import outside_samples, use_cpu_devices
from interleaved import collect
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from costs.rows import print_times

ROUNDS, DEVICES, SIZE = 7, 4, 16 * 2**20
_sizes = itertools.count(SIZE, 512)  # Never the same, so that no round finds its programs compiled.


def ours() -> float:
    return outside_samples("link", scope="device", pairs="all", size=next(_sizes))


def plain_loop() -> float:
    """Builds, compiles and warms up for each pair. It verifies nothing."""
    mesh, spec, size = Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"), next(_sizes)
    began = time.perf_counter()
    for pair in itertools.permutations(range(DEVICES), 2):
        drawn = np.random.normal(size=(DEVICES * size // 512, 128)).astype(np.float32)
        data = jax.device_put(drawn, NamedSharding(mesh, spec))
        send = jax.shard_map(
            lambda block, pair=pair: jax.lax.ppermute(block, "x", [pair]),
            mesh=mesh,
            in_specs=spec,
            out_specs=spec,
        )
        jax.jit(send)(data).block_until_ready()
    return time.perf_counter() - began


if __name__ == "__main__":
    use_cpu_devices(DEVICES)
    seconds = collect({"xrt": ours, "plain": plain_loop}, ROUNDS)
    print_times("Outside samples: all pairs of 4 devices at 16 MiB", seconds["xrt"], seconds["plain"], 0.25)
