"""Compares two stored runs, and gives the verdict. docs/comparison.md gives the rules."""

from collections.abc import Iterator
from typing import Any

from xrt.analysis import comparison_cases, comparison_timings
from xrt.analysis.comparison_cases import RepeatedCase
from xrt.analysis.comparison_levels import COLUMNS, measure
from xrt.analysis.comparison_noise import FALSE_ALARMS
from xrt.analysis.comparison_setup import differences
from xrt.analysis.comparison_timings import Timing, repeats_of
from xrt.errors import InputError
from xrt.results.run import Run
from xrt.wording import plural

Row = dict[str, Any]
_LISTS = (
    *("newly_failing", "unjudged", "still_failing", "newly_passing"),
    *("run_by_neither", "only_in_base", "only_in_new"),
)


def compare(base: Run, new: Run, threshold: float) -> Row:
    """What `xrt compare --json` prints. `threshold` is the share by which a time may always grow."""
    if base.platform and new.platform and base.platform != new.platform:
        raise InputError(f"BASE ran on {base.platform} and NEW on {new.platform}, so they do not compare")
    ours, theirs = comparison_cases.cases_of(base), comparison_cases.cases_of(new)
    pairs = comparison_cases.matched(ours, theirs)
    common = [(before, after) for before, after in pairs if before and after]
    if not common:
        why = _why_disjoint(_identities(base, ours), _identities(new, theirs))
        raise InputError(f"{base.out} and {new.out} have no case in common: {why}")
    lists: dict[str, list[Row]] = {name: [] for name in _LISTS}
    for before, after in pairs:
        case = after or before
        assert case
        for name, why in comparison_cases.changes(before, after):
            lists[name].append(case.named() | {"detail": why})

    # The time that a wrong result took says nothing.
    sound = [(before, after) for before, after in common if before.status == after.status == "passed"]
    in_base, in_new = (measure(run._timings_in_batches(COLUMNS)) for run in (base, new))
    timings = []
    for before, after in sound:
        for found in comparison_timings.paired(after, repeats_of(before, in_base), repeats_of(after, in_new)):
            if isinstance(found, Timing):
                timings.append(found)
            else:
                lists["unjudged"].append(after.named() | {"detail": found})
    overall, rows = comparison_timings.judged(timings, new.platform, threshold)

    regressions = [*_slowdowns(overall, rows), *_failures(base, new, lists["newly_failing"])]
    gaps = list(_gaps(base, new, lists["unjudged"]))
    if not sound:
        gaps.append("no case passed in both runs")
    elif (in_base or in_new) and not rows:
        gaps.append("no timing could be compared")
    return {
        "verdict": "regression" if regressions else "undecided" if gaps else "no_regression",
        "regressions": regressions,
        "gaps": gaps,
        "base": _about(base),
        "new": _about(new),
        "threshold": threshold,
        "false_alarms": FALSE_ALARMS,
        "cases_in_common": len(common),
        "overall": overall,
        "timings": rows,
        **lists,
        "differences": differences(base, new),
    }


def is_slower(timing: Row) -> bool:
    return any(view and view["verdict"] == "slower" for view in (timing, timing["slowest"]))


def _slowdowns(overall: Row | None, timings: list[Row]) -> Iterator[str]:
    if slower := sum(map(is_slower, timings)):
        yield f"{slower} of {plural(len(timings), 'timing')} got slower"
    if overall and overall["verdict"] == "slower":
        yield f"NEW takes {overall['ratio']:.2f} times as long overall"


def _failures(base: Run, new: Run, newly_failing: list[Row]) -> Iterator[str]:
    if newly_failing:
        yield f"{plural(len(newly_failing), 'case')} newly failed"
    elif new.status == "failed":
        # A pipeline can fail a run whose cases all passed, as `accept` does for a slow host.
        known = set() if base.passed else {row["kind"] for row in base.findings.to_pylist()}
        fresh = sorted({row["kind"] for row in new.findings.to_pylist()} - known)
        if fresh or base.passed:
            yield "NEW failed" + (f" with findings of {', '.join(fresh)}" if fresh else "")


def _gaps(base: Run, new: Run, unjudged: list[Row]) -> Iterator[str]:
    if new.status == "incomplete":
        yield "NEW is unfinished"
    for name, run in (("BASE", base), ("NEW", new)):
        if run.drill:
            yield f"{name} is a drill, with a planted {run.drill} fault"
    if cases := {(row["stage"], row["case_id"]) for row in unjudged}:
        yield f"{plural(len(cases), 'case')} could not be judged"


def _about(run: Run) -> Row:
    return {"out": run.out, "status": run.status, "platform": run.platform, "drill": run.drill}


def _why_disjoint(base: dict[str, set[str]], new: dict[str, set[str]]) -> str:
    if not base or not new:
        return f"{'NEW' if base else 'BASE'} holds none"
    for name in base:
        if name in new and base[name].isdisjoint(new[name]):
            had, has = (", ".join(sorted(side[name])) for side in (base, new))
            return f"`{name}` is {had} in BASE, and {has} in NEW"
    return "cases match only if kind, parameters, host count, seed and your own code and files are all equal"


def _identities(run: Run, cases: list[RepeatedCase]) -> dict[str, set[str]]:
    """The values that each part of a case's id takes in a run."""
    found: dict[str, set[str]] = {}
    for case in map(RepeatedCase.named, cases):
        parts = {"kind": case["kind"], "hosts": case["hosts"], "seed": run.config.get("seed")}
        for name, value in (parts | case["params"]).items():
            found.setdefault(name, set()).add(str(value))
    return found
