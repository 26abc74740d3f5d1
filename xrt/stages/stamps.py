"""What a file held, and whether it still does."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Stamp:
    path: Path
    state: tuple[int, ...]
    digest: str | None

    @classmethod
    def of(cls, path: Path, *, is_digested: bool = True) -> Self:
        """A process reads a file again only once its state has changed."""
        state = _state(path)
        return cls(path, state, _digest(path, state) if is_digested else None)

    @property
    def has_changed(self) -> bool:
        """A file that was written again with the same bytes has not."""
        try:
            state = _state(self.path)
            return state != self.state and (not self.digest or _digest(self.path, state) != self.digest)
        except OSError:
            return True


def _state(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@functools.cache
def _digest(path: Path, state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
