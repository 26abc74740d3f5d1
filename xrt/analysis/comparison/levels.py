"""Boils each timed op of a case down to levels, in the logarithm of seconds: the pod's, and each host's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from xrt.analysis.grouping import grouped
from xrt.analysis.readings import Unit

_TRIM = 0.2


class Timed(NamedTuple):
    """One of the things that a case times."""

    op: str
    clock: str
    fabric: str | None
    hops: int | None


class View(NamedTuple):
    """The devices of one host, or the links that lead from it. With no host, the whole pod."""

    host: int | None = None
    is_sending: bool = False


POD = View()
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


@dataclass(frozen=True)
class Measurement:
    levels: dict[View, Level]
    samples: int  # Iterations, however many devices took part in each.
    amount: tuple[int | None, float | None]  # Bytes and work.
    is_link: bool


def measure(batches: Iterable[pa.Table]) -> Iterator[tuple[tuple[str, str], Timed, Measurement]]:
    """Each batch has `COLUMNS`, and all the rows of its cases. Gives each with its stage and case id."""
    for batch in batches:
        seconds = batch["seconds"].to_numpy()
        numbers = {
            name: batch[name].fill_null(-1).to_numpy().astype(np.int64)
            for name in (*Unit._fields, "iteration")
        }
        # A device's clock can read zero, which has no logarithm.
        is_usable = np.isfinite(seconds) & (seconds > 0)
        for key, rows in grouped(batch, ["stage", "case_id", *Timed._fields]):
            case, rows = (key.pop("stage"), key.pop("case_id")), rows[is_usable[rows]]
            if len(rows):
                (sample,) = batch.slice(rows[0], 1).to_pylist()
                is_link = sample["peer"] is not None and not sample["collective"]
                own = {name: column[rows] for name, column in numbers.items()}
                levels, samples = _levels_by_view(own, seconds[rows], is_link)
                yield (
                    case,
                    Timed(**key),
                    Measurement(levels, samples, (sample["bytes"], sample["work"]), is_link),
                )


def _levels_by_view(
    numbers: dict[str, np.ndarray], seconds: np.ndarray, is_link: bool
) -> tuple[dict[View, Level], int]:
    _, firsts, unit = np.unique(
        (numbers["device"] << 32) + numbers["peer"], return_index=True, return_inverse=True
    )
    steps, step = np.unique(numbers["iteration"], return_inverse=True)
    shape, cells = (len(firsts), len(steps)), unit * len(steps) + step
    sums, counts = (np.bincount(cells, of, shape[0] * shape[1]) for of in (np.log(seconds), None))
    logs = np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0).reshape(shape)
    # A trace can lack some of a device's samples. Its own median stands in, and leaves its level as it is.
    if not counts.all():
        logs = np.where(np.isnan(logs), np.nanmedian(logs, axis=1, keepdims=True), logs)
    # The devices of one iteration share whatever disturbed it, so together they are one sample.
    levels = {POD: Level(*_levels(np.median(logs, axis=0, keepdims=True))[0].tolist())}
    if len(firsts) > 1:
        each = _levels(logs)
        slowest_first = np.argsort(-each[:, 0])
        for end in ("host", "peer_host") if is_link else ("host",):
            # A host is as slow as its slowest device or link.
            hosts, slowest = np.unique(numbers[end][firsts][slowest_first], return_index=True)
            for host, level in zip(hosts.tolist(), each[slowest_first[slowest]].tolist(), strict=True):
                levels[View(host, end == "peer_host")] = Level(*level)
    return levels, len(steps)


def _levels(logs: np.ndarray) -> np.ndarray:
    """A `Level` for each row: its trimmed mean, and Yuen's variance."""
    count = logs.shape[1]
    cut = int(_TRIM * count)
    middle, kept = np.sort(logs)[:, cut : count - cut], count - 2 * cut
    squares = np.clip(logs, middle[:, :1], middle[:, -1:]).var(axis=1) * count
    return np.column_stack([middle.mean(axis=1), squares / max(1, kept * (kept - 1))])
