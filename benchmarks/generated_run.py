"""Stores a run of made-up samples, as large as a real pod's. Nothing in it was measured.

Host 37, or the last if there are fewer, is slow. The link from the last host to host 1 is slow too.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from xrt.results.store import RunStore
from xrt.results.tables import SCHEMAS, make_table

PER_HOST = 4
BEGAN = 1.8e9
_SIZES = [2**power for power in range(12, 32, 2)]
_STRATEGIES = ("simple", "pipelined", "pinned", "chunked")
_TRAITS = {
    "units": {"size": "bytes"},
    "labels": {"op": "heading", "size": "always", "strategy": "value", "client": "value"},
    "load": ["size"],
}
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all")


def slow_host(hosts: int) -> int:
    return min(37, hosts - 1)


def clock_offset(host: int | np.ndarray) -> float | np.ndarray:
    return (host % 5 - 2) * 60.0


class Generator:
    def __init__(self, folder: Path, hosts: int) -> None:
        self._hosts, self._now, self._random = hosts, BEGAN, np.random.default_rng(0)
        self.repeat = 0  # Stored with each case from here on.
        versions = {"xrt": "generated"}
        self._store = store = RunStore.create(str(folder), config={"generated": True}, versions=versions)
        store.describe(platform="generated", pod={"kind": "nodes", "hosts": hosts, "slices": 1})
        facts = {"versions": json.dumps(versions), "flags": "{}", "slice": 0, "clock_error_seconds": 0.001}
        rows = [{"hostname": f"w-{at}", "clock_offset_seconds": clock_offset(at)} for at in range(hosts)]
        store.append("hosts", (facts | row | {"host": at} for at, row in enumerate(rows)))
        store.append("devices", (self._place(at) | {"kind": "made up"} for at in range(hosts * PER_HOST)))

    def sweeps(self, runs: int) -> None:
        devices = np.arange(self._hosts * PER_HOST)
        for client in ("pjrt", "ifrt"):
            for strategy, size in ((name, size) for name in _STRATEGIES for size in _SIZES):
                parts = [self._samples(op, "PCIe", size, 32e9, devices, runs) for op in ("h2d", "d2h")]
                self._commit("host_device", {"size": size, "strategy": strategy, "client": client}, parts)
        for hosts in sorted({max(1, self._hosts // share) for share in (1, 4, 16, 64)}):
            for op, size in ((op, size) for op in _COLLECTIVES for size in _SIZES):
                part = self._samples(op, "ICI", size, 90e9, devices[: hosts * PER_HOST], runs)
                self._commit("collective", {"op": op, "size": size, "client": "pjrt"}, [part], hosts)

    def transfer(self, size: int, runs: int) -> None:
        """One case, with one op."""
        part = self._samples("h2d", "PCIe", size, 32e9, np.arange(self._hosts * PER_HOST), runs)
        self._commit("host_device", {"size": size, "client": "pjrt"}, [part])

    def links(self, runs: int, step: int = PER_HOST) -> None:
        """All ordered pairs of hosts, or of devices if `step` is 1."""
        ends = np.arange(0, self._hosts * PER_HOST, step)
        peers, devices = (ends[at] for at in np.nonzero(~np.eye(len(ends), dtype=bool)))
        part = self._samples("receive", "ICI", 2**22, 90e9, devices, runs, peers)
        self._commit("link", {"size": 2**22, "pairs": "all", "client": "pjrt"}, [part])

    def finish(self) -> None:
        host = slow_host(self._hosts)
        self._store.append(
            "findings", [{"kind": "slow_host", "host": host, "message": f"host {host} is slow"}]
        )
        self._store.finish("failed")
        self._store.close()

    def _samples(
        self,
        op: str,
        fabric: str,
        size: int,
        rate: float,
        devices: np.ndarray,
        runs: int,
        peers: np.ndarray | None = None,
    ) -> dict[str, object]:
        device, iteration = np.tile(devices, runs), np.repeat(np.arange(runs), len(devices))
        host, together = device // PER_HOST, op in _COLLECTIVES
        seconds = (2e-5 + 1.3 * size / rate) * self._random.lognormal(0, 0.04, len(device))
        seconds *= 1 + np.log2(len(devices)) / 10 if together else 1 + (host == slow_host(self._hosts))
        ends = {}
        if peers is not None:
            ends = {"peer": np.tile(peers, runs), "peer_host": np.tile(peers // PER_HOST, runs), "hops": 1}
            seconds *= 1 + 2 * ((host == 1) & (ends["peer_host"] == self._hosts - 1))
        period = 0.002 + seconds.max()
        start = self._now + iteration * period + clock_offset(host)
        self._now += runs * period
        return {
            **{"op": op, "fabric": fabric, "bytes": size, "ideal_seconds": size / rate, "clock": "host"},
            **{"host": host, "device": device, "iteration": iteration, "start": start, "seconds": seconds},
            **{"repeats": 1, "group_size": len(devices) if together else 1, **ends},
            "collective": together,
            "bus_factor": (1 + (op == "all_reduce")) * (1 - 1 / len(devices)) if together else None,
        }

    def _commit(self, kind: str, params: dict, parts: list[dict], hosts: int | None = None) -> None:
        store, hosts = self._store, hosts or self._hosts
        shared = {"case_id": f"{len(store.cases):016x}", "stage": kind, "hosts": hosts, "attempt": 1}
        began = min((part["start"] - clock_offset(part["host"])).min() for part in parts) - 0.2
        checked = map(self._place, range(hosts * PER_HOST))
        tables = {
            "timings": pa.concat_tables(_timings(shared | part) for part in parts),
            "checks": make_table("checks", checked, **shared, check="data", passed=True, max_error=0),
            "events": make_table(
                "events", [{"time": began, "seconds": self._now - began, "name": "case"}], **shared
            ),
        }
        about = {"kind": kind, "repeat": self.repeat, "params": json.dumps(params), "status": "passed"}
        about["traits"] = json.dumps(_TRAITS)
        store.commit(shared | about | {"wall_seconds": self._now - began}, tables)
        self._now += 0.25

    @staticmethod
    def _place(device: int) -> dict[str, int]:
        return {"host": device // PER_HOST, "device": device}


def _timings(columns: dict) -> pa.Table:
    def column(field: pa.Field) -> pa.Array:
        value = columns.get(field.name)
        if isinstance(value, np.ndarray):
            return pa.array(value, field.type)
        return pa.repeat(pa.scalar(value, field.type), len(columns["seconds"]))

    return pa.table([column(field) for field in SCHEMAS["timings"]], schema=SCHEMAS["timings"])


def generate(folder: Path, hosts: int, runs: int, link_runs: int = 2, repeats: int = 1) -> Path:
    generator = Generator(folder, hosts)
    for repeat in range(repeats):
        generator.repeat = repeat
        generator.sweeps(runs)
        generator.links(link_runs)
    generator.finish()
    return folder
