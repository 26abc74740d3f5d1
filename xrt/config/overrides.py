"""`key=value` on the command line."""

from typing import Any

from xrt.config import strict_yaml
from xrt.errors import InputError
from xrt.wording import plural, unknown

# Paths and variables are taken as typed: YAML would read out=2026_01 as the number 202601.
PATH_KEYS = ("out", "pipeline", "accept.baseline", "pod.python")
_PATH_ENDINGS = ("csv_path", "csv_shapes", "_dir")  # In an accelerator-microbenchmarks file.


def key_of(override: str) -> list[str]:
    key, equals, _ = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"expected an override like pod.hosts=4, found '{override}'")
    return key.split(".")


def apply(raw: Any, override: str) -> None:
    """Replaces the value whole, so that a list can take the place of a range."""
    *parents, name = key_of(override)
    key, _, text = override.partition("=")
    for parent, child in zip(parents, [*parents[1:], name], strict=False):
        place = _place(raw, parent, key)
        held = raw[place] if isinstance(raw, list) else raw.get(place)
        if isinstance(held, list) and held and isinstance(held[0], dict) and not child.isdecimal():
            raise InputError(f"{key}: {parent} is a list; give an item's number, such as {parent}.0")
        if not (isinstance(held, dict) or (isinstance(held, list) and child.isdecimal())):
            raw[place] = {}
        raw = raw[place]
    if (
        (key in PATH_KEYS or name.endswith(_PATH_ENDINGS) or parents == ["pod", "env"])
        and text != "null"
        and not text.startswith(("'", '"'))
    ):
        raw[name] = text
    elif parents == ["stages"] and text == "null" and isinstance(raw, dict):
        if name not in raw:
            raise InputError(f"cannot remove an {unknown('stage', name, map(str, raw))}")
        del raw[name]
    else:
        try:
            raw[_place(raw, name, key)] = strict_yaml.parse(text)
        except ValueError as error:
            if key_of(override)[:2] == ["pod", "env"]:  # It may hold a secret, which YAML's message quotes.
                raise InputError(f"cannot read the value of {key} as YAML; check its quotes") from None
            problem = str(error).removeprefix("line 1: ")
            raise InputError(f"cannot read the override '{override}': {problem}") from None


def _place(container: object, name: str, key: str) -> Any:
    if not isinstance(container, list):
        return name
    if int(name) >= len(container):
        raise InputError(f"{key}: the list has {plural(len(container), 'item')}, numbered from 0")
    return int(name)
