"""A run in Chrome's trace format, which Perfetto opens: a process for the driver, and one for each host."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xrt.analysis.digest import each_series
from xrt.analysis.timeline import Clocks, driver_spans, host_spans, incidents
from xrt.report.stage_tables import case_names
from xrt.report.summary import described_cases
from xrt.results.layout import CaseKey
from xrt.results.run import Run

Event = dict[str, Any]
# About 100 MB of JSON, all of which a browser must hold.
MOST_SAMPLES = 500_000
_DRIVER = 1
_SAMPLE = ["stage", "case_id", "op", "clock", "host", "device", "peer", "iteration", "bytes", "repeats"]


def perfetto(run: Run, say: Callable[[str], None]) -> bytes:
    trace = _Trace(run)
    events = [*trace.spans(), *trace.incidents()]
    samples = sum(part.rows for batch in run._batches("timings") for part in batch.parts)
    if samples > MOST_SAMPLES:
        say(f"The export leaves out all {samples:,} samples, which exceed the limit of {MOST_SAMPLES:,}.")
    lines = list(map(json.dumps, events))
    lines += map(json.dumps, trace.samples() if samples <= MOST_SAMPLES else ())
    lines += map(json.dumps, trace.track_names())
    say(str(trace.clocks))
    about = {"run": run.out, "platform": run.platform, "unix_seconds_at_zero": trace.origin}
    joined = ",\n".join(lines)
    return f'{{"otherData": {json.dumps(about)},\n"traceEvents": [\n{joined}\n]}}\n'.encode()


class _Trace:
    def __init__(self, run: Run) -> None:
        self._run, self.clocks = run, Clocks(run)
        self._names = {
            key: f"{key[0]} {name}".strip() for key, name in case_names(described_cases(run)).items()
        }
        self._of_driver, self._incidents = driver_spans(run), incidents(run)
        self._of_hosts = list(host_spans(run, each_series(run)))
        times = [span["time"] for span in self._of_driver] + [at.time for at in self._incidents]
        self.origin: float = min([*times, *(float(at.began.min()) for at in self._of_hosts)], default=0)
        self._threads: dict[tuple[int, str], int] = {}

    def spans(self) -> Iterator[Event]:
        for span in self._of_driver:
            name = self._names.get((span["stage"], span["case_id"]), span["name"])
            about = {"attempt": span["attempt"]}
            yield self._slice(None, "run", name, span["time"], span["seconds"]) | {"args": about}
        for own in self._of_hosts:
            for host, began, ended in zip(*(at.tolist() for at in own[1:]), strict=True):
                yield self._slice(host, "cases", self._names[own.key], began, ended - began)

    def incidents(self) -> Iterator[Event]:
        for at in self._incidents:
            mark = self._at(at.host, "incidents", at.kind, at.time)
            yield mark | {"ph": "i", "s": "t", "args": {"message": at.message}}

    def samples(self) -> Iterator[Event]:
        for batch in self._run._batches("timings"):
            rows = batch.select([*_SAMPLE, "start", "seconds", "attempt"])
            starts = self.clocks.corrected(*(rows[name].to_numpy() for name in ("start", "attempt", "host")))
            lengths = rows["seconds"].to_numpy() * np.fmax(rows["repeats"].to_numpy(), 1)
            for row, start, seconds in zip(
                rows.select(_SAMPLE).to_pylist(), starts.tolist(), lengths.tolist(), strict=True
            ):
                key: CaseKey = row.pop("stage"), row.pop("case_id")
                # Slices of one track may not overlap, and a device can be in two ops at once.
                op, clock = row.pop("op"), " (device clock)" if row.pop("clock") == "device" else ""
                event = self._slice(
                    row.pop("host"), f"device {row.pop('device')} {op}{clock}", op, start, seconds
                )
                about = {name: value for name, value in row.items() if value is not None}
                yield event | {"args": {"case": self._names[key], **about}}

    def track_names(self) -> Iterator[Event]:
        machines: dict[int, dict[str, None]] = {}
        for row in self._run.hosts.to_pylist():
            machines.setdefault(row["host"], {})[row["hostname"]] = None
        processes = {_process(host): f"host {host} ({', '.join(names)})" for host, names in machines.items()}
        for pid in sorted({pid for pid, _ in self._threads} | processes.keys()):
            name = processes.get(pid, "driver" if pid == _DRIVER else f"host {pid - _process(0)}")
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        for (pid, name), tid in self._threads.items():
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}

    def _slice(self, host: int | None, track: str, name: str, time: float, seconds: float) -> Event:
        return self._at(host, track, name, time) | {"ph": "X", "dur": round(seconds * 1e6, 3)}

    def _at(self, host: int | None, track: str, name: str, time: float) -> Event:
        pid = _DRIVER if host is None else _process(host)
        # Thread ids start high, because Perfetto treats a tid that equals a pid as a main thread.
        tid = self._threads.setdefault((pid, track), 10**6 + len(self._threads))
        return {"name": name, "pid": pid, "tid": tid, "ts": round((time - self.origin) * 1e6, 3)}


def _process(host: int) -> int:
    return _DRIVER + 1 + host
