"""Groups a table's rows, for statistics that Arrow does not compute exactly."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

_SORTED_AT_ONCE = 2**20


class Groups:
    """The combinations of some columns, in the order first seen. Statistics give one value for each."""

    def __init__(self, table: pa.Table, keys: Sequence[str]) -> None:
        numbered = table.select(keys).append_column("row", pa.array(np.arange(len(table), dtype=np.int32)))
        groups = numbered.group_by(keys, use_threads=False).aggregate([("row", "list"), ("row", "min")])
        groups = groups.sort_by("row_min")
        members = groups["row_list"].combine_chunks()
        self.keys: pa.Table = groups.select(keys)
        self.firsts: np.ndarray = groups["row_min"].to_numpy()
        self.counts: np.ndarray = members.value_lengths().to_numpy()
        self._rows: np.ndarray = members.flatten().to_numpy()
        self._starts = np.cumsum(self.counts) - self.counts

    def __iter__(self) -> Iterator[np.ndarray]:
        """The positions of each group's rows."""
        return (self._rows[at : at + count] for at, count in zip(self._starts, self.counts, strict=True))

    def numbers(self) -> np.ndarray:
        """The group of each row."""
        numbers = np.empty(len(self._rows), np.int32)
        numbers[self._rows] = np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)
        return numbers

    def reduce(self, how: np.ufunc, values: np.ndarray) -> np.ndarray:
        return how.reduceat(values[self._rows], self._starts) if len(values) else values

    def quantiles(self, values: np.ndarray, shares: Sequence[float]) -> np.ndarray:
        """A row for each share. Groups of one size are sorted together, as the rows of a matrix."""
        found = np.empty((len(shares), len(self.counts)))
        for count in np.unique(self.counts).tolist():
            alike, step = np.flatnonzero(self.counts == count), max(1, _SORTED_AT_ONCE // count)
            places = np.multiply(shares, count - 1)
            below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
            for some in (alike[first : first + step] for first in range(0, len(alike), step)):
                matrix = values[sliding_window_view(self._rows, count)[self._starts[some]]]
                matrix.sort()
                found[:, some] = (
                    matrix[:, below] + (matrix[:, above] - matrix[:, below]) * (places - below)
                ).T
        return found


def grouped(table: pa.Table, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Each combination of the keys, in the order first seen, with the positions of its rows."""
    groups = Groups(table, keys)
    return zip(groups.keys.to_pylist(), groups, strict=True)
