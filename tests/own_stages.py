"""Stage kinds as users write them, and as they get them wrong."""

import dataclasses

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import xrt


def is_odd_host():
    return jax.process_index() == 1


class Double(xrt.Stage):
    """Doubles each device's array."""

    size: int = xrt.param("1KiB", unit="bytes")
    fault: str | None = xrt.param(None, choices=["wrong", "program", "call", "unchecked", "all", "one"])
    runs = 2
    warmup = 1

    def run(self, bench):
        whole = np.arange(bench.mesh.size * self.size // 4, dtype=np.float32)
        if self.fault == "all" or (self.fault == "one" and is_odd_host()):
            whole = whole.reshape(7, 11)
        # It waits for every host, in a collective that xrt knows nothing of.
        x = jax.device_put(whole, jax.NamedSharding(bench.mesh, P("x")))
        factor = 3 if self.fault == "program" and is_odd_host() else 2
        y = bench.time("double", lambda x: factor * x, x, bytes=self.size)
        if self.fault == "wrong":
            y = bench.time("spoil", lambda y: y + (np.arange(y.size) == y.size - 1), y)
        if self.fault != "unchecked" and not (self.fault == "call" and is_odd_host()):
            bench.check("double", y, 2 * whole)


class Sum(xrt.Stage):
    rows: int = xrt.param(8, minimum=1, load="pod")
    width: int | None = None
    name: str = "sum"
    scale: float = 0.5
    runs = 2

    def settle(self):
        return dataclasses.replace(self, width=self.width or np.int64(self.rows))

    def why_skip(self, size):
        return "it needs two hosts" if size.hosts < 2 else None

    def footprint(self, size):
        return xrt.Footprint(4 * np.prod([self.rows, self.width]) // size.devices, per_host=7)

    def run(self, bench):
        whole = np.ones((self.rows * bench.mesh.size, self.width), np.float32)
        total = bench.time(self.name, lambda x, by: by * x.sum(), bench.put(whole), self.scale, work=5)
        bench.check("sum", total, self.scale * whole.size)
