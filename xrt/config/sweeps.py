"""Expands one parameter's list or range into its values."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xrt.config import values
from xrt.config.interpolation import interpolates
from xrt.config.limits import MAX_CASES, check_case_count
from xrt.errors import InputError
from xrt.wording import unknown

Parser = Callable[[object], Any]
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+\s*[a-zA-Z]*")
_DECIMAL_COMMA = re.compile(r"(^|,)\s*\d+,\d+\s*[kmgtKMGT]")


def expand(key: str, parser: Parser, given: object, takes_mapping: bool = False) -> list[Any]:
    """The parsed values in order, each once. A parser returns a list for a word that stands for several."""
    if isinstance(given, Mapping) and not (takes_mapping and not _is_range(given)):
        return list(expand_range(key, parser, given))
    items = given if isinstance(given, list | tuple | range) else _listed(key, parser, given)
    if not items:
        raise InputError(f"{key}: an empty list leaves nothing to run")
    parsed = [values.parse(key, parser, item) for item in items]
    return list(dict.fromkeys(one for item in parsed for one in (item if isinstance(item, list) else [item])))


def check_counts(stages: Mapping[str, Any]) -> None:
    """Counts what is written, which needs no JAX. The planner counts again, with the kinds' defaults."""
    total = 0
    for name, stage in stages.items():
        if not isinstance(stage, Mapping):
            continue
        shared = _lengths(f"stages.{name}", stage)
        listed = stage["cases"] if isinstance(stage.get("cases"), list) else [{}]
        for number, item in enumerate(listed):
            own = _lengths(f"stages.{name}.cases.{number}", item) if isinstance(item, Mapping) else {}
            check_case_count(f"stages.{name}", count := math.prod((own | shared).values()))
            check_case_count("stages", total := total + count)


def _lengths(key: str, parameters: Mapping[str, Any]) -> dict[str, int]:
    def length(name: str, given: object) -> int:
        if isinstance(given, str) and re.fullmatch(r"\d[\w.,\s]*", given):
            given = given.rstrip(", ").split(",")
        if isinstance(given, Mapping) and _is_range(given) and not interpolates(given):
            return len(expand_range(f"{key}.{name}", _count_or_size, given))
        return len(set(map(str, given))) if isinstance(given, list) else 1

    return {name: length(name, given) for name, given in parameters.items() if name != "cases"}


def _is_range(given: Mapping[str, object]) -> bool:
    return "start" in given and "end" in given


def _count_or_size(value: object) -> int:
    return 0 if values.whole_number(value) == 0 else values.size(value)


def _listed(key: str, parser: Parser, given: object) -> Sequence[object]:
    """Commas make a list, unless the parameter takes text with a comma in it, or they join a=1,b=2."""
    if isinstance(given, str) and "," in given and "=" not in given:
        try:
            parser(given)
        except ValueError:
            return split(key, given)
    return [given]


def split(key: str, text: str) -> list[str]:
    if _THOUSANDS.fullmatch(text.strip()) or _DECIMAL_COMMA.search(text):
        raise InputError(
            f"{key}: {text} could be one number or a list. "
            "Write a number with no comma, and a list in brackets with a unit on each size"
        )
    return [item.strip() for item in text.strip().removesuffix(",").split(",")]


def expand_range(key: str, parser: Parser, given: Mapping[str, object], step: str = "step") -> Sequence[int]:
    """`step` is the key of the increment."""
    known = ("start", "end", "multiplier", step)
    for name in given:
        if name not in known:
            raise InputError(f"{key}: {unknown('range key', name, known)}")
    if set(given) not in ({"start", "end", "multiplier"}, {"start", "end", step}):
        raise InputError(f"{key}: a range needs start, end, and one of multiplier and {step}")
    start, end = (values.parse(f"{key}.{name}", parser, given[name]) for name in ("start", "end"))
    if not (isinstance(start, int) and isinstance(end, int)):
        raise InputError(f"{key}: only whole numbers and sizes can be swept by a range; use a list")
    if start > end:
        raise InputError(f"{key}: the range starts at {given['start']}, after its end {given['end']}")

    if step in given:
        if (plain := values.number(given[step])) is not None and plain <= 0:
            raise InputError(f"{key}.{step}: a step of {given[step]} never reaches the end")
        stride = values.parse(f"{key}.{step}", parser, given[step])
        if not isinstance(stride, int):
            raise InputError(f"{key}.{step}: expected a number, found {given[step]!r}")
        if (end - start) // stride >= MAX_CASES:
            raise InputError(f"{key}: the range has more than {MAX_CASES:,} values")
        return range(start, end + 1, stride)

    multiplier = values.parse(f"{key}.multiplier", _multiplier, given["multiplier"])
    if start == 0:
        raise InputError(f"{key}.start: multiplying 0 never reaches the end")
    swept = [start]
    while swept[-1] * multiplier <= end:
        swept.append(swept[-1] * multiplier)
    return swept


def _multiplier(value: object) -> int:
    try:
        return values.integer(2)(value)
    except ValueError as error:
        never_ends = (found := values.number(value)) is not None and found <= 1
        raise ValueError(f"{error}{', so the range never ends' if never_ends else ''}") from None
