"""Finds the ceilings of a gang's hardware, records them with the run, and rates timings against them."""

import functools
from collections.abc import Callable
from dataclasses import asdict

import pyarrow as pa

from xrt.analysis import ceilings
from xrt.config.hardware import generation_of
from xrt.pod.gang import Gang
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.topology.group import GroupSize


class Rater:
    def __init__(self, gang: Gang, store: RunStore, say: Callable[[str], None]) -> None:
        self._store = store
        self._generation = generation_of(gang.device_kind)
        stored = store.manifest.get("ceilings", {}).get("memcpy", {})  # A resumed run keeps its yardstick.
        self._memcpy_rates: dict[int, float] = {int(size): rate * 1e9 for size, rate in stored.items()}
        if gang.shape.is_tpu and not self._generation:
            say(f"The hardware table has no {gang.device_kind}, so no result is rated against a ceiling.")
        peaks = asdict(self._generation.peaks) if self._generation else {}
        if not stored:
            store.describe(ceilings={"hardware": gang.shape.is_tpu, **peaks})

    def rate(self, gang: Gang, timings: pa.Table, size: GroupSize) -> tuple[pa.Table, list[Finding]]:
        limits: ceilings.Ceilings
        if not size.is_tpu:
            limits = ceilings.CpuCeilings(
                functools.partial(self._memcpy_rate, gang), max(room.cores for room in gang.rooms.values())
            )
        elif self._generation:
            limits = ceilings.TpuCeilings(self._generation, size.devices_per_host)
        else:
            return timings, []
        return ceilings.with_ideal(timings, limits), ceilings.implausible(timings, limits)

    def _memcpy_rate(self, gang: Gang, size_bytes: int) -> float:
        if size_bytes not in self._memcpy_rates:
            self._memcpy_rates[size_bytes] = size_bytes / gang.memcpy_seconds(size_bytes)
            rates = {size: rate / 1e9 for size, rate in sorted(self._memcpy_rates.items())}
            self._store.describe(ceilings={"hardware": False, "memcpy": rates})
        return self._memcpy_rates[size_bytes]
