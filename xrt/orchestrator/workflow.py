"""The API that pipelines drive."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from xrt.analysis.acceptance import Judgement, Standard, judge
from xrt.analysis.published import Published
from xrt.analysis.readings import read_off
from xrt.harness.launching import LaunchingStage
from xrt.orchestrator import drilling
from xrt.orchestrator.execution import CaseRunner
from xrt.orchestrator.gangs import Gangs, replaced_machines
from xrt.orchestrator.judging import standard_for
from xrt.orchestrator.planning.planner import Planner
from xrt.orchestrator.planning.sweeps import ExpandedStage
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.recovery import WRONG_RESULT, Recovery
from xrt.results.layout import CaseKey
from xrt.results.run import lazy_table
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.topology.subsets import PodShape

_NOT_FAILED = ("passed", "skipped")


def _is_launching(sweep: ExpandedStage) -> bool:
    return isinstance(sweep.stages[0], LaunchingStage)


class StageResult:
    """The stored rows of the cases that one `Workflow.run` covered."""

    def __init__(self, store: RunStore, keys: Sequence[CaseKey]) -> None:
        self._store, self._keys = store, keys
        self.passed: bool = all(store.cases[key].status in _NOT_FAILED for key in keys)

    def _read(self, table: str) -> pa.Table:
        return self._store.read(table, self._keys)

    cases, timings, checks, outputs = map(lazy_table, ("cases", "timings", "checks", "outputs"))
    collectives = lazy_table("collectives")


class Workflow:
    """Runs stages on a pod, and replaces a gang that fails. xrt makes it and hands it to `pipeline(flow)`."""

    def __init__(self, planner: Planner, gangs: Gangs, store: RunStore, progress: Progress) -> None:
        config = planner.config
        self.config = config
        self.stages: list[str] = list(config.stages)
        self._planner, self._gangs, self._store, self._progress = planner, gangs, store, progress
        self._recovery = Recovery(config.retry, gangs, store, progress.say)
        self._runner = CaseRunner(self._recovery, planner, store, progress)
        # To start JAX only to end it again would waste the pod's time.
        is_launching = bool(self.stages) and _is_launching(planner.configured[self.stages[0]])
        gang = self._recovery.gang(joined=not is_launching)
        self.hosts: int = len(gang.seats)
        self.platform: str = gang.platform
        self._standard: Standard | None = None
        if gang.has_joined or gangs.shape is None:
            self._meet_devices()
        # A resumed pipeline runs from its start, and so reports the same findings again.
        self._said_before = set(map(Finding.of_row, store.appended("findings").to_pylist()))
        self._has_findings = any(at.kind == WRONG_RESULT for at in self._said_before)
        self._failure: BaseException | None = None

    @property
    def scaling_hosts(self) -> list[int]:
        """The host counts of `scaling.hosts`, the most first."""
        return self._planner.scaling_hosts(self._shape)

    def run(
        self,
        stage: str,
        /,
        *,
        hosts: int | None = None,
        repeat: int = 0,
        scaling: str | None = None,
        trace: bool = False,
        **params: Any,
    ) -> StageResult:
        """Runs each case of a stage that the run does not hold yet.

        `params` replace the stage's own, and may be sweeps. `hosts` uses that many of the pod's hosts.
        A higher `repeat` measures the same cases afresh. `scaling` fits their load to the host count.
        `trace` profiles these cases, as the config's `trace` does all.
        """
        self._raise_failure()
        cases = self._planner.cases(self._shape, stage, hosts, repeat, scaling, **params)
        try:
            if not _is_launching(self._planner.sweep(stage, **params)):
                self._meet_devices()
            rows = [planned.row() for planned in cases]
            self._store.plan(rows)
            self._progress.stage_started(rows)
            new = (at for at in cases if at.case.key not in self._store.cases)
            self._runner.execute((replace(at, case=replace(at.case, trace=trace)) for at in new), self._shape)
        except BaseException as error:
            self._failure = error
            raise
        return StageResult(self._store, [planned.case.key for planned in cases])

    def finding(self, kind: str, message: str, **where: int | None) -> None:
        """Records something that a person should act on, with its host, device or peer, and fails the run."""
        self._has_findings = True
        self.note(kind, message, **where)

    def note(self, kind: str, message: str, **where: int | None) -> None:
        """Records a finding that does not fail the run."""
        if (finding := Finding(kind, message, **where)) not in self._said_before:
            self._store.record([finding])

    def conclude(self, sentence: str) -> None:
        """Sets the text that ends the summary. It does not change the run's status."""
        self._store.describe(conclusion=str(sentence))

    def judge(self, *results: StageResult) -> Judgement:
        """Finds what is slow in every one of these measurements of a stage, by the `accept` keys."""
        return judge([read_off(result.cases, result.timings) for result in results], self._meet_devices())

    def replaced_hosts(self, *results: StageResult) -> set[int]:
        """The hosts that are no longer the machines that these results were measured on."""
        attempts = {self._store.cases[key].attempt for result in results for key in result._keys}
        return {host for attempt, host in replaced_machines(self._store) if attempt in attempts}

    def crashes(self) -> list[Finding]:
        """The run's `crashed_host` findings, less those of machines that have since been replaced."""
        replaced = replaced_machines(self._store)
        return [
            Finding.of_row(row)
            for row in self._store.appended("findings").to_pylist()
            if row["kind"] == "crashed_host" and (row["attempt"], row["host"]) not in replaced
        ]

    @property
    def _shape(self) -> PodShape:
        assert self._gangs.shape
        return self._gangs.shape

    def _meet_devices(self) -> Standard:
        """Starts JAX on a gang if none has yet, and returns the standard for judging its hardware."""
        if self._standard is None:
            gang = self._gangs.latest if self._gangs.has_joined else self._recovery.gang()
            self._runner.meet(gang)
            topology = self._store.manifest.get("pod", {}).get("topology")
            published = Published(gang.device_kind, topology, gang.devices_per_host)
            self._standard = standard_for(self.config, gang.platform, published)
        return self._standard

    def _raise_failure(self) -> None:
        """Raises again the error that ended the run, in case the pipeline caught it."""
        if self._failure is not None:
            raise self._failure

    def _targets_never_run(self) -> list[str]:
        planned = self._store.planned
        targets = {key: json.loads(row["traits"]).get("target") for key, row in planned.items()}
        ran = {targets.get(key) for key in self._store.cases}
        return [target for target in dict.fromkeys(targets.values()) if target and target not in ran]

    def _verdict(self) -> str:
        self._raise_failure()
        statuses = {case.status for case in self._store.cases.values()}
        if statuses <= {"skipped"} and not self._has_findings:
            why = "every case was skipped" if statuses else "the pipeline ran no case"
            self.finding("nothing_ran", f"{why}, so nothing has been shown to work")
        if not self._has_findings:  # Otherwise the pipeline may have stopped for that reason.
            for target in self._targets_never_run():
                self.finding("nothing_ran", f"the pipeline never ran {target}, which the config names")
        if missed := drilling.why_missed(self.config.drill, self._store):
            self.note("drill_missed", missed)
        if self._has_findings or "failed" in statuses:
            return "failed"
        return "incomplete" if "error" in statuses else "passed"
