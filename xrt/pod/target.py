"""Settles which kind of pod a config means here and now, before anything is started."""

import os
from dataclasses import replace

import ray
import ray.util.tpu

from xrt.config.schema import DEFAULT_LOCAL_HOSTS, PodConfig
from xrt.errors import InputError
from xrt.pod.slices import check_topology


def resolve(pod: PodConfig) -> tuple[PodConfig, str]:
    """Fills in `kind`, and `platform` and `hosts` where they need no cluster. Also says what it chose."""
    attached = ray.is_initialized() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    if pod.kind == "nodes":
        return pod, "one host on each node of the Ray cluster"
    if pod.kind == "slice" or (pod.kind == "auto" and (attached or pod.describes_slice)):
        if shape := pod.slice_shape():
            check_topology(shape)
        platform = "tpu" if pod.platform == "auto" else pod.platform
        return replace(pod, kind="slice", platform=platform), "a TPU slice of the Ray cluster"
    return _resolve_local(replace(pod, kind="local"))


def _resolve_local(pod: PodConfig) -> tuple[PodConfig, str]:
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
        return pod, f"local CPU hosts{why}"

    slice_hosts = ray.util.tpu.get_current_pod_worker_count() or 1
    if slice_hosts > 1:
        raise InputError(
            f"this machine is one of the {slice_hosts} hosts of a TPU slice, and its chips cannot start "
            "alone. Start Ray on every host and use `ray job submit`, or set pod.platform=cpu."
        )
    if pod.hosts not in (None, 1):
        raise InputError(
            f"pod.hosts is {pod.hosts}, but this machine's TPUs make one host; "
            "for CPU hosts set pod.platform=cpu"
        )
    return replace(pod, platform="tpu", hosts=1), f"this machine's {chips} TPU chips"
