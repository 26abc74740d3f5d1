"""Reads a stored run, finished or not."""

import json
import os
from functools import cached_property
from typing import Any

import pyarrow as pa

from xrt.errors import InputError
from xrt.results import layout
from xrt.results.folder import Folder
from xrt.results.tables import FORMAT_VERSION


class Run:
    """A run as it stood when it was loaded. Each table is read on first use."""

    def __init__(self, folder: Folder, manifest: dict[str, Any]) -> None:
        self._folder = folder
        self.out: str = folder.location
        self.status: str = manifest["status"]
        self.config: dict[str, Any] = manifest["config"]
        self.versions: dict[str, str] = manifest["versions"]
        # These stay unset until the hosts have been reserved, and have confirmed their platform.
        self.pod: dict[str, Any] | None = manifest.get("pod")
        self.platform: str | None = manifest.get("platform")
        self.ceilings: dict[str, Any] | None = manifest.get("ceilings")
        self._committed = set(layout.list_parts(folder, "cases"))

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @cached_property
    def cases(self) -> pa.Table:
        ended = self._read("cases")
        planned = self._read(layout.PLANNED)
        done = set(_keys(ended))
        waiting = pa.array([key not in done for key in _keys(planned)], pa.bool_())
        return pa.concat_tables([ended, planned.filter(waiting)], promote_options="default")

    @cached_property
    def hosts(self) -> pa.Table:
        return self._read("hosts")

    @cached_property
    def devices(self) -> pa.Table:
        return self._read("devices")

    @cached_property
    def timings(self) -> pa.Table:
        return self._read("timings")

    @cached_property
    def checks(self) -> pa.Table:
        return self._read("checks")

    @cached_property
    def metrics(self) -> pa.Table:
        return self._read("metrics")

    @cached_property
    def findings(self) -> pa.Table:
        return self._read("findings")

    @cached_property
    def events(self) -> pa.Table:
        return self._read("events")

    def _read(self, table: str) -> pa.Table:
        parts = layout.list_parts(self._folder, table)
        whole = [part for part in parts if part.startswith(layout.RUN_PREFIX) or part in self._committed]
        in_written_order = sorted(whole, key=lambda part: part.partition("-")[2])
        return layout.read_parts(self._folder, table, in_written_order)

    def __repr__(self) -> str:
        return f"Run({self.out!r}, status={self.status!r})"


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens the run in a folder or at a URI."""
    folder = Folder(os.fspath(path))
    where = f"{folder.location}/{layout.MANIFEST}"
    try:
        if not folder.exists(layout.MANIFEST):
            why = f"it has no {layout.MANIFEST}" if folder.exists() else "it does not exist"
            raise InputError(f"{folder.location} is not a run: {why}")
        manifest = json.loads(folder.read(layout.MANIFEST).to_pybytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{where} has format version {manifest['format_version']}, "
                f"and this xrt reads up to {FORMAT_VERSION}; upgrade xrt"
            )
        return Run(folder, manifest)
    except KeyError as error:
        raise InputError(f"{where} is not xrt's: it has no {error}") from None
    except (OSError, pa.ArrowException, ValueError, TypeError) as error:
        raise InputError(f"cannot read {where}: {error}") from None


def _keys(cases: pa.Table) -> list[tuple[str, str]]:
    return list(zip(cases["stage"].to_pylist(), cases["case_id"].to_pylist(), strict=True))
