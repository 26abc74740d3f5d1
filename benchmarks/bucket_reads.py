"""Times reading a run from a bucket whose every request takes 30 ms, against reading its files in turn.

Needs SeaweedFS, as tests/results/test_buckets.py does.
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from interleaved import interleave, ratio

from xrt.results import retries
from xrt.results.run import load_run
from xrt.results.store import RunStore
from xrt.results.tables import make_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import buckets

CASES, ROUNDS, DELAY = 100, 7, 0.03


def commit(store: RunStore, name: str) -> None:
    row = {"case_id": name, "stage": "s", "status": "passed"}
    store.commit(
        row, {table: make_table(table, [row]) for table in ("timings", "checks", "metrics", "events")}
    )


def read(uri: str, at_once: int) -> None:
    with mock.patch.object(retries, "_AT_ONCE", at_once):
        assert load_run(uri).timings.num_rows == CASES


def main() -> None:
    buckets.confine(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as folder, buckets.seaweedfs(Path(folder)) as (server, _):
        proxy = buckets.Proxy(server, DELAY)
        store = RunStore.create(uri := proxy.uri("runs/many"), config={}, versions={})
        proxy.requests.clear()
        began = time.perf_counter()
        for name in range(CASES):
            commit(store, str(name))
        taken = time.perf_counter() - began
        print(f"a commit: {len(proxy.requests) / CASES:g} requests, {taken / CASES:.2f} s")
        proxy.requests.clear()
        read(uri, retries._AT_ONCE)
        print(f"reading the timings of {CASES} cases: {len(proxy.requests)} requests")
        rivals = {"together": lambda: read(uri, retries._AT_ONCE), "in turn": lambda: read(uri, 1)}
        seconds = interleave(rivals, ROUNDS)
        print(", ".join(f"{name}: {np.median(each):.1f} s" for name, each in seconds.items()))
        print(f"times as fast: {ratio(seconds['in turn'], seconds['together'])[1]}")


if __name__ == "__main__":
    main()
