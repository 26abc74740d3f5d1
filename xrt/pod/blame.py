"""Decides which host caused a gang's failure. The first error often comes from a healthy host."""

import re
from collections.abc import Collection, Mapping

from xrt.pod import chips, slice_blame
from xrt.pod.evidence import Evidence, Failure
from xrt.pod.pulse import Pulse
from xrt.results.tables import Finding
from xrt.runtime import activity, crashes
from xrt.wording import numbered

OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|MemoryError\b|std::bad_alloc|Out of memory allocating")
_OF_THE_RUNTIME = re.compile(r"(Jax|Xla)RuntimeError(?!: RESOURCE_EXHAUSTED)|Unable to initialize backend")
_CRASH_FRAMES = 6


def blame(evidence: Evidence) -> list[Finding]:
    """Uses the most reliable evidence first. A death proves little: a lost peer kills healthy hosts too."""
    if corrupted := slice_blame.corrupted_chips(evidence):
        return corrupted
    if evidence.gone:
        lost = dict.fromkeys(evidence.gone, f"was lost {evidence.doing}: its Ray node died")
        return evidence.accuse("lost_host", lost)
    frozen = evidence.accuse("hung_host", {host: _froze(evidence, host) for host in evidence.frozen})
    lost_or_frozen, halted = _missed_a_health_check(evidence) or frozen, slice_blame.halted_chips(evidence)
    # Chips that wait for a lost host may halt too. On the lost host itself, the halt is more specific.
    if halted and {at.host for at in lost_or_frozen} <= {halted[0].host}:
        return halted
    if lost_or_frozen:
        return lost_or_frozen
    own = {host: why for host, why in evidence.failures.items() if why.traceback and not _is_a_peers(why)}
    if evidence.failures and (failed := slice_blame.failed_slice(evidence)):
        # After the slice fails, JAX may raise unrecognised errors on healthy hosts.
        own = {host: why for host, why in own.items() if not _OF_THE_RUNTIME.search(why.summary)}
        return _deaths(evidence, _odd_deaths(evidence)) or (_crashes(evidence, own) if own else [failed])
    if evidence.ended:
        return (
            _programs_fault(evidence) or _deaths(evidence, _likely_deaths(evidence)) or _none_first(evidence)
        )
    return _crashes(evidence, own) if own else _hang(evidence)


def _missed_a_health_check(evidence: Evidence) -> list[Finding]:
    missing = slice_blame.missing_worker(evidence)
    if missing is None or missing[0] in evidence.frozen:
        return []
    host, quote = missing
    # Unless the session failed, the worker may have recovered, so another host's own failure comes first.
    if not evidence.libtpu.failure and any(
        _is_own_trouble(evidence, at) for at in evidence.failures if at != host
    ):
        return []
    kind = "out_of_memory" if host in evidence.ended and _lacked_memory(evidence, host) else "lost_host"
    words = _last_words(evidence.logs.get(host, ""))
    return evidence.accuse(
        kind, {host: f"was lost {evidence.doing}: it missed a health check\n{quote}{words}"}
    )


def _is_own_trouble(evidence: Evidence, host: int) -> bool:
    why = evidence.failures[host]
    if why.traceback:
        return not (_is_a_peers(why) or _OF_THE_RUNTIME.search(why.summary))
    words = evidence.logs.get(host, "") + evidence.libtpu.text_of(host)
    is_alone = len(evidence.ended) == 1 and host in _suspects(evidence) and not crashes.abort_message(words)
    return is_alone or _lacked_memory(evidence, host)


def _stack(evidence: Evidence, host: int, lead: str = "Its stack") -> str:
    pulse = evidence.pulses.get(host)
    return f"\n{lead}:\n{pulse.stack}" if pulse and pulse.stack else ""


def _froze(evidence: Evidence, host: int) -> str:
    sight = evidence.frozen[host]
    if sight is None:
        how = "nothing on its node answers"
    elif sight.is_stopped:
        how = "its process is stopped"
    else:
        how = f"its process is {'busy' if sight.is_busy else 'idle'}, and does not answer"
    stack = (
        f"\nIts stack:\n{sight.stack}"
        if sight and sight.stack
        else _stack(evidence, host, "Its stack at its last heartbeat")
    )
    return f"froze {evidence.doing}: {how}{stack}"


