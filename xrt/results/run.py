"""Reads a stored run, finished or not."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from xrt.errors import InputError
from xrt.redaction import shown_variables
from xrt.results import layout
from xrt.results.folder import Folder
from xrt.results.locations import child, split, without_keys
from xrt.results.parts import Batch, Part, reading
from xrt.results.tables import FORMAT_VERSION, with_run_id

_ROWS_A_BATCH, _PARTS_A_BATCH = 2**17, 32
_REQUIRED = ("config", "versions")
_SHAPE = dict.fromkeys([*_REQUIRED, "pod", "ceilings", "contents", "sides"], dict) | {
    "platform": str,
    "conclusion": str,
    "notes": list,
}
_KIND_NAMES = {dict: "a mapping", list: "a list", str: "text"}


def lazy_table(name: str) -> "cached_property[pa.Table]":
    """For a class with a method `_read`."""
    return cached_property(lambda owner: owner._read(name))


class Run:
    """A run as it stood when it was loaded. Each table is read on first use."""

    def __init__(self, folder: Folder, manifest: dict[str, Any]) -> None:
        self._folder = folder
        self.out: str = folder.location
        self._stated: str = manifest["status"]
        self.config: dict[str, Any] = manifest["config"]
        if isinstance(out := self.config.get("out"), str):
            self.config["out"] = without_keys(out)  # An older run stored it as it was typed.
        self.versions: dict[str, str] = manifest["versions"]
        # These stay unset until the hosts have been reserved, and have confirmed their platform.
        self.pod: dict[str, Any] | None = manifest.get("pod")
        self.platform: str | None = manifest.get("platform")
        self.ceilings: dict[str, Any] | None = manifest.get("ceilings")
        self.conclusion: str | None = manifest.get("conclusion")
        # Of `xrt ab`: each side's config, and the overrides that were `given` for it.
        self.sides: dict[str, Any] = manifest.get("sides") or {}
        configs = [side["config"] for side in self.sides.values()] or [self.config]
        self.drill: str | None = next(filter(None, (at.get("drill", {}).get("kind") for at in configs)), None)
        self._notes: list[str] = manifest.get("notes") or []
        self.id = layout.id_of(manifest)
        self.started: str | None = manifest.get("started")
        self._started_in: str | None = manifest.get("working_directory")
        self._contents: dict[str, Any] = manifest.get("contents") or {"cases": 0, "parts": []}
        self._case_parts = layout.list_parts(folder, "cases")

    @cached_property
    def status(self) -> str:
        """Whatever run.json says, a run passes only if its cases did. In `xrt ab`, only side B counts."""
        if self._stated != "passed":
            return self._stated
        rows = (row for case in self._committed.values() for row in case.to_pylist())
        held = {row["status"] for row in rows if row.get("side") != "a"}
        return "failed" if "failed" in held else "incomplete" if "error" in held else "passed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @cached_property
    def cases(self) -> pa.Table:
        ended = layout.joined("cases", self._committed.values())
        planned = self._read(layout.PLANNED)
        done = set(layout.keys_of(ended))
        waiting = pa.array([key not in done for key in layout.keys_of(planned)], pa.bool_())
        return with_run_id(
            pa.concat_tables([ended, planned.filter(waiting)], promote_options="default"), self.id
        )

    @cached_property
    def hosts(self) -> pa.Table:
        """Hides secrets in the flags, which older runs stored and no report may repeat."""
        hosts = self._read("hosts")
        stored = hosts["flags"].to_pylist()
        shown = {at: at and json.dumps(shown_variables(json.loads(at))) for at in set(stored)}
        column = pa.array([shown[at] for at in stored], pa.string())
        return hosts.set_column(hosts.column_names.index("flags"), "flags", column)

    devices, timings, checks, outputs = map(lazy_table, ("devices", "timings", "checks", "outputs"))
    collectives, metrics, findings, events = map(lazy_table, ("collectives", "metrics", "findings", "events"))

    @cached_property
    def _committed(self) -> dict[str, pa.Table]:
        found, ended_with = layout.committed(self._folder, self._case_parts), self._contents["cases"]
        if len(found) < ended_with:
            where = child(self.out, "cases")
            raise InputError(
                f"{where} has {len(found)} of the run's {ended_with} cases, so the run is damaged"
            )
        return found

    def _batches(self, table: str) -> Iterator[Batch]:
        """A few whole cases at a time, so that a large run is never all in memory."""
        parts: list[Part] = []
        rows = 0
        for part in layout.each_part(self._folder, table, self._parts(table)):
            if rows and (rows + part.rows > _ROWS_A_BATCH or len(parts) >= _PARTS_A_BATCH):
                yield Batch(parts)
                parts, rows = [], 0
            parts.append(part)
            rows += part.rows
        if rows:
            yield Batch(parts)

    def _timings_in_batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        return (batch.select(columns).combine_chunks() for batch in self._batches("timings"))

    def _checks_in_batches(self) -> Iterator[pa.Table]:
        return (layout.joined("checks", map(Part.read, batch.parts)) for batch in self._batches("checks"))

    def _read(self, table: str) -> pa.Table:
        return with_run_id(layout.read_parts(self._folder, table, self._parts(table)), self.id)

    def _parts(self, table: str) -> list[str]:
        with reading(child(self.out, table)):
            parts = layout.list_parts(self._folder, table)
            self._confirm_whole(table, set(parts))
        return [part for part in parts if part.startswith(layout.RUN_PREFIX) or part in self._committed]

    def _confirm_whole(self, table: str, parts: set[str]) -> None:
        """A driver that replaces a case removes its commit first, so only a committed part can be lost."""
        missing = {
            at for at, case in self._committed.items() if at not in parts and layout.commits(case, table)
        }
        lost = missing and missing.intersection(layout.list_parts(self._folder, "cases"))
        lost |= {at.partition("/")[2] for at in self._contents["parts"] if at.startswith(f"{table}/")} - parts
        if lost:
            raise InputError(f"{child(self.out, f'{table}/{min(lost)}')} is missing, so the run is damaged")

    def __repr__(self) -> str:
        return f"Run({self.out!r}, status={self.status!r})"


def refuse_own_files(run: Run, to: str) -> None:
    """A file written over run.json, or into a table's folder, would spoil the run."""
    parent, name = split(to)
    above, folder = split(parent)
    for place, taken in ((parent, name == layout.MANIFEST), (above, folder in layout.FOLDER_SCHEMAS)):
        if taken and split(child(without_keys(place), "_")) == split(child(run.out, "_")):
            raise InputError(f"--to: {without_keys(to)} is among the run's own files; choose another place")


