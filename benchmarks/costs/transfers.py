"""The time outside timed samples, and the memory, of a sweep of host transfers."""

import resource
import time

import jax
import numpy as np
import psutil
from alone import measure, outside_samples, use_cpu_devices
from interleaved import collect

from costs.rows import plain, print_row, print_times

ROUNDS, DEVICES, RUNS, WARMUP = 7, 2, 20, 2
SIZES = [2**20 * 2**power for power in range(9)]


def ours() -> float:
    return sum(outside_samples("host_device", size=size, runs=RUNS, warmup=WARMUP) for size in SIZES)


def incumbent() -> float:
    """It verifies nothing and has no warm-up, so all that is untimed is the drawing."""
    began = time.perf_counter()
    for size in SIZES:
        np.random.normal(size=(DEVICES * size // 512, 128)).astype(np.float32)
    return time.perf_counter() - began


def main() -> None:
    use_cpu_devices(DEVICES)
    jax.devices()
    measure("host_device", size=4)
    idle = psutil.Process().memory_info().rss
    ours()
    above, payload = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle, DEVICES * SIZES[-1]
    seconds = collect({"xrt": ours, "plain": incumbent}, ROUNDS, warm_up=False)
    print_times("Outside samples: host transfers of 1 to 256 MiB", seconds["xrt"], seconds["plain"], 0.4)
    sizes = (f"{at / 2**20:.0f} MiB" for at in (above, payload))
    print_row("Their peak memory above idle, against the largest payload", *sizes, plain(above / payload), 4)


if __name__ == "__main__":
    main()
