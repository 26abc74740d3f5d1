"""Phrases that messages are built from."""

import difflib
from collections.abc import Iterable, Sequence

_LISTED = 8


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is not a known `what`, with the nearest one that is."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"unknown {what} '{name}'.{guess} Choose from: {', '.join(choices)}."


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Such as "hosts 1, 4". It stays short on a large pod."""
    more = f" and {len(numbers) - _LISTED} more" if len(numbers) > _LISTED else ""
    return f"{noun}{'' if len(numbers) == 1 else 's'} {', '.join(map(str, numbers[:_LISTED]))}{more}"
