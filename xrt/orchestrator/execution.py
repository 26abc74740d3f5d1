"""Runs one case on a gang, and commits it."""

import time
from collections.abc import Sequence
from dataclasses import asdict

import pyarrow as pa
import pyarrow.compute as pc

from xrt.orchestrator.inputs import shard_inputs
from xrt.orchestrator.progress import Progress
from xrt.pod.errors import PodError
from xrt.pod.gang import Gang
from xrt.results.store import RunStore
from xrt.results.tables import Finding, make_table
from xrt.stages.case import Case


class CaseError(PodError):
    """The gang failed during a case. The findings are already stored with that case."""


def execute(case: Case, hosts: Sequence[int], gang: Gang, store: RunStore, progress: Progress) -> None:
    progress.case_started(case.row(), len(store.cases), store.planned_count)
    started, began = time.time(), time.perf_counter()

    def commit(status: str, findings: Sequence[Finding], tables: dict[str, pa.Table]) -> None:
        seconds = time.perf_counter() - began
        reason = findings[0].message.partition("\n")[0] if findings else None
        row = {**case.row(), "status": status, "reason": reason, "wall_seconds": seconds}
        shared = {"case_id": case.id, "stage": case.stage, "attempt": store.attempt}
        tables["findings"] = make_table("findings", map(asdict, findings), **shared)
        tables["events"] = make_table(
            "events", [{"time": started, "name": "case", "seconds": seconds}], **shared
        )
        store.commit(row, tables)
        progress.case_ended(row, len(store.cases), store.planned_count)

    try:
        tables = gang.run_case(case, shard_inputs(gang, case, hosts))
    except PodError as error:
        commit("error", error.findings, {})
        raise CaseError(*error.findings) from None
    findings = _wrong_results(tables["checks"])
    commit("failed" if findings else "passed", findings, tables)


def _wrong_results(checks: pa.Table) -> list[Finding]:
    return [
        Finding(
            "wrong_result",
            f"{row['check']} is wrong on host {row['host']}, device {row['device']}: {row['detail']}",
            row["host"],
            row["device"],
        )
        for row in checks.filter(pc.invert(checks["passed"])).to_pylist()
    ]
