"""Joins and splits folders and URIs, and removes credentials from them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from xrt.config.paths import user_path
from xrt.errors import InputError

# urlsplit will not do: a secret key often holds a slash, and a prefix may hold a `#`.
_KEYS = r"[^/:?\s]*:[^@]*(?:@[^/@?\s]*)*@"
_URI = re.compile(rf"(.*?)://({_KEYS}|[^/:?@]*@|)([^/?]*)([^?]*)(.*)", re.DOTALL)


@dataclass(frozen=True, repr=False)
class Uri:
    """Each part is as it was typed, with its punctuation."""

    scheme: str
    keys: str
    bucket: str
    path: str
    query: str

    @classmethod
    def parse(cls, location: str) -> Self:
        parts = _URI.fullmatch(location)
        assert parts, "see is_uri"
        return cls(*parts.groups())

    @property
    def text(self) -> str:
        return f"{self.scheme}://{self.keys}{self.bucket}{self.path}{self.query}"


def is_uri(location: str) -> bool:
    return "://" in location


def refusing_lost_slash(location: str) -> str:
    """Rejects `s3:/x`, which a typo or pathlib makes of a URI, and which would name a local folder."""
    if start := re.match(r"(s3|gs):/(?!/)", location):
        raise InputError(f"the URI starts with {start[0]}, which lacks a slash; write {start[1]}://")
    return location


def child(location: str, name: str) -> str:
    """Joins a relative name, which may hold slashes, to a folder or URI. A URI keeps its query and keys."""
    if not is_uri(location):
        return str(Path(location, name))
    uri = Uri.parse(location)
    escaped = name.replace("%", "%25").replace("?", "%3F")
    return replace(uri, path=f"{uri.path.rstrip('/')}/{escaped}").text


def split(location: str) -> tuple[str, str]:
    """Undoes `child`. The name is empty if the location ends in a slash, or is a bucket."""
    if not is_uri(location):
        path = user_path(location).resolve()
        return str(path.parent), "" if location.endswith("/") else path.name
    uri = Uri.parse(location)
    parent, _, name = uri.path.rpartition("/")
    return replace(uri, path=parent or "/").text, unquote(name)


def without_keys(location: str) -> str:
    """The location without credentials, which is safe to print or store."""
    if not is_uri(location) or ":" not in (uri := Uri.parse(location)).keys:
        return location
    return replace(uri, keys="").text


def with_keys_of(lender: str, location: str) -> str:
    """Copies the credentials of `lender` to a URI that has none, if both use the same server."""
    if not (is_uri(lender) and is_uri(location)):
        return location
    known, uri = Uri.parse(lender), Uri.parse(location)
    is_alike = (known.scheme, known.query) == (uri.scheme, uri.query)
    return replace(uri, keys=known.keys).text if is_alike and not uri.keys else location
