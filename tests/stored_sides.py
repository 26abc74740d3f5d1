"""Runs with given times, stored without a pod, for the tests of comparisons."""

import json

import stored_runs

from xrt.config.load import load_config
from xrt.config.sides import SideConfig
from xrt.orchestrator.resumption import description
from xrt.results.store import RunStore
from xrt.results.tables import make_table

TRAITS = stored_runs.traits()


def case(size=1, ms=10, *, runs=8, checks=(), slow_host=None, timing=None, tables=None, **row):
    """On four hosts of one device each. `ms` is one time, or one for each host."""
    row = {"stage": "copy", "case_id": f"id{size}", "kind": "memory", "hosts": 4, "repeat": 0} | row
    each = ms if isinstance(ms, list) else [ms * (1 + (host == slow_host)) for host in range(4)]
    samples = [
        {"host": host, "device": host, "iteration": at, "seconds": own / 1000, "start": at}
        | {"op": "h2d", "clock": "host", "bytes": size * 1024, "group_size": 1}
        | (timing or {})
        for host, own in enumerate(each)
        for at in range(runs)
    ]
    checked = [{"check": name, "passed": passed, "host": 1, "device": 1} for name, passed in checks]
    row = {"status": "passed", "params": json.dumps({"size": size * 1024}), "traits": TRAITS} | row
    return row, {"timings": samples, "checks": checked} | (tables or {})


def store(folder, *cases, status="passed", hosts=(), devices=(), findings=(), **manifest):
    manifest = {"config": {}, "versions": {}, "platform": "tpu"} | manifest
    manifest["pod"] = {"kind": "slice", "hosts": 4, "slices": 1} | manifest.get("pod", {})
    with RunStore.create(str(folder), **manifest) as run:
        run.plan(row for row, _ in cases)
        for name, rows in {"hosts": hosts, "devices": devices, "findings": findings}.items():
            run.append(name, rows)
        for row, tables in cases:
            key = {"stage": row["stage"], "case_id": row["case_id"], "attempt": 1}
            if row["status"] != "pending":
                run.commit(row, {name: make_table(name, tables[name], **key) for name in tables})
        run.finish(status)
    return run.location


def store_rounds(folder, rounds, a, b, given=("pod.env.X=1",), **manifest):
    """A run of `xrt ab`. `a` and `b` take a round's number, and give the cases of that turn."""
    cases = [
        (row | {"side": side, "round": at, "case_id": f"{row['case_id']}{side}{at}"}, tables)
        for at in range(1, rounds + 1)
        for side, turn in (("a", a), ("b", b))
        for row, tables in turn(at)
    ]
    config = load_config("smoke")
    described = description(config, {"a": SideConfig([], config), "b": SideConfig(given, config)})
    return store(folder, *cases, **{"conclusion": "over"} | described | manifest)
