"""One side of a comparison: its cases, each with all that was stored of it in every trial.

A trial is one of the side's runs, or one round of `xrt ab`. Only trials are independent evidence.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from xrt.analysis.comparison.levels import COLUMNS, Measurement, Timed, measure
from xrt.results.run import Run
from xrt.results.traits import described

Row = dict[str, Any]
BROKEN = ("failed", "error")
_WORST_FIRST = (*BROKEN, "passed", "pending", "skipped")


@dataclass
class CaseRows:
    """One row of `cases`, with its rows of the other tables."""

    row: Row
    trial: int
    seed: int | None
    measurements: dict[Timed, Measurement] = field(default_factory=dict)
    passed_checks: set[str] = field(default_factory=set)
    # By check, the detail from the first device that failed or skipped it.
    failed_checks: dict[str, str] = field(default_factory=dict)
    skipped_checks: dict[str, str] = field(default_factory=dict)
    tests: set[str] = field(default_factory=set)  # The checks that are the user's tests.
    outputs: list[Row] = field(default_factory=list)
    collectives: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)

    @property
    def status(self) -> str:
        return str(self.row["status"])


@dataclass(eq=False)
class RepeatedCase:
    """A case, together with its repeats in every trial of a side."""

    executions: list[CaseRows] = field(default_factory=list)

    @property
    def row(self) -> Row:
        return self.executions[0].row

    @property
    def stage(self) -> str:
        return str(self.row["stage"])

    @property
    def settings(self) -> Row:
        """Leaves out null parameters, so that a case still matches after its kind gains a parameter."""
        return _settings(self.row)

    @property
    def identity(self) -> str:
        return _identity(self.row)

    @property
    def worst(self) -> CaseRows:
        return min(self.executions, key=lambda execution: _WORST_FIRST.index(execution.status))

    @property
    def status(self) -> str:
        return self.worst.status

    @property
    def reason(self) -> str:
        return str(self.worst.row["reason"] or "")

    def with_status(self, *statuses: str) -> list[CaseRows]:
        return [execution for execution in self.executions if execution.status in statuses]

    def named(self) -> Row:
        return {name: self.row[name] for name in ("stage", "case_id", "kind", "hosts", "params", "traits")}


def _settings(row: Row) -> Row:
    given = {name: value for name, value in row["params"].items() if value is not None}
    return given | {"kind": row["kind"], "hosts": row["hosts"]}


def _identity(row: Row) -> str:
    """Equal for the same case in any run or stage."""
    return json.dumps(_settings(row), sort_keys=True)


@dataclass(frozen=True)
class Side:
    name: str  # Such as BASE or A, for messages.
    runs: Sequence[Run]
    cases: Sequence[RepeatedCase]
    key: str | None = None  # Its value of the column `side`.

    @property
    def configs(self) -> list[Row]:
        return [run.sides[self.key]["config"] if self.key else run.config for run in self.runs]


def side_of_runs(name: str, runs: Sequence[Run]) -> Side:
    return Side(name, runs, _cases([at for trial, run in enumerate(runs) for at in _executions(run, trial)]))


def sides_of_ab(run: Run) -> list[Side]:
    executions = _executions(run, 0)
    return [
        Side(key.upper(), [run], _cases([at for at in executions if at.row["side"] == key]), key)
        for key in ("a", "b")
    ]


def _cases(executions: Sequence[CaseRows]) -> list[RepeatedCase]:
    cases: dict[object, RepeatedCase] = defaultdict(RepeatedCase)
    for at in sorted(executions, key=lambda at: (at.trial, at.row["repeat"] or 0)):
        cases[at.row["stage"], _identity(at.row)].executions.append(at)
    return list(cases.values())


def _executions(run: Run, trial: int) -> list[CaseRows]:
    found = {
        (row["stage"], row["case_id"]): CaseRows(row, row["round"] or trial, run.config.get("seed"))
        for row in map(described, run.cases.to_pylist())
    }
    for key, timed, measurement in measure(run._timings_in_batches(COLUMNS)):
        found[key].measurements[timed] = measurement
    for name in ("outputs", "collectives", "findings"):
        for row in getattr(run, name).to_pylist():
            if execution := found.get((row["stage"], row["case_id"])):
                getattr(execution, name).append(row)
    for checks in run._checks_in_batches():
        _add_checks(found, checks)
    return list(found.values())


def _add_checks(executions: dict[tuple[str, str], CaseRows], checks: pa.Table) -> None:
    firsts = [(name, "first") for name in ("host", "device", "detail", "outcome")]
    groups = checks.group_by(["stage", "case_id", "check", "passed"], use_threads=False).aggregate(firsts)
    for row in groups.filter(pc.field("check").is_valid()).to_pylist():
        execution, check, detail = executions[row["stage"], row["case_id"]], row["check"], row["detail_first"]
        if row["outcome_first"]:
            execution.tests.add(check)
        if row["passed"]:
            execution.passed_checks.add(check)
        elif row["passed"] is None:
            execution.skipped_checks[check] = detail or "no reason was stored"
        else:
            device = row["device_first"]  # A user's test has no device.
            where = f"on host {row['host_first']}" + f", device {device}" * (device is not None)
            execution.failed_checks[check] = f"{where}: {detail}" if detail else where
