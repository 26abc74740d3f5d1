"""The driver's side of the processes that a gang launches for a stage, one on each host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from xrt.config.schema import Config
from xrt.harness.launching import Glimpse, Launch, News, Remains
from xrt.pod import slice_blame
from xrt.pod.blame import blame
from xrt.pod.errors import GangError
from xrt.pod.gang import Gang
from xrt.pod.slice_logs import SliceLogs
from xrt.runtime.startup import Backend, Membership


class Launched:
    """A `Processes`. Any call raises GangError if a host itself is lost. `on_call` is called often."""

    def __init__(
        self, gang: Gang, hosts: Sequence[int], config: Config, stage: str, on_call: Callable[[], None]
    ) -> None:
        self._gang, self._pod, self._stage, self._on_call = gang, config.pod, stage, on_call
        self.hosts, self.timeouts = hosts, config.timeouts
        self._codes: dict[int, int | None] = {}  # Of the processes that have ended.
        self._lost: int | None = None  # The host of one that failed, and that libtpu then missed.
        self._libtpu = SliceLogs()  # As of the last that failed.
        self.names: Mapping[int, str] = gang.actors.names

    def free_endpoint(self, host: int) -> str:
        return self._gang.free_endpoint(host)

    def memberships(self) -> dict[int, Membership]:
        return self._gang.memberships(self.hosts)

    def confirm(self, backends: Mapping[int, Backend]) -> None:
        self._gang.confirm_backends(backends)

    def start(self, launches: Mapping[int, Launch]) -> None:
        """All hosts are ready before any starts, since a program may wait only briefly for its peers."""
        is_tpu = self._gang.platform == "tpu"
        self._gang.await_chips()
        self._gang.mark_libtpu_logs()
        self._codes, self._lost, self._libtpu = {}, None, SliceLogs()
        self._call("make_way", dict.fromkeys(launches, (is_tpu, self._pod.numa_interleave)))
        shared = str(Path.cwd()), None if is_tpu else self._pod.devices_per_host
        self._call("launch", {host: (launch, *shared) for host, launch in launches.items()})

    def listen(self, hosts: Collection[int], message: object = None) -> dict[int, News]:
        heard: dict[int, News] = self._call("listen_to_launched", dict.fromkeys(hosts, (message,)))
        ended = {host: at.ending.code for host, at in heard.items() if at.ending and host not in self._codes}
        self._codes |= ended
        if any(ended.values()):
            self._lost = self._ask_libtpu()
        for host, news in heard.items():
            if news.ending:
                when = news.ending.time - self._gang.clocks[host].seconds
                ending = replace(news.ending, time=when, is_peers_fault=self._lost not in (None, host))
                heard[host] = replace(news, ending=ending)
        return heard

    def stacks(self, hosts: Collection[int], *, if_raised: bool = False) -> dict[int, Glimpse]:
        seen = self._call("stacks_of_launched", dict.fromkeys(hosts, (if_raised,)))
        return {host: own for host, own in seen.items() if own}

    def stop(self) -> dict[int, Remains]:
        remains: dict[int, Remains] = self._call("stop_launched", dict.fromkeys(self.hosts, ()))
        for host, own in remains.items():
            if text := self._libtpu.text_of(host):
                remains[host] = replace(own, log=own.log + f"\n[From libtpu's log folder]\n{text}".encode())
        return remains

    def _ask_libtpu(self) -> int | None:
        """Raises GangError if the pod is at fault, and not the program."""
        evidence = self._gang.actors.evidence_of_logs(f"during stage {self._stage}", self.hosts)
        self._libtpu, missing = evidence.libtpu, slice_blame.missing_worker(evidence)
        missed = missing[0] if missing and self._libtpu.failure else None
        # A program that exits by itself has got over any halt, or reports it.
        was_ended = self._libtpu.failure or any(code and code < 0 for code in self._codes.values())
        is_a_chips = was_ended and any(at.kind != "aborted" for at in slice_blame.halted_chips(evidence))
        is_lost = missed is not None and missed not in self._codes
        if slice_blame.corrupted_chips(evidence) or is_lost or (is_a_chips and missed is None):
            raise GangError(*blame(evidence), logs=self._libtpu.files)
        return missed if missed is not None and self._codes[missed] else None

    def _call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
        self._on_call()
        return self._gang.actors.call(method, arguments, f"during stage {self._stage}")
