"""Runs the `function` stage's own code without other processes, for judging many programs quickly."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax

import xrt
from xrt.harness.arrays import HostHelp, LocalParts
from xrt.harness.bench import Bench
from xrt.harness.samples import Measurements
from xrt.harness.sandbox import Sandboxes
from xrt.sharded.server import TargetServer
from xrt.stages.function import Function
from xrt.topology.group import Group
from xrt.topology.wiring import Site, Wiring

MODULE = sys.modules.setdefault("judged_in_process", ModuleType("judged_in_process"))


class Here(Sandboxes):
    def __init__(self) -> None:
        super().__init__(math.inf)
        self._server = TargetServer()

    def ask(self, server: type, target: str, devices: int, *question: Any) -> Any:
        return getattr(self._server, question[0])(*question[1:])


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
    MODULE.target = target
    name = target if isinstance(target, str) else f"{MODULE.__name__}:target"
    stage = Function(**{"target": name, "mesh": "-1", "runs": 0, "warmup": 0} | settings)
    ordinals = {device: number for number, device in enumerate(jax.devices()[:devices])}
    group = Group(ordinals, Wiring([Site(0, 0, None)] * devices), lambda: None)
    here, size, received = Here(), replace(group.counts, is_tpu=as_tpu), {}
    supply = stage.supply(size, seed, here, HostHelp(0, pod_bytes // 4, pod_bytes, here.ask))
    for name, array in supply.arrays.items():
        received[name] = LocalParts.blank(array.layout, group)
        for block in array.blocks():
            for part in received[name].parts:
                if piece := block.within(part):
                    received[name].receive(part, piece)
    bench = Bench(
        xrt.get_client("pjrt"), group, seed, received, False, supply.brief, stage.runs, stage.warmup
    )
    measured = bench.measure(stage.run)
    if measured.stop:
        raise measured.stop
    return measured


def has_passed(measured: Measurements) -> bool:
    return all(row["passed"] for row in measured.checks)
