"""Tries each assumption that only a real TPU can confirm. One that fails does not stop the rest."""

from typing import Any

import xrt

ASSUMPTIONS = {
    "numbering": "hosts, processes and devices are matched up",
    "transfers": "host transfers really copy, at credible rates",
    "ceilings": "the hardware table knows this chip and its memory",
    "products": "matmuls of small whole numbers are exact",
    "collectives": "every collective is right, and is not compiled away",
    "links": "each pair of neighbours can be timed",
    "tolerances": "the checks' tolerances fit the chip's rounding",
    "model": "a model in bfloat16 stays within its tolerance",
    "soak": "like chips give the same bits",
    "ifrt": "the ifrt client works",
    "fallback": "an op that the chip lacks runs on the host",
    "float8": "float8 products compile and are exact",
    "slices": "slices reach each other",
    "copies": "arrays can be copied between hosts",
    "memory_limit": "a case that cannot fit is skipped",
    "pinned": "pinned host memory works",
    "traces": "a trace has a time for every device",
    "sub_meshes": "a part of the pod can run by itself",
    "restart": "the chips can be had again after a kill",
}
HELD, FAILED, NOT_TRIED, UNFINISHED = "held", "FAILED", "not tried", "unfinished"
Outcome = tuple[str, str | None]


def run(flow: xrt.Workflow, stage: str) -> list[xrt.StageResult]:
    counts = flow.scaling_hosts if stage == "sub_meshes" else [flow.hosts]
    return [flow.run(stage, hosts=count, trace=stage == "traces") for count in counts]


def plan_ahead(flow: xrt.Workflow) -> None:
    for stage in flow.stages:
        run(flow, stage)


def tried(flow: xrt.Workflow, stage: str, attempt_before: int) -> tuple[Outcome, int]:
    """The outcome, and the attempt that it ended on."""
    results = run(flow, stage)
    cases = [case for result in results for case in result.cases.to_pylist()]
    attempt = max(case["attempt"] for case in cases)
    if bad := [case for case in cases if case["status"] in ("failed", "error")]:
        return (FAILED, bad[0]["reason"]), attempt
    if stage == "restart" and (flow.config.drill.stage != stage or attempt == attempt_before):
        return (NOT_TRIED, "no host was killed"), attempt
    return outcome_of(stage, cases, results[0].timings.to_pylist()), attempt


def outcome_of(stage: str, cases: list[dict[str, Any]], timings: list[dict[str, Any]]) -> Outcome:
    """Of cases that passed or were skipped."""
    if all(case["status"] == "skipped" for case in cases):
        return (HELD, None) if stage == "memory_limit" else (NOT_TRIED, cases[0]["reason"])
    if stage == "memory_limit":
        return NOT_TRIED, "it did fit"
    if stage == "sub_meshes" and len({case["hosts"] for case in cases}) == 1:
        return NOT_TRIED, "this pod has no smaller part"
    if stage == "ceilings" and any(row["ideal_seconds"] is None for row in timings):
        return FAILED, "no ceiling is known for these devices"
    if stage == "traces":
        timed, traced = (
            {at["device"] for at in timings if at["clock"] == clock} for clock in ("host", "device")
        )
        if missing := timed - traced:
            return FAILED, f"{len(missing)} of {len(timed)} devices have none"
    return HELD, None


def report(outcomes: dict[str, Outcome], platform: str) -> str:
    words = [word for word, _ in outcomes.values()]
    tally = ", ".join(
        f"{words.count(at)} {at.lower()}" for at in (HELD, FAILED, NOT_TRIED, UNFINISHED) if at in words
    )
    lines = [
        f"  {word:<10}  {stage}: {ASSUMPTIONS.get(stage, 'it passes')}{f' ({why})' if why else ''}"
        for stage, (word, why) in outcomes.items()
    ]
    where = "" if platform == "tpu" else f", on {platform.upper()}, which confirms nothing about a TPU"
    return "\n".join([f"Assumptions: {tally}{where}", *lines])


def pipeline(flow: xrt.Workflow) -> None:
    outcomes: dict[str, Outcome] = dict.fromkeys(flow.stages, (UNFINISHED, None))
    attempt = 1
    for stage in flow.stages:
        flow.conclude(report(outcomes, flow.platform))  # In case this one leaves no pod to go on with.
        outcomes[stage], attempt = tried(flow, stage, attempt)
        if outcomes[stage][0] == FAILED:
            flow.finding("assumption", f"{stage} did not hold: {outcomes[stage][1]}")
    flow.conclude(report(outcomes, flow.platform))


if __name__ == "__main__":
    xrt.run_pipeline(__file__, config="first_contact")
