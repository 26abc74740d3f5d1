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
        self.barrier()
        if self._own == self._members[0]:
            said = board.read_all(words)
            board.post(ruling, json.dumps(judge([json.loads(said[f"{words}{at}"]) for at in self._members])))
            board.remove(f"{self._name}/{turn - 1}/")  # The barrier shows that all have read it.
        return json.loads(board.read(ruling, self._timeout))


@functools.cache  # A meeting counts its turns, so the same hosts always get the same one.
def meeting_of(process_ids: frozenset[int], own: int, timeout_seconds: float) -> Meeting:
    """Takes the ids given to `join`, which on TPU are not the process indices."""
    return Meeting(sorted(process_ids), own, timeout_seconds)
