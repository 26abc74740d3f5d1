"""Bandwidth against size, speed-up against hosts, and one client against the other."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xrt.config.values import format_size
from xrt.report import text
from xrt.report.page.charts import GUIDE, Chart, Panel, Trace, axis, plain, rounded
from xrt.report.stage_tables import case_names, grid, series_name
from xrt.results.traits import sizes_of

Row = dict[str, Any]
Measured = tuple[Row, Row]  # A case, and one of its timings.
_PATH = ("clock", "fabric", "hops")
_MOST_TICKS = 8
_DASHES = ("dash", "dot", "dashdot", "longdash")
_RIVALS = ("pjrt", "ifrt")


def bandwidth(summary: Row) -> Panel:
    charts: defaultdict[str, defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for case, timing in _passed(summary):
        if timing["gb_per_second"]:
            params = {name: at for name, at in case["params"].items() if name not in sizes_of(case["traits"])}
            setting = params | {name: case[name] for name in ("hosts", "repeat")}
            setting |= {name: timing[name] for name in _PATH} | {"op": None}
            charts[f"{case['stage']}: {timing['op']}"][json.dumps(setting)].append(
                timing | {"traits": case["traits"]}
            )
    about = (
        "The median of all samples, with bars from the first quartile to the third. Dashes mark the ceiling."
    )
    return Panel("bandwidth", "Bandwidth", about, [_sweep(title, lines) for title, lines in charts.items()])


def _sweep(title: str, lines: Mapping[str, list[Row]]) -> Chart:
    traces, sizes = [], set()
    ceilings: defaultdict[frozenset[float], dict[str, Trace]] = defaultdict(dict)
    for label, timings in zip(_labels(lines), lines.values(), strict=True):
        timings.sort(key=lambda timing: timing["bytes"])
        x = [timing["bytes"] for timing in timings]
        rate = np.array([timing["bus_gb_per_second"] or timing["gb_per_second"] for timing in timings])
        median, quick, slow, share = (
            np.array([timing[name] for timing in timings], float)
            for name in ("median_seconds", "p25_seconds", "p75_seconds", "share_of_ceiling")
        )
        bars = {
            "array": rounded(rate * (median / quick - 1)),
            "arrayminus": rounded(rate * (1 - median / slow)),
        }
        traces.append(
            _line(label or "measured", x, rate)
            | {"error_y": bars | {"thickness": 1, "width": 3}, "text": list(map(format_size, x))}
            | {"hovertemplate": "%{text}: %{y} GB/s"}
        )
        if not np.isnan(share).all():
            ceiling = rounded(rate / share)
            # A single size gets a short level line.
            shape = {"x": x, "y": ceiling} if len(x) > 1 else {"x": [x[0] / 2, x[0] * 2], "y": ceiling * 2}
            ceilings[frozenset(ceiling)][label] = shape
        sizes.update(x)
    ticks = sorted(sizes)[:: -(-len(sizes) // _MOST_TICKS)]
    guides = _ceilings(list(ceilings.values()))
    unit = "bus GB/s" if timings[0]["bus_gb_per_second"] else "GB/s"
    layout = {
        "xaxis": axis("size", type="log", tickvals=ticks, ticktext=list(map(format_size, ticks))),
        "yaxis": _y_axis(unit, traces + guides),
    }
    return Chart(title, traces + guides, layout)


def _labels(lines: Mapping[str, list[Row]]) -> list[str]:
    """Each line is keyed by its setting, as JSON."""
    return text.case_labels(list(map(json.loads, lines)), next(iter(lines.values()))[0]["traits"])


def _ceilings(levels: Sequence[Mapping[str, Trace]]) -> list[Trace]:
    """Each level maps line names to shapes. Different levels get different names and dash styles."""
    guides = []
    for shapes, dash in zip(levels, itertools.cycle(_DASHES)):
        first, *others = shapes
        whose = f" of {first}" + f" and {len(others)} more" * bool(others) if len(levels) > 1 else ""
        distinct = {json.dumps(at): at | {"line": GUIDE["line"] | {"dash": dash}} for at in shapes.values()}
        guides += _guides(plain(f"ceiling{whose}"), list(distinct.values()))
    return guides


def scaling(summary: Row) -> Panel:
    charts: defaultdict[str, defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for point in summary["scaling"]:
        if point["speed_up"]:
            setting = point["params"] | {name: point[name] for name in ("scaling", "repeat", *_PATH)}
            charts[f"{point['stage']}: {point['op']}"][json.dumps(setting | {"op": None})].append(point)
    about = "Throughput divided by that of the smallest host count. Dashes mark ideal, linear scaling."
    swept = {title: lines for title, lines in charts.items() if any(len(at) > 1 for at in lines.values())}
    return Panel("scaling", "Scaling", about, [_speed_up(title, lines) for title, lines in swept.items()])


def _speed_up(title: str, lines: Mapping[str, list[Row]]) -> Chart:
    traces, counts = [], sorted({point["hosts"] for points in lines.values() for point in points})
    for label, points in zip(_labels(lines), lines.values(), strict=True):
        traces.append(
            _line(label or "measured", [at["hosts"] for at in points], [at["speed_up"] for at in points])
            | {"text": [text.format_percent(at["efficiency"]) for at in points]}
            | {"hovertemplate": "%{x} hosts: %{y} times, %{text} of the ideal"}
        )
    fewest = sorted({points[0]["hosts"] for points in lines.values()})
    ideals = [{"x": [hosts, counts[-1]], "y": [1, counts[-1] / hosts]} for hosts in fewest]
    traces += _guides("ideal", ideals)
    layout = {"xaxis": axis("hosts", type="log", tickvals=counts), "yaxis": _y_axis("speed-up", traces)}
    return Chart(title, traces, layout)


def clients(summary: Row) -> Panel:
    pairs = list(_rivals(summary))
    names = case_names([case | {"params": case["params"] | {"client": None}} for (case, _), _ in pairs])
    rows, stages = [], defaultdict(list)
    for (case, first), (_, second) in pairs:
        name = series_name(names[case["stage"], case["case_id"]], case, first)
        stages[case["stage"]].append((plain(name), first["median_seconds"], second["median_seconds"]))
        row = {"case": f"{case['stage']} {name}"}
        for client, timing in zip(_RIVALS, (first, second), strict=True):
            row[client] = text.format_seconds(timing["median_seconds"])
            row[f"{client} spread"] = text.format_spread(timing["spread"])
        rows.append(row | {"ifrt / pjrt": f"{second['median_seconds'] / first['median_seconds']:.2f}"})
    about = "Median time on ifrt divided by that on pjrt. A gap smaller than the spread may be noise."
    return Panel("clients", "pjrt against ifrt", about, [_ratios(stages)] if rows else [], grid=grid(rows))


def _rivals(summary: Row) -> Iterator[tuple[Measured, Measured]]:
    """Pairs each pjrt timing with the matching ifrt timing, from the same stage if there is one."""
    alike: defaultdict[str, defaultdict[str, dict[str, Measured]]] = defaultdict(lambda: defaultdict(dict))
    for case, timing in _passed(summary):
        setting = [case["kind"], case["params"] | {"client": None}, case["hosts"], case["repeat"]]
        setting += [timing[name] for name in ("op", *_PATH)]
        alike[json.dumps(setting, sort_keys=True)][case["params"].get("client")][case["stage"]] = case, timing
    for pjrt, ifrt in ([by_client[name] for name in _RIVALS] for by_client in alike.values()):
        if ifrt:
            yield from ((own, ifrt.get(stage) or next(iter(ifrt.values()))) for stage, own in pjrt.items())


def _ratios(stages: Mapping[str, Sequence[tuple[str, float, float]]]) -> Chart:
    traces, widest = [], 1.25
    times = [pjrt for points in stages.values() for _, pjrt, _ in points]
    for stage, points in stages.items():
        names, pjrt, ifrt = zip(*points, strict=True)
        ratios = np.divide(ifrt, pjrt)
        traces.append(
            _line(stage, rounded(pjrt), ratios)
            | {"mode": "markers", "text": names, "hovertemplate": "%{text}: %{y}"}
        )
        widest = max(widest, ratios.max(), 1 / ratios.min())
    level = {"x": [min(times) / 2, max(times) * 2], "y": [1, 1]}
    ticks = [step * 10.0**power for power in range(-9, 4) for step in (1, 3)]
    reach = 1.1 * float(np.log10(widest))
    layout = {
        "xaxis": axis(
            "time on pjrt", type="log", tickvals=ticks, ticktext=list(map(text.format_seconds, ticks))
        ),
        "yaxis": axis("ifrt / pjrt", type="log", range=[-reach, reach]),
    }
    return Chart("Above the line, ifrt is slower", traces + _guides("equal", [level]), layout)


def _passed(summary: Row) -> Iterator[Measured]:
    """The times of a case that failed cannot be trusted."""
    for case in summary["cases"]:
        if case["status"] == "passed":
            yield from ((case, timing) for timing in case["timings"] if timing["median_seconds"])


def _line(name: str, x: Sequence[float], y: Sequence[float] | np.ndarray) -> Trace:
    return {"name": plain(name), "mode": "lines+markers", "x": x, "y": rounded(y)}


def _guides(name: str, shapes: Sequence[Trace]) -> list[Trace]:
    shared = GUIDE | {"name": name, "legendgroup": name}
    return [shared | shape | {"showlegend": not position} for position, shape in enumerate(shapes)]


def _y_axis(title: str, traces: Sequence[Trace]) -> dict[str, Any]:
    heights = [y for trace in traces for y in trace["y"] if y]
    span = max(heights) / min(heights)
    if span < 4:  # An axis that fitted these would make small gaps look large.
        return axis(title, rangemode="tozero")
    # Plotly's own choice can crowd nine ticks into a decade.
    ticks = {"dtick": "D2"} if span < 1000 else {}
    return axis(title, type="log", minorloglabels="complete", exponentformat="none", **ticks)
