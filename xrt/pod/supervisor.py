"""On a host: one launched program, with its log, its pipe and its scratch folder."""

import contextlib
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from xrt.harness.launching import SCRATCH, Ending, Glimpse, Launch, News, Remains
from xrt.harness.scorecard import LOG_HEAD_BYTES, LOG_TAIL_BYTES, cut_log
from xrt.pod import keeper, probes
from xrt.redaction import redacted
from xrt.runtime import crashes

_LISTEN_SECONDS = 0.25
_FLUSH_SECONDS = 5
_MOST_STACKS = 4


class Supervised:
    def __init__(self, launch: Launch, variables: Mapping[str, str], folder: str) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="xrt-"))
        words = [word.replace(SCRATCH, str(self._scratch)) for word in launch.words]
        (self._keeper, keepers), (self._pipe, programs) = multiprocessing.Pipe(), multiprocessing.Pipe()
        with keepers, programs:
            passed = [keepers.fileno()]
            if launch.module:
                passed.append(programs.fileno())
                words = [sys.executable, "-m", launch.module, str(programs.fileno()), *words]
            starter = subprocess.Popen(
                [sys.executable, "-P", keeper.__file__, *map(str, passed)],
                cwd=folder,
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        # Until the starter has ended, the keeper would be killed with this process's other descendants.
        starter.wait()
        self._head, self._tail, self._is_cut = bytearray(), bytearray(), False
        self._ending: Ending | None = None
        self._reader = threading.Thread(target=self._read_log, args=[starter], daemon=True)
        self._reader.start()
        self._keeper.send((words, dict(variables), str(self._scratch)))
        self._keepers_id: int = self._keeper.recv()

    def listen(self, message: object) -> News:
        messages = []
        # A program that has ended has hung up, and the keeper tells of that.
        with contextlib.suppress(ConnectionError):
            if message is not None and not self._pipe.closed:
                self._pipe.send(message)
        if not self._ending:
            wait([at for at in (self._pipe, self._keeper) if not at.closed], _LISTEN_SECONDS)
        has_ended = not self._ending and self._keeper.poll()
        try:
            while not self._pipe.closed and self._pipe.poll():
                messages.append(self._pipe.recv())
        except (EOFError, OSError):
            self._pipe.close()
        if has_ended:
            self._note_ending()
        return News(messages, self._ending)

    def stacks(self, if_raised: bool) -> Glimpse | None:
        if if_raised and not crashes.last_raised(self._log_end()):
            return None
        processes = psutil.Process(self._keepers_id).children(recursive=True)[:_MOST_STACKS]
        stacks = filter(None, (probes.stack_of(process.pid) for process in processes))
        return Glimpse("\nand another of its processes:\n".join(stacks), self._log_end())

    def stop(self) -> Remains:
        if not self._ending:
            self._keeper.send("stop")
            self._note_ending()
        files = {
            path.relative_to(self._scratch).as_posix(): path.read_bytes()
            for path in sorted(self._scratch.rglob("*"))
            if path.is_file()
        }
        self._keeper.close()
        self._pipe.close()
        # Some secrets are known here alone.
        log = redacted(self._log().decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return Remains(log, files)

    def _note_ending(self) -> None:
        code, when = self._keeper.recv()
        self._reader.join(_FLUSH_SECONDS)
        if isinstance(code, str):
            self._ending = Ending(f"could not start: {code}", None, when, "")
        else:
            self._ending = Ending(_how(code), code, when, self._log_end())

    def _read_log(self, starter: "subprocess.Popen[bytes]") -> None:
        """In memory and bounded, so that a program that never stops writing fills no disk."""
        assert starter.stdout
        with starter:
            while chunk := starter.stdout.read1():  # type: ignore[attr-defined]
                room = LOG_HEAD_BYTES - len(self._head)
                self._head += chunk[:room]
                self._tail += chunk[room:]
                self._is_cut |= len(self._tail) > LOG_TAIL_BYTES
                del self._tail[:-LOG_TAIL_BYTES]

    def _log(self) -> bytes:
        head, tail = bytes(self._head), bytes(self._tail)
        return cut_log(head, tail) if self._is_cut else head + tail

    def _log_end(self) -> str:
        return redacted(self._log()[-crashes.LOG_BYTES :].decode(errors="replace"))


def _how(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {at.value: at.name for at in signal.Signals}
    return f"was ended by {names.get(-code, f'signal {-code}')}"
