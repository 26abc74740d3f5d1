"""A run in the terminal and as JSON: the verdict, the findings, then a table for each stage."""

import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from xrt.analysis.checks import digest_checks, unpassed_outputs
from xrt.analysis.comparison import wording
from xrt.analysis.comparison.verdict import compare_sides
from xrt.analysis.digest import digest
from xrt.analysis.published import Published, beside
from xrt.analysis.scaling import scaling_points, size_fits
from xrt.config.microbenchmarks.convert import notes
from xrt.report import comparison, text
from xrt.report.comparison_sections import ON_CPU
from xrt.report.stage_tables import StageView, stage_views
from xrt.results import communication
from xrt.results.run import Run
from xrt.results.traits import described
from xrt.wording import plural

Row = dict[str, Any]
_KNOWN_FAULT = "known_fault"
_FINDINGS_SHOWN = 10


def outcome(run: Run) -> dict[str, Any]:
    """The last line of `xrt run`, since `ray job submit` flattens exit codes."""
    marks = {"drill": run.drill, "conclusion": (run.conclusion or "").partition("\n")[0]}
    return {"status": run.status, "platform": run.platform, "out": run.out} | {
        name: mark for name, mark in marks.items() if mark
    }


def described_cases(run: Run) -> list[Row]:
    return list(map(described, run.cases.to_pylist()))


def summarize(run: Run) -> dict[str, Any]:
    timings = defaultdict(list)
    for series in digest(run):
        timings[series.key].append(dict(series.summary))
    checks = digest_checks(run).cases
    cases, outputs = described_cases(run), unpassed_outputs(run.outputs)
    collectives = defaultdict(list)
    for row in run.collectives.to_pylist():
        collectives[row["stage"], row["case_id"]].append(row)
    published = _published_for(run)
    for case in cases:
        key = case["stage"], case["case_id"]
        for timing in timings[key]:
            figure = published.figure(case["kind"], case["params"], timing["op"], timing["clock"])
            timing["published"] = beside(timing, figure) if figure and timing["median_seconds"] else None
        case["collectives"] = communication.grouped(collectives[key])
        own = checks.get(key)
        case["timings"] = timings[key]
        case["checks"] = {"passed": own.passed, "checked": own.checked} if own else None
        case["remarks"] = list(own.remarks) if own else []
        case["outputs"] = [{name: _finite(cell) for name, cell in row.items()} for row in outputs[key]]
    counts = defaultdict(set)
    for case in cases:
        counts[case["stage"]].add(case["hosts"])
    swept = [case for case in cases if case["scaling"] or len(counts[case["stage"]]) > 1]
    return {
        **outcome(run),
        **({"conclusion": run.conclusion} if run.conclusion else {}),
        "pod": run.pod,
        "devices": len(run.devices["device"].unique()),
        "attempts": max(run.hosts["attempt"].to_pylist(), default=0),
        "findings": sided_findings(run),
        "notes": [*run._notes, *notes(run.config.get("imported"))],
        "cases": cases,
        "scaling": scaling_points(swept),
        "fits": size_fits(swept),
        "ceilings": run.ceilings,
        **({"comparison": compare_sides(run)} if run.sides else {}),
    }


def _published_for(run: Run) -> Published:
    kinds, pod = run.devices["kind"].to_pylist(), run.pod or {}
    per_host = len(run.devices["device"].unique()) // pod.get("hosts", 1)
    return Published(kinds[0] if kinds else None, pod.get("topology"), per_host)


def _finite(cell: Any) -> Any:
    """JSON has no infinity."""
    return min(cell, sys.float_info.max) if isinstance(cell, float) else cell


def print_summary(run: Run, console: Console) -> None:
    if run.sides:
        _print_sides(run, console)
        return
    summary = summarize(run)
    status = Text(run.status.upper(), f"bold {text.STATUS_STYLES[run.status]}")
    console.print(Text.assemble(status, ": ", tally(summary)), soft_wrap=True)
    for caveat in caveats(run, summary):
        console.print(caveat, style="bold yellow" if caveat.startswith("DRILL") else "", soft_wrap=True)
    print_findings([at for at in summary["findings"] if at["kind"] != _KNOWN_FAULT], console)
    _print_known_faults([at for at in summary["findings"] if at["kind"] == _KNOWN_FAULT], console)
    for view in stage_views(summary):
        print_view(view, console)
    console.print()
    if run.conclusion:
        headline, *details = run.conclusion.split("\n")
        console.print(headline, style=f"bold {text.STATUS_STYLES[run.status]}", soft_wrap=True)
        for line in details:
            console.print(line, soft_wrap=True)
    console.print(f"Results: {run.out}", soft_wrap=True)
    if run.status == "incomplete":
        console.print(f"To go on: xrt resume {shlex.quote(run.out)}", soft_wrap=True)


