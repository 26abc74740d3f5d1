"""A folder on a disk or in a bucket, in which a file appears whole or not at all."""

import builtins
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from xrt.config.paths import user_path
from xrt.errors import InputError
from xrt.results.buckets import Bucket
from xrt.results.locations import Uri, is_uri, refusing_lost_slash, split, without_keys
from xrt.results.retries import ReplacedError, Retrier

T = TypeVar("T")
R = TypeVar("R")

_DRAFT = ".draft-"
_GONE = re.compile(r"AWS Error (NO_SUCH_KEY|RESOURCE_NOT_FOUND|UNKNOWN \(HTTP status 404\)) during GetObject")


class Folder:
    def __init__(self, location: str) -> None:
        self._bucket: Bucket | None = None
        self._guard: Callable[[], None] = lambda: None
        if not is_uri(location):
            location = self._root = str(user_path(refusing_lost_slash(location)).resolve())
        self.address = location  # With any keys, for opening it again. Never print or store it.
        self.location = without_keys(location)
        if is_uri(location):
            try:
                self._open(Uri.parse(location))
            except (ValueError, OSError, pa.ArrowException) as error:
                # Without its query, where a secret may have been put by mistake.
                raise InputError(f"cannot open {self.location.partition('?')[0]}: {error}") from None
        self._fs = self._bucket.files if self._bucket else fs.LocalFileSystem()

    @property
    def on_disk(self) -> Path | None:
        return None if self._bucket else Path(self._root)

    def put_to_use(self, guard: Callable[[], None]) -> None:
        """From here on a bucket's errors are StoreErrors, and `guard` runs before a write is repeated."""
        if self._bucket:
            self._retrier.is_proven, self._guard = True, guard

    def exists(self, name: str = "") -> bool:
        if self._bucket:  # A refused listing says why, and a refused HEAD does not.
            parent, _, base = name.rpartition("/")
            return base in self.list(parent) if name else bool(self.list())
        return bool(self._fs.get_file_info(self._path(name)).type != fs.FileType.NotFound)

    def list(self, name: str = "") -> list[str]:
        if self._bucket:
            return sorted(self._each(self._bucket.list, [self._path(name)])[0])
        selector = fs.FileSelector(self._path(name), allow_not_found=True)
        return sorted(info.base_name for info in self._fs.get_file_info(selector))

    def read(self, name: str) -> pa.Buffer:
        def whole(path: str) -> pa.Buffer:
            data = self._get(path)
            # Arrow asks for the size, and then for that many bytes of whatever is there by then.
            if self._bucket and self._fs.get_file_info(path).size != len(data):
                raise ReplacedError(f"{name} keeps changing")
            return data

        return self._each(whole, [self._path(name)])[0]

    def read_all(self, names: Sequence[str]) -> builtins.list[pa.Buffer | None]:
        """For files that are never rewritten. One that is gone gives None."""

        def unless_gone(name: str) -> pa.Buffer | None:
            try:
                return self._get(self._path(name))
            except OSError as error:
                if isinstance(error, FileNotFoundError) or _GONE.search(str(error)):
                    return None
                raise

        return self._each(unless_gone, names)

    def make(self, name: str) -> None:
        if not self._bucket:  # Object stores have no folders.
            self._fs.create_dir(self._path(name))

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        self.write_all({name: data})

    def write_all(self, files: Mapping[str, bytes | pa.Buffer]) -> None:
        """In no particular order."""
        # An object store has no atomic rename, and needs none: an upload appears when it is complete.
        put = self._bucket.put if self._bucket else self._put_by_renaming
        self._each(lambda name: put(self._path(name), files[name]), list(files), changes=True)

    def remove(self, name: str = "") -> None:
        def delete(path: str) -> None:
            kind = self._fs.get_file_info(path).type
            if kind == fs.FileType.Directory:
                self._fs.delete_dir(path)
            elif kind != fs.FileType.NotFound:
                self._fs.delete_file(path)

        self._each(delete, [self._path(name)], changes=True)

    def remove_drafts(self) -> None:
        """A writer that was killed leaves its draft."""
        for name in [] if self._bucket else self.list():
            if name.startswith(_DRAFT):
                self.remove(name)

    def _open(self, uri: Uri) -> None:
        if uri.scheme != "file":
            self._retrier = Retrier(self.location)
            self._bucket = Bucket(uri, self._retrier)
            self._root = self._bucket.root
        elif uri.keys or uri.bucket or uri.query or not uri.path:
            raise ValueError("expected file:///an/absolute/path")
        else:
            self._root = str(Path(unquote(uri.path)))

    def _each(
        self, request: Callable[[T], R], items: Sequence[T], *, changes: bool = False
    ) -> builtins.list[R]:
        if not self._bucket:
            return [request(item) for item in items]
        return self._retrier.each(request, items, self._guard if changes else lambda: None)

    def _get(self, path: str) -> pa.Buffer:
        with self._fs.open_input_file(path) as file:
            return file.read_buffer()

    def _put_by_renaming(self, path: str, data: bytes | pa.Buffer) -> None:
        # Outside the tables' folders, where no reader's glob can meet it.
        draft = self._path(f"{_DRAFT}{uuid.uuid4().hex}")
        try:
            self._put(draft, data)
            _flush_to_disk(draft)
            self._fs.move(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _put(self, path: str, data: bytes | pa.Buffer) -> None:
        with self._fs.open_output_stream(path, compression=None) as stream:
            stream.write(data)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root


def write_file(location: str, contents: bytes) -> None:
    """Writes one file whole at a path or URI, and makes its folders.

    Raises InputError if it cannot be written there, and StoreError if a bucket's passing errors do not pass.
    """
    (parent, name), shown = split(refusing_lost_slash(location)), without_keys(location)
    folder = Folder(parent)
    path = folder.on_disk / name if folder.on_disk else None
    try:
        if not name or not location.strip() or (path and path.is_dir()):
            raise InputError(f"expected the name of a file, found the folder '{shown}'")
        if path and path.exists() and not path.is_file():
            raise InputError(f"{shown} is not a plain file, and would be replaced by one")
        folder.make("")
        folder.write(name, contents)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot write {shown}: {error}") from None


def _flush_to_disk(path: str) -> None:
    """Without this, a machine that loses power can keep the rename and not the contents."""
    with Path(path).open("rb") as file:
        os.fsync(file.fileno())
