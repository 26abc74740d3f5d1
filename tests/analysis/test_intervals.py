"""The intervals of a comparison: worked by hand, and held to their error rates on generated rounds."""

import math

import numpy as np
import pyarrow as pa
import pytest

from xrt.analysis.comparison import intervals
from xrt.analysis.comparison.levels import COLUMNS, POD, View, measure
from xrt.results.tables import make_table

pytestmark = pytest.mark.any_jax


def levels(*devices):
    rows = [
        {"host": device // 2, "device": device, "iteration": at, "seconds": seconds}
        for device, own in enumerate(devices)
        for at, seconds in enumerate(own)
    ]
    table: pa.Table = make_table("timings", rows, stage="s", case_id="c", op="h2d", clock="host")
    return [found.levels for _, _, found in measure([table.select(COLUMNS)])]


def test_a_level_leaves_out_the_outer_fifths_and_samples_with_no_logarithm():
    (found,) = levels([1e-9, 1, 2, 4, 1e9, 0, math.nan])
    assert math.exp(found[POD].log_seconds) == pytest.approx(2)
    assert levels([0, 0]) == []


def test_a_host_is_as_slow_as_its_slowest_device():
    (found,) = levels([1], [1], [1], [3])
    seconds = {view: math.exp(level.log_seconds) for view, level in found.items()}
    assert seconds == pytest.approx({POD: 1, View(0): 1, View(1): 3})


def test_an_interval_of_rounds_worked_by_hand():
    a = np.array([[0.0], [5], [-3], [2]])  # What a round's two turns share drops out.
    found = intervals.of_rounds(a, a + np.array([[0.9], [1.1], [0.9], [1.1]]), timings=1)
    error = 0.1 / math.sqrt(3)
    # Student's t with 3 degrees of freedom, at a fifth of 1% and at 1%.
    assert [found.logs[0], found.wide[0], found.narrow[0]] == pytest.approx(
        [1, 8.053 * error, 4.541 * error], 1e-3
    )


def test_more_timings_take_more_rounds():
    assert [intervals.fewest_rounds(count) for count in (1, 2, 20, 21, 327, 328)] == [4, 6, 6, 8, 8, 10]


NOISES = {
    "normal": lambda random, shape: random.normal(0, 0.2, shape),
    "outliers": lambda random, shape: 0.1 * random.standard_t(2, shape),
    "skewed": lambda random, shape: random.exponential(0.2, shape),
    "two speeds": lambda random, shape: 0.7 * random.integers(0, 2, shape) + random.normal(0, 0.001, shape),
}


@pytest.mark.parametrize("timings", [1, 10])
@pytest.mark.parametrize("noise", NOISES)
def test_like_with_like_is_called_slower_in_at_most_one_comparison_of_a_hundred(noise, timings):
    """Over all looks up to 40 rounds, with no margin to help, on a machine that drifts."""
    random, comparisons, rounds = np.random.default_rng(0), 40_000 // timings, 40
    turns = NOISES[noise](random, (2 * rounds, comparisons * timings))
    turns += np.cumsum(random.normal(0, 0.001 if noise == "two speeds" else 0.05, turns.shape), axis=0)
    is_a = np.tile([True, False, False, True], rounds // 2)
    a, b, alarms = turns[is_a], turns[~is_a], np.zeros(comparisons * timings, bool)
    for look in range(intervals.FIRST_LOOK, rounds + 1, 2):
        # The columns are separate timings of one view each, so the interval is scaled from a single column's.
        one = intervals.of_rounds(a[:look, :1], b[:look, :1], timings)
        differences = b[:look] - a[:look]
        spreads = differences.std(axis=0)
        alarms |= differences.mean(axis=0) > one.wide[0] * spreads / spreads[0]
    assert 0 < alarms.reshape(comparisons, timings).any(axis=1).mean() <= intervals.FALSE_ALARMS


def test_the_hosts_share_half_of_a_timings_chance():
    a = np.zeros((8, 5))
    found = intervals.of_rounds(a, np.tile([[1.0], [-1.0]], (4, 5)), timings=1)
    halved, eighth = (intervals.of_rounds(a[:, :1], np.tile([[1.0], [-1.0]], (4, 1)), at) for at in (2, 8))
    assert found.wide == pytest.approx([halved.wide[0], *[eighth.wide[0]] * 4])


def test_noisy_samples_widen_the_interval_of_single_runs():
    one = np.zeros((1, 1))
    found = intervals.of_runs(one, one, np.array([0.01]), 1, intervals.TPU)
    assert found.wide[0] == pytest.approx(math.log(1.15) + 2.326 * 0.1, 1e-3)
