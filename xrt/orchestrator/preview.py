"""What `xrt plan` prints. With no cluster to ask, the pod's shape comes from the config."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from xrt.config.flags import load_flag_sets
from xrt.config.microbenchmarks.convert import notes
from xrt.config.schema import DEFAULT_LOCAL_HOSTS, Config
from xrt.errors import InputError
from xrt.orchestrator.fit import why_too_large_for_device
from xrt.orchestrator.needs import unmet_need
from xrt.orchestrator.offline import compile_cases
from xrt.orchestrator.pipelines import find_pipeline, refuse_shadows
from xrt.orchestrator.plan import configured_cases, known_shape, resolve_stages, why_idle
from xrt.pod.subsets import PodShape
from xrt.stages.case import KINDS, Case, target_of
from xrt.stages.sharded.rehearsal import rehearsals


def describe_plan(config: Config, compiling: Callable[[str], None] | None = None) -> dict[str, Any]:
    """With `compiling`, which is told of the progress, every case also goes through the TPU compiler."""
    with rehearsals(config.timeouts.case):
        return _describe(config, compiling)


def _describe(config: Config, compiling: Callable[[str], None] | None) -> dict[str, Any]:
    refuse_shadows(find_pipeline(config.pipeline))
    stages, shape = resolve_stages(config), config.pod.slice_shape()
    load_flag_sets(config.pod.flags)
    if compiling and shape is None:
        raise InputError("--compile needs the slice to compile for: set pod.accelerator and pod.topology")
    given = replace(config.pod, platform="tpu") if compiling else config.pod
    hosts, is_assumed = given.hosts or DEFAULT_LOCAL_HOSTS * given.slices, not (shape or given.hosts)
    pod = known_shape(given, shape, hosts) or PodShape.of_cpus(hosts, given.devices_per_host, given.slices)
    try:
        cases = configured_cases(config, stages, pod, for_any_pod=not compiling)
    except InputError as error:
        hint = " That pod is assumed: set pod.hosts, or pod.accelerator and pod.topology."
        raise InputError(f"{error}{hint if is_assumed else ''}") from None
    sizes = {count: pod.size(count) for count in {case.hosts for case in cases}}
    device_bytes = shape.generation.device_bytes if shape and pod.is_tpu else None

    def entry(case: Case) -> dict[str, Any]:
        unmet = unmet_need(config, case, sizes[case.hosts])
        size = unmet.size if unmet else sizes[case.hosts]
        need = KINDS[case.kind].footprint(case.typed_params(), size)
        skip = why_idle(case, size) or why_too_large_for_device(need, device_bytes)
        return {
            "id": case.id,
            "stage": case.stage,
            "kind": case.kind,
            "hosts": case.hosts,
            "params": case.params,
            "device_memory_bytes": need.per_device,
            "host_memory_bytes": need.per_host,
            "skip": f"{skip}, which fails the run" if skip and target_of(case.kind, case.params) else skip,
            "needs": unmet and unmet.what,
        }

    entries = {case.key: entry(case) for case in cases}
    if compiling and shape:
        busy = [case for case in cases if not why_idle(case, sizes[case.hosts])]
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
        "notes": notes(config.imported),
    }


def would_fail(plan: dict[str, Any]) -> bool:
    """Whether the compiler failed a case that a run would not skip."""
    return any(
        "compiled" in case and case["compiled"]["status"] != "compiled" and not case["skip"]
        for case in plan["cases"]
    )
