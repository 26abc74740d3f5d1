"""What `xrt plan` prints. With no cluster to ask, the pod's shape comes from the config."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from xrt.config.flags import load_flag_sets
from xrt.config.microbenchmarks.convert import notes
from xrt.config.schema import DEFAULT_LOCAL_HOSTS, Config
from xrt.errors import InputError
from xrt.harness.sandbox import Sandboxes
from xrt.orchestrator.pipelines import Pipeline, find_pipeline, loaded_pipeline, refuse_shadows
from xrt.orchestrator.planning.dry_run import DryRun
from xrt.orchestrator.planning.fit import why_too_large_for_device
from xrt.orchestrator.planning.offline import compile_cases
from xrt.orchestrator.planning.planner import PlannedCase, Planner, known_shape
from xrt.topology.subsets import PodShape


def describe_plan(config: Config, compiling: Callable[[str], None] | None = None) -> dict[str, Any]:
    """With `compiling`, which is told of the progress, every case also goes through the TPU compiler."""
    refuse_shadows(path := find_pipeline(config.pipeline))
    with (
        contextlib.redirect_stdout(sys.stderr),  # What the pipeline prints would spoil the JSON.
        contextlib.closing(Sandboxes(config.timeouts.case)) as sandboxes,
        loaded_pipeline(path) as pipeline,
    ):
        return _describe(Planner(config, sandboxes, for_any_pod=not compiling), pipeline, compiling)


def _describe(
    planner: Planner, pipeline: Pipeline, compiling: Callable[[str], None] | None
) -> dict[str, Any]:
    config, shape = planner.config, planner.config.pod.slice_shape()
    load_flag_sets(config.pod.flags)
    if compiling and shape is None:
        raise InputError("--compile needs the slice to compile for: set pod.accelerator and pod.topology")
    given = replace(config.pod, platform="tpu") if compiling else config.pod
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
    if compiling and shape:
        busy = [at.case for at in flow.learnt.values() if not at.assessment.why_skip]
        for number, (case, compiled) in enumerate(compile_cases(busy, shape, config), start=1):
            entries[case.key]["compiled"] = asdict(compiled)
            compiling(f"[{number}/{len(busy)}] {case.stage} {case.id}: {compiled.status}")
    skipped = [
        {"id": case["id"], "stage": case["stage"], "reason": case["skip"]}
        for case in entries.values()
        if case["skip"]
    ]
    left_out = config.imported["skipped"] if config.imported else []
    skipped += [{"id": None, "stage": at["name"], "reason": at["reason"]} for at in left_out]
    return {
        "pod": {"hosts": pod.hosts, "devices_per_host": pod.devices_per_host, "assumed": is_assumed},
        "cases": list(entries.values()),
        "skipped": skipped,
        "notes": [*notes(config.imported), *flow.remarks, *unreached],
    }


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
    """Whether the compiler failed a case that a run would not skip."""
    return any(
        "compiled" in case
        and case["compiled"]["status"] not in ("compiled", "not_listed")
        and not case["skip"]
        for case in plan["cases"]
    )
