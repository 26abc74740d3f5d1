"""The process that loads libtpu for `xrt plan --compile`."""

import functools
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import jax

from xrt.harness.audit import audit, count_collectives
from xrt.harness.case import Case
from xrt.harness.user_code import UserError
from xrt.orchestrator.planning.absent_pod import NOT_LISTED, AbsentPod, programs_of
from xrt.orchestrator.planning.offline import OfflineOutcome
from xrt.runtime.compilation import CACHED_PROGRAMS
from xrt.runtime.compile_only import compile_only_devices, gist
from xrt.runtime.program import Program


def compile_case(case: Case, pod: AbsentPod) -> OfflineOutcome:
    try:
        planned = programs_of(case, pod)
    except UserError as error:  # It traces for a CPU, or the plan would have been refused.
        return OfflineOutcome("refused", detail=str(error))
    if planned is None:
        return OfflineOutcome("not_listed", detail=NOT_LISTED)
    peaks: list[int] = []
    ran: list[str] = []
    rewrites = []
    for each in planned:
        try:
            peak, hlo = _compiled(each.program)
        except jax.errors.JaxRuntimeError as error:
            message = gist(error)
            status = "too_large" if "RESOURCE_EXHAUSTED" in message else "refused"
            return OfflineOutcome(status, len(planned), detail=message)
        peaks.append(peak)
        if each.intent is None:
            ran += count_collectives(hlo)
            continue
        audited = audit(hlo, each.intent)
        if not audited.verdict.passed:
            return OfflineOutcome(
                "optimized_away", len(planned), max(peaks), audited.ran, audited.verdict.detail
            )
        ran.append(audited.ran)
        rewrites.append(audited.verdict.detail)
    return OfflineOutcome("compiled", len(planned), max(peaks, default=None), _listed(ran), _listed(rewrites))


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
    pod = AbsentPod(compile_only_devices(*pipe.recv()))
    pipe.send("ready")
    while True:
        pipe.send(compile_case(pipe.recv(), pod))
