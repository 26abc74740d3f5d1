"""Decides which cases a drill strikes."""

import time
from collections.abc import Sequence

from xrt.config.schema import DrillConfig
from xrt.errors import InputError
from xrt.orchestrator.plan import Stage
from xrt.results.store import RunStore
from xrt.stages.case import KINDS, Case
from xrt.stages.drills import FATAL
from xrt.wording import plural

_STRIKES = "drill_strikes"


def check_drill(drill: DrillConfig, stages: Sequence[Stage], hosts: int | None) -> None:
    """Refuses a drill that could do nothing, since the run would pass and the alert would seem broken."""
    if drill.kind is None:
        return
    if hosts is not None and drill.host >= hosts:
        raise InputError(
            f"drill.host is {drill.host}, but the pod has {plural(hosts, 'host')}, numbered from 0"
        )
    if drill.kind == "diverge" and hosts == 1:
        raise InputError("drill.kind is diverge, but one host has no other to differ from")
    for stage in stages:
        if stage.name == drill.stage and (why := _why_immune(drill, stage.kind)):
            raise InputError(f"drill.kind is {drill.kind}, but the stage {stage.name} {why}")


def arm(drill: DrillConfig, store: RunStore, case: Case, hosts: Sequence[int]) -> DrillConfig | None:
    """The drill, if it is to strike this case. The count is stored first, so a resumed run keeps it."""
    strikes = store.manifest.get(_STRIKES, 0)
    is_aimed = drill.kind and drill.stage in (None, case.stage) and drill.host in hosts
    if not is_aimed or _why_immune(drill, case.kind) or (drill.kind in FATAL and strikes >= drill.times):
        return None
    store.describe(**{_STRIKES: strikes + 1})
    event = {
        "time": time.time(),
        "host": drill.host,
        "name": "drill",
        "stage": case.stage,
        "case_id": case.id,
    }
    store.append("events", [event])
    return drill


def has_missed(drill: DrillConfig, store: RunStore) -> bool:
    return drill.kind is not None and _STRIKES not in store.manifest


def _why_immune(drill: DrillConfig, kind: str) -> str | None:
    if drill.kind == "diverge" and kind == "host_device":
        return "runs no program"
    if drill.kind == "slow" and "runs" not in KINDS[kind].parameters:
        return "times nothing"
    return None
