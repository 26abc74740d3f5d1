"""Reads an entry of `benchmarks`, in the older grammar or the current one, into sweeps."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xrt.config import sweeps, values
from xrt.config.microbenchmarks import shapes
from xrt.config.microbenchmarks.benchmarks import (
    CURRENT,
    FAMILIES,
    MIB,
    OLDER,
    PARSERS,
    SAME_AS,
    SYNONYMS,
    Row,
)
from xrt.errors import InputError

FOLDERS = ("csv_path", "xlml_metrics_dir", "trace_dir", "xprof_dir")
STRUCTURE = ("benchmark_name", "benchmark_params", "benchmark_sweep_params", "name", "sweep", "csv_shapes")
OF_THE_ENTRY = (*STRUCTURE, *FOLDERS, "xprof_timing")
_MOST_KEYS = 64


@dataclass(frozen=True)
class Sweep:
    key: str  # Where it is written.
    axes: dict[str, Sequence[Any]]
    columns: Collection[str] = ()  # Those that come from a CSV file.

    @property
    def count(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def rows(self) -> Iterator[Row]:
        for chosen in itertools.product(*self.axes.values()):
            yield dict(zip(self.axes, chosen, strict=True))


@dataclass(frozen=True)
class Entry:
    key: str
    name: str
    is_current: bool
    given: Mapping[str, Any]  # With what `global` gives.
    inherited: Collection[str]  # From `global`.
    overridden: Collection[str]  # On the command line, which overrides sweeps and listed cases.

    @property
    def names(self) -> Mapping[str, str]:
        """The benchmarks of its grammar that we run, with their families."""
        return CURRENT if self.is_current else OLDER

    @property
    def family(self) -> str | None:
        family = self.names.get(self.name)
        if family == "sliced" and self.name != "ppermute":
            listed = (*self._mappings("benchmark_params"), *self._mappings("benchmark_sweep_params"))
            if any(_plain(name) == "mesh_shape" for _, at in (("", self.given), *listed) for name in at):
                return "mesh"
        return family

    def sweeps(self, config: Path) -> Iterator[Sweep]:
        """Later wins: the entry's own keys, a listed case or a CSV row, a sweep, an override."""
        flat = {name: value for name, value in self.given.items() if name not in OF_THE_ENTRY}
        own = _fixed(self.key, {name: flat[name] for name in flat if name not in self.overridden})
        last = _swept(self.key, {name: flat[name] for name in flat if name in self.overridden})
        if "num_runs" in last and self.family == "send_recv":
            last["n_repeats"] = last.pop("num_runs")
        self._check(own)
        if self.is_current:
            swept = _swept(f"{self.key}.sweep", self.given.get("sweep") or {}, step=1) | last
            for key, row in self._shapes(config):
                yield Sweep(key, own | _fixed(key, row) | swept, row)
            return
        listed, swept_over = self._mappings("benchmark_params"), self._mappings("benchmark_sweep_params")
        yield from (Sweep(key, own | _fixed(key, given) | last) for key, given in listed)
        yield from (Sweep(key, own | _swept(key, given) | last) for key, given in swept_over)
        if not listed and not swept_over:
            yield Sweep(self.key, own | last)

    def _check(self, own: Mapping[str, Sequence[Any]]) -> None:
        """Parses the entry's own values now, while an error can still name where each was written."""
        for name in FAMILIES[str(self.family)].parameters:
            if name in own and not str(value := own[name][0]).startswith(SAME_AS):
                values.parse(
                    f"{'global' if name in self.inherited else self.key}.{name}", PARSERS[name], value
                )

    def _mappings(self, name: str) -> list[tuple[str, Mapping[str, Any]]]:
        listed = self.given.get(name) or []
        if not isinstance(listed, list) or not all(isinstance(item, Mapping) for item in listed):
            raise InputError(f"{self.key}.{name}: expected a list of mappings of parameters")
        return [(f"{self.key}.{name}.{number}", item) for number, item in enumerate(listed)]

    def _shapes(self, config: Path) -> list[tuple[str, Row]]:
        key = f"{self.key}.csv_shapes"
        if (name := values.parse(key, values.optional(values.text), self.given.get("csv_shapes"))) is None:
            return [(self.key, {})]
        try:
            path = shapes.find(name, config)
            rows = shapes.read(path, FAMILIES[str(self.family)].parameters)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        return [(f"{key}: {path}: line {line}", row) for line, row in rows]


