"""Writes the files that an imported config asks for. Writing them again replaces them."""

import contextlib
import csv
import io
import json
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from xrt.config.microbenchmarks.grammars import FOLDERS
from xrt.errors import InputError, StoreError
from xrt.report.microbenchmarks.columns import Result
from xrt.report.microbenchmarks.results import Results
from xrt.results import layout
from xrt.results.folder import Folder, write_file
from xrt.results.locations import child, without_keys
from xrt.results.run import Run
from xrt.wording import plural

_METRICS = "metrics_report.jsonl"


def check_folders(imported: Mapping[str, Any], place: Callable[[str], str | None]) -> None:
    """Rejects unwritable result folders up front. `place` returns None for a folder inside the run."""
    given = {at[key]: key for at in imported["benchmarks"].values() for key in FOLDERS if key in at}
    for name, key in given.items():
        if without_keys(name) != name:  # They would be stored with the run, or be missing on a resume.
            raise InputError(f"benchmarks: {key}: give a bucket's keys as variables, and not in its URI")
        try:
            if location := place(name):
                _probe(Folder(location))
        except (InputError, OSError, pa.ArrowException) as error:
            raise InputError(f"benchmarks: {key}: cannot write to {name}: {error}") from None


def _probe(folder: Folder) -> None:
    if (root := folder.on_disk) is None:
        folder.write(name := f".probe-{uuid.uuid4().hex}", b"")
        folder.remove(name)
        return
    nearest = next(filter(Path.exists, (root, *root.parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} is not a folder that you can write to")


def write_result_files(run: Run, place: Callable[[str], str], say: Callable[[str], None]) -> None:
    """The files hold only the cases that passed."""
    results, benchmarks = Results(run), run.config["imported"]["benchmarks"]
    mark = run.id[:10].upper()
    summary = child(run._folder.address, "summary.csv")
    tables: defaultdict[str, list[Result]] = defaultdict(list)
    reports: defaultdict[str, list[str]] = defaultdict(list)
    for stage, benchmark in benchmarks.items():
        name, found = benchmark["name"], list(results.of(stage, benchmark))
        if benchmark["is_current"]:
            tables[summary] += [({"benchmark": name} | at, of) for at, of in found]
        if "csv_path" in benchmark:
            suffix = "csv" if benchmark["family"] == "sliced" else "tsv"
            number = stage.removeprefix(name).replace("_", "-")
            tables[child(place(benchmark["csv_path"]), f"t_{name}_{mark}{number}.{suffix}")] += found
        if "xlml_metrics_dir" in benchmark:
            reports[place(benchmark["xlml_metrics_dir"])] += (_line(name, mark, *result) for result in found)
    with _writing(run):
        for location, rows in tables.items():
            if rows:
                write_file(location, _table(rows, "," if location == summary else "\t"))
                say(f"Wrote {without_keys(location)}")
        for location, lines in reports.items():
            if lines:
                write_file(
                    child(location, _METRICS), "".join([*_of_other_runs(location, mark), *lines]).encode()
                )
                say(f"Wrote {without_keys(child(location, _METRICS))}")
        for location in _copy_traces(run, benchmarks, place):
            say(f"Wrote traces under {without_keys(location)}")
    if results.left_out:
        say(f"Those files leave out {plural(results.left_out, 'case')} that the config does not describe.")


def _table(results: Sequence[Result], delimiter: str) -> bytes:
    names = dict.fromkeys(name for part in (0, 1) for result in results for name in result[part])
    writer = csv.DictWriter(text := io.StringIO(), names, delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(about | metrics for about, metrics in results)
    return text.getvalue().encode()


def _line(name: str, mark: str, about: Mapping[str, Any], metrics: Mapping[str, Any]) -> str:
    dimensions = {key: str(value) for key, value in about.items() if value is not None}
    return (
        json.dumps({"metrics": metrics, "dimensions": dimensions | {"test_name": name, "xrt_run": mark}})
        + "\n"
    )


def _of_other_runs(location: str, mark: str) -> list[str]:
    """The lines to keep. accelerator-microbenchmarks appends to this file, so several runs share it."""
    folder = Folder(location)
    held = folder.read(_METRICS).to_pybytes().decode(errors="replace") if folder.exists(_METRICS) else ""
    return [f"{line}\n" for line in held.split("\n") if line and f'"xrt_run": "{mark}"' not in line]


def _copy_traces(run: Run, benchmarks: Mapping[str, Any], place: Callable[[str], str]) -> list[str]:
    written = []
    for stage, case_id in layout.keys_of(run.cases):
        benchmark, source = benchmarks.get(stage, {}), layout.trace_folder(stage, case_id)
        if given := benchmark.get("trace_dir") or benchmark.get("xprof_dir"):
            for name in run._folder.list(source):
                target = child(place(given), f"{source.removeprefix('traces/')}/{name}")
                write_file(target, run._folder.read(f"{source}/{name}").to_pybytes())
                written.append(place(given))
    return list(dict.fromkeys(written))


@contextlib.contextmanager
def _writing(run: Run) -> Iterator[None]:
    try:
        yield
    except (InputError, StoreError, OSError, pa.ArrowException) as error:
        raise StoreError(
            f"cannot write a result file: {error}\n"
            f"The run is kept in {run.out}, and `xrt resume` writes the file."
        ) from error
