"""Follows each timing through a series of runs, and finds where their set-up changed."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xrt.analysis.comparison import setup
from xrt.analysis.comparison.levels import POD
from xrt.analysis.comparison.matching import alike
from xrt.analysis.comparison.sides import side_of_runs
from xrt.analysis.comparison.timings import trials_of
from xrt.results.run import Run

Row = dict[str, Any]


@dataclass
class Course:
    """One timing, by the position of each run in which its case passed."""

    about: Row
    typical: dict[int, float] = field(default_factory=dict)
    slowest: dict[int, tuple[float, int]] = field(default_factory=dict)  # With its host.


def followed(runs: Sequence[Run]) -> tuple[list[Course], dict[int, list[Row]]]:
    """With what differs from the run before, by the position of each run where something does."""
    courses: dict[object, Course] = {}
    changes: dict[int, list[Row]] = {}
    # Two runs at a time, since a history may be long.
    sides = (side_of_runs("", [run]) for run in runs)
    for position, (before, side) in enumerate(itertools.pairwise(itertools.chain([None], sides))):
        assert side
        if before:
            common = [(old, new) for old, new in alike(before.cases, side.cases) if old and new]
            changes[position] = setup.differences(before, side) + setup.edits(common)
        for case in (case for case in side.cases if case.status == "passed"):
            for timed, trials in trials_of(case).items():
                first, key = trials[0][0], (case.stage, case.identity, timed)
                course = courses.setdefault(
                    key, Course(case.named() | timed._asdict() | {"is_link": first.is_link})
                )
                seconds = {
                    view: math.exp(
                        np.mean([at.levels[view].log_seconds for at in trials[0] if view in at.levels])
                    )
                    for view in first.levels
                }
                course.typical[position] = seconds.pop(POD)
                hosts = [
                    (at, view.host)
                    for view, at in seconds.items()
                    if not view.is_sending and view.host is not None
                ]
                course.slowest |= {position: max(hosts)} if hosts else {}
    return list(courses.values()), {position: rows for position, rows in changes.items() if rows}
