"""Runs each case on as many gangs as it takes, rates it, and commits it."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from xrt.errors import InputError
from xrt.harness.arrays import HostHelp, Supply
from xrt.harness.launching import LaunchingStage
from xrt.harness.spells import LongStage
from xrt.harness.user_code import UserError
from xrt.orchestrator import drilling
from xrt.orchestrator.conducting import Conductor
from xrt.orchestrator.inputs import kept_blocks, shard_inputs
from xrt.orchestrator.planning.fit import roomiest, why_too_large
from xrt.orchestrator.planning.planner import PlannedCase, Planner
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.rating import Rater
from xrt.orchestrator.record import CaseRecord
from xrt.orchestrator.recovery import Recovery, status_after
from xrt.orchestrator.spells import SpellRunner
from xrt.orchestrator.verdicts import failed_checks, why_stopped
from xrt.pod.gang import Gang
from xrt.pod.gathering import Gathered
from xrt.pod.machine import Room
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.topology.subsets import PodShape


class CaseRunner:
    def __init__(self, recovery: Recovery, planner: Planner, store: RunStore, progress: Progress) -> None:
        self._recovery, self._planner, self._store, self._progress = recovery, planner, store, progress
        self._unstored: tuple[CaseRecord, Callable[[], None]] | None = None

    def meet(self, gang: Gang) -> None:
        """Call it with the first gang that has joined, before any case runs on that."""
        self._rater = Rater(gang, self._store, self._progress.say)

    def execute(self, cases: Iterable[PlannedCase], shape: PodShape) -> None:
        """A case that passed is stored while the hosts run the next. All are stored by the end."""
        try:
            for planned in cases:
                self._execute(planned, shape)
        finally:
            self._store_previous()

    def _execute(self, planned: PlannedCase, shape: PodShape) -> None:
        if isinstance(planned.stage, LaunchingStage | LongStage) or planned.stage.users_target():
            self._store_previous()  # The hosts would not start at once.
        case, store, record = planned.case, self._store, CaseRecord(planned, self._store)
        self._progress.case_started(record.row, len(store.cases), len(store.planned))
        if isinstance(planned.stage, LaunchingStage):
            conductor = Conductor(
                record, shape.choose(case.hosts), self._planner.config, store, self._progress
            )
            conductor.run(self._recovery)
        elif isinstance(planned.stage, LongStage):
            SpellRunner(
                record, self._planner.config, store, self._recovery, self._rater, self._progress.say
            ).run()
        else:
            verdict = self._recovery.run(case.key, lambda gang: self._attempt(gang, record), joined=True)
            if verdict and case.key not in store.cases:
                record.commit(status_after(verdict), verdict[0].headline)
        if not self._unstored:
            self._progress.case_ended(record.row, len(store.cases), len(store.planned))
        self._recovery.stop_if_hopeless()

    def _store_previous(self) -> None:
        if self._unstored:
            (record, commit), self._unstored = self._unstored, None
            commit()
            self._progress.case_ended(record.row, len(self._store.cases), len(self._store.planned))

    def _attempt(self, gang: Gang, record: CaseRecord) -> None:
        if record.planned.stage.is_timed and gang.actors.share_drivers_machine:
            self._store_previous()  # Nothing may run beside a timed sample on its host.
        record.start_clock()
        planned, case, need = record.planned, record.planned.case, record.planned.assessment.footprint
        hosts, size = gang.shape.choose(case.hosts), gang.shape.size(case.hosts)
        # A changed file would look like a wrong result on every host, so it is ruled out first.
        planned.refuse_changes()
        rooms = [gang.rooms[at] for at in hosts]
        if why := planned.assessment.why_skip or why_too_large(need, size, rooms, hosts):
            self._store_previous()
            record.skip(why)
            return
        try:
            got, supply = self._run(gang, record, hosts, rooms)
            findings = why_stopped(case.stage, got.stops, supply.fingerprint)
        except Exception as error:
            planned.refuse_changes()
            if isinstance(error, UserError):
                raise InputError(f"stages.{case.stage}: {error}") from None
            raise
        checks = got.tables["checks"]
        findings += got.findings
        findings += failed_checks(checks, got.tables["outputs"].to_pylist())
        if not findings and not checks.num_rows:
            findings = [Finding("not_compared", f"{case.kind} checked no result, so it cannot pass")]
        if findings:
            planned.refuse_changes()
        if [finding.kind for finding in findings] == ["out_of_memory"]:
            self._recovery.record(findings, case.key)
            record.commit("error", findings[0].headline)
            return
        findings += supply.findings
        if findings:  # Stored now, since rating calls the gang, which can fail.
            record.commit("failed", findings[0].headline, findings, got)
        got.tables["timings"], too_fast = self._rater.rate(gang, got.tables["timings"], size)
        findings += too_fast
        warnings = [*got.warnings, *supply.warnings]
        if findings:
            record.commit("failed", findings[0].headline, [*findings, *warnings], got)
        else:
            record.stop_clock()
            self._unstored = record, lambda: record.commit("passed", _skipped_check(checks), warnings, got)

    def _run(
        self, gang: Gang, record: CaseRecord, hosts: Sequence[int], rooms: Sequence[Room]
    ) -> tuple[Gathered, Supply]:
        planned, case, assessment = record.planned, record.planned.case, record.planned.assessment

        def while_running(wrong: Sequence[Mapping[str, Any]]) -> None:
            self._store_previous()
            record.while_running(wrong)

        if assessment.preparation is not None:
            got = gang.run_case(case, hosts, assessment.preparation, None, while_running)
            if got.stops or failed_checks(got.tables["checks"]):
                return got, Supply()
        helper, free, together = roomiest(assessment.footprint, rooms, hosts)
        ask, kept = functools.partial(gang.ask_sandbox, helper), functools.partial(kept_blocks, gang, hosts)
        size, host_help = gang.shape.size(case.hosts), HostHelp(helper, free, together, ask, kept)
        supply = planned.ask(planned.stage.supply, size, case.seed, self._planner.sandboxes, host_help)
        shard_inputs(gang, supply.arrays, hosts)
        planned.refuse_changes()
        if supply.input_shapes is not None:
            record.row["input_shapes"] = json.dumps(supply.input_shapes)
        drill = drilling.arm(self._planner.config.drill, self._store, planned, gang.shape)
        return gang.run_case(case, hosts, supply.brief, drill, while_running), supply


def _skipped_check(checks: pa.Table) -> str | None:
    return next(iter(checks.filter(pc.is_null(checks["passed"]))["detail"].to_pylist()), None)
