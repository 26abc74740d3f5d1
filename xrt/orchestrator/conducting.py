"""Runs a case that launches processes of its own, and stores its tests as they finish."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from xrt.config.schema import Config
from xrt.errors import InputError
from xrt.harness.launching import LaunchingStage
from xrt.harness.scorecard import Outcome, Scorecard, log_name, victim_of
from xrt.harness.user_code import UserError
from xrt.orchestrator.gangs import record_hosts
from xrt.orchestrator.progress import Progress
from xrt.orchestrator.record import CaseRecord, SavingPace
from xrt.orchestrator.recovery import Recovery, status_after
from xrt.pod.errors import GangError, PodError
from xrt.pod.gang import Gang
from xrt.pod.gathering import Gathered
from xrt.pod.launched import Launched
from xrt.redaction import redacted
from xrt.results import layout
from xrt.results.store import RunStore
from xrt.results.tables import Finding, make_table
from xrt.wording import plural

_MODULES = "modules.json"
_PASSED = {"passed": True, "failed": False}


class Conductor:
    def __init__(
        self, record: CaseRecord, hosts: Sequence[int], config: Config, store: RunStore, progress: Progress
    ) -> None:
        self._record, self._hosts, self._config, self._store = record, hosts, config, store
        self._case, self._say = record.planned.case, progress.say
        self._card = Scorecard(layout.files_folder(*self._case.key), self._on_test)
        self._interruptions: Counter[str] = Counter()
        self._pace = SavingPace()
        if self._case.key in store.to_redo:
            self._restore()
        self._told = len(self._card.findings)

    def run(self, recovery: Recovery) -> None:
        card, key = self._card, self._case.key
        if why := self._record.planned.assessment.why_skip:
            self._record.skip(why)
            return
        try:
            verdict = recovery.run(key, self._attempt, joined=False)
        except (KeyboardInterrupt, PodError):
            if card.tests and key not in self._store.cases:
                self._save()
            raise
        if key not in self._store.cases:
            recovery.record(card.obstacles, key)
            self._commit(status_after(verdict), (card.obstacles or verdict)[0].headline)

    def _attempt(self, gang: Gang) -> None:
        planned, card = self._record.planned, self._card
        assert isinstance(planned.stage, LaunchingStage)
        planned.refuse_changes()
        processes = Launched(gang, self._hosts, self._config, self._case.stage, self._store.check_claim)
        try:
            planned.stage.conduct(processes, card)
        except UserError as error:
            raise InputError(f"stages.{self._case.stage}: {error}") from None
        except GangError as error:
            self._charge_test(error)
            raise
        record_hosts(self._store, gang)
        if not card.obstacles:
            self._commit(
                "failed" if card.findings else "passed", next((at.headline for at in card.findings), None)
            )

    def _charge_test(self, error: GangError) -> None:
        """A test that takes its host down twice, or takes all its memory, would do so again."""
        if not (test := self._card.under_way) or error.lost_nodes:
            return
        self._interruptions[test] += 1
        if self._interruptions[test] > 1 or error.findings[0].kind == "out_of_memory":
            named = [at.host for at in error.findings if at.host is not None] or self._hosts
            failed, victim = (
                Outcome("failed", error.findings[0].message),
                victim_of(named, "the gang was lost"),
            )
            findings = [replace(at, message=f"{test}: {at.message}") for at in error.findings]
            self._card.enter(test, {at: failed if at in named else victim for at in self._hosts}, findings)

    def _on_test(self) -> None:
        findings, is_first_failure = self._card.findings, bool(self._card.findings and not self._told)
        if self._card.total is None:  # The tests have all ended already.
            return
        for finding in findings[self._told :]:
            self._say(redacted(f"{finding.kind}: {finding.headline}"))
        self._told = len(findings)
        if is_first_failure or self._pace.is_due:
            self._save()

    def _save(self) -> None:
        done = len(self._card.tests)
        with self._pace.saving():
            self._commit("pending", f"{done} of {plural(self._card.total or done, 'test')} have run")

    def _commit(self, status: str, reason: str | None) -> None:
        card, case = self._card, self._case
        rows = (
            {"check": test, "host": host, "passed": _PASSED.get(at.state), "detail": at.text}
            | {"outcome": at.state, "test_seconds": at.seconds}
            for test, outcomes in card.tests.items()
            for host, at in sorted(outcomes.items())
        )
        shared = {"case_id": case.id, "stage": case.stage, "attempt": self._store.attempt}
        files = {
            name: redacted(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            for name, data in card.files.items()
        }
        if card.modules:
            files[_MODULES] = json.dumps(card.modules, indent=1, sort_keys=True).encode()
        got = Gathered({"checks": make_table("checks", rows, **shared)}, card.ran, files=files)
        self._record.commit(status, reason, card.findings, got)

    def _restore(self) -> None:
        card, store, keys = self._card, self._store, [self._case.key]
        for row in store.read("checks", keys).to_pylist():
            outcome = Outcome(row["outcome"], row["detail"], row["test_seconds"])
            card.tests[row["check"]] = {**card.tests.get(row["check"], {}), row["host"]: outcome}
        findings = store.read("findings", keys)
        card.findings += map(Finding.of_row, findings.to_pylist())
        card.files |= store.saved(card.folder, [*map(log_name, self._hosts), _MODULES])
        card.modules = json.loads(card.files.pop(_MODULES, b"{}"))
