"""What each host did when, and what went wrong."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xrt.analysis.digest import SpooledSeries
from xrt.analysis.spool import Spool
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


class _Bars:
    """Collects bars by stage, and merges near ones as they arrive, so that few are ever in memory.

    Bars must arrive in time order. A later bar then never closes a gap that has already forced a merge.
    """

    def __init__(self, whole_seconds: float) -> None:
        self.stages: defaultdict[str | None, list[_Bar]] = defaultdict(list)
        self.gap = 0.0  # Bars that are nearer than this have been merged.
        self._whole_seconds, self._added = whole_seconds, 0

    def add(self, stage: str | None, bars: Sequence[_Bar]) -> None:
        self.stages[stage] += bars
        self._added += len(bars)
        if self._added > _MOST_BARS:
            self.merge()

    def merge(self) -> None:
        self._added = 0
        while True:
            if self.gap:
                self.stages.update({stage: _joined(bars, self.gap) for stage, bars in self.stages.items()})
            wider = 2 * self.gap or self._whole_seconds / 2000
            if sum(map(len, self.stages.values())) <= _MOST_BARS or not 0 < wider < 2 * self._whole_seconds:
                return
            self.gap = wider


def timeline(run: Run, summary: dict[str, Any], series: Sequence[SpooledSeries], spool: Spool) -> Panel:
    names, hosts = case_names(summary["cases"]), len(run.hosts["host"].unique())
    thickness = max(1, hosts // 24)  # Of the driver's row, which must not shrink with the hosts'.
    driver = -1 if thickness == 1 else -thickness - 1
    of_driver, happened = driver_spans(run), incidents(run)
    of_hosts = [
        (float(at.began.min()), float(at.ended.max()), spool.put(at)) for at in host_spans(run, series)
    ]
    times = [time for span in of_driver for time in (span["time"], span["time"] + span["seconds"])]
    times += [time for began, ended, _ in of_hosts for time in (began, ended)]
    times += [incident.time for incident in happened]
    about = f"A host's bar runs from its first sample of a case to its last. {Clocks(run)}"
    if not times:
        return Panel("timeline", "Timeline", about, [])

    origin, merged = min(times), _Bars(max(times) - min(times))
    for span in of_driver:
        name = names.get((span["stage"], span["case_id"]), span["name"])
        merged.add(span["stage"], [_Bar(driver, span["time"], span["time"] + span["seconds"], name)])
    for own in (load() for _, _, load in sorted(of_hosts, key=lambda at: at[0])):
        each = zip(own.hosts.tolist(), own.began.tolist(), own.ended.tolist(), strict=True)
        merged.add(own.key[0], [_Bar(*bar, names[own.key]) for bar in each])
    merged.merge()
    stages = merged.stages
    notes = [f"Cases of a stage that are under {merged.gap:.2g} s apart share a bar."] if merged.gap else []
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
