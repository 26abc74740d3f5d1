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


@contextlib.contextmanager
def plain_errors(*also_incomplete: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (InputError, StoreError, *also_incomplete)
    try:
        yield
    except expected as error:
        print(f"xrt: {printable(redacted(str(error)))}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FOR_STATUS["incomplete"])


def end_unread(error: StoreError | KeyboardInterrupt) -> NoReturn:
    """Ends `run` or `resume` when there is no stored run to take the last line from."""
    out = platform = None
    if isinstance(error, StoreError):
        out, platform = error.out, error.platform
        print(f"xrt: {printable(redacted(str(error)))}", file=sys.stderr)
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
