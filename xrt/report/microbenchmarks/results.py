"""Finds the stored cases that each of their cases became, and gives a result for it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xrt.analysis.grouping import grouped
from xrt.config.microbenchmarks.benchmarks import Row, cases_of
from xrt.report.microbenchmarks import columns
from xrt.report.microbenchmarks.columns import Result, Samples
from xrt.results.run import Run

# An override of these leaves a case the one that their file describes.
_SAMPLING = ("runs", "warmup")
# A pipeline or an override can run one of their cases several times.
_VARIANT = ("hosts", "client", "repeat")


class Results:
    def __init__(self, run: Run) -> None:
        self._timings, self._platform = run.timings, run.platform
        self._rows = {
            (key["stage"], key["case_id"]): at for key, at in grouped(run.timings, ["stage", "case_id"])
        }
        self._passed: defaultdict[str, list[Row]] = defaultdict(list)
        for case in run.cases.to_pylist():
            if case["status"] == "passed":
                self._passed[case["stage"]].append(json.loads(case["params"]) | case)
        self._indexes: dict[tuple[str, ...], dict[tuple[Any, ...], list[Row]]] = {}
        self._reported: set[tuple[str, str]] = set()

    @property
    def left_out(self) -> int:
        """How many passed cases are in no result so far."""
        return sum(map(len, self._passed.values())) - len(self._reported)

    def of(self, stage: str, benchmark: Mapping[str, Any]) -> Iterator[Result]:
        formulas = (columns.CURRENT if benchmark["is_current"] else columns.OLDER)[benchmark["family"]]
        for row in benchmark["rows"]:
            wanted = [
                self._matching(stage, at) for at in cases_of(benchmark["family"], benchmark["name"], row)
            ]
            for variant in dict.fromkeys(variant for found in wanted for variant in found):
                cases = [found.get(variant) for found in wanted]
                samples = [self._samples(stage, case) for case in cases]
                ran = [case for case in cases if case]
                self._reported |= {(stage, case["case_id"]) for case in ran}
                ours = {
                    **dict(zip(_VARIANT, variant, strict=True)),
                    "platform": self._platform,
                    "clock": "+".join(sorted({at.first("clock") for at in samples if at.rows.num_rows})),
                    "case_id": "+".join(case["case_id"] for case in ran),
                }
                for about, metrics in formulas(_as_sampled(row, ran[0]), samples):
                    yield about | ours, metrics

    def _matching(self, stage: str, wanted: Row) -> dict[tuple[Any, ...], Row]:
        """For each variant, the case of that shape, and of that sampling if there is one."""
        names = [name for name in wanted if name not in _SAMPLING]
        if (index := self._indexes.get((stage, *names))) is None:
            index = self._indexes[stage, *names] = defaultdict(list)
            for case in self._passed[stage]:
                index[tuple(case[name] for name in names)].append(case)
        alike: Sequence[Row] = index.get(tuple(wanted[name] for name in names), [])
        best_last = sorted(alike, key=lambda case: sum(case[name] == wanted.get(name) for name in _SAMPLING))
        return {tuple(case[name] for name in _VARIANT): case for case in best_last}

    def _samples(self, stage: str, case: Row | None) -> Samples:
        rows = self._timings.take(self._rows[stage, case["case_id"]]) if case else self._timings.slice(0, 0)
        return Samples(rows).on_best_clock()


def _as_sampled(row: Row, case: Row) -> Row:
    runs = "n_repeats" if "n_repeats" in row else "num_runs"
    return row | {runs: case["runs"], "warmup_tries": case["warmup"]}
