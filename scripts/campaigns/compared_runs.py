"""Repeats real runs on local hosts, and counts what `xrt compare` says of every ordered pair of them.

Usage: python scripts/campaigns/compared_runs.py FOLDER [RUNS]

Runs that FOLDER already holds are used again. A slowdown is planted in copies of the stored samples, and for
real by the `slow` drill, whose delay is the length of a healthy sample.
"""

import itertools
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import driving
import pyarrow.compute as pc
import pyarrow.parquet as pq

import xrt
from xrt.analysis.comparison import compare, is_slower

THRESHOLD = 0.05
MIXED = {
    "stages": {
        "host_device": {"size": ["1MiB", "4MiB"]},
        "memory": {"op": ["copy", "triad"], "size": "4MiB", "repeats": 4},
        "matmul": {"m": [256, 512], "k": 512, "n": 512, "dtype": "float32", "repeats": 2},
        "collective": {"op": ["all_reduce", "all_gather"], "size": "256KiB", "repeats": 1},
        "link": {"size": "1MiB", "repeats": 1},
        "spmd": {"check": "psum"},
    }
}
# Equal work in every case, on one host, so that one delay doubles them all.
SHAPES = [*itertools.permutations((512, 1024, 2048)), (1024, 1024, 1024), (512, 512, 4096)]
EVEN = {
    "pod": {"hosts": 1, "devices_per_host": 1},
    "stages": {
        f"product{at}": {"kind": "matmul", "m": m, "k": k, "n": n, "dtype": "float32", "repeats": 1}
        for at, (m, k, n) in enumerate(SHAPES)
    },
}


def made(out: Path, config: dict, *overrides: str) -> xrt.Run:
    if not out.exists():
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            json.dump(config, file)
            file.flush()
            driving.start("run", file.name, f"out={out}", *overrides).wait()
    run = xrt.load_run(out)
    if not run.passed:
        raise RuntimeError(f"{out} is {run.status}; remove it and start again")
    return run


def slowed(run: xrt.Run, out: Path, factor: float, rows: pc.Expression) -> xrt.Run:
    shutil.copytree(run.out, out)
    for part in out.glob("timings/case-*"):
        table = pq.read_table(part)
        chosen = table.filter(rows)
        column = table.schema.get_field_index("seconds")
        chosen = chosen.set_column(column, "seconds", pc.multiply(chosen["seconds"], factor))
        with pq.ParquetWriter(part, table.schema) as writer:
            writer.write_table(chosen)
            writer.write_table(table.filter(~rows))
    return xrt.load_run(out)


def count(what: str, pairs: Iterable[tuple[xrt.Run, xrt.Run]]) -> int:
    found = [compare(base, new, THRESHOLD) for base, new in pairs]
    called = sum(each["verdict"] == "regression" for each in found)
    named = sum(any(map(is_slower, each["timings"])) for each in found)
    overall = statistics.median(each["overall"]["ratio"] for each in found)
    largest = max(timing["ratio"] for each in found for timing in each["timings"])
    print(
        f"{what}: a regression in {called} of {len(found)} pairs, and a case named in {named}. "
        f"Median overall ratio {overall:.2f}, largest of a case {largest:.2f}",
        flush=True,
    )
    return called


def main(folder: Path, runs: int) -> bool:
    mixed = [made(folder / f"mixed-{at}", MIXED) for at in range(runs)]
    even, drilled = [], []
    for at in range(runs // 2):
        even.append(made(folder / f"even-{at}", EVEN))
        delay = statistics.median(second for run in even for second in run.timings["seconds"].to_pylist())
        drilled.append(made(folder / f"drilled-{at}", EVEN, "drill.kind=slow", f"drill.delay={delay}"))

    false_alarms = count("Mixed, like with like", itertools.permutations(mixed, 2))
    ids = sorted(set(mixed[0].timings["case_id"].to_pylist()))
    one_case = [pc.field("case_id") == case_id for case_id in ids]
    plants = [
        ("every case", 2, [pc.scalar(True)]),
        ("one case", 2, one_case),
        ("one case", 4, one_case),
        ("one host", 2, [pc.field("host") == 1]),
    ]
    for name, factor, choices in plants:
        with tempfile.TemporaryDirectory() as scratch:
            copies = [
                slowed(run, Path(scratch, str(at)), factor, rows)
                for at, (run, rows) in enumerate(zip(mixed, itertools.cycle(choices)))
            ]
            pairs = ((mixed[base], copies[new]) for base, new in itertools.permutations(range(runs), 2))
            count(f"Mixed, {factor} times as long in {name}", pairs)
            count("  and against the run that was copied", zip(mixed, copies, strict=True))
    false_alarms += count("Even, like with like", itertools.permutations(even, 2))
    count("Even, doubled by the drill", itertools.product(even, drilled))
    return not false_alarms


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 20))
