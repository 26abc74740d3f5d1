"""The sentences of a comparison that a run of `xrt ab` stores."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from xrt.analysis.comparison.results import is_regression
from xrt.results.tables import Finding
from xrt.wording import numbered, percent, plural

Row = dict[str, Any]
SLOWER, CHANGED_OUTPUT = "slower", "changed_output"


def headline(found: Row) -> tuple[str, str]:
    """The verdict, and why."""
    verdicts, margin = Counter(row["verdict"] for row in found["timings"]), percent(found["margin"])
    phrases = {"inconclusive": "inconclusive", "faster": "faster", "same": f"the same within {margin}"}
    said = [f"{plural(verdicts[name], 'timing')} {phrases[name]}" for name in phrases if verdicts[name]]
    changed = sum((row["what"], row["change"]) == ("output", "changed") for row in found["changes"])
    counts = {
        "{} unchanged": (found["leaves_compared"] - changed, "output"),
        "{} in the results": (len(found["changes"]), "difference"),
        f"{{}} only in {found['base']['name']}": (len(found["only_in_base"]), "case"),
        "the speed of {} not compared": (len(found["run_once"]), "case"),
        "{} newly passing": (len(found["newly_passing"]), "case"),
        "{} failing on both sides": (len(found["still_failing"]), "case"),
    }
    said += [words.format(plural(*count)) for words, count in counts.items() if count[0]]
    reasons = [*found["regressions"], *found["failures"], *found["gaps"]]
    otherwise = f"compared {plural(found['cases_in_common'], 'case')}"
    return found["verdict"].upper().replace("_", " "), "; ".join(reasons or said or [otherwise])


def findings(found: Row) -> Iterator[tuple[Row, Finding]]:
    """Each with the row of its case."""
    for row in (row for row in found["timings"] if row["verdict"] == "slower"):
        host = row["slow_hosts"][0]["host"] if row["slow_hosts"] else None
        words = [
            f"{row['stage']}: {row['op']} takes {row['ratio']:.2f} times as long with B",
            slow_hosts(row),
        ]
        yield row, Finding(SLOWER, " ".join(filter(None, words)), host)
    for row in filter(is_regression, found["changes"]):
        yield row, Finding(CHANGED_OUTPUT, f"{row['stage']}: with B, {row['name']} changes {row['detail']}")


def slow_hosts(timing: Row) -> str:
    """Empty if no host stands out."""
    words = []
    for is_sending, word in ((True, "from"), (False, "to" if timing["is_link"] else "on")):
        if hosts := sorted(at["host"] for at in timing["slow_hosts"] if at["is_sending"] == is_sending):
            words.append(f"{word} {numbered('host', hosts)}")
    return " ".join(words)
