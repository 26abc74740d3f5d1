"""Turns what the hosts found in a case into findings."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from xrt.analysis.checks import worst_first
from xrt.errors import InputError
from xrt.harness.agreement import CaseStopError, DivergenceError, Fingerprint, MistakeError, RefusalError
from xrt.harness.audit import AUDIT
from xrt.pod.blame import OUT_OF_MEMORY
from xrt.pod.rollcall import majority
from xrt.results.tables import Finding
from xrt.wording import numbered, plural

_DIFF_LINES, _SIDE_LINES = 20, 6
_LINE_CHARACTERS = 240
_VALUE_NAME = re.compile(r"%(\d+|\w+_\d+)\b")


def failed_checks(checks: pa.Table, outputs: Sequence[Mapping[str, Any]] = ()) -> list[Finding]:
    """A device gets no separate finding if a row of `outputs` already covers its failure."""
    failed = checks.filter(pc.invert(checks["passed"])).to_pylist()
    leaves = worst_first(row for row in outputs if row["passed"] is False)
    explained = {device for row in leaves for device in row["devices"]}
    hosts = dict(zip(checks["device"].to_pylist(), checks["host"].to_pylist(), strict=True))
    of_leaves = list(_failed_outputs(failed[0]["check"], leaves, hosts)) if leaves else []
    failed = [row for row in failed if row["device"] not in explained]
    # Every host compiles the same program, so a failed audit is no host's fault.
    audits = dict.fromkeys(row["detail"] for row in failed if row["check"] == AUDIT)
    return (
        of_leaves
        + [Finding("optimized_away", detail) for detail in audits]
        + [
            Finding(
                "wrong_result",
                f"{row['check']} is wrong on host {row['host']}, device {row['device']}: {row['detail']}",
                row["host"],
                row["device"],
            )
            for row in failed
            if row["check"] != AUDIT
        ]
    )


def _failed_outputs(
    check: str, leaves: Sequence[Mapping[str, Any]], hosts: Mapping[int, int]
) -> Iterator[Finding]:
    """Blames individual hosts only if at most half are wrong. Otherwise the program is at fault."""
    wrong = [row for row in leaves if row["share"] is not None]
    at_fault = sorted({hosts[device] for row in wrong for device in row["devices"]})
    are_few = 2 * len(at_fault) <= len(set(hosts.values())) or len(at_fault) == 1
    for host in at_fault if are_few else [None]:
        own = [row for row in wrong if host is None or host in map(hosts.get, row["devices"])]
        devices = sorted({at for row in own for at in row["devices"] if host in (None, hosts[at])})
        where = f"{numbered('host', at_fault if host is None else [host])}, {numbered('device', devices)}"
        where = "every device" if len(devices) == len(hosts) > 1 else where
        worst = own[0]
        looks = f" ({worst['symptom']})" if worst["symptom"] else ""
        message = f"{check} is wrong on {where}: {worst['leaf']}{looks}: {worst['detail']}{_others(own)}"
        if host is None and worst["sources"]:
            message += f". Look first at the {worst['sources'][0]}"
        yield Finding("wrong_result", message, host, devices[0] if len(devices) == 1 else None)
    if blind := [row for row in leaves if row["share"] is None]:
        headline, newline, rest = blind[0]["detail"].partition("\n")
        message = f"{blind[0]['leaf']} of {check} was not compared: {headline}{_others(blind)}{newline}{rest}"
        yield Finding("not_compared", message)


def _others(leaves: Sequence[object]) -> str:
    return f"; the same goes for {plural(len(leaves) - 1, 'more output')}" if len(leaves) > 1 else ""


def why_stopped(stage: str, stops: Mapping[int, CaseStopError], drivers: Fingerprint) -> list[Finding]:
    """Raises InputError if the user's code failed on every host."""
    first = next(iter(stops.values()), None)
    if isinstance(first, MistakeError):
        raise InputError(f"stages.{stage}: on the hosts, {first.message}")
    if isinstance(first, RefusalError):
        return [Finding("out_of_memory" if OUT_OF_MEMORY.search(first.message) else "refused", first.message)]
    seen = {host: stop.fingerprint for host, stop in stops.items() if isinstance(stop, DivergenceError)}
    return diverged(seen, drivers)


def diverged(seen: Mapping[int, Fingerprint], drivers: Fingerprint) -> list[Finding]:
    """Names the hosts outside the majority. The driver breaks a tie."""
    findings: list[Finding] = []
    for what in dict.fromkeys(what for fingerprint in seen.values() for what in fingerprint):
        camps = defaultdict(list)
        for host, fingerprint in seen.items():
            camps[fingerprint.get(what, "")].append(host)
        if len(camps) > 1:
            findings += _odd_ones(what, camps, drivers.get(what))
    return findings


def _odd_ones(what: str, camps: Mapping[str, Sequence[int]], drivers: str | None) -> Iterable[Finding]:
    usual, others = majority(camps, drivers)
    if usual is None:
        leaders = sorted(camps, key=lambda text: -len(camps[text]))
        first, second = (numbered("host", camps[text]) for text in leaders[:2])
        message = f"{first} and {second} differ in {what}, and no side has a majority"
        yield Finding("diverged", f"{message}\n{_diff(leaders[0], leaders[1], first, second)}")
        return
    for text, hosts in camps.items():
        for host in hosts if text != usual else ():
            diff = _diff(usual, text, others, f"host {host}")
            yield Finding("diverged", f"host {host} differs from {others} in {what}\n{diff}", host)


def _diff(usual: str, odd: str, usual_name: str, odd_name: str) -> str:
    # One extra op renumbers every later value, which would hide that op in the diff.
    unnumbered = [_VALUE_NAME.sub("%_", text) for text in (usual, odd)]
    before, after = (text.splitlines() for text in (unnumbered if len(set(unnumbered)) > 1 else (usual, odd)))
    whole = difflib.unified_diff(before, after, usual_name, odd_name, n=1, lineterm="")
    # Each side is truncated separately, so that a long side cannot crowd out the other.
    sides = (_first(list(side), _SIDE_LINES) for _, side in itertools.groupby(whole, lambda line: line[0]))
    return "\n".join(line[:_LINE_CHARACTERS] for line in _first([*itertools.chain(*sides)], _DIFF_LINES))


def _first(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"... and {len(lines) - most} more lines"]
