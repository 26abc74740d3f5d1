"""The errors that reach users as plain messages."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """The user asked for something that cannot be done as given. Commands exit with 2."""


class StoreError(Exception):
    """A run under way could not be written to. Commands exit with 3."""


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is not a known `what`, with the nearest one that is."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"unknown {what} '{name}'.{guess} Choose from: {', '.join(choices)}."
