"""Reads an Arrow or Parquet table as an array. Rows are the first axis, and several columns the last."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xrt.harness.arrays import Block
from xrt.sharded.inputs.blocks import BLOCK_BYTES
from xrt.sharded.inputs.dtypes import common_dtype, promoted

_READ_BYTES = 2**20
# Polars and DuckDB keep the column of a pandas or Dask index, and drop the metadata that marks it.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


class NoRowsError(ValueError):
    pass


class TableFile:
    """`form` is parquet, or one of Arrow's two: file and stream."""

    def __init__(self, path: Path, form: str) -> None:
        self._path, self._form = path, form
        first = next((batch for batch in self._batches(1) if batch.num_rows), None)
        if first is None:
            raise NoRowsError("it has no rows")
        index = (first.schema.pandas_metadata or {}).get("index_columns", [])
        self._columns = [
            (at, name)
            for at, name in enumerate(first.schema.names)
            if name not in index and not _UNNAMED_INDEX.fullmatch(name)
        ]
        row = self._as_array(first, 0)
        if form == "parquet":
            rows = pq.read_metadata(path).num_rows
        else:
            rows = sum(batch.num_rows for batch in self._stored_batches())
        self.shape: tuple[int, ...] = (rows, *row.shape[1:])
        self.dtype: np.dtype[Any] = row.dtype

    @property
    def names(self) -> list[str]:
        return [name for _, name in self._columns]

    def order_columns(self, names: Sequence[str]) -> None:
        if names != self.names:
            self._columns.sort(key=lambda column: names.index(column[1]))

    def blocks(self) -> Iterator[Block]:
        row_bytes, start = max(1, math.prod(self.shape[1:])) * self.dtype.itemsize, 0
        for batch in self._batches(max(1, BLOCK_BYTES // row_bytes)):
            values = self._as_array(batch, start)
            if values.shape[1:] != self.shape[1:]:
                found, first = list(values.shape[1:]), list(self.shape[1:])
                raise ValueError(f"row {start} has the shape {found}, and the first row has {first}")
            yield Block((start,) + (0,) * (values.ndim - 1), values)
            start += len(values)
        if start != self.shape[0]:
            raise ValueError(f"it holds {start} rows, but its metadata declares {self.shape[0]}")

    def _batches(self, rows: int) -> Iterator[pa.RecordBatch]:
        if self._form != "parquet":
            for batch in self._stored_batches():
                yield from (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))
            return
        # Without a buffer size, a whole row group would be read at once.
        options = {"buffer_size": _READ_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with pq.ParquetFile(self._path, **options) as file:
            yield from file.iter_batches(rows, use_threads=False)

    def _stored_batches(self) -> Iterator[pa.RecordBatch]:
        with pa.memory_map(str(self._path)) as source:
            if self._form == "stream":
                yield from pa.ipc.open_stream(source)
            else:
                reader = pa.ipc.open_file(source)
                yield from map(reader.get_batch, range(reader.num_record_batches))

    def _as_array(self, batch: pa.RecordBatch, first_row: int) -> np.ndarray:
        batch.validate(full=True)  # Damaged offsets would be followed out of the file.
        labelled = [(f"column '{name}'", batch.column(at)) for at, name in self._columns]
        columns = [(label, _column(label, column, first_row)) for label, column in labelled]
        if not columns:
            raise ValueError("it has no columns")
        if len(columns) == 1:
            return columns[0][1]
        for label, values in columns:
            if values.ndim > 1:
                raise ValueError(f"{label} holds lists, so it must be the only column")
        dtype = common_dtype([values.dtype for _, values in columns])
        return np.stack([promoted(label, values, dtype) for label, values in columns], axis=1)


def _column(name: str, column: pa.Array, first_row: int) -> np.ndarray:
    shape, rows, tensor = [len(column)], f"rows {first_row} to {first_row + len(column) - 1}", None
    if isinstance(column.type, pa.FixedShapeTensorType):
        tensor, column = column.type, column.storage
    while True:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_decimal(column.type):
            column = _from_decimals(name, column)
        # pandas stores NaN as null, and `to_numpy` turns it back.
        if column.null_count and not pa.types.is_floating(column.type):
            raise ValueError(f"{name} has a null among {rows}")
        if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            break
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) > 1:
            raise ValueError(f"{name} has lists of {lengths[0]} and of {lengths[1]} values among {rows}")
        shape, column = [*shape, *(lengths or [0])], column.flatten()
    if not any(
        is_a(column.type) for is_a in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    ):
        raise ValueError(f"{name} holds {column.type}, not numbers")
    values: np.ndarray = column.to_numpy(zero_copy_only=False)
    if tensor is None:
        return values.reshape(shape)
    order = tensor.permutation or range(len(tensor.shape))
    return values.reshape(shape[0], *tensor.shape).transpose(0, *(axis + 1 for axis in order))


def _from_decimals(name: str, column: pa.Array) -> pa.Array:
    if column.type.scale > 0:
        return column.cast(pa.string()).cast(pa.float64())  # The direct cast can miss the nearest float.
    try:
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        raise ValueError(f"{name} holds a whole number that does not fit int64") from None
