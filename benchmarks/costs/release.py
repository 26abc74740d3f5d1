"""Whole processes of this xrt, against those of an earlier commit on the same configs."""

import compileall
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from interleaved import collect, seconds_of

from costs.processes import run_xrt
from costs.rows import print_times

RELEASE = "4918575"
ROUNDS = 3
SAMPLING = {"runs": 20, "warmup": 2}
HOST_DEVICE = {
    "pod": {"hosts": 1, "devices_per_host": 1},
    "stages": {"host_device": {"size": ["1MiB", "16MiB", "128MiB", "256MiB"], **SAMPLING}},
}
LINK = {
    "pod": {"hosts": 1, "devices_per_host": 4},
    "stages": {"link": {"size": "16MiB", "scope": "device", "pairs": "all", **SAMPLING}},
}
# The `validate` config of that commit. Today's also looks for the compiler's known faults.
VALIDATE = {
    "pipeline": "validate",
    "pod": {"hosts": 2},
    "stages": {
        "spmd": {},
        "fuzz": {"count": 10},
        "example": {"kind": "function", "target": "xrt.examples.mlp:build", "runs": 3, "warmup": 0},
    },
}


def check_out(folder: str) -> None:
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(f"{folder}/xrt", quiet=1)


def timed(config: dict, **variables: str) -> functools.partial[float]:
    return functools.partial(seconds_of, lambda: run_xrt(config, **variables))


def main() -> None:
    with tempfile.TemporaryDirectory() as earlier, tempfile.TemporaryDirectory() as cache:
        check_out(earlier)

        def against_release(config: dict, **others: functools.partial[float]) -> dict[str, np.ndarray]:
            rivals = {"now": timed(config), "then": timed(config, PYTHONPATH=earlier), **others}
            return collect(rivals, ROUNDS, warm_up=False)

        seconds = against_release(HOST_DEVICE)
        print_times(f"`host_device`, against {RELEASE}", seconds["now"], seconds["then"], 0.75)
        seconds = against_release(LINK)
        print_times(f"`link`, against {RELEASE}", seconds["now"], seconds["then"], 0.7)

        env = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        cached = timed(VALIDATE | {"pod": {"hosts": 2, "env": env}})
        cached()
        seconds = against_release(VALIDATE, cached=cached)
        print_times(f"`validate`, against {RELEASE}", seconds["now"], seconds["then"], 0.5)
        print_times("The same with a warm compilation cache", seconds["cached"], seconds["then"], None)


if __name__ == "__main__":
    main()
