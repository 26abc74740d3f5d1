"""How often acceptance accuses a healthy pod, and how often it names a slow host, on generated timings.

Usage: python scripts/campaigns/generated_tables.py [PODS]. It starts no process.
"""

import functools
import itertools
import sys
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from xrt.analysis.acceptance import Judgement, Standard, judge
from xrt.analysis.readings import Readings, read_off
from xrt.config.schema import AcceptConfig
from xrt.results.tables import make_table

NOISE = 0.03
SAMPLES = 9
ON_TPU = Standard(tolerance=0.1)
DEVICES_PER_HOST = 4
OPS = {"h2d": "host_device", "d2h": "host_device", "triad": "memory", "matmul": "matmul", "receive": "link"}
# Is given the rows of a table, and returns how many times as long each takes.
Fault = Callable[[dict[str, np.ndarray]], np.ndarray | float]


@functools.cache
def _tables(side: int) -> tuple[pa.Table, pa.Table]:
    """The cases and the timings, less their seconds, of a torus of hosts that hold 2x2 chips."""

    def end(x: int, y: int) -> tuple[int, int]:
        host = x % (2 * side) // 2 * side + y % (2 * side) // 2
        return host, host * DEVICES_PER_HOST + x % 2 * 2 + y % 2

    rows = []
    for (op, kind), x, y in itertools.product(OPS.items(), range(2 * side), range(2 * side)):
        own = dict(zip(("host", "device"), end(x, y), strict=True), op=op, stage=kind, case_id=kind)
        peers = [end(x + 1, y), end(x - 1, y), end(x, y + 1), end(x, y - 1)]
        links = [{"peer_host": host, "peer": peer, "fabric": "ICI", "hops": 1} for host, peer in peers]
        rows += [own | link for link in (links if kind == "link" else [{}])] * SAMPLES
    cases = [{"case_id": kind, "stage": kind, "kind": kind, "params": "{}"} for kind in set(OPS.values())]
    return make_table("cases", cases), make_table("timings", rows, clock="host", bytes=10**7)


class Pod:
    """Every sample is off by NOISE. `lasting` adds as much again, for good, to each "device" or "host"."""

    def __init__(self, seed: int, fault: Fault = lambda rows: 1, lasting: str | None = None, side: int = 8):
        self._random = np.random.default_rng(seed)
        self._cases, self._timings = _tables(side)
        rows = {
            name: self._timings[name].to_numpy() for name in ("op", "host", "device", "peer_host", "peer")
        }
        self._seconds = 1e-3 * fault(rows)
        if lasting:
            peer = np.nan_to_num(rows["peer"], nan=-1) if lasting == "device" else 0 * rows["host"]
            op = self._timings["op"].combine_chunks().dictionary_encode().indices.to_numpy()
            _, owner = np.unique((op * 10**4 + rows[lasting]) * 10**4 + peer, return_inverse=True)
            self._seconds = self._seconds * self._noise(owner.max() + 1)[owner]

    def measure(self) -> Readings:
        seconds = pa.array(self._seconds * self._noise(self._timings.num_rows))
        position = self._timings.column_names.index("seconds")
        return read_off(self._cases, self._timings.set_column(position, "seconds", seconds))

    def accept(self, standard: Standard = ON_TPU) -> Judgement:
        """As pipelines/accept.py does: afresh for as long as there is a suspect."""
        measured = [self.measure()]
        while (found := judge(measured, standard)).suspects and len(measured) <= AcceptConfig.confirmations:
            measured.append(self.measure())
        return found

    def _noise(self, count: int) -> np.ndarray:
        return 1 + NOISE * self._random.standard_normal(count)


def slow_host(host: int, op: str) -> Fault:
    """It takes 20% longer. A rate that is 20% lower would be easier to see."""
    return lambda rows: np.where((rows["host"] == host) & (rows["op"] == op), 1.2, 1)


def main(pods: int) -> None:
    for lasting in (None, "device", "host"):
        quiet = caught = alone = 0
        for seed in range(pods):
            quiet += not Pod(seed, lasting=lasting).accept().suspects
            host, op = seed % 64, list(OPS)[seed % len(OPS)]
            suspects = Pod(pods + seed, slow_host(host, op), lasting).accept().suspects
            caught += any(found.host == host for found in suspects)
            alone += {found.host for found in suspects} == {host}
        print(
            f"lasting noise on {lasting or 'nothing'}: {quiet} of {pods} healthy pods accuse nobody; "
            f"the slow host is named in {caught} of {pods}, and alone in {alone}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
