"""`xrt.param`: one parameter of a stage kind, and how a config's value becomes its own."""

import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal

from xrt.config import values

Parser = Callable[[object], Any]
# "checkpoint" is for weights that are pinned as NAME@VERSION.
Unit = Literal["bytes", "checkpoint"]
Load = Literal["device", "pod", "fixed"]
Label = Literal["always", "heading", "value"]


@dataclass(frozen=True)
class When:
    """The cases that a parameter applies to."""

    words: str  # They follow "applies only".
    holds: Callable[[Any], object]  # Of the stage, before it is settled.


@dataclass(frozen=True)
class Parameter:
    default: object
    about: str = ""
    unit: Unit | None = None
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    load: Load = "fixed"
    label: Label | None = None
    is_duration: bool = False
    when: When | None = None
    parse: Parser | None = None
    takes_mapping: bool = False
    is_required: bool = False

    def parsed(self, value: object) -> Any:
        assert self.parse
        if value is None and self.is_required:
            raise ValueError("it has no default, so give a value")
        return self.parse(value)

    def typed(self, name: str, hint: Any) -> "Parameter":
        """With the parser that its annotation implies, unless it has its own."""
        if self.parse:
            return self
        kinds = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, UnionType) else (hint,)
        whole = values.integer(self.minimum)
        parsers: dict[object, Parser] = {
            int: (lambda at: whole(values.size(at))) if self.unit == "bytes" else whole,
            float: values.real(self.minimum),
            bool: values.switch,
            str: values.choice(name, self.choices) if self.choices else values.text,
        }
        kind, *others = [at for at in kinds if at is not NoneType] or [NoneType]
        if others or kind not in parsers:
            raise TypeError(f"{name} must be an int, a float, a bool or a str, or one of them | None")
        if (self.choices and kind is not str) or (kind is not int and (self.unit or self.load != "fixed")):
            raise TypeError(f"{name}: `choices` are for a str, and `unit` and `load` for an int")
        if NoneType in kinds:
            return replace(self, parse=values.optional(parsers[kind], *["auto"] * (kind in (int, float))))
        return replace(self, parse=parsers[kind], is_required=self.default is None)


def param(
    default: object = None,
    *,
    about: str = "",
    unit: Unit | None = None,
    choices: Iterable[str] = (),
    minimum: int | None = None,
    load: Load | None = None,
    label: Label | None = None,
    is_duration: bool = False,
    when: When | None = None,
    parse: Parser | None = None,
    takes_mapping: bool = False,
) -> Any:
    """Declares a parameter of a `Stage`. `default` is written as in a config, and may be a sweep.

    A scaling sweep fits the `load` of each "device", which a size is by default, or of the whole "pod".
    A case's name shows a parameter that varies as name=value. With a `label` it shows the "value" alone,
    or does so "always", as for a size, or gives it to the stage's "heading" if all cases share it.
    `is_duration` marks the seconds that a case lasts. `parse` replaces the annotation's parser.
    With `takes_mapping`, it is also given a mapping, which would otherwise be read as a range.
    """
    for name, given, known in (("unit", unit, Unit), ("load", load, Load), ("label", label, Label)):
        if given not in (None, *typing.get_args(known)):
            raise ValueError(f"{name} must be one of {', '.join(typing.get_args(known))}; found {given!r}")
    listed, load = tuple(choices), load or ("device" if unit == "bytes" else "fixed")
    about, label = (
        about or ", ".join(listed),
        label or ("always" if unit == "bytes" and load != "fixed" else None),
    )
    return Parameter(
        default, about, unit, listed, minimum, load, label, is_duration, when, parse, takes_mapping
    )
