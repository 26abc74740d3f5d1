"""Converts an accelerator-microbenchmarks config to xrt's. `imported` keeps what the result files need."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from xrt.config import values
from xrt.config.limits import check_case_count
from xrt.config.microbenchmarks.benchmarks import (
    FAMILIES,
    PARSERS,
    SAME_AS,
    SYNONYMS,
    Row,
    UnsupportedError,
    cases_of,
)
from xrt.config.microbenchmarks.grammars import FOLDERS, OF_THE_ENTRY, Entry, Sweep, entries
from xrt.errors import InputError

TOP_KEYS = ("benchmarks", "global")


def convert(
    raw: dict[str, Any], path: Path, our_keys: Collection[str], overridden: Sequence[list[str]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns xrt's config keys, and `Config.imported`. The file may also have xrt's keys, such as `pod`."""
    listed = entries(raw["benchmarks"], raw.get("global"), overridden)
    runnable = _counted([entry for entry in listed if entry.family], path)
    skipped = [{"name": entry.name, "reason": _why_not_run(entry)} for entry in listed if not entry.family]
    unused = [str(key) for key in raw if key not in (*TOP_KEYS, *our_keys)]
    stages: dict[str, Any] = {}
    benchmarks: dict[str, Any] = {}
    for entry, swept in runnable:
        unused += _unused(entry, swept)
        rows, cases, reasons = _expanded(entry, swept)
        skipped += [{"name": entry.name, "reason": reason} for reason in reasons]
        if rows:
            stage = _free_name(entry.name, stages)
            stages[stage] = {"kind": FAMILIES[str(entry.family)].kind, "cases": cases}
            about: dict[str, Any] = {
                "name": entry.name,
                "family": entry.family,
                "is_current": entry.is_current,
            }
            about["devices"] = 1 + max(row.get("device_id") or 0 for row in rows)
            benchmarks[stage] = about | _folders(entry) | {"rows": rows}
    skipped = list({(at["name"], at["reason"]): at for at in skipped}.values())
    if not stages:
        reasons_given = "; ".join(f"{at['name']}: {at['reason']}" for at in skipped)
        raise InputError(f"benchmarks: xrt supports none of these benchmarks. {reasons_given}")
    if raw.get("stages") is not None:
        raise InputError("stages: a file gives either `benchmarks` or `stages`")
    ours = {"trace": any(_is_traced(entry) for entry, _ in runnable), "stages": stages}
    ours |= {key: raw[key] for key in raw if key in our_keys and key != "stages"}
    return ours, {"benchmarks": benchmarks, "skipped": skipped, "unused": list(dict.fromkeys(unused))}


def notes(imported: Mapping[str, Any] | None) -> list[str]:
    """Sentences about the benchmarks and keys of the file that xrt leaves out."""
    if imported is None:
        return []
    names = defaultdict(list)
    for skipped in imported["skipped"]:
        names[skipped["reason"]].append(skipped["name"])
    lines = [f"Skipped {', '.join(names[reason])}: {reason}." for reason in names]
    return lines + ([f"Not used: {', '.join(imported['unused'])}."] if imported["unused"] else [])


def _counted(listed: Sequence[Entry], path: Path) -> list[tuple[Entry, list[Sweep]]]:
    """Counts the cases of every entry before any is made."""
    total, found = 0, []
    for entry in listed:
        swept = []
        for sweep in entry.sweeps(path):
            check_case_count(entry.key, sweep.count)
            check_case_count("benchmarks", total := total + sweep.count)
            swept.append(sweep)
        found.append((entry, swept))
    return found


def _why_not_run(entry: Entry) -> str:
    nearest = difflib.get_close_matches(entry.name, entry.names, n=1, cutoff=0.88)
    guess = f" (did you mean {nearest[0]}?)" if nearest else ""
    return f"not a transfer, collective, memory or plain GEMM benchmark{guess}"


def _unused(entry: Entry, swept: Sequence[Sweep]) -> list[str]:
    """Upstream's keys vary by version, so an unknown key is an error only if it looks like a typo."""
    known = [*FAMILIES[str(entry.family)].parameters, "system"]  # The last is only a label.
    places = {name: sweep for sweep in reversed(swept) for name in sweep.axes if name not in known}
    for name, sweep in places.items():
        nearest = difflib.get_close_matches(name, [*known, *OF_THE_ENTRY, *SYNONYMS], n=1, cutoff=0.8)
        if nearest and name not in (*PARSERS, *OF_THE_ENTRY, *sweep.columns):
            raise InputError(f"{sweep.key}: unknown parameter '{name}'. Did you mean '{nearest[0]}'?")
    # Upstream's host transfers are in float32 whatever a file says.
    return [name for name in places if (name, FAMILIES[str(entry.family)].kind) != ("dtype", "host_device")]


def _expanded(entry: Entry, swept: Sequence[Sweep]) -> tuple[list[Row], list[Row], list[str]]:
    """Returns the supported upstream cases, xrt's cases for them, and why the others are left out."""
    family, rows, cases, reasons = str(entry.family), {}, [], {}
    for sweep in swept:
        for given in sweep.rows():
            try:
                row = _parsed(sweep.key, family, given)
                if family == "mesh" and not entry.is_current and row["mesh_shape"] is None:
                    raise InputError(
                        f"{sweep.key}: mesh_shape is missing, although the entry's other cases have one"
                    )
                cases += values.parse(sweep.key, lambda row: cases_of(family, entry.name, row), row)
            except UnsupportedError as error:
                reasons[str(error)] = True
            else:
                rows[tuple(sorted(row.items()))] = row
    return list(rows.values()), cases, list(reasons)


def _parsed(key: str, family: str, given: Row) -> Row:
    benchmark = FAMILIES[family]
    row = {
        name: values.parse(f"{key}: {name}", PARSERS[name], _followed(key, given, name))
        for name in benchmark.parameters
        if given.get(name) is not None
    }
    if missing := [name for name in benchmark.required if name not in row]:
        if given.get("model"):
            raise UnsupportedError(f"xrt has no presets for the model {given['model']}")
        raise InputError(f"{key}: {missing[0]} is missing")
    for name, default in benchmark.defaults.items():
        if name not in row:
            row[name] = default(row) if callable(default) else default
    return row


def _followed(key: str, given: Row, name: str) -> Any:
    trail = [name]
    while isinstance(value := given[trail[-1]], str) and value.startswith(SAME_AS):
        other = value.removeprefix(SAME_AS)
        other = SYNONYMS.get(other, other)
        if other not in given:
            raise InputError(f"{key}: {trail[-1]}: {value} names no parameter of this case")
        if other in trail:
            raise InputError(f"{key}: {name}: {SAME_AS} forms a cycle: {' -> '.join([*trail, other])}")
        trail.append(other)
    return value


def _free_name(name: str, taken: Collection[str]) -> str:
    names = (name if number == 1 else f"{name}_{number}" for number in range(1, len(taken) + 2))
    return next(free for free in names if free not in taken)


def _folders(entry: Entry) -> dict[str, str]:
    given = {name: entry.given[name] for name in FOLDERS if entry.given.get(name)}
    return {name: values.parse(f"{entry.key}.{name}", values.text, given[name]) for name in given}


def _is_traced(entry: Entry) -> bool:
    is_timed = values.parse(
        f"{entry.key}.xprof_timing", values.switch, entry.given.get("xprof_timing") or False
    )
    return is_timed or "trace_dir" in _folders(entry)
