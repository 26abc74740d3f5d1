"""Every host_device strategy against one thread's memcpy. A rate far above it would not be a copy."""

import functools
import random
import sys
from collections import defaultdict

import jax
import numpy as np
from alone import one_host
from interleaved import ratio

import xrt
from xrt.config.load import load_config
from xrt.config.values import format_size
from xrt.orchestrator.plan import resolve_stage
from xrt.pod.machine import memcpy_seconds
from xrt.stages import host_device
from xrt.stages.loop import Bench
from xrt.stages.strategies import STRATEGIES

SIZES = (64 * 2**20, 256 * 2**20)
ROUNDS = 12
LIMIT = 3


def sample(strategy: str, mode: str, size: int) -> dict[str, float]:
    """One verified round of the stage itself, on one array of `size` bytes."""
    arrays = {"size": size, "devices": 1} if mode == "one device" else {"total_size": size}
    params = {"strategy": strategy, "chunk_size": "16MiB", "runs": 1, "warmup": 1, **arrays}
    (case,) = resolve_stage(load_config("smoke", ["stages={}"]), "host_device", params).cases(hosts=1)
    group = one_host()
    measured = Bench(xrt.get_client(), group, 0, {}).measure(
        functools.partial(host_device.run, case.typed_params())
    )
    assert all(check["passed"] for check in measured.checks)
    return {row["op"]: row["seconds"] for row in measured.timings}


def main() -> float:
    print("| Size | Strategy | Over | h2d / memcpy | d2h / memcpy |\n|---|---|---|---|---|")
    highest, order = 0.0, random.Random(0)
    rivals = [(strategy, mode) for strategy in STRATEGIES for mode in ("one device", "two devices")]
    for size in SIZES:
        seconds = defaultdict(list)
        for _ in range(ROUNDS):
            for rival in order.sample(rivals, len(rivals)):
                for op, taken in {"memcpy": memcpy_seconds(size), **sample(*rival, size)}.items():
                    seconds[rival, op].append(taken)
        for rival in rivals:
            shares = [
                ratio(np.array(seconds[rival, "memcpy"]), np.array(seconds[rival, op]))
                for op in ("h2d", "d2h")
            ]
            highest = max(highest, *(median for median, _ in shares))
            print(
                f"| {format_size(size)} | {' | '.join([*rival, *(text for _, text in shares)])} |", flush=True
            )
    print(
        f"\nThe highest median is {highest:.2f} times memcpy on JAX {jax.__version__}; the limit is {LIMIT}."
    )
    return highest


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    sys.exit(main() > LIMIT)
