"""Every device against the pod's median, and every link."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xrt.analysis.digest import SpooledSeries
from xrt.analysis.spool import Spool
from xrt.report.page.charts import RED, Chart, Panel, axis, rounded
from xrt.report.stage_tables import case_names, series_name
from xrt.wording import plural

Row = dict[str, Any]
_CELLS_A_PANEL = 400_000  # About 2 MB.
_CELLS_IN_MEMORY = 2**16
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


def devices(series: Sequence[SpooledSeries], summary: Row, spool: Spool) -> Panel:
    cases, names = _passed(summary), case_names(summary["cases"])
    alone = [at for at in series if at.key in cases and not (at.summary["collective"] or at.has_peers)]
    places = _Places(at.units for at in alone)
    offers = []
    stages: defaultdict[str, defaultdict[str, list[SpooledSeries]]] = defaultdict(lambda: defaultdict(list))
    for own in alone:
        title = f"{own.key[0]}: {series_name(names[own.key], cases[own.key], own.summary)}"
        offers.append(_lazy(functools.partial(places.offer_of, title, own)))
        stages[own.key[0]][own.summary["op"]].append(own)
    worst = {
        stage: np.fmax.reduce([_of_op(own, places, spool) for own in ops.values()])
        for stage, ops in stages.items()
    }
    overviews = [places.offer(f"{stage}: each device's worst op", at) for stage, at in worst.items()]
    if len(worst) > 1:
        overviews.insert(0, places.offer("Each device's worst stage", np.fmax.reduce(list(worst.values()))))
    charts, notes = _those_that_fit(offers)
    about = (
        "Each cell is a device's median time divided by the pod's median; red is slower. "
        "In the overviews, an op counts as the worse of two ratios: the median over its cases, "
        "and that of its longest case. "
        "Collectives are left out, since their time is mostly the wait for the last device to arrive."
    )
    return Panel("devices", "Hosts and devices", about, [at.draw() for at in overviews] + charts, True, notes)


def _lazy(make: Callable[[], _Offer]) -> _Offer:
    """Drops the offer's data, and loads it again only if the chart is drawn."""
    return make()._replace(draw=lambda: make().draw())


def _of_op(cases: Sequence[SpooledSeries], places: "_Places", spool: Spool) -> np.ndarray:
    """Short cases are noisy, so their median counts. Low bandwidth shows only in the longest case."""
    longest = places.ratios(max(cases, key=lambda case: case.summary["median_seconds"]))
    # A median needs every case at once, so the spool turns blocks of cases into strips of devices.
    step = max(1, _CELLS_IN_MEMORY // longest.size)
    starts = range(0, len(cases), step)
    blocks = (np.array([places.ratios(case).ravel() for case in cases[at : at + step]]) for at in starts)
    count = min(len(starts), longest.size)
    pieces = [[spool.put(piece) for piece in np.array_split(block, count, axis=1)] for block in blocks]
    strips = (np.concatenate([load() for load in strip]) for strip in zip(*pieces, strict=True))
    typical = np.concatenate([np.ma.median(np.ma.masked_invalid(at), 0).filled(np.nan) for at in strips])
    return np.asarray(np.fmax(typical.reshape(longest.shape), longest))


class _Places:
    """A column for each host, and a row for each of its devices."""

    def __init__(self, units: Iterable[pa.Table]) -> None:
        seen = np.empty(0, np.int64)  # Each host and device as one number.
        for own in units:
            seen = np.union1d(seen, own["host"].to_numpy().astype(np.int64) << 32 | own["device"].to_numpy())
        hosts, ordinals = np.divmod(seen, 2**32)
        self._firsts = np.full(hosts.max(initial=0) + 1, ordinals.max(initial=0))
        np.minimum.at(self._firsts, hosts, ordinals)
        self._shape = (int((ordinals - self._firsts[hosts]).max(initial=0)) + 1, len(self._firsts))

    def offer_of(self, title: str, series: SpooledSeries) -> _Offer:
        return self.offer(title, self.ratios(series))

    def ratios(self, series: SpooledSeries) -> np.ndarray:
        units = series.units
        cells, hosts = np.full(self._shape, np.nan), units["host"].to_numpy()
        cells[units["device"].to_numpy() - self._firsts[hosts], hosts] = _ratios(units)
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


def links(series: Sequence[SpooledSeries], summary: Row) -> Panel:
    cases, names = _passed(summary), case_names(summary["cases"])
    paths = defaultdict(list)
    for own in series:
        if own.key in cases and own.has_peers:
            clock = " (device clock)" if own.summary["clock"] == "device" else ""
            paths[f"{own.key[0]}: {names[own.key]}{clock}", own.key].append(own)
    offers = [_lazy(functools.partial(_matrix, title, own)) for (title, _), own in paths.items()]
    charts, notes = _those_that_fit(offers)
    about = (
        f"Blank pairs were not measured. Rings mark up to {_MOST_RINGS} pairs that took over {_RINGED_FROM} "
        "times the median time of pairs with the same fabric and number of hops."
    )
    return Panel("links", "Links", about, charts, True, notes)


def _matrix(title: str, paths: Sequence[SpooledSeries]) -> _Offer:
    units = [series.units for series in paths]

    def column(name: str) -> np.ndarray:
        return np.concatenate([own[name].to_numpy() for own in units])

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
    ratios = np.concatenate(list(map(_ratios, units)))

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
    notes = [
        f"To keep the page small, it leaves out the {plural(len(offers) - len(kept), 'most uniform map')}."
    ]
    return [offers[at].draw() for at in kept], notes if len(kept) < len(offers) else []


def _passed(summary: Row) -> Mapping[tuple[str, str], Row]:
    return {(case["stage"], case["case_id"]): case for case in summary["cases"] if case["status"] == "passed"}


def _ratios(units: pa.Table) -> np.ndarray:
    medians = units["median_seconds"].to_numpy()
    return np.asarray(medians / (np.median(medians) or np.nan))


def _gaps(cells: np.ndarray) -> dict[str, Any]:
    gap = int(max(cells.shape) <= _DEVICES_A_SIDE)
    return {"xgap": gap, "ygap": gap, "hoverongaps": False}


def _whole_axis(title: str, count: int) -> dict[str, Any]:
    return axis(title, showgrid=False, dtick=2 ** max(0, (count - 1).bit_length() - 4))
