"""Pairs the timings of matched cases, and gives each pair its ratios."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xrt.analysis import comparison_noise as noise
from xrt.analysis.comparison_cases import RepeatedCase
from xrt.analysis.comparison_levels import FEWEST_SAMPLES, Measurement, Measurements, Timed

Row = dict[str, Any]
Repeats = dict[Timed, list[Measurement]]  # Empty where no repeat has enough samples.


@dataclass(frozen=True)
class Timing:
    case: RepeatedCase
    timed: Timed
    base: list[Measurement]
    new: list[Measurement]

    @property
    def has_many_units(self) -> bool:
        return max(self.base[0].units, self.new[0].units) > 1

    def levels(self, view: str) -> noise.Pair:
        return [getattr(at, view) for at in self.base], [getattr(at, view) for at in self.new]


def repeats_of(case: RepeatedCase, measurements: Measurements) -> Repeats:
    found: Repeats = defaultdict(list)
    for case_id in case.ids:
        for timed, measurement in measurements.get((case.stage, case_id), {}).items():
            found[timed] += [measurement] if measurement else []
    return dict(found)


def paired(case: RepeatedCase, base: Repeats, new: Repeats) -> Iterator[Timing | str]:
    """For each thing that BASE timed, the two sides, or why they cannot be compared."""
    for timed, before in base.items():
        other = _counterpart(timed, base, new)
        if other is None:
            # Only a traced run has the devices' clocks, and the host's clock has timed the same op.
            if timed.clock != "device":
                yield f"NEW has no timings of {_described(timed)}"
        elif not before or not new[other]:
            side = "NEW" if before else "BASE"
            yield f"{side} has under {FEWEST_SAMPLES} samples of {timed.op}, so it needs more runs"
        elif before[0].amount != new[other][0].amount:
            yield f"one {timed.op} is {_amount(before[0])} in BASE, and {_amount(new[other][0])} in NEW"
        else:
            yield Timing(case, other, before, new[other])


def _counterpart(timed: Timed, base: Repeats, new: Repeats) -> Timed | None:
    """An op that took one path in each run is the same op, even if the path has changed."""
    if timed in new:
        return timed
    ours, theirs = (
        [at for at in side if (at.op, at.clock) == (timed.op, timed.clock)] for side in (base, new)
    )
    return theirs[0] if len(ours) == len(theirs) == 1 else None


def _described(timed: Timed) -> str:
    return f"{timed.op} over {timed.fabric} at distance {timed.hops}" if timed.hops else timed.op


def _amount(measurement: Measurement) -> str:
    size, work = measurement.amount
    return " and ".join([f"{size} bytes"] * (size is not None) + [f"{work} of work"] * (work is not None))


def judged(timings: Sequence[Timing], platform: str | None, threshold: float) -> tuple[Row | None, list[Row]]:
    """The overall ratio, and a row for each timing."""
    if not timings:
        return None, []
    found = noise.ratios(
        [timing.levels("typical") for timing in timings],
        [timing.levels("slowest") for timing in timings if timing.has_many_units],
        noise.CPU if platform == "cpu" else noise.TPU,
    )
    rows, of_slowest = [], iter(found.slowest)
    for timing, ratio in zip(timings, found.typical, strict=True):
        slowest = None
        if timing.has_many_units:
            worst = max(timing.new, key=lambda measurement: measurement.slowest.log_seconds)
            slowest = worst.slowest_unit._asdict() | _seconds(timing, "slowest")
            slowest |= _figures(next(of_slowest), threshold)
        rows.append(
            timing.case.named()
            | timing.timed._asdict()
            | {"is_link": timing.new[0].is_link}
            | {"base_samples": sum(at.samples for at in timing.base)}
            | {"new_samples": sum(at.samples for at in timing.new)}
            | _seconds(timing, "typical")
            | _figures(ratio, threshold)
            | {"slowest": slowest}
        )
    return _figures(found.overall, threshold), rows


def _seconds(timing: Timing, view: str) -> Row:
    base, new = (math.exp(noise.log_seconds(side)) for side in timing.levels(view))
    return {"base_seconds": base, "new_seconds": new}


def _figures(ratio: noise.Ratio, threshold: float) -> Row:
    return {
        "ratio": math.exp(ratio.log),
        "low": math.exp(ratio.log - ratio.margin),
        "high": math.exp(ratio.log + ratio.margin),
        "detectable": max(threshold, math.expm1(ratio.margin)),
        "verdict": ratio.verdict(threshold),
    }
