"""Every device against the pod's median, and every link."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xrt.analysis.digest import Series, digest
from xrt.report.page.charts import RED, Chart, Panel, axis, rounded
from xrt.report.stage_tables import case_names, series_name
from xrt.results.run import Run
from xrt.wording import plural

Row = dict[str, Any]
_CELLS_A_PANEL = 400_000  # About 2 MB.
_DEVICES_A_SIDE, _HOSTS_A_SIDE = 64, 256
_RINGED_FROM, _MOST_RINGS = 1.5, 20
# Fixed, so that a healthy pod is pale however small its differences are.
_RATIO_SCALE = {
    "zmin": 0.5,
    "zmax": 2,
    "colorscale": [[0, "#4393c3"], [1 / 3, "#eef1f4"], [2 / 3, "#f4a582"], [1, "#b2182b"]],
    "colorbar": {"tickvals": [0.5, 1, 1.5, 2], "ticktext": ["0.5", "1", "1.5", "2 or more"], "thickness": 12},
}


class _Offer(NamedTuple):
    """A chart that is drawn if there is room."""

    worst: float
    cells: int
    draw: Callable[[], Chart]


class _Map(NamedTuple):
    seconds: float
    ratios: np.ndarray


def devices(run: Run, summary: Row) -> Panel:
    cases, names = _passed(summary), case_names(summary["cases"])
    own = (at for at in digest(run) if at.key in cases and not at.summary["collective"])
    alone = [at for at in own if at.units["peer"].null_count]
    places = _Places([series.units for series in alone])
    offers = []
    stages: defaultdict[str, defaultdict[str, list[_Map]]] = defaultdict(lambda: defaultdict(list))
    for series in alone:
        ratios = places.laid_out(series.units, _ratios(series))
        name = series_name(names[series.key], cases[series.key], series.summary)
        offers.append(places.offer(f"{series.key[0]}: {name}", ratios))
        stages[series.key[0]][series.summary["op"]].append(_Map(series.summary["median_seconds"], ratios))
    worst = {stage: np.fmax.reduce(list(map(_of_op, ops.values()))) for stage, ops in stages.items()}
    overviews = [places.offer(f"{stage}: each device's worst op", at) for stage, at in worst.items()]
    if len(worst) > 1:
        overviews.insert(0, places.offer("Each device's worst stage", np.fmax.reduce(list(worst.values()))))
    charts, notes = _those_that_fit(offers)
    about = (
        "Each device's median time over the pod's; red is slower. "
        "An op counts by the median of its cases or by its longest case, whichever is worse. "
        "Collectives are left out, since their time is mostly the wait for the last device to arrive."
    )
    return Panel("devices", "Hosts and devices", about, [at.draw() for at in overviews] + charts, True, notes)


def _of_op(cases: Sequence[_Map]) -> np.ndarray:
    """Short cases are noisy, so they count together. A narrow bus shows only in the long ones."""
    typical = np.ma.median(np.ma.masked_invalid([case.ratios for case in cases]), 0).filled(np.nan)
    return np.asarray(np.fmax(typical, max(cases, key=lambda case: case.seconds).ratios))


class _Places:
    """A column for each host, and a row for each of its devices."""

    def __init__(self, units: Sequence[pa.Table]) -> None:
        hosts, ordinals = (
            np.concatenate([np.empty(0, int), *(at[name].to_numpy() for at in units)])
            for name in ("host", "device")
        )
        self._firsts = np.full(hosts.max(initial=0) + 1, ordinals.max(initial=0))
        np.minimum.at(self._firsts, hosts, ordinals)
        self._shape = (int((ordinals - self._firsts[hosts]).max(initial=0)) + 1, len(self._firsts))

    def laid_out(self, units: pa.Table, values: np.ndarray) -> np.ndarray:
        cells, hosts = np.full(self._shape, np.nan), units["host"].to_numpy()
        cells[units["device"].to_numpy() - self._firsts[hosts], hosts] = values
        return cells

    def offer(self, title: str, ratios: np.ndarray) -> _Offer:
        def draw() -> Chart:
            hover = "host %{x}, its device %{y}: %{z} times the median<extra></extra>"
            trace = {"type": "heatmap", "z": rounded(ratios), "hovertemplate": hover, **_gaps(ratios)}
            layout = {
                "xaxis": _whole_axis("host", ratios.shape[1]),
                "yaxis": _whole_axis("device of the host", ratios.shape[0]) | {"autorange": "reversed"},
                "height": 170 + 22 * min(ratios.shape[0], 16),
            }
            return Chart(title, [trace | _RATIO_SCALE], layout)

        return _Offer(float(np.nanmax(ratios, initial=0)), ratios.size, draw)


def links(run: Run, summary: Row) -> Panel:
    cases, names = _passed(summary), case_names(summary["cases"])
    paths = defaultdict(list)
    for series in digest(run):
        if series.key in cases and not series.units["peer"].null_count:
            title = f"{series.key[0]}: {names[series.key]}"
            clock = " (device clock)" if series.summary["clock"] == "device" else ""
            paths[title + clock, series.key].append(series)
    charts, notes = _those_that_fit([_matrix(title, own) for (title, _), own in paths.items()])
    about = (
        f"Blank pairs were not measured. Rings mark up to {_MOST_RINGS} pairs that took over {_RINGED_FROM} "
        "times the median of those with the same fabric and hops."
    )
    return Panel("links", "Links", about, charts, True, notes)


def _matrix(title: str, paths: Sequence[Series]) -> _Offer:
    def column(name: str) -> np.ndarray:
        return np.concatenate([series.units[name].to_numpy() for series in paths])

    pairs = {name: column(name) for name in ("peer_host", "peer", "host", "device")}
    ends, places = np.unique([pairs["peer"], pairs["device"]], return_inverse=True)
    if len(ends) <= _DEVICES_A_SIDE:
        (senders, receivers), side, end = places.reshape(2, -1), len(ends), "host/device"
        hosts = np.empty(side, int)
        hosts[senders], hosts[receivers] = pairs["peer_host"], pairs["host"]
        labels: list[Any] = [f"{host}/{device}" for host, device in zip(hosts, ends, strict=True)]
    else:
        block = int(max(pairs["peer_host"].max(), pairs["host"].max())) // _HOSTS_A_SIDE + 1
        senders, receivers = pairs["peer_host"] // block, pairs["host"] // block
        side, end = int(max(senders.max(), receivers.max())) + 1, "host"
        labels = list(range(0, side * block, block))
        title += ", the slowest pair between " + ("two hosts" if block == 1 else f"blocks of {block} hosts")
    ratios = np.concatenate(list(map(_ratios, paths)))

    def draw() -> Chart:
        rates = np.full((side, side), np.nan)
        np.fmin.at(rates, (senders, receivers), column("bytes") / column("median_seconds") / 1e9)
        cells = {"type": "heatmap", "x": labels, "y": labels, "z": rounded(rates), **_gaps(rates)}
        cells |= {"zmin": 0, "zmax": float(np.nanmax(rates)), "colorscale": [[0, "#fff7bc"], [1, "#2171b5"]]}
        cells["colorbar"] = {"title": {"text": "GB/s"}, "thickness": 12}
        cells["hovertemplate"] = "%{y} to %{x}: %{z} GB/s<extra></extra>"
        slow = [at for at in np.argsort(-ratios)[:_MOST_RINGS] if ratios[at] > _RINGED_FROM]
        rings = {
            "mode": "markers",
            "marker": {"symbol": "circle-open", "size": 13, "color": RED, "line": {"width": 2}},
            "x": [labels[receivers[at]] for at in slow],
            "y": [labels[senders[at]] for at in slow],
            "text": [
                "{}/{} to {}/{}: {:.2f} times the median".format(
                    *(own[at] for own in pairs.values()), ratios[at]
                )
                for at in slow
            ],
            "hoverinfo": "text",
        }
        scale = {"type": "category" if end != "host" else "linear", "showgrid": False, "constrain": "domain"}
        layout = {
            "xaxis": axis(f"receiving {end}", **scale),
            "yaxis": axis(f"sending {end}", **scale, autorange="reversed", scaleanchor="x"),
            "height": min(240 + 30 * side, 700),
            "width": min(240 + 30 * side, 700) + 100,
            "showlegend": False,
        }
        return Chart(title, [cells, rings], layout)

    return _Offer(float(ratios.max()), side * side, draw)


def _those_that_fit(offers: Sequence[_Offer]) -> tuple[list[Chart], list[str]]:
    worst_first = sorted(range(len(offers)), key=lambda at: -offers[at].worst)
    filled = np.cumsum([offers[at].cells for at in worst_first])
    kept = sorted(worst_first[: max(1, int(np.searchsorted(filled, _CELLS_A_PANEL, "right")))])
    notes = [f"To keep the page small, the {plural(len(offers) - len(kept), 'most even map')} are left out."]
    return [offers[at].draw() for at in kept], notes if len(kept) < len(offers) else []


def _passed(summary: Row) -> Mapping[tuple[str, str], Row]:
    return {(case["stage"], case["case_id"]): case for case in summary["cases"] if case["status"] == "passed"}


def _ratios(series: Series) -> np.ndarray:
    medians = series.units["median_seconds"].to_numpy()
    return np.asarray(medians / (np.median(medians) or np.nan))


def _gaps(cells: np.ndarray) -> dict[str, Any]:
    gap = int(max(cells.shape) <= _DEVICES_A_SIDE)
    return {"xgap": gap, "ygap": gap, "hoverongaps": False}


def _whole_axis(title: str, count: int) -> dict[str, Any]:
    return axis(title, showgrid=False, dtick=2 ** max(0, (count - 1).bit_length() - 4))
