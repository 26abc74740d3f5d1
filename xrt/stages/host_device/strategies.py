"""The ways to move one host array to its devices and back. Only `upload` and `download` are timed."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Sharding

from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data

_PINNED = "pinned_host"
# Each piece's shards. They come back apart, since joining them would time the host's memcpy.
Held = Sequence[Sequence[Data]]


@dataclass(frozen=True)
class Simple:
    """One blocking transfer for each piece, of which there is just one."""

    client: ComputationClient
    target: Sharding
    # One pool for both would make the directions take turns.
    senders: Executor
    receivers: Executor

    def stage(self, pieces: Sequence[np.ndarray]) -> Sequence[Any]:
        return pieces

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return list(map(self._send, staged))

    def download(self, held: Held) -> list[Any]:
        return list(itertools.chain(*map(self._fetch, held)))

    def read(self, fetched: list[Any]) -> list[np.ndarray]:
        return fetched

    def _send(self, piece: np.ndarray) -> Data:
        return self.client.transfer_to_device(piece, self.target)

    def _fetch(self, shards: Sequence[Data]) -> list[np.ndarray]:
        if len(shards) == 1:
            return [self.client.transfer_from_device(shards[0])]
        return self.client.transfer_many_from_device(shards)


class Pipelined(Simple):
    """One thread starts every piece, and then waits for them all."""

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return self.client.transfer_many_to_device(staged, self.target)

    def download(self, held: Held) -> list[Any]:
        return self.client.transfer_many_from_device(list(itertools.chain(*held)))


class Chunked(Simple):
    """Each of several threads takes the next piece, and waits for it."""

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return list(self.senders.map(self._send, staged))

    def download(self, held: Held) -> list[Any]:
        return list(itertools.chain(*self.receivers.map(self._fetch, held)))


class Pinned(Simple):
    """The host's end is page-locked memory, which a device can reach with no staging copy."""

    def stage(self, pieces: Sequence[np.ndarray]) -> Sequence[Any]:
        return self.client.transfer_many_to_device(pieces, self.target.with_memory_kind(_PINNED))

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return self._moved(staged, "device")

    def download(self, held: Held) -> list[Any]:
        return self._moved(list(itertools.chain(*held)), _PINNED)

    def read(self, fetched: list[Any]) -> list[np.ndarray]:
        return self.client.transfer_many_from_device(fetched)

    def _moved(self, handles: Sequence[Data], memory: str) -> list[Data]:
        moved = [self.client.reshard(data, data.sharding.with_memory_kind(memory)) for data in handles]
        self.client.wait(moved)
        return moved


STRATEGIES = {"simple": Simple, "pipelined": Pipelined, "pinned": Pinned, "chunked": Chunked}
