"""The parts of the page that a run of `xrt ab` has."""

from typing import Any

from xrt.analysis.comparison.verdict import STATUSES
from xrt.analysis.comparison.wording import headline, slow_hosts
from xrt.report.comparison_sections import ON_CPU, advice, namer, preface, sections
from xrt.report.page.charts import Chart, Panel, axis, rounded, time_axis

Row = dict[str, Any]
_MOST_ROWS = 1000
_FIRST = ("slower", "inconclusive", "faster", "same")


def in_words(found: Row) -> Row:
    verdict, why = headline(found)
    return {
        "verdict": verdict,
        "why": why,
        "style": "incomplete" if found["verdict"] == "inconclusive" else STATUSES[found["verdict"]],
        "preface": [line for line in preface(found) if line != ON_CPU],
        "advice": advice(found),
        "sections": list(sections(found, _MOST_ROWS)),
    }


def rounds(found: Row) -> Panel:
    name, timings = namer(found), sorted(found["timings"], key=lambda row: _FIRST.index(row["verdict"]))
    charts = [
        _chart(" ".join(filter(None, [f"{name(row)}: {row['verdict']}", slow_hosts(row)])), row)
        for row in timings[:_MOST_ROWS]
    ]
    about = (
        "Each point is the typical time in one set of fresh processes, up to the round that settled the "
        "timing. Where a host is named, the times are that host's."
    )
    return Panel("rounds", "Both sides, round by round", about, charts)


def _chart(title: str, timing: Row) -> Chart:
    scale, times = time_axis(timing["base_seconds"])
    traces = [
        {"name": side, "mode": "lines+markers", "x0": 1, "y": rounded([at / scale for at in timing[key]])}
        for side, key in (("A", "base_trials"), ("B", "new_trials"))
    ]
    ticks = max(1, len(timing["base_trials"]) // 8)
    return Chart(title, traces, {"xaxis": axis("round", dtick=ticks), "yaxis": times})
