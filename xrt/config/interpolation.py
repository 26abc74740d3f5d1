"""Follows `${key}` references before OmegaConf does, which would expand any number of them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from xrt.config.limits import MAX_DEPTH, MAX_INTERPOLATED
from xrt.errors import InputError

Key = tuple[str, ...]
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([^\s${}:]+)\s*\}")


def interpolates(value: Any) -> bool:
    return "${" in repr(value)


def escaped(value: Any) -> Any:
    """So that OmegaConf reads text as it stands."""
    if isinstance(value, Mapping):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def check_references(raw: Mapping[str, Any]) -> None:
    """Refuses a cycle, and references that multiply."""
    left = MAX_INTERPOLATED

    def follow(key: Key, text: str, trail: list[Key]) -> None:
        nonlocal left
        if key in trail:
            cycle = " -> ".join(map(".".join, [*trail[trail.index(key) :], key]))
            raise InputError(f"{'.'.join(key)}: Recursive interpolation: {cycle}")
        trail = [*trail, key]
        for dots, path in _REFERENCE.findall(text):
            target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", path))
            for place, found in _texts(_at(raw, target), target):
                if (left := left - 1) < 0 or len(trail) > MAX_DEPTH:
                    raise InputError(
                        f"{'.'.join(trail[0])}: interpolations may copy {MAX_INTERPOLATED:,} values in all, "
                        f"through up to {MAX_DEPTH} steps, and this goes past that"
                    )
                follow(place, found, trail)

    for key, text in _texts(raw, ()) if interpolates(raw) else ():
        if "${" in text:
            follow(key, text, [])


def _texts(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(item, (*key, str(name)))
    else:
        yield key, value if isinstance(value, str) else ""


def _at(value: Any, key: Key) -> Any:
    """None for a key that is not there, which OmegaConf then names."""
    for name in key:
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, Mapping):
            value = value.get(name)
        else:
            return value
    return value
