"""Keeps the hosts' pytest processes in step, and restarts them when they may be out of step."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from xrt.harness import suite
from xrt.harness.launching import GRACE_SECONDS, SCRATCH, Ending, Launch, Processes, Remains
from xrt.harness.scorecard import Outcome, Scorecard, failures_of, storable
from xrt.harness.suite.messages import (
    STACK_DUMP,
    AskDigests,
    AskWhere,
    Collected,
    Digests,
    EndSession,
    Failing,
    Finished,
    Leaving,
    RunTest,
    TearDown,
    Where,
)
from xrt.harness.user_code import UserError
from xrt.results.tables import Finding
from xrt.runtime import crashes
from xrt.runtime.startup import Backend
from xrt.stages.pytest.collection import differences
from xrt.stages.pytest.inbox import Inbox
from xrt.stages.pytest.judging import are_in_step, crash_text, judge, own_endings
from xrt.stages.pytest.waiting import WAITING_SECONDS, await_test
from xrt.wording import numbered

_FAILED, _USAGE_ERROR, _NO_TESTS = 1, 4, 5  # pytest's exit codes. A broken conftest.py is a usage error.


class SuiteSession:
    def __init__(self, processes: Processes, card: Scorecard, arguments: Sequence[str]) -> None:
        self._processes, self._card, self._arguments = processes, card, arguments
        self._hosts, limits = processes.hosts, processes.timeouts
        self._seconds, self._limit = min((limits.test, "timeouts.test"), (limits.case, "timeouts.case"))
        self._first: Collected | None = None
        self.is_open = self._has_failure = False
        self._inbox = Inbox(processes)
        self._uneven: str | None = None  # The last test that these processes did not all run.

    def open(self) -> Collected | None:
        """Starts pytest on every host. Returns None if no test can run, and records why on the card."""
        members, card = self._processes.memberships(), self._card
        words = {host: [SCRATCH, json.dumps(asdict(members[host])), *self._arguments] for host in members}
        self._processes.start({host: Launch(words[host], suite.__name__) for host in words})
        inbox = self._inbox = Inbox(self._processes)
        self._has_failure, self._uneven = False, None
        give_up = deadline = time.monotonic() + self._processes.timeouts.startup
        while (silent := inbox.without(Backend)) and time.monotonic() < give_up:
            inbox.listen(silent)
            # A file that one host could not import may hold a collective, in which the others wait.
            is_stranded = inbox.without(Collected) and _is_stopped_by_errors(inbox.of(Collected))
            if {*inbox.endings, *inbox.of(Leaving)} or is_stranded:
                give_up = min(give_up, time.monotonic() + GRACE_SECONDS)
            else:
                give_up = deadline
        if len(backends := inbox.of(Backend)) < len(self._hosts):
            self._explain_failed_start()
            return None
        self._processes.confirm(backends)
        self.is_open, collected = True, inbox.of(Collected)
        if self._first:
            if changes := differences(collected, self._first):
                card.obstacles += changes
        elif self._accept(collected):
            self._first = collected[self._hosts[0]]
        if card.obstacles or not self._first:
            self._stop()
        return self._first if self.is_open else None

    def run(self, test: str, following: str | None) -> None:
        inbox, began, self._card.under_way = self._inbox, time.monotonic(), test
        inbox.clear()
        inbox.listen(self._hosts, RunTest(test, following, self._seconds))
        is_late, held = await_test(inbox, began + self._seconds)
        finished, ended = _results(inbox)
        unfinished = [host for host in self._hosts if host not in finished and host not in ended]
        needs_new = bool(inbox.without(Finished) or inbox.endings) or not are_in_step(finished)
        seen = inbox.ask(unfinished, AskWhere(), Where, WAITING_SECONDS)
        silent = self._processes.stacks([host for host in unfinished if host not in seen])
        has_failed, suspect = any(at.state == "failed" for at in finished.values()), self._uneven
        self._has_failure |= has_failed
        if needs_new or (has_failed and suspect):
            # The verdict is settled, so their fixtures may now clean up.
            inbox.ask(held, TearDown(), Finished, WAITING_SECONDS)
            remains = self._stop()
            seen |= {at: Where(_dumped(remains[at]), False) for at in unfinished if at not in seen}
            seen |= {at: replace(seen[at], stack=seen[at].stack or silent[at].stack) for at in silent}
        elif len({at.state for at in finished.values()}) > 1:
            self._uneven = test
        for own in finished.values():
            self._card.modules |= own.modules
        limit = f"{self._seconds:g} s, the limit of {self._limit}" if is_late else None
        outcomes, findings = judge(test, finished, ended, seen, limit)
        if suspect:
            note = (
                f"\nOnly some hosts skipped {suspect}. "
                "If the other hosts ran a collective in that test, it may have caused this failure."
            )
            findings = [replace(at, message=at.message + note) for at in findings]
        self._card.enter(test, outcomes, findings)

    def close(self) -> None:
        """A plugin may fail a session whose tests have passed, as for too little coverage."""
        if not self.is_open:
            return
        inbox, give_up = self._inbox, time.monotonic() + self._seconds
        usual = (0, _NO_TESTS, _FAILED) if self._has_failure or self._card.findings else (0, _NO_TESTS)
        inbox.listen(self._hosts, EndSession())
        while (running := inbox.without(Ending)) and time.monotonic() < give_up:
            inbox.listen(running)
            if any(at.code not in usual for at in inbox.endings.values()):
                give_up = min(give_up, time.monotonic() + GRACE_SECONDS)
        bad = {host: at for host, at in inbox.endings.items() if at.code not in usual}
        texts = {host: crash_text(at) for host, at in (own_endings(bad) or bad).items()}
        texts = texts or dict.fromkeys(running, f"it had not ended after {self._seconds:g} s ({self._limit})")
        self._card.findings += failures_of("failed_test", "pytest", "ended badly", texts, len(self._hosts))
        self._stop()

    def _accept(self, collected: Mapping[int, Collected]) -> bool:
        card, first = self._card, collected[self._hosts[0]]
        modules = {path: digest for own in collected.values() for path, digest in own.modules.items()}
        if card.tests and not (modules.keys() <= card.modules.keys() and self._has_the_stored_modules()):
            card.clear()
        card.modules |= modules
        self._enter_files(collected)
        card.findings += (refusals := differences(collected))
        card.total = len({*first.tests, *card.tests})
        return not refusals and not _is_stopped_by_errors(collected)

    def _has_the_stored_modules(self) -> bool:
        stored, seconds = self._card.modules, self._processes.timeouts.startup
        found = self._inbox.ask(self._hosts, AskDigests(list(stored)), Digests, seconds).values()
        return all(any(own.of[path] == digest for own in found) for path, digest in stored.items())

    def _enter_files(self, collected: Mapping[int, Collected]) -> None:
        """Records the files that were skipped whole, or could not be imported."""
        for file in dict.fromkeys(file for own in collected.values() for file in own.files):
            own = {host: at.files[file] for host, at in collected.items() if file in at.files}
            outcomes = {host: Outcome(at.state, at.text and storable(at.text)) for host, at in own.items()}
            errors = {host: str(at.text) for host, at in outcomes.items() if at.state == "failed"}
            if file not in self._card.tests:
                found = failures_of("failed_test", file, "could not be collected", errors, len(self._hosts))
                self._card.enter(file, outcomes, found)

    def _explain_failed_start(self) -> None:
        hosts, endings, stuck = self._hosts, self._inbox.endings, self._inbox.without(Backend)
        collected = self._inbox.of(Collected)
        stacks = {} if endings else self._processes.stacks(stuck)
        remains = self._stop()
        for host, left in self._inbox.of(Leaving).items():
            log = crashes.before_peer_ended_it(remains[host].log.decode(errors="replace"))
            endings[host] = Ending(f"left pytest with status {left.code}", left.code, 0, log)
        if len(endings) == len(hosts) and {at.code for at in endings.values()} == {_USAGE_ERROR}:
            raise UserError(f"pytest stopped on every host:\n{crashes.last_lines(endings[hosts[0]].log)}")
        if len(collected) < len(hosts) and _has_errors(collected):
            self._enter_files(collected)
            return
        texts = {host: crash_text(at) for host, at in (own_endings(endings) or endings).items()}
        if texts:
            self._card.obstacles += failures_of("crashed_host", "pytest", "did not start", texts, len(hosts))
            return
        slow = [host for host in stuck if host not in collected] or stuck
        message = f"pytest had not started on {numbered('host', slow)} after timeouts.startup"
        seen = "".join(
            f"\nThe stack of host {host}:\n{stacks[host].stack}" for host in slow if stacks[host].stack
        )
        self._card.obstacles.append(Finding("timeout", message + seen, slow[0] if len(slow) == 1 else None))

    def _stop(self) -> dict[int, Remains]:
        remains, self.is_open = self._processes.stop(), False
        for host, own in remains.items():
            self._card.keep_log(host, own.log)
        return remains


def _has_errors(collected: Mapping[int, Collected]) -> bool:
    return any(at.state == "failed" for own in collected.values() for at in own.files.values())


def _is_stopped_by_errors(collected: Mapping[int, Collected]) -> bool:
    return _has_errors(collected) and not any(own.goes_past_errors for own in collected.values())


def _results(inbox: Inbox) -> tuple[dict[int, Finished], dict[int, Ending]]:
    """The hosts that finished, and those that died. A crash overrides a pass, but not a failure."""
    finished = {host: at.so_far for host, at in inbox.of(Failing).items()} | inbox.of(Finished)
    crashed = own_endings(inbox.endings)
    finished = {host: at for host, at in finished.items() if at.state == "failed" or host not in crashed}
    return finished, {host: at for host, at in inbox.endings.items() if host not in finished}


def _dumped(remains: Remains) -> str:
    frames = crashes.dumped_stack(remains.files.get(STACK_DUMP, b"").decode(errors="replace"))
    return crashes.written_stack(crashes.below_pytest(frames))
