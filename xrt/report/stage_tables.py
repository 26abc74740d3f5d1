"""The tables of one stage in a run's summary."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from xrt.report import text
from xrt.wording import plural

Row = dict[str, Any]
_TERA = 1e12
_MOST_PLAIN_ROWS = 12


def shared_op(cases: Sequence[Row]) -> str | None:
    """An op that every case has goes in the heading, which leaves room in the rows."""
    ops = {case["params"].get("op") for case in cases}
    return ops.pop() if len(ops) == 1 and any("size" in case["params"] for case in cases) else None


def labels_of(cases: Sequence[Row]) -> list[str]:
    hidden = {"op": None} if shared_op(cases) else {}
    return text.case_labels(
        [{**case["params"], **hidden, "hosts": case["hosts"], "repeat": case["repeat"]} for case in cases]
    )


def plain_passes(cases: Sequence[Row]) -> list[Row]:
    """Untimed cases that passed on every client, if they are so many that their rows would hide the rest."""
    rivals = defaultdict(list)
    for case in cases:
        rivals[_setting(case)].append(case)
    plain = [
        case
        for same in rivals.values()
        if all(at["status"] == "passed" and not at["timings"] and not at["reason"] for at in same)
        for case in same
    ]
    return plain if len(plain) > _MOST_PLAIN_ROWS else []


def passes_line(cases: Sequence[Row]) -> str:
    clients = " and ".join(dict.fromkeys(case["params"]["client"] for case in cases))
    names = dict.fromkeys(labels_of([{**at, "params": {**at["params"], "client": None}} for at in cases]))
    return f"{plural(len(cases), 'case')} passed, on {clients}: {', '.join(names)}"


def case_table(labelled: Sequence[tuple[str, Row]]) -> Table:
    # Rows that differ only in their client stand together.
    rivals = defaultdict(list)
    for label, case in labelled:
        cells: Row = {
            "case": label,
            "status": Text(case["status"], text.STATUS_STYLES.get(case["status"], "dim")),
        }
        if case["checks"] and (case["status"] != "passed" or not case["timings"]):
            cells["right"] = "{passed}/{checked}".format(**case["checks"])
        setting = _setting(case)
        for timing in case["timings"]:
            name = _named(label, case["params"], timing) + _path(timing, case["timings"])
            rivals[setting, timing["op"]].append(cells | {"case": name} | _rates(timing) | _slowest(timing))
        if not case["timings"]:
            rivals[setting, None].append(cells)
    return _table(list(itertools.chain(*rivals.values())))


def scaling_table(points: Sequence[Row]) -> Table:
    rows = [
        {
            "case": name,
            "hosts": str(point["hosts"]),
            **_rates(point["timing"]),
            "speed-up": _number(point["speed_up"]) if point["speed_up"] else "-",
            "efficiency": _percent(point["efficiency"]),
        }
        for name, point in _series_names(points)
    ]
    return _table(rows)


def fit_table(fits: Sequence[Row]) -> Table:
    rows = [
        {
            "fit": name,
            "hosts": str(fit["hosts"]),
            "latency": text.format_seconds(fit["latency_seconds"]),
            "GB/s": _number(fit["gb_per_second"]) if fit["gb_per_second"] else "-",
            "error": _percent(fit["relative_error"]),
        }
        for name, fit in _series_names(fits)
    ]
    return _table(rows)


def notes(cases: Sequence[Row]) -> Iterator[str]:
    """What was skipped and why, what really ran, and what checks had to say."""
    skipped = defaultdict(list)
    for label, case in zip(labels_of(cases), cases, strict=True):
        if case["status"] == "skipped":
            skipped[case["reason"]].append(label)
        elif case["ran"] and case["params"].get("strategy") == "chunked" and not case["params"]["chunk_size"]:
            yield f"{label}: the search chose {case['ran']}"
    yield from text.grouped_notes("skipped", skipped)
    yield from dict.fromkeys(
        at["ran"] for at in cases if at["ran"] and at["kind"] in ("function", "spmd", "fuzz")
    )
    yield from dict.fromkeys(at["reason"] for at in cases if at["reason"] and at["status"] == "passed")
    timings = [timing for case in cases for timing in case["timings"]]
    for fabric in sorted({at["fabric"] for at in timings if at["fabric"] and not at["share_of_ceiling"]}):
        yield f"The hardware table has no ceiling for {fabric} here, so those rows are not rated."
    yield from dict.fromkeys(remark for case in cases for remark in case["remarks"])


def _setting(case: Row) -> str:
    return str([{**case["params"], "client": None}, case["hosts"], case["repeat"]])


def _series_names(rows: Sequence[Row]) -> Iterator[tuple[str, Row]]:
    """A name is given once, for the first of its host counts."""
    labels = text.case_labels([{**row["params"], "repeat": row["repeat"]} for row in rows])
    names = [_named(label, row["params"], row) for label, row in zip(labels, rows, strict=True)]
    for name, earlier, row in zip(names, [None, *names], rows, strict=False):
        yield "" if name == earlier else name, row


def _named(label: str, params: Row, timing: Row) -> str:
    name = (
        label
        if timing["op"] in (params.get("op"), "receive", "function")
        else f"{timing['op']} {label}".strip()
    )
    return f"{name} (device)" if timing["clock"] == "device" else name


def _path(timing: Row, others: Sequence[Row]) -> str:
    if timing["op"] != "receive" and len({(other["fabric"], other["hops"]) for other in others}) == 1:
        return ""
    return f" {timing['fabric']}" + (f" {plural(timing['hops'], 'hop')}" if timing["hops"] else "")


def _rates(timing: Row) -> Row:
    cells = {"median": text.format_seconds(timing["median_seconds"])}
    if timing["work_unit"] == "FLOP":
        cells["TFLOP/s"] = _number(timing["work_per_second"] / _TERA)
    elif timing["work_unit"]:
        cells[f"{timing['work_unit']}/s"] = _number(timing["work_per_second"])
    else:
        cells["GB/s"] = _number(timing["gb_per_second"])
    if timing["bus_gb_per_second"] is not None:
        cells["bus"] = _number(timing["bus_gb_per_second"])
    if timing["share_of_ceiling"] is not None:
        cells["peak"] = _percent(timing["share_of_ceiling"])
    return cells


def _slowest(timing: Row) -> Row:
    place = f"{timing['slowest_host']}/{timing['slowest_device']}"
    if timing["op"] == "receive":
        place = f"{timing['slowest_peer_host']}/{timing['slowest_peer']} to {place}"
    return {"slowest": text.format_seconds(timing["slowest_median_seconds"]), "host/dev": place}


def _table(rows: Sequence[Row]) -> Table:
    """It has the columns that any row has, in the order of the fullest."""
    headers = list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))
    numeric = [name for name in headers[1:] if name != "status"]
    return text.table(headers, ([row.get(name, "") for name in headers] for row in rows), numeric)


def _number(value: float) -> str:
    if value < 1e-4:
        return "<0.0001"
    return f"{value:.0f}" if value >= 99.95 else f"{value:.3g}" if value >= 0.1 else f"{value:.4f}"


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"
