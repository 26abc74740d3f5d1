"""One-minute soaks of three local hosts: healthy ones, and ones with a device that is wrong now and then.

Usage: python scripts/campaigns/soaks.py healthy|corrupt [RUNS]
"""

import re
import statistics
import sys
import tempfile

import driving

import xrt

HOSTS, DEVICES_PER_HOST, RATE = 3, 2, 0.01


def soak(seed: int, device: int | None) -> tuple[bool, float, float]:
    """Whether the verdict was right, and the devices' share of the time soaked and of the whole case."""
    drill = [] if device is None else ["drill.kind=corrupt", f"drill.device={device}", f"drill.rate={RATE}"]
    with tempfile.TemporaryDirectory() as out:
        pod = f"pod.hosts={HOSTS}", f"seed={seed}", f"out={out}"
        code = driving.start("run", "smoke", "stages={soak: {duration: 60}}", *pod, *drill).wait()
        run = xrt.load_run(out)
        named = [(row["kind"], row["host"], row["device"]) for row in run.findings.to_pylist()]
        flips = sum(row["value"] for row in run.metrics.to_pylist() if row["name"] == "drill_flips")
        (case,) = run.cases.to_pylist()
    due = [] if device is None else [("corrupt_device", device // DEVICES_PER_HOST, device)]
    seconds, percent = map(int, re.findall(r"for (\d+)", case["ran"]))
    print(f"{flips:.0f} bits flipped; {case['reason']}. {case['ran']}", flush=True)
    return (named, code) == (due, len(due)), percent / 100, percent / 100 * seconds / case["wall_seconds"]


def main(is_corrupt: bool, runs: int) -> bool:
    devices = (seed % (HOSTS * DEVICES_PER_HOST) if is_corrupt else None for seed in range(runs))
    right, of_soak, of_case = zip(*map(soak, range(runs), devices), strict=True)
    print(f"{sum(right)} of {runs} verdicts were right")
    for what, shares in (("the time soaked", of_soak), ("the case, with its compiling", of_case)):
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        print(f"Device work was {statistics.median(shares):.0%} of {what} ({spread})")
    return all(right)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1] == "corrupt", int(sys.argv[2]) if len(sys.argv) > 2 else 20))
