"""Where hosts wait for each other and decide together. It goes through JAX's coordination service, and
touches no device."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from xrt.runtime import unstable
from xrt.runtime.activity import LEDGER, MEETING, counts_as

Judge = Callable[[list[Any]], Any]
# Takes this host's word, and a judge of all hosts' words. Every host gets the one ruling. Both are JSON data.
Confer = Callable[[Any, Judge], Any]
_PATIENCE_SECONDS = 1800  # Hosts may load their data at very different speeds.


def alone(word: Any, judge: Judge) -> Any:
    return judge([word])


class Meeting:
    """Every member must make the same calls in the same order."""

    def __init__(self, members: Sequence[int], own: int, timeout_seconds: float) -> None:
        self._members, self._own, self._timeout = members, own, timeout_seconds
        self._name = f"xrt-{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
        self._turns = itertools.count()

    @counts_as(MEETING)
    def barrier(self) -> None:
        LEDGER.meetings += 1
        unstable.barrier(self._name, self._members, self._timeout)

    @counts_as(MEETING)
    def confer(self, word: Any, judge: Judge) -> Any:
        """One host judges, so the traffic grows with the hosts and not with their pairs."""
        board, turn = unstable.Board(), next(self._turns)
        words, ruling = f"{self._name}/{turn}/words/", f"{self._name}/{turn}/ruling"
        board.post(f"{words}{self._own}", json.dumps(word))
        said = self._gather(board, words)
        if self._own == self._members[0]:
            board.post(ruling, json.dumps(judge(list(map(json.loads, said)))))
            board.remove(f"{self._name}/{turn - 1}/")  # All have spoken again, so all have read it.
        return json.loads(board.read(ruling, self._timeout))

    def _gather(self, board: unstable.Board, words: str) -> list[str]:
        """Every member's word, for the one who judges."""
        self.barrier()
        if self._own != self._members[0]:
            return []
        said = board.read_all(words)
        return [said[f"{words}{at}"] for at in self._members]


class _ByProcessIndex(Meeting):
    """A barrier takes process ids, which a sharding does not give."""

    def __init__(self, members: Sequence[int], own: int, timeout_seconds: float) -> None:
        super().__init__(members, own, timeout_seconds)
        self._name += "-by-index"

    def _gather(self, board: unstable.Board, words: str) -> list[str]:
        heard = self._members if self._own == self._members[0] else ()
        return [board.read(f"{words}{at}", self._timeout) for at in heard]


@functools.cache
def conference_of(process_indices: frozenset[int], own: int) -> Confer:
    return _ByProcessIndex(sorted(process_indices), own, _PATIENCE_SECONDS).confer


@functools.cache  # A meeting counts its turns, so the same hosts always get the same one.
def meeting_of(process_ids: frozenset[int], own: int, timeout_seconds: float) -> Meeting:
    """Takes the ids given to `join`, which on TPU are not the process indices."""
    return Meeting(sorted(process_ids), own, timeout_seconds)
