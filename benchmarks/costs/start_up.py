"""A whole process: two local hosts, and one verified all-reduce."""

import os
import sys
import tempfile
from pathlib import Path

from interleaved import interleave

from costs.processes import finish, run_xrt
from costs.rows import print_times

ROUNDS = 7
CONFIG = {
    "pod": {"hosts": 2, "devices_per_host": 2},
    "stages": {"collective": {"op": "all_reduce", "size": "1KiB", "runs": 1, "warmup": 0, "repeats": 1}},
}


def run_plain(python: str, way: str) -> None:
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks cloud metadata servers.
        quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        finish(python, Path(__file__).with_name("plain_all_reduce.py"), way, HOME=home, **quiet)


def main() -> None:
    rivals = {"xrt": lambda: run_xrt(CONFIG), "script": lambda: run_plain(sys.executable, "script")}
    if trainer := os.environ.get("TRAINER_PYTHON"):
        rivals["trainer"] = lambda: run_plain(trainer, "trainer")
    seconds = interleave(rivals, ROUNDS)
    print_times("Whole process, against a bare script", seconds["xrt"], seconds["script"], 1.25)
    if trainer:
        print_times("Whole process, against JaxTrainer", seconds["xrt"], seconds["trainer"], 0.55)
    else:
        print("| Whole process, against JaxTrainer | | | | | not measured: set TRAINER_PYTHON |")


if __name__ == "__main__":
    main()
