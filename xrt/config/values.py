"""Parsers for single values. Each raises ValueError; `parse` adds the key."""

import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from xrt.errors import InputError
from xrt.wording import unknown

T = TypeVar("T")

_PREFIXES = "KMGT"
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix.lower() + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_SHORT_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([a-z]*)", re.ASCII)


def parse(key: str, parser: Callable[[Any], T], value: object) -> T:
    try:
        return parser(value)
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None


def size(value: object) -> int:
    """Bytes. KiB, Ki and K are powers of 1024; KB is a power of 1000."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None or match[2] not in _BYTES_PER_UNIT:
        raise ValueError(f"expected a size such as 4096, 64KiB or 1.5GB, found {value!r}")
    amount = Fraction(match[1]) * _BYTES_PER_UNIT[match[2]]
    if amount < 1:
        raise ValueError(f"a size must be at least 1 byte, found {value!r}")
    if amount.denominator != 1 and _BYTES_PER_UNIT[match[2]] == 1:
        raise ValueError(f"{value!r} is not a whole number of bytes; is a unit missing?")
    return round(amount)


def format_size(size_bytes: int) -> str:
    for power, prefix in reversed(list(enumerate(_PREFIXES, start=1))):
        if size_bytes >= 1024**power:
            return f"{size_bytes / 1024**power:.4g} {prefix}iB"
    return f"{size_bytes} B"


def integer(minimum: int) -> Callable[[object], int]:
    def parser(value: object) -> int:
        match = re.fullmatch(r"([-+]?\d+)(?:\.0)?", str(value).strip(), re.ASCII)
        if match is None or int(match[1]) < minimum:
            raise ValueError(f"expected a whole number of at least {minimum}, found {value!r}")
        return int(match[1])

    return parser


def choice(
    what: str, names: Iterable[str], aliases: Mapping[str, str] | None = None
) -> Callable[[object], str]:
    known = list(names)
    spellings = {name: name for name in known} | dict(aliases or {})

    def parser(value: object) -> str:
        spelling = str(value).strip().lower()
        if spelling not in spellings:
            raise ValueError(unknown(what, value, known))
        return spellings[spelling]

    return parser


def dtype(names: Iterable[str]) -> Callable[[object], str]:
    known = list(names)
    return choice("dtype", known, {short: name for short, name in _SHORT_DTYPES.items() if name in known})


def optional(parser: Callable[[object], T], *words_for_none: str) -> Callable[[object], T | None]:
    def lenient(value: object) -> T | None:
        return None if value is None or str(value).strip().lower() in words_for_none else parser(value)

    return lenient


def optional_text(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise ValueError(f"expected text, found {value!r}; it may need quotes")
    return value


def switch(value: object) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in (*_ON, *_OFF):
        raise ValueError(f"expected 1 or 0, found {value!r}")
    return spelling in _ON


def topology(value: object) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", text, re.ASCII):
        raise ValueError(f"expected a topology such as 4x4 or 2x2x4, found {value!r}")
    return text
