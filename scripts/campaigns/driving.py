"""What the campaigns share: starting xrt as a user would, and waiting on what it has stored."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import xrt

XRT = [sys.executable, "-m", "xrt"]
PATIENCE = 600


def start(*arguments: object) -> subprocess.Popen[str]:
    command = [*XRT, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True)


def wait_until(condition: Callable[[], object]) -> None:
    give_up = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError(f"waited for {PATIENCE} s")
        time.sleep(0.01)


def stored_cases(out: Path) -> int:
    return len(list(out.glob("cases/case-*")))


def verdicts(run: xrt.Run) -> list[tuple[str, int | None]]:
    return [(row["kind"], row["host"]) for row in run.findings.to_pylist()]


def has_each_case_once(run: xrt.Run, cases: int) -> bool:
    rows = run.cases.to_pylist()
    samples = run.timings.select(["stage", "case_id", "op", "device", "iteration"]).to_pylist()
    return (
        [row["status"] for row in rows] == ["passed"] * cases
        and len({(row["stage"], row["case_id"]) for row in rows}) == cases
        and len({tuple(sample.values()) for sample in samples}) == len(samples)
    )
