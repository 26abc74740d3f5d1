"""Runs one case on a gang, rates it, and commits it."""

import time
from collections.abc import Sequence
from dataclasses import asdict

import pyarrow as pa
import pyarrow.compute as pc

from xrt.orchestrator.fit import why_too_large
from xrt.orchestrator.inputs import shard_inputs
from xrt.orchestrator.plan import supply_for, why_idle
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.rating import Rater
from xrt.orchestrator.verdicts import failed_checks, why_stopped
from xrt.pod.errors import PodError
from xrt.pod.gang import Gang, Gathered
from xrt.results.store import RunStore
from xrt.results.tables import Finding, make_table
from xrt.stages.case import KINDS, Case


class CaseError(PodError):
    """The gang failed during a case. The findings are already stored with that case."""


class Executor:
    def __init__(self, gang: Gang, store: RunStore, progress: Progress) -> None:
        self._gang, self._store, self._progress = gang, store, progress
        self._rater = Rater(gang, store, progress.say)

    def execute(self, case: Case) -> None:
        gang, store, progress = self._gang, self._store, self._progress
        progress.case_started(case.row(), len(store.cases), store.planned_count)
        started, began = time.time(), time.perf_counter()

        def commit(status: str, reason: str | None, findings: Sequence[Finding], got: Gathered) -> None:
            seconds = time.perf_counter() - began
            row = {**case.row(), "status": status, "reason": reason, "ran": got.ran, "wall_seconds": seconds}
            shared = {"case_id": case.id, "stage": case.stage, "attempt": store.attempt}
            span = {"time": started, "name": "case", "seconds": seconds}
            own = {"findings": list(map(asdict, findings)), "events": [span]}
            store.commit(row, got.tables | {name: make_table(name, own[name], **shared) for name in own})
            store.save_traces(case.key, got.traces)
            progress.case_ended(row, len(store.cases), store.planned_count)

        hosts, size = gang.shape.choose(case.hosts), gang.shape.size(case.hosts)
        need, rooms = KINDS[case.kind].footprint(case.typed_params(), size), [gang.rooms[at] for at in hosts]
        if why := why_idle(case, size) or why_too_large(need, size, rooms, hosts):
            commit("skipped", why, [], Gathered({}))
            return
        supply = supply_for(case, size)
        try:
            shard_inputs(gang, supply.arrays, hosts)
            got = gang.run_case(case, hosts, supply.brief)
            got.tables["timings"], too_fast = self._rater.rate(got.tables["timings"], size)
        except PodError as error:
            commit("error", _reason(error.findings), error.findings, Gathered({}))
            raise CaseError(*error.findings) from None
        checks = got.tables["checks"]
        findings = why_stopped(case.stage, got.stops, supply.fingerprint) + failed_checks(checks) + too_fast
        commit("failed" if findings else "passed", _reason(findings) or _skipped_check(checks), findings, got)


def _reason(findings: Sequence[Finding]) -> str | None:
    return findings[0].message.partition("\n")[0] if findings else None


def _skipped_check(checks: pa.Table) -> str | None:
    return next(iter(checks.filter(pc.is_null(checks["passed"]))["detail"].to_pylist()), None)
