"""Commits one case to the store."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from xrt.orchestrator.planning.planner import PlannedCase
from xrt.orchestrator.verdicts import failed_checks
from xrt.pod.gathering import Gathered
from xrt.results import layout
from xrt.results.store import RunStore
from xrt.results.tables import Finding, make_table

_SAVE_SECONDS = 5
_SHARE_SPENT_SAVING = 0.05  # Each save writes every row again.


class SavingPace:
    """How often a case that is still running is stored."""

    def __init__(self) -> None:
        self._next = time.monotonic() + _SAVE_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._next

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._next = began + max(_SAVE_SECONDS, (time.monotonic() - began) / _SHARE_SPENT_SAVING)


class CaseRecord:
    """What the store holds of one case. Each commit replaces the last."""

    def __init__(self, planned: PlannedCase, store: RunStore) -> None:
        self.planned, self._store = planned, store
        self.row: dict[str, Any] = planned.row()
        self._wrong_so_far = 0
        self._ended: float | None = None
        self.start_clock()

    @property
    def seconds(self) -> float:
        return (self._ended or time.perf_counter()) - self._began

    def start_clock(self, earlier_seconds: float = 0) -> None:
        self._started, self._began = time.time() - earlier_seconds, time.perf_counter() - earlier_seconds

    def stop_clock(self) -> None:
        self._ended = time.perf_counter()

    def commit(
        self,
        status: str,
        reason: str | None,
        findings: Sequence[Finding] = (),
        got: Gathered | None = None,
        attempt: int | None = None,
    ) -> None:
        """`attempt` is the one that the findings are about, if that is not the current one."""
        case, store, got = self.planned.case, self._store, got or Gathered({})
        seconds = self.seconds
        self.row |= {"status": status, "reason": reason, "ran": got.ran, "wall_seconds": seconds}
        shared = {"case_id": case.id, "stage": case.stage, "attempt": attempt or store.attempt}
        span = {"time": self._started, "name": "case", "seconds": seconds}
        own = {"findings": list(map(asdict, findings)), "events": [span]}
        store.save(layout.files_folder(*case.key), got.files)  # First, since findings point to them.
        store.commit(self.row, got.tables | {name: make_table(name, own[name], **shared) for name in own})
        traces = {f"host-{host}.xplane.pb": trace for host, trace in got.traces.items()}
        store.save(layout.trace_folder(*case.key), traces)

    def skip(self, why: str) -> None:
        if target := self.planned.assessment.traits.get("target"):
            finding = Finding("not_compared", f"{target} was not run: it {why}; check a smaller size")
            self.commit("failed", finding.headline, [finding])
        else:
            self.commit("skipped", why)

    def while_running(self, wrong: Sequence[Mapping[str, Any]]) -> None:
        """Commits a wrong result at once, so that a later crash cannot get the case retried and passed."""
        self._store.check_claim()
        if len(wrong) > self._wrong_so_far:
            self.planned.refuse_changes()
            self._wrong_so_far, checks = len(wrong), make_table("checks", wrong)
            findings = failed_checks(checks)
            self.commit("failed", findings[0].headline, findings, Gathered({"checks": checks}))
