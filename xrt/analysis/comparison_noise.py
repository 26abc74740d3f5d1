"""Puts intervals on the ratios of two runs' timings. docs/comparison.md gives the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from xrt.analysis.comparison_levels import Level

# Of a whole comparison. Half goes to the overall ratio, and the others share the rest.
FALSE_ALARMS = 0.01
_TRIM = 0.2
_FEWEST_FOR_SCATTER = 5
_MOST_FOR_SCATTER = 500
# A third of all pairs of standard normal values are closer than this.
_NORMAL_GAP = 0.609
_FREEDOM_OF_SCATTER = 0.8  # For each ratio.
# A machine that disturbs single samples also shifts whole cases, and one that shifts cases shifts runs.
_CASE_BY_JITTER = 0.3
_RUN_BY_SCATTER = 0.45


class Bounds(NamedTuple):
    """On the noise between runs, which no spread of samples shows. As standard deviations of a log ratio."""

    least_of_case: float
    least_of_run: float
    most_scatter: float  # Ratios that differ by more have really changed, and must not hide each other.


CPU = Bounds(least_of_case=0.11, least_of_run=0.11, most_scatter=0.5)
TPU = Bounds(least_of_case=0.01, least_of_run=0.007, most_scatter=0.1)  # Assumed, not measured.

Pair = tuple[Sequence[Level], Sequence[Level]]  # One timing in BASE and in NEW, with its repeats.


@dataclass(frozen=True)
class Ratio:
    """NEW's time over BASE's."""

    log: float
    margin: float

    def verdict(self, threshold: float) -> str:
        if abs(self.log) <= math.log1p(threshold):
            return "same"
        if abs(self.log) <= self.margin:
            return "within_noise"
        return "slower" if self.log > 0 else "faster"


@dataclass(frozen=True)
class Ratios:
    overall: Ratio
    typical: list[Ratio]
    slowest: list[Ratio]


def log_seconds(levels: Sequence[Level]) -> float:
    return sum(level.log_seconds for level in levels) / len(levels)


class _Noise(NamedTuple):
    """Of each timing's log ratio."""

    logs: np.ndarray
    variances: np.ndarray  # Less `of_runs`.
    doubts: np.ndarray  # Satterthwaite's sums, from which the degrees of freedom come.
    of_runs: float

    def each(self, chance: float) -> list[Ratio]:
        margins = _margin(chance, self.variances + self.of_runs, self.doubts)
        return list(map(Ratio, self.logs.tolist(), margins.tolist()))


def ratios(typical: Sequence[Pair], slowest: Sequence[Pair], bounds: Bounds) -> Ratios:
    noise, count = _noise(typical, bounds), len(typical)
    chance = FALSE_ALARMS / 2 / (count + len(slowest))
    # The cases' own noise averages out of the overall ratio, and the runs' offset does not.
    log, variance, doubt = (stats.trim_mean(of, _TRIM) for of in (noise.logs, noise.variances, noise.doubts))
    margin = _margin(FALSE_ALARMS / 2, variance / count + noise.of_runs, doubt / count**2)
    of_slowest = _noise(slowest, bounds).each(chance) if slowest else []
    return Ratios(Ratio(float(log), float(margin)), noise.each(chance), of_slowest)


def _noise(pairs: Sequence[Pair], bounds: Bounds) -> _Noise:
    logs, variances, doubts, jitters = np.array([_difference(pair, bounds) for pair in pairs]).T
    if len(logs) < _FEWEST_FOR_SCATTER:
        scatter = min(float(np.median(jitters)), bounds.most_scatter)
    else:
        scatter = min(_scatter(logs), bounds.most_scatter)
        doubts = doubts + scatter**4 / (_FREEDOM_OF_SCATTER * len(logs))
    of_runs = max(bounds.least_of_run, _RUN_BY_SCATTER * scatter) ** 2
    return _Noise(logs, np.maximum(variances, scatter**2), doubts, of_runs)


def _difference(pair: Pair, bounds: Bounds) -> tuple[float, float, float, float]:
    """The log ratio, and what this timing alone shows of its variance, doubt and jitter."""
    base, new = means = [log_seconds(side) for side in pair]
    gaps = [level.log_seconds - mean for side, mean in zip(pair, means, strict=True) for level in side]
    between_repeats = (
        sum(gap**2 for gap in gaps) / max(1, len(gaps) - 2) * sum(1 / len(side) for side in pair)
    )
    weighted = [(level, 1 / len(side) ** 2) for side in pair for level in side]
    sampling = sum(level.variance * weight for level, weight in weighted)
    doubt = sum((level.variance * weight) ** 2 / level.freedom for level, weight in weighted)
    jitter = math.sqrt(sum(level.jitter**2 * weight for level, weight in weighted))
    # Repeats share their processes, so no number of them gets below the floor.
    offset = max(bounds.least_of_case, _CASE_BY_JITTER * jitter)
    return new - base, max(sampling + offset**2, between_repeats), doubt, jitter


def _scatter(logs: np.ndarray) -> float:
    """A standard deviation, from the closest third of all pairs, after Rousseeuw and Croux's Qn.

    A slowdown of every case does not move it, and one of a few or of half moves it little.
    """
    ordered = np.sort(logs)[:: math.ceil(len(logs) / _MOST_FOR_SCATTER)]
    lower, higher = np.triu_indices(len(ordered), 1)
    return float(np.quantile(ordered[higher] - ordered[lower], 1 / 3)) / _NORMAL_GAP


def _margin(chance: float, variance: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):  # Samples that are all equal leave no doubt.
        return np.asarray(stats.t.isf(chance, variance**2 / doubt) * np.sqrt(variance))
