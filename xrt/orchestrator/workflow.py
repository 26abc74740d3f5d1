"""The API that pipelines drive."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import pyarrow as pa

from xrt.config import values
from xrt.config.schema import Config, scaling_mode
from xrt.orchestrator.execution import Executor
from xrt.orchestrator.plan import resolve_stage, scaling_hosts, suited
from xrt.orchestrator.progress import Progress
from xrt.pod.gang import Gang
from xrt.results.store import CaseKey, RunStore
from xrt.results.tables import Finding

_NOT_FAILED = ("passed", "skipped")


class StageResult:
    """The stored rows of the cases that one `Workflow.run` covered."""

    def __init__(self, store: RunStore, keys: Sequence[CaseKey]) -> None:
        self._store, self._keys = store, keys
        self.passed: bool = all(store.cases[key].status in _NOT_FAILED for key in keys)

    @cached_property
    def cases(self) -> pa.Table:
        return self._store.read("cases", self._keys)

    @cached_property
    def timings(self) -> pa.Table:
        return self._store.read("timings", self._keys)

    @cached_property
    def checks(self) -> pa.Table:
        return self._store.read("checks", self._keys)


class Workflow:
    """Runs stages on a gang that is already up. xrt makes it and hands it to `pipeline(flow)`."""

    def __init__(self, config: Config, gang: Gang, store: RunStore, progress: Progress) -> None:
        self.config = config
        self.hosts: int = len(gang.seats)
        self.stages: list[str] = list(config.stages)
        self._gang, self._store, self._progress = gang, store, progress
        self._executor = Executor(gang, store, progress)
        self._has_findings = False
        self._failure: BaseException | None = None

    @property
    def scaling_hosts(self) -> list[int]:
        """The host counts of `scaling.hosts`, the most first."""
        return scaling_hosts(self.config, self._gang.shape)

    def run(
        self,
        stage: str,
        /,
        *,
        hosts: int | None = None,
        repeat: int = 0,
        scaling: str | None = None,
        **params: Any,
    ) -> StageResult:
        """Runs each case of a stage that the run does not hold yet.

        `params` replace the stage's own, and may be sweeps. `hosts` uses that many of the pod's hosts.
        A higher `repeat` measures the same cases afresh. `scaling` fits their load to the host count.
        """
        self._raise_failure()
        count = self.hosts if hosts is None else values.parse("hosts", values.integer(1), hosts)
        repeat = values.parse("repeat", values.integer(0), repeat)
        mode = values.parse("scaling", values.optional(scaling_mode), scaling)
        cases = suited(resolve_stage(self.config, stage, params).cases(count, repeat, mode), self._gang.shape)
        try:
            rows = [case.row() for case in cases]
            self._store.plan(rows)
            self._progress.stage_started(rows)
            for case in cases:
                if case.key not in self._store.cases:
                    self._executor.execute(case)
        except BaseException as error:
            self._failure = error
            raise
        return StageResult(self._store, [case.key for case in cases])

    def finding(self, kind: str, message: str, *, host: int | None = None, device: int | None = None) -> None:
        """Records something that a person should act on, and fails the run."""
        self._has_findings = True
        self._store.append("findings", [asdict(Finding(kind, message, host, device))])

    def _raise_failure(self) -> None:
        """A pipeline that catches the loss of its gang can neither go on nor pass."""
        if self._failure is not None:
            raise self._failure

    def _verdict(self) -> str:
        self._raise_failure()
        statuses = {case.status for case in self._store.cases.values()}
        if statuses <= {"skipped"} and not self._has_findings:
            why = "every case was skipped" if statuses else "the pipeline ran no case"
            self.finding("nothing_ran", f"{why}, so nothing has been shown to work")
        failed = self._has_findings or not statuses <= set(_NOT_FAILED)
        return "failed" if failed else "passed"
