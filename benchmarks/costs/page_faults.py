"""Uploads with the malloc settings that xrt gives a CPU host, against glibc's own."""

import json
import os
import subprocess
import sys

import numpy as np
from alone import measure, use_cpu_devices
from interleaved import ratio

from costs.rows import print_row
from xrt.pod.host_environment import ON_CPU

ROUNDS, RUNS, SIZES_MIB = 5, 20, (1, 16, 128, 256)


def sweep() -> list[tuple[float, float]]:
    """For each size, the GB/s of an upload and the page faults that it takes."""
    use_cpu_devices(1)
    found = []
    for size in (at * 2**20 for at in SIZES_MIB):
        measured = measure("host_device", size=size, direction="h2d", runs=RUNS)
        (faults,) = (at["value"] for at in measured.metrics if at["name"] == "sample_page_faults")
        found.append((size / np.median([at["seconds"] for at in measured.timings]) / 1e9, faults / RUNS))
    return found


def in_new_process(variables: dict[str, str]) -> list[list[float]]:
    command = [sys.executable, "-m", "costs.page_faults", "sweep"]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def main() -> None:
    rounds = np.array([[in_new_process(ON_CPU), in_new_process({})] for _ in range(ROUNDS)])
    for size, (ours, theirs) in zip(SIZES_MIB, rounds.transpose(2, 1, 3, 0), strict=True):
        said = ("{:.1f} GB/s, {:,.0f} faults".format(*np.median(at, axis=1)) for at in (ours, theirs))
        print_row(f"h2d of {size} MiB, against glibc's own malloc", *said, ratio(ours[0], theirs[0]), None)


if __name__ == "__main__":
    print(json.dumps(sweep())) if sys.argv[1:] else main()
