"""Plants each kind of fault on CPU hosts, and times the verdict: real signals, drills and replayed logs.

Usage: python scripts/campaigns/blame_delays.py [ROUNDS]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import driving
import psutil

import xrt
from xrt.config.hardware import SliceShape
from xrt.pod.sim import simulate

T = TypeVar("T")
Verdict = tuple[str, int | None]
HOSTS = 3
STAGES = "stages={collective: {size: [1KiB, 2KiB, 4KiB, 8KiB], runs: 40}}"
# A host outlives its raylet for a moment, in which a short run would end.
UNTIL_STRUCK = "stages={first: {kind: collective, size: 1KiB}, collective: {size: 1KiB, runs: 1000000}}"
# The finding that is due, and within how many seconds.
EXPECTED = {signal.SIGKILL: ("lost_host", 5), signal.SIGSTOP: ("hung_host", 20)}
DRILLS: dict[str, Verdict] = {"raise": ("crashed_host", 1), "stall": ("hung_host", 1)}
SCENES: dict[str, Verdict] = {
    "missed": ("lost_host", 2),
    "halted": ("crashed_host", 1),
    "unexplained": ("crashed_gang", None),
    "checker": ("corrupt_device", 2),
}
WORKERS = "pod-ax.headless,pod-ay.headless,pod-az.headless"


def strike(number: signal.Signals, host: int, out: Path) -> float:
    """Returns the seconds from the signal to the stored verdict."""
    with driving.start("run", "smoke", f"pod.hosts={HOSTS}", STAGES, f"out={out}") as driver:
        driving.wait_until(lambda: driving.stored_cases(out))
        pid = xrt.load_run(out).hosts["pid"][host].as_py()
        time.sleep(random.random())
        struck = time.time()
        os.kill(pid, number)
    run, kind = xrt.load_run(out), EXPECTED[number][0]
    if driver.returncode or driving.verdicts(run) != [(kind, host)] or not driving.has_each_case_once(run, 4):
        sys.exit(f"{number.name} on host {host}: exit {driver.returncode}, {driving.verdicts(run)}")
    return verdict_time(run, kind) - struck


def verdict_time(run: xrt.Run, kind: str) -> float:
    return float(next(row["time"] for row in run.events.to_pylist() if row["name"] == kind))


def planted(name: str, folder: Path) -> float:
    """A drill, or one of the tests' scenes of libtpu's logs."""
    out, verdict = folder / "run", (DRILLS | SCENES)[name]
    if name in DRILLS:
        given = [STAGES, f"drill.kind={name}", "drill.host=1"]
    else:
        given = [f"stages={{replay: {{kind: 'replayed_logs:Replay', scene: {name}}}}}"]
    (folder / "logs").mkdir()
    with mock.patch.dict(os.environ, TPU_LOG_DIR=str(folder / "logs"), TPU_WORKER_HOSTNAMES=WORKERS):
        driving.start("run", "smoke", f"pod.hosts={HOSTS}", *given, f"out={out}").wait()
    if driving.verdicts(run := xrt.load_run(out)) != [verdict]:
        sys.exit(f"{name}: {driving.verdicts(run)}")
    struck = verdict_time(run, "drill") if name in DRILLS else (folder / f"{name}-0").stat().st_mtime
    return verdict_time(run, verdict[0]) - struck


def lose_a_node(out: Path) -> tuple[float, float]:
    """Kills a raylet of a simulated slice. Its replacement lacks a chip, which is timed from its start."""
    with simulate(SliceShape("v6e", "2x4", 4)) as sim, mock.patch.dict(os.environ, sim.variables):
        with driving.start("run", "smoke", "pod.platform=cpu", UNTIL_STRUCK, f"out={out}"):
            driving.wait_until(lambda: driving.stored_cases(out))
            struck = time.time()
            os.kill(psutil.Process(xrt.load_run(out).hosts["pid"][1].as_py()).ppid(), signal.SIGKILL)
            driving.wait_until(lambda: xrt.load_run(out).findings.num_rows)
            joined = time.time()
            sim.start_host(0, 1, chips=3)
        if driving.verdicts(run := xrt.load_run(out)) != [("lost_host", 1), ("mismatch", 1)]:
            sys.exit(f"a killed raylet: {driving.verdicts(run)}")
    return verdict_time(run, "lost_host") - struck, verdict_time(run, "mismatch") - joined


def each(function: Callable[..., T], settings: Iterable[tuple[Any, ...]]) -> list[T]:
    results = []
    for setting in settings:
        with tempfile.TemporaryDirectory() as folder:
            results.append(function(*setting, Path(folder)))
    return results


def tell(what: str, delays: Sequence[float]) -> None:
    print(f"{what}: right {len(delays)} times, after {min(delays):.1f} to {max(delays):.1f} s", flush=True)


def main(rounds: int) -> bool:
    in_time = True
    for number, (_, limit) in EXPECTED.items():
        tell(number.name, delays := each(strike, [(number, host) for host in range(HOSTS)] * rounds))
        in_time &= max(delays) < limit
    os.chdir(Path(__file__).parents[2] / "tests")
    for name in DRILLS | SCENES:
        tell(name, each(planted, [(name,)] * rounds))
    lost, short = zip(*each(lose_a_node, [()] * rounds), strict=True)
    tell("a killed raylet", lost)
    tell("3 of 4 chips", short)
    return in_time


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 2))
