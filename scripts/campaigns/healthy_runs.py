"""Runs `xrt run accept` on four healthy local hosts, many times. None may be accused.

Usage: python scripts/campaigns/healthy_runs.py [RUNS]
"""

import sys
import tempfile
import time

import driving

import xrt


def main(runs: int) -> bool:
    accepted = 0
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as out:
            began = time.monotonic()
            code = driving.start("run", "accept", "pod.hosts=4", f"out={out}").wait()
            run = xrt.load_run(out)
            again = [row["stage"] for row in run.cases.to_pylist() if row["repeat"]]
            accepted += code == 0 and not run.findings.num_rows
            print(f"{time.monotonic() - began:.0f} s, measured again: {again}. {run.conclusion}", flush=True)
    print(f"{accepted} of {runs} runs accused nobody")
    return accepted == runs


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 10))
