"""Reduces a run's samples, in one pass, to the statistics that the summary and the page show."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xrt.analysis.grouping import Groups
from xrt.analysis.spool import Spool
from xrt.results import fabrics
from xrt.results.parts import Batch
from xrt.results.run import Run

Row = dict[str, Any]
_SERIES = ["stage", "case_id", "op", "clock", "fabric", "hops"]
_ENDS = ["host", "device", "peer_host", "peer"]
_AMOUNTS = ("bytes", "work", "ideal_seconds", "bus_factor")
_FACTS = ("group_size", "work_unit", "collective")
_SPOOLED = [*_ENDS, "bytes", "median_seconds", "began", "ended"]
_THREADS = 2
_MANY_UNITS = 2**14
_QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "max": 1}


@dataclass(frozen=True)
class SeriesSummary:
    """A series is the samples of one op in one case, on one clock and one kind of path."""

    key: tuple[str, str]  # The stage and id of its case.
    summary: Row  # Over all devices.


@dataclass(frozen=True)
class Series(SeriesSummary):
    # A row for each device or pair: its ends, amounts, quantiles, and when its samples `began` and `ended`.
    units: pa.Table


@dataclass(frozen=True)
class SpooledSeries(SeriesSummary):
    has_peers: bool
    load: Callable[[], pa.Table]

    @property
    def units(self) -> pa.Table:
        """Read from the spool on every use. It has only the columns that the page draws."""
        return self.load()


_DIGESTS: "weakref.WeakKeyDictionary[Run, list[SeriesSummary]]" = weakref.WeakKeyDictionary()


def digest(run: Run) -> list[SeriesSummary]:
    """Cached for each run, because both the page and the summary need it when a run ends."""
    if run not in _DIGESTS:
        deque(each_series(run), maxlen=0)
    return _DIGESTS[run]


def each_series(run: Run) -> Iterator[Series]:
    """Yields the series of one case together. A complete pass also fills the cache of `digest`."""
    summaries = []
    for series in _computed(run):
        summaries.append(SeriesSummary(series.key, series.summary))
        yield series
    _DIGESTS[run] = summaries


def spooled_series(run: Run, spool: Spool) -> list[SpooledSeries]:
    return [
        SpooledSeries(
            at.key, at.summary, not at.units["peer"].null_count, spool.put(at.units.select(_SPOOLED))
        )
        for at in each_series(run)
    ]


def _computed(run: Run) -> Iterator[Series]:
    """Reads only as far ahead as keeps the threads busy."""
    pending = deque[Future[list[Series]]]()
    with ThreadPoolExecutor(_THREADS) as threads:
        for batch in run._batches("timings"):
            pending.append(threads.submit(_of_batch, batch))
            if len(pending) > _THREADS:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _of_batch(batch: Batch) -> list[Series]:
    found = series_of(batch)
    if sum(len(series.units) for series in found) > _MANY_UNITS:
        # Otherwise each thread keeps its largest batch's memory. After every batch, this costs 10% in time.
        pa.default_memory_pool().release_unused()
    return found


def series_of(timings: Batch | pa.Table) -> list[Series]:
    whole, seconds = Groups(timings.select(_SERIES), _SERIES), _numbers(timings, "seconds")
    quartiles = whole.quantiles(seconds, (0.25, 0.5, 0.75)).T.tolist()
    keys, counts = whole.keys.to_pylist(), whole.counts.tolist()
    units = _units(timings, whole.numbers(), seconds)
    found = []
    for key, samples, (low, median, high), rows in zip(
        keys, counts, quartiles, Groups(units, ["series"]), strict=True
    ):
        own = units.take(rows).drop_columns("series")
        worst = own.slice(int(np.argmax(own["median_seconds"].to_numpy())), 1)
        (slowest,), at_median = worst.to_pylist(), rates(worst, median)
        summary = {
            **{name: key[name] for name in _SERIES[2:]},
            **{name: slowest[name] for name in ("bytes", *_FACTS)},
            "premapped": pc.all(own["premapped"]).as_py(),
            "samples": samples,
            "median_seconds": median,
            "p25_seconds": low,
            "p75_seconds": high,
            "spread": (high - low) / median if samples > 1 and median else None,
            **{name: None if np.isnan(rate) else float(rate) for name, (rate,) in at_median.items()},
            # In a collective the longest time is that of the device that came first, and waited for the rest.
            **{f"slowest_{name}": None if slowest["collective"] else slowest[name] for name in _ENDS},
            "slowest_median_seconds": slowest["median_seconds"],
            **_waits(own, key["fabric"]),
        }
        found.append(Series((key["stage"], key["case_id"]), summary, own))
    return found


def _units(timings: Batch | pa.Table, series: np.ndarray, seconds: np.ndarray) -> pa.Table:
    keys = ["device", "peer"]
    units = Groups(timings.select(keys).append_column("series", pa.array(series)), ["series", *keys])
    columns = {name: units.keys[name] for name in units.keys.column_names}
    for some in (["host", "peer_host", *_FACTS], list(_AMOUNTS)):
        columns |= zip(some, timings.select(some).take(units.firsts).columns, strict=True)
    quantiles = units.quantiles(seconds, [*_QUANTILES.values()])
    columns |= zip((f"{name}_seconds" for name in _QUANTILES), quantiles, strict=True)
    mapped = np.asarray(pc.cast(timings.select(["premapped"])["premapped"], pa.float32()).to_numpy())
    columns["premapped"] = pa.array(units.reduce(np.minimum, mapped), from_pandas=True).cast(pa.bool_())
    columns["wait_seconds"] = pa.nulls(len(units.counts), pa.float64())
    if not np.isnan(waits := _numbers(timings, "wait_seconds")).all():
        columns["wait_seconds"] = pa.array(units.quantiles(waits, [0.5])[0], from_pandas=True)
    start = _numbers(timings, "start")
    end = start + seconds * np.fmax(_numbers(timings, "repeats"), 1)
    spans = {"began": units.reduce(np.minimum, start), "ended": units.reduce(np.maximum, end)}
    return pa.table(columns | spans | {"samples": units.counts})


def _waits(units: pa.Table, fabric: str | None) -> Row:
    """The device that waited least arrived last. Across slices, a trace cannot separate waits from ops."""
    waits = _numbers(units, "wait_seconds")
    if np.isnan(waits).all() or fabric == fabrics.DCN or not units["collective"][0].as_py():
        return dict.fromkeys(["longest_wait_seconds", "last_host", "last_device"])
    (last,) = units.slice(int(np.nanargmin(waits)), 1).to_pylist()
    longest = float(np.nanmax(waits))
    return {"longest_wait_seconds": longest, "last_host": last["host"], "last_device": last["device"]}


def _numbers(timings: Batch | pa.Table, name: str) -> np.ndarray:
    return np.asarray(timings.select([name])[name].to_numpy())


def is_link(summary: Mapping[str, Any]) -> bool:
    """Whether each pair was timed separately. Links compare only at the same fabric and hops."""
    return summary["slowest_peer"] is not None


def rates(units: pa.Table, seconds: float | None = None) -> dict[str, np.ndarray]:
    """Each unit's rates at its own median, or at `seconds`. A rate that does not apply is NaN."""
    size, work, ideal, bus_factor, medians = (_numbers(units, name) for name in (*_AMOUNTS, "median_seconds"))
    taken = medians if seconds is None else seconds
    taken = np.where(taken > 0, taken, np.nan)
    rate = size / taken / 1e9
    return {
        "gb_per_second": rate,
        "bus_gb_per_second": rate * bus_factor,
        "work_per_second": work / taken,
        "share_of_ceiling": ideal / taken,
    }
