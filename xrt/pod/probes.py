"""Tasks that run on a host's node, outside its process. They import little, so that they start fast."""

import contextlib
import re
import shutil
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from xrt.runtime import tpu_logs
from xrt.runtime.crashes import LOG_BYTES
from xrt.runtime.tpu_logs import LogEntry, LogMarks

_LOOK_SECONDS = 1
_DUMP_SECONDS = 5
_STACK_LINES = 14
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1
# An idle host uses a hundredth of a core or two.
BUSY_SHARE_OF_A_CORE = 0.05


@dataclass(frozen=True)
class HostProcess:
    """A host's process. Its start tells it from a later one with the same id."""

    pid: int
    started: float
    log: str
    libtpu: LogMarks | None = None  # Once it, or a program that it launches, may have started libtpu.

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            # The start is reckoned from the time of boot, which moves a little when the clock is set.
            if abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


@dataclass(frozen=True)
class Sight:
    """A process that does not answer, as seen from outside."""

    is_stopped: bool
    is_busy: bool
    stack: str


@dataclass(frozen=True)
class HostLogs:
    errors: str  # The end of its standard error, where an abort in XLA or JAX leaves its only trace.
    libtpu: dict[str, list[LogEntry]]  # By file.


def logs_of(identity: HostProcess) -> HostLogs:
    with Path(identity.log).open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - LOG_BYTES))
        errors = log.read().decode(errors="replace")
    return HostLogs(errors, tpu_logs.read(identity.libtpu) if identity.libtpu else {})


def look_at(identity: HostProcess) -> Sight | None:
    """None if it has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process := identity.process():
            is_busy = process.cpu_percent(_LOOK_SECONDS) > 100 * BUSY_SHARE_OF_A_CORE
            is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return Sight(is_stopped, is_busy and not is_stopped, "" if is_busy else stack_of(identity.pid))
    return None


def stack_of(pid: int) -> str:
    """By py-spy, which comes with Ray. It is empty where a container forbids reading another process."""
    spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy") or "py-spy"
    try:
        command = [spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)]
        dump = subprocess.run(command, capture_output=True, text=True, timeout=_DUMP_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    threads = [
        re.findall(r"^ +(\S+) \((.+):(\d+)\)$", at, re.MULTILINE) for at in dump.stdout.split("\nThread ")
    ]
    deepest = max(threads, key=len)[:_STACK_LINES]
    return "\n".join(f'  File "{file}", line {line}, in {name}' for name, file, line in reversed(deepest))


def end(identity: HostProcess) -> None:
    """Returns once it is gone. Ray cannot make a stopped process leave by asking it."""
    # A kill that came before Ray's own would have Ray print that a worker has crashed.
    patience = time.monotonic() + _GRACE_SECONDS
    while process := identity.process():
        if time.monotonic() > patience:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_POLL_SECONDS)
