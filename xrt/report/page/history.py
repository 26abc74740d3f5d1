"""The page of a folder of runs: each timing over time, and what changed between the runs."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xrt.analysis.history import Course, followed
from xrt.report import text
from xrt.report.comparison_sections import difference, timing_name
from xrt.report.page.charts import GUIDE, Chart, Panel, axis, plain, rounded, time_axis
from xrt.report.stage_tables import Grid, grid
from xrt.results.history import Runs, name_of
from xrt.results.run import Run
from xrt.wording import plural

Row = dict[str, Any]
_LINES_IN_A_HOVER = 6


class ChangeMark(NamedTuple):
    position: int
    before: str
    run: str
    lines: list[str]


@dataclass(frozen=True)
class History:
    heading: str
    notes: Sequence[str]
    has_cpu: bool
    panel: Panel
    marks: Sequence[ChangeMark]
    runs: Grid


def of_runs(runs: Runs) -> History:
    plotted = [run for run in runs if not _why_not_plotted(run)]
    courses, changes = followed(plotted)
    marks = [
        ChangeMark(at, name_of(plotted[at - 1]), name_of(plotted[at]), list(map(difference, rows)))
        for at, rows in changes.items()
    ]
    longest_first = sorted(_named(courses), key=lambda named: -len(named[1].typical))
    charts = [_chart(name, course, plotted, marks) for name, course in longest_first]
    about = (
        "Each point is one run in which the case passed. A numbered line marks a run whose versions, flags, "
        "hardware, settings or code differ from those of the run before, as listed under Changes. "
        "Runs drift, so confirm a step with xrt ab."
    )
    rows = [
        {
            "run": name_of(run),
            "started": run.started or "",
            "status": run.status,
            "platform": run.platform or "",
        }
        | ({"not plotted": why} if (why := _why_not_plotted(run)) else {})
        for run in runs
    ]
    return History(
        f"History of {plural(len(runs), 'run')}",
        ["No run here has a timing of a case that passed."] * (not charts),
        any(run.platform == "cpu" for run in runs),
        Panel("history", "Each case over time", about, charts),
        marks,
        grid(rows),
    )


def _why_not_plotted(run: Run) -> str | None:
    if run.sides:
        return "it holds the two sides of xrt ab"
    if run.drill:
        return "it is a drill"
    return None if run.hosts.num_rows else "its hosts never started"


def _named(courses: Sequence[Course]) -> list[tuple[str, Course]]:
    stages = defaultdict(list)
    for course in courses:
        stages[course.about["stage"]].append(course)
    return [
        (timing_name(course.about, label), course)
        for own in stages.values()
        for course, label in zip(own, text.labels_of([course.about for course in own]), strict=True)
    ]


def _chart(title: str, course: Course, runs: Sequence[Run], marks: Sequence[ChangeMark]) -> Chart:
    scale, times = time_axis(statistics.median(course.typical.values()))

    def line(name: str, seconds: dict[int, float], hovers: list[str]) -> Row:
        x, y = [runs[at].started for at in seconds], rounded([at / scale for at in seconds.values()])
        return {"name": name, "mode": "lines+markers", "x": x, "y": y, "hovertext": list(map(plain, hovers))}

    traces = [line("typical device", course.typical, [name_of(runs[at]) for at in course.typical])]
    if slowest := course.slowest:
        hovers = [f"{name_of(runs[at])}, host {host}" for at, (_, host) in slowest.items()]
        traces.append(line("slowest device", {at: own[0] for at, own in slowest.items()}, hovers))
    shapes, labels = [], []
    for number, mark in enumerate(marks, start=1):
        when, said = runs[mark.position].started, "<br>".join(map(plain, mark.lines[:_LINES_IN_A_HOVER]))
        shapes.append(
            {"type": "line", "x0": when, "x1": when, "yref": "paper", "y0": 0, "y1": 1, "line": GUIDE["line"]}
        )
        labels.append({"x": when, "yref": "paper", "y": 1, "text": str(number), "hovertext": said})
    style = {"showarrow": False, "xanchor": "right"}
    layout = {"xaxis": axis("started, UTC", type="date"), "yaxis": times, "shapes": shapes}
    return Chart(title, traces, layout | {"annotations": [label | style for label in labels]})
