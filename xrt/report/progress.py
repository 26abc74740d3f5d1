"""Progress on standard error: a live bar on a terminal, plain lines in a log."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

from xrt.redaction import redacted
from xrt.report import text
from xrt.results.traits import described
from xrt.wording import plural


class PlainProgress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._names: dict[str, str] = {}

    def stage_started(self, cases: Sequence[Mapping[str, Any]]) -> None:
        labels = text.labels_of(list(map(described, cases)))
        self._names = {
            case["case_id"]: f"{case['stage']} {label}".strip()
            + (f" on {plural(case['hosts'], 'host')}" if case["scaling"] else "")
            + (f" (repeat {case['repeat']})" if case["repeat"] else "")
            + (f" (side {case['side'].upper()}, round {case['round']})" if case["side"] else "")
            for case, label in zip(cases, labels, strict=True)
        }

    def say(self, message: str) -> None:
        self._console.print(redacted(message), soft_wrap=True)

    def case_started(self, case: Mapping[str, Any], done: int, planned: int) -> None:
        pass

    def case_ended(self, case: Mapping[str, Any], done: int, planned: int) -> None:
        if (case["round"] or 1) > 1 and case["status"] == "passed":
            return
        name = self._names[case["case_id"]]
        how = f"; {case['reason']}" if case["status"] == "skipped" else f" in {case['wall_seconds']:.2f} s"
        self.say(f"[{done}/{planned}] {name}: {case['status']}{how}")

    def round_ended(self, comparison: Mapping[str, Any]) -> None:
        seconds, budget = sum(comparison["turn_seconds"]), comparison["budget"]
        verdicts = [timing["verdict"] for timing in comparison["timings"]]
        settled = (
            f"{len(verdicts) - verdicts.count('inconclusive')} of {plural(len(verdicts), 'timing')} settled"
        )
        self.say(f"Round {comparison['rounds']}: {settled}, after {seconds:.0f} of {budget:g} s")


class LiveProgress(PlainProgress):
    def __init__(self, bar: Progress) -> None:
        super().__init__(bar.console)
        self._bar = bar
        self._task = bar.add_task("starting", total=None)

    def case_started(self, case: Mapping[str, Any], done: int, planned: int) -> None:
        self._bar.update(self._task, description=self._names[case["case_id"]], completed=done, total=planned)

    def case_ended(self, case: Mapping[str, Any], done: int, planned: int) -> None:
        self._bar.update(self._task, completed=done)
        if case["status"] != "passed":
            super().case_ended(case, done, planned)


@contextlib.contextmanager
def terminal_progress() -> Iterator[PlainProgress]:
    console = text.console(stderr=True)
    if not console.is_interactive:
        yield PlainProgress(console)
        return
    description = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description)
    # Few redraws, since local hosts share this machine. A redirected standard output must stay so.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=text.console().is_terminal,
    ) as bar:
        yield LiveProgress(bar)
