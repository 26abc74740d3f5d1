"""Boils each timed op of a case down to a level and its error, in the logarithm of seconds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from xrt.analysis.grouping import grouped
from xrt.analysis.readings import Unit

FEWEST_SAMPLES = 3
_TRIM = 0.2
# The standard deviation of a normal variable whose outer fifths are pulled in.
_WINSORIZED_NORMAL = 0.642
# A series that drifts throughout still counts for this many independent samples.
_FEWEST_INDEPENDENT = 2


class Timed(NamedTuple):
    """One of the things that a case times."""

    op: str
    clock: str
    fabric: str | None
    hops: int | None


COLUMNS = (
    "stage",
    "case_id",
    *Timed._fields,
    *Unit._fields,
    "iteration",
    "seconds",
    "bytes",
    "work",
    "collective",
)


class Level(NamedTuple):
    log_seconds: float
    variance: float  # Of `log_seconds`, as far as the samples of one measurement show it.
    freedom: float  # The degrees of freedom of `variance`.
    jitter: float  # The standard deviation of one sample, less its outliers.


@dataclass(frozen=True)
class Measurement:
    typical: Level
    slowest: Level
    slowest_unit: Unit
    units: int
    samples: int  # Iterations, however many devices took part in each.
    amount: tuple[int | None, float | None]  # Bytes and work.
    is_link: bool


# By stage and case id. None where there are too few samples.
Measurements = dict[tuple[str, str], dict[Timed, Measurement | None]]


def measure(batches: Iterable[pa.Table]) -> Measurements:
    """Each batch has `COLUMNS`, and all the rows of its cases."""
    found: Measurements = defaultdict(dict)
    for batch in batches:
        seconds = batch["seconds"].to_numpy()
        devices, peers, iterations = (
            batch[name].fill_null(-1).to_numpy().astype(np.int64) for name in ("device", "peer", "iteration")
        )
        # A device's clock can read zero, which has no logarithm.
        is_usable, ends = np.isfinite(seconds) & (seconds > 0), (devices << 32) + peers
        for key, rows in grouped(batch, ["stage", "case_id", *Timed._fields]):
            case, rows = (key.pop("stage"), key.pop("case_id")), rows[is_usable[rows]]
            found[case][Timed(**key)] = _measured(batch, rows, ends[rows], iterations[rows], seconds[rows])
    return dict(found)


def _measured(
    batch: pa.Table, rows: np.ndarray, ends: np.ndarray, iterations: np.ndarray, seconds: np.ndarray
) -> Measurement | None:
    _, firsts, unit = np.unique(ends, return_index=True, return_inverse=True)
    steps, step = np.unique(iterations, return_inverse=True)
    if len(steps) < FEWEST_SAMPLES:
        return None
    shape, cells = (len(firsts), len(steps)), unit * len(steps) + step
    sums, counts = (np.bincount(cells, of, shape[0] * shape[1]) for of in (np.log(seconds), None))
    logs = np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0).reshape(shape)
    # A trace can lack some of a device's samples. Its own median stands in, and leaves its level as it is.
    if not counts.all():
        logs = np.where(np.isnan(logs), np.nanmedian(logs, axis=1, keepdims=True), logs)
    # The devices of one iteration share whatever disturbed it, so together they are one sample.
    typical = Level(*_levels(np.median(logs, axis=0, keepdims=True))[0].tolist())
    each = _levels(logs)
    worst = int(np.argmax(each[:, 0]))
    # Of many units, one will seem steady by chance.
    slowest = Level(*np.maximum(each[worst], np.median(each, axis=0)).tolist())
    (sample,) = batch.slice(rows[firsts[worst]], 1).to_pylist()
    where = Unit(*(sample[name] for name in Unit._fields))
    is_link = where.peer is not None and not sample["collective"]
    return Measurement(typical, slowest, where, *shape, (sample["bytes"], sample["work"]), is_link)


def _levels(logs: np.ndarray) -> np.ndarray:
    """A `Level` for each row: its trimmed mean, and Yuen's variance, widened for serial correlation."""
    count = logs.shape[1]
    cut = int(_TRIM * count)
    middle, kept = np.sort(logs)[:, cut : count - cut], count - 2 * cut
    centred = np.clip(logs, middle[:, :1], middle[:, -1:])
    centred -= centred.mean(axis=1, keepdims=True)
    squares, lagged = (centred**2).sum(axis=1), (centred[:, 1:] * centred[:, :-1]).sum(axis=1)
    correlation = np.divide(lagged, squares, out=np.zeros(len(logs)), where=lagged > 0)
    independent = np.maximum(_FEWEST_INDEPENDENT, count * (1 - correlation) / (1 + correlation))
    variance = squares / (kept * (kept - 1)) * count / independent
    freedom = np.full(len(logs), kept - 1)
    jitter = np.sqrt(squares / (count - 1)) / (_WINSORIZED_NORMAL if cut else 1)
    return np.column_stack([middle.mean(axis=1), variance, freedom, jitter])
