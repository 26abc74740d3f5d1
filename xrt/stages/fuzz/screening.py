"""Has the first host try programs on its CPU devices, and tells every host what came of it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Any, Self

import numpy as np

from xrt.stages.fuzz import known_faults, triage
from xrt.stages.fuzz.cpu_devices import CpuDevices, OneDeviceError, Symptom
from xrt.stages.fuzz.listing import Listing
from xrt.stages.fuzz.recipes import Recipe
from xrt.stages.fuzz.triage import CompilerFault, Screened
from xrt.stages.fuzz.triggers import KnownFault
from xrt.topology.group import Group

_BEAT_SECONDS = 2
_MOST_KEPT = 1024
# What CPU devices make of a program does not depend on the client, so the next case need not ask again.
KEPT: dict[str, Screened] = {}


class Screener:
    """Every host of the group makes the same calls."""

    def __init__(self, group: Group, *, is_first_host: bool) -> None:
        self._group, self._is_first_host = group, is_first_host
        self._cpu = CpuDevices(max(group.size, *(at.example.devices for at in known_faults.FAULTS.values())))
        self._thread = ThreadPoolExecutor(1, "xrt-screener")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *details: object) -> None:
        if raised is None:
            self._cpu.refresh()
        self._cpu.close()
        self._thread.shutdown(cancel_futures=True)
        self._cpu.close()  # A screening that was under way may have started the process again.

    def screen(self, recipe: Recipe) -> Screened:
        return self._shared(repr(recipe), lambda: triage.screen(self._cpu, recipe))

    def begin(self, recipe: Recipe) -> None:
        """Starts what `screen` will ask for, so that the pod need not wait for it."""
        if self._is_first_host and len(KEPT) < _MOST_KEPT:
            self._thread.submit(_recalled, repr(recipe), lambda: triage.screen(self._cpu, recipe))

    def check(self, fault: KnownFault) -> Screened:
        return self._shared(fault.name, lambda: triage.check(self._cpu, fault))

    def expected_of(self, listing: Listing) -> np.ndarray | None:
        """None unless CPU devices get the program right."""

        def attempt() -> Screened:
            try:
                tried = self._cpu.attempt(listing)
            except OneDeviceError as error:
                return Screened(no_reference=str(error))
            return Screened() if tried.symptom else Screened([], listing.recipe, tried.expected)

        return self._shared(f"only {listing.recipe}", attempt).expected

    def why_no_reference(self, listing: Listing, expected: np.ndarray) -> str | None:
        """CPU devices can be wrong in the same way on a mesh and alone."""

        def confirm() -> Screened:
            try:
                self._cpu.confirm_reference(listing, expected)
            except OneDeviceError as error:
                return Screened(no_reference=str(error))
            return Screened()

        return self._shared(f"op by op {listing.recipe}", confirm).no_reference

    def _shared(self, key: str, work: Callable[[], Screened]) -> Screened:
        """The hosts meet every few seconds meanwhile, or the watchdog would take them for hung."""
        pending = self._thread.submit(_recalled, key, work) if self._is_first_host else None
        while True:
            answer = _as_json(pending.result()) if pending and wait([pending], _BEAT_SECONDS).done else None
            if answer := self._group.host_reduce(answer, lambda hosts: next(filter(None, hosts), None)):
                return _from_json(answer)


def _recalled(key: str, work: Callable[[], Screened]) -> Screened:
    if key not in KEPT and len(KEPT) >= _MOST_KEPT:
        return work()
    if key not in KEPT:
        KEPT[key] = work()
    return KEPT[key]


def _as_json(screened: Screened) -> dict[str, Any]:
    array = screened.expected
    return asdict(screened) | {"expected": None if array is None else [array.tolist(), array.dtype.name]}


def _from_json(data: dict[str, Any]) -> Screened:
    faults = [
        CompilerFault(**at | {"recipe": Recipe.from_json(at["recipe"]), "symptom": Symptom(**at["symptom"])})
        for at in data["faults"]
    ]
    recipe, expected = data["recipe"], data["expected"]
    return Screened(
        faults, recipe and Recipe.from_json(recipe), expected and np.array(*expected), data["no_reference"]
    )
