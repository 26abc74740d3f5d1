"""Transfers from host memory to each device and back."""

from dataclasses import dataclass

import numpy as np

from xrt.config import values
from xrt.runtime.unstable import Device
from xrt.stages.compare import Expected
from xrt.stages.kind import Footprint, GroupSize, Sampling, StageKind, param
from xrt.stages.loop import Bench

_WORD = np.dtype(np.uint32)
_LANES = 128
# Odd, so that no word returns to an earlier value within 2**32 rounds.
_STEP = np.uint32(0x9E3779B1)


@dataclass(frozen=True)
class HostDevice(Sampling):
    size: int = param("16MiB", values.size, "bytes for each device")
    strategy: str = param("simple", values.choice("strategy", ["simple"]), "simple: one blocking transfer")


def payload(size_bytes: int, seed: int, device: int) -> np.ndarray:
    """Incompressible words that differ between devices."""
    words = max(1, size_bytes // _WORD.itemsize)
    bits = np.random.SFC64([seed, device]).random_raw((words + 1) // 2).view(_WORD)[:words]
    # Rows of 128 words match the lanes of a TPU tile.
    return bits if words % _LANES else bits.reshape(-1, _LANES)


def run(params: HostDevice, bench: Bench) -> None:
    sources = bench.on_each_device(
        lambda device: payload(params.size, bench.seed, bench.group.ordinals[device])
    )
    for _ in bench.rounds(params.runs, params.warmup):
        _round_trip(bench, sources)


def _round_trip(bench: Bench, sources: dict[Device, np.ndarray]) -> None:
    client, size = bench.client, sources[bench.devices[0]].nbytes

    def advance(device: Device) -> None:
        sources[device] += _STEP

    def verify(device: Device) -> None:
        sent = Expected(sources[device], restore=lambda words: words - _STEP)
        bench.verify("round_trip", device, fetched[device], sent)

    held = bench.time_each("h2d", lambda to: client.transfer_to_device(sources[to], to), size_bytes=size)
    # Every word of the source changes while the device holds its copy. An alias would change with it, and
    # a stale buffer would hold the last round's words, so both fail the check.
    bench.on_each_device(advance)
    fetched = bench.time_each("d2h", lambda at: client.transfer_from_device(held[at]), size_bytes=size)
    bench.on_each_device(verify)


def footprint(params: HostDevice, group: GroupSize) -> Footprint:
    return Footprint(per_device=params.size, per_host=2 * params.size * group.devices_per_host)


KIND = StageKind(
    "host_device", "Host to device and back, on every device at once", HostDevice, footprint, run
)
