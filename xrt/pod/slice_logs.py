"""What libtpu's logs on all hosts say together, with its workers' addresses mapped to hosts."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from xrt.runtime import tpu_logs
from xrt.runtime.tpu_logs import LogEntry

# A worker can miss a check and recover. And once the session has failed, its victims miss theirs.
_BEFORE_SECONDS, _AFTER_SECONDS = 60, 1
_CHIP = re.compile(r"\b(\d+)x(\d+)x(\d+)_[A-Z]+\d+")
_PHYSICAL = re.compile(r"Physical location:\s*([\w:]+)")
_IP = re.compile(r"ipv[46]:\[?([\w.:]+?)\]?:\d+\b(?![\w.]|:\w)")
# GKE's jobs, KubeRay and TPU VMs all end a worker's name with its id.
_WORKER_ID = re.compile(r"[^.]*\D-(?:\d+-)*(\d+)(?:\.|$)")


@dataclass(frozen=True)
class Worker:
    """All that libtpu may call a host, or name its log files by."""

    slice: int
    worker_id: int
    hostname: str
    address: str
    name: str | None = None
    pid: int | None = None


@dataclass(frozen=True)
class Quote:
    host: int | None  # Whose log it is in. None if several hosts share that file.
    text: str
    age: float = 0

    def __str__(self) -> str:
        return f"libtpu's log{f' on host {self.host}' * (self.host is not None)} says:\n{self.text}"

    @property
    def coords(self) -> tuple[int, ...] | None:
        return tuple(map(int, found.groups())) if (found := _CHIP.search(self.text)) else None

    @property
    def chip(self) -> str:
        physical = _PHYSICAL.search(self.text)
        words = f"chip {','.join(map(str, self.coords))}" if self.coords else "a chip"
        return words + (f" (physical location {physical[1]})" if physical else "")


@dataclass(frozen=True)
class SliceLogs:
    workers: Mapping[int, Worker] = field(default_factory=dict)
    quotes: Sequence[Quote] = ()

    @classmethod
    def of(cls, workers: Mapping[int, Worker], read: Mapping[int, Mapping[str, Sequence[LogEntry]]]) -> Self:
        """Hosts on one machine or one network disk share a folder. A file's name ends in its writer's pid."""
        seen = Counter(
            (name, at.text) for files in read.values() for name in files for at in set(files[name])
        )
        quotes: dict[tuple[int | None, str], Quote] = {}  # An error is in the files of three severities.
        for host, files in read.items():
            for name, entries in files.items():
                writers = [at for at, own in workers.items() if name.endswith(f".{own.pid}")]
                for entry in entries:
                    is_shared = seen[name, entry.text] > 1
                    owner = host if not is_shared else writers[0] if len(writers) == 1 else None
                    known = quotes.setdefault(
                        (owner, entry.text), quote := Quote(owner, entry.text, entry.age)
                    )
                    quotes[owner, entry.text] = max(known, quote, key=lambda at: at.age)
        return cls(workers, list(quotes.values()))

    def text_of(self, host: int | None) -> str:
        return "".join(f"{at.text}\n" for at in self.quotes if at.host == host)

    @property
    def files(self) -> dict[str, str]:
        hosts = dict.fromkeys(at.host for at in self.quotes)
        return {"shared.log" if at is None else f"host-{at}.log": self.text_of(at) for at in hosts}

    @property
    def failure(self) -> Quote | None:
        """The first word that the slice has failed."""
        return next((at for at in self.quotes if tpu_logs.SLICE_FAILED.search(at.text)), None)

    @property
    def halts(self) -> list[Quote]:
        """The session's master may pass on another host's."""
        own = (at for at in self.quotes if not tpu_logs.SLICE_FAILED.search(at.text.partition("\n")[0]))
        return [at for at in own if tpu_logs.HALTED.search(at.text)]

    @property
    def misses(self) -> dict[int | str, Quote]:
        """By the host that missed a health check, or by its address if that is not one of ours."""
        failed: dict[int | None, float] = {}
        for quote in (at for at in self.quotes if tpu_logs.SLICE_FAILED.search(at.text)):
            failed[quote.host] = max(quote.age, failed.get(quote.host, 0))
        found = [(at, missed[1]) for at in self.quotes if (missed := tpu_logs.MISSED.search(at.text))]
        return {
            self._host_at(address, at): at
            for at, address in reversed(found)
            if -_AFTER_SECONDS <= at.age - failed.get(at.host, 0) <= _BEFORE_SECONDS
        }

    @property
    def reporters(self) -> set[int | str]:
        found = ((at, tpu_logs.REPORTER.search(at.text)) for at in self.quotes)
        return {self._host_at(reported[1], at) for at, reported in found if reported}

    def _host_at(self, address: str, quote: Quote) -> int | str:
        """By the surest sign that fits exactly one host. Each slice has a master of its own."""
        home = None if quote.host is None else self.workers[quote.host].slice
        near = {host: at for host, at in self.workers.items() if home in (None, at.slice)}
        label, numbered = address.partition(".")[0], _WORKER_ID.match(address)
        ips = {address.strip("[]"), *_IP.findall(quote.text)}
        for fitting in (
            [host for host, at in near.items() if at.name == address],
            [host for host, at in near.items() if at.address in ips],
            [host for host, at in near.items() if at.hostname.partition(".")[0] == label],
            [
                host
                for host, at in near.items()
                if not at.name and numbered and at.worker_id == int(numbered[1])
            ],
        ):
            if len(fitting) == 1:
                return fitting[0]
        return address
