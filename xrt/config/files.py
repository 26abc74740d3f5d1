"""Reads a user's text file, however an editor saved it."""

import json
import re
from pathlib import Path
from typing import Any

from xrt.config import strict_yaml
from xrt.config.limits import MAX_FILE_BYTES
from xrt.config.values import format_size
from xrt.errors import InputError

# JSON writes a character beyond the first 65,536 as two escapes, which YAML refuses.
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {format_size(MAX_FILE_BYTES)}")
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    """From YAML, or from JSON, which is YAML too."""
    text = read_text(path)
    if text.lstrip().startswith("{"):
        text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    try:
        raw = strict_yaml.parse(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(raw, dict | None):
        raise InputError(f"{path} must hold a mapping {what}")
    unshared: dict[str, Any] = _unshared(raw or {})
    return unshared


def _unshared(value: Any) -> Any:
    """An alias is the very object of its anchor, so an override of one would change both."""
    if isinstance(value, dict):
        return {name: _unshared(item) for name, item in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list) else value
