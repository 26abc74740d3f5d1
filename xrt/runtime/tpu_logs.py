"""Reads libtpu's log folder, which holds the only account of why a slice failed."""

import itertools
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

# Worker 0 is the session's master, and checks the health of the rest.
MISSED = re.compile(r"The task with address (\S+?):\d+ missed \d+ health checks")
# This worker only noticed the failure.
REPORTER = re.compile(r"detected TPU session error from worker (\S+?):\d+")
SLICE_FAILED = re.compile(r"Session is failing|(?:Detected failure|is detected:) SLICE_FAILURE_")
CORRUPTED = re.compile(r"SDC event.*checksum")  # From the flag set sdc_checker.
HALTED = re.compile(rf"A program or fatal error occurred|{CORRUPTED.pattern}")
_DECISIVE = re.compile("|".join(at.pattern for at in (MISSED, REPORTER, SLICE_FAILED, HALTED)))
# The severity, the month, the day and the time.
_HEADER = re.compile(r"([IWEF])(\d\d)(\d\d) (\d\d):(\d\d):(\d\d\.\d+) ")
_MOST_DECISIVE, _MOST_OTHERS = 600, 100  # The last of each, in one file.
_ENTRY_LINES, _LINE_CHARACTERS = 5, 2000


@dataclass(frozen=True)
class LogMarks:
    """Where a host's log folder stood before libtpu started. It also holds the logs of earlier jobs."""

    folder: str
    sizes: Mapping[str, int]
    worker_name: str | None  # What libtpu calls this host, where the cluster says.


@dataclass(frozen=True)
class LogEntry:
    text: str
    age: float = 0  # In seconds.


def mark(host: int) -> LogMarks:
    folder = os.environ.get("TPU_LOG_DIR") or "/tmp/tpu_logs"
    names = dict(enumerate(filter(None, os.environ.get("TPU_WORKER_HOSTNAMES", "").split(","))))
    return LogMarks(folder, _sizes(folder), names.get(int(os.environ.get("TPU_WORKER_ID") or host)))


def read(marks: LogMarks) -> dict[str, list[LogEntry]]:
    """The warnings and errors that each file has gained."""
    found = {}
    for name, size in _sizes(marks.folder).items():
        if size == (start := marks.sizes.get(name, 0)):
            continue
        try:
            with (path := Path(marks.folder, name)).open(errors="replace") as log:
                log.seek(start if start < size else 0)
                found[name] = entries_of(log, time.time() - path.stat().st_mtime)
        except OSError as error:  # Another user's. The rest may still name the host.
            found[name] = [LogEntry(f"xrt cannot read this file: {error}")]
    return found


def entries_of(lines: Iterable[str], age: float = 0) -> list[LogEntry]:
    """`age` is that of the last line. The rest are dated from it, since a log has no year and no zone."""
    decisive = deque[tuple[int, float, list[str]]](maxlen=_MOST_DECISIVE)
    others = deque[tuple[int, float, list[str]]](maxlen=_MOST_OTHERS)
    stamp, entry = 0.0, None
    for number, line in enumerate(" ".join(at[:_LINE_CHARACTERS].split()) for at in lines):
        if header := _HEADER.match(line):
            month, day, hour, minute, second = map(float, header.groups()[1:])
            # Too long across a month's end, which only makes an entry seem stale.
            stamp, entry = (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second, None
        if _DECISIVE.search(line):
            decisive.append((number, stamp, entry := [line]))
        elif header and header[1] != "I":
            others.append((number, stamp, entry := [line]))
        elif entry and line and len(entry) < _ENTRY_LINES:
            entry.append(line)
    kept = sorted(itertools.chain(decisive, others))
    return [LogEntry("\n".join(text), age + abs(stamp - (at or stamp))) for _, at, text in kept]


def _sizes(folder: str) -> dict[str, int]:
    """Without the links, which lead to the newest files. There is no folder until libtpu has run."""
    files = (at for at in Path(folder).glob("*") if at.is_file() and not at.is_symlink())
    return {at.name: at.stat().st_size for at in files}
