"""Barriers and reductions among hosts. They go through JAX's coordination service, and touch no device."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from xrt.runtime import unstable
from xrt.runtime.activity import BARRIER, LEDGER, counts_as

Reducer = Callable[[list[Any]], Any]
# Takes this host's value, and a reducer of all hosts' values. Every host gets the result. Both are JSON data.
HostReduce = Callable[[Any, Reducer], Any]
_PATIENCE_SECONDS = 1800  # Hosts may load their data at very different speeds.


def alone(value: Any, reducer: Reducer) -> Any:
    return reducer([value])


class ProcessGroup:
    """Every member must make the same calls in the same order."""

    def __init__(self, members: Sequence[int], own: int, timeout_seconds: float) -> None:
        self._members, self._own, self._timeout = members, own, timeout_seconds
        self._name = f"xrt-{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        self._turns = itertools.count()

    @counts_as(BARRIER)
    def barrier(self) -> None:
        LEDGER.barriers += 1
        unstable.barrier(self._name, self._members, self._timeout)

    @counts_as(BARRIER)
    def host_reduce(self, value: Any, reducer: Reducer) -> Any:
        """One host reduces, so the traffic grows with the hosts and not with their pairs."""
        store, turn = unstable.KeyValueStore(), next(self._turns)
        values, result = f"{self._name}/{turn}/values/", f"{self._name}/{turn}/result"
        store.post(f"{values}{self._own}", json.dumps(value))
        posted = self._gather(store, values)
        if self._own == self._members[0]:
            store.post(result, json.dumps(reducer(list(map(json.loads, posted)))))
            store.remove(f"{self._name}/{turn - 1}/")  # All have posted again, so all have read it.
        return json.loads(store.read(result, self._timeout))

    def _gather(self, store: unstable.KeyValueStore, values: str) -> list[str]:
        """Every member's value, for the one that reduces."""
        self.barrier()
        if self._own != self._members[0]:
            return []
        posted = store.read_all(values)
        return [posted[f"{values}{at}"] for at in self._members]


class _ByProcessIndex(ProcessGroup):
    """A barrier takes process ids, which a sharding does not give."""

    def __init__(self, members: Sequence[int], own: int, timeout_seconds: float) -> None:
        super().__init__(members, own, timeout_seconds)
        self._name += "-by-index"

    def _gather(self, store: unstable.KeyValueStore, values: str) -> list[str]:
        heard = self._members if self._own == self._members[0] else ()
        return [store.read(f"{values}{at}", self._timeout) for at in heard]


@functools.cache
def reducer_over(process_indices: frozenset[int], own: int) -> HostReduce:
    return _ByProcessIndex(sorted(process_indices), own, _PATIENCE_SECONDS).host_reduce


@functools.cache  # A group counts its turns, so the same hosts always get the same one.
def process_group(process_ids: frozenset[int], own: int, timeout_seconds: float) -> ProcessGroup:
    """Takes the ids given to `join`, which on TPU are not the process indices."""
    return ProcessGroup(sorted(process_ids), own, timeout_seconds)
