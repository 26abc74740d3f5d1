"""What a comparison says, in plain text, before it takes the terminal's form or Markdown's."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xrt.analysis.comparison import is_slower
from xrt.report import text
from xrt.wording import plural

Row = dict[str, Any]
Namer = Callable[[Row], str]
NUMERIC = ("BASE", "NEW", "ratio", "interval")
_VERDICTS = {"regression": "REGRESSION", "undecided": "UNDECIDED", "no_regression": "NO REGRESSION"}
_GATING = {"newly_failing": "Newly failing", "unjudged": "Could not be judged"}
_OTHERS = {
    "still_failing": "Failing in both",
    "newly_passing": "Newly passing",
    "run_by_neither": "Run by neither",
    "only_in_base": "Only in BASE",
    "only_in_new": "Only in NEW",
}
_MOST_ROWS = 20
_MOST_CHARACTERS = 300


@dataclass(frozen=True)
class Section:
    """It has a table or lines."""

    title: str
    headers: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
    left_out: int = 0


def headline(found: Row) -> tuple[str, str]:
    reasons = "; ".join([*found["regressions"], *found["gaps"]])
    compared = f"{plural(len(found['timings']), 'timing')} of {plural(found['cases_in_common'], 'case')}"
    return _VERDICTS[found["verdict"]], reasons or f"compared {compared}{_caveats(found)}"


def _caveats(found: Row) -> str:
    counts = {
        "only in BASE": len(found["only_in_base"]),
        "failing in both": len(found["still_failing"]),
        f"too noisy to show {_percent(found['threshold'])}": len(_noisy(found)),
    }
    return "".join(f"; {count} {what}" for what, count in counts.items() if count)


def preface(found: Row) -> Iterator[str]:
    for side in ("base", "new"):
        yield f"{side.upper()}: {found[side]['out']} ({found[side]['status']})"
    if found["base"]["out"] == found["new"]["out"]:
        yield "BASE and NEW are the same run."
    if "cpu" in (found["base"]["platform"], found["new"]["platform"]):
        yield "These hosts ran on CPU: the timings say nothing about TPU hardware."
    if overall := found["overall"]:
        yield (
            f"Overall, NEW takes {overall['ratio']:.2f} times as long ({_interval(overall)}). "
            f"The threshold is {_percent(found['threshold'])}."
        )
    if noisy := _noisy(found):
        usual = statistics.median(noisy)
        yield (
            f"Noise could hide a slowdown of that size in {len(noisy)} of "
            f"{plural(len(found['timings']), 'timing')}. To show, it would take about {_percent(usual, 0)} "
            f"in one of them, or {_percent(overall['detectable'], 0)} overall."
        )


def _noisy(found: Row) -> list[float]:
    """The least slowdown that would show, for each timing in which it is above the threshold."""
    least = (max(at["detectable"], (at["slowest"] or at)["detectable"]) for at in found["timings"])
    return [share for share in least if share > found["threshold"]]


def sections(found: Row) -> Iterator[Section]:
    """What decides the verdict comes first."""
    name = _namer(found)
    groups = defaultdict(list)
    for timing in found["timings"]:
        groups["slower" if is_slower(timing) else timing["verdict"]].append(timing)
    made = [
        _timings("Slower", groups["slower"], name),
        *(_cases(title, found[key], name) for key, title in _GATING.items()),
        _differences(found["differences"]),
        _timings("Faster", groups["faster"], name),
        _timings("Within the threshold or the noise", groups["within_noise"] + groups["same"], name),
        *(_cases(title, found[key], name) for key, title in _OTHERS.items()),
    ]
    return (section for section in made if section.rows or section.lines)


def _timings(title: str, timings: list[Row], name: Namer) -> Section:
    def shown(timing: Row) -> Row:
        is_of_one_unit = timing["verdict"] != "slower" and is_slower(timing)
        view: Row = timing["slowest"] if is_of_one_unit else timing
        return view | {"name": name(timing) + (f", slowest: {_unit(view)}" if is_of_one_unit else "")}

    views = sorted(map(shown, timings), key=lambda view: view["ratio"], reverse=title != "Faster")
    rows = [
        [
            view["name"],
            *(text.format_seconds(view[side]) for side in ("base_seconds", "new_seconds")),
            _number(view["ratio"]),
            _interval(view),
        ]
        for view in views[:_MOST_ROWS]
    ]
    return Section(f"{title} ({len(views)})", ("case", *NUMERIC), rows, left_out=len(views) - len(rows))


def _cases(title: str, cases: list[Row], name: Namer) -> Section:
    by_detail = defaultdict(list)
    for case in cases:
        by_detail[_shortened(case["detail"])].append(name(case))
    notes = list(text.grouped_notes("", by_detail)) if len(cases) > _MOST_ROWS else []
    lines = notes or [f"{case}: {detail}" for detail, names in by_detail.items() for case in names]
    return Section(f"{title} ({len(cases)})", lines=lines[:_MOST_ROWS], left_out=len(lines[_MOST_ROWS:]))


def _differences(differences: list[Row]) -> Section:
    lines = [f"{row['group']} {row['name']}: {_change(row)}" for row in differences]
    return Section("Differences in set-up", lines=lines)


def _change(row: Row) -> str:
    base, new = ((row[side] or "").split() for side in ("base", "new"))
    is_list = row["name"] == "host names" or all(word.startswith("--") for word in base + new)
    # What both lists have would bury what changed.
    if is_list and set(base) & set(new) and set(base) != set(new):
        moves = {"drops": [at for at in base if at not in new], "adds": [at for at in new if at not in base]}
        return "; ".join(f"{verb} {_shortened(' '.join(words))}" for verb, words in moves.items() if words)
    return " -> ".join(_shortened(row[side] or "none") for side in ("base", "new"))


def _namer(found: Row) -> Namer:
    """A case's name has the parameters that tell it from the others of its stage."""
    stages: dict[str, dict[str, Row]] = defaultdict(dict)
    for key in ("timings", *_GATING, *_OTHERS):
        for row in found[key]:
            stages[row["stage"]][row["case_id"]] = row
    labels = {
        (stage, case_id): label
        for stage, cases in stages.items()
        for case_id, label in zip(cases, text.labels_of(list(cases.values())), strict=True)
    }

    def name(row: Row) -> str:
        op, hops = row.get("op"), row.get("hops")
        words = [
            row["stage"],
            op if op and not text.is_op_implied(op, row, row["is_link"]) else None,
            labels[row["stage"], row["case_id"]],
            row["fabric"] if row.get("is_link") else None,
            plural(hops, "hop") if hops else None,
            "(device)" if row.get("clock") == "device" else None,
        ]
        return " ".join(filter(None, words))

    return name


def _unit(view: Row) -> str:
    own = f"host {view['host']} device {view['device']}"
    return own if view["peer"] is None else f"host {view['peer_host']} device {view['peer']} to {own}"


def _interval(view: Row) -> str:
    return f"{_number(view['low'])} to {_number(view['high'])}"


def _number(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 99.5 else f"{ratio:.0f}" if ratio < 1e5 else f"{ratio:.0e}"


def _percent(share: float, decimals: int = 4) -> str:
    return f"{round(share * 100, decimals):g}%"


def _shortened(words: str) -> str:
    line = " ".join(words.split())
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..."
