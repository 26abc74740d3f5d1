"""Runs the `function` stage's own code without other processes, for judging many programs quickly."""

from collections.abc import Callable
from typing import Any

import jax

import xrt
from xrt.harness import carried
from xrt.harness.samples import Measurements
from xrt.orchestrator.in_process import run_here
from xrt.stages.function import Function
from xrt.topology.axes import MeshAxes

NAME = "judged_in_process:target"


def judge(
    target: str | Callable[[Any], xrt.Sharded],
    devices: int = 4,
    *,
    seed: int = 0,
    as_tpu: bool = False,
    pod_bytes: int = 2**36,
    **settings: Any,
) -> Measurements:
    """`as_tpu` measures the noise that a TPU would have. The function runs on CPU all the same."""
    name = target if isinstance(target, str) else NAME
    stage = Function(**{"target": name, "mesh": "-1", "runs": 0, "warmup": 0, "client": "pjrt"} | settings)
    with carried.holding(carried.HELD, {NAME: target}):
        measured, _ = run_here(stage, jax.devices()[:devices], seed, as_tpu, pod_bytes)
    if measured.stop:
        raise measured.stop
    return measured


def cpu_mesh(sides: tuple[int, ...]) -> jax.sharding.Mesh:
    return MeshAxes.of("x".join(map(str, sides))).over(jax.devices())


def has_passed(measured: Measurements) -> bool:
    return all(row["passed"] for row in measured.checks)
