"""The process that loads libtpu for `xrt plan --compile`."""

import functools
import itertools
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import jax

from xrt.config.hardware import SliceShape
from xrt.harness import users_stage
from xrt.harness.audit import audit, count_collectives
from xrt.harness.case import Case
from xrt.harness.user_code import UserError
from xrt.orchestrator.planning.offline import CompileOutcome
from xrt.runtime import unstable
from xrt.runtime.compile_only import compile_only_devices, gist
from xrt.runtime.execution import CACHED_PROGRAMS
from xrt.runtime.program import Program
from xrt.stages import KINDS
from xrt.topology.group import Group
from xrt.topology.subsets import PodShape
from xrt.topology.wiring import Site, Wiring


class CompileOnlyPod:
    def __init__(self, shape: SliceShape, slices: int) -> None:
        devices = compile_only_devices(shape, slices)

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


def compile_case(case: Case, pod: CompileOnlyPod) -> CompileOutcome:
    try:
        kind = KINDS.get(case.kind) or users_stage.load(case.kind)
        if (listed := kind(**case.params).programs(pod.group(case.hosts), case.seed)) is None:
            return CompileOutcome(
                "not_listed", detail="its kind does not list its programs, so none was compiled"
            )
        planned = list(listed)
    except UserError as error:  # It traces for a CPU, or the plan would have been refused.
        return CompileOutcome("refused", detail=str(error))
    peaks: list[int] = []
    ran: list[str] = []
    rewrites = []
    for each in planned:
        try:
            peak, hlo = _compiled(each.program)
        except jax.errors.JaxRuntimeError as error:
            message = gist(error)
            status = "too_large" if "RESOURCE_EXHAUSTED" in message else "refused"
            return CompileOutcome(status, len(planned), detail=message)
        peaks.append(peak)
        if each.intent is None:
            ran += count_collectives(hlo)
            continue
        audited = audit(hlo, each.intent)
        if not audited.verdict.passed:
            return CompileOutcome(
                "optimized_away", len(planned), max(peaks), audited.ran, audited.verdict.detail
            )
        ran.append(audited.ran)
        rewrites.append(audited.verdict.detail)
    return CompileOutcome("compiled", len(planned), max(peaks, default=None), _listed(ran), _listed(rewrites))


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
    pod = CompileOnlyPod(*pipe.recv())
    pipe.send("ready")
    while True:
        pipe.send(compile_case(pipe.recv(), pod))
