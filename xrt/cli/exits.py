"""Exit codes, and how errors and signals become them."""

import contextlib
import json
import shlex
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from xrt.errors import InputError, StoreError
from xrt.redaction import redacted
from xrt.wording import printable

BAD_INPUT = 2
FOR_STATUS = {"passed": 0, "failed": 1, "incomplete": 3}


def print_error(message: str) -> None:
    print(f"xrt: {printable(redacted(message))}", file=sys.stderr)


@contextlib.contextmanager
def plain_errors(*also_incomplete: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (InputError, StoreError, *also_incomplete)
    try:
        yield
    except expected as error:
        print_error(str(error))
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FOR_STATUS["incomplete"])


def end_unread(error: StoreError | KeyboardInterrupt) -> NoReturn:
    """Ends `run` or `resume` when the run cannot be read, and still prints the final JSON line."""
    out = platform = None
    if isinstance(error, StoreError):
        out, platform = error.out, error.platform
        print_error(str(error))
    if out:
        print(f"To go on: xrt resume {printable(shlex.quote(out))}")
    print(json.dumps({"status": "incomplete", "platform": platform, "out": out}), flush=True)
    sys.exit(FOR_STATUS["incomplete"])


def stop_on_signals() -> None:
    """SIGTERM and a closed terminal then unwind as Ctrl-C does, so that clean-up runs."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, interrupt)
