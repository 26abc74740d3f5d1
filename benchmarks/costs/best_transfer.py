"""Every strategy of `host_device` on one array, against one thread's memcpy into touched memory."""

import functools

import numpy as np
from alone import measure, use_cpu_devices
from interleaved import collect, ratio

from costs.rows import print_row
from xrt.pod.machine import memcpy_seconds
from xrt.stages.host_device.strategies import STRATEGIES

ROUNDS, SIZE = 11, 128 * 2**20
NO_COPY = 3  # A rate this far above memcpy's would not be a copy.


def seconds_of(strategy: str, op: str) -> float:
    chunk_size = "16MiB" if strategy in ("pipelined", "chunked") else None
    params = {"strategy": strategy, "direction": op, "chunk_size": chunk_size, "runs": 3, "warmup": 1}
    return float(
        np.median([at["seconds"] for at in measure("host_device", size=SIZE, devices=1, **params).timings])
    )


def main() -> None:
    use_cpu_devices(2)
    ways = {
        (name, op): functools.partial(seconds_of, name, op) for op in ("h2d", "d2h") for name in STRATEGIES
    }
    seconds = collect({**ways, "memcpy": lambda: memcpy_seconds(SIZE)}, ROUNDS, warm_up=False)
    shares = {way: ratio(seconds["memcpy"], seconds[way]) for way in ways}
    assert max(shares.values())[0] < NO_COPY
    for (name, op), share in shares.items():
        is_best = share == max(shares[other, op] for other in STRATEGIES)
        rates = (f"{SIZE / np.median(seconds[at]) / 1e9:.1f} GB/s" for at in ((name, op), "memcpy"))
        print_row(f"{op} of 128 MiB, `{name}`", *rates, share, -0.8 if is_best else None)


if __name__ == "__main__":
    main()
