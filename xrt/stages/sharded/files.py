"""Reads an input file a block at a time. Its first bytes say what it is, whatever its name."""

import contextlib
import hashlib
import math
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from xrt.runtime.shardings import Shape
from xrt.stages.arrays import Block, origin_of, shape_of
from xrt.stages.sharded.blocks import BLOCK_BYTES, boxes
from xrt.stages.sharded.dtypes import as_input
from xrt.stages.sharded.tables import TableFile
from xrt.stages.sharded.target import TargetError

_TABLE_MAGIC = {b"PAR1": "parquet", b"ARROW1": "file", b"\xff\xff\xff\xff": "stream"}
_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


class ArrayFile(Protocol):
    shape: Shape
    dtype: np.dtype[Any]

    def blocks(self) -> Iterator[Block]: ...


def open_array(path: str) -> ArrayFile:
    with _reading(path) as place, place.open("rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
        if start == np.lib.format.MAGIC_PREFIX:
            return _NpyFile(place)
        for magic, form in _TABLE_MAGIC.items():
            if start.startswith(magic):
                return TableFile(place, form)
        hint = "; save each array of an .npz as a file of its own" if start.startswith(b"PK") else ""
        raise ValueError(f"it is not a .npy, Arrow or Parquet file{hint}" if start else "it is empty")


def read_blocks(path: str, dtype: np.dtype[Any]) -> Iterator[Block]:
    file = open_array(path)
    with _reading(path):
        for block in file.blocks():
            yield Block(block.origin, as_input("it", block.values, dtype))


def file_digest(path: str) -> str:
    with _reading(path) as place, place.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _reading(path: str) -> Iterator[Path]:
    if "://" in path:
        raise TargetError(f"cannot read {path}: an input must be a file on the driver; mount the bucket")
    try:
        yield Path(path).expanduser()
    except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
        raise TargetError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


class _NpyFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self.shape, self._is_fortran, self.dtype = _header(file)
            self._start = file.tell()
        if self.dtype.kind not in "biufc":
            hint = "; NumPy does not record bfloat16 or float8, so save float32" * (self.dtype.str[1] == "V")
            raise ValueError(f"it holds {self.dtype}, not plain numbers{'' if self.dtype.names else hint}")
        held, needed = path.stat().st_size - self._start, math.prod(self.shape) * self.dtype.itemsize
        if held != needed:
            raise ValueError(f"it holds {held} bytes of data, and its header promises {needed}")

    def blocks(self) -> Iterator[Block]:
        order = -1 if self._is_fortran else 1
        with self._path.open("rb") as file:
            file.seek(self._start)
            for box in boxes(self.shape[::order], BLOCK_BYTES // self.dtype.itemsize):
                values = np.fromfile(file, self.dtype, math.prod(shape_of(box))).reshape(shape_of(box))
                yield Block(origin_of(box)[::order], values.T if self._is_fortran else values)


def _header(file: BinaryIO) -> tuple[Shape, bool, np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(file)
    try:
        return _HEADER_READERS[min(major, 2)](file)  # Version 3 differs only in the names of fields.
    except (KeyError, SyntaxError, TypeError, tokenize.TokenError):
        raise ValueError("its header is damaged") from None
