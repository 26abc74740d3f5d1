"""Transfers from host memory to devices and back."""

import contextlib
import gc
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.config import premapping, values
from xrt.harness.parameters import When
from xrt.results.traits import Traits
from xrt.runtime import shardings
from xrt.runtime.unstable import Device
from xrt.stages.host_device.buffers import WORD, HostBuffer, HostBuffers
from xrt.stages.host_device.strategies import STRATEGIES
from xrt.topology.group import AXIS
from xrt.wording import plural

_DEFAULT_BYTES = 16 * 2**20  # Of a transfer, and of a pipelined chunk.
_MODES = ("all", "alone", "sharded")
_DIRECTIONS = ("each", "h2d", "d2h", "both")
_IN_CHUNKS = ("pipelined", "chunked")
_MOST_CHUNKS = 2**16


class HostDevice(Stage):
    """Host memory to devices and back"""

    size: int | None = param(None, unit="bytes", about="bytes for each device; the default is 16MiB")
    total_size: int | None = param(None, unit="bytes", about="bytes of one sharded array, in place of size")
    devices: int | None = param(
        "all", parse=values.optional(values.integer(1), "all"), about="how many devices of each host to use"
    )
    mode: str = param(
        "all",
        choices=_MODES,
        label="value",
        about="all: devices at the same time; alone: one at a time; sharded: one array over them",
        when=When(
            "where there is no total_size, which implies sharded",
            lambda stage: stage.total_size is None or stage.mode != "all",
        ),
    )
    direction: str = param(
        "each", choices=_DIRECTIONS, about="h2d; d2h; each: one after the other; both: at the same time"
    )
    strategy: str = param("simple", choices=STRATEGIES, label="value")
    chunk_size: int | None = param(
        "auto",
        unit="bytes",
        load="fixed",
        about="auto: 16MiB for pipelined, and the fastest size for chunked",
        when=When("with the strategy pipelined or chunked", lambda stage: stage.strategy in _IN_CHUNKS),
    )
    threads: int | None = param(
        4,
        parse=values.integer(1),
        about="threads for each array, with the strategy chunked",
        when=When("with the strategy chunked", lambda stage: stage.strategy == "chunked"),
    )
    ops = ("h2d", "d2h")
    runs_programs = False

    def traits(self) -> Traits:
        return super().traits() | {"shows_ran": self.strategy == "chunked" and not self.chunk_size}

    def settle(self) -> Self:
        if self.total_size and self.size:
            raise ValueError(
                "size is for each device and total_size for all together. Give one, and set the other to null"
            )
        if self.total_size and self.mode == "alone":
            raise ValueError(
                "total_size is one array over several devices, so mode cannot be alone; give size"
            )
        size = None if self.total_size else self.size or _DEFAULT_BYTES
        settled = replace(self, size=size, mode=self.mode if size else "sharded")
        if self.strategy == "chunked":
            return settled
        chunk_size = self.chunk_size or _DEFAULT_BYTES if self.strategy == "pipelined" else None
        return replace(settled, chunk_size=chunk_size, threads=None)

    def why_skip(self, size: GroupSize) -> None:
        if self.devices and self.devices > size.devices_per_host:
            raise ValueError(
                f"devices is {self.devices}, but a host has {plural(size.devices_per_host, 'device')}. "
                f"Give 1 to {size.devices_per_host}, or all."
            )
        array = self._array_bytes(self.devices or size.devices_per_host)
        if self.chunk_size and array > self.chunk_size * _MOST_CHUNKS:
            whole, chunk = values.format_size(array), values.format_size(self.chunk_size)
            raise ValueError(
                f"chunk_size is {chunk}, which cuts {whole} into more than {_MOST_CHUNKS:,} chunks"
            )

    def run(self, bench: Bench) -> None:
        devices = bench.devices[: self.devices]
        singles = [[device] for device in devices]
        turns = {"all": [singles], "alone": [[single] for single in singles], "sharded": [[devices]]}
        chunk = self.chunk_size  # All devices use one chunk size, so that they can be compared.
        for targets in turns[self.mode]:
            with contextlib.ExitStack() as pools:
                chunk = self._measure(bench, self._buffers(bench, targets, pools), chunk)
            gc.collect(0)  # JAX 0.12 releases the last source that it copied only in a collection.

    def footprint(self, size: GroupSize) -> Footprint:
        devices = 1 if self.mode == "alone" else self.devices or size.devices_per_host
        each = self._array_bytes(devices) // (devices if self.mode == "sharded" else 1)
        is_both = self.direction == "both"
        # The source and what comes back, and with `pinned` their copies in that memory.
        copies = 2 + ((1 + is_both) if self.strategy == "pinned" else 0)
        # malloc keeps freed chunks: up to 2.7 more payloads were seen, with threads or a profiler at work.
        copies += 3 if self.strategy in _IN_CHUNKS else 0
        return Footprint(each * (1 + is_both), each * devices * copies, busy_devices=devices)

    def premapped_bytes(self, devices_per_host: int) -> int:
        devices = 1 if self.mode == "alone" else self.devices or devices_per_host
        arrays = (devices if self.mode == "all" else 1) * (2 if self.direction == "both" else 1)
        return self._array_bytes(devices) * arrays

    def _array_bytes(self, devices: int) -> int:
        shards = devices if self.mode == "sharded" else 1
        each = self.size or (self.total_size or 0) // shards
        return max(1, each // WORD.itemsize) * WORD.itemsize * shards

    def _buffers(
        self, bench: Bench, targets: Sequence[Sequence[Device]], pools: contextlib.ExitStack
    ) -> HostBuffers:
        def make(devices: Sequence[Device]) -> HostBuffer:
            target = shardings.on_device(devices[0])
            if len(devices) > 1:
                target = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))
            both_ways = (pools.enter_context(ThreadPoolExecutor(self.threads or 1)) for _ in range(2))
            words = self._array_bytes(len(devices)) // WORD.itemsize
            strategy = STRATEGIES[self.strategy](bench.client, target, *both_ways)
            return HostBuffer(devices, strategy, words, bench.seed, bench.group.ordinals[devices[0]])

        under_way = self.premapped_bytes(len(bench.devices))
        is_premapped = bench.group.wiring.is_tpu and premapping.holds(os.environ, under_way)
        return HostBuffers(bench, bench.at_once(make, targets), is_premapped)

    def _measure(self, bench: Bench, buffers: HostBuffers, chunk: int | None) -> int:
        """Returns the chunk size that it used."""
        directions = [self.direction] if self.direction in ("h2d", "d2h") else ["h2d", "d2h"]
        chunk = chunk or (buffers.best_chunk(directions) if self.strategy == "chunked" else buffers.size)
        pieces = buffers.cut(chunk)
        if self.strategy in _IN_CHUNKS:
            chosen = "" if self.chunk_size else "the search chose "
            bench.ran(f"{chosen}{plural(len(pieces), 'chunk')} of {values.format_size(pieces[0])}")
            bench.note(chunk_bytes=pieces[0])
        if self.direction == "both":
            _both_at_once(buffers, bench.rounds())
        else:
            _in_turn(buffers, bench.rounds(), directions)
        return chunk


def _in_turn(buffers: HostBuffers, rounds: Iterable[None], timed: Sequence[str]) -> None:
    for _ in rounds:
        buffers.move("h2d", timed="h2d" in timed)
        buffers.mark()
        buffers.move("d2h", timed="d2h" in timed)
        buffers.verify()


def _both_at_once(buffers: HostBuffers, rounds: Iterable[None]) -> None:
    """Each round fetches what the last one sent, while it sends the next."""
    buffers.move("h2d", timed=False)
    buffers.mark()
    for _ in rounds:
        buffers.move("h2d", "d2h", timed=True)
        buffers.verify()
        buffers.mark()
    buffers.move("d2h", timed=False)
    buffers.verify()
