"""The content of a comparison as plain text, before it is formatted for the terminal or as Markdown."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xrt.analysis.comparison import cases as case_lists
from xrt.analysis.comparison.results import is_regression
from xrt.analysis.comparison.setup import UNKNOWN_SETTING
from xrt.analysis.comparison.wording import slow_hosts
from xrt.report import text
from xrt.wording import percent, plural

Row = dict[str, Any]
Namer = Callable[[Row], str]
NUMERIC = ("BASE", "NEW", "A", "B", "ratio", "interval")
ON_CPU = "These hosts ran on CPU: the timings say nothing about TPU hardware."
_GATING = {"newly_failing": "Newly failing", "unjudged": "Could not be judged"}
_OTHERS = {
    "still_failing": "Failing on both sides",
    "newly_passing": "Newly passing",
    "run_once": "Run once",
    "run_by_neither": "Run by neither side",
    "only_in_base": "Only in {}",
    "only_in_new": "Only in {1}",
}
_RUNS_NAMED = 3
_MOST_ROWS = 20
_MOST_CHARACTERS = 300


@dataclass(frozen=True)
class Section:
    """A section holds either a table or lines of text."""

    title: str
    headers: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
    left_out: int = 0


def preface(found: Row) -> Iterator[str]:
    base, new = found["base"], found["new"]
    yield from (f"{side['name']}: {_described(side)}" for side in (base, new))
    if base["given"] is not None:
        yield f"{plural(found['rounds'], 'round')} of fresh processes for each side, in alternating order."
    elif base["runs"] == new["runs"]:
        yield "BASE and NEW are the same run."
    if any(run["platform"] == "cpu" for run in base["runs"]):
        yield ON_CPU


def _described(side: Row) -> str:
    if side["given"] is not None:
        return " ".join(side["given"]) or "the config as it is"
    named = ", ".join(f"{run['out']} ({run['status']})" for run in side["runs"][-_RUNS_NAMED:])
    return named + (f", and {len(earlier)} earlier" if (earlier := side["runs"][:-_RUNS_NAMED]) else "")


def advice(found: Row) -> tuple[str, str | None] | None:
    """How to settle the inconclusive timings: a sentence, and the command that it introduces."""
    if not any(row["verdict"] == "inconclusive" for row in found["timings"]) or found["regressions"]:
        return None
    if found["base"]["given"] is not None:
        # Enough for twice the rounds, or for the minimum that can give a verdict, plus 20%.
        factor = 1.2 * max(2, found["fewest_rounds"] / found["rounds"])
        budget = 60 * math.ceil(max(factor * sum(found["turn_seconds"]), found["budget"] + 1) / 60)
        more = f"xrt resume {shlex.quote(found['base']['runs'][0]['out'])} ab.budget={budget}"
        return "More rounds may settle the inconclusive timings:", more
    drift = "Drift between runs could explain the inconclusive timings."
    if not found["to_settle"]:
        return (
            f"{drift} The sides differ in hardware, so store five runs of each and compare the two folders.",
            None,
        )
    if UNKNOWN_SETTING in found["to_settle"]:
        what = "The runs do not show what you changed. Store five runs of each side, or name the setting in:"
        return f"{drift} {what}", found["to_settle"]
    return f"{drift} To settle them, run both settings in turns:", found["to_settle"]


def sections(found: Row, most_rows: int = _MOST_ROWS) -> Iterator[Section]:
    """The sections that decide the verdict come first."""
    name, sides, groups = namer(found), [found[side]["name"] for side in ("base", "new")], defaultdict(list)
    for timing in found["timings"]:
        groups[timing["verdict"]].append(timing)
    titles = {
        "inconclusive": "Inconclusive",
        "faster": "Faster",
        "same": f"The same within {percent(found['margin'])}",
    }
    made = [
        _timings("Slower", groups["slower"], name, sides, most_rows),
        _changes("Changed outputs", list(filter(is_regression, found["changes"])), name, most_rows),
        *(_cases(title, found[key], name) for key, title in _GATING.items()),
        _changes(
            "Other differences in results",
            [at for at in found["changes"] if not is_regression(at)],
            name,
            most_rows,
        ),
        _differences(found["differences"]),
        *(_timings(title, groups[verdict], name, sides, most_rows) for verdict, title in titles.items()),
        *(_cases(title.format(*sides), found[key], name) for key, title in _OTHERS.items()),
    ]
    return (section for section in made if section.rows or section.lines)


def _timings(title: str, timings: list[Row], name: Namer, sides: Sequence[str], most_rows: int) -> Section:
    ordered = sorted(timings, key=lambda timing: timing["ratio"], reverse=title != "Faster")
    rows = [
        [
            ", ".join(filter(None, [name(timing), slow_hosts(timing)])),
            *(text.format_seconds(timing[side]) for side in ("base_seconds", "new_seconds")),
            _number(timing["ratio"]),
            _interval(timing),
        ]
        for timing in ordered[:most_rows]
    ]
    headers = ("case", *sides, "ratio", "interval")
    return Section(f"{title} ({len(timings)})", headers, rows, left_out=len(timings) - len(rows))


def _changes(title: str, changes: list[Row], name: Namer, most_rows: int) -> Section:
    """Shows at least one change of each kind, so that many of one kind cannot hide the others."""

    def line(row: Row) -> str:
        how = {"changed": "changed", "fixed": "now passes", "not compared": "was not compared"}
        # The name of a leaf says what it is.
        subject = row["name"] if row["what"] == "output" else f"{row['what']} {row['name']}"
        said = f"{subject} {how.get(row['change'], 'is ' + row['change'])}"
        if row["what"] == "known fault":  # Its name is a sentence.
            said = f"known fault is {row['change']}: {row['name']}"
        if row["detail"]:
            said += f" {row['detail']}" if row["change"] == "changed" else f": {row['detail']}"
        said += f"; {row['excuse']}" if row["excuse"] else ""
        return _shortened(f"{name(row)}: {said}" if "stage" in row else said)

    kinds = defaultdict(list)
    for row in changes:
        kinds[row["what"], row["change"]].append(row)
    chosen = [own[0] for own in kinds.values()] + [row for own in kinds.values() for row in own[1:]]
    shown = {id(row) for row in chosen[:most_rows]}
    lines = [line(row) for row in changes if id(row) in shown]
    return Section(f"{title} ({len(changes)})", lines=lines, left_out=len(changes) - len(lines))


def _cases(title: str, cases: list[Row], name: Namer) -> Section:
    by_detail = defaultdict(list)
    for case in cases:
        by_detail[_shortened(case["detail"])].append(name(case))
    notes = list(text.grouped_notes("", by_detail)) if len(cases) > _MOST_ROWS else []
    lines = notes or [f"{case}: {detail}" for detail, names in by_detail.items() for case in names]
    return Section(f"{title} ({len(cases)})", lines=lines[:_MOST_ROWS], left_out=len(lines[_MOST_ROWS:]))


def _differences(differences: list[Row]) -> Section:
    return Section("Differences in set-up", lines=list(map(difference, differences)))


def difference(row: Row) -> str:
    return f"{row['group']} {row['name']}: {_change(row)}"


def _change(row: Row) -> str:
    base, new = ((row[side] or "").split() for side in ("base", "new"))
    is_list = row["name"] == "host names" or all(word.startswith("--") for word in base + new)
    # Leave out the items that both lists have, which would hide the change.
    if is_list and set(base) & set(new) and set(base) != set(new):
        moves = {"drops": [at for at in base if at not in new], "adds": [at for at in new if at not in base]}
        return "; ".join(f"{verb} {_shortened(' '.join(words))}" for verb, words in moves.items() if words)
    return " -> ".join(_shortened(row[side] or "none") for side in ("base", "new"))


def namer(found: Row) -> Namer:
    """A case's name has the parameters that tell it from the others of its stage."""
    stages: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in (row for key in ("timings", "changes", *case_lists.LISTS) for row in found[key]):
        if "stage" in row:
            stages[row["stage"]][row["case_id"]] = row
    labels = {
        (stage, case_id): label
        for stage, cases in stages.items()
        for case_id, label in zip(cases, text.labels_of(list(cases.values())), strict=True)
    }
    against = _against(found["timings"])

    def name(row: Row) -> str:
        key = row["stage"], row["case_id"]
        return timing_name(row, labels[key]) + against.get((*key, row.get("base_case_id")), "")

    return name