def _print_sides(run: Run, console: Console) -> None:
    found, in_tables = compare_sides(run), (_KNOWN_FAULT, wording.SLOWER, wording.CHANGED_OUTPUT)
    comparison.print_verdict(found, console)
    for note in run._notes:
        console.print(note, soft_wrap=True)
    print_findings([at for at in sided_findings(run) if at["kind"] not in in_tables], console)
    comparison.print_details(found, console)
    console.print(f"\nResults: {run.out}", soft_wrap=True)
    if not run.conclusion:
        console.print(f"To go on: xrt resume {shlex.quote(run.out)}", soft_wrap=True)


def sided_findings(run: Run) -> list[Row]:
    """The run's findings. In a run of `xrt ab`, each message starts with its side."""
    sides = {row["attempt"]: row["side"] for row in run.hosts.to_pylist() if row["side"]}
    rows: list[Row] = run.findings.to_pylist()
    for row in rows:
        if row["attempt"] in sides and row["kind"] not in (wording.SLOWER, wording.CHANGED_OUTPUT):
            row["message"] = f"side {sides[row['attempt']].upper()}: {row['message']}"
    return rows


def caveats(run: Run, summary: Row) -> Iterator[str]:
    """What a reader must know before the figures."""
    if run.drill and not run.sides:  # A comparison says so itself.
        device, host = (run.config["drill"].get(name) for name in ("device", "host"))
        where = f"host {host or 0}" if device is None else f"device {device}"
        yield f"DRILL: this run had a `{run.drill}` fault planted on {where}."
    if summary["attempts"] > 1 and not run.sides:
        yield f"The run took {summary['attempts']} attempts. The findings below cover all of them."
    if run.platform == "cpu":
        yield ON_CPU
        timings = (timing for case in summary["cases"] for timing in case["timings"])
        if not run.sides and any(timing["share_of_ceiling"] for timing in timings):
            yield "`peak` is the share of one thread's memcpy."
    yield from summary["notes"]


def tally(summary: Row) -> str:
    counts = Counter(case["status"] for case in summary["cases"])
    each = ", ".join(f"{count} {status}" for status, count in counts.items())
    words = f"{plural(counts.total(), 'case')} ({each})" if counts else "no cases"
    if summary["platform"]:
        pod = summary["pod"]
        where = (
            f"{pod['slices']} x {pod['accelerator']} {pod['topology']}" if "topology" in pod else pod["kind"]
        )
        devices = plural(summary["devices"], f"{summary['platform']} device")
        # Only JAX can count the devices, and a command need not start it.
        held = devices if summary["devices"] else summary["platform"]
        words += f" on {plural(pod['hosts'], 'host')}, {held} ({where})"
    return words


def print_findings(findings: list[Row], console: Console) -> None:
    if findings:
        console.print()
    kinds_detailed, distinct = set(), defaultdict(list)
    last = max((finding["attempt"] for finding in findings), default=0)
    # The last attempt's findings come first. Duplicates, as from the two clients, are shown once.
    ordered = sorted(findings, key=lambda finding: finding["attempt"] != last)
    for finding in {(at["stage"], at["message"]): at for at in ordered}.values():
        distinct[finding["stage"]].append(finding)
    share = max(1, _FINDINGS_SHOWN // max(1, len(distinct)))  # No stage's findings crowd out another's.
    chosen = [finding for own in distinct.values() for finding in own[:share]]
    for finding in ordered:  # Every kind is shown, since the first findings may be mere notes.
        if all(finding["kind"] != other["kind"] for other in chosen):
            chosen.append(finding)
    for finding in chosen:
        # One traceback of a kind is enough when many hosts fail alike.
        message = finding["message"]
        shown = message.partition("\n")[0] if finding["kind"] in kinds_detailed else message
        kinds_detailed.add(finding["kind"])
        console.print(
            Text.assemble((finding["kind"], "red"), ": ", shown.replace("\n", "\n    ")), soft_wrap=True
        )
    if len(findings) > len(chosen):
        console.print(f"... and {len(findings) - len(chosen)} more in the findings table")


def _print_known_faults(findings: list[Row], console: Console) -> None:
    """Prints each known fault once, however many cases hit it."""
    if not findings:
        return
    console.print(f"\nThese compiler faults are already known, so they do not fail the run ({_KNOWN_FAULT}):")
    for headline in dict.fromkeys(finding["message"].partition("\n")[0] for finding in findings):
        console.print(Text(f"  {headline}"), soft_wrap=True)
    console.print("The run's files/ folder has a script that reproduces each fault.")


def print_view(view: StageView, console: Console) -> None:
    console.print()
    if view.heading:
        console.print(view.heading, style="bold", soft_wrap=True)
    if view.lead:
        console.print(view.lead)
    for position, grid in enumerate(view.grids):
        console.line(int(bool(position or view.lead)))
        text.print_grid(*grid, console)
    for note in view.notes:
        console.print(note, soft_wrap=True)
    for part in view.parts:
        print_view(part, console)
