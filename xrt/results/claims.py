"""Keeps two drivers from writing one run.

On a disk, a lock refuses the second. An object store has no locks, and cannot tell whether the first driver
is still alive, so there the newest claim wins and the older driver stops when it sees it. A claim counts only
once its driver has seen that no other has the same number.
"""

import fcntl
import os
import random
import re
import socket
import time
import uuid
from collections.abc import Callable
from typing import IO

from xrt.errors import InputError, SupersededError
from xrt.results.folder import Folder

CLAIMS = "drivers"
_LOCK = ".lock"
_CLAIM = re.compile(r"(\d{6})-[0-9a-f]{32}")
# A driver writes run.json right after its claim. One that has not after this long is taken for dead.
_STARTING_SECONDS = 10
_PAUSE_SECONDS = 0.2


def _number(claim: str) -> int:
    return int(claim[:6])


class Claim:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._driver = f"process {os.getpid()} on {socket.gethostname()}"
        self._lock = self._take_lock()
        self.number = 0  # How many drivers the run had before this one.
        self._name: str | None = None

    @staticmethod
    def holds_only_claims(folder: Folder) -> bool:
        return all(map(_CLAIM.fullmatch, folder.list(CLAIMS)))

    def stake(self, refuse_taken: Callable[[], None] | None = None) -> None:
        """From here on, an older driver stops. `refuse_taken` is for a new run, which takes nothing over."""
        while True:
            older = self._once_started(refuse_taken) if refuse_taken else self._claims()
            self.number = _number(max(older)) + 1 if older else 0
            name = f"{self.number:06}-{uuid.uuid4().hex}"
            self._folder.make(CLAIMS)
            self._folder.write(f"{CLAIMS}/{name}", self._driver.encode())
            try:
                self._driver_of(name)  # A key may be allowed to write and not to read.
                # Of two with one number, at least the later sees the other.
                if all(at == name or _number(at) != self.number for at in self._claims()):
                    if refuse_taken:
                        refuse_taken()
                    self._name = name
                    return
            finally:
                if self._name is None:
                    self._folder.remove(f"{CLAIMS}/{name}")
            time.sleep(random.uniform(0, _PAUSE_SECONDS))

    def check(self) -> None:
        claims = self._claims()
        if claims and (self._name not in claims or _number(max(claims)) > self.number):
            raise SupersededError(
                f"a newer driver ({self._driver_of(max(claims))}) has taken over {self._folder.location}"
            )

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def withdraw(self) -> None:
        """Leaves no trace."""
        for name in (CLAIMS, _LOCK):
            self._folder.remove(name)

    def _claims(self) -> set[str]:
        return set(filter(_CLAIM.fullmatch, self._folder.list(CLAIMS)))

    def _once_started(self, refuse_taken: Callable[[], None]) -> set[str]:
        """Waits for a driver that has a claim to make its run. Returns the claims of those that never do."""
        seen, since = set[str](), time.monotonic()
        while True:
            claims = self._claims()
            refuse_taken()
            if claims != seen:
                seen, since = claims, time.monotonic()
            if self._lock or not claims or time.monotonic() - since >= _STARTING_SECONDS:
                return claims
            time.sleep(_PAUSE_SECONDS)

    def _driver_of(self, claim: str) -> str:
        (held,) = self._folder.read_all([f"{CLAIMS}/{claim}"])
        return "which has withdrawn" if held is None else str(held.to_pybytes().decode(errors="replace"))

    def _take_lock(self) -> IO[bytes] | None:
        if (root := self._folder.on_disk) is None:
            return None
        lock = (root / _LOCK).open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The kernel frees it, however its holder ends.
        except BlockingIOError:
            lock.close()
            holder = self._driver_of(max(claims)) if (claims := self._claims()) else "just starting"
            raise InputError(
                f"{self._folder.location} is being written by another driver ({holder})"
            ) from None
        except OSError:  # Some network file systems have no locks. The claims still hold there.
            lock.close()
            return None
        return lock
