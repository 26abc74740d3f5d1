"""The statistics of `xrt compare`, on figures worked by hand and on seeded noise."""

import functools
import math

import numpy as np
import pyarrow as pa
import pytest
from scipy import signal

from xrt.analysis import comparison_noise as noise
from xrt.analysis.comparison_levels import COLUMNS, Level, measure
from xrt.analysis.readings import Unit
from xrt.results.tables import SCHEMAS

pytestmark = pytest.mark.any_jax

TRIALS = 100


def measured(logs):
    """From log seconds by case, device and iteration. Each host has two devices."""
    case, device, iteration = np.indices(np.shape(logs)).reshape(3, -1)
    given = {"case_id": case.astype(str), "device": device, "host": device // 2, "iteration": iteration}
    given["seconds"] = np.exp(logs).ravel()
    kinds = SCHEMAS["timings"].field
    table = pa.table({name: given.get(name, pa.nulls(len(case), kinds(name).type)) for name in COLUMNS})
    return [measurement for timed in measure([table]).values() for measurement in timed.values()]


def test_a_level_worked_by_hand():
    # The ends are pulled in, to 1 3 1 3 2: deviations of -1 1 -1 1 0, which do not follow each other.
    (found,) = measured([[[1, 3, -9, 50, 2]]])
    assert found.typical == pytest.approx(Level(2, 4 / (3 * 2), 2, 1 / 0.642))


def test_the_same_samples_count_for_less_when_they_drift():
    # Deviations of -1 -1 0 1 1 correlate at 2/4, so five samples count as two at most.
    (found,) = measured([[[-9, 1, 2, 3, 50]]])
    assert found.typical.variance == pytest.approx(4 / (3 * 2) * 5 / 2)


def test_devices_that_wait_for_each_other_add_no_evidence():
    one = np.random.default_rng(0).normal(size=(1, 1, 20))
    (alone,), (many,) = measured(one), measured(np.repeat(one, 64, axis=1))
    assert (many.typical, many.samples, many.units) == (pytest.approx(alone.typical), 20, 64)


def test_samples_with_no_logarithm_are_left_out():
    (found,) = measured([[[1, 1, -np.inf, 1], [2, np.nan, 2, 2]]])
    assert (found.typical.log_seconds, found.slowest.log_seconds) == pytest.approx((1.5, 2))
    assert found.slowest_unit == Unit(0, 1, None, None)
    assert measured([[[1, -np.inf, 1]]]) == [None]


def exact(*logs):
    return [Level(log, 0, 11, 0) for log in logs]


def test_margins_worked_by_hand():
    bounds = noise.Bounds(least_of_case=0.03, least_of_run=0.04, most_scatter=1)
    pair = exact(0), exact(0.5)
    found = noise.ratios([pair] * 3, [pair] * 2, bounds)
    # Five comparisons share half of 1%, and the normal quantile of 0.1% is 3.090. That of 0.5% is 2.576.
    assert (found.typical[0].log, found.typical[0].margin) == pytest.approx((0.5, 3.090 * 0.05), rel=1e-3)
    assert found.overall.margin == pytest.approx(2.576 * math.sqrt(0.03**2 / 3 + 0.04**2), rel=1e-3)


def test_repeats_that_disagree_widen_the_margin():
    bounds = noise.Bounds(0, 0, 1)
    (found,) = noise.ratios([(exact(-0.1, 0.1), exact(0.3))], [], bounds).typical
    # The repeats have a variance of 0.02, which holds for NEW's one measurement too.
    assert (found.log, found.margin) == pytest.approx((0.3, 2.576 * math.sqrt(0.02 / 2 + 0.02)), rel=1e-3)


@pytest.mark.parametrize(
    ("ratio", "margin", "verdict"),
    [
        (1.04, 0.001, "same"),
        (1.06, 0.001, "slower"),
        (1.5, 0.5, "within_noise"),
        (0.9, 0.001, "faster"),
    ],
)
def test_a_change_must_pass_both_the_threshold_and_the_noise(ratio, margin, verdict):
    assert noise.Ratio(math.log(ratio), margin).verdict(0.05) == verdict


def generated(random, cases=12, devices=4, runs=20, of_run=0.004, of_case=0.01, jitter=0.03, memory=0.6):
    shocks = random.normal(0, jitter * math.sqrt(1 - memory**2), (cases, 1, 50 + runs))
    shared = signal.lfilter([1], [1, -memory], shocks)[..., -runs:]
    own = random.normal(0, 0.01, (cases, devices, runs))
    return random.normal(0, of_run) + random.normal(0, of_case, (cases, 1, 1)) + shared + own


@functools.cache
def drawn(trials, **shape):
    """For each trial, a run as measured and the samples of another like it. Most tests share them."""
    random = np.random.default_rng(1)
    return [(measured(generated(random, **shape)), generated(random, **shape)) for _ in range(trials)]


def compared(bounds=noise.TPU, slow=np.s_[:0], factor=1, trials=TRIALS, **shape):
    for base, like in drawn(trials, **shape):
        new = like.copy()
        new[slow] += np.log(factor)
        sides = list(zip(base, measured(new), strict=True))
        yield noise.ratios(
            [([before.typical], [after.typical]) for before, after in sides],
            [([before.slowest], [after.slowest]) for before, after in sides],
            bounds,
        )


def is_slower(ratio):
    return ratio.verdict(0) == "slower"  # With no threshold, so that only the noise holds it back.


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"runs": 3},
        {"cases": 1, "of_case": 0.007},
        {"cases": 60},
        {"memory": 0.9, "jitter": 0.1, "runs": 100},
        {"of_case": 0.05},
        {"bounds": noise.CPU, "of_run": 0.1, "of_case": 0.25, "jitter": 0.3},
    ],
    ids=str,
)
def test_like_with_like_seldom_raises_an_alarm(shape):
    alarms = [any(map(is_slower, [at.overall, *at.typical, *at.slowest])) for at in compared(**shape)]
    # At the stated 1%, more than 3 of 100 has a chance of 2%.
    assert sum(alarms) <= 3


