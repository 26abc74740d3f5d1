"""What xrt spends outside its samples, each against its baseline. docs/performance.md explains the rows.

Usage: python benchmarks/pod_time.py [MEASURE ...]

Ray Train needs pandas, which slows every process that uses Arrow. So give it an environment of its own, with
`ray[train]` and jax, and set TRAINER_PYTHON to that one's Python.
"""

import os
import subprocess
import sys
from pathlib import Path

from xrt.pod.host_environment import ON_CPU

ON_A_POD = (
    *("release", "verification", "planning", "page_faults"),
    *("start_up", "cases", "sweep", "suite", "many_hosts", "closing_page", "acceptance"),
)
IN_ONE_HOST = ("transfers", "pairs", "clock", "best_transfer")


def main(chosen: list[str]) -> None:
    if strange := set(chosen) - {*ON_A_POD, *IN_ONE_HOST}:
        sys.exit(f"There is no {min(strange)}. Choose from {', '.join(ON_A_POD + IN_ONE_HOST)}.")
    print("| Measure | xrt | Baseline | Ratio | Target | |\n|---|---|---|---|---|---|", flush=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed xrt has its bytecode, as Ray and JAX do.
    folder = Path(__file__).resolve().parent
    for name in chosen or ON_A_POD + IN_ONE_HOST:
        # A process for each, since JAX's devices and malloc's settings are fixed at its start.
        variables = os.environ | (ON_CPU if name in IN_ONE_HOST else {})
        subprocess.run([sys.executable, "-m", f"costs.{name}"], cwd=folder, env=variables, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
