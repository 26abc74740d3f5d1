"""Keeps two drivers from writing one run.

On a disk, a lock refuses the second. An object store has no locks, and cannot tell whether the first driver
is still alive, so there the newest claim wins and the older driver stops when it sees it.
"""

import fcntl
import os
import re
import socket
import uuid
from typing import IO

from xrt.errors import InputError, SupersededError
from xrt.results.folder import Folder

CLAIMS = "drivers"
_LOCK = ".lock"
_CLAIM = re.compile(r"(\d{6})-[0-9a-f]{32}")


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

    def stake(self) -> None:
        """From here on, an older driver stops."""
        newest = self._newest()
        self.number = int(newest[:6]) + 1 if newest else 0
        name = f"{self.number:06}-{uuid.uuid4().hex}"
        self._folder.make(CLAIMS)
        self._folder.write(f"{CLAIMS}/{name}", self._driver.encode())
        self._name = name
        self._driver_of(name)  # A key may be allowed to write and not to read.

    def check(self) -> None:
        newest = self._newest()
        if newest and newest != self._name:
            raise SupersededError(
                f"a newer driver ({self._driver_of(newest)}) has taken over {self._folder.location}"
            )

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def withdraw(self) -> None:
        """Leaves no trace."""
        for name in (CLAIMS, _LOCK):
            self._folder.remove(name)

    def _newest(self) -> str | None:
        return max(filter(_CLAIM.fullmatch, self._folder.list(CLAIMS)), default=None)

    def _driver_of(self, claim: str) -> str:
        return str(self._folder.read(f"{CLAIMS}/{claim}").to_pybytes().decode(errors="replace"))

    def _take_lock(self) -> IO[bytes] | None:
        if (root := self._folder.on_disk) is None:
            return None
        lock = (root / _LOCK).open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The kernel frees it, however its holder ends.
        except BlockingIOError:
            lock.close()
            holder = self._driver_of(newest) if (newest := self._newest()) else "just starting"
            raise InputError(
                f"{self._folder.location} is being written by another driver ({holder})"
            ) from None
        except OSError:  # Some network file systems have no locks. The claims still hold there.
            lock.close()
            return None
        return lock
