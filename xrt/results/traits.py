"""What a stage kind declares of a case. It is stored with the case, so no reader need know the kind."""

import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class Traits(TypedDict):
    units: dict[str, str]  # By parameter, as given to `xrt.param`.
    labels: dict[str, str]
    load: list[str]  # The parameters that say how much work it is.
    target: NotRequired[str]  # The user's function that it checks. A run cannot pass without it.
    is_fixed: NotRequired[bool]  # More hosts do not add to what it measures, so it has no speed-up.
    judges_own_speed: NotRequired[bool]  # Then `accept` leaves its timings alone, and never repeats it.
    shows_ran: NotRequired[bool]  # The summary gives its `ran`.


def described(case: Mapping[str, Any]) -> dict[str, Any]:
    """A row of `cases`, with its JSON columns parsed."""
    texts = {name: case.get(name) for name in ("params", "base_params", "input_shapes", "traits")}
    parsed = {name: json.loads(text) for name, text in texts.items() if text}
    return dict(case) | {"traits": Traits(units={}, labels={}, load=[])} | parsed


def sizes_of(traits: Traits) -> list[str]:
    """The parameters that a sweep over sizes varies."""
    return [name for name in traits["load"] if traits["units"].get(name) == "bytes"]
