"""Runs a stage in this process, with no Ray."""

import functools
import time
from typing import Any

import jax

import xrt
from xrt.config.load import load_config
from xrt.orchestrator.plan import resolve_stage
from xrt.stages.case import KINDS, Case
from xrt.stages.group import Group
from xrt.stages.loop import Bench, Measurements
from xrt.stages.wiring import Site, Wiring


def one_host() -> Group:
    devices = jax.devices()
    wiring = Wiring(
        [Site(0, 0, getattr(device, "coords", None) and tuple(device.coords)) for device in devices]
    )
    return Group({device: ordinal for ordinal, device in enumerate(devices)}, wiring, barrier=lambda: None)


def use_cpu_devices(count: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def typed_params(kind: str, **params: object) -> Any:
    return _case(kind, params).typed_params()


def measure(kind: str, **params: object) -> Measurements:
    return _verified(_case(kind, params))


def outside_samples(kind: str, **params: object) -> float:
    """The seconds of a case in which no device is in a timed sample."""
    case, began = _case(kind, params), time.perf_counter()
    timings = _verified(case).timings
    outside, reached = time.perf_counter() - began, 0.0
    for start, end in sorted((at["start"], at["start"] + at["seconds"] * at["repeats"]) for at in timings):
        outside -= max(0, end - max(start, reached))
        reached = max(reached, end)
    return outside


def _case(kind: str, params: dict) -> Case:
    (case,) = resolve_stage(load_config("smoke", ["stages={}"]), kind, params).cases(hosts=1)
    return case


def _verified(case: Case) -> Measurements:
    bench = Bench(xrt.get_client(), one_host(), 0, {})
    measured = bench.measure(functools.partial(KINDS[case.kind].run, case.typed_params()))
    assert measured.checks and all(check["passed"] for check in measured.checks)
    return measured
