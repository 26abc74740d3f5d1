"""The actor that runs on each host."""

import faulthandler
import functools
import gc
import operator
import os
import socket
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import ray.util.tpu

from xrt.config.schema import STATIC_DISPATCH, DrillConfig
from xrt.harness import carried
from xrt.harness.arrays import Block, Layout, LocalParts, origin_of
from xrt.harness.bench import Bench
from xrt.harness.case import Case
from xrt.harness.drills import drilled
from xrt.harness.launching import Glimpse, Launch, News, Remains
from xrt.harness.sandbox import Sandboxes
from xrt.harness.spells import LongStage
from xrt.harness.user_code import UserError
from xrt.pod import chips, host_environment, machine, probes, rollcall, unstable
from xrt.pod.evidence import Failure
from xrt.pod.gathering import REPORTED_TABLES, Report
from xrt.pod.pulse import Pulse, Vitals
from xrt.pod.supervisor import Supervised
from xrt.pod.worker import WATCH_GROUP, RayWorker
from xrt.results.layout import CaseKey, files_folder
from xrt.results.tables import make_table, to_ipc
from xrt.runtime import startup, tpu_logs
from xrt.runtime.activity import LEDGER
from xrt.runtime.coordination import process_group
from xrt.runtime.memory import memory_limit
from xrt.runtime.shardings import Index, slices
from xrt.stages import KINDS, run_case
from xrt.topology.group import Group
from xrt.topology.wiring import Wiring


@dataclass(frozen=True)
class Roster:
    """Each host's process id and device ids, indexed by host. These numberings can all differ."""

    process_ids: Sequence[int]
    jax_ids: Sequence[Sequence[int]]
    wiring: Wiring
    attempt: int
    barrier_seconds: float
    trace: bool
    static_backends: Sequence[str]
    carried: Mapping[str, bytes]


