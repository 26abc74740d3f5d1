"""The output of `xrt plan` and `xrt list`."""

import itertools
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from xrt.config.values import format_size
from xrt.report import text
from xrt.wording import plural


def print_plan(plan: Mapping[str, Any], console: Console) -> None:
    pod = plan["pod"]
    rows = []
    for stage, group in itertools.groupby(plan["cases"], key=lambda case: case["stage"]):
        cases = list(group)
        for label, case in zip(text.case_labels([case["params"] for case in cases]), cases, strict=True):
            memory = (format_size(case[f"{side}_memory_bytes"]) for side in ("device", "host"))
            rows.append([case["id"], stage, label, *memory])
    headers = ["id", "stage", "case", "per device", "per host"]
    console.print(text.table(headers, rows, numeric=headers[3:]))
    size = f"{plural(pod['hosts'], 'host')} of {plural(pod['devices_per_host'], 'device')}"
    console.print(f"\n{plural(len(rows), 'case')} on {size}.")
    if pod["assumed"]:
        console.print("That pod is assumed. Set pod.hosts, or pod.accelerator and pod.topology.")


def print_catalogue(catalogue: Mapping[str, Any], console: Console) -> None:
    console.print(text.table(["config", "what it does"], catalogue["configs"].items()))
    for name, kind in catalogue["kinds"].items():
        console.print(f"\nStage kind {name}: {kind['about']}", style="bold")
        rows = [
            [parameter, _default(item["default"]), item["about"]]
            for parameter, item in kind["parameters"].items()
        ]
        console.print(text.table(["parameter", "default", "meaning"], rows))
    console.print("\nEvery stage also takes `client`. A list or a range sweeps a parameter.\n")
    console.print(text.table(["spmd check", "what it shows"], catalogue["checks"].items()))


def _default(value: object) -> str:
    return "all" if isinstance(value, list) else "none" if value is None else str(value)
