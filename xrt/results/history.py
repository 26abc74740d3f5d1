"""Reads many runs as one."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from xrt.errors import InputError
from xrt.results import layout
from xrt.results.folder import Folder
from xrt.results.locations import child, is_uri, split
from xrt.results.parts import reading
from xrt.results.run import Run, holds_run, lazy_table, load_run


class Runs:
    """Stored runs, the oldest first. Each table has the rows of all, and `run` names their folder."""

    def __init__(self, runs: Iterable[Run]) -> None:
        # A copy of a run is no more evidence than the run.
        self._runs = sorted(
            {run.id: run for run in runs}.values(), key=lambda run: (run.started or "", run.out)
        )

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, position: int) -> Run:
        return self._runs[position]

    @cached_property
    def runs(self) -> pa.Table:
        """A row for each run."""
        rows = [
            {"run_id": run.id, "run": name_of(run), "versions": json.dumps(run.versions)}
            | {name: getattr(run, name) for name in ("out", "started", "status", "platform")}
            for run in self._runs
        ]
        names = ("run_id", "run", "out", "started", "status", "platform", "versions")
        table = pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(names, pa.string())))
        return table.set_column(
            names.index("started"), "started", table["started"].cast(pa.timestamp("s", "UTC"))
        )

    hosts, devices, cases, timings, checks = map(
        lazy_table, ("hosts", "devices", "cases", "timings", "checks")
    )
    outputs, collectives, metrics = map(lazy_table, ("outputs", "collectives", "metrics"))
    findings, events = map(lazy_table, ("findings", "events"))

    def _read(self, name: str) -> pa.Table:
        tables = ((name_of(run), getattr(run, name)) for run in self._runs)
        named = [rows.append_column("run", pa.repeat(own, rows.num_rows)) for own, rows in tables]
        return pa.concat_tables(named, promote_options="default")

    def __repr__(self) -> str:
        return f"Runs({[name_of(run) for run in self._runs]})"


def name_of(run: Run) -> str:
    return split(run.out)[1]


def load_runs(*paths: str | os.PathLike[str]) -> Runs:
    """Each path or URI is a run, or a folder that has runs directly inside it."""
    if not paths:
        raise InputError("give at least one run, or a folder of runs")
    return Runs(run for path in paths for run in _runs_at(os.fspath(path)))


def _runs_at(location: str) -> Sequence[Run]:
    if holds_run(location):
        return [load_run(location)]
    folder = Folder(location)
    with reading(folder.location):
        names = [] if folder.on_disk and folder.on_disk.is_file() else folder.list()
    if set(names) >= {"cases", layout.PLANNED}:
        return [load_run(location)]  # It says what the run lacks.
    inside = [child(folder.address, name) for name in names if not name.startswith(".")]
    folders = [at for at in inside if is_uri(at) or os.path.isdir(at)]  # noqa: PTH112 - pathlib can raise.
    if runs := [load_run(at) for at in folders if holds_run(at) or Folder(at).exists(layout.PLANNED)]:
        return runs
    if not names:
        return [load_run(location)]
    raise InputError(f"{folder.location} is not a run, and no folder directly inside it is one")
