"""Phrases that messages are built from."""

import difflib
import re
from collections.abc import Iterable, Sequence

_LISTED = 8
# What would steer a terminal, reverse the text after it, or cannot be encoded.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _NOT_TEXT.sub("?", text)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is not a known `what`, with the nearest one that is."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"unknown {what} '{name}'.{guess} Choose from: {', '.join(choices)}."


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    return f"{round(share * 100, 4):g}%"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Such as "hosts 1, 4". It stays short on a large pod."""
    more = f" and {len(numbers) - _LISTED} more" if len(numbers) > _LISTED else ""
    return f"{noun}{'' if len(numbers) == 1 else 's'} {', '.join(map(str, numbers[:_LISTED]))}{more}"