def holds_run(location: str) -> bool:
    folder = Folder(location)
    try:
        return folder.exists(layout.MANIFEST)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {folder.location}: {error}") from None


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens the run in a folder or at a URI."""
    return read_run(Folder(os.fspath(path)))


def read_run(folder: Folder) -> Run:
    where = child(folder.location, layout.MANIFEST)
    try:
        if not folder.exists(layout.MANIFEST):
            why = f"it has no {layout.MANIFEST}" if folder.exists() else "it does not exist"
            raise InputError(f"{folder.location} is not a run: {why}")
        manifest = json.loads(folder.read(layout.MANIFEST).to_pybytes())
        if not isinstance(manifest["format_version"], int | float):
            raise ValueError(f"its format_version is {manifest['format_version']!r}, which is no number")
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{where} has format version {manifest['format_version']}, "
                f"and this xrt reads up to {FORMAT_VERSION}; upgrade xrt"
            )
        _confirm_shape(manifest)
        return Run(folder, manifest)
    except KeyError as error:
        raise InputError(f"{where} was not written by xrt: it has no {error}") from None
    except (OSError, pa.ArrowException, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {where}: {error}") from None


def _confirm_shape(manifest: dict[str, Any]) -> None:
    if manifest["status"] not in ("passed", "failed", "incomplete"):
        raise ValueError(f"its status is {manifest['status']!r}")
    given = {name: value for name, value in manifest.items() if value is not None or name in _REQUIRED}
    for name, kind in _SHAPE.items():
        if name in given and not isinstance(given[name], kind):
            raise ValueError(f"its '{name}' is not {_KIND_NAMES[kind]}")
    match given.get("contents"):
        case None | {"cases": int(), "parts": list()}:
            pass
        case _:
            raise ValueError("its 'contents' do not count its cases and list its parts")
    if "platform" in given and not {"kind", "hosts", "slices"} <= given.get("pod", {}).keys():
        raise ValueError("it has a platform, and does not describe its pod")
