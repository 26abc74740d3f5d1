"""Decides which cases a drill injects its fault into."""

import time
from collections.abc import Mapping
from dataclasses import replace

from xrt.config.schema import DrillConfig
from xrt.errors import InputError
from xrt.harness.drills import FATAL, FLIPS
from xrt.harness.launching import LaunchingStage
from xrt.harness.spells import LongStage
from xrt.harness.stage import Stage
from xrt.orchestrator.planning.planner import PlannedCase
from xrt.orchestrator.planning.sweeps import ExpandedStage
from xrt.results.store import RunStore
from xrt.topology.subsets import PodShape
from xrt.wording import plural

_STRIKES = "drill_strikes"


def check_drill(
    drill: DrillConfig, sweeps: Mapping[str, ExpandedStage], hosts: int | None, shape: PodShape | None = None
) -> None:
    """Rejects a drill that can have no effect, since the run would pass and the alert would seem broken."""
    if drill.kind is None:
        return
    if hosts is not None and (drill.host or 0) >= hosts:
        raise InputError(
            f"drill.host is {drill.host}, but the pod has {plural(hosts, 'host')}, numbered from 0"
        )
    if shape and drill.device is not None:
        devices, host = shape.hosts * shape.devices_per_host, _host_of(drill, shape)
        if drill.device >= devices:
            pod = f"the pod has {plural(devices, 'device')}, numbered from 0"
            raise InputError(f"drill.device is {drill.device}, but {pod}")
        if drill.host not in (None, host):
            raise InputError(
                f"drill.host is {drill.host}, but device {drill.device} is on host {host}. "
                "Devices are numbered over the whole pod, so drill.device is enough"
            )
    if drill.kind == "diverge" and hosts == 1:
        raise InputError("drill.kind is diverge, which needs at least two hosts, but the pod has one")
    if drill.stage and (why := _why_immune(drill, sweeps[drill.stage].stages[0])):
        raise InputError(f"drill.kind is {drill.kind}, but the stage {drill.stage} {why}")


def arm(drill: DrillConfig, store: RunStore, planned: PlannedCase, shape: PodShape) -> DrillConfig | None:
    """Returns the drill if it applies to this case. The count is stored first, so a resume keeps it."""
    case, strikes, host = planned.case, store.manifest.get(_STRIKES, 0), _host_of(drill, shape)
    is_aimed = drill.kind and drill.stage in (None, case.stage) and host in shape.choose(case.hosts)
    if not is_aimed or _why_immune(drill, planned.stage) or (drill.kind in FATAL and strikes >= drill.times):
        return None
    store.describe(**{_STRIKES: strikes + 1})
    where = {"host": host, "stage": case.stage, "case_id": case.id}
    store.append("events", [{"time": time.time(), "name": "drill", **where}])
    return replace(drill, host=host)


def is_due(drill: DrillConfig, share_done: float) -> bool:
    """A long stage delays a fatal or slow drill to half-way, so that it has earlier results to use."""
    return drill.kind not in (*FATAL, "slow") or share_done >= 1 / 2


def why_missed(drill: DrillConfig, store: RunStore) -> str | None:
    if drill.kind is not None and _STRIKES not in store.manifest:
        return "the drill injected no fault, because it applied to none of the cases that ran"
    if drill.kind != "corrupt" or any(case.status == "failed" for case in store.cases.values()):
        return None
    has_flipped = FLIPS in store.read("metrics", store.cases)["name"].to_pylist()
    return None if has_flipped else f"at a drill.rate of {drill.rate:g}, the drill flipped no bit"


def _host_of(drill: DrillConfig, shape: PodShape) -> int:
    return (drill.host or 0) if drill.device is None else drill.device // shape.devices_per_host


def _why_immune(drill: DrillConfig, stage: Stage) -> str | None:
    if isinstance(stage, LaunchingStage):
        return "runs in separate processes, which a drill cannot reach"
    if drill.kind == "diverge" and not stage.runs_programs:
        return "runs no compiled program"
    if drill.kind == "slow" and not (stage.is_timed or isinstance(stage, LongStage)):
        return "takes no timed samples"
    return None
