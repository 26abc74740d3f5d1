"""Kills and stops each of three local hosts from outside, mid-collective, and times the verdict.

Usage: python scripts/campaigns/blame_delays.py [ROUNDS]
"""

import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import driving

import xrt

HOSTS = 3
STAGES = "stages={collective: {size: [1KiB, 2KiB, 4KiB, 8KiB], runs: 200}}"
# The finding that is due, and within how many seconds.
EXPECTED = {signal.SIGKILL: ("lost_host", 5), signal.SIGSTOP: ("hung_host", 20)}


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
    return float(next(row["time"] for row in run.events.to_pylist() if row["name"] == kind) - struck)


def main(rounds: int) -> bool:
    in_time = True
    for number, (kind, limit) in EXPECTED.items():
        delays = []
        for _, host in itertools.product(range(rounds), range(HOSTS)):
            with tempfile.TemporaryDirectory() as out:
                delays.append(strike(number, host, Path(out)))
        spread = f"{min(delays):.1f} to {max(delays):.1f} s, median {statistics.median(delays):.1f}"
        print(f"{number.name}: {len(delays)} times {kind} on the right host, after {spread}", flush=True)
        in_time &= max(delays) < limit
    return in_time


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 2))
