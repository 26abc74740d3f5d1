"""Each host's report of a case, and the merge of those reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from xrt.harness.agreement import CaseStopError
from xrt.results.tables import SCHEMAS, Finding, from_ipc

REPORTED_TABLES = ("timings", "checks", "outputs", "collectives", "metrics")


@dataclass(frozen=True)
class Report:
    tables: Mapping[str, bytes]  # Only those that have rows.
    ran: Sequence[str]
    trace: bytes | None
    stop: CaseStopError | None
    wrong: Sequence[Mapping[str, Any]]  # The failed rows of `checks`, in a heartbeat's form.
    findings: Sequence[Finding]
    warnings: Sequence[Finding]
    files: Mapping[str, bytes]
    answer: object


@dataclass(frozen=True)
class Gathered:
    tables: dict[str, pa.Table]
    ran: str | None = None
    traces: Mapping[int, bytes] = field(default_factory=dict)
    stops: Mapping[int, CaseStopError] = field(default_factory=dict)
    findings: Sequence[Finding] = ()  # They fail the case.
    warnings: Sequence[Finding] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    answers: Mapping[int, Any] = field(default_factory=dict)


def gather(by_host: Mapping[int, Report]) -> Gathered:
    """A finding or a note that several hosts report is kept once."""
    reports = list(by_host.values())
    return Gathered(
        {name: _joined(name, reports) for name in REPORTED_TABLES},
        "; ".join(dict.fromkeys(what for at in reports for what in at.ran)) or None,
        {host: at.trace for host, at in by_host.items() if at.trace},
        {host: at.stop for host, at in by_host.items() if at.stop},
        list(dict.fromkeys(finding for at in reports for finding in at.findings)),
        list(dict.fromkeys(finding for at in reports for finding in at.warnings)),
        {name: data for at in reports for name, data in at.files.items()},
        {host: at.answer for host, at in by_host.items()},
    )


def _joined(name: str, reports: Sequence[Report]) -> pa.Table:
    """In one chunk, since every later step pays for each chunk of each column."""
    own = [from_ipc(report.tables[name]) for report in reports if name in report.tables]
    return pa.concat_tables(own).combine_chunks() if own else SCHEMAS[name].empty_table()
