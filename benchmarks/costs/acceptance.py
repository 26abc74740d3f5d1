"""Estimates how long `xrt run accept` would hold a slice of 256 hosts, part by part."""

import json
import runpy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from interleaved import seconds_of
from jaxlib import _jax

from costs.processes import stored_run
from costs.rows import plain, print_row
from xrt.config.load import load_config
from xrt.harness.sandbox import Sandboxes
from xrt.orchestrator.planning.absent_pod import AbsentPod, programs_of
from xrt.orchestrator.planning.planner import Planner
from xrt.topology.stand_ins import stand_in_devices

CONFIG = load_config("accept", ["pod.accelerator=v5p", "pod.topology=8x8x16"])
HOSTS, AIM_SECONDS, BARRIERS_TIMED = 256, 300, 20
# A reduction among hosts posts, waits at a barrier and reads. A program or a check makes at most this many.
CALLS_A_REDUCTION, REDUCTIONS_A_PROGRAM = 3, 4
# No measurement here can give these.
ASSUMED_LIBTPU_START, ASSUMED_COMPILE, ASSUMED_ROUND = 30, 1, 0.15


def on_stand_ins() -> dict[str, float]:
    """Lowers every case for the slice, as each host does, and counts what the run would do."""
    shape = CONFIG.pod.slice_shape()
    assert shape.hosts == HOSTS
    pod, planner = AbsentPod(stand_in_devices(shape, 1)), Planner(CONFIG, Sandboxes(AIM_SECONDS))
    found = dict.fromkeys(("cases", "programs", "rounds", "lowering"), 0.0)
    for planned in (at for stage in CONFIG.stages for at in planner.cases(pod.shape, stage)):
        began, programs = time.perf_counter(), programs_of(planned.case, pod)
        found["lowering"] += time.perf_counter() - began
        found["cases"] += 1
        # A program of one device is listed once, and compiled for each of a host's devices.
        found["programs"] += sum(
            shape.devices_per_host if len(at.program.signature.devices) == 1 else 1 for at in programs
        )
        if planned.stage.is_timed:
            timed = sum(bool(at.intent) for at in programs) or len(planned.stage.ops)
            found["rounds"] += timed * (planned.stage.runs + planned.stage.warmup)
    return found


def barrier_seconds() -> float:
    """On JAX's real coordination service, with a client for each host. All share this machine's cores."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    service = _jax.get_distributed_runtime_service(address, HOSTS)
    clients = [_jax.get_distributed_runtime_client(address, host) for host in range(HOSTS)]

    def meet(client: object) -> None:
        for _ in range(BARRIERS_TIMED):
            client.wait_at_barrier("timed", 1000 * AIM_SECONDS)

    with ThreadPoolExecutor(HOSTS) as threads:
        list(threads.map(lambda client: client.connect(), clients))
        seconds = seconds_of(lambda: list(threads.map(meet, clients)))
        list(threads.map(lambda client: client.shutdown(), clients))
    service.shutdown()
    return seconds / BARRIERS_TIMED


def start_up_seconds() -> float:
    """Of a real run on one host, until that host has joined. A slice's hosts start side by side."""
    began = time.time()
    with stored_run({"pod": {"hosts": 1}, "stages": {"spmd": {"check": "psum"}}}) as run:
        (joined,) = (at["time"] + at["seconds"] for at in run.events.to_pylist() if at["name"] == "join")
    return joined - began


def judging_seconds() -> float:
    """On generated timings of every device and link. The pipeline judges each stage twice."""
    campaign = runpy.run_path(str(Path(__file__).parents[2] / "scripts/campaigns/generated_tables.py"))
    return 2 * seconds_of(campaign["Pod"](0, side=16).accept)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    said = subprocess.check_output([sys.executable, "-m", "costs.many_hosts", str(HOSTS)])
    driver, counted, barrier = json.loads(said.splitlines()[-1]), on_stand_ins(), barrier_seconds()
    cases, programs, rounds = (int(counted[name]) for name in ("cases", "programs", "rounds"))
    barriers = cases + 2 * rounds + programs * REDUCTIONS_A_PROGRAM * CALLS_A_REDUCTION
    parts = {
        "starting the driver and the hosts": start_up_seconds() + driver["start"],
        f"the driver's work on {cases} cases": cases * driver["case"],
        "tracing and lowering": counted["lowering"],
        f"{barriers:,} barriers and calls of {1000 * barrier:.0f} ms": barriers * barrier,
        "judging": judging_seconds(),
        "starting libtpu, assumed": ASSUMED_LIBTPU_START,
        f"{programs} compiles, assumed to take {ASSUMED_COMPILE} s": programs * ASSUMED_COMPILE,
        f"{rounds} verified rounds, assumed to take {ASSUMED_ROUND} s": rounds * ASSUMED_ROUND,
    }
    for part, seconds in parts.items():
        print_row(f"`accept` on {HOSTS} hosts: {part}", f"{seconds:.1f} s", "", (0, ""), None)
    total = sum(parts.values())
    print_row(
        "Their sum, without the soak", f"{total:.0f} s", f"{AIM_SECONDS} s", plain(total / AIM_SECONDS), 1
    )


if __name__ == "__main__":
    main()
