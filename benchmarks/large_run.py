"""What reading a run of 256 hosts and 10 million samples costs. Each command is a whole process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from generated_run import Generator, generate

ROUNDS = 5
# The least that a reader can do, and so the yardstick on a noisy machine.
PLAIN_READ = "import sys, pyarrow.parquet as pq; pq.read_table(sys.argv[1] + '/timings')"


def sweeps(folder: Path) -> None:
    generate(folder, hosts=256, runs=46, link_runs=10)


def one_case(folder: Path) -> None:
    """Every ordered pair of 1,024 devices."""
    generator = Generator(folder, hosts=256)
    generator.links(runs=10, step=1)
    generator.finish()


def cost(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak GiB."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - began, usage.ru_maxrss / 2**20


def main() -> None:
    for make in (sweeps, one_case):
        with tempfile.TemporaryDirectory() as scratch:
            run, costs = Path(scratch, "run"), defaultdict(list)
            with ProcessPoolExecutor(1) as apart:  # A child would report this process's peak as its own.
                apart.submit(make, run).result()
            for _ in range(ROUNDS):
                costs["read"].append(cost("-c", PLAIN_READ, run))
                for command in ("show", "report"):
                    costs[command].append(cost("-m", "xrt", command, run))
            print(f"{make.__name__}: the page is {(run / 'report.html').stat().st_size / 1e6:.1f} MB")
            for name, taken in costs.items():
                seconds, peaks = zip(*taken, strict=True)
                ratio = statistics.median(
                    own / read for own, (read, _) in zip(seconds, costs["read"], strict=True)
                )
                print(
                    f"  {name:7}{statistics.median(seconds):5.1f} s (at most {max(seconds):.1f}), "
                    f"{max(peaks):.2f} GiB, {ratio:.2f} times a plain read"
                )


if __name__ == "__main__":
    main()
