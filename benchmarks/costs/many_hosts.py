"""The driver's own time and memory, with a real Ray and store, and hosts whose replies are generated."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import ray

import xrt
from costs.piped import as_pipeline
from costs.rows import plain, print_row, print_times
from xrt.harness.case import Case
from xrt.pod import rollcall
from xrt.pod.gathering import Report
from xrt.pod.machine import Room
from xrt.pod.pulse import Vitals
from xrt.results.tables import make_table, to_ipc
from xrt.runtime.startup import Backend, LocalDevice

COUNTS, ROUNDS, CASES, DEVICES, RUNS = (100, 1000), 3, 40, 4, 20
SHARED = {"op": "h2d", "clock": "host", "fabric": "RAM", "seconds": 0.01, "repeats": 1, "group_size": 1}
ANSWER = {"versions": rollcall.versions(), "flags": rollcall.flags({}), "pid": 1, "started": 0, "log": ""}
ANSWER["memory_bytes"] = 2**40
BEAT = Vitals().pulse([])


class Generated:
    """An actor's handle. Arguments are pickled, as Ray would, and replies go through Ray's store."""

    hosts = 0
    seconds = 0.0  # Spent on making replies, which is not the driver's work.

    def __init__(self, host: int, slices: int) -> None:
        self._host, self._devices = host, range(host * DEVICES, (host + 1) * DEVICES)
        self.call = SimpleNamespace(remote=self._call)
        beat = ray.put(BEAT)
        self.pulse = SimpleNamespace(remote=lambda: beat)
        samples = [
            {"device": at, "iteration": run, "start": 0} for at in self._devices for run in range(RUNS)
        ]
        self._tables = {
            "timings": make_table("timings", samples, **SHARED, bytes=2**20, host=host, attempt=1),
            "checks": make_table(
                "checks", [{"device": at} for at in self._devices], check="data", passed=True, host=host
            ),
            "metrics": make_table("metrics", [{"name": str(at), "value": 0} for at in range(20)], host=host),
        }

    def _call(self, method: str, *arguments: object) -> ray.ObjectRef:
        ray.cloudpickle.dumps([at for at in arguments if not isinstance(at, ray.ObjectRef)])
        began = time.perf_counter()
        reply = ray.put(self._reply(method, *arguments))
        Generated.seconds += time.perf_counter() - began
        return reply

    def _reply(self, method: str, *arguments: object) -> object:
        if method == "run_case":
            (case,) = (at for at in arguments if isinstance(at, Case))
            tables = {name: to_ipc(_of(case, rows)) for name, rows in self._tables.items()}
            return Report(tables, [], None, None, [], [], [], {}, None)
        devices = tuple(LocalDevice(at, "cpu", None) for at in self._devices)
        return {
            "roll_call": ANSWER,
            "mark_libtpu_logs": None,
            "free_endpoint": "",
            "join": Backend("cpu", self._host, devices, self.hosts * DEVICES),
            "take_roster": Room(None, {str(self._host): 2**40}, 1, None),
            "clock": time.time(),
            "memcpy_seconds": 1e-4,
            "leave": None,
        }[method]


def _of(case: Case, rows: pa.Table) -> pa.Table:
    for name, value in (("case_id", case.id), ("stage", case.stage)):
        rows = rows.set_column(
            rows.schema.get_field_index(name), name, pa.repeat(pa.scalar(value, pa.string()), len(rows))
        )
    return rows


def drive(hosts: int) -> dict[str, float]:
    found, Generated.hosts = {}, hosts

    def clock() -> float:
        return time.perf_counter() - Generated.seconds

    def actor_class(**_: object) -> object:
        def made(*arguments: int, **named: int) -> Generated:
            began = time.perf_counter()
            handle = Generated(*arguments, **named)
            Generated.seconds += time.perf_counter() - began
            return handle

        found["began"] = clock()
        return lambda _: SimpleNamespace(options=lambda **_: SimpleNamespace(remote=made))

    def pipeline(flow: xrt.Workflow) -> None:
        found["start"], seconds, resident = clock() - found.pop("began"), [], []
        for repeat in range(CASES):
            began = clock()
            flow.run("host_device", repeat=repeat)
            seconds.append(clock() - began)
            memory = psutil.Process().memory_info()
            resident.append(memory.rss - memory.shared)  # Ray's store holds the generated replies.
        found.update(case=float(np.median(seconds)), early=max(resident[: CASES // 4]), late=max(resident))

    with mock.patch("ray.remote", actor_class), mock.patch("ray.kill"):
        pod = {"hosts": hosts, "devices_per_host": DEVICES}
        as_pipeline(pipeline, {"pod": pod, "stages": {"host_device": {"size": "1MiB"}}})
    return found


def main() -> None:
    found = {hosts: [] for hosts in COUNTS}
    for hosts in COUNTS * ROUNDS:
        said = subprocess.check_output([sys.executable, "-m", "costs.many_hosts", str(hosts)])
        found[hosts].append(json.loads(said.splitlines()[-1]))
    few, many = ({name: np.array([at[name] for at in runs]) for name in runs[0]} for runs in found.values())
    growth = COUNTS[1] / COUNTS[0]
    print_times("The driver's start-up: 1,000 hosts, against 100", many["start"], few["start"], growth)
    print_times("The driver's time for a case: the same", many["case"], few["case"], growth)
    for measure, ours, theirs, most in (
        ("The driver's memory: the same", many["late"], few["late"], growth),
        (f"Its memory at 1,000 hosts: {CASES} cases, against {CASES // 4}", many["late"], many["early"], 1.1),
    ):
        sizes = (f"{np.median(at) / 2**20:.0f} MiB" for at in (ours, theirs))
        print_row(measure, *sizes, plain(float(np.median(ours / theirs))), most)


if __name__ == "__main__":
    print(json.dumps(drive(int(sys.argv[1])))) if sys.argv[1:] else main()
