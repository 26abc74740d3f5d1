"""One check on one host: places its inputs, and gives each device one verdict on all that it holds."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.sharding import Sharding

from xrt.harness.agreement import digest
from xrt.harness.arrays import origin_of
from xrt.harness.bench import Bench
from xrt.harness.compare import Expected, Verdict, compare
from xrt.runtime import shardings
from xrt.runtime.data import Data
from xrt.runtime.shardings import Index, Shape
from xrt.runtime.unstable import Device
from xrt.sharded.bits import first_difference, raw
from xrt.sharded.replicas import Replica, odd_replicas

Parts = Mapping[Index, np.ndarray]


@dataclass(frozen=True)
class Result:
    """An array on the devices, and this host's parts of what it should be, if that is known."""

    name: str
    data: Data
    expected: Parts | None
    atol: float = 0


# Takes a result, and one device's number, part and values.
Judge = Callable[[Result, int, Index, np.ndarray], Verdict]


def parts_of(values: np.ndarray, sharding: Sharding) -> Parts:
    held = shardings.local_placement(values.shape, sharding).values()
    return {part: values[shardings.slices(part)] for part in held}


class Checker:
    """Every host of the group makes the same calls, also one that holds nothing.

    `reword` adds to the detail of a failure.
    """

    def __init__(self, bench: Bench, check: str, reword: Callable[[str], str] = str) -> None:
        self._bench, self._client, self._check, self._reword = bench, bench.client, check, reword
        self.held: dict[tuple[str, Device], np.ndarray] = {}

    def place(self, parts: Parts, shape: Shape, sharding: Sharding) -> Data:
        held = shardings.local_placement(shape, sharding)
        return self.place_shards({device: parts[part] for device, part in held.items()}, shape, sharding)

    def place_shards(self, shards: Mapping[Device, np.ndarray], shape: Shape, sharding: Sharding) -> Data:
        return self._client.transfer_shards_to_device(shards, shape, sharding)

    def inputs_hold(self, inputs: Sequence[Result]) -> bool:
        """A collective spreads one wrong input to every device, after which none could be blamed."""
        is_right = True
        for given in inputs:
            assert given.expected is not None
            for device, part, found in self._shards(given.data):
                if place := first_difference(found, given.expected[part], origin_of(part)):
                    is_right = False
                    hint = _misplaced(found, given)
                    self._fail(device, f"{given.name} was wrong before its use; {place}{hint}")
        return bool(self._bench.group.host_reduce(is_right, all))

    def verify(self, results: Sequence[Result], judge: Judge | None = None) -> dict[tuple[int, str], str]:
        """Against what is expected, and against each shard's replicas. Returns those here that are odd."""
        group, replicas = self._bench.group, []
        verdicts: dict[Device, list[Verdict]] = {}
        bits = {device: hashlib.sha256() for device in self._bench.devices}
        for result in results:
            data = result.data
            has_replicas = len(set(shardings.placement(data.shape, data.sharding).values())) < len(
                data.sharding.device_set
            )
            for device, part, found in self._shards(data):
                self.held[result.name, device] = found
                bits[device].update(raw(found))
                verdict = (judge or _judged)(result, group.ordinals[device], part, found)
                verdicts.setdefault(device, []).append(verdict)
                if has_replicas and verdict.passed:  # One that is known to be wrong has no vote.
                    replicas.append(Replica(result.name, part, group.ordinals[device], found))
        odd = odd_replicas(group, replicas)
        for device, own in verdicts.items():
            details = [at.detail for at in own if not at.passed]
            details += [f"{name} {how}" for (at, name), how in odd.items() if at == group.ordinals[device]]
            errors = [at.max_error for at in own if at.max_error is not None]
            detail = self._reword(str(details[0])) if details else None
            verdict = Verdict(not detail, max(errors, default=None), detail, digest(bits[device].digest()))
            self._bench.judge(self._check, device, verdict)
        return odd

    def verify_repeat(self, results: Sequence[Result], run: int) -> None:
        """A later run of the program whose results `verify` saw last must give the same bits."""
        for result in results:
            for device, part, found in self._shards(result.data):
                if place := first_difference(found, self.held[result.name, device], origin_of(part)):
                    self._fail(device, f"{result.name} of run {run} differs from that of the first; {place}")

    def fail_everywhere(self, detail: str) -> None:
        for device in self._bench.devices:
            self._fail(device, detail)

    def _shards(self, data: Data) -> Iterator[tuple[Device, Index, np.ndarray]]:
        parts = shardings.local_placement(data.shape, data.sharding)
        for device, shard in self._client.get_shards(data).items():
            yield device, parts[device], self._client.transfer_from_device(shard)

    def _fail(self, device: Device, detail: str) -> None:
        self._bench.judge(self._check, device, Verdict(False, detail=self._reword(detail)))


def _judged(result: Result, device: int, part: Index, found: np.ndarray) -> Verdict:
    assert result.expected is not None
    expected = Expected(result.expected[part], origin_of(part), allows_nan=True)
    verdict = compare(found.astype(expected.values.dtype, copy=False), expected, result.atol)
    if verdict.passed:
        return verdict
    return replace(verdict, detail=f"{result.name}: {verdict.detail}{_misplaced(found, result)}")


def _misplaced(found: np.ndarray, result: Result) -> str:
    """Only this host's parts are known here."""
    for part, values in (result.expected or {}).items():
        if compare(found, Expected(values), result.atol).passed:
            return f". It is the shard that starts at {list(origin_of(part))}"
    return ""
