"""Runs the `function` stage's own code without other processes, for judging many programs quickly."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax

import xrt
from xrt.stages import function
from xrt.stages.arrays import HostHelp, LocalParts
from xrt.stages.group import Group
from xrt.stages.loop import Bench, Measurements
from xrt.stages.meshes import parts_held
from xrt.stages.sharded import rehearsal
from xrt.stages.sharded.rehearser import Rehearser
from xrt.stages.wiring import Site, Wiring

MODULE = sys.modules.setdefault("judged_in_process", ModuleType("judged_in_process"))


class Here(rehearsal.Rehearsals):
    def __init__(self) -> None:
        super().__init__(contextlib.ExitStack(), math.inf)
        self._rehearser = Rehearser()

    def ask(self, target: str, mesh: Any, *question: Any) -> Any:
        return getattr(self._rehearser, question[0])(*question[1:])


@contextlib.contextmanager
def rehearsing_here() -> Iterator[Here]:
    token = rehearsal._CURRENT.set(here := Here())
    try:
        yield here
    finally:
        rehearsal._CURRENT.reset(token)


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
    params = replace(function.Function(0, 0, name, "-1", None, None, None), **settings)
    ordinals = {device: number for number, device in enumerate(jax.devices()[:devices])}
    group = Group(ordinals, Wiring([Site(0, 0, None)] * devices), lambda: None)
    with rehearsing_here() as here:
        size = replace(group.counts, is_tpu=as_tpu)
        supply, received = (
            function.supply(params, size, seed, HostHelp(0, pod_bytes // 4, pod_bytes, here.ask)),
            {},
        )
        for name, array in supply.arrays.items():
            received[name] = LocalParts.blank(array.layout, parts_held(array.layout, group))
            for block in array.blocks():
                for part in received[name].parts:
                    if piece := block.within(part):
                        received[name].receive(part, piece)
    bench = Bench(xrt.get_client("pjrt"), group, seed, received, brief=supply.brief)
    measured = bench.measure(functools.partial(function.run, params))
    if measured.stop:
        raise measured.stop
    return measured


def has_passed(measured: Measurements) -> bool:
    return all(row["passed"] for row in measured.checks)
