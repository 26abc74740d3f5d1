"""What `xrt plan` prints. With no cluster to ask, the pod's shape comes from the config."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

from xrt.config.flags import load_flag_sets, merged, not_applied
from xrt.config.microbenchmarks.convert import notes
from xrt.config.schema import DEFAULT_LOCAL_HOSTS, Config
from xrt.errors import InputError
from xrt.harness.case import Case
from xrt.harness.sandbox import Sandboxes
from xrt.orchestrator.pipelines import Pipeline, find_pipeline, loaded_pipeline, refuse_shadows
from xrt.orchestrator.planning.dry_run import DryRun
from xrt.orchestrator.planning.fit import why_too_large_for_device
from xrt.orchestrator.planning.offline import OfflineOutcome, Outcomes, compile_cases, lower_cases
from xrt.orchestrator.planning.planner import PlannedCase, Planner, known_shape
from xrt.redaction import shown_variables
from xrt.topology.subsets import PodShape


def describe_plan(
    config: Config,
    *,
    lowers: bool = False,
    compiles: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Each case can also be lowered for the configured slice, or compiled. `say` hears of the progress."""
    shape, option = config.pod.slice_shape(), "--compile" if compiles else "--lower"
    if (lowers or compiles) and shape is None:
        raise InputError(
            f"{option} needs the slice to {option[2:]} for: set pod.accelerator and pod.topology"
        )
    refuse_shadows(path := find_pipeline(config.pipeline))
    with (
        contextlib.redirect_stdout(sys.stderr),  # What the pipeline prints would spoil the JSON.
        contextlib.closing(Sandboxes.of(config)) as sandboxes,
        loaded_pipeline(path) as pipeline,
    ):
        planner = Planner(config, sandboxes, for_any_pod=not (lowers or compiles))
        plan, busy = _describe(planner, pipeline, on_tpu=lowers or compiles)
    entries = {(entry["stage"], entry["id"]): entry for entry in plan["cases"]}

    def told(outcomes: Outcomes) -> Iterator[tuple[dict[str, Any], OfflineOutcome]]:
        for number, (case, outcome) in enumerate(outcomes, start=1):
            yield entries[case.key], outcome
            say(f"[{number}/{len(busy)}] {case.stage} {case.id}: {outcome.status}")

    if lowers and shape:
        for entry in entries.values():
            entry.update(lowered=0, lowering_error=None)
        for entry, outcome in told(lower_cases(busy, shape, config)):
            entry["lowered"] = outcome.programs if outcome.status == "lowered" else None
            entry["lowering_error"] = outcome.detail if outcome.status != "not_listed" else None
    if compiles and shape:
        plan["notes"] += not_applied(
            config.pod.flags,
            shown_variables(merged(load_flag_sets(config.pod.flags), os.environ | config.pod.env)),
        )
        for entry, outcome in told(compile_cases(busy, shape, config)):
            entry["compiled"] = asdict(outcome)
    return plan


def _describe(planner: Planner, pipeline: Pipeline, on_tpu: bool) -> tuple[dict[str, Any], list[Case]]:
    """With the cases that have something to do."""
    config, shape = planner.config, planner.config.pod.slice_shape()
    load_flag_sets(config.pod.flags)
    given = replace(config.pod, platform="tpu") if on_tpu else config.pod
    hosts, is_assumed = given.hosts or DEFAULT_LOCAL_HOSTS * given.slices, not (shape or given.hosts)
    pod = known_shape(given, shape, hosts) or PodShape.of_cpus(hosts, given.devices_per_host, given.slices)
    flow = DryRun(planner, pod)
    try:
        with planner.checking_users_code(pod):
            flow.follow(pipeline.plan_ahead or pipeline.run)
            unreached = [f"Not planned: {', '.join(names)}."] if (names := flow.unreached()) else []
    except InputError as error:
        gap = "\n" if "\n" in str(error) else " "
        hint = f"{gap}That pod is assumed: set pod.hosts, or pod.accelerator and pod.topology."
        raise InputError(
            f"{error}{hint if is_assumed and not str(error).startswith('pipeline') else ''}"
        ) from None
    device_bytes = shape.generation.device_bytes if shape and pod.is_tpu else None
    entries = {key: _entry(planned, device_bytes) for key, planned in flow.learnt.items()}
    skipped = [
        {"id": case["id"], "stage": case["stage"], "reason": case["skip"]}
        for case in entries.values()
        if case["skip"]
    ]
    left_out = config.imported["skipped"] if config.imported else []
    skipped += [{"id": None, "stage": at["name"], "reason": at["reason"]} for at in left_out]
    plan = {
        "pod": {"hosts": pod.hosts, "devices_per_host": pod.devices_per_host, "assumed": is_assumed},
        "cases": list(entries.values()),
        "skipped": skipped,
        "notes": [*notes(config.imported), *flow.remarks, *unreached],
    }
    return plan, [at.case for at in flow.learnt.values() if not at.assessment.why_skip]


def _entry(planned: PlannedCase, device_bytes: int | None) -> dict[str, Any]:
    case, found = planned.case, planned.assessment
    skip = found.why_skip or why_too_large_for_device(found.footprint, device_bytes)
    return {
        **{name: getattr(case, name) for name in ("id", "stage", "kind", "hosts", "repeat", "params")},
        "traits": found.traits,
        "device_memory_bytes": found.footprint.per_device,
        "host_memory_bytes": found.footprint.per_host,
        "skip": f"{skip}, which fails the run" if skip and "target" in found.traits else skip,
        "needs": planned.needs,
    }


def would_fail(plan: dict[str, Any]) -> bool:
    """Whether a case that a run would not skip failed to lower or to compile."""
    return any(
        case.get("lowering_error")
        or case.get("compiled", {}).get("status") not in (None, "compiled", "not_listed")
        for case in plan["cases"]
        if not case["skip"]
    )
