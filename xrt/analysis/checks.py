"""Reduces the `checks` table to a row for each case, or for each check."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from xrt.results.layout import CaseKey
from xrt.results.run import Run

_CASE = ["stage", "case_id"]


@dataclass
class CaseChecks:
    passed: int | None  # Devices that passed every check. A user's tests have no device, so hosts count.
    checked: int
    hosts: tuple[int, ...]  # Those that have a row.
    remarks: list[str] = field(default_factory=list)  # Details of passing checks, such as a model's text.


@dataclass
class CheckCounts:
    """Over every device in every case of one stage."""

    passed: int = 0
    failed: int = 0
    skipped: int = 0
    max_error: float | None = None


@dataclass(frozen=True)
class ChecksDigest:
    cases: dict[CaseKey, CaseChecks]
    counts: dict[tuple[str, str], CheckCounts]  # By stage and check.


_DIGESTS: "weakref.WeakKeyDictionary[Run, ChecksDigest]" = weakref.WeakKeyDictionary()


def digest_checks(run: Run) -> ChecksDigest:
    """Reads the table once, a few cases at a time. The result is cached for each run."""
    if run not in _DIGESTS:
        found, host_sets = ChecksDigest({}, {}), dict[tuple[int, ...], tuple[int, ...]]()
        for checks in run._checks_in_batches():
            _add_cases(found.cases, checks, host_sets)
            _add_counts(found.counts, checks)
        _DIGESTS[run] = found
    return _DIGESTS[run]


def _add_cases(
    cases: dict[CaseKey, CaseChecks], checks: pa.Table, host_sets: dict[tuple[int, ...], tuple[int, ...]]
) -> None:
    """Cases that ran on the same hosts share one tuple from `host_sets`."""
    groups = _with_right(by_device(checks)).group_by(_CASE, use_threads=False)
    for row in groups.aggregate([("right", "sum"), ("right", "count"), ("host", "distinct")]).to_pylist():
        hosts = tuple(sorted(row["host_distinct"]))
        cases[row["stage"], row["case_id"]] = CaseChecks(
            row["right_sum"], row["right_count"], host_sets.setdefault(hosts, hosts)
        )
    remarked = checks.filter(pc.field("passed") & pc.field("detail").is_valid())
    for row in remarked.group_by([*_CASE, "check", "detail"], use_threads=False).aggregate([]).to_pylist():
        cases[row["stage"], row["case_id"]].remarks.append(f"{row['check']}: {row['detail']}")


def _add_counts(counts: dict[tuple[str, str], CheckCounts], checks: pa.Table) -> None:
    groups = _with_right(checks).group_by(["stage", "check"], use_threads=False)
    wanted = [("right", "sum"), ("right", "count"), ("max_error", "max"), ([], "count_all")]
    for row in groups.aggregate(wanted).to_pylist():
        own, passed = counts.setdefault((row["stage"], row["check"]), CheckCounts()), row["right_sum"] or 0
        own.passed += passed
        own.failed += row["right_count"] - passed
        own.skipped += row["count_all"] - row["right_count"]
        own.max_error = pc.max(pa.array([own.max_error, row["max_error_max"]], pa.float64())).as_py()


def _with_right(rows: pa.Table) -> pa.Table:
    return rows.append_column("right", pc.cast(rows["passed"], pa.int64()))


def by_device(checks: pa.Table) -> pa.Table:
    """Whether each device passed every check of each case."""
    devices = checks.group_by(["stage", "case_id", "host", "device"], use_threads=False)
    return devices.aggregate([("passed", "all")]).rename_columns({"passed_all": "passed"})


def unpassed_outputs(outputs: pa.Table) -> defaultdict[tuple[str, str], list[Mapping[str, Any]]]:
    """The outputs that did not pass, by stage and case, the worst first."""
    cases = defaultdict(list)
    unpassed = outputs.filter(~pc.field("passed") | pc.field("passed").is_null()).drop_columns("fingerprint")
    for row in worst_first(unpassed.to_pylist()):
        cases[row["stage"], row["case_id"]].append(row)
    return cases


def worst_first(outputs: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Sorts rows of `outputs`. Those that were not compared come last."""
    return sorted(outputs, key=lambda row: (row["share"] is None, -(row["ratio"] or 0)))
