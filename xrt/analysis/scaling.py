"""How summarised cases hold up as hosts are added, and as their size grows."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from xrt.analysis.digest import is_link
from xrt.results.traits import sizes_of

Row = Mapping[str, Any]
_FEWEST_SIZES = 3  # Two would fit exactly, and so say nothing about the error.


@dataclass(frozen=True)
class Fit:
    """seconds = latency + bytes / bandwidth"""

    latency_seconds: float
    gb_per_second: float | None  # None if time does not grow with size.
    relative_error: float  # The root mean square of the misses, for the fit's degrees of freedom.


def fit_line(sizes: Sequence[float], seconds: Sequence[float]) -> Fit:
    """Least relative error, so that the largest size does not settle the latency. No term is negative."""
    largest = max(sizes)
    terms = np.stack([np.ones(len(sizes)), np.divide(sizes, largest)], axis=1) / np.array(seconds)[:, None]
    # SciPy's nnls takes longer to import than a summary does to make, and two terms leave only three tries.
    tries = [
        np.linalg.lstsq(terms * kept, np.ones(len(sizes)))[0] * kept for kept in ([1, 1], [1, 0], [0, 1])
    ]
    miss, latency, longest = min((np.linalg.norm(terms @ at - 1), *at) for at in tries if min(at) >= 0)
    rate = float(largest / longest / 1e9) if longest > 1e-9 * latency else None
    return Fit(float(latency), rate, float(miss / np.sqrt(len(sizes) - 2)))


def scaling_points(cases: Sequence[Row]) -> list[dict[str, Any]]:
    """Each passed case's rates, with its speed-up over the fewest hosts that ran the same load."""
    series = defaultdict(list)
    for case, timing in _measured(cases):
        series[_setting(case, timing)].append((case, timing))
    points = []
    for members in series.values():
        members.sort(key=lambda member: member[0]["hosts"])
        first = members[0]
        for case, timing in members:
            speed_up = _speed_up((case, timing), first)
            points.append(
                {
                    **_naming(case, timing),
                    "case_id": case["case_id"],
                    "timing": timing,
                    "speed_up": None if case["traits"].get("is_fixed") else speed_up,
                    "efficiency": speed_up and speed_up * first[0]["hosts"] / case["hosts"],
                }
            )
    return points


def size_fits(cases: Sequence[Row]) -> list[dict[str, Any]]:
    """A fit for each host count, over cases that differ only in their size."""
    sweeps = defaultdict(list)
    for case, timing in sorted(_measured(cases), key=lambda member: member[0]["hosts"]):
        if timing["bytes"] is not None:
            sweeps[_setting(case, timing, any_size=True), case["hosts"]].append((case, timing))
    fits = []
    for _, members in sorted(sweeps.items()):
        sizes, seconds = ([timing[name] for _, timing in members] for name in ("bytes", "median_seconds"))
        if len(set(sizes)) >= _FEWEST_SIZES:
            fits.append(_naming(*members[0], any_size=True) | asdict(fit_line(sizes, seconds)))
    return fits


def _measured(cases: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
    """Links are set against their like. Of any other op, the slowest fabric stands for all."""
    for case in cases:
        if case["status"] == "passed":
            slowest: dict[str, Row] = {}
            for timing in case["timings"]:
                series = _setting(case, timing)
                if timing["median_seconds"] > slowest.setdefault(series, timing)["median_seconds"]:
                    slowest[series] = timing
            yield from ((case, timing) for timing in slowest.values())


def _naming(case: Row, timing: Row, any_size: bool = False) -> dict[str, Any]:
    without = sizes_of(case["traits"]) if any_size else ()
    params = {name: at for name, at in (case["base_params"] or case["params"]).items() if name not in without}
    return {
        **{name: case[name] for name in ("stage", "scaling", "repeat", "hosts", "kind", "traits")},
        **{name: timing[name] for name in ("op", "clock")},
        **{name: timing[name] if is_link(timing) else None for name in ("fabric", "hops")},
        "params": params,
    }


def _setting(case: Row, timing: Row, any_size: bool = False) -> str:
    return json.dumps(_naming(case, timing, any_size) | {"hosts": None, "traits": None})


def _speed_up(point: tuple[Row, Row], base: tuple[Row, Row]) -> float | None:
    if (rate := _throughput(*point)) and (base_rate := _throughput(*base)):
        return rate / base_rate
    growth = _growth(point[0], base[0])
    return growth and float(growth * base[1]["median_seconds"] / point[1]["median_seconds"])


def _growth(case: Row, base: Row) -> float | None:
    """Of a load that has no `work`. Its inputs tell if they stay, or if their rows grow as the hosts do."""
    shapes, base_shapes = case["input_shapes"], base["input_shapes"]
    if shapes == base_shapes:
        return 1 if shapes else None
    if not shapes or len(shapes) != len(base_shapes or ()):
        return None
    factor: float = case["hosts"] / base["hosts"]
    grew = [(now, then) for now, then in zip(shapes, base_shapes, strict=True) if now != then]
    are_rows = all(
        now and then and now[0] * base["hosts"] == then[0] * case["hosts"] and now[1:] == then[1:]
        for now, then in grew
    )
    return factor if are_rows else None


def _throughput(case: Row, timing: Row) -> float:
    """In proportion to what all hosts get through in a second, from the amounts that really ran, or 0."""
    # Bus bandwidth, since on a perfect fabric it is the one that stays level as a collective grows.
    moved = timing["bus_gb_per_second"] or timing["gb_per_second"]
    sharers = timing["group_size"] if timing["collective"] else 1
    for_one_device = moved or (timing["work_per_second"] or 0) / sharers
    return float(for_one_device * case["hosts"])
