"""A profiler trace of a case's timed samples, and the devices' own times in it."""

import bisect
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from xrt.runtime.unstable import Device

_SAMPLE = "xrt sample"
_TPU_PLANE = re.compile(r"/device:TPU:(\d+)")
_PROGRAMS_LINE = "XLA Modules"
_NANO = 1e-9


@dataclass(frozen=True)
class DeviceTime:
    delay: float  # Seconds from the sample's start until the device began.
    busy: float  # Seconds within programs, without the gaps between them.


class Tracer:
    """Starts at the first sample that is kept, so that compiling and warming up stay out of the trace."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def start(self) -> None:
        if self._folder is None:
            folder, options = tempfile.TemporaryDirectory(prefix="xrt-trace"), jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow every call that is being timed.
            jax.profiler.start_trace(folder.name, profiler_options=options)
            self._folder = folder

    def sample(self, number: int) -> AbstractContextManager[Any]:
        return jax.profiler.TraceAnnotation(_SAMPLE, number=number)

    def stop(self) -> bytes | None:
        if self._folder is None:
            return None
        with self._folder as folder:
            jax.profiler.stop_trace()
            (path,) = Path(folder).rglob("*.xplane.pb")
            return path.read_bytes()


def number_of(device: Device) -> int:
    """What a trace calls it."""
    return int(device.id if device.platform == "cpu" else device.local_hardware_id)


def device_times(profile: Any) -> dict[tuple[int, int], DeviceTime]:
    """By sample number and `number_of` the device. A sample that ran no program has none."""
    samples = sorted(
        (event.start_ns, event.end_ns, dict(event.stats)["number"])
        for event in _host_events(profile)
        if event.name == _SAMPLE
    )
    starts = [start for start, _, _ in samples]
    times: dict[tuple[int, int], DeviceTime] = {}
    for began, ended, device in sorted(_tpu_programs(profile)) or sorted(_cpu_programs(profile)):
        # By its middle, since a device's clock is only roughly aligned with its host's.
        middle = (began + ended) / 2
        at = bisect.bisect_right(starts, middle) - 1
        if at >= 0 and middle <= samples[at][1] and ended > began:
            key = samples[at][2], device
            earlier = times.get(key, DeviceTime((began - starts[at]) * _NANO, 0))
            times[key] = DeviceTime(earlier.delay, earlier.busy + (ended - began) * _NANO)
    return times


def _host_events(profile: Any) -> Iterator[Any]:
    for plane in profile.planes:
        if plane.name == "/host:CPU":
            yield from (event for line in plane.lines for event in line.events)


def _tpu_programs(profile: Any) -> Iterator[tuple[float, float, int]]:
    for plane in profile.planes:
        if device := _TPU_PLANE.fullmatch(plane.name):
            events = (event for line in plane.lines if line.name == _PROGRAMS_LINE for event in line.events)
            yield from ((event.start_ns, event.end_ns, int(device[1])) for event in events)


def _cpu_programs(profile: Any) -> Iterator[tuple[float, float, int]]:
    """A CPU device has no plane, so a program lasts from its first operation to its last."""
    moments: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
    for event in _host_events(profile):
        stats = dict(event.stats)
        if "device_ordinal" in stats and "run_id" in stats:
            moments[stats["device_ordinal"], stats["run_id"]] += [event.start_ns, event.end_ns]
    yield from ((min(seen), max(seen), device) for (device, _), seen in moments.items())
