"""Learns a pipeline's cases by calling it with a workflow that runs nothing."""

from collections.abc import Callable
from typing import Any, NoReturn

from xrt.config.limits import MAX_CASES
from xrt.errors import InputError
from xrt.harness.user_code import with_users_traceback
from xrt.orchestrator.pipelines import PLAN_AHEAD, Pipeline
from xrt.orchestrator.planning.planner import PlannedCase, Planner
from xrt.results.layout import CaseKey
from xrt.topology.subsets import PodShape

_MOST_CALLS = 1000
_READS = "reads what was measured, since later cases depend on that"


class _UnknowableError(BaseException):
    """No `except Exception` in a pipeline may take this for an answer."""


class DryRun:
    """Has the attributes of a `Workflow`."""

    def __init__(self, planner: Planner, pod: PodShape) -> None:
        self.config, self.stages = planner.config, list(planner.config.stages)
        self.hosts, self.platform = pod.hosts, "tpu" if pod.is_tpu else "cpu"
        self._planner, self._pod, self._calls = planner, pod, 0
        self.learnt: dict[CaseKey, PlannedCase] = {}
        self.remarks: dict[str, None] = {}

    def follow(self, function: Callable[[Any], None]) -> None:
        try:
            function(self)
        except _UnknowableError as error:
            self.remarks[f"The plan ends where the pipeline {error}."] = None
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"pipeline: planning raised {with_users_traceback(error)}\n"
                f"If it can only work in a run, define {PLAN_AHEAD}(flow) to plan with."
            ) from None

    def unreached(self) -> dict[str, list[PlannedCase]]:
        """The configured stages that the pipeline did not ask for, on the whole pod."""
        reached = {stage for stage, _ in self.learnt}
        return {at: self._planner.cases(self._pod, at) for at in self.config.stages if at not in reached}

    @property
    def scaling_hosts(self) -> list[int]:
        return self._planner.scaling_hosts(self._pod)

    def run(self, stage: str, /, *, trace: bool = False, **arguments: Any) -> "_AssumedResult":
        self._calls += 1
        if self._calls > _MOST_CALLS or len(self.learnt) > MAX_CASES:
            raise _UnknowableError(f"has asked for {self._calls - 1:,} runs, and may never stop")
        self.learnt |= {at.case.key: at for at in self._planner.cases(self._pod, stage, **arguments)}
        return _AssumedResult(self.remarks)

    def judge(self, *results: object) -> NoReturn:
        raise _UnknowableError(_READS)

    def note(self, *arguments: object, **where: object) -> None:
        pass

    replaced_hosts = crashes = judge
    finding = conclude = note


class _AssumedResult:
    def __init__(self, remarks: dict[str, None]) -> None:
        self._remarks = remarks

    @property
    def passed(self) -> bool:
        self._remarks["The pipeline asks whether stages passed. This plan assumes that they do."] = None
        return True

    @property
    def cases(self) -> NoReturn:
        raise _UnknowableError(_READS)

    timings = checks = outputs = collectives = cases


def cases_ahead(planner: Planner, pipeline: Pipeline, pod: PodShape | None) -> list[PlannedCase]:
    """What a run stores as pending. Its pipeline may have effects, so only `plan_ahead` is ever tried."""
    with planner.checking_users_code(pod):
        if pod is None:
            return []
        flow = DryRun(planner, pod)
        if pipeline.plan_ahead:
            flow.follow(pipeline.plan_ahead)
        return [*flow.learnt.values(), *(case for cases in flow.unreached().values() for case in cases)]
