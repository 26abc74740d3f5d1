"""Runs a long case spell by spell, and stores it as it goes."""

import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow as pa

from xrt.config.schema import Config
from xrt.harness.spells import Logbook, LongStage, Premises
from xrt.orchestrator import drilling
from xrt.orchestrator.gangs import machines_now
from xrt.orchestrator.judging import tolerance_for
from xrt.orchestrator.planning.fit import why_too_large
from xrt.orchestrator.rating import Rater
from xrt.orchestrator.record import CaseRecord, SavingPace
from xrt.orchestrator.recovery import Recovery, status_after
from xrt.orchestrator.verdicts import failed_checks, why_stopped
from xrt.pod.errors import PodError
from xrt.pod.gang import Gang
from xrt.pod.gathering import Gathered
from xrt.results import layout
from xrt.results.store import RunStore
from xrt.results.tables import SCHEMAS, Finding, make_table
from xrt.wording import numbered

_LOGBOOK = "logbook.json"
_SPELL_SECONDS = 10  # The most that an interruption loses of the hosts' work.
_SPELLS_A_DEADLINE = 4
_TELL_SECONDS, _TELL_SHARE = 5, 0.01


class SpellRunner:
    def __init__(
        self,
        record: CaseRecord,
        config: Config,
        store: RunStore,
        recovery: Recovery,
        rater: Rater,
        say: Callable[[str], None],
    ) -> None:
        self._record, self._config, self._store, self._recovery = record, config, store, recovery
        self._rater, self._say, self._case = rater, say, record.planned.case
        self._logbook: Logbook | None = None
        self._timings = SCHEMAS["timings"].empty_table()
        self._metrics: dict[int, Counter[str]] = {}
        self._machines: list[str] = []
        self._attempt_number = store.attempt  # The last that had those machines.
        self._replaced: Sequence[int] = ()  # Since a wrong result was found, which then ends the case.
        self._stored: object = None
        self._pace, self._is_saved, self._told = SavingPace(), True, (time.monotonic(), 0.0)
        if self._case.key in store.to_redo:
            self._restore()

    def run(self) -> None:
        key = self._case.key
        try:
            verdict = self._recovery.run(key, self._attempt, joined=True)
        except (KeyboardInterrupt, PodError):
            if key not in self._store.cases and not self._is_saved:
                self._save()
            raise
        if key not in self._store.cases:
            self._commit(status_after(verdict), verdict[0].headline)

    def _attempt(self, gang: Gang) -> None:
        planned, case = self._record.planned, self._case
        hosts, size = gang.shape.choose(case.hosts), gang.shape.size(case.hosts)
        rooms = [gang.rooms[at] for at in hosts]
        assessment = planned.assessment
        why = assessment.why_skip or why_too_large(assessment.footprint, size, rooms, hosts)
        if why and not (self._stored or self._logbook):
            self._record.skip(why)
            return
        logbook, drill = self._open(gang, hosts), None
        if why or self._replaced:
            self._commit("error", why)
            return
        since = time.monotonic()
        while (brief := logbook.brief()) is not None:
            if drill is None and drilling.is_due(self._config.drill, logbook.share_done):
                drill = drilling.arm(self._config.drill, self._store, planned, gang.shape)
            got = gang.run_case(case, hosts, brief, drill, lambda wrong: self._while_running())
            if stopped := why_stopped(case.stage, got.stops, {}) + failed_checks(got.tables["checks"]):
                self._commit("error" if stopped[0].kind == "out_of_memory" else "failed", more=stopped)
                return
            began, since = since, time.monotonic()
            self._enter(logbook, got, since - began)
        if logbook.faults():  # Rating can ask the gang, which can fail.
            self._save()
        self._timings, too_fast = self._rater.rate(gang, self._timings, size)
        self._commit("passed", more=too_fast)

    def _open(self, gang: Gang, hosts: Sequence[int]) -> Logbook:
        """What ran on a replaced machine says nothing of its successor."""
        stage, machines = self._record.planned.stage, machines_now(self._store)
        assert isinstance(stage, LongStage)
        premises = Premises(
            {number: site for number, site in enumerate(gang.wiring.sites) if site.host in hosts},
            gang.platform == "tpu" or len({gang.seats[at].node.hostname for at in hosts}) == 1,
            tolerance_for(self._config, gang.platform),
            min(_SPELL_SECONDS, self._config.timeouts.case / _SPELLS_A_DEADLINE),
        )
        self._logbook = self._logbook or stage.logbook(premises, self._stored)
        if replaced := [at for at, was in zip(hosts, self._machines, strict=False) if machines[at] != was]:
            if self._logbook.faults():
                self._replaced = replaced
                return self._logbook
            message = f"{numbered('host', replaced)} was replaced, so stage {self._case.stage} starts over"
            self._recovery.record([Finding("replaced_host", message, replaced[0])], self._case.key)
            self._logbook = stage.logbook(premises)
            self._timings, self._metrics = self._timings.slice(0, 0), {}
            self._record.start_clock()
        self._machines, self._attempt_number = [machines[at] for at in hosts], self._store.attempt
        return self._logbook

    def _enter(self, logbook: Logbook, got: Gathered, seconds: float) -> None:
        known = {replace(at, message="") for at in logbook.faults()}
        kept = logbook.enter(got.answers, got.tables["timings"], seconds)
        self._timings = pa.concat_tables([self._timings, kept])
        self._add_metrics(got.tables["metrics"])
        self._is_saved = False
        if new := [at for at in logbook.faults() if replace(at, message="") not in known]:
            self._save()  # At once, so that no crash can have it retried into a pass.
            for finding in new:
                self._say(f"{self._case.stage}, so far: {finding.headline}")
        when, share = self._told
        if time.monotonic() - when >= _TELL_SECONDS and abs(logbook.share_done - share) >= _TELL_SHARE:
            self._told = time.monotonic(), logbook.share_done
            self._say(f"{self._case.stage}: {logbook.progress()}")

    def _add_metrics(self, rows: pa.Table) -> None:
        for row in rows.to_pylist():
            self._metrics.setdefault(row["host"], Counter())[row["name"]] += row["value"]

    def _while_running(self) -> None:
        """The last spell is stored during the next, so the devices do not wait for a bucket."""
        self._store.check_claim()
        if not self._is_saved and self._pace.is_due:
            self._save()

    def _save(self) -> None:
        assert self._logbook
        with self._pace.saving():
            self._commit("pending", self._logbook.progress())

    def _commit(self, status: str, reason: str | None = None, more: Sequence[Finding] = ()) -> None:
        """A case with a finding has failed, unless it is still to be finished."""
        case, logbook, seconds = self._case, self._logbook, self._record.seconds
        if logbook is None:
            self._record.commit(status, reason)
            return
        account = logbook.account(self._timings)
        findings = [*map(self._dated, account.findings), *more]
        if status != "pending" and (account.findings or (more and status != "error")):
            status, reason = "failed", None
        shared = {"case_id": case.id, "stage": case.stage, "attempt": self._attempt_number}
        totals = (
            {"host": at, "name": name, "value": own[name]}
            for at, own in self._metrics.items()
            for name in own
        )
        tables = {
            "timings": self._timings,
            "checks": make_table("checks", account.checks, client=case.client, **shared),
            "metrics": make_table("metrics", totals, **shared),
        }
        saved = {"attempt": self._attempt_number, "machines": self._machines}
        saved |= {"wall_seconds": seconds, "logbook": logbook.saved()}
        got = Gathered(tables, account.ran, files={_LOGBOOK: json.dumps(saved).encode()})
        reason = reason or next((at.headline for at in findings), None)
        self._record.commit(status, reason, findings, got, self._attempt_number)
        self._is_saved = True

    def _dated(self, finding: Finding) -> Finding:
        if finding.host not in self._replaced:
            return finding
        return replace(finding, message=f"on a machine that has since been replaced, {finding.message}")

    def _restore(self) -> None:
        store, key = self._store, self._case.key
        if text := store.saved(layout.files_folder(*key), [_LOGBOOK]).get(_LOGBOOK):
            saved = json.loads(text)
            self._attempt_number, self._machines = saved["attempt"], saved["machines"]
            self._stored = saved["logbook"]
            self._record.start_clock(saved["wall_seconds"])
            self._timings = store.read("timings", [key])
            self._add_metrics(store.read("metrics", [key]))
