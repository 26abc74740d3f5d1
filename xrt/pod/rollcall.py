"""Collects each host's versions and flags, and names the hosts that differ from the majority."""

import os
import platform
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from xrt.config.flags import merged
from xrt.config.shipped import code_digest
from xrt.errors import InputError
from xrt.pod.errors import PodError
from xrt.redaction import shown_variables
from xrt.results.tables import Finding
from xrt.runtime.interpreter import is_installed_libtpu
from xrt.runtime.startup import Backend
from xrt.version import VERSION
from xrt.wording import numbered

CODE = "xrt_code"
_ABSENT = "none"
_PACKAGES = ("ray", "jax", "jaxlib", "libtpu", "numpy", "pyarrow")
# Variables that change what is compiled or how it runs. Those that must differ by host are left out.
_FLAGS = (
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "TPU_LIBRARY_PATH",
    "TPU_PREMAPPED_BUFFER_SIZE",
    "TPU_PREMAPPED_BUFFER_TRANSFER_THRESHOLD_BYTES",
    "JAX_DEFAULT_MATMUL_PRECISION",
    "JAX_DEFAULT_PRNG_IMPL",
    "JAX_ENABLE_X64",
    "JAX_THREEFRY_PARTITIONABLE",
    "JAX_USE_SHARDY_PARTITIONER",
)


def versions() -> dict[str, str]:
    installed = {name: at.version for name in _PACKAGES for at in [*metadata.distributions(name=name)][:1]}
    return {"python": platform.python_version(), **installed, "xrt": VERSION, CODE: code_digest()}


def flags(sets: Mapping[str, str]) -> dict[str, str]:
    """This process's flags, merged with the flag sets, with secrets hidden."""
    variables = {**os.environ, **merged(sets, os.environ)}
    # The version of the installed libtpu is compared, and its folder may differ by host.
    if is_installed_libtpu(variables.get("TPU_LIBRARY_PATH", "")):
        del variables["TPU_LIBRARY_PATH"]
    given = {name: value for name in (*_FLAGS, *sets) if (value := " ".join(variables.get(name, "").split()))}
    return shown_variables(given)


def mismatches(
    answers: Mapping[int, Mapping[str, str]], driver: Mapping[str, str], names: Mapping[int, str]
) -> list[Finding]:
    """Hosts must agree with each other in everything, and with the driver in xrt's code."""
    findings = []
    for item in sorted({item for answer in answers.values() for item in answer}):
        camps = defaultdict(list)
        for host, answer in answers.items():
            camps[answer.get(item, _ABSENT)].append(host)
        drivers = driver.get(item, _ABSENT)
        if item == CODE and drivers not in camps and len(camps) == 1:
            message = f"{item} is {next(iter(camps))} on every host, but {drivers} on the driver"
            findings.append(Finding("mismatch", f"{message}; submit with --working-dir, or reinstall xrt"))
        elif len(camps) > 1:
            findings += _odd_ones(item, camps, drivers, names)
    return findings


def majority(camps: Mapping[str, Sequence[int]], drivers: str | None) -> tuple[str | None, str]:
    """The most common value, and who has it. In a tie it is the driver's value, or else None."""
    first, *others = sorted(camps, key=lambda value: (-len(camps[value]), value != drivers))
    is_tied = others and len(camps[others[0]]) == len(camps[first]) and first != drivers
    return None if is_tied else first, numbered("host", camps[first]) + " and the driver" * (first == drivers)


def _odd_ones(
    item: str, camps: Mapping[str, list[int]], drivers: str, names: Mapping[int, str]
) -> list[Finding]:
    usual, others = majority(camps, drivers)
    if usual is None:
        split = "; ".join(f"{value!r} on {numbered('host', hosts)}" for value, hosts in camps.items())
        return [Finding("mismatch", f"the hosts disagree on {item}, and no value has a majority: {split}")]
    return [
        Finding("mismatch", f"{names[host]} has {item} {value!r}, against {usual!r} on {others}", host)
        for value, hosts in camps.items()
        if value != usual
        for host in hosts
    ]


def confirm_chips(answers: Mapping[int, Mapping[str, Any]], names: Mapping[int, str], fewest: int) -> None:
    """Runs before libtpu starts, because a missing chip makes libtpu fail obscurely on every host."""
    bare = [host for host, answer in answers.items() if not answer["tpu_chips"]]
    if len(bare) == len(answers):
        raise InputError(
            f"a TPU was asked for, but all {len(bare)} hosts have only a CPU. "
            "On a simulated slice, set pod.platform=cpu."
        )
    counts = {host: answer["tpu_chips"] for host, answer in answers.items()}
    due = max(fewest, *statistics.multimode(counts.values()))
    if short := [host for host in counts if counts[host] < due]:
        raise PodError(*(short_of_chips(names[at], counts[at], due, at) for at in short))
    if "libtpu" not in answers[0]["versions"] and "TPU_LIBRARY_PATH" not in answers[0]["flags"]:
        raise InputError("a TPU was asked for, but the hosts have no libtpu; install xrt with its tpu extra")


def short_of_chips(name: str, found: int, due: int, host: int | None) -> Finding:
    return Finding("mismatch", f"{name} has {found} of its {due} TPU chips", host)


def confirm_backends(
    backends: Mapping[int, Backend], names: Mapping[int, str], platform: str, per_host: int | None
) -> list[Finding]:
    """Without `per_host`, hosts need only agree with each other."""
    if per_host is None:
        ((per_host, _),) = Counter(len(backend.devices) for backend in backends.values()).most_common(1)

    def own_fault(backend: Backend) -> str | None:
        if backend.platform != platform:
            return f"runs on {backend.platform}, but {platform} was asked for"
        if len(backend.devices) != per_host:
            return f"has {len(backend.devices)} devices, expected {per_host}"
        return None

    faults = {host: fault for host, backend in backends.items() if (fault := own_fault(backend))}
    total = per_host * len(backends)
    # One host that is short of a device changes what all of them see, so this is checked second.
    faults = faults or {
        host: f"sees {backend.device_count} devices in the pod, expected {total}"
        for host, backend in backends.items()
        if backend.device_count != total
    }
    return [Finding("mismatch", f"{names[host]} {fault}", host) for host, fault in faults.items()]
