"""Decides which hosts failed one test, and which were only their victims."""

import re
from collections.abc import Mapping

from xrt.harness.launching import Ending
from xrt.harness.scorecard import Outcome, failures_of, storable, victim_of
from xrt.harness.suite.messages import Finished, Where
from xrt.results.tables import Finding
from xrt.runtime import crashes
from xrt.wording import numbered


def are_in_step(finished: Mapping[int, Finished]) -> bool:
    """A host that failed where another did not may have left out a collective that the other has begun."""
    failed = [at for at in finished.values() if at.state == "failed"]
    is_alike = len(failed) == len(finished) and len({at.place for at in failed}) == 1
    return not failed or (is_alike and all(at.is_settled and not _is_a_peers(at) for at in failed))


def own_endings(endings: Mapping[int, Ending]) -> dict[int, Ending]:
    return {host: at for host, at in endings.items() if not at.was_for_a_peer}


def crash_text(ending: Ending) -> str:
    cause = crashes.crash_cause(ending.log) or _stated_error(ending.log)
    lines = crashes.last_lines(ending.log)
    stack = crashes.written_stack(crashes.below_pytest(crashes.dumped_stack(ending.log)))
    text = f"its process {ending.how}" + f": {cause}" * bool(cause) + f"\nIt was at:\n{stack}" * bool(stack)
    return text + f"\nThe end of its log:\n{lines}" * bool(lines)


def judge(
    test: str,
    finished: Mapping[int, Finished],
    ended: Mapping[int, Ending],
    running: Mapping[int, Where],
    limit: str | None,
) -> tuple[dict[int, Outcome], list[Finding]]:
    """`limit` describes the timeout, if the test exceeded it."""
    hosts = len(finished) + len(ended) + len(running)
    outcomes = {
        host: Outcome(at.state, at.text and storable(at.text), at.seconds) for host, at in finished.items()
    }
    failed = {host: str(at.text) for host, at in finished.items() if at.state == "failed"}
    crashed = {host: crash_text(ending) for host, ending in ended.items()}
    own_failed = {host: failed[host] for host in failed if not _is_a_peers(finished[host])}
    own_crashed = {host: crashed[host] for host in own_endings(ended)}
    hung = {} if own_failed or own_crashed else _hung(finished, running, limit, bool(failed or crashed))
    if not (own_failed or own_crashed or hung):  # Each says that it lost the others.
        own_failed, own_crashed = failed, crashed
    findings = [
        *failures_of("crashed_host", test, "crashed", _storable(own_crashed), hosts),
        *failures_of("failed_test", test, "failed", _storable(own_failed), hosts),
        *_hang_findings(test, hung, running, hosts),
    ]
    culprits = own_crashed | own_failed | hung
    for host in (*failed, *crashed, *running, *hung):
        if host in culprits:
            seconds = finished[host].seconds if host in finished else None
            outcomes[host] = Outcome("failed", storable(culprits[host]), seconds)
        elif host in running:
            doing = (
                "it was left waiting" if running[host].is_waiting else "it was still running, and was stopped"
            )
            outcomes[host] = victim_of(list(culprits), storable(doing + _stack(running[host])))
        else:
            outcomes[host] = victim_of(list(culprits), storable((failed | crashed)[host]))
    return outcomes, findings


def _stated_error(log: str) -> str | None:
    """The error that pytest prints for a conftest.py that it could not import."""
    return next(reversed(re.findall(r"^E   (\S.*)", log, re.MULTILINE)), None)


def _stack(where: Where) -> str:
    return f"\nIts stack:\n{where.stack}" if where.stack else "\nIts process does not answer."


def _is_a_peers(finished: Finished) -> bool:
    return bool(crashes.PEER_TROUBLE.search(str(finished.text).partition("\n")[0]))


def _storable(texts: Mapping[int, str]) -> dict[int, str]:
    return {host: storable(text) for host, text in texts.items()}


def _hung(
    finished: Mapping[int, Finished], running: Mapping[int, Where], limit: str | None, is_missed: bool
) -> dict[int, str]:
    """The hosts busy outside JAX; else those that skipped the call in which the rest wait; else all."""
    after = f"it had not finished after {limit}" if limit else "the other hosts lost their connection to it"
    if own := {host: after + _stack(seen) for host, seen in running.items() if not seen.is_waiting}:
        return own
    if running and finished and not is_missed:
        held = f"the JAX call that blocked {numbered('host', list(running))} for {limit}"
        return {host: f"it {at.state} the test, and never entered {held}" for host, at in finished.items()}
    return (
        {}
        if is_missed
        else {host: f"it was waiting in JAX after {limit}{_stack(at)}" for host, at in running.items()}
    )


def _hang_findings(
    test: str, hung: Mapping[int, str], running: Mapping[int, Where], hosts: int
) -> list[Finding]:
    """Each has every host's stack."""
    alike: dict[str, list[int]] = {}
    for host, seen in running.items():
        alike.setdefault(seen.stack or "  It does not answer.", []).append(host)
    stacks = "".join(f"\nThe stack of {numbered('host', own)}:\n{stack}" for stack, own in alike.items())
    texts = {host: storable(text.partition("\n")[0] + stacks) for host, text in hung.items()}
    return failures_of("hung_gang" if len(hung) == hosts > 1 else "hung_host", test, "hung", texts, hosts)
