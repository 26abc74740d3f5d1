"""Parses YAML, and refuses what is ambiguous or would be too large with its aliases expanded."""

import re
from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from xrt.config.limits import MAX_CASES, MAX_DEPTH, MAX_VALUES
from xrt.redaction import without_assigned_secrets
from xrt.wording import first_line

# YAML reads 010 in base 8 and 1:30 in base 60.
_ODD_BASE = re.compile(r"[-+]?(0[\d_]+|\d[\d_]*(:[0-5]?\d)+(\.\d*)?)")
_WHOLE = re.compile(r"0|[1-9][0-9]{0,17}")
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_TAG = "tag:yaml.org,2002:"
_CHARACTERS_A_VALUE = 64  # A long text counts as several, since each alias of it is read again.
_MERGE = object()


def parse(text: str) -> Any:
    """Raises ValueError with the line number. An alias returns the same object as its anchor."""
    builder = _Builder()
    try:
        for event in yaml.parse(text, yaml.CSafeLoader):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        raise ValueError(f"line {mark.line + 1}: {_cause(str(error.problem), text, mark.line)}") from None
    except yaml.YAMLError as error:
        raise ValueError(first_line(error)) from None
    return builder.document


def _cause(problem: str, text: str, number: int) -> str:
    if "nesting depth" in problem:  # The scanner reads ahead of the builder.
        return _TOO_DEEP
    lines = text.splitlines()[: number + 1] or [""]
    if re.match(r" *\t", lines[-1]):
        return "this line is indented with a tab; use spaces"
    # A pasted no-break space is invisible, and the parser fails only on a later line.
    if odd := [at for at, line in enumerate(lines, start=1) if re.search(r"(^ *|[:-])\xa0", line)]:
        return f"{problem}; line {odd[0]} has a no-break space where YAML needs a plain one"
    return f"{problem}, in {without_assigned_secrets(lines[-1]).strip()[:40]!r}"


@dataclass
class _Open:
    """A list or a mapping whose end is still to come."""

    is_mapping: bool
    anchor: str | None
    values_before: int
    children: list[Any] = field(default_factory=list)  # Of a mapping, its keys and values in turn.
    height: int = 1
    key: str = ""
    key_lines: dict[str, int] = field(default_factory=dict)

    @property
    def wants_key(self) -> bool:
        return self.is_mapping and len(self.children) % 2 == 0


class _Builder:
    """Replaces PyYAML's builder, which cannot count values or name a key, and takes three times as long."""

    def __init__(self) -> None:
        self.document: Any = None
        self._scalars = yaml.SafeLoader("")
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # With how many values and levels it has.
        self._values = self._documents = 0

    def take(self, event: Any) -> None:
        if isinstance(event, yaml.ScalarEvent):
            value, weight = self._scalar(event), 1 + len(event.value) // _CHARACTERS_A_VALUE
            if event.anchor:
                self._anchors[event.anchor] = value, weight, 0
            self._add(event, value, weight, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            if event.tag:
                self._refuse(event, f"the tag {event.tag} is not supported")
            if len(self._open) == MAX_DEPTH:
                self._refuse(event, _TOO_DEEP)
            self._open.append(_Open(isinstance(event, yaml.MappingStartEvent), event.anchor, self._values))
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = self._open.pop()
            value = self._mapping(event, ended.children) if ended.is_mapping else ended.children
            if ended.anchor:
                self._anchors[ended.anchor] = value, self._values - ended.values_before + 1, ended.height
            self._add(event, value, 1, ended.height)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, f"*{event.anchor} refers to no complete anchor above it")
            self._add(event, *self._anchors[event.anchor])
        elif isinstance(event, yaml.DocumentStartEvent):
            self._documents += 1
            if self._documents > 1:
                self._refuse(event, "a second document starts here; a file holds one")

    def _scalar(self, event: Any) -> Any:
        """1e3 is a number, and a date is text."""
        text, tag = event.value, event.tag
        if tag is None and event.style:
            return text
        if tag is None and _WHOLE.fullmatch(text):
            return int(text)
        if tag is None and _EXPONENT.fullmatch(text):
            return float(text)
        if tag != f"{_TAG}str" and _ODD_BASE.fullmatch(text):
            self._refuse(event, f"{text} is ambiguous; write a plain decimal number, or quote it as text")
        if tag not in (None, f"{_TAG}str", f"{_TAG}int", f"{_TAG}float"):
            self._refuse(event, f"the tag {tag} is not supported")
        tag = tag or self._scalars.resolve(yaml.ScalarNode, text, (True, False))
        if (kind := tag.removeprefix(_TAG)) not in ("int", "float", "bool", "null"):
            return _MERGE if kind == "merge" and self._open and self._open[-1].wants_key else text
        try:
            return self._scalars.yaml_constructors[tag](self._scalars, yaml.ScalarNode(tag, text))
        except (ValueError, IndexError):
            self._refuse(event, f"{text[:40]!r} is not a number that can be read")

    def _mapping(self, event: Any, children: list[Any]) -> dict[Any, Any]:
        own = dict(zip(children[::2], children[1::2], strict=True))
        shared = own.pop(_MERGE, [])
        merged: dict[Any, Any] = {}
        for source in reversed(shared if isinstance(shared, list) else [shared]):
            if not isinstance(source, dict):
                self._refuse(event, "<< takes a mapping, or a list of them")
            merged |= source
        return merged | own

    def _add(self, event: Any, value: Any, values: int, height: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            self._refuse(event, f"with aliases expanded, there are more than {MAX_VALUES:,} values")
        if not self._open:
            self.document = value
            return
        parent = self._open[-1]
        if height:
            parent.height = max(parent.height, height + 1)
            if len(self._open) + height > MAX_DEPTH:
                self._refuse(event, _TOO_DEEP)
        if parent.wants_key:
            if height:
                self._refuse(event, "a key must be plain text")
            parent.key = "<<" if value is _MERGE else str(value)
            if first := parent.key_lines.get(parent.key):
                self._refuse(event, f"found duplicate key {parent.key}, which is also on line {first}")
            parent.key_lines[parent.key] = event.start_mark.line + 1
        elif len(parent.children) == MAX_CASES and not parent.is_mapping:
            self._refuse(event, f"the list has more than {MAX_CASES:,} values")
        parent.children.append(value)

    def _refuse(self, event: Any, problem: str) -> NoReturn:
        key = ".".join(at.key if at.is_mapping else str(len(at.children)) for at in self._open).rstrip(".")
        raise ValueError(f"line {event.start_mark.line + 1}: {problem}{f' (at {key})' if key else ''}")
