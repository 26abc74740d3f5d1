"""Host arrays on their way to devices and back, and the proof that they were really copied."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xrt.harness.bench import Bench
from xrt.harness.compare import Expected, Verdict, compare
from xrt.harness.patterns import tiled
from xrt.harness.samples import Operation, Task
from xrt.results import fabrics
from xrt.runtime.data import Data
from xrt.runtime.unstable import Device
from xrt.stages.host_device.strategies import Held, Simple

WORD = np.dtype(np.uint32)
_PAGE = 4096 // WORD.itemsize
# Each round sends the payload from one page further on, so every word differs and none had to be written.
_SHIFTS = 64
_MARK_STEP = 0x9E3779B1  # Each round has a mark of its own, since the same one twice would cancel.
_CHUNK_CANDIDATES = [2**20 * 4**power for power in range(5)]
_SEARCH_BYTES = 2**30
_SEARCH_TRIES = 3


def payload(words: int, seed: int, device: int) -> np.ndarray:
    """Incompressible words that differ between devices, with room for every shift."""
    return np.random.SFC64([seed, device]).random_raw((words + _SHIFTS * _PAGE + 1) // 2).view(WORD)


class HostBuffer:
    """One array. It holds each copy only for as long as that is needed."""

    def __init__(
        self, devices: Sequence[Device], strategy: Simple, words: int, seed: int, ordinal: int
    ) -> None:
        self.devices, self.strategy, self.words = devices, strategy, words
        self._source, self._shifts = payload(words, seed, ordinal), itertools.cycle(range(_SHIFTS))
        self._mark = 0
        self._spans: list[slice] = []
        self._sent: list[np.ndarray] = []  # The pieces of what the devices hold.
        self.pieces: list[np.ndarray] = []
        self.staged: Sequence[Any] = []
        self.uploaded: list[Data] = []
        self.held: Held = []
        self.fetched: list[Any] = []

    def cut(self, chunk_bytes: int, limit_bytes: int | None = None) -> list[int]:
        """Into pieces that each divide among the devices. Returns their bytes."""
        shards = len(self.devices)
        words = max(1, chunk_bytes // WORD.itemsize // shards) * shards
        end = min(self.words, limit_bytes // WORD.itemsize) if limit_bytes else self.words
        self._spans = [slice(start, min(start + words, self.words)) for start in range(0, end, words)]
        return [(span.stop - span.start) * WORD.itemsize for span in self._spans]

    def stage(self) -> None:
        shifted = self._source[next(self._shifts) * _PAGE :]
        flat = (shifted[span] for span in self._spans)
        self.pieces = [piece.reshape(tiled(piece.size, len(self.devices))) for piece in flat]
        self.staged = self.strategy.stage(self.pieces)

    def upload(self) -> None:
        self.uploaded = self.strategy.upload(self.staged)

    def hold(self) -> None:
        """What was uploaded is what the next download fetches."""
        self.held = [self._shards(data) for data in self.uploaded]
        self._sent, self.uploaded, self.staged = self.pieces, [], []
        self._mark = (self._mark + _MARK_STEP) % 2**32

    def download(self) -> None:
        self.fetched = self.strategy.download(self.held)

    def read(self) -> None:
        self.held = []
        self.fetched = self.strategy.read(self.fetched)

    def mark(self, device: Device) -> None:
        """Changes a word in each page of the source. A copy stays as it was, and an alias does not."""
        for piece in self._sent:
            self._share(piece, device)[::_PAGE] ^= self._mark

    def verdict(self, device: Device) -> Verdict:
        """Whether every word that came back from a device is what the source held before it was marked."""
        start, position = 0, self.devices.index(device)
        for piece, fetched in zip(self._sent, self.fetched[position :: len(self.devices)], strict=True):
            sent, found = self._share(piece, device), fetched.reshape(-1)
            if np.array_equal(found[::_PAGE], sent[::_PAGE]):
                return Verdict(
                    False, detail="the data that came back changed with its source, so it was never copied"
                )
            sent[::_PAGE] ^= self._mark
            verdict = compare(found, Expected(sent, [start + position * sent.size]))
            sent[::_PAGE] ^= self._mark  # The next round's upload may have been made with the marks.
            if not verdict.passed:
                return verdict
            start += piece.size
        return Verdict(True, 0.0)

    def _shards(self, data: Data) -> list[Data]:
        if len(self.devices) == 1:
            return [data]
        shards = self.strategy.client.get_shards(data)
        return [shards[device] for device in self.devices]

    def _share(self, piece: np.ndarray, device: Device) -> np.ndarray:
        share: np.ndarray = piece.reshape(len(self.devices), -1)[self.devices.index(device)]
        return share


class HostBuffers:
    """The arrays that a host moves at once, each on a thread of its own."""

    def __init__(self, bench: Bench, buffers: Sequence[HostBuffer], is_premapped: bool) -> None:
        self._bench, self._buffers, self._is_premapped = bench, buffers, is_premapped
        self._shares = [(buffer, device) for buffer in buffers for device in buffer.devices]
        self.size: int = buffers[0].words * WORD.itemsize

    def cut(self, chunk_bytes: int, limit_bytes: int | None = None) -> list[int]:
        sizes, *_ = [buffer.cut(chunk_bytes, limit_bytes) for buffer in self._buffers]
        return sizes

    def move(self, *ops: str, timed: bool) -> None:
        if "h2d" in ops:
            self._each(HostBuffer.stage)
        fabric = fabrics.PCIE if self._bench.group.wiring.is_tpu else fabrics.RAM
        steps = {"h2d": HostBuffer.upload, "d2h": HostBuffer.download}
        tasks = [
            Task(
                Operation(op, self.size, fabric=fabric, premapped=self._is_premapped),
                buffer.devices,
                functools.partial(steps[op], buffer),
            )
            for op in ops
            for buffer in self._buffers
        ]
        if timed:
            self._bench.time_tasks(tasks)
        else:
            self._bench.at_once(lambda task: task.call(), tasks)

    def mark(self) -> None:
        for buffer in self._buffers:
            buffer.hold()
        self._bench.at_once(lambda share: HostBuffer.mark(*share), self._shares)

    def verify(self) -> None:
        self._each(HostBuffer.read)
        verdicts = self._bench.at_once(lambda share: HostBuffer.verdict(*share), self._shares)
        for (buffer, device), verdict in zip(self._shares, verdicts, strict=True):
            self._bench.judge("round_trip", device, verdict)
            buffer.fetched = []

    def best_chunk(self, directions: Sequence[str]) -> int:
        """The chunk size that moves the start of the payload soonest."""
        size = min(self.size, _SEARCH_BYTES)
        candidates = list(dict.fromkeys(min(chunk, size) for chunk in _CHUNK_CANDIDATES))

        def seconds(chunk: int) -> float:
            self.cut(chunk, size)
            began = time.perf_counter()
            self.move("h2d", timed=False)
            sent = time.perf_counter()
            self._each(HostBuffer.hold)
            self.move("d2h", timed=False)
            taken = {"h2d": sent - began, "d2h": time.perf_counter() - sent}
            for buffer in self._buffers:
                buffer.held, buffer.fetched = [], []
            return sum(taken[op] for op in directions)

        tries = [[seconds(chunk) for chunk in candidates] for _ in range(_SEARCH_TRIES)]
        return candidates[int(np.median(tries, axis=0).argmin())]

    def _each(self, step: Callable[[HostBuffer], None]) -> None:
        self._bench.at_once(step, self._buffers)
