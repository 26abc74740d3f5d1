"""Owns this process's JAX backend: joining the other hosts, handing out clients, and leaving."""

import math
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import jax

from xrt.config.schema import chosen_client
from xrt.runtime import unstable
from xrt.runtime.activity import BARRIER, counts_as
from xrt.runtime.client import ComputationClient
from xrt.runtime.compilation import CompilationCache
from xrt.runtime.ifrt import IfrtClient
from xrt.runtime.pjrt import PjrtClient

# Making a client starts no backend. Both use the one that `join` starts, or else JAX's default.
_COMPILATIONS = CompilationCache()
_CLIENTS = {client.name: client for client in (PjrtClient(_COMPILATIONS), IfrtClient(_COMPILATIONS))}
_LEAVE_SECONDS = 20
_HEAD_START_SECONDS, _KNOCK_SECONDS = 2, 0.02


@dataclass(frozen=True)
class Membership:
    """One process's place in a multi-process job."""

    coordinator: str  # The address and port of the process whose id is 0.
    address: str
    processes: int
    process_id: int
    platform: str
    cpu_devices: int
    timeout_seconds: float


@dataclass(frozen=True)
class LocalDevice:
    jax_id: int
    kind: str
    coords: tuple[int, ...] | None


@dataclass(frozen=True)
class Backend:
    """What JAX really started."""

    platform: str
    process_index: int  # On TPU the slice assigns this, whatever `process_id` was.
    devices: tuple[LocalDevice, ...]
    device_count: int


@counts_as(BARRIER)
def join(member: Membership) -> Backend:
    connect(member)
    return backend()


def connect(member: Membership) -> None:
    """Starts no backend yet."""
    # With the platform named, a TPU that fails to start is an error and not a silent CPU.
    jax.config.update("jax_platforms", "cpu" if member.platform == "cpu" else f"{member.platform},cpu")
    jax.config.update("jax_num_cpu_devices", member.cpu_devices)
    # The preemption service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    if member.process_id:
        _await_listener(member.coordinator, _HEAD_START_SECONDS)
    jax.distributed.initialize(
        member.coordinator,
        member.processes,
        member.process_id,
        coordinator_bind_address=member.coordinator,  # The default is every interface.
        cluster_detection_method="deactivate",  # Detection asks cloud metadata servers.
        initialization_timeout=math.ceil(member.timeout_seconds),
        shutdown_timeout_seconds=_LEAVE_SECONDS,
    )
    unstable.bind_cpu_collectives(member.address)


def backend() -> Backend:
    devices = tuple(
        LocalDevice(device.id, device.device_kind, tuple(getattr(device, "coords", ())) or None)
        for device in sorted(jax.local_devices(), key=lambda device: device.id)
    )
    return Backend(jax.default_backend(), jax.process_index(), devices, jax.device_count())


def _await_listener(endpoint: str, seconds: float) -> None:
    """gRPC would find the coordinator a moment too early, and then rest for a second or more."""
    place, give_up = urlsplit(f"//{endpoint}"), time.monotonic() + seconds
    while time.monotonic() < give_up:
        try:
            socket.create_connection((place.hostname, place.port or 0), seconds).close()
        except OSError:  # If it lasts, JAX meets it too, and reports it.
            time.sleep(_KNOCK_SECONDS)
        else:
            return


@counts_as(BARRIER)
def leave() -> None:
    """Waits for the others, since a process that outlives the coordinator aborts."""
    jax.distributed.shutdown()


def devices_by_id(jax_ids: Sequence[int]) -> list[unstable.Device]:
    by_id = {device.id: device for device in jax.devices()}
    return [by_id[jax_id] for jax_id in jax_ids]


def clients() -> list[ComputationClient]:
    return list(_CLIENTS.values())


def get_client(name: str | None = None) -> ComputationClient:
    """This process's one client of that name: pjrt or ifrt. The default follows XLA_USE_IFRT."""
    return _CLIENTS[chosen_client("name", name)]
