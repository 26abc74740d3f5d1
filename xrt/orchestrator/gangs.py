"""A run's gangs, one at a time. Each starts when it is first needed, on a pod like the first one's."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Self

from xrt.config.schema import PodConfig
from xrt.errors import InputError
from xrt.orchestrator import resumption
from xrt.orchestrator.drilling import check_drill
from xrt.orchestrator.pipelines import Pipeline
from xrt.orchestrator.planning.dry_run import cases_ahead
from xrt.orchestrator.planning.planner import Planner, known_shape
from xrt.orchestrator.progress import Progress
from xrt.pod.connection import connect
from xrt.pod.errors import PodError
from xrt.pod.gang import Gang
from xrt.pod.reservation import Reservation, Seat, reserve
from xrt.pod.target import Target
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.topology.subsets import PodShape
from xrt.wording import plural


class Gangs:
    """Leaving its `with` shuts down in the reverse order: the actors, the reservation, Ray."""

    latest: Gang  # The last that came up. Its shape and its hosts' facts outlive it.

    def __init__(
        self, planner: Planner, pipeline: Pipeline, target: Target, store: RunStore, progress: Progress
    ) -> None:
        self._config, self._planner, self._pipeline, self._target = planner.config, planner, pipeline, target
        self._store, self._say = store, progress.say
        self._connection, self._holdings = contextlib.ExitStack(), contextlib.ExitStack()
        self._gang: Gang | None = None
        self._seats: Sequence[Seat] = ()
        self._starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._connection:
            self._holdings.close()

    def up(self) -> Gang:
        """After a GangError, from here or from the gang, call `dismiss`."""
        return self._gang or self._start()

    def dismiss(self) -> None:
        """Returns once the gang's processes have ended, so that their chips can be had again."""
        gang, self._gang = self._gang, None
        with self._span("dismissal"), self._holdings:
            if gang:
                gang.kill()
                stuck = [
                    Finding(
                        "stuck_process",
                        f"the process of {gang.seats[host]} was killed, and has not ended",
                        host,
                    )
                    for host in gang.await_end()
                ]
                self._store.append("findings", map(asdict, stuck))

    def finish(self) -> None:
        with self._span("shutdown"):
            try:
                if self._gang:
                    self._gang.leave()
            except PodError as error:
                # Every case is done, so the verdict stands.
                self._store.append("findings", map(asdict, error.findings))

    def _start(self) -> Gang:
        config, store = self._config, self._store
        reservation = self._reserve()
        gang = self._gang = Gang(reservation, config, store.attempt)
        self._holdings.callback(gang.kill)
        self._plan(known_shape(self._target.pod, reservation.shape, len(gang.seats)))
        with self._span("roll_call"):
            gang.roll_call()
        self._confirm_setup(gang)
        with self._span("join"):
            gang.join()
        self._plan(gang.shape)
        store.describe(platform=gang.platform, status="incomplete", conclusion=None)
        store.append("devices", gang.device_rows())
        store.append("hosts", gang.host_rows())
        devices = plural(gang.devices_per_host, f"{gang.platform} device")
        again = f" (attempt {store.attempt})" if store.attempt > 1 else ""
        self._say(f"Up: {plural(len(gang.seats), 'host')} of {devices}{again}")
        self.latest = gang
        return gang

    def _reserve(self) -> Reservation:
        self._starts += 1
        if self._starts > 1:
            self._store.next_attempt()
        with self._span("placement"):
            if self._starts == 1:
                self._connection.enter_context(connect(self._target))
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
            cases = cases_ahead(self._planner, self._pipeline, shape)
            if self._store.is_resumed:
                resumption.refuse_changed_cases(self._store.location, self._store.planned.keys(), cases)
            self._store.plan(at.row() for at in cases if at.case.key not in self._store.planned)

    def _confirm_setup(self, gang: Gang) -> None:
        """The roll call shows only that the hosts agree with each other."""
        if changes := resumption.changes_on_hosts(self._store.appended("hosts"), gang.setup):
            message = f"the hosts differ from those that the run began on: {changes}"
            raise InputError(message) if self._starts == 1 else PodError(Finding("mismatch", message))

    @contextlib.contextmanager
    def _span(self, name: str) -> Iterator[None]:
        started, began = time.time(), time.perf_counter()
        yield
        self._store.append(
            "events", [{"time": started, "name": name, "seconds": time.perf_counter() - began}]
        )


def _describe(pod: PodConfig, reservation: Reservation) -> dict[str, object]:
    shape = reservation.shape
    of_slices = {"accelerator": shape.accelerator, "topology": shape.topology} if shape else {}
    return {"kind": pod.kind, "hosts": len(reservation.seats), "slices": pod.slices, **of_slices}
