"""Temporary storage for per-device data, so that memory does not grow with the number of cases."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable
from typing import TypeVar

from xrt.errors import StoreError

T = TypeVar("T")
_BYTES_IN_MEMORY = 2**20  # A small run never touches the disk.


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115

    def put(self, value: T) -> Callable[[], T]:
        """Returns a function that reads the value back, until the spool is closed."""
        try:
            start = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise StoreError(f"cannot write a temporary file ({error}); TMPDIR chooses its folder") from error

        def load() -> T:
            self._file.seek(start)
            loaded: T = pickle.load(self._file)
            return loaded

        return load

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Closing repeats a flush that `put` has already reported.
            self._file.close()
