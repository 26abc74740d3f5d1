"""The ways to move one host array to its devices and back. Only `upload` and `download` are timed."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Sharding

from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data

_PINNED = "pinned_host"


@dataclass(frozen=True)
class Simple:
    """One blocking transfer for each piece, of which there is just one."""

    client: ComputationClient
    target: Sharding
    threads: Executor

    def stage(self, pieces: Sequence[np.ndarray]) -> Sequence[Any]:
        return pieces

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return [self.client.transfer_to_device(piece, self.target) for piece in staged]

    def download(self, held: list[Data]) -> list[Any]:
        return [self.client.transfer_from_device(data) for data in held]

    def read(self, fetched: list[Any]) -> list[np.ndarray]:
        return fetched


class Pipelined(Simple):
    """One thread starts every piece, and then waits for them all."""

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return self.client.transfer_many_to_device(staged, self.target)

    def download(self, held: list[Data]) -> list[Any]:
        return self.client.transfer_many_from_device(held)


class Chunked(Simple):
    """Each of several threads takes the next piece, and waits for it."""

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return list(
            self.threads.map(lambda piece: self.client.transfer_to_device(piece, self.target), staged)
        )

    def download(self, held: list[Data]) -> list[Any]:
        return list(self.threads.map(self.client.transfer_from_device, held))


class Pinned(Simple):
    """The host's end is page-locked memory, which a device can reach with no staging copy."""

    def stage(self, pieces: Sequence[np.ndarray]) -> Sequence[Any]:
        return self.client.transfer_many_to_device(pieces, self.target.with_memory_kind(_PINNED))

    def upload(self, staged: Sequence[Any]) -> list[Data]:
        return self._moved(staged, self.target)

    def download(self, held: list[Data]) -> list[Any]:
        return self._moved(held, self.target.with_memory_kind(_PINNED))

    def read(self, fetched: list[Any]) -> list[np.ndarray]:
        return self.client.transfer_many_from_device(fetched)

    def _moved(self, handles: Sequence[Data], target: Sharding) -> list[Data]:
        moved = [self.client.reshard(data, target) for data in handles]
        self.client.wait(moved)
        return moved


STRATEGIES = {"simple": Simple, "pipelined": Pipelined, "pinned": Pinned, "chunked": Chunked}
