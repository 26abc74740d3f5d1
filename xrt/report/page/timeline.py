"""What each host did when, and what went wrong."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xrt.analysis.timeline import Clocks, Incident, driver_spans, host_spans, incidents
from xrt.report.page.charts import RED, Chart, Panel, Trace, axis, plain, rounded
from xrt.report.stage_tables import case_names, grid
from xrt.results.run import Run
from xrt.wording import plural

_MOST_BARS = 4000
_MOST_INCIDENTS = 1000
_LONGEST_HOVER = 140
_COLOURS = ("#0969da", "#1a7f37", "#bf8700", "#8250df", "#1b7c83", "#bf3989", "#7d4e00", "#54aeff")


class _Bar(NamedTuple):
    row: int
    began: float
    ended: float
    name: str
    cases: int = 1


def timeline(run: Run, summary: dict[str, Any]) -> Panel:
    names, hosts = case_names(summary["cases"]), len(run.hosts["host"].unique())
    thickness = max(1, hosts // 24)  # Of the driver's row, which must not shrink with the hosts'.
    driver = -1 if thickness == 1 else -thickness - 1
    stages: defaultdict[str | None, list[_Bar]] = defaultdict(list)
    for span in driver_spans(run):
        name = names.get((span["stage"], span["case_id"]), span["name"])
        stages[span["stage"]].append(_Bar(driver, span["time"], span["time"] + span["seconds"], name))
    for own in host_spans(run):
        each = zip(own.hosts.tolist(), own.began.tolist(), own.ended.tolist(), strict=True)
        stages[own.key[0]] += (_Bar(*bar, names[own.key]) for bar in each)
    happened = incidents(run)
    times = [time for bars in stages.values() for bar in bars for time in (bar.began, bar.ended)]
    times += [incident.time for incident in happened]
    about = f"A host's bar runs from its first sample of a case to its last. {Clocks(run)}"
    if not times:
        return Panel("timeline", "Timeline", about, [])

    origin, gap, notes = min(times), (max(times) - min(times)) / 2000, []
    while sum(map(len, stages.values())) > _MOST_BARS and 0 < gap < 2 * (max(times) - origin):
        stages.update({stage: _joined(bars, gap) for stage, bars in stages.items()})
        notes, gap = [f"Cases of a stage that are under {gap:.2g} s apart share a bar."], 2 * gap
    colours = {stage: _COLOURS[at % len(_COLOURS)] for at, stage in enumerate(filter(None, stages))}
    traces = [
        _bars(stage or "start-up and shutdown", bars, origin, thickness)
        | {
            "marker": {
                "color": colours[stage] if stage else "#afb8c1",
                "line": {"width": 0.5 * (thickness == 1), "color": "white"},
            }
        }
        for stage, bars in stages.items()
    ]
    if happened:
        traces.append(_marks(happened[:_MOST_INCIDENTS], origin, driver))
    if len(happened) > _MOST_INCIDENTS:
        notes.append(f"Only the first {_MOST_INCIDENTS} of {len(happened)} incidents are marked.")
    listed = [
        {"incident": _headline(at), "host": str(at.host if at.host is not None else "")}
        | {"at, s": f"{at.time - origin:.1f}"}
        for at in happened[:_MOST_INCIDENTS]
    ]
    rows = list(range(0, hosts, 2 ** max(0, (hosts - 1).bit_length() - 4)))
    labels = {"tickvals": [driver, *rows], "ticktext": ["driver", *(f"host {row}" for row in rows)]}
    layout = {
        "xaxis": axis("seconds"),
        "yaxis": axis(
            "", **labels, showgrid=False, range=[hosts - 0.4 + thickness // 2, driver - 0.6 * thickness]
        ),
        "barmode": "overlay",
        "height": min(170 + 26 * hosts, 680),
    }
    return Panel("timeline", "Timeline", about, [Chart("", traces, layout)], True, notes, grid(listed))


def _joined(bars: Sequence[_Bar], gap: float) -> list[_Bar]:
    joined: list[_Bar] = []
    for bar in sorted(bars):
        last = joined[-1] if joined else None
        if last and last.row == bar.row and bar.began - last.ended < gap:
            joined[-1] = last._replace(ended=max(last.ended, bar.ended), cases=last.cases + bar.cases)
        else:
            joined.append(bar)
    return joined


def _bars(name: str, bars: Sequence[_Bar], origin: float, thickness: int) -> Trace:
    return {
        "type": "bar",
        "orientation": "h",
        "name": plain(name),
        "y": [bar.row for bar in bars],
        "base": np.round([bar.began - origin for bar in bars], 4).tolist(),
        "x": rounded([bar.ended - bar.began for bar in bars], 5),
        "width": [0.7 * thickness if bar.row < 0 else 0.7 if thickness == 1 else 1 for bar in bars],
        "hovertext": [
            ("driver" if bar.row < 0 else f"host {bar.row}")
            + f": {plain(bar.name[:_LONGEST_HOVER]) if bar.cases == 1 else plural(bar.cases, 'span')}"
            + f", {bar.ended - bar.began:.3g} s"
            for bar in bars
        ],
        "hoverinfo": "text+name",
    }


def _marks(happened: Sequence[Incident], origin: float, driver: int) -> Trace:
    return {
        "name": "incident",
        "mode": "markers",
        "marker": {"symbol": "x", "size": 12, "color": RED, "line": {"color": "white", "width": 1}},
        "x": [round(at.time - origin, 4) for at in happened],
        "y": [driver if at.host is None else at.host for at in happened],
        "text": [plain(_headline(at)) for at in happened],
        "hoverinfo": "text",
    }


def _headline(incident: Incident) -> str:
    said = ": ".join(filter(None, [incident.kind, incident.message.partition("\n")[0]]))
    return said if len(said) <= _LONGEST_HOVER else f"{said[:_LONGEST_HOVER]}..."
