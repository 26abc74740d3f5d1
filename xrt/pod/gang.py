"""A gang: one actor on each host, joined by `jax.distributed`. It lives or dies whole."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import ray

from xrt.config import premapping
from xrt.config.flags import load_flag_sets
from xrt.config.schema import Config, DrillConfig
from xrt.errors import InputError
from xrt.harness import carried
from xrt.harness.arrays import Block, Layout
from xrt.harness.case import Case
from xrt.harness.user_code import UserError
from xrt.pod import chips, clocks, rollcall
from xrt.pod.actors import Actors
from xrt.pod.deadline import Deadline
from xrt.pod.errors import PodError
from xrt.pod.gathering import Gathered, Report, gather
from xrt.pod.host import Roster
from xrt.pod.machine import Room
from xrt.pod.probes import HostProcess
from xrt.pod.pulse import Pulse
from xrt.pod.reservation import Reservation
from xrt.results.tables import Finding
from xrt.runtime.shardings import Index
from xrt.runtime.startup import Backend, Membership
from xrt.topology.subsets import PodShape
from xrt.topology.wiring import Site, Wiring
from xrt.wording import first_line

_LEAVE_SECONDS = 30
_CHIPS_SECONDS = 30
# JAX's own limits fall after ours, so that the driver, which can name a host, speaks first.
_MARGIN_SECONDS = 60


class Gang:
    """Call `roll_call`, then `join`, run cases, then `leave`. Always call `kill`.

    Until it joins it holds no chips, and can launch processes that do.
    """

    def __init__(
        self, reservation: Reservation, config: Config, attempt: int, side: str | None = None
    ) -> None:
        self._reservation, self._config, self._attempt, self._side = reservation, config, attempt, side
        self.seats = reservation.seats
        self.platform = reservation.platform
        self._process_ids = config.pod.process_ids_for(len(self.seats))
        self.actors = Actors(reservation, config.pod, config.timeouts)
        self._answers: dict[int, dict[str, Any]] = {}
        self._backends: dict[int, Backend] = {}
        self.rooms: dict[int, Room] = {}
        self.has_joined = False

    @property
    def _startup(self) -> Deadline:
        """Anew for each step, since a gang may join long after its roll call."""
        return Deadline(self._config.timeouts.startup, "timeouts.startup")

    def roll_call(self) -> None:
        """Every host has finished its imports before any waits for another."""
        sets = load_flag_sets(self._config.pod.flags)
        try:
            self._answers = self.actors.call_all(
                "roll_call", sets, doing="while starting", limit=self._startup
            )
        except UserError as error:
            raise InputError(f"pod.python: {first_line(error)}") from None
        setups = {host: answer["versions"] | answer["flags"] for host, answer in self._answers.items()}
        if findings := rollcall.mismatches(
            setups, rollcall.versions() | rollcall.flags(sets), self.actors.names
        ):
            raise PodError(*findings)
        for host, answer in self._answers.items():
            self.actors.identities[host] = HostProcess(answer["pid"], answer["started"], answer["log"])
        if self.platform == "tpu":
            shape = self._reservation.shape
            rollcall.confirm_chips(self._answers, self.actors.names, shape.chips_per_host if shape else 1)
        self.await_chips()
        self.clocks = clocks.offsets(
            [seat.host for seat in self.seats],
            lambda hosts: self.actors.call(
                "clock", dict.fromkeys(hosts, ()), "while reading clocks", self._startup
            ),
        )

    def premap(self, under_way: int) -> None:
        """For transfers of that many bytes on each host, if any. All get what fits the smallest host."""
        smallest = min(self._answers, key=lambda host: self._answers[host]["memory_bytes"])
        memory, given = (self._answers[smallest][name] for name in ("memory_bytes", "flags"))
        if self.platform == "tpu":
            premapping.refuse_beyond(memory, self.actors.names[smallest], given)
        if under_way and (variables := premapping.variables_for(under_way, memory, given)):
            self.actors.call_all("set_variables", variables, doing="while starting", limit=self._startup)
            for answer in self._answers.values():
                answer["flags"] |= variables

    def await_chips(self) -> None:
        if self.platform == "tpu":
            self.confirm_chips_are_free(chips.DEVICE_FILES, _CHIPS_SECONDS)

    def confirm_chips_are_free(self, files: str, seconds: float) -> None:
        doing, names = "while waiting for the chips", self.actors.names
        holders = self.actors.call_all("chip_holders", files, seconds, doing=doing, limit=self._startup)
        if findings := [
            Finding(
                "tpu_held", f"the TPU of {names[host]} is held: {'; '.join(found)}. xrt will not end it", host
            )
            for host, found in holders.items()
            if found
        ]:
            raise PodError(*findings)

    def join(self) -> None:
        doing, limit, numa = "while starting JAX", self._startup, self._config.pod.numa_interleave
        members = self.memberships([seat.host for seat in self.seats])
        self.mark_libtpu_logs()
        self.has_joined = True
        self.confirm_backends(
            self.actors.call("join", {at: [members[at], numa] for at in members}, doing, limit)
        )
        jax_ids = [[device.jax_id for device in backend.devices] for backend in self._backends.values()]
        self.wiring = Wiring(
            [
                Site(seat.host, seat.slice, device.coords)
                for seat in self.seats
                for device in self._backends[seat.host].devices
            ],
            self.device_kind if self.platform == "tpu" else None,
        )
        self.actors.sites = self.wiring.sites
        patience = self._config.timeouts.case + self._config.timeouts.compile + _MARGIN_SECONDS
        roster = Roster(
            self._process_ids,
            jax_ids,
            self.wiring,
            self._attempt,
            patience,
            self._config.trace,
            self._config.runtime.static_dispatch_backends,
            carried.PICKLED,
        )
        # It grows with the pod, so it is pickled once and not for each host.
        self.rooms = self.actors.call_all("take_roster", ray.put(roster), doing=doing, limit=limit)

    def mark_libtpu_logs(self) -> None:
        self.actors.mark_libtpu_logs(self._startup)

    def memberships(self, hosts: Sequence[int]) -> dict[int, Membership]:
        """For a new JAX job on these hosts."""
        ranked = sorted(hosts, key=self._process_ids.__getitem__)
        coordinator, patience = self.free_endpoint(ranked[0]), self._config.timeouts.startup + _MARGIN_SECONDS
        return {
            host: Membership(
                coordinator=coordinator,
                address=self.seats[host].node.address,
                processes=len(hosts),
                process_id=ranked.index(host),
                platform=self.platform,
                cpu_devices=self._config.pod.devices_per_host,
                timeout_seconds=patience,
            )
            for host in hosts
        }

    def free_endpoint(self, host: int) -> str:
        asked = {host: [self.seats[host].node.address]}
        return str(self.actors.call("free_endpoint", asked, "while finding a port", self._startup)[host])

    def confirm_backends(self, backends: Mapping[int, Backend]) -> None:
        """Its own, or those of the processes that it has launched."""
        names, wanted = self.actors.names, self._wanted_devices()
        if findings := rollcall.confirm_backends(backends, names, self.platform, wanted):
            raise PodError(*findings)
        if len(backends) == len(self.seats):
            self._backends = dict(sorted(backends.items()))

    @property
    def setup(self) -> dict[str, str]:
        """The versions and flags that every host gave in the roll call."""
        return dict(self._answers[0]["versions"] | self._answers[0]["flags"])

    @property
    def devices_per_host(self) -> int:
        return len(self._backends[0].devices)

    @property
    def device_kind(self) -> str:
        return self._backends[0].devices[0].kind

    @cached_property
    def shape(self) -> PodShape:
        return PodShape.of(self.wiring)

    def host_rows(self) -> list[dict[str, Any]]:
        return [
            {
                "host": seat.host,
                "slice": seat.slice,
                "worker_id": seat.node.worker_id,
                "process_index": self._backends[seat.host].process_index if self._backends else None,
                "hostname": seat.node.hostname,
                "address": seat.node.address,
                "node_id": seat.node.node_id,
                "pid": self._answers[seat.host]["pid"],
                "platform": self.platform,
                "versions": json.dumps(self._answers[seat.host]["versions"]),
                "flags": json.dumps(self._answers[seat.host]["flags"]),
                "numa": self.rooms[seat.host].numa if self.rooms else None,
                "clock_offset_seconds": self.clocks[seat.host].seconds,
                "clock_error_seconds": self.clocks[seat.host].error_seconds,
                "side": self._side,
            }
            for seat in self.seats
        ]

    def device_rows(self) -> list[dict[str, Any]]:
        held = [(host, device) for host, backend in self._backends.items() for device in backend.devices]
        return [
            {"host": host, "device": ordinal, **vars(device)} for ordinal, (host, device) in enumerate(held)
        ]

    def memcpy_seconds(self, size_bytes: int) -> float:
        """On one host, while the others are idle."""
        arguments = {0: [size_bytes]}
        answers = self.actors.call("memcpy_seconds", arguments, "while timing memcpy")
        return float(answers[0])

    def ask_sandbox(self, host: int, *question: Any) -> Any:
        """The host only waits for its sandbox, which looks like a stall. So the sandbox keeps the time."""
        seconds = self._config.timeouts.case
        limit, doing = Deadline(seconds + _MARGIN_SECONDS, "timeouts.case"), "while computing a reference"
        answer = self.actors.call("ask_sandbox", {host: (seconds, *question)}, doing, limit)[host]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def expect(self, hosts: Sequence[int], layouts: Mapping[str, Layout]) -> dict[int, dict[str, set[Index]]]:
        """Tells the hosts of the next case's arrays. Each answers with the parts that it wants."""
        arguments = dict.fromkeys(hosts, (hosts, layouts))
        return self.actors.call("expect", arguments, "while laying out inputs")

    def deliver(self, name: str, pieces: Mapping[Index, Block], wanted: Mapping[int, set[Index]]) -> None:
        stored = {part: ray.put(piece) for part, piece in pieces.items()}  # Once, however many want it.
        shares = {host: {part: stored[part] for part in wanted[host] & stored.keys()} for host in wanted}
        arguments = {host: (name, list(share), *share.values()) for host, share in shares.items() if share}
        self.actors.call("receive", arguments, f"while receiving {name}")

    def kept_parts(self, hosts: Sequence[int], name: str) -> dict[Index, int]:
        """A host for each part of an array that a case's preparation has left."""
        held = self.actors.call("kept_parts", dict.fromkeys(hosts, (name,)), f"while sending {name}")
        return {part: host for host in sorted(held, reverse=True) for part in held[host]}

    def kept_block(self, host: int, name: str, part: Index, box: Index) -> Block:
        answers = self.actors.call("kept_block", {host: (name, part, box)}, f"while sending {name}")
        block: Block = answers[host]
        return block

    def run_case(
        self,
        case: Case,
        hosts: Sequence[int],
        brief: object,
        drill: DrillConfig | None,
        while_running: Callable[[list[Mapping[str, Any]]], None],
    ) -> Gathered:
        """Gathers the tables of those hosts. `while_running` is shown the failed checks so far."""

        def observe(pulses: Mapping[int, Pulse], reports: Mapping[int, Report]) -> None:
            latest: dict[int, Pulse | Report] = {**pulses, **reports}
            rows = (row for host in sorted(latest) for row in latest[host].wrong)
            while_running([row for row in rows if (row["stage"], row["case_id"]) == case.key])

        arguments = {at: (case, hosts, brief, drill if drill and drill.host == at else None) for at in hosts}
        return gather(self.actors.call("run_case", arguments, f"during stage {case.stage}", observe=observe))

    def leave(self) -> None:
        self.actors.call_all("leave", doing="while shutting down", limit=Deadline(_LEAVE_SECONDS, "shutdown"))

    def kill(self) -> None:
        self.actors.kill()

    def await_end(self) -> list[int]:
        """After `kill`. Returns the hosts whose processes would not end."""
        return self.actors.await_end()

    def _wanted_devices(self) -> int | None:
        if self.platform == "cpu":
            return self._config.pod.devices_per_host
        return self._reservation.shape.devices_per_host if self._reservation.shape else None
