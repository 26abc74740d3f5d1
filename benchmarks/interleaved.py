"""Times rivals in turn, so that a noisy machine treats them alike."""

import random
import time
from collections.abc import Callable, Mapping

import numpy as np
from scipy import stats


def interleave(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, np.ndarray]:
    """Each rival's seconds in each round, after one untimed round. The order changes every round."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(rivals), len(rivals)):
            began = time.perf_counter()
            rivals[name]()
            seconds[name].append(time.perf_counter() - began)
    return {name: np.array(taken[1:]) for name, taken in seconds.items()}


def ratio(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, str]:
    """The median of the rounds' ratios, and that as text with its 95% interval."""
    ratios = ours / theirs
    median = float(np.median(ratios))
    interval = stats.quantile_test(ratios, q=median).confidence_interval(0.95)
    return median, f"{median:.2f} [{interval.low:.2f}, {interval.high:.2f}]"