class Host:
    def __init__(self, host: int, slices: int, worker: RayWorker | None = None) -> None:
        # Ray dumps only the thread that crashed, and the compiler's threads have no Python stack.
        faulthandler.enable(2, all_threads=True)
        gc.freeze()  # Each full collection would walk all that JAX and Ray imported.
        self._host, self._worker = host, worker or RayWorker.here()
        self._inputs: dict[str, LocalParts] = {}  # Of the next case.
        self._kept: Mapping[str, Any] = {}  # What the last call left for the next call of its case.
        self._last_case: CaseKey | None = None
        self._vitals = Vitals()
        self._sandboxes: Sandboxes | None = None
        # The case under way, or one that raised, with the columns that its rows share.
        self._running: tuple[Bench, dict[str, Any]] | None = None
        if slices == 1:
            # On a node that was made for several slices, these would have libtpu wait for the others.
            for name in [name for name in os.environ if name.startswith("MEGASCALE_")]:
                del os.environ[name]

    def call(self, method: str, *arguments: Any) -> Any:
        """Returns an error as text, since the driver may be unable to rebuild its type."""
        self._vitals.thread = threading.get_ident()
        LEDGER.forget_last_launch()
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            if isinstance(error, UserError):
                summary, _, frames = str(error).partition("\n")
                return Failure(summary, frames, is_users=True)
            summary = f"{type(error).__name__}: {error}".partition("\n")[0]
            return Failure(summary, traceback.format_exc().strip())
        finally:
            self._vitals.thread = None

    def roll_call(self, flag_sets: Mapping[str, str]) -> dict[str, Any]:
        """Plain data, which a driver can read even when this host runs other code."""
        self._flag_sets = flag_sets
        host_environment.apply(flag_sets)  # XLA and libtpu read them when the backend starts.
        return {
            "versions": rollcall.versions(),
            "flags": rollcall.flags(flag_sets),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "tpu_chips": ray.util.tpu.get_num_tpu_chips_on_node(),
            "log": self._worker.log,
            "memory_bytes": machine.memory_bytes(),
        }

    def set_variables(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)

    @ray.method(concurrency_group=WATCH_GROUP)
    def pulse(self) -> Pulse:
        running = self._running
        if running is None:
            return self._vitals.pulse([])
        bench, shared = running
        return self._vitals.pulse([shared | row for row in bench.checks(only_failed=True)])

    @ray.method(concurrency_group=WATCH_GROUP)
    def logs(self, identity: probes.HostProcess) -> probes.HostLogs:
        return probes.logs_of(identity)

    def mark_libtpu_logs(self) -> tpu_logs.LogMarks:
        return tpu_logs.mark(self._host)

    def chip_holders(self, files: str, seconds: float) -> list[str]:
        return chips.holders_after_waiting(files, seconds)

    def free_endpoint(self, address: str) -> str:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return f"{f'[{address}]' if ':' in address else address}:{probe.getsockname()[1]}"

    def join(self, member: startup.Membership, numa_interleave: bool) -> startup.Backend:
        self.make_way(member.platform == "tpu", numa_interleave)
        return startup.join(member)

    def take_roster(self, roster: Roster) -> machine.Room:
        self._roster = roster
        carried.PICKLED.update(roster.carried)
        os.environ[STATIC_DISPATCH] = ",".join(roster.static_backends)
        limits = [memory_limit(device) for device in startup.devices_by_id(roster.jax_ids[self._host])]
        return machine.survey(min(filter(None, limits), default=None))

    def clock(self) -> float:
        return time.time()

    def memcpy_seconds(self, size_bytes: int) -> float:
        return machine.memcpy_seconds(size_bytes)

    def ask_sandbox(self, seconds: float, *question: Any) -> Any:
        """Answers in a process of its own, which ends as the next case begins and gives its memory back."""
        self._sandboxes = self._sandboxes or Sandboxes(seconds)
        try:
            return self._sandboxes.ask(*question)
        except UserError as error:
            return error

    def expect(self, hosts: Sequence[int], layouts: Mapping[str, Layout]) -> dict[str, set[Index]]:
        """Makes room for the parts of each array that this host's devices hold, and says which they are."""
        group = self._group(hosts)
        self._inputs = {name: LocalParts.blank(at, group) for name, at in layouts.items()}
        return {name: set(local.parts) for name, local in self._inputs.items()}

    def receive(self, name: str, parts: Sequence[Index], *pieces: Block) -> None:
        for part, piece in zip(parts, pieces, strict=True):
            self._inputs[name].receive(part, piece)

    def kept_parts(self, name: str) -> list[Index]:
        return list(self._kept[name])

    def kept_block(self, name: str, part: Index, box: Index) -> Block:
        """`box` counts from the part's own corner."""
        corner = origin_of(part)
        values = np.asarray(self._kept[name][part][slices(box)])
        return Block(tuple(map(operator.add, corner, origin_of(box))), values)

    def run_case(self, case: Case, hosts: Sequence[int], brief: object, drill: DrillConfig | None) -> Report:
        if self._sandboxes:
            self._sandboxes.close()
        client, inputs, self._inputs = startup.get_client(case.client), self._inputs, {}
        runs, warmup = case.params.get("runs", 0), case.params.get("warmup", 0)
        kind, self._kept = KINDS.get(case.kind), self._kept if case.key == self._last_case else {}
        # The profile of a long stage would not fit in memory.
        trace = (self._roster.trace or case.trace) and not (kind and issubclass(kind, LongStage))
        bench = Bench(client, self._group(hosts), case.seed, inputs, trace, brief, runs, warmup, self._kept)
        self._kept, self._last_case, bench.files_folder = {}, case.key, files_folder(*case.key)
        shared = {
            "case_id": case.id,
            "stage": case.stage,
            "client": case.client,
            "hosts": case.hosts,
            "host": self._host,
            "attempt": self._roster.attempt,
        }
        self._running = bench, shared
        run = functools.partial(run_case, case)
        measured = bench.measure(drilled(drill, kind, run) if drill else run)
        self._running, self._kept = None, bench.kept
        filled = {name: rows for name in REPORTED_TABLES if (rows := getattr(measured, name))}
        tables = {name: to_ipc(make_table(name, rows, **shared)) for name, rows in filled.items()}
        wrong = [shared | row for row in measured.checks if row["passed"] is False]
        return Report(
            tables,
            measured.ran,
            measured.trace,
            measured.stop,
            wrong,
            bench.findings,
            bench.warnings,
            bench.files,
            bench.answer,
        )

    def make_way(self, is_tpu: bool, numa_interleave: bool) -> None:
        """Prepares for JAX to start, here or in a launched program, which inherits the NUMA policy."""
        if numa_interleave:
            machine.interleave_numa()
        if is_tpu:
            # Chips stay busy for seconds after their last user is killed, and libtpu does not retry.
            unstable.wait_for_chips()

    def launch(self, launch: Launch, drivers_folder: str, cpu_devices: int | None) -> None:
        is_shared = not self._worker.has_working_dir and Path(drivers_folder).is_dir()
        variables = host_environment.as_by_hand(self._flag_sets, cpu_devices)
        self._launched = Supervised(launch, variables, drivers_folder if is_shared else str(Path.cwd()))

    def listen_to_launched(self, message: object) -> News:
        return self._launched.listen(message)

    def stacks_of_launched(self, if_raised: bool) -> Glimpse | None:
        return self._launched.stacks(if_raised)

    def stop_launched(self) -> Remains:
        return self._launched.stop()

    def leave(self) -> None:
        startup.leave()

    def _group(self, hosts: Sequence[int]) -> Group:
        roster = self._roster
        ordinals = {
            jax_id: ordinal for ordinal, jax_id in enumerate(i for ids in roster.jax_ids for i in ids)
        }
        devices = startup.devices_by_id([jax_id for host in hosts for jax_id in roster.jax_ids[host]])
        process_ids = frozenset(roster.process_ids[host] for host in hosts)
        processes = process_group(process_ids, roster.process_ids[self._host], roster.barrier_seconds)
        numbered = {device: ordinals[device.id] for device in devices}
        return Group(numbered, roster.wiring, processes.barrier, processes.host_reduce)
