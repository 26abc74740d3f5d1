"""Decides what a failed gang costs, and whether another is started."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import tenacity

from xrt.config.schema import RetryConfig
from xrt.orchestrator.gangs import Gangs
from xrt.pod.errors import GangError, PodError
from xrt.pod.gang import Gang
from xrt.redaction import redacted
from xrt.results.layout import CaseKey, libtpu_folder
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.wording import plural

T = TypeVar("T")
_LONGEST_BACKOFF_SECONDS = 60
_OF_A_HOST = {"lost_host", "hung_host"}
# These would come again, and say nothing of the pod or of the next case.
_OF_THE_CASE = {"out_of_memory", "aborted"}
WRONG_RESULT = "corrupt_device"  # libtpu's checker ends a gang for one. It is never retried into a pass.


@dataclass
class _Tries:
    """Of one case, or of one start-up."""

    failures: int = 0
    has_lost_a_process: bool = False


class Recovery:
    def __init__(self, retry: RetryConfig, gangs: Gangs, store: RunStore, say: Callable[[str], None]) -> None:
        self._retry, self._gangs, self._store, self._say = retry, gangs, store, say
        self._lost = self._errors_in_a_row = 0

    def gang(self, *, joined: bool = True) -> Gang:
        """The gang that is up, or a new one. Raises PodError if none can be had."""
        try:
            return self._retried(lambda: self._gangs.up(joined=joined), None)
        except GangError:
            self._stop_if_too_many_were_lost()
            raise _gave_up(
                f"the hosts failed to start, and retry.failures is {self._retry.failures}"
            ) from None

    def run(self, key: CaseKey, work: Callable[[Gang], None], *, joined: bool) -> Sequence[Finding]:
        """Repeats `work` until the store holds the case. If it never does, returns the last verdict."""
        was_an_error = key in self._store.to_redo
        try:
            self._retried(lambda: None if key in self._store.cases else work(self.gang(joined=joined)), key)
        except GangError as error:
            # Errors that are being tried again come in rows too.
            self._errors_in_a_row += not (was_an_error or _is_the_cases(error))
            return error.findings
        self._errors_in_a_row = 0
        return []

    def stop_if_hopeless(self) -> None:
        self._stop_if_too_many_were_lost()
        if self._errors_in_a_row >= self._retry.errors_in_a_row:
            cases = plural(self._errors_in_a_row, "case")
            raise _gave_up(f"{cases} in a row ended in an error, the limit of retry.errors_in_a_row")

    def record(self, findings: Sequence[Finding], key: CaseKey | None) -> None:
        self._store.record(findings, key)
        for finding in findings:
            self._say(f"{finding.kind}: {finding.headline}")

    def _retried(self, work: Callable[[], T], key: CaseKey | None) -> T:
        tries = _Tries()

        def once() -> T:
            try:
                return work()
            except GangError as error:
                self.record(self._with_logs_kept(error), key)
                self._gangs.dismiss()
                raise

        def announce(state: tenacity.RetryCallState) -> None:
            lost = f"{self._lost} of {self._retry.lost_hosts} for lost hosts"
            failures = f"{tries.failures} of {self._retry.failures} for failures"
            self._say(f"Starting a new gang in {state.upcoming_sleep:g} s. Retries used: {lost}, {failures}")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, GangError) and self._charge(error, tries)
            ),
            wait=tenacity.wait_exponential(
                self._retry.backoff, max(self._retry.backoff, _LONGEST_BACKOFF_SECONDS)
            ),
            before_sleep=announce,
        )
        return retrying(once)

    def _with_logs_kept(self, error: GangError) -> Sequence[Finding]:
        folder = libtpu_folder(self._store.attempt)
        self._store.save(folder, {name: redacted(text).encode() for name, text in error.logs.items()})
        where = f"\nThe run keeps libtpu's warnings and errors in {folder}." * bool(error.logs)
        return [replace(finding, message=finding.message + where) for finding in error.findings]

    def _charge(self, error: GangError, tries: _Tries) -> bool:
        """Returns whether the budget that pays for it allows another try.

        One death looks the same whether the host or the case is at fault. A second points at the case.
        """
        is_first_death = not tries.has_lost_a_process and any(at.kind in _OF_A_HOST for at in error.findings)
        if error.lost_nodes or is_first_death:
            tries.has_lost_a_process |= not error.lost_nodes
            self._lost += 1
            return self._lost <= self._retry.lost_hosts
        tries.failures += 1
        if tries.failures <= self._retry.failures and not _is_the_cases(error):
            return True
        self._lost -= tries.has_lost_a_process  # So it was the case's doing after all.
        return False

    def _stop_if_too_many_were_lost(self) -> None:
        if self._lost > self._retry.lost_hosts:
            times = plural(self._lost, "time")
            raise _gave_up(f"a host was lost {times}, and retry.lost_hosts is {self._retry.lost_hosts}")


def _is_the_cases(error: GangError) -> bool:
    return any(finding.kind in (*_OF_THE_CASE, WRONG_RESULT) for finding in error.findings)


def status_after(verdict: Sequence[Finding]) -> str:
    """Of a case that no gang has finished."""
    return "failed" if any(finding.kind == WRONG_RESULT for finding in verdict) else "error"


def _gave_up(why: str) -> PodError:
    return PodError(Finding("gave_up", why))
