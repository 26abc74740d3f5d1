"""The peak memory of the summary and the page that end every run, for a generated run of 256 hosts."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from generated_run import generate

from costs.rows import plain, print_row

HOSTS, SAMPLES, GROWTH, ROUNDS = 256, 5, 4, 3
# VmHWM, because a child's ru_maxrss starts at its parent's peak.
CLOSE = """
import re, sys, xrt
from xrt.report import text
from xrt.report.page.document import write_page
from xrt.report.summary import print_summary
write_page(run := xrt.load_run(sys.argv[1]))
print_summary(run, text.console())
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


def peak_mib(run: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", CLOSE, run]).splitlines()[-1]) / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = [generate(Path(scratch, str(times)), HOSTS, SAMPLES, repeats=times) for times in (GROWTH, 1)]
        cases = [len(list(run.glob("cases/case-*"))) for run in runs]
        many, few = (statistics.median(peak_mib(run) for _ in range(ROUNDS)) for run in runs)
    measure = f"Peak memory of the summary and page, {HOSTS} hosts: {cases[0]} cases, against {cases[1]}"
    print_row(measure, f"{many:.0f} MiB", f"{few:.0f} MiB", plain(many / few), 1.1)


if __name__ == "__main__":
    main()
