"""What judging a small function costs, against another checkout of xrt.

Usage: python benchmarks/judging.py CHECKOUT [ROUNDS]

Each round is one `xrt run` of both, on two hosts. A case's time covers its reference, its noise, compiling,
the comparison and 20 timed runs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from interleaved import collect, ratio

import xrt

ROOT = Path(__file__).resolve().parents[1]
TARGETS = [
    "xrt.examples.mlp:build",
    *(f"known_verdicts:right_{name}" for name in ("gram", "masked", "bf16_gradients", "adam_f32")),
]


def main(other: Path, rounds: int) -> None:
    cases: defaultdict[tuple[Path, str], list[float]] = defaultdict(list)

    def run(checkout: Path) -> float:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(ROOT / "tests" / "known_verdicts.py", folder)
            stages = f"stages={{function: {{target: {TARGETS}}}}}"
            command = [sys.executable, "-m", "xrt", "run", "smoke", "pod.hosts=2", stages, "out=out"]
            began = time.perf_counter()
            subprocess.run(
                command, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True
            )
            seconds = time.perf_counter() - began
            for target, case in zip(TARGETS, xrt.load_run(f"{folder}/out").cases.to_pylist(), strict=True):
                cases[checkout, target].append(case["wall_seconds"])
        return seconds

    whole = collect({at: lambda at=at: run(at) for at in (ROOT, other)}, rounds, warm_up=False)
    rows = {target: [np.array(cases[at, target]) for at in (ROOT, other)] for target in TARGETS}
    for name, (ours, theirs) in {**rows, "the whole command": [whole[ROOT], whole[other]]}.items():
        print(f"{name}: {np.median(ours):.2f} s against {np.median(theirs):.2f} s, {ratio(ours, theirs)[1]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 7)
