"""Parsers for single values. Each raises ValueError; `parse` adds the key."""

import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from xrt.errors import InputError
from xrt.wording import unknown

T = TypeVar("T")
N = TypeVar("N", int, float)

MESH_AXES = "xyzwv"
_PREFIXES = "KMGT"
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix.lower() + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_SHORT_DTYPES = {
    "float32": ("f32", "fp32"),
    "bfloat16": ("bf16",),
    "float16": ("f16", "fp16"),
    "int32": ("i32", "s32"),
    "float8_e4m3fn": ("float8", "f8", "fp8"),
    "float4_e2m1fn": ("float4", "f4", "fp4"),
}
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
_SIZE = re.compile(rf"({_NUMBER})\s*([a-z]*)")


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


def number(value: object) -> Fraction | None:
    """Exact, from a number or from text such as 1.5 or 1e3."""
    text = str(value).strip()
    return Fraction(text) if re.fullmatch(_NUMBER, text) else None


def whole_number(value: object) -> int | None:
    if type(value) is int:
        return value
    found = number(value)
    return int(found) if found is not None and found.denominator == 1 else None


def integer(minimum: int | None) -> Callable[[object], int]:
    return _at_least(minimum, "a whole number", whole_number)


def real(minimum: int | None) -> Callable[[object], float]:
    return _at_least(minimum, "a number", lambda value: None if number(value) is None else float(str(value)))


def _at_least(minimum: int | None, what: str, read: Callable[[object], N | None]) -> Callable[[object], N]:
    def parser(value: object) -> N:
        found = read(value)
        if found is None or (minimum is not None and found < minimum):
            raise ValueError(
                f"expected {what}{f' of at least {minimum}' * (minimum is not None)}, found {value!r}"
            )
        return found

    return parser


def folded(name: object) -> str:
    """all_reduce, all-reduce and AllReduce are one name."""
    return re.sub(r"[\s_-]", "", str(name).lower())


def choice(
    what: str, names: Iterable[str], aliases: Mapping[str, str] | None = None
) -> Callable[[object], str]:
    known = list(names)
    short = {at: name for name in known for at in _SHORT_DTYPES.get(name, ())} | dict(aliases or {})
    spellings = {folded(at): name for at, name in [*short.items(), *zip(known, known, strict=True)]}

    def parser(value: object) -> str:
        if (name := spellings.get(folded(value))) is None:
            raise ValueError(unknown(what, value, known))
        return name

    return parser


def optional(parser: Callable[[object], T], *words_for_none: str) -> Callable[[object], T | None]:
    def lenient(value: object) -> T | None:
        return None if value is None or str(value).strip().lower() in words_for_none else parser(value)

    return lenient


def text(value: object) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError(f"expected text, found {value!r}{'; it may need quotes' * (value is not None)}")
    return value


def margin(value: object) -> float:
    """A share by which a time may differ."""
    written = str(value).strip()
    found = number(written.removesuffix("%"))
    if found is None or found <= 0:
        raise ValueError(f"expected a percentage or a share above 0, such as 10% or 0.1, found {value!r}")
    if found >= 1 and not written.endswith("%"):
        raise ValueError(f"{value} could be a percentage or a ratio; write one such as 10%")
    return float(found / 100 if written.endswith("%") else found)


def switch(value: object) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in (*_ON, *_OFF):
        raise ValueError(f"expected 1 or 0, found {value!r}")
    return spelling in _ON


def sides_text(value: object) -> str:
    """Sizes joined by x, however the x was typed."""
    return re.sub(r"\s*[x\N{MULTIPLICATION SIGN}]\s*", "x", str(value).strip().lower())


def sides_of(text: str) -> list[int]:
    return [int(side) for side in text.split("x")]


def topology(value: object) -> str:
    text = sides_text(value)
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", text, re.ASCII):
        raise ValueError(f"expected a topology such as 4x4 or 2x2x4, found {value!r}")
    return text