def _is_a_peers(failure: Failure) -> bool:
    return bool(crashes.PEER_TROUBLE.search(failure.summary))


def _suspects(evidence: Evidence) -> dict[int, str]:
    """The logs of the dead hosts, except those that were terminated because of a lost peer."""
    logs = {host: evidence.logs.get(host, "") for host in sorted(evidence.ended)}
    return {
        host: log
        for host, log in logs.items()
        if not (
            crashes.was_ended_for_a_peer(log) or crashes.was_ended_for_a_peer(evidence.libtpu.text_of(host))
        )
    }


def _odd_deaths(evidence: Evidence) -> list[int]:
    """In a failed slice: hosts that ran out of memory, or the only one not terminated for a lost peer."""
    suspects = list(_suspects(evidence))
    is_alone = len(suspects) == 1 and evidence.ended.keys() == set(evidence.called)
    doubtful = {*evidence.libtpu.reporters, *evidence.unread}
    is_sure = is_alone and not evidence.libtpu.misses and suspects[0] not in doubtful
    return [host for host in suspects if is_sure or _lacked_memory(evidence, host)]


def _likely_deaths(evidence: Evidence) -> list[int]:
    """Prefers the only host that logged no cause: a killed host logs none, and libtpu's victims do."""
    suspects = _suspects(evidence)
    short = [host for host in suspects if _lacked_memory(evidence, host)]
    wordless = [
        host
        for host, log in suspects.items()
        if host not in evidence.unread and not crashes.crash_cause(log + evidence.libtpu.text_of(host))
    ]
    if len(wordless) == 1 and not short:
        return wordless
    return short if len(suspects) > 1 and (evidence.is_tpu or evidence.libtpu.quotes) else list(suspects)


def _last_words(log: str, whose: str = "its log") -> str:
    stack, lines = crashes.written_stack(crashes.dumped_stack(log)[-_CRASH_FRAMES:]), crashes.last_lines(log)
    return f"\nThe end of {whose}:\n{lines}" * bool(lines) + f"\nIts stack at the crash:\n{stack}" * bool(
        stack
    )


def _lacked_memory(evidence: Evidence, host: int) -> bool:
    lines = crashes.last_lines(log := evidence.logs.get(host, "")).splitlines()[-3:]
    return any(
        map(OUT_OF_MEMORY.search, [evidence.ended[host].summary, crashes.crash_cause(log) or "", *lines])
    )


def _programs_fault(evidence: Evidence) -> list[Finding]:
    """No host is to blame for an abort in the compiler, or for a crash of all of them at one point."""
    logs, doing = _suspects(evidence), evidence.doing
    if not logs or any(_lacked_memory(evidence, host) for host in logs):
        return []
    for host, log in logs.items():
        if (abort := crashes.abort_message(log)) and crashes.is_compiling(log):
            words = _last_words(log, f"the log of host {host}")
            return [Finding("aborted", f"the compiler aborted {doing}: {abort}{words}")]
    # A job's folder may differ by host.
    points = {str([frame[1:] for frame in crashes.dumped_stack(log)]) for log in logs.values()}
    if logs.keys() != set(evidence.called) or len(points) > 1:
        return []
    first, causes = min(logs), [crashes.crash_cause(log) for log in logs.values()]
    words = _last_words(logs[first], f"the log of host {first}")
    if all(causes):
        return [Finding("aborted", f"every host crashed at the same point {doing}: {causes[0]}{words}")]
    if len(logs) > 1 and not any(causes):
        return [Finding("crashed_gang", f"every host died {doing}: {evidence.ended[first].summary}{words}")]
    return []


def _none_first(evidence: Evidence) -> list[Finding]:
    """The first to die is as likely a victim as any."""
    dead = sorted(evidence.ended)
    message = f"{numbered('host', dead)} died {evidence.doing}, and no log shows why, so no host is blamed"
    words = _last_words(evidence.logs.get(dead[0], ""), f"the log of host {dead[0]}")
    return [Finding("crashed_gang", message + words)]


def _deaths(evidence: Evidence, hosts: Collection[int]) -> list[Finding]:
    findings = []
    for host in hosts:
        log = evidence.logs.get(host, "")
        why = crashes.crash_cause(log) or evidence.ended[host].summary
        kind = "out_of_memory" if _lacked_memory(evidence, host) else "lost_host"
        words = "\nIts logs could not be read." if host in evidence.unread else _last_words(log)
        findings += evidence.accuse(kind, {host: f"died {evidence.doing}: {why}{words}"})
    return findings


