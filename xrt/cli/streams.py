"""Standard output and error, for a reader that may leave early, as `head` does."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Unbreakable:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping_what_is_unread():
            return self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping_what_is_unread():
            self._stream.flush()

    @contextlib.contextmanager
    def _dropping_what_is_unread(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


def outlast_readers() -> None:
    """A command then finishes its work, and its exit code stays its verdict."""
    sys.stdout, sys.stderr = (stream and _Unbreakable(stream) for stream in (sys.stdout, sys.stderr))
