"""Times rivals in turn, so that a noisy machine treats them alike."""

import functools
import random
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from scipy import stats

K = TypeVar("K")
_FEWEST_FOR_AN_INTERVAL = 6


def collect(
    rivals: Mapping[K, Callable[[], float]], rounds: int, warm_up: bool = True
) -> dict[K, np.ndarray]:
    """Each rival's own figure in each round. The order changes every round."""
    figures: dict[K, list[float]] = {name: [] for name in rivals}
    order = random.Random(0)
    for _ in range(rounds + warm_up):
        for name in order.sample(list(rivals), len(rivals)):
            figures[name].append(rivals[name]())
    return {name: np.array(taken[warm_up:]) for name, taken in figures.items()}


def interleave(
    rivals: Mapping[K, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[K, np.ndarray]:
    """Each rival's seconds in each round."""
    return collect(
        {name: functools.partial(seconds_of, work) for name, work in rivals.items()}, rounds, warm_up
    )


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def ratio(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, str]:
    """The median of the rounds' ratios, and that as text with its 95% interval, or with their range."""
    ratios = ours / theirs
    median = float(np.median(ratios))
    if len(ratios) < _FEWEST_FOR_AN_INTERVAL:
        return median, f"{median:.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    interval = stats.quantile_test(ratios, q=median).confidence_interval(0.95)
    return median, f"{median:.2f} [{interval.low:.2f}, {interval.high:.2f}]"
