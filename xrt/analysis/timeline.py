"""When things happened, all on the driver's clock."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xrt.analysis.checks import digest_checks
from xrt.analysis.digest import Series, SpooledSeries
from xrt.errors import InputError
from xrt.results.layout import CaseKey
from xrt.results.locations import child
from xrt.results.run import Run


class Incident(NamedTuple):
    time: float
    host: int | None
    kind: str
    message: str


class HostSpans(NamedTuple):
    """When each host ran one case. The arrays have an entry for each host that took part."""

    key: CaseKey
    hosts: np.ndarray
    began: np.ndarray
    ended: np.ndarray


class Clocks:
    def __init__(self, run: Run) -> None:
        hosts, self._where = run.hosts, child(run.out, "hosts")
        attempts, numbers = hosts["attempt"].to_numpy(), hosts["host"].to_numpy()
        offsets = hosts["clock_offset_seconds"].to_numpy()
        self._are_known = ~np.isnan(offsets)  # An older xrt stored none.
        self._error_seconds = float(np.nan_to_num(hosts["clock_error_seconds"].to_numpy()).max(initial=0))
        # An extra row and column of NaN catch any attempt or host that the table lacks.
        self._offsets = np.full((attempts.max(initial=0) + 2, numbers.max(initial=0) + 2), np.nan)
        self._offsets[attempts, numbers] = np.nan_to_num(offsets)

    def corrected(self, times: np.ndarray, attempts: np.ndarray | int, hosts: np.ndarray) -> np.ndarray:
        rows, columns = self._offsets.shape
        offsets = self._offsets[np.minimum(attempts, rows - 1), np.minimum(hosts, columns - 1)]
        if (missing := np.isnan(offsets)).any():
            raise InputError(f"{self._where} lacks host {hosts[missing][0]}, so the run is damaged")
        return np.asarray(times - offsets)

    def __str__(self) -> str:
        if not self._are_known.any():
            return "This run holds no clock offsets, so each host is shown by its own clock."
        said = f"Host clocks are corrected to the driver's, to within {self._error_seconds * 1e3:.1f} ms"
        return said + ("." if self._are_known.all() else ", except in attempts that stored no offsets.")


def driver_spans(run: Run) -> list[dict[str, Any]]:
    return [event for event in run.events.to_pylist() if event["seconds"] is not None]


def host_spans(run: Run, series: Iterable[Series | SpooledSeries]) -> Iterator[HostSpans]:
    """From a host's first sample of a case to its last. A case with no samples gets the driver's span."""
    clocks, timed = Clocks(run), set()
    cases = {(case["stage"], case["case_id"]): case for case in run.cases.to_pylist()}
    for key, of_case in itertools.groupby(series, lambda at: at.key):
        units = pa.concat_tables(at.units.select(["host", "began", "ended"]) for at in of_case)
        own = units.group_by("host", use_threads=False).aggregate([("began", "min"), ("ended", "max")])
        hosts = own["host"].to_numpy()
        times = (
            clocks.corrected(own[at].to_numpy(), cases[key]["attempt"], hosts)
            for at in ("began_min", "ended_max")
        )
        timed.add(key)
        yield HostSpans(key, hosts, *times)
    checked, everyone = digest_checks(run).cases, run.hosts["host"].unique().to_numpy()
    for span in driver_spans(run):
        if (key := (span["stage"], span["case_id"])) in checked and key not in timed:
            # A host can take part in a case and have no row in `checks`.
            hosts = everyone if cases[key]["hosts"] == len(everyone) else np.array(checked[key].hosts)
            ends = span["time"], span["time"] + span["seconds"]
            yield HostSpans(key, hosts, *(np.full(len(hosts), end) for end in ends))


def incidents(run: Run) -> list[Incident]:
    """The recorded incidents, and other findings placed at the end of their case."""
    findings = defaultdict(list)
    for at in run.findings.to_pylist():
        findings[at["kind"], at["host"], at["attempt"], at["stage"], at["case_id"]].append(at["message"])
    found, ends = [], {}
    for at in run.events.to_pylist():
        if at["seconds"] is None:
            said = findings[at["name"], at["host"], at["attempt"], at["stage"], at["case_id"]]
            found.append(Incident(at["time"], at["host"], at["name"], said.pop(0) if said else ""))
        elif at["case_id"]:
            ends[at["stage"], at["case_id"]] = at["time"] + at["seconds"]
    for (kind, host, _, stage, case_id), said in findings.items():
        if said and (stage, case_id) in ends:
            found.append(Incident(ends[stage, case_id], host, kind, said[0]))
    return sorted(found, key=lambda incident: incident.time)
