"""The variables that a host's process starts with, and those of a program that it launches."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from xrt.config.flags import merged

EVERYWHERE = {
    "RAY_worker_niceness": "0",  # Ray's default of 15 lets anything else disturb a timing.
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",  # A host holds all its chips.
}
# A TPU's memory is mapped once. A CPU device's is malloc's, whose page faults would be most of a sample.
# Keeping the largest blocks too, with mmap_max=0, fragments the heap to 7 times the payload.
_MALLOC = {
    "hugetlb": 1,
    "mmap_threshold": 32 * 2**20,  # The most that it takes. Smaller blocks are kept until the case ends.
    "trim_threshold": 2**40,
    # malloc_trim leaves up to 64 MiB in each arena but the first, and the default is 8 arenas a core.
    # A single arena slows a call with many arrays by half or more.
    "arena_max": 4,
    # These caches hold the scraps beside an aligned block, which is then too small for the next round's.
    "tcache_count": 0,
    "mxfast": 0,
}
ON_CPU = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}
_OF_A_RAY_WORKER = ("RAY_JOB_ID", "RAY_RAYLET_PID", "SPT_NOENV", *EVERYWHERE)


def for_actor(platform: str, env: Mapping[str, str]) -> dict[str, str]:
    variables = EVERYWHERE | (ON_CPU if platform == "cpu" else {}) | dict(env)
    if "PYTHONPATH" in env:  # Ray fills in the host's own, on which xrt itself may be.
        variables["PYTHONPATH"] += os.pathsep + "${PYTHONPATH}"
    return variables


def as_started() -> dict[str, str]:
    """The node's and the job's variables. Ray and JAX have since set more here, such as OMP_NUM_THREADS."""
    # Some are gone on purpose, and glibc splits its own in place into what look like several.
    variables = {name: value for name, value in psutil.Process().environ().items() if name in os.environ}
    return variables | {name: os.environ[name] for name in ON_CPU if name in os.environ}


def apply(flag_sets: Mapping[str, str]) -> None:
    """The sets yield to the user's environment, but not to the flags that JAX added as it was imported."""
    asked = merged(flag_sets, as_started())
    os.environ.update(merged({name: os.environ.get(name, "") for name in asked}, own=asked))


def as_by_hand(flag_sets: Mapping[str, str], cpu_devices: int | None) -> dict[str, str]:
    variables = as_started()
    for name in (*_OF_A_RAY_WORKER, *(at for at in ON_CPU if variables.get(at) == ON_CPU[at])):
        variables.pop(name, None)
    if cpu_devices:
        variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}
    # So that `python` is the one whose JAX the roll call compared.
    path = os.pathsep.join([str(Path(sys.executable).parent), variables.get("PATH", os.defpath)])
    # A process that is killed flushes nothing, and a set of tests must have one order on every host.
    defaults = {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0"}
    return defaults | variables | merged(flag_sets, variables) | {"PATH": path}
