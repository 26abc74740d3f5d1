"""`xrt ab`: runs two sides in turns on one reservation, until their timings are settled or the time is up."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from xrt.analysis.comparison.verdict import STATUSES, TURN, compare_sides
from xrt.analysis.comparison.wording import findings, headline
from xrt.orchestrator.execution import CaseRunner
from xrt.orchestrator.gangs import Gangs, Planners, first_cases
from xrt.orchestrator.pipelines import Pipeline
from xrt.orchestrator.planning.planner import PlannedCase
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.recovery import Recovery
from xrt.results.layout import CaseKey
from xrt.results.store import RunStore
from xrt.results.tables import Finding

Row = dict[str, Any]


class RoundRunner:
    """A round is one turn of each side. The order alternates, A B B A, so that drift falls on both alike."""

    def __init__(
        self, planners: Planners, pipeline: Pipeline, gangs: Gangs, store: RunStore, progress: Progress
    ) -> None:
        self._gangs, self._store, self._progress = gangs, store, progress
        config = planners["a"].config
        self._budget, self._recovery = config.ab.budget, Recovery(config.retry, gangs, store, progress.say)
        self._runners = {
            side: CaseRunner(self._recovery, planners[side], store, progress) for side in planners
        }
        gang = self._recovery.gang()
        for runner in self._runners.values():
            runner.meet(gang)
        self._shape, self._is_fresh = gang.shape, True
        self._cases = first_cases(planners, pipeline, gang.shape, gang.shape.hosts)

    def run(self) -> str:
        """Returns the run's status. A resumed run first finishes the rounds that it had begun."""
        last_begun = max((row["round"] for row in self._store.planned.values()), default=1)
        for number in range(1, last_begun + 1):
            self._round(
                number, [at for at in self._cases if _in_round(at, number).case.key in self._store.planned]
            )
        for number in itertools.count(last_begun + 1):
            found = compare_sides(self._store.load(), is_over=True)
            unsettled = self._unsettled(found, number - 1)
            self._progress.round_ended(found)
            if not unsettled or not self._has_time(number, unsettled, found["turn_seconds"]):
                break
            self._round(number, unsettled)
        return self._conclude(found)

    def _round(self, number: int, cases: Sequence[PlannedCase]) -> None:
        cases = [_in_round(at, number) for at in cases]
        self._store.plan(at.row() for at in cases)
        for side in "ab" if number % 2 else "ba":
            if due := [at for at in cases if at.case.side == side and at.case.key not in self._store.cases]:
                self._turn(side, due)

    def _turn(self, side: str, cases: Sequence[PlannedCase]) -> None:
        started, began = time.time(), time.perf_counter()
        if not (self._is_fresh and side == self._gangs.side):
            self._gangs.begin_turn(side)
        self._is_fresh = False
        for _, of_stage in itertools.groupby(cases, lambda at: at.case.stage):
            own = list(of_stage)
            self._progress.stage_started([at.row() for at in own])
            self._runners[side].execute(own, self._shape)
        self._store.append(
            "events", [{"time": started, "name": TURN, "seconds": time.perf_counter() - began}]
        )

    def _unsettled(self, found: Row, last_round: int) -> list[PlannedCase]:
        """The cases of the inconclusive timings. One that has stopped passing would add no evidence."""
        by_key, keys = {at.case.key: at for at in self._cases}, set[CaseKey]()
        for row in (row for row in found["timings"] if row["verdict"] == "inconclusive"):
            pair = [(row["stage"], case_id) for case_id in (row["base_case_id"], row["case_id"])]
            latest = [self._store.cases.get(_in_round(by_key[key], last_round).case.key) for key in pair]
            keys.update(pair if all(at and at.status == "passed" for at in latest) else ())
        return [at for at in self._cases if at.case.key in keys]

    def _has_time(self, number: int, cases: Sequence[PlannedCase], turns: Sequence[float]) -> bool:
        """Timings are judged after every second round, so two rounds are begun only if both should fit."""
        if number % 2 == 0:
            return number > 2 or sum(turns) < self._budget
        last = {at.case.key: _in_round(at, number - 1).case.key for at in self._cases}
        dropped = [
            last[key] for key in last.keys() - {at.case.key for at in cases} if last[key] in self._store.cases
        ]
        saved = sum(self._store.read("cases", dropped)["wall_seconds"].to_pylist())
        return sum(turns) + 2 * (sum(turns[-2:]) - saved) <= self._budget

    def _conclude(self, found: Row) -> str:
        said = set(map(Finding.of_row, self._store.appended("findings").to_pylist()))
        for row, finding in findings(found):
            if finding not in said:
                self._store.record([finding], (row["stage"], row["case_id"]))
        self._store.describe(conclusion=": ".join(headline(found)))
        return STATUSES[found["verdict"]]


def _in_round(planned: PlannedCase, number: int) -> PlannedCase:
    assert planned.case.side
    return planned.in_turn(planned.case.side, number)