def entries(listed: object, shared: object, overridden: Sequence[list[str]]) -> list[Entry]:
    if not isinstance(shared, Mapping | None):
        raise InputError(f"global: expected a mapping of parameters, found {shared!r}")
    if not isinstance(listed, list) or not listed:
        raise InputError("benchmarks: expected a list of benchmarks")
    shared, found = _few("global", shared or {}), []
    for_all = {
        at[1]: shared[at[1]] for at in overridden if len(at) == 2 and at[0] == "global" and at[1] in shared
    }
    for number, given in enumerate(listed):
        key = f"benchmarks.{number}"
        name = given.get("benchmark_name", given.get("name")) if isinstance(given, Mapping) else None
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{key}: expected a mapping with a `benchmark_name` or a `name`")
        is_current = "benchmark_name" not in given
        if odd := [at for at in (STRUCTURE[1:3] if is_current else STRUCTURE[4:]) if at in given]:
            wanted = "benchmark_name" if is_current else "name"
            raise InputError(
                f"{key}.{odd[0]}: this key belongs to the other config format, whose entries have `{wanted}`"
            )
        spellings = {values.folded(known): known for known in (CURRENT if is_current else OLDER)}
        for_this = {at[2]: given[at[2]] for at in overridden if ".".join(at[:-1]) == key and at[2] in given}
        merged = {**shared, **_few(key, given), **for_all, **for_this}
        name = spellings.get(values.folded(name), name)
        found.append(
            Entry(key, name, is_current, merged, shared.keys() - given.keys(), {*for_all, *for_this})
        )
    return found


def _few(key: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Limits the number of keys, because each is copied into every case below it."""
    if len(given) > _MOST_KEYS:
        raise InputError(f"{key}: {len(given):,} keys are more than the limit of {_MOST_KEYS}")
    return given


def _plain(name: object) -> str:
    return str(name).removesuffix("_range").removesuffix("_list")


def _named(key: str, given: Mapping[str, Any], has_suffixes: bool) -> Iterator[tuple[str, str, Any]]:
    """Yields each parameter's canonical name, its key as written, and its value."""
    written: dict[str, str] = {}
    for name, value in _few(key, given).items():
        plain = _plain(name) if has_suffixes else str(name)
        plain = SYNONYMS.get(plain, plain)
        if written.setdefault(plain, name) != name:
            raise InputError(f"{key}: {written[plain]} and {name} are one parameter; give one of them")
        yield plain, f"{key}.{name}", value


def _fixed(key: str, given: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    return {name: [value] for name, _, value in _named(key, given, False) if value is not None}


def _swept(key: str, given: object, step: int | None = None) -> dict[str, Sequence[Any]]:
    """`step` is the default increment of a range."""
    if not isinstance(given, Mapping):
        raise InputError(f"{key}: expected a mapping of parameters, found {given!r}")
    axes: dict[str, Sequence[Any]] = {}
    for name, where, value in _named(key, given, True):
        if isinstance(value, Mapping):
            bounds = {bound: at for bound, at in value.items() if at is not None}
            bounds = {"increase_by": step} | bounds if step and "multiplier" not in bounds else bounds
            axes[name] = _range(where, name, bounds)
        elif value == []:
            raise InputError(f"{where}: an empty list leaves nothing to run")
        elif isinstance(value, str) and "," in value:
            axes[name] = sweeps.split(where, value)
        else:
            axes[name] = value if isinstance(value, list) else [value]
    return axes


def _range(key: str, name: str, bounds: Mapping[str, Any]) -> Sequence[Any]:
    if name != "data_size_mib":
        return sweeps.expand_range(key, values.integer(0), bounds, "increase_by")
    sizes = sweeps.expand_range(key, lambda value: round(PARSERS[name](value) * MIB), bounds, "increase_by")
    return [size / MIB for size in sizes]
