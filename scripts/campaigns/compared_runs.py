"""Counts what `xrt ab` and `xrt compare` say of real runs on two local hosts, with and without a slowdown.

Usage: python scripts/campaigns/compared_runs.py FOLDER [BLOCKS]

Each of the 4 blocks has 5 runs for `compare` and 20 of `ab`, and takes about 20 minutes. Runs that FOLDER
already holds are used again. For `ab` the slowdowns are real. For `compare` they are planted in copies of the
stored samples.
"""

import itertools
import json
import shutil
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import driving
import pyarrow.compute as pc
import pyarrow.parquet as pq

import xrt
from xrt.analysis.comparison.verdict import compare, compare_sides

A_SIDE = 5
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
# A steady stage and a noisy one, each with what makes 1.5 times the work.
STAGES = {
    "matmul": ({"m": 512, "k": 512, "n": 512, "dtype": "float32", "repeats": 1}, "m=768"),
    "host_device": ({"size": "16MiB", "strategy": "simple"}, "size=24MiB"),
}
LIKE, MORE_WORK, ONE_HOST = "like with like", "1.5 times the work", "host 1 doubled"


def made(command: str, out: Path, config: dict, *arguments: str) -> xrt.Run:
    if not out.exists():
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            json.dump(config, file)
            file.flush()
            driving.start(command, file.name, f"out={out}", *arguments).wait()
    run = xrt.load_run(out)
    if not (run.conclusion if run.sides else run.passed):
        raise RuntimeError(f"{out} is {run.status}; remove it and start again")
    return run


def in_turns(folder: Path, stage: str, change: str, number: int, healthy: Sequence[dict]) -> dict:
    params, more_work = STAGES[stage]
    given = [f"stages.{stage}.{more_work}"] * (change == MORE_WORK)
    if change == ONE_HOST:
        delay = statistics.median(timing["base_seconds"] for found in healthy for timing in found["timings"])
        given = ["drill.kind=slow", "drill.host=1", f"drill.delay={delay}"]
    config = {"pod": {"hosts": 2, "devices_per_host": 1}, "stages": {stage: params}}
    out = folder / "ab" / f"{stage}-{change.replace(' ', '-')}-{number}"
    return compare_sides(made("ab", out, config, *(word for at in given for word in ("--b", at))))


def print_turns(stage: str, change: str, found: Sequence[dict]) -> None:
    def worst(one: dict) -> str:
        verdicts = {timing["verdict"] for timing in one["timings"]}
        return next(at for at in ("slower", "inconclusive", "faster", "same") if at in verdicts)

    named = Counter(
        str(sorted({at["host"] for timing in one["timings"] for at in timing["slow_hosts"]})) for one in found
    )
    rounds = [one["rounds"] for one in found]
    print(
        f"ab, {stage}, {change}: {dict(Counter(map(worst, found)))} of {len(found)}; "
        f"hosts named: {dict(named)}; "
        f"{min(rounds)} to {max(rounds)} rounds, median {statistics.median(rounds):g}",
        flush=True,
    )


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


def count(what: str, pairs: Iterable[tuple[Sequence[xrt.Run], Sequence[xrt.Run]]]) -> float:
    verdicts = Counter(compare(base, new)["verdict"] for base, new in pairs)
    print(f"compare, {what}: {dict(verdicts)} of {verdicts.total()}", flush=True)
    return verdicts["regression"] / verdicts.total()


def count_pairs(runs: Sequence[xrt.Run]) -> float:
    """Returns the highest share of false alarms."""
    one_a_side = [([base], [new]) for base, new in itertools.permutations(range(len(runs)), 2)]
    # Any five runs in a row, against any other five in a row.
    windows = [range(first, first + A_SIDE) for first in range(len(runs) - A_SIDE + 1)]
    five_a_side = [
        (base, new) for base, new in itertools.permutations(windows, 2) if not set(base) & set(new)
    ]
    one_case = [pc.field("case_id") == at for at in sorted(set(runs[0].timings["case_id"].to_pylist()))]
    plants = [
        ("like with like", 1, pc.scalar(True)),
        ("every case doubled", 2, pc.scalar(True)),
        ("host 1 doubled", 2, pc.field("host") == 1),
        ("one case ten times as long", 10, one_case[0]),
    ]
    false_alarms = []
    for name, factor, rows in plants:
        with tempfile.TemporaryDirectory() as scratch:
            copies = [slowed(run, Path(scratch, str(at)), factor, rows) for at, run in enumerate(runs)]
            for size, pairs in (("one run", one_a_side), ("five runs", five_a_side)):
                sides = (([runs[at] for at in base], [copies[at] for at in new]) for base, new in pairs)
                false_alarms.append(count(f"{size} a side, {name}", sides) * (factor == 1))
    return max(false_alarms)


def main(folder: Path, blocks: int) -> bool:
    runs, found = list[xrt.Run](), defaultdict[tuple[str, str], list[dict]](list)
    order = itertools.cycle(itertools.product((LIKE, MORE_WORK, LIKE, ONE_HOST), STAGES))
    for _ in range(blocks):
        runs += [made("run", folder / "mixed" / f"run-{len(runs) + at}", MIXED) for at in range(A_SIDE)]
        for change, stage in itertools.islice(order, 4 * A_SIDE):
            own = found[stage, change]
            own.append(in_turns(folder, stage, change, len(own), found[stage, LIKE]))
    for (stage, change), own in sorted(found.items()):
        print_turns(stage, change, own)
    alarms = [one["verdict"] == "regression" for stage in STAGES for one in found[stage, LIKE]]
    return count_pairs(runs) <= 0.01 and statistics.mean(alarms) <= 1 / 40


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 4))
