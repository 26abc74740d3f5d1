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
        self._codes, self._lost = {}, None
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
        return self._call("stop_launched", dict.fromkeys(self.hosts, ()))

    def _ask_libtpu(self) -> int | None:
        """Raises GangError if the pod is at fault, and not the program."""
        evidence = self._gang.actors.evidence_of_logs(f"during stage {self._stage}", self.hosts)
        missing, halts = slice_blame.missing_worker(evidence), slice_blame.halted_chips(evidence)
        is_programs = any(finding.kind == "aborted" for finding in halts)
        if not is_programs and (halts or (missing and missing[0] not in self._codes)):
            raise GangError(*blame(evidence), logs=evidence.libtpu.files)
        return missing[0] if missing and self._codes.get(missing[0]) else None

    def _call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
        self._on_call()
        return self._gang.actors.call(method, arguments, f"during stage {self._stage}")
