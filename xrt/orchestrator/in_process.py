"""Runs a case in the calling process, on its own devices, with no Ray and no sandbox."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil

from xrt.harness.arrays import Block, HostHelp, LocalParts, Supply, origin_of
from xrt.harness.bench import Bench
from xrt.harness.samples import Measurements
from xrt.harness.sandbox import Sandboxes
from xrt.harness.stage import Stage
from xrt.runtime.shardings import Index
from xrt.runtime.startup import get_client
from xrt.runtime.unstable import Device
from xrt.sharded.server import TargetServer
from xrt.topology.group import Group
from xrt.topology.wiring import Site, Wiring


class _Here(Sandboxes):
    def __init__(self, devices: Sequence[Device]) -> None:
        super().__init__(math.inf)
        self._server = TargetServer(devices)

    def ask(self, server: type, target: str, devices: int, *question: Any) -> Any:
        return getattr(self._server, question[0])(*question[1:])


def run_here(
    stage: Stage, devices: Sequence[Device], seed: int, as_tpu: bool = False, free_bytes: int | None = None
) -> tuple[Measurements, Supply]:
    """`as_tpu` measures the noise that a TPU would have, whatever the devices are."""
    sites = [Site(0, 0, tuple(at.coords) if at.platform == "tpu" else None) for at in devices]
    group = Group({device: number for number, device in enumerate(devices)}, Wiring(sites), lambda: None)
    here, size = _Here(devices), replace(group.counts, is_tpu=as_tpu or group.counts.is_tpu)
    client, kept = get_client(stage.client), dict[str, Mapping[Index, Any]]()
    if (preparation := stage.assess(size, here).preparation) is not None:
        prepared = (bench := Bench(client, group, seed, {}, brief=preparation)).measure(stage.run)
        if prepared.stop or not all(row["passed"] for row in prepared.checks):
            return prepared, Supply()
        kept = bench.kept

    def blocks(name: str) -> Iterator[Block]:
        return (Block(origin_of(part), values) for part, values in kept[name].items())

    free = free_bytes or psutil.virtual_memory().available
    supply = stage.supply(size, seed, here, HostHelp(0, free, free, here.ask, blocks))
    received = {name: LocalParts.blank(array.layout, group) for name, array in supply.arrays.items()}
    for name, local in received.items():
        for block in supply.arrays[name].blocks():
            for part in local.parts:
                if piece := block.within(part):
                    local.receive(part, piece)
    bench = Bench(client, group, seed, received, False, supply.brief, stage.runs, stage.warmup, kept)
    return bench.measure(stage.run), supply
