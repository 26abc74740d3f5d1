"""The process that loads libtpu for `xrt plan --compile`."""

import functools
import itertools
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import jax

from xrt.config.hardware import SliceShape
from xrt.orchestrator.offline import Compiled
from xrt.pod.subsets import PodShape
from xrt.runtime import unstable
from xrt.runtime.absent import absent_devices, gist
from xrt.runtime.execution import CACHED_PROGRAMS
from xrt.runtime.program import Program
from xrt.stages.audit import audit, count_collectives
from xrt.stages.case import KINDS, Case
from xrt.stages.group import Group
from xrt.stages.sharded.target import TargetError
from xrt.stages.wiring import Site, Wiring


class AbsentPod:
    def __init__(self, shape: SliceShape, slices: int) -> None:
        devices = absent_devices(shape, slices)

        def owner(device: unstable.Device) -> tuple[int, int]:
            return getattr(device, "slice_index", None) or 0, device.process_index

        self.devices = sorted(devices, key=lambda device: (owner(device), device.id))
        self.wiring = Wiring(
            [
                Site(host, number, tuple(device.coords))
                for host, ((number, _), held) in enumerate(itertools.groupby(self.devices, key=owner))
                for device in held
            ]
        )
        self.shape = PodShape.of(self.wiring)

    def group(self, count: int) -> Group:
        hosts = set(self.shape.choose(count))
        chosen = {
            at: number for number, at in enumerate(self.devices) if self.wiring.sites[number].host in hosts
        }
        return Group(chosen, self.wiring, barrier=lambda: None)


def compile_case(case: Case, pod: AbsentPod) -> Compiled:
    try:
        planned = list(KINDS[case.kind].programs(case.typed_params(), pod.group(case.hosts), case.seed))
    except TargetError as error:  # It traces for a CPU, or the plan would have been refused.
        return Compiled("refused", detail=str(error))
    peaks: list[int] = []
    ran: list[str] = []
    rewrites = []
    for each in planned:
        try:
            peak, hlo = _compiled(each.program)
        except jax.errors.JaxRuntimeError as error:
            message = gist(error)
            status = "too_large" if "RESOURCE_EXHAUSTED" in message else "refused"
            return Compiled(status, len(planned), detail=message)
        peaks.append(peak)
        if each.intent is None:
            ran += count_collectives(hlo)
            continue
        audited = audit(hlo, each.intent)
        if not audited.verdict.passed:
            return Compiled("optimized_away", len(planned), max(peaks), audited.ran, audited.verdict.detail)
        ran.append(audited.ran)
        rewrites.append(audited.verdict.detail)
    return Compiled("compiled", len(planned), max(peaks, default=None), _listed(ran), _listed(rewrites))


def _listed(texts: Iterable[str | None]) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, texts))) or None


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _compiled(program: Program) -> tuple[int, str]:
    """The bytes that it takes on a device, and its HLO."""
    compiled = program.lowered.compile()
    sizes: Any = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes, str(compiled.as_text())


def serve(pipe: Connection) -> None:
    """Is told the slice, then one case at a time, until it is ended."""
    pod = AbsentPod(*pipe.recv())
    pipe.send("ready")
    while True:
        pipe.send(compile_case(pipe.recv(), pod))
