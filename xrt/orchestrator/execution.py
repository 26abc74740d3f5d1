"""Runs one case on a gang, rates it, and commits it."""

import time
from collections.abc import Sequence
from dataclasses import asdict

import pyarrow as pa
import pyarrow.compute as pc

from xrt.orchestrator.fit import why_too_large
from xrt.orchestrator.inputs import shard_inputs
from xrt.orchestrator.plan import why_idle
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.rating import Rater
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
        try:
            got = gang.run_case(case, shard_inputs(gang, case, hosts))
            got.tables["timings"], too_fast = self._rater.rate(got.tables["timings"], size)
        except PodError as error:
            commit("error", _reason(error.findings), error.findings, Gathered({}))
            raise CaseError(*error.findings) from None
        findings = _failed_checks(got.tables["checks"]) + too_fast
        commit("failed" if findings else "passed", _reason(findings), findings, got)


def _reason(findings: Sequence[Finding]) -> str | None:
    return findings[0].message.partition("\n")[0] if findings else None


def _failed_checks(checks: pa.Table) -> list[Finding]:
    failed = checks.filter(pc.invert(checks["passed"])).to_pylist()
    # Every host compiles the same program, so a failed audit is no host's fault.
    audits = dict.fromkeys(row["detail"] for row in failed if row["check"] == "audit")
    return [Finding("optimized_away", detail) for detail in audits] + [
        Finding(
            "wrong_result",
            f"{row['check']} is wrong on host {row['host']}, device {row['device']}: {row['detail']}",
            row["host"],
            row["device"],
        )
        for row in failed
        if row["check"] != "audit"
    ]
