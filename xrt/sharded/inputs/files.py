"""Reads an input file, or a folder of parts, a block at a time. A file's first bytes say what it is."""

import contextlib
import math
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from xrt.harness.arrays import Block, origin_of, shape_of
from xrt.harness.user_code import UserError
from xrt.runtime.shardings import Shape
from xrt.sharded.inputs.blocks import BLOCK_BYTES, boxes
from xrt.sharded.inputs.dtypes import as_input, common_dtype, promoted
from xrt.sharded.inputs.tables import NoRowsError, TableFile

_TABLE_MAGIC = {b"PAR1": "parquet", b"ARROW1": "file", b"\xff\xff\xff\xff": "stream"}
_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


class ArrayFile(Protocol):
    shape: Shape
    dtype: np.dtype[Any]

    def blocks(self) -> Iterator[Block]: ...


def open_array(path: str) -> ArrayFile:
    with _reading(path) as place:
        return _Folder(place) if place.is_dir() else _open_file(place)


def files_of(path: str) -> list[Path]:
    """The file, or a folder's parts."""
    with _reading(path) as place:
        return _parts(place) if place.is_dir() else [place]


def read_blocks(path: str, dtype: np.dtype[Any]) -> Iterator[Block]:
    file = open_array(path)
    with _reading(path):
        for block in file.blocks():
            yield Block(block.origin, as_input("it", block.values, dtype))


@contextlib.contextmanager
def _reading(path: str) -> Iterator[Path]:
    if "://" in path:
        raise UserError(f"cannot read {path}: an input must be a file on the driver; mount the bucket")
    try:
        yield Path(path).expanduser()
    except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _open_file(path: Path) -> ArrayFile:
    with path.open("rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    if start == np.lib.format.MAGIC_PREFIX:
        return _NpyFile(path)
    for magic, form in _TABLE_MAGIC.items():
        if start.startswith(magic):
            return TableFile(path, form)
    hint = "; save each array of an .npz as a file of its own" if start.startswith(b"PK") else ""
    raise ValueError(f"it is not a .npy, Arrow or Parquet file{hint}" if start else "it is empty")


def _parts(folder: Path) -> list[Path]:
    """part-2 comes before part-10. Writers keep their markers and checksums under `_` and `.`."""
    shown = [path for path in folder.iterdir() if not path.name.startswith(".")]
    # Nested folders are unsafe: a partition column is in no file, and a Delta table keeps dropped files.
    if inner := [path.name for path in shown if path.is_dir()]:
        raise ValueError(f"it holds the folder {min(inner)}; save the array as parts in one folder")
    parts = sorted(path for path in shown if not path.name.startswith("_"))
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(40), path.name))


@contextlib.contextmanager
def _in_part(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise ValueError(f"its part {name}: {getattr(error, 'strerror', None) or error}") from None


class _Folder:
    """Its parts follow each other along the first axis."""

    def __init__(self, folder: Path) -> None:
        self._parts: dict[str, ArrayFile] = {}
        for path in _parts(folder):
            with _in_part(path.name), contextlib.suppress(NoRowsError):  # Spark writes empty partitions too.
                self._parts[path.name] = _open_file(path)
        if not self._parts:
            raise ValueError("it holds no file with rows")
        first_name, first = next(iter(self._parts.items()))
        for name, part in self._parts.items():
            if isinstance(part, TableFile) and isinstance(first, TableFile):
                if sorted(part.names) != sorted(first.names):
                    own, wanted = ", ".join(part.names), ", ".join(first.names)
                    raise ValueError(f"its part {name} has the columns {own}, and {first_name} has {wanted}")
                part.order_columns(first.names)
            if not part.shape:
                raise ValueError(f"its part {name} is a scalar, which has no rows to join")
            if part.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"its part {name} has rows of the shape {list(part.shape[1:])}, "
                    f"and {first_name} of {list(first.shape[1:])}"
                )
        self.shape: Shape = (sum(part.shape[0] for part in self._parts.values()), *first.shape[1:])
        self.dtype = common_dtype([part.dtype for part in self._parts.values()])

    def blocks(self) -> Iterator[Block]:
        start = 0
        for name, part in self._parts.items():
            with _in_part(name):
                for block in part.blocks():
                    row, *rest = block.origin
                    yield Block((start + row, *rest), promoted("it", block.values, self.dtype))
            start += part.shape[0]


class _NpyFile:
    """Avoids `np.load` with a memory map, which crashes this process if the file is overwritten."""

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
            raise ValueError(f"it holds {held} bytes of data, but its header declares {needed}")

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
