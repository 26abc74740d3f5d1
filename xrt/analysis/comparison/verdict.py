"""Puts a comparison together, and gives its verdict."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow.compute as pc

from xrt.analysis.comparison import cases, intervals, matching, results, setup, timings
from xrt.analysis.comparison.matching import Pair
from xrt.analysis.comparison.sides import BROKEN, RepeatedCase, Side, side_of_runs, sides_of_ab
from xrt.analysis.comparison.timings import Timing
from xrt.errors import InputError
from xrt.results.run import Run
from xrt.wording import plural

Row = dict[str, Any]
TURN = "turn"  # The name of a turn in the `events` table.
STATUSES = {
    **{"regression": "failed", "failed": "failed", "undecided": "incomplete"},
    **{"inconclusive": "passed", "no_regression": "passed"},
}


def compare(base_runs: Sequence[Run], new_runs: Sequence[Run], margin: float | None = None) -> Row:
    """What `xrt compare --json` prints. `margin` is the share by which times may differ and be the same."""
    machine = _machine_of([*base_runs, *new_runs])
    base, new = side_of_runs("BASE", base_runs), side_of_runs("NEW", new_runs)
    pairs, chosen = matching.alike(base.cases, new.cases), margin or machine.margin
    if not any(before and after for before, after in pairs):
        raise InputError(f"BASE and NEW have no case in common: {_why_disjoint(base, new)}")

    def judge(timing: Timing, count: int) -> Row | str:
        return timings.why_unlike(timing) or timings.judged_by_runs(timing, count, chosen, machine)

    found = _compared(base, new, pairs, judge)
    found["regressions"] += _failed_by_pipeline(base, new) if not found["newly_failing"] else []
    found["gaps"] += ["NEW is unfinished"] * any(run.status == "incomplete" for run in new_runs)
    command = setup.command_to_settle(base, new, setup.edits((at, to) for at, to in pairs if at and to))
    return _concluded(found, chosen) | {"to_settle": command}


def compare_sides(run: Run, *, is_over: bool | None = None) -> Row:
    """Compares the sides of an `xrt ab` run. By default, the run is over if it has a conclusion."""
    a, b = sides_of_ab(run)
    margin = run.config["ab"]["margin"] or (intervals.CPU if run.platform == "cpu" else intervals.TPU).margin

    untimed: dict[RepeatedCase, None] = {}

    def judge(timing: Timing, count: int) -> Row | str | None:
        if timing.case.row["traits"].get("judges_own_speed"):  # Such as a soak, which runs only once.
            untimed[timing.case] = None
            return None
        is_paired = timing.base.keys() & timing.new.keys()
        row = timings.judged_by_rounds(timing, count, margin) if is_paired else None
        if timing.base_case.status in BROKEN and (row is None or row["verdict"] == "inconclusive"):
            return f"A stopped passing before its speed was settled: {timing.base_case.reason}"
        return row or "no round timed it on both sides"

    found = _compared(a, b, matching.by_stage(a.cases, b.cases), judge)
    found["run_once"] = [case.named() | {"detail": "its speed was not compared"} for case in untimed]
    found["gaps"] += ["no timing could be compared"] * bool(untimed and not found["timings"])
    # A whole stage that B lacks was removed on purpose, so that is no gap.
    if lonely := [row for row in found["only_in_base"] if row["stage"] in {case.stage for case in b.cases}]:
        found["gaps"].append(f"B has no counterpart for {plural(len(lonely), 'case')} of A")
    ended = [
        {at.trial for case in side.cases for at in case.with_status("passed", *BROKEN)} for side in (a, b)
    ]
    found["rounds"], fewest = len(ended[0] & ended[1]), intervals.fewest_rounds(found.pop("timed") or 1)
    found["failures"] = (
        [f"{plural(len(both), 'case')} failed on both sides"] if (both := found["still_failing"]) else []
    )
    turns = run.events.filter(pc.field("name") == TURN)["seconds"].to_pylist()
    spent = {"budget": run.config["ab"]["budget"], "turn_seconds": turns, "fewest_rounds": fewest}
    if not (bool(run.conclusion) if is_over is None else is_over):
        found["gaps"].append("the run is unfinished")
    elif any(at["verdict"] == "inconclusive" and len(at["new_trials"]) < fewest for at in found["timings"]):
        found["gaps"].append(f"it takes {fewest} rounds to call a timing slower, and ab.budget ran out first")
    return _concluded(found, margin) | spent


def _compared(
    base: Side, new: Side, pairs: Sequence[Pair], judge: Callable[[Timing, int], Row | str | None]
) -> Row:
    lists: dict[str, list[Row]] = {name: [] for name in cases.LISTS}
    common = [(before, after) for before, after in pairs if before and after]
    for before, after in pairs:
        case = after or before
        assert case
        for name, why in cases.changes(before, after, [base.name, new.name]):
            lists[name].append(case.named() | {"detail": why})

    sound = [pair for pair in common if pair[0].with_status("passed") and pair[1].status == "passed"]
    paired = [(after, at) for before, after in sound for at in timings.paired(before, after, new.name)]
    count, rows = sum(isinstance(at, Timing) for _, at in paired), []
    for case, timing in paired:
        judged = judge(timing, count) if isinstance(timing, Timing) else timing
        if isinstance(judged, str):
            lists["unjudged"].append(case.named() | {"detail": judged})
        elif judged:
            rows.append(judged)

    changes, leaves = list(results.known_faults(*zip(*common, strict=True))) if common else [], 0
    for before, after in common:
        own, compared = results.changes(before, after)
        changes += [after.named() | row for row in own]
        leaves += compared
    is_timed = any(at.measurements for side in (base, new) for case in side.cases for at in case.executions)
    gaps = list(_gaps(base, new, lists["unjudged"], changes))
    if not sound or (is_timed and not paired):
        gaps.append("no timing could be compared" if sound else "no case passed on both sides")
    return {
        "regressions": list(_regressions(rows, changes, lists["newly_failing"])),
        "failures": [],
        "gaps": gaps,
        "base": _about(base),
        "new": _about(new),
        "cases_in_common": len(common),
        "timed": count,
        "timings": rows,
        "leaves_compared": leaves,
        "changes": changes,
        **lists,
        "differences": setup.differences(base, new) + setup.edits(common),
    }


def _concluded(found: Row, margin: float) -> Row:
    found.pop("timed", None)
    reasons = {"regression": found["regressions"], "failed": found["failures"], "undecided": found["gaps"]}
    reasons["inconclusive"] = any(row["verdict"] == "inconclusive" for row in found["timings"])
    verdict = next((name for name in reasons if reasons[name]), "no_regression")
    return {"verdict": verdict, "margin": margin, "false_alarms": intervals.FALSE_ALARMS} | found


def _regressions(rows: Sequence[Row], changes: Sequence[Row], newly_failing: Sequence[Row]) -> Iterator[str]:
    if slower := sum(row["verdict"] == "slower" for row in rows):
        yield f"{slower} of {plural(len(rows), 'timing')} got slower"
    if changed := sum(map(results.is_regression, changes)):
        yield f"{plural(changed, 'output')} changed by more than rounding"
    if newly_failing:
        yield f"{plural(len(newly_failing), 'case')} newly failed"


def _failed_by_pipeline(base: Side, new: Side) -> list[str]:
    """A pipeline can fail a run whose cases all passed, as `accept` does for a slow host."""
    failed = [run for run in new.runs if run.status == "failed"]
    known, kinds = (
        [set() if run.passed else set(run.findings["kind"].to_pylist()) for run in runs]
        for runs in (base.runs, failed)
    )
    fresh = sorted(set[str]().union(*kinds) - set.intersection(*known))
    is_news = failed and (fresh or any(run.passed for run in base.runs))
    return ["NEW failed" + f" with findings of {', '.join(fresh)}" * bool(fresh)] if is_news else []


def _gaps(base: Side, new: Side, unjudged: Sequence[Row], changes: Sequence[Row]) -> Iterator[str]:
    for side in (base, new):
        for drill in {config.get("drill", {}).get("kind") for config in side.configs} - {None}:
            yield f"{side.name} is a drill, with a planted {drill} fault"
    if keys := {(row["stage"], row["case_id"]) for row in unjudged}:
        yield f"{plural(len(keys), 'case')} could not be judged"
    if leaves := sum(row["change"] == "not compared" for row in changes):
        yield f"{plural(leaves, 'output')} could not be compared"


def _about(side: Side) -> Row:
    runs = [{"out": run.out, "status": run.status, "platform": run.platform} for run in side.runs]
    return {
        "name": side.name,
        "runs": runs,
        "given": side.runs[0].sides[side.key]["given"] if side.key else None,
    }


def _machine_of(runs: Sequence[Run]) -> intervals.Machine:
    """Raises InputError for a run of `xrt ab`, or for runs from different platforms."""
    for run in runs:
        if run.sides:
            raise InputError(
                f"{run.out} is a run of `xrt ab`, which holds two settings; `xrt show` compares those"
            )
    first, *others = {run.platform: run.out for run in runs if run.platform}.items() or [(None, "")]
    if others:
        raise InputError(
            f"{first[1]} ran on {first[0]} and {others[0][1]} on {others[0][0]}, so they are not comparable"
        )
    return intervals.CPU if first[0] == "cpu" else intervals.TPU


def _why_disjoint(*sides: Side) -> str:
    if empty := [side.name for side in sides if not side.cases]:
        return f"{empty[-1]} holds no case"
    for name in dict.fromkeys(["kind", *(name for case in sides[0].cases for name in case.settings)]):
        had, has = ({str(at.settings[name]) for at in side.cases if name in at.settings} for side in sides)
        if has and had.isdisjoint(has):
            return (
                f"`{name}` is {', '.join(sorted(had))} in BASE, and {', '.join(sorted(has))} in NEW. "
                "`xrt ab` compares cases whose parameters differ"
            )
    return "cases match only if their kind, parameters and host count are all equal"
