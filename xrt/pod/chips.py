"""Finds who holds this machine's TPU chips. Such a process is reported, and never ended."""

import contextlib
import os
import re
from pathlib import Path

import psutil
import tenacity

DEVICE_FILES = r"/dev/(accel\d+|vfio/(\d+|devices/vfio\d+))"
# What libtpu says when it finds them taken.
TAKEN = re.compile(r"already in use by|Device or resource busy")
_COMMAND_CHARACTERS = 200


def holders(files: str) -> list[str]:
    """Those that this process may see: another container's or another user's can be hidden."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and (held := _open_files(process.pid, files)):
                command = " ".join(process.cmdline())[:_COMMAND_CHARACTERS]
                found.append(
                    f"process {process.pid} of {process.username()} ({command}) has {min(held)} open"
                )
    return found


def holders_after_waiting(files: str, seconds: float) -> list[str]:
    """The last job's process may only be slow to end."""
    waiting = tenacity.Retrying(
        retry=tenacity.retry_if_result(bool),
        wait=tenacity.wait_fixed(0.5),
        stop=tenacity.stop_after_delay(seconds),
        retry_error_callback=lambda state: holders(files),
    )
    return waiting(holders, files)


def _open_files(pid: int, files: str) -> list[str]:
    names = []
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
            names.append(str(entry.readlink()))
    return [name for name in names if re.fullmatch(files, name)]
