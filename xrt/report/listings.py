"""The output of `xrt plan` and `xrt list`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from xrt.config.values import format_size
from xrt.report import text
from xrt.report.stage_tables import by_stage
from xrt.wording import plural


def print_plan(plan: Mapping[str, Any], console: Console) -> None:
    pod = plan["pod"]
    is_compiled = any("compiled" in case for case in plan["cases"])
    is_lowered = any("lowered" in case for case in plan["cases"])
    rows: list[list[str]] = []
    notes: list[str] = []
    for stage, cases in by_stage(plan["cases"]).items():
        labels = text.labels_of(cases)
        remarks: defaultdict[str, list[str]] = defaultdict(list)
        for label, case in zip(labels, cases, strict=True):
            device, host = (format_size(case[f"{side}_memory_bytes"]) for side in ("device", "host"))
            if is_compiled:
                rows.append([stage, label, device, *_compiled_cells(case)])
            else:
                rows.append([case["id"], stage, label, device, host])
            rows[-1] += [_lowered_cell(case)] if is_lowered else []
            for remark in _remarks(case):
                remarks[remark].append(label)
        notes += text.grouped_notes(stage, remarks)
    headers = ["id", "stage", "case", "per device", "per host"]
    headers = ["stage", "case", "estimate", "compiled", "outcome"] if is_compiled else headers
    numeric = ["per device", "per host", "estimate", "compiled", "lowered"]
    console.print(text.table(headers + ["lowered"] * is_lowered, rows, numeric=numeric))
    notes += plan["notes"]
    console.line(min(len(notes), 1))
    for note in notes:
        console.print(note, soft_wrap=True)
    size = f"{plural(pod['hosts'], 'host')} of {plural(pod['devices_per_host'], 'device')}"
    console.print(f"\n{plural(len(rows), 'case')} on {size}.")
    if is_lowered:
        programs = plural(sum(case["lowered"] or 0 for case in plan["cases"]), "program")
        failed = sum(bool(case["lowering_error"]) for case in plan["cases"])
        console.print(
            f"Lowered {programs} for the TPU" + f", and {plural(failed, 'case')} failed" * bool(failed) + "."
        )
    if is_lowered and not is_compiled:
        console.print(
            "None was compiled or run, and the TPU compiler can still reject a program that lowers."
        )
    if is_compiled:
        console.print("Memory is for one device. The programs were compiled, and none was run.")
    if pod["assumed"]:
        console.print(
            "That pod size is assumed. To choose one, set pod.hosts, or pod.accelerator and pod.topology."
        )


def _lowered_cell(case: Mapping[str, Any]) -> str:
    if case["lowering_error"]:
        return "failed"
    return "not listed" if case["lowered"] is None else str(case["lowered"])


def _compiled_cells(case: Mapping[str, Any]) -> list[str]:
    compiled = case.get("compiled")
    if compiled is None:
        return ["", "skipped"]
    memory, status = compiled["device_memory_bytes"], compiled["status"].replace("_", " ")
    if status == "compiled":
        status = "skipped" if case["skip"] else "rewritten" if compiled["detail"] else "fits"
    return [format_size(memory) if memory else "", status]


def _remarks(case: Mapping[str, Any]) -> list[str]:
    detail = case.get("compiled", {}).get("detail")
    return [
        *([f"a run would skip it; {case['skip']}"] if case["skip"] else []),
        *([f"it needs a pod with {case['needs']}, so `xrt run` rejects it here"] if case["needs"] else []),
        *filter(None, [case.get("lowering_error"), detail]),
    ]


def print_catalogue(catalogue: Mapping[str, Any], console: Console) -> None:
    for what, described in catalogue["shipped"].items():
        console.print(text.table([what, "what it does"], described.items()), "")
    for name, kind in catalogue["kinds"].items():
        console.print(f"Stage kind {name}: {kind['about']}", style="bold")
        rows = [[at, _default(default), about] for at, (default, about) in kind["parameters"].items()]
        console.print(text.table(["parameter", "default", "meaning"], rows), "")
        if kind["appendix"]:
            console.print(text.table(kind["appendix"][0], kind["appendix"][1:]), "")
    console.print("Every stage also takes `client`. A list or a range sweeps a parameter.")


def _default(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else "none" if value is None else str(value)
