"""A run's reservation, and the gangs that take turns on it. Each starts when it is first needed."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Self

from xrt.config import flags
from xrt.config.schema import Config, PodConfig
from xrt.errors import InputError
from xrt.orchestrator import resumption
from xrt.orchestrator.drilling import check_drill
from xrt.orchestrator.pipelines import Pipeline
from xrt.orchestrator.planning.dry_run import cases_ahead
from xrt.orchestrator.planning.planner import PlannedCase, Planner, known_shape
from xrt.orchestrator.progress import Progress
from xrt.pod import rollcall
from xrt.pod.connection import connect
from xrt.pod.errors import GangError, PodError
from xrt.pod.gang import Gang
from xrt.pod.reservation import Reservation, Seat, reserve
from xrt.pod.target import Target
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.topology.subsets import PodShape
from xrt.wording import plural

Planners = Mapping[str | None, Planner]  # By side. A run that has no sides has one, under None.
_MOST_DEVICES_A_HOST = 8


class Gangs:
    """Leaving its `with` shuts down in the reverse order: the actors, the reservation, Ray."""

    latest: Gang  # The last that joined. Its hosts' facts outlive it.

    def __init__(
        self, planners: Planners, pipeline: Pipeline, target: Target, store: RunStore, progress: Progress
    ) -> None:
        self._planners, self._pipeline, self._target = planners, pipeline, target
        self._store, self._say = store, progress.say
        self.side = next(iter(planners))
        self._notes: dict[str | None, list[str]] = {}
        self._connection, self._holdings = contextlib.ExitStack(), contextlib.ExitStack()
        self._reservation: Reservation | None = None
        self._gang: Gang | None = None
        self._seats: Sequence[Seat] = ()
        self._is_connected = self._is_first = self._has_failed = self._is_new_turn = False
        self._is_routine = False  # Whether the attempt is only another turn.
        self.has_joined = False
        # Until a gang has joined, the counts alone, where those are known.
        self.shape: PodShape | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._connection, self._holdings:
            if self._gang:
                self._gang.kill()

    @property
    def _planner(self) -> Planner:
        return self._planners[self.side]

    @property
    def _config(self) -> Config:
        return self._planner.config

    def up(self, *, joined: bool = True) -> Gang:
        """A gang that has not joined leaves the chips free for the processes that it launches.

        After a GangError, from here or from the gang, call `dismiss`.
        """
        if self._gang and self._gang.has_joined and not joined:
            self._hand_over()
        gang = self._gang or self._start(joined)
        if joined and not gang.has_joined:
            self._join(gang)
        return gang

    def begin_turn(self, side: str) -> None:
        """What comes next runs in fresh processes with that side's config, as a new attempt."""
        try:
            self._hand_over()
        except GangError as error:  # The turn's cases are done, so this costs nothing.
            self._store.record(error.findings)
            self._end_gang()
        self.side, self._is_new_turn = side, True

    def dismiss(self) -> None:
        """What comes next is a new attempt, on the same hosts unless one is lost."""
        self._has_failed = True
        with self._span("dismissal"):
            self._end_gang()

    def finish(self) -> None:
        with self._span("shutdown"):
            try:
                if self._gang and self._gang.has_joined:
                    self._gang.leave()
            except PodError as error:
                # Every case is done, so the verdict stands.
                self._store.append("findings", map(asdict, error.findings))

    def _hand_over(self) -> None:
        with self._span("handover"):
            if self._gang and self._gang.has_joined:
                self._gang.leave()
            self._end_gang()

    def _end_gang(self) -> None:
        """Returns once the gang's processes have ended, so that their chips can be had again."""
        gang, self._gang, stuck = self._gang, None, list[Finding]()
        if gang:
            gang.kill()
            for host in gang.await_end():
                message = f"the process of {gang.seats[host]} was killed, and has not ended"
                stuck.append(Finding("stuck_process", message, host))
            self._store.append("findings", map(asdict, stuck))
        if stuck or not self._reservation or self._reservation.gone:
            self._reservation = None
            self._holdings.close()

    def _start(self, will_join: bool) -> Gang:
        if self._has_failed or self._is_new_turn:
            self._is_routine = not self._has_failed
            self._has_failed = self._is_new_turn = False
            self._store.next_attempt()
        self._is_first = not self._is_connected
        reservation = self._reservation = self._reservation or self._reserve()
        gang = self._gang = Gang(reservation, self._config, self._store.attempt, self.side)
        if not self.has_joined:
            self._plan(known_shape(self._target.pod, reservation.shape, len(gang.seats)))
        with self._span("roll_call"):
            gang.roll_call()
            gang.premap(self._bytes_to_premap(reservation))
        self._confirm_setup(gang)
        self._note_lost_flags(gang)
        if not will_join:
            self._announce(gang, plural(len(gang.seats), f"{gang.platform} host"))
        return gang

    def _join(self, gang: Gang) -> None:
        with self._span("join"):
            gang.join()
        self._plan(gang.shape)
        devices = plural(gang.devices_per_host, f"{gang.platform} device")
        self._announce(gang, f"{plural(len(gang.seats), 'host')} of {devices}")
        self.latest, self.has_joined = gang, True

    def _announce(self, gang: Gang, hosts: str) -> None:
        store = self._store
        store.describe(platform=gang.platform, status="incomplete", conclusion=None)
        record_hosts(store, gang)
        if not self._is_routine:
            self._say(f"Up: {hosts}" + f" (attempt {store.attempt})" * (store.attempt > 1))

    def _reserve(self) -> Reservation:
        with self._span("placement"):
            if not self._is_connected:
                self._connection.enter_context(connect(self._target))
                self._is_connected = True
            limit = self._config.timeouts.placement
            reservation = self._holdings.enter_context(
                reserve(self._target.pod, limit, self._say, self._seats)
            )
        self._seats, pod = reservation.seats, _describe(self._target.pod, reservation)
        check_drill(self._config.drill, self._planner.configured, len(self._seats))
        self._store.describe(pod=pod)
        self._target = resumption.pinned(self._target, pod, reservation.platform)
        return reservation

    def _plan(self, shape: PodShape | None) -> None:
        if shape:
            self.shape, cases = shape, first_cases(self._planners, self._pipeline, shape, shape.hosts)
            if self._store.is_resumed:
                resumption.refuse_changed_cases(self._store.location, self._store.planned.keys(), cases)
            self._store.plan(at.row() for at in cases if at.case.key not in self._store.planned)

    def _bytes_to_premap(self, reservation: Reservation) -> int:
        """A simulated slice gets the variables too, though nothing there reads them."""
        if not self._config.pod.premap or not (reservation.shape or reservation.platform == "tpu"):
            return 0
        devices = reservation.shape.devices_per_host if reservation.shape else _MOST_DEVICES_A_HOST
        stages = (stage for sweep in self._planner.configured.values() for stage in sweep.stages)
        return max((stage.premapped_bytes(devices) for stage in stages), default=0)

    def _note_lost_flags(self, gang: Gang) -> None:
        notes = flags.not_applied(self._config.pod.flags, gang.setup, on_cpu=gang.platform == "cpu")
        notes += flags.left_on_driver(rollcall.flags({}), gang.setup)
        self._notes[self.side] = [f"{self.side.upper()}: {note}" if self.side else note for note in notes]
        known, notes = (
            self._store.manifest.get("notes", []),
            [at for own in self._notes.values() for at in own],
        )
        if notes != known:
            self._store.describe(notes=notes)
            for note in (note for note in notes if note not in known):
                self._say(note)

    def _confirm_setup(self, gang: Gang) -> None:
        """The roll call shows only that the hosts agree with each other."""
        if changes := resumption.changes_on_hosts(self._store.appended("hosts"), self.side, gang.setup):
            message = f"the hosts differ from those that the run began on: {changes}"
            raise InputError(message) if self._is_first else PodError(Finding("mismatch", message))

    @contextlib.contextmanager
    def _span(self, name: str) -> Iterator[None]:
        started, began = time.time(), time.perf_counter()
        yield
        self._store.append(
            "events", [{"time": started, "name": name, "seconds": time.perf_counter() - began}]
        )


