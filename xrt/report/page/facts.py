"""The page's lists: findings, checks, hosts and the set-up."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow.compute as pc

from xrt.analysis.checks import digest_checks
from xrt.report.stage_tables import Grid, case_names, grid
from xrt.results.run import Run
from xrt.wording import numbered

Row = dict[str, Any]
_CHARACTERS_A_LIST = 400_000
_LONGEST_ENTRY = 20_000
_MARKUP_AN_ENTRY = 100


class ListItem(NamedTuple):
    kind: str
    where: str
    headline: str
    detail: str


class Shortlist(NamedTuple):
    shown: list[ListItem]
    left_out: int


def findings(summary: Row) -> Shortlist:
    """Starts with one finding of each kind, so that no kind is hidden. Later attempts come first."""
    kinds = defaultdict(list)
    for finding in sorted(summary["findings"], key=lambda finding: -(finding["attempt"] or 0)):
        kinds[finding["kind"]].append(finding)
    ordered = [own[0] for own in kinds.values()] + [finding for own in kinds.values() for finding in own[1:]]
    names = case_names(summary["cases"])

    def entry(finding: Row) -> ListItem:
        places = [finding["stage"], names.get((finding["stage"], finding["case_id"]))]
        attempt = f"attempt {finding['attempt']}" if summary["attempts"] > 1 else ""
        where = ", ".join(filter(None, [" ".join(filter(None, places)), attempt]))
        return _entry(finding["kind"], where, finding["message"])

    return _as_many_as_fit(map(entry, ordered), len(ordered))


def failed_checks(run: Run, summary: Row) -> Shortlist:
    """Devices that failed a check with the same message share an entry."""
    if not any(counts.failed for counts in digest_checks(run).counts.values()):
        return Shortlist([], 0)
    names = case_names(summary["cases"])

    def entry(row: Row) -> ListItem:
        known = {end: sorted(set(row[f"{end}_distinct"]) - {None}) for end in ("host", "device")}
        ends = [numbered(end, numbers) for end, numbers in known.items() if numbers]
        error = [] if row["max_error_max"] is None else [f"error up to {row['max_error_max']:.3g}"]
        case = f"{row['stage']} {names.get((row['stage'], row['case_id']), '')}".strip()
        return _entry(row["check"], "; ".join([case, *ends, *error]), row["detail"] or "no detail was stored")

    shortlist = Shortlist([], 0)
    for checks in run._checks_in_batches():
        failed = checks.filter(pc.field("passed") == pc.scalar(False))
        alike = failed.group_by(["stage", "case_id", "check", "detail"], use_threads=False).aggregate(
            [("host", "distinct"), ("device", "distinct"), ("max_error", "max")]
        )
        rows = () if shortlist.left_out else (row for at in alike.to_batches(1000) for row in at.to_pylist())
        count = len(shortlist.shown) + shortlist.left_out + alike.num_rows
        shortlist = _as_many_as_fit(itertools.chain(shortlist.shown, map(entry, rows)), count)
    return shortlist


def check_counts(run: Run) -> Grid:
    rows = []
    for (stage, check), counts in digest_checks(run).counts.items():
        status = "failed" if counts.failed else "passed" if counts.passed else "skipped"
        rows.append(
            {"check": f"{stage}: {check}", "status": status}
            | {name: str(getattr(counts, name)) for name in ("passed", "failed", "skipped")}
            | {"largest error": "" if counts.max_error is None else f"{counts.max_error:.3g}"}
        )
    return grid(sorted(rows, key=lambda row: row["status"] != "failed"))


def hosts(run: Run) -> Grid:
    def cells(row: Row) -> Row:
        offset = row["clock_offset_seconds"]
        named = ("host", "attempt", "side", "slice", "worker_id", "process_index", "hostname", "address")
        shown = {name.replace("_", " "): str(row[name]) for name in named if row[name] is not None}
        return shown | ({} if offset is None else {"clock ahead, s": f"{offset:.3f}"})

    return grid(list(map(cells, run.hosts.to_pylist())))


def setup(run: Run) -> dict[str, dict[str, Any]]:
    """The roll call has made sure that all hosts agree, so this shows the last host of each side."""
    found, rows = dict[str, Row](), run.hosts.to_pylist()
    for side in run.sides or [None]:
        last, of = [row for row in rows if row["side"] == side][-1:], f" of {side.upper()}" if side else ""
        versions, flags = (json.loads((last and last[0][name]) or "{}") for name in ("versions", "flags"))
        for name, drivers in run.versions.items():
            if versions.setdefault(name, drivers) != drivers:
                versions[name] += f" (the driver has {drivers})"
        found |= {f"Versions{of}": versions, f"Flags{of}": flags}
    kinds = ", ".join(map(str, run.devices["kind"].unique().to_pylist()))
    return found | {"Pod": (run.pod or {}) | ({"devices": kinds} if kinds else {})}


def _entry(kind: str, where: str, message: str) -> ListItem:
    if len(message) > _LONGEST_ENTRY:
        message = f"{message[:_LONGEST_ENTRY]}\n... the run's tables have the rest"
    headline, _, detail = message.partition("\n")
    return ListItem(kind, where, headline, detail)


def _as_many_as_fit(entries: Iterable[ListItem], count: int) -> Shortlist:
    shown, room = [], _CHARACTERS_A_LIST
    for entry in entries:
        room -= _MARKUP_AN_ENTRY + sum(len(part or "") for part in entry)
        if room < 0:
            break
        shown.append(entry)
    return Shortlist(shown, count - len(shown))