@pytest.mark.parametrize(
    ("bounds", "factor", "slow"),
    [
        (noise.TPU, 1.3, np.s_[:1]),
        (noise.TPU, 2, np.s_[:6]),
        (noise.TPU, 1.3, np.s_[:]),
        (noise.CPU, 2, np.s_[:1]),
        (noise.CPU, 2, np.s_[:6]),
    ],
)
def test_a_slowdown_of_one_case_or_half_or_all_is_named(bounds, factor, slow):
    found = compared(bounds, slow, factor)
    assert sum(is_slower(at.typical[0]) for at in found) >= 0.95 * TRIALS


def test_half_the_cases_widen_their_own_margins_but_show_overall():
    assert sum(is_slower(at.overall) for at in compared(slow=np.s_[:6], factor=1.3)) >= 0.95 * TRIALS


def test_a_slight_slowdown_of_everything_shows_only_overall():
    found = list(compared(slow=np.s_[:], factor=1.06))
    assert sum(is_slower(at.overall) for at in found) >= 0.95 * TRIALS
    assert sum(is_slower(at.typical[0]) for at in found) <= 0.2 * TRIALS


def test_slowdowns_of_every_size_do_not_pass_for_noise():
    factors = np.geomspace(1, 8, 12).reshape(-1, 1, 1)
    assert all(is_slower(at.typical[6]) for at in compared(slow=np.s_[:], factor=factors, trials=10))


def test_one_slow_device_of_many_shows_as_the_slowest():
    found = list(compared(slow=np.s_[0, 77], factor=1.4, devices=128, trials=10))
    assert all(is_slower(at.slowest[0]) and not is_slower(at.typical[0]) for at in found)
