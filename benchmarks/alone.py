"""Runs a stage in this process, with no Ray."""

import time
from typing import Any

import jax

import xrt
from xrt.config.load import load_config
from xrt.harness.bench import Bench
from xrt.harness.samples import Measurements
from xrt.harness.stage import Stage
from xrt.orchestrator.planning.sweeps import expand
from xrt.stages import KINDS
from xrt.topology.group import Group
from xrt.topology.wiring import Site, Wiring


def one_host() -> Group:
    devices = jax.devices()
    wiring = Wiring(
        [Site(0, 0, getattr(device, "coords", None) and tuple(device.coords)) for device in devices]
    )
    return Group({device: ordinal for ordinal, device in enumerate(devices)}, wiring, barrier=lambda: None)


def use_cpu_devices(count: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def stage_of(kind: str, **params: object) -> Any:
    (stage,) = expand(load_config("smoke", ["stages={}"]), [kind], params, KINDS.__getitem__)[kind].stages
    return stage


def measure(kind: str, **params: object) -> Measurements:
    return _verified(stage_of(kind, **params))


def outside_samples(kind: str, **params: object) -> float:
    """The seconds of a case in which no device is in a timed sample."""
    stage, began = stage_of(kind, **params), time.perf_counter()
    timings = _verified(stage).timings
    return time.perf_counter() - began - seconds_in_samples(timings)


def seconds_in_samples(timings: list[dict[str, Any]]) -> float:
    """For which at least one device is being timed."""
    inside = reached = 0.0
    for start, end in sorted((at["start"], at["start"] + at["seconds"] * at["repeats"]) for at in timings):
        inside += max(0, end - max(start, reached))
        reached = max(reached, end)
    return inside


def _verified(stage: Stage) -> Measurements:
    bench = Bench(xrt.get_client(), one_host(), 0, {}, runs=stage.runs, warmup=stage.warmup)
    measured = bench.measure(stage.sized_for(bench.group.counts).run)
    assert measured.checks and all(check["passed"] for check in measured.checks)
    return measured
