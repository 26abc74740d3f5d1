"""A run in the terminal and as JSON: the verdict, the findings, then a table for each stage."""

import itertools
import json
from collections import Counter, defaultdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from xrt.analysis.summary import remarks, summarize_checks, summarize_timings
from xrt.report import text
from xrt.results.run import Run
from xrt.wording import plural

Row = dict[str, Any]
_FINDINGS_SHOWN = 10


def outcome(run: Run) -> dict[str, Any]:
    """The last line of `xrt run`, since `ray job submit` flattens exit codes."""
    return {"status": run.status, "platform": run.platform, "out": run.out}


def summarize(run: Run) -> dict[str, Any]:
    timings = defaultdict(list)
    for row in summarize_timings(run.timings).to_pylist():
        timings[row.pop("stage"), row.pop("case_id")].append(row)
    checks = {(row.pop("stage"), row.pop("case_id")): row for row in summarize_checks(run.checks).to_pylist()}
    said = defaultdict(list)
    for row in remarks(run.checks).to_pylist():
        said[row["stage"], row["case_id"]].append(f"{row['check']}: {row['detail']}")
    cases = run.cases.to_pylist()
    for case in cases:
        key = case["stage"], case["case_id"]
        case.update(
            params=json.loads(case["params"]), timings=timings[key], checks=checks.get(key), remarks=said[key]
        )
    return {
        **outcome(run),
        "pod": run.pod,
        "devices": run.devices.num_rows,
        "findings": run.findings.to_pylist(),
        "cases": cases,
    }


def print_summary(run: Run, console: Console) -> None:
    summary = summarize(run)
    console.print(_verdict(summary), soft_wrap=True)
    if run.platform == "cpu":
        console.print("These hosts ran on CPU: the timings say nothing about TPU hardware.")
    _print_findings(summary["findings"], console)
    stages = defaultdict(list)
    for case in summary["cases"]:
        stages[case["stage"]].append(case)
    for stage, cases in stages.items():
        console.print()
        console.print(stage, style="bold")
        if all(case["status"] == "pending" for case in cases):
            console.print(f"{plural(len(cases), 'case')} not run")
        else:
            console.print(_stage_table(cases))
        for remark in dict.fromkeys(remark for case in cases for remark in case["remarks"]):
            console.print(remark, soft_wrap=True)
    console.print()
    console.print(f"Results: {run.out}", soft_wrap=True)


def _verdict(summary: Row) -> Text:
    counts = Counter(case["status"] for case in summary["cases"])
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    words = f"{plural(counts.total(), 'case')} ({tally})" if counts else "no cases"
    if summary["platform"]:
        pod = summary["pod"]
        where = (
            f"{pod['slices']} x {pod['accelerator']} {pod['topology']}" if "topology" in pod else pod["kind"]
        )
        devices = plural(summary["devices"], f"{summary['platform']} device")
        words += f" on {plural(pod['hosts'], 'host')}, {devices} ({where})"
    return Text.assemble(
        (summary["status"].upper(), f"bold {text.STATUS_STYLES[summary['status']]}"), ": ", words
    )


def _print_findings(findings: list[Row], console: Console) -> None:
    if findings:
        console.print()
    kinds_detailed = set()
    for finding in findings[:_FINDINGS_SHOWN]:
        # One traceback of a kind is enough when many hosts fail alike.
        message = finding["message"]
        shown = message.partition("\n")[0] if finding["kind"] in kinds_detailed else message
        kinds_detailed.add(finding["kind"])
        console.print(
            Text.assemble((finding["kind"], "red"), ": ", shown.replace("\n", "\n    ")), soft_wrap=True
        )
    if len(findings) > _FINDINGS_SHOWN:
        console.print(f"... and {len(findings) - _FINDINGS_SHOWN} more in the findings table")


def _stage_table(cases: list[Row]) -> Table:
    labels = text.case_labels(
        [{**case["params"], "hosts": case["hosts"], "repeat": case["repeat"]} for case in cases]
    )
    # Rows that differ only in their client stand together.
    rivals = defaultdict(list)
    for label, case in zip(labels, cases, strict=True):
        status = Text(case["status"], text.STATUS_STYLES.get(case["status"], "dim"))
        right = "{passed}/{checked}".format(**case["checks"]) if case["checks"] else ""
        setting = str([{**case["params"], "client": None}, case["hosts"], case["repeat"]])
        for timing in case["timings"]:
            name = label if timing["op"] == case["params"].get("op") else f"{timing['op']} {label}".strip()
            rivals[setting, timing["op"]].append([name, status, right, *_timing_cells(timing)])
        if not case["timings"]:
            rivals[setting, None].append([label, status, right])
    headers = ["case", "status", "right"]
    if timed := next((timing for case in cases for timing in case["timings"]), None):
        headers += ["median", f"{timed['work_unit'] or 'GB'}/s", "slowest", "host/dev"]
    return text.table(headers, itertools.chain(*rivals.values()), numeric=headers[2:])


def _timing_cells(timing: Row) -> list[str]:
    rate = timing["work_per_second" if timing["work_unit"] else "gb_per_second"]
    return [
        text.format_seconds(timing["median_seconds"]),
        f"{rate:.3g}" if rate < 100 else f"{rate:.0f}",
        text.format_seconds(timing["slowest_median_seconds"]),
        f"{timing['slowest_host']}/{timing['slowest_device']}",
    ]
