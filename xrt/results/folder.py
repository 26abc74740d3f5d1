"""A run's folder on any `pyarrow.fs` file system, in which a file appears whole or not at all."""

import os
import uuid
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from xrt.config.paths import user_path
from xrt.errors import InputError


def is_uri(location: str) -> bool:
    return "://" in location


class Folder:
    def __init__(self, location: str) -> None:
        if is_uri(location):
            try:
                self._fs, root = fs.FileSystem.from_uri(location)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"cannot open {location}: {error}") from None
            self.location = location
        else:
            self._fs = fs.LocalFileSystem()
            self.location = root = str(user_path(location).resolve())
        self._root: str = root.rstrip("/")
        self._is_local = isinstance(self._fs, fs.LocalFileSystem)

    def exists(self, name: str = "") -> bool:
        return bool(self._fs.get_file_info(self._path(name)).type != fs.FileType.NotFound)

    def list(self, name: str = "") -> list[str]:
        selector = fs.FileSelector(self._path(name), allow_not_found=True)
        return sorted(info.base_name for info in self._fs.get_file_info(selector))

    def read(self, name: str) -> pa.Buffer:
        with self._fs.open_input_file(self._path(name)) as file:
            return file.read_buffer()

    def make(self, name: str) -> None:
        if self._is_local:  # Object stores have no folders.
            self._fs.create_dir(self._path(name))

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        if not self._is_local:
            # An object store has no atomic rename, and needs none: an upload appears when it is complete.
            self._put(self._path(name), data)
            return
        # Outside the tables' folders, where no reader's glob can meet it.
        draft = self._path(f".draft-{uuid.uuid4().hex}")
        try:
            self._put(draft, data)
            _flush_to_disk(draft)
            self._fs.move(draft, self._path(name))
        finally:
            Path(draft).unlink(missing_ok=True)

    def remove(self, name: str = "") -> None:
        path = self._path(name)
        if self._fs.get_file_info(path).type == fs.FileType.Directory:
            self._fs.delete_dir(path)
        elif self.exists(name):
            self._fs.delete_file(path)

    def _put(self, path: str, data: bytes | pa.Buffer) -> None:
        with self._fs.open_output_stream(path, compression=None) as stream:
            stream.write(data)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root


def _flush_to_disk(path: str) -> None:
    """Without this, a machine that loses power can keep the rename and not the contents."""
    with Path(path).open("rb") as file:
        os.fsync(file.fileno())
