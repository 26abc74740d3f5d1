"""Host arrays on their way to devices and back, and the proof that they were really copied."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xrt.results import fabrics
from xrt.runtime.data import Data
from xrt.runtime.unstable import Device
from xrt.stages.compare import Expected, Verdict, compare
from xrt.stages.loop import Bench, Operation, Task
from xrt.stages.patterns import tiled
from xrt.stages.strategies import Held, Simple

WORD = np.dtype(np.uint32)
# Odd, so that no word returns to an earlier value within 2**32 rounds.
_STEP = np.uint32(0x9E3779B1)
_CHUNK_CANDIDATES = [2**20 * 4**power for power in range(5)]
_SEARCH_BYTES = 2**30
_SEARCH_TRIES = 3


def payload(words: int, seed: int, device: int) -> np.ndarray:
    """Incompressible words that differ between devices."""
    return np.random.SFC64([seed, device]).random_raw((words + 1) // 2).view(WORD)[:words]


class Lane:
    """One array. It holds each copy only for as long as that is needed."""

    def __init__(self, devices: Sequence[Device], strategy: Simple, source: np.ndarray) -> None:
        self.devices, self.strategy, self.source = devices, strategy, source
        self.pieces: list[np.ndarray] = []
        self.staged: Sequence[Any] = []
        self.uploaded: list[Data] = []
        self.held: Held = []
        self.fetched: list[Any] = []

    def cut(self, chunk_bytes: int, limit_bytes: int | None = None) -> None:
        """Into views of the source, each of which divides among the devices."""
        shards = len(self.devices)
        words = max(1, chunk_bytes // WORD.itemsize // shards) * shards
        end = min(self.source.size, limit_bytes // WORD.itemsize) if limit_bytes else self.source.size
        flat = [self.source[start : start + words] for start in range(0, end, words)]
        self.pieces = [piece.reshape(tiled(piece.size, shards)) for piece in flat]

    def stage(self) -> None:
        self.staged = self.strategy.stage(self.pieces)

    def upload(self) -> None:
        self.uploaded = self.strategy.upload(self.staged)

    def hold(self) -> None:
        """What was uploaded is what the next download fetches."""
        self.held = [self._shards(data) for data in self.uploaded]
        self.uploaded, self.staged = [], []

    def download(self) -> None:
        self.fetched = self.strategy.download(self.held)

    def read(self) -> None:
        self.held = []
        self.fetched = self.strategy.read(self.fetched)

    def advance(self, device: Device) -> None:
        """Changes every word of the source while the device holds its copy.

        An alias would change with it, and a stale buffer would hold an earlier round's words.
        """
        for piece in self.pieces:
            self._share(piece, device)[...] += _STEP

    def verdict(self, device: Device) -> Verdict:
        """Whether what came back from a device is what the source held before it last advanced."""
        start, position = 0, self.devices.index(device)
        for piece, fetched in zip(self.pieces, self.fetched[position :: len(self.devices)], strict=True):
            sent = self._share(piece, device)
            expected = Expected(sent, [start + position * sent.size], lambda now: now - _STEP)
            verdict = compare(fetched.reshape(-1), expected)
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


class Lanes:
    """The arrays that a host moves at once, each on a thread of its own."""

    def __init__(self, bench: Bench, lanes: Sequence[Lane]) -> None:
        self._bench, self._lanes = bench, lanes
        self._shares = [(lane, device) for lane in lanes for device in lane.devices]
        self.size: int = lanes[0].source.nbytes

    def cut(self, chunk_bytes: int, limit_bytes: int | None = None) -> list[np.ndarray]:
        for lane in self._lanes:
            lane.cut(chunk_bytes, limit_bytes)
        return self._lanes[0].pieces

    def move(self, *ops: str, timed: bool) -> None:
        if "h2d" in ops:
            self._each(Lane.stage)
        fabric = fabrics.PCIE if self._bench.group.wiring.is_tpu else fabrics.RAM
        steps = {"h2d": Lane.upload, "d2h": Lane.download}
        tasks = [
            Task(Operation(op, self.size, fabric=fabric), lane.devices, functools.partial(steps[op], lane))
            for op in ops
            for lane in self._lanes
        ]
        if timed:
            self._bench.time_tasks(tasks)
        else:
            self._bench.at_once(lambda task: task.call(), tasks)

    def advance(self) -> None:
        for lane in self._lanes:
            lane.hold()
        self._bench.at_once(lambda share: Lane.advance(*share), self._shares)

    def verify(self) -> None:
        self._each(Lane.read)
        verdicts = self._bench.at_once(lambda share: Lane.verdict(*share), self._shares)
        for (lane, device), verdict in zip(self._shares, verdicts, strict=True):
            self._bench.judge("round_trip", device, verdict)
            lane.fetched = []

    def best_chunk(self, directions: Sequence[str]) -> int:
        """The chunk size that moves the start of the payload soonest."""
        size = min(self.size, _SEARCH_BYTES)
        candidates = list(dict.fromkeys(min(chunk, size) for chunk in _CHUNK_CANDIDATES))

        def seconds(chunk: int) -> float:
            self.cut(chunk, size)
            began = time.perf_counter()
            self.move("h2d", timed=False)
            sent = time.perf_counter()
            self._each(Lane.hold)
            self.move("d2h", timed=False)
            taken = {"h2d": sent - began, "d2h": time.perf_counter() - sent}
            for lane in self._lanes:
                lane.held, lane.fetched = [], []
            return sum(taken[op] for op in directions)

        tries = [[seconds(chunk) for chunk in candidates] for _ in range(_SEARCH_TRIES)]
        return candidates[int(np.median(tries, axis=0).argmin())]

    def _each(self, step: Callable[[Lane], None]) -> None:
        self._bench.at_once(step, self._lanes)
