"""The times that xrt reports, against those of a bare loop.

A target is judged against the very call that xrt times. Plain JAX takes another path, whose own costs would
hide those of the timing.
"""

import time
from collections.abc import Callable

import jax
import numpy as np
from alone import measure, one_host, stage_of, use_cpu_devices
from interleaved import collect

import xrt
from costs.rows import print_times
from xrt.harness.libc import same_bytes
from xrt.harness.patterns import tiled
from xrt.runtime import shardings
from xrt.stages.collective import CollectivePrograms

ROUNDS, RUNS, DEVICES, SIZE, SMALL = 31, 30, 2, 2**20, 1024


def reported(kind: str, **params: object) -> float:
    return float(np.median([row["seconds"] for row in measure(kind, runs=RUNS, **params).timings]))


def bare(work: Callable[[], object], between: Callable[[object], object] = id) -> float:
    seconds = []
    for _ in range(RUNS + 2):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
        between(result)
        del result
    return float(np.median(seconds[2:]))


def bare_all_reduce(**params: object) -> Callable[[], float]:
    client, layout = (
        xrt.get_client(),
        CollectivePrograms(stage_of("collective", size=SMALL, **params), one_host()),
    )
    executable, (spec,) = client.compile(layout.timed.program), layout.pattern.input_specs
    small = client.transfer_to_device(np.zeros(spec.shape, spec.dtype), spec.sharding)

    def launch() -> object:
        outputs = client.execute_replicated(executable, [small])
        client.wait(outputs)
        return outputs

    return lambda: bare(launch) / layout.operation.repeats


def main() -> None:
    use_cpu_devices(DEVICES)
    block = np.ones(SIZE + 128, np.uint8)
    # On CPU, JAX would alias a source that is aligned to 64 bytes, and copy nothing.
    source = block[-block.ctypes.data % 64 + 16 :][:SIZE].view(np.uint32).reshape(tiled(SIZE // 4))
    client, device = xrt.get_client(), jax.devices()[0]
    target = shardings.on_device(device)
    seconds = collect(
        {
            "transfer": lambda: reported("host_device", size=SIZE, devices=1, direction="h2d"),
            "bare transfer": lambda: bare(lambda: client.transfer_to_device(source, target)),
            "checked": lambda: bare(
                lambda: client.transfer_to_device(source, target),
                lambda data: same_bytes(client.transfer_from_device(data), source),
            ),
            "device_put": lambda: bare(lambda: jax.device_put(source, device).block_until_ready()),
            "reduce": lambda: reported("collective", size=SMALL),
            "single reduce": lambda: reported("collective", size=SMALL, repeats=1),
            "bare reduce": bare_all_reduce(),
            "bare single": bare_all_reduce(repeats=1),
        },
        ROUNDS,
    )
    print_times("The time reported for a 1 MiB transfer", seconds["transfer"], seconds["bare transfer"], 1.05)
    print_times("The same, against a loop that verifies", seconds["transfer"], seconds["checked"], None)
    print_times("The same, against `jax.device_put`", seconds["transfer"], seconds["device_put"], None)
    print_times("For an all-reduce of 1 KiB", seconds["reduce"], seconds["bare reduce"], 1.05)
    print_times("The same with `repeats: 1`", seconds["single reduce"], seconds["bare single"], 1.05)


if __name__ == "__main__":
    main()
