"""Sends SIGKILL to the driver of one run at random instants, and gives the same command again each time.

Usage: python scripts/campaigns/driver_kills.py [KILLS]. Most instants fall among short cases, where the
driver spends much of its time committing. The rest fall anywhere in start-up.
"""

import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import driving
import psutil
import pyarrow.parquet as pq

import xrt

TABLES = ("timings", "checks", "metrics")
CASES_A_KILL = 40
SAMPLES_A_CASE = 2 * 2 * 4  # Directions, runs and devices.
Finished = dict[str, dict[str, list[dict[str, Any]]]]


def finished_cases(out: Path) -> Finished:
    """All the rows of each. Reading also shows that no file is half written."""
    if not (out / "run.json").exists():
        return {}
    for part in out.glob("*/*.parquet"):
        pq.read_table(part)
    run = xrt.load_run(out)
    cases = {row["case_id"]: {"cases": [row]} for row in run.cases.to_pylist() if row["status"] != "pending"}
    for table in TABLES:
        for row in getattr(run, table).to_pylist():
            cases[row["case_id"]].setdefault(table, []).append(row)
    if any(len(rows["timings"]) != SAMPLES_A_CASE or len(rows) <= len(TABLES) for rows in cases.values()):
        sys.exit("a case is half written")
    return cases


def confirm_kept(before: Finished, after: Finished) -> None:
    if any(after.get(case) != rows for case, rows in before.items()):
        sys.exit("a finished case was lost or run again")


def kill_once(command: list[str], out: Path, in_start_up: bool) -> list[psutil.Process]:
    """Returns the processes that the driver had started."""
    stored = driving.stored_cases(out)
    with driving.start(*command) as driver:
        if not in_start_up:
            driving.wait_until(lambda: driving.stored_cases(out) > stored)
        time.sleep(random.uniform(0, 8 if in_start_up else 0.5))
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    if driver.returncode >= 0:
        sys.exit(f"the driver ended by itself, with {driver.returncode}")
    return family


def main(kills: int, out: Path) -> None:
    cases, finished, mid_commit = kills * CASES_A_KILL, Finished(), 0
    sizes = f"{{start: 1KiB, end: {cases}KiB, step: 1KiB}}"
    stages = f"stages={{host_device: {{size: {sizes}, runs: 2, warmup: 0}}}}"
    command = ["run", "smoke", stages, f"out={out}", "resume=true"]
    orphans = []
    for kill in range(kills):
        orphans += kill_once(command, out, in_start_up=kill % 4 == 0)
        confirm_kept(finished, finished := finished_cases(out))
        parts = len(list(out.glob("timings/case-*")))
        mid_commit += parts > len(finished) or any(out.glob(".draft-*"))
        print(f"kill {kill + 1}: {len(finished)} of {cases} cases are finished", flush=True)
    code, run = driving.start("resume", out).wait(), xrt.load_run(out)
    confirm_kept(finished, finished_cases(out))
    seen_by_others = all(pq.read_table(out / name).num_rows == getattr(run, name).num_rows for name in TABLES)
    if code or not driving.has_each_case_once(run, cases) or not seen_by_others:
        sys.exit(f"the run did not end with each case once: exit {code}")
    # Ray's agents take a minute to notice that their node is gone, so this is asked last.
    if psutil.wait_procs(orphans, driving.PATIENCE)[1]:
        sys.exit("a process outlived its driver")
    print(
        f"{kills} kills, {mid_commit} of them during a write: none of {cases} cases was lost, repeated or cut"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 20, Path(folder))
