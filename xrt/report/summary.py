"""A run in the terminal and as JSON: the verdict, the findings, then a table for each stage."""

import json
from collections import Counter, defaultdict
from typing import Any

from rich.console import Console
from rich.text import Text

from xrt.analysis.scaling import scaling_points, size_fits
from xrt.analysis.summary import remarks, summarize_checks, summarize_timings
from xrt.report import stage_tables, text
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
            params=json.loads(case["params"]),
            base_params=case["base_params"] and json.loads(case["base_params"]),
            timings=timings[key],
            checks=checks.get(key),
            remarks=said[key],
        )
    counts = defaultdict(set)
    for case in cases:
        counts[case["stage"]].add(case["hosts"])
    swept = [case for case in cases if case["scaling"] or len(counts[case["stage"]]) > 1]
    return {
        **outcome(run),
        "pod": run.pod,
        "devices": run.devices.num_rows,
        "findings": run.findings.to_pylist(),
        "cases": cases,
        "scaling": scaling_points(swept),
        "fits": size_fits(swept),
        "ceilings": run.ceilings,
    }


def print_summary(run: Run, console: Console) -> None:
    summary = summarize(run)
    console.print(_verdict(summary), soft_wrap=True)
    if run.platform == "cpu":
        console.print("These hosts ran on CPU: the timings say nothing about TPU hardware.")
        if any(timing["share_of_ceiling"] for case in summary["cases"] for timing in case["timings"]):
            console.print("`peak` is the share of one thread's memcpy.")
    _print_findings(summary["findings"], console)
    stages = defaultdict(list)
    for case in summary["cases"]:
        stages[case["stage"]].append(case)
    for stage, cases in stages.items():
        _print_stage(stage, cases, summary, console)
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
    kinds_detailed, distinct = set(), defaultdict(list)
    for finding in {(at["stage"], at["message"]): at for at in findings}.values():  # Both clients may say it.
        distinct[finding["stage"]].append(finding)
    share = max(1, _FINDINGS_SHOWN // max(1, len(distinct)))  # No stage's findings crowd out another's.
    chosen = [finding for own in distinct.values() for finding in own[:share]]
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


def _print_stage(stage: str, cases: list[Row], summary: Row, console: Console) -> None:
    points, fits = ([row for row in summary[name] if row["stage"] == stage] for name in ("scaling", "fits"))
    sized = points if cases[0]["kind"] != "function" else []  # A target chooses its own load.
    modes = dict.fromkeys(f"{point['scaling']} scaling" for point in sized if point["scaling"])
    about = ", ".join(filter(None, [stage_tables.shared_op(cases), *modes]))
    console.print()
    console.print(f"{stage} ({about})" if about else stage, style="bold")
    if all(case["status"] == "pending" for case in cases):
        console.print(f"{plural(len(cases), 'case')} not run")
        return
    if passes := stage_tables.plain_passes(cases):
        console.print(stage_tables.passes_line(passes))
    shown = {row["case_id"] for row in (*points, *passes)}
    labels = zip(stage_tables.labels_of(cases), cases, strict=True)
    rest = [(label, case) for label, case in labels if case["case_id"] not in shown]
    tables = [stage_tables.scaling_table(points)] if points else []
    tables += [stage_tables.case_table(rest)] if rest else []
    tables += [stage_tables.fit_table(fits)] if fits else []
    for position, table in enumerate(tables):
        console.line(int(bool(position or passes)))
        console.print(table)
    for note in stage_tables.notes(cases):
        console.print(note, soft_wrap=True)