def timing_name(row: Row, label: str) -> str:
    op, hops = row.get("op"), row.get("hops")
    words = [
        row["stage"],
        op if op and not text.is_op_implied(op, row, row["is_link"]) else None,
        label,
        row["fabric"] if row.get("is_link") else None,
        plural(hops, "hop") if hops else None,
        "(device)" if row.get("clock") == "device" else None,
    ]
    return " ".join(filter(None, words))


def _against(timings: Sequence[Row]) -> dict[tuple[str, str, str | None], str]:
    """Where one case of B is compared with several of A, a suffix that names A's case."""
    rivals: defaultdict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in timings:
        rivals[row["stage"], row["case_id"]][row["base_case_id"]] = row
    suffixes: dict[tuple[str, str, str | None], str] = {}
    for key, own in rivals.items():
        if len(rows := list(own.values())) > 1:
            labels = text.case_labels([row["base_params"] for row in rows], rows[0]["traits"])
            suffixes |= {(*key, at): f" against {label}" for at, label in zip(own, labels, strict=True)}
    return suffixes


def _interval(timing: Row) -> str:
    return f"{_number(timing['low'])} to {_number(timing['high'])}" if timing["low"] else "not known"


def _number(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 99.5 else f"{ratio:.0f}" if ratio < 1e5 else f"{ratio:.0e}"


def _shortened(words: str) -> str:
    line = " ".join(words.split())
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..."
