"""Pairs the timings of matched cases, and calls each slower, faster, the same or inconclusive."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xrt.analysis.comparison import intervals
from xrt.analysis.comparison.levels import POD, Measurement, Timed, View
from xrt.analysis.comparison.sides import RepeatedCase

Row = dict[str, Any]
Trials = dict[int, list[Measurement]]  # A trial has several if it repeats the case.
FEWEST_SAMPLES = 3
_WIDEST = math.log(1000)


@dataclass(frozen=True)
class Timing:
    base_case: RepeatedCase
    case: RepeatedCase
    timed: Timed
    base: Trials
    new: Trials

    @property
    def measurements(self) -> list[Measurement]:
        return [at for side in (self.base, self.new) for own in side.values() for at in own]

    @cached_property
    def views(self) -> list[View]:
        shared = set.intersection(*(set(at.levels) for at in self.measurements))
        return [POD, *sorted(shared - {POD})]

    def levels(self, side: Trials, trials: Sequence[int]) -> np.ndarray:
        """By trial, view, and field of `Level`."""
        each = (
            np.mean([[at.levels[view] for view in self.views] for at in side[trial]], 0) for trial in trials
        )
        return np.array(list(each))


def trials_of(case: RepeatedCase) -> dict[Timed, Trials]:
    """The time that a wrong result took says nothing."""
    found: dict[Timed, Trials] = defaultdict(lambda: defaultdict(list))
    for execution in case.with_status("passed"):
        for timed, measurement in execution.measurements.items():
            found[timed][execution.trial].append(measurement)
    return dict(found)


def paired(base: RepeatedCase, new: RepeatedCase, name: str) -> Iterator[Timing | str]:
    """For each thing that the base timed, the two sides, or why not. `name` is that of the new side."""
    before, after = trials_of(base), trials_of(new)
    for timed in before:
        if other := _counterpart(timed, list(before), list(after)):
            yield Timing(base, new, other, before[timed], after[other])
        elif timed.clock != "device":  # Only a traced run has that, and the host's clock timed the same op.
            path = f" over {timed.fabric} at distance {timed.hops}" * bool(timed.hops)
            yield f"{name} has no timings of {timed.op}{path}"


def _counterpart(timed: Timed, base: Sequence[Timed], new: Sequence[Timed]) -> Timed | None:
    """What a case times once is the same thing on both sides, even if its path or its name has changed."""
    if timed in new:
        return timed
    on_clock = [[at for at in side if at.clock == timed.clock] for side in (base, new)]
    for ours, theirs in ([[at for at in side if at.op == timed.op] for side in on_clock], on_clock):
        if len(ours) == len(theirs) == 1:
            return theirs[0]
    return None


def why_unlike(timing: Timing) -> str | None:
    """Why stored runs cannot be compared on it."""
    for name, side in (("BASE", timing.base), ("NEW", timing.new)):
        if any(at.samples < FEWEST_SAMPLES for own in side.values() for at in own):
            return f"{name} has under {FEWEST_SAMPLES} samples of {timing.timed.op}; raise the stage's `runs`"
    first, *others = dict.fromkeys(at.amount for at in timing.measurements)
    if others:
        return f"one {timing.timed.op} is {_amount(*first)} in one run, and {_amount(*others[0])} in another"
    return None


def _amount(size: int | None, work: float | None) -> str:
    return " and ".join([f"{size} bytes"] * (size is not None) + [f"{work} of work"] * (work is not None))


def judged_by_runs(timing: Timing, count: int, margin: float, machine: intervals.Machine) -> Row:
    """`count` is that of the comparison's timings."""
    base, new = (timing.levels(side, list(side)) for side in (timing.base, timing.new))
    sampling = sum(side[..., 1].mean(axis=0) / len(side) for side in (base, new))
    ratios = intervals.of_runs(base[..., 0], new[..., 0], np.asarray(sampling), count, machine)
    return _row(timing, base[..., 0], new[..., 0], ratios, margin)


def judged_by_rounds(timing: Timing, count: int, margin: float) -> Row:
    """The first look that settles it stands, so rounds that were run for other timings cannot undo it."""
    rounds = sorted(timing.base.keys() & timing.new.keys())
    a, b = (timing.levels(side, rounds)[..., 0] for side in (timing.base, timing.new))
    for look in range(intervals.FIRST_LOOK, len(rounds) + 1, 2) or [len(rounds)]:
        row = _row(timing, a[:look], b[:look], intervals.of_rounds(a[:look], b[:look], count), margin)
        if row["verdict"] != "inconclusive":
            break
    return row


def _row(timing: Timing, base: np.ndarray, new: np.ndarray, ratios: intervals.Ratios, margin: float) -> Row:
    logs, limit = ratios.logs, math.log1p(margin)
    is_slower = logs > np.maximum(ratios.wide, limit)
    may_be_slower, halves = logs + ratios.narrow > limit, ratios.wide
    culprits = _culprits(timing.views, ratios, is_slower, limit) if is_slower.any() else []
    if is_slower.any():
        verdict, shown = "slower", next(at for at in (*culprits, *range(len(logs))) if is_slower[at])
    elif -logs[0] > max(ratios.wide[0], limit) and not may_be_slower.any():
        verdict, shown = "faster", 0
    elif not may_be_slower.any() and logs[0] - ratios.narrow[0] >= -limit:
        verdict, shown, halves = "same", 0, ratios.narrow
    else:
        verdict, shown = "inconclusive", 0
    log, half = logs[shown], halves[shown]
    return {
        **timing.case.named(),
        **timing.timed._asdict(),
        "base_case_id": timing.base_case.row["case_id"],
        "base_params": timing.base_case.row["params"],
        "is_link": timing.measurements[0].is_link,
        "verdict": verdict,
        "ratio": math.exp(log),
        # JSON has no infinity, and no reader wants a number with a hundred digits.
        "low": math.exp(log - half) if half < _WIDEST else None,
        "high": math.exp(log + half) if half < _WIDEST else None,
        "slow_hosts": [timing.views[at]._asdict() for at in culprits],
        "of_host": timing.views[shown].host,  # Whose the figures are. None is the pod's typical device.
        "base_seconds": math.exp(base[:, shown].mean()),
        "new_seconds": math.exp(new[:, shown].mean()),
        "base_trials": np.exp(base[:, shown]).tolist(),
        "new_trials": np.exp(new[:, shown]).tolist(),
    }


def _culprits(
    views: Sequence[View], ratios: intervals.Ratios, is_slower: np.ndarray, limit: float
) -> list[int]:
    """The hosts that stand out from the others, the worst first. In a collective, all wait and none does."""
    found, logs = [], ratios.logs
    for is_sending in (True, False):
        peers = [at for at, view in enumerate(views) if view != POD and view.is_sending == is_sending]
        usual = np.quantile(logs[peers], 0.5, method="lower") if peers else 0
        is_clear = is_slower | (logs - usual > ratios.narrow)
        found += [at for at in peers if is_clear[at] and logs[at] > max(limit, 2 * usual)]
    return sorted(found, key=lambda at: -logs[at])
