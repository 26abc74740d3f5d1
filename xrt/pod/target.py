"""Resolves which kind of pod a config means in this environment, before anything is started."""

import os
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import ray
import ray.util.tpu

from xrt.config.schema import DEFAULT_LOCAL_HOSTS, PodConfig
from xrt.errors import InputError
from xrt.pod import unstable


@dataclass(frozen=True)
class Target:
    pod: PodConfig  # With `kind` filled in, and `platform` and `hosts` where they need no cluster.
    description: str
    address: str | None = None  # Of a cluster that this process has yet to join.


def resolve(pod: PodConfig) -> Target:
    attached = ray.is_initialized() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    if pod.kind == "nodes":
        return Target(pod, "one host on each node of the Ray cluster", _cluster_address(pod))
    if pod.kind == "slice" or (pod.kind == "auto" and (attached or pod.describes_slice)):
        pod = replace(pod, kind="slice", platform="tpu" if pod.platform == "auto" else pod.platform)
        return Target(pod, "a TPU slice of the Ray cluster", _cluster_address(pod))
    local = _resolve_local(replace(pod, kind="local"))
    local.pod.process_ids_for(local.pod.hosts or 1)
    return local


def _cluster_address(pod: PodConfig) -> str | None:
    if ray.is_initialized():
        return None
    # Not Ray's "auto", which searches this machine's processes and would find other runs' private clusters.
    given = os.environ.get("RAY_ADDRESS") or unstable.started_cluster()
    if not given or given == "local":
        raise InputError(
            f"a pod of kind {pod.kind} needs a Ray cluster, and none is attached. Use `ray job submit` "
            "or set RAY_ADDRESS; `xrt cluster sim` starts a simulated slice."
        )
    if "://" in given:
        raise InputError(
            f"RAY_ADDRESS is {given}, which a driver cannot join. Use `ray job submit`, "
            "or set it to the head's HOST:PORT, or set pod.kind=local."
        )
    try:
        if given != "auto" and urlsplit(f"//{given}").port is None:
            raise ValueError("expected HOST:PORT")
        return unstable.find_cluster() if given == "auto" else given
    except (ConnectionError, ValueError) as error:
        raise InputError(f"RAY_ADDRESS is {given}, but no cluster was found there: {error}") from None


def _resolve_local(pod: PodConfig) -> Target:
    if ray.is_initialized():
        raise InputError(
            "pod.kind=local starts a Ray of its own, but this process is already connected to one"
        )
    chips = ray.util.tpu.get_num_tpu_chips_on_node()
    if pod.platform == "tpu" and not chips:
        raise InputError("pod.platform is tpu, but this machine has no TPU; it has only its CPU")
    if pod.platform == "cpu" or not chips:
        why = "" if pod.platform == "cpu" else " (no TPU here)"
        pod = replace(pod, platform="cpu", hosts=pod.hosts or DEFAULT_LOCAL_HOSTS)
        return Target(pod, f"local CPU hosts{why}")

    # In a container that is told nothing about its slice, Ray's count of hosts would raise.
    slice_hosts = (unstable.knows_its_slice() and ray.util.tpu.get_current_pod_worker_count()) or 1
    if slice_hosts > 1:
        raise InputError(
            f"this machine is one of the {slice_hosts} hosts of a TPU slice, and its chips cannot start "
            "alone. Start Ray on every host and use `ray job submit`, or set pod.platform=cpu."
        )
    if pod.hosts not in (None, 1):
        raise InputError(
            f"pod.hosts is {pod.hosts}, but this machine's TPUs form a single host; "
            "for CPU hosts set pod.platform=cpu"
        )
    return Target(replace(pod, platform="tpu", hosts=1), f"this machine's {chips} TPU chips")
