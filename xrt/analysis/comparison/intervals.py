"""Puts an interval on the ratio of two sides' times, from how their trials differ among themselves."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FALSE_ALARMS = 0.01  # The chance of any false `slower` in a whole comparison.
MISSES = 0.01  # At each look, the chance that a timing which is slower by just the margin is called `same`.
FIRST_LOOK = 4  # In rounds. Later looks follow every second round.
_LOOKS_SPREAD = 4


class Machine(NamedTuple):
    """What is known of a platform before any run. The drifts are factors."""

    margin: float
    most_drift: float  # Between any two runs.
    unseen_drift: float  # Between two sets of runs, which the spread within neither set shows.


CPU = Machine(margin=0.2, most_drift=4, unseen_drift=1.4)  # From repeated runs on two shared cores.
TPU = Machine(margin=0.05, most_drift=1.15, unseen_drift=1.02)  # Assumed, not measured.


@dataclass(frozen=True)
class Ratios:
    """The logarithm of one side's time over the other's, for each view. The first view is the whole pod."""

    logs: np.ndarray
    wide: np.ndarray  # Half of the interval that allows for every timing and view.
    narrow: np.ndarray  # Half of that for one timing. A `same` is wrong only if this one is.


def _chances(views: int, timings: int) -> np.ndarray:
    """Each timing has an equal share. Half of it is the pod's, and the hosts share the rest."""
    shares = np.full(views, 1 / (2 * (views - 1))) if views > 1 else np.ones(1)
    shares[0] = 1 / min(2, views)
    return shares * FALSE_ALARMS / timings


def fewest_rounds(timings: int) -> int:
    """Before a difference is believed. A process can be fast or slow for its whole life, by a toss of a coin.

    Student's t takes a streak of such luck for a certainty, and a streak of n rounds comes once in 4**n.
    """
    return max(FIRST_LOOK, 2 * math.ceil(math.log(2 * timings / FALSE_ALARMS, 16)))


def of_rounds(a: np.ndarray, b: np.ndarray, timings: int) -> Ratios:
    """`a` and `b` have a row for each round, and a column for each view."""
    differences, rounds = b - a, len(a)
    logs, unknown = differences.mean(axis=0), np.full(a.shape[1], np.inf)
    if rounds < FIRST_LOOK:
        return Ratios(logs, unknown, unknown)
    # These shares add up to 1 over all looks, however many follow.
    look = (rounds - FIRST_LOOK) // 2 + _LOOKS_SPREAD
    share = _LOOKS_SPREAD / (look * (look + 1))
    error = differences.std(axis=0, ddof=1) / math.sqrt(rounds)
    wide = _student(share * _chances(len(logs), timings), rounds - 1) * error
    narrow = _student(MISSES, rounds - 1) * error
    return Ratios(logs, wide if rounds >= fewest_rounds(timings) else unknown, narrow)


def of_runs(
    base: np.ndarray, new: np.ndarray, sampling: np.ndarray, timings: int, machine: Machine
) -> Ratios:
    """`base` and `new` have a row for each run. `sampling` is each ratio's variance from its samples."""
    logs, freedom = new.mean(axis=0) - base.mean(axis=0), len(base) + len(new) - 2
    squares = sum(side.var(axis=0) * len(side) for side in (base, new))
    error = np.sqrt(squares / max(1, freedom) * (1 / len(base) + 1 / len(new)))

    def half(chance: np.ndarray | float) -> np.ndarray:
        normal = _student(chance, math.inf)
        assumed = np.maximum(math.log(machine.most_drift) + normal * np.sqrt(sampling), normal * error)
        # From few runs Student's interval is wider than any drift, and then says less than is known.
        learnt = np.minimum(assumed, _student(chance, freedom) * error) if freedom else assumed
        return np.asarray(np.maximum(learnt, math.log(machine.unseen_drift)))

    return Ratios(logs, half(_chances(len(logs), timings)), half(MISSES))


def _student(chance: np.ndarray | float, freedom: float) -> np.ndarray:
    from scipy.special import stdtrit  # Not at the top, where every run would wait for it.

    return np.asarray(-stdtrit(freedom, chance))
