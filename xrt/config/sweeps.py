"""Expands one parameter's list or range into its values."""

from collections.abc import Callable, Mapping
from typing import Any

from xrt.config import values
from xrt.errors import InputError
from xrt.wording import unknown

MAX_CASES = 100_000
_RANGE_KEYS = ("start", "end", "multiplier", "step")


def expand(key: str, parser: Callable[[object], Any], given: object) -> list[Any]:
    """The parsed values in order, each once. A parser returns a list for a word that stands for several."""
    if isinstance(given, Mapping):
        return _expand_range(key, parser, given)
    items = given if isinstance(given, list | tuple | range) else [given]
    if not items:
        raise InputError(f"{key}: an empty list leaves nothing to run")
    parsed = [values.parse(key, parser, item) for item in items]
    return list(dict.fromkeys(one for item in parsed for one in (item if isinstance(item, list) else [item])))


def _expand_range(key: str, parser: Callable[[object], Any], given: Mapping[str, object]) -> list[int]:
    for name in given:
        if name not in _RANGE_KEYS:
            raise InputError(f"{key}: {unknown('range key', name, _RANGE_KEYS)}")
    if set(given) not in ({"start", "end", "multiplier"}, {"start", "end", "step"}):
        raise InputError(f"{key}: a range needs start, end, and one of multiplier and step")
    start, end = (values.parse(f"{key}.{name}", parser, given[name]) for name in ("start", "end"))
    if not isinstance(start, int):
        raise InputError(f"{key}: only numbers and sizes can be swept by a range; use a list")
    if start > end:
        raise InputError(f"{key}: the range starts at {given['start']}, after its end {given['end']}")

    if "step" in given:
        step = values.parse(f"{key}.step", parser, given["step"])
        if step < 1:
            raise InputError(f"{key}.step: a step of {step} never reaches the end")
        if (end - start) // step >= MAX_CASES:
            raise InputError(f"{key}: the range has more than {MAX_CASES:,} values")
        return list(range(start, end + 1, step))

    multiplier = values.parse(f"{key}.multiplier", values.integer(2), given["multiplier"])
    if start == 0:
        raise InputError(f"{key}.start: multiplying 0 never reaches the end")
    swept = [start]
    while swept[-1] * multiplier <= end:
        swept.append(swept[-1] * multiplier)
    return swept