def _crashes(evidence: Evidence, own: Mapping[int, Failure]) -> list[Finding]:
    def kind(why: Failure, otherwise: str) -> str:
        if chips.TAKEN.search(why.summary) and "TPU" in why.summary.upper():
            return "tpu_held"
        return "out_of_memory" if OUT_OF_MEMORY.search(why.summary) else otherwise

    def told(why: Failure) -> str:
        return f"failed {evidence.doing}: {why.summary}\n{why.traceback}"

    first = next(iter(own.values()))
    if 1 < len(own) == len(evidence.called) and len({why.summary for why in own.values()}) == 1:
        return [Finding(kind(first, "crashed_gang"), f"every host {told(first)}")]
    return [
        finding
        for host, why in sorted(own.items())
        for finding in evidence.accuse(kind(why, "crashed_host"), {host: told(why)})
    ]


def _hang(evidence: Evidence) -> list[Finding]:
    """Every host is alive, and any exception was caused by an unreachable peer."""
    alarm, doing, unfinished = evidence.alarm, evidence.doing, sorted(evidence.unfinished)
    if alarm is None:
        host, why = next(iter(evidence.failures.items()))
        message = f"the hosts could not reach each other {doing}, though all are alive, so no host is blamed"
        return [Finding("hung_gang", f"{message}. Host {host} raised {why.summary}\n{why.traceback}")]
    if not alarm.is_stuck:
        return [Finding("timeout", f"the hosts were still making progress {doing} {alarm.words}")]
    stragglers = sorted(alarm.compilers) or [host for host in unfinished if _is_straggler(evidence, host)]
    if len(stragglers) == len(evidence.called):
        what = "still compiling" if alarm.compilers else "busy outside any collective or barrier"
        message = f"every host was {what} {doing} ({alarm.words}), so no host is blamed"
        return [
            Finding(
                "timeout", message + _stack(evidence, stragglers[0], f"The stack of host {stragglers[0]}")
            )
        ]
    if stragglers:
        reasons = {
            at: f"{_missed(evidence, at, stragglers)} {doing} ({alarm.words}){_stack(evidence, at)}"
            for at in stragglers
        }
        return evidence.accuse("hung_host", reasons)
    if not unfinished:
        return [Finding("timeout", f"the hosts finished too late {doing} ({alarm.words})")]
    inside = [host for host in unfinished if evidence.pulses[host].activity == activity.COLLECTIVE]
    stuck = inside or unfinished
    who = "none" if len(stuck) == len(evidence.called) else f"{numbered('host', stuck)} never"
    message = (
        f"every host entered {'a collective' if inside else 'a barrier'} {doing} and {who} left "
        f"({alarm.words}). A dead link can cause this, so no host is blamed"
    )
    return [Finding("hung_gang", message + _stack(evidence, stuck[0], f"The stack of host {stuck[0]}"))]


def _is_straggler(evidence: Evidence, host: int) -> bool:
    """Whether the host keeps the others waiting: it is busy elsewhere, or it has skipped a collective."""
    own = evidence.pulses.get(host)
    if own is None or own.activity in (activity.WORKING, activity.COMPILING):
        return True
    return own.activity == activity.BARRIER and _is_behind(evidence, own)


def _is_behind(evidence: Evidence, own: Pulse) -> bool:
    return any(
        count > own.launches[processes]
        for other in evidence.pulses.values()
        for processes, count in other.launches.items()
        if processes in own.launches and other.activity == activity.COLLECTIVE
    )


def _missed(evidence: Evidence, host: int, stragglers: Collection[int]) -> str:
    assert evidence.alarm
    if host in evidence.alarm.compilers:
        return "was still compiling"
    others = sorted(at for at in evidence.unfinished if at not in stragglers and at in evidence.pulses)
    if not others:
        return "never finished the work that the other hosts finished"
    is_collective = any(evidence.pulses[at].activity == activity.COLLECTIVE for at in others)
    where = "the collective" if is_collective else "the barrier"
    return f"never entered {where} that blocked {numbered('host', others)}"
