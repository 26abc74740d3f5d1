"""Judges repeated measurements against their peers, the floors, a baseline and published figures."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from xrt.analysis import outliers
from xrt.analysis.attribution import Shortfall, attribute
from xrt.analysis.published import Published
from xrt.analysis.readings import Like, Readings, Unit
from xrt.results.tables import Finding

Samples = Mapping[Unit, np.ndarray]
Slow = Mapping[Unit, float]  # Each slow unit, with the seconds that it was compared with.


@dataclass(frozen=True)
class Standard:
    tolerance: float
    floors: Mapping[str, float] = field(default_factory=dict)
    baseline: Readings | None = None
    published: Published | None = None
    published_share: float = 0  # The fraction of a published rate that must be reached.


@dataclass(frozen=True)
class Judgement:
    suspects: list[Finding]  # What was slow in every measurement.
    notes: list[Finding]  # What could not be compared.
    # The comparisons that were made: "peers", "baseline", "published", and the floors' names.
    yardsticks: frozenset[str]
    has_readings: bool  # False if the stage has no timings that acceptance judges.


def judge(measurements: Sequence[Readings], standard: Standard) -> Judgement:
    suspects: list[Finding] = []
    notes: list[Finding] = []
    used: set[str] = set()
    for like in dict.fromkeys(like for readings in measurements for like in readings):
        repeats = [readings[like] for readings in measurements if like in readings]
        has_peers = True
        found: dict[str, Sequence[Slow]] = {}
        if like.hosts is None:
            comparisons = [outliers.compare(samples, standard.tolerance) for samples in repeats]
            found["the median"] = [each.slow for each in comparisons]
            has_peers = comparisons[0].has_judged_hosts
            used |= {"peers"} if has_peers else set()
            notes += [] if has_peers else [_too_few(like, comparisons[0].has_judged)]
        if names := standard.floors.keys() & {like.stage, like.op, like.fabric}:
            used |= set(map(str, names))
            longest = like.amount / max(standard.floors[str(name)] for name in names)
            found["the floor"] = [
                _beyond(samples, longest, longest, like.hosts is not None) for samples in repeats
            ]
        if standard.baseline is not None and like in standard.baseline:
            used.add("baseline")
            due = _pod_median(standard.baseline[like])
            # Peers reveal one slow unit better, so with peers the baseline judges only the pod's median.
            found["the baseline"] = [
                _beyond(samples, due, due / (1 - standard.tolerance), has_peers) for samples in repeats
            ]
        elif standard.baseline is not None:
            notes.append(Finding("no_baseline", f"the baseline has no case like {like.op} ({like})"))
        if due_by_others := _published_seconds(like, standard):
            used.add("published")
            found["the published figure"] = [
                _beyond(samples, due_by_others, due_by_others / standard.published_share, has_peers)
                for samples in repeats
            ]
        suspects += _confirmed(like, repeats, found)
    return Judgement(suspects, list(dict.fromkeys(notes)), frozenset(used), any(measurements))


def _published_seconds(like: Like, standard: Standard) -> float | None:
    if not (standard.published and standard.published_share):
        return None
    if not (figure := standard.published.figure(like.kind, json.loads(like.params), like.op, "host")):
        return None
    seconds = like.amount * (like.bus_factor or 1) / figure.rate
    return seconds if figure.is_fair_by_hosts_clock(seconds) else None


def _confirmed(
    like: Like, repeats: Sequence[Samples], found: Mapping[str, Sequence[Slow]]
) -> Iterator[Finding]:
    """Reports each slow host, device or link once, even if several comparisons find it."""
    named = set()
    for yardstick, slow in found.items():
        always: Collection[Unit] = [unit for unit in slow[0] if all(unit in each for each in slow)]
        seconds = {
            unit: (median(float(np.median(at[unit])) for at in repeats), median(each[unit] for each in slow))
            for unit in always
        }
        for finding in attribute(Shortfall(like, yardstick, seconds, len(repeats)), repeats[0].keys()):
            if (culprit := (finding.host, finding.device, finding.peer)) not in named:
                named.add(culprit)
                yield finding


def _pod_median(samples: Samples) -> float:
    return median(float(np.median(own)) for own in samples.values())


def _beyond(samples: Samples, due: float, longest: float, as_a_whole: bool) -> Slow:
    if as_a_whole:
        return dict.fromkeys(samples, due) if _pod_median(samples) > longest else {}
    return {unit: due for unit, own in samples.items() if np.median(own) > longest}


def _too_few(like: Like, has_judged_devices: bool) -> Finding:
    rest = "devices were compared only with each other" if has_judged_devices else "nothing was compared"
    return Finding(
        "too_few_peers",
        f"too few peers to judge a host ({like}): that needs {outliers.FEWEST_HOSTS} hosts, so {rest}",
    )