def first_cases(
    planners: Planners, pipeline: Pipeline, shape: PodShape | None, hosts: int | None
) -> list[PlannedCase]:
    """What a run stores as pending: for `xrt ab`, its first round. Refuses what does not suit the pod."""
    cases = []
    for side, planner in planners.items():
        check_drill(planner.config.drill, planner.configured, hosts, shape)
        cases += [at.in_turn(side, 1) if side else at for at in cases_ahead(planner, pipeline, shape)]
    return cases


def record_hosts(store: RunStore, gang: Gang) -> None:
    store.restate("devices", gang.device_rows())
    store.restate("hosts", gang.host_rows())


def _machines_of(store: RunStore) -> list[tuple[int, int, str]]:
    """Each attempt and host, with a name for its machine. A local pod's Ray is a new node for each driver."""
    machine = "hostname" if store.manifest["pod"]["kind"] == "local" else "node_id"
    return [(row["attempt"], row["host"], row[machine]) for row in store.appended("hosts").to_pylist()]


def machines_now(store: RunStore) -> dict[int, str]:
    return {host: machine for _, host, machine in _machines_of(store)}


def replaced_machines(store: RunStore) -> set[tuple[int, int]]:
    """Each attempt and host whose machine is known to have left the pod since."""
    now = machines_now(store)
    return {(attempt, host) for attempt, host, was in _machines_of(store) if was != now[host]}


def _describe(pod: PodConfig, reservation: Reservation) -> dict[str, object]:
    shape = reservation.shape
    of_slices = {"accelerator": shape.accelerator, "topology": shape.topology} if shape else {}
    return {"kind": pod.kind, "hosts": len(reservation.seats), "slices": pod.slices, **of_slices}
