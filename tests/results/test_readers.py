"""What every command that reads a run does with a damaged, strange or old one."""

import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from generated_run import Generator
from stored_runs import FORMAT_1, ODD_AS_SHOWN, with_odd_names
from support import finish, new_store
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.results.tables import Finding

pytestmark = pytest.mark.any_jax

READERS = {
    "show": "show RUN",
    "report": "report RUN --to OUT",
    "csv": "export RUN --format csv --to OUT",
    "perfetto": "export RUN --format perfetto --to OUT",
    "compare": "compare RUN RUN",
}
OF_ONE_RUN = [name for name in READERS if name != "compare"]
WRITERS = [line for line in READERS.values() if "OUT" in line]


def filled(line, run, out):
    return [str({"RUN": run, "OUT": out}.get(word, word)) for word in line.split()]


@pytest.fixture(params=READERS)
def read(request, tmp_path):
    return lambda run: CliRunner().invoke(app, filled(READERS[request.param], run, tmp_path / "out"))


@pytest.fixture
def run(tmp_path):
    generator = Generator(tmp_path / "run", hosts=4)
    generator.links(runs=50)
    generator.finish()
    return tmp_path / "run"


def truncate(part):
    part.write_bytes(part.read_bytes()[:100])


def flip_a_bit_of_a_sample(part):
    chunk = pq.read_metadata(part).row_group(0).column(pq.read_schema(part).get_field_index("seconds"))
    data = bytearray(part.read_bytes())
    data[chunk.dictionary_page_offset + 1000] ^= 1
    part.write_bytes(data)


def drop_a_column(part):
    pq.write_table(pq.read_table(part).drop_columns("seconds"), part)


def change_a_type(part):
    rows = pq.read_table(part)
    pq.write_table(rows.drop_columns("host").append_column("host", rows["host"].cast(pa.string())), part)


def delete(part):
    part.unlink()


@pytest.mark.parametrize("damage", [truncate, flip_a_bit_of_a_sample, drop_a_column, change_a_type, delete])
def test_a_damaged_part_is_named(read, run, damage, tmp_path):
    (part,) = (run / "timings").glob("case-*")
    damage(part)
    ended = read(run)
    assert (ended.exit_code, str(part) in ended.stderr, (tmp_path / "out").exists()) == (2, True, False)
    with pytest.raises(xrt.InputError, match=part.name):
        _ = xrt.load_run(run).timings


@pytest.mark.parametrize("table", ["hosts", "devices", "findings"])
def test_a_lost_part_that_belongs_to_no_case_is_named(run, table):
    (part := max((run / table).iterdir())).unlink()
    ended = CliRunner().invoke(app, ["show", str(run)])
    assert (ended.exit_code, f"{part} is missing" in ended.stderr) == (2, True)


def test_a_finished_run_that_has_lost_a_case_is_refused(read, run):
    max((run / "cases").glob("case-*")).unlink()
    ended = read(run)
    assert (ended.exit_code, f"{run}/cases has 0 of the run's 1 cases" in ended.stderr) == (2, True)


def test_a_run_that_lists_no_parts_and_has_lost_its_hosts_is_refused(tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    max((run / "hosts").iterdir()).unlink()
    ended = CliRunner().invoke(app, ["report", str(run)])
    assert (ended.exit_code, f"{run}/hosts lacks host 0" in ended.stderr) == (2, True)


def test_a_flood_of_notes_hides_no_other_kind(tmp_path):
    with new_store(tmp_path) as store:
        store.record([Finding("remark", f"number {at}") for at in range(30)] + [Finding("gate", "too slow")])
    shown = CliRunner().invoke(app, ["show", str(tmp_path)]).stdout
    assert "gate: too slow\n... and 20 more in the findings table" in shown


def test_a_case_that_a_driver_replaces_under_a_reader_is_no_damage(run):
    loaded = xrt.load_run(run)
    assert loaded.cases.num_rows == 1
    for part in run.glob("*/case-*"):
        part.unlink()
    assert loaded.timings.num_rows == 0


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"format_version": 99}, "has format version 99"),
        ({"format_version": "1"}, "is no number"),
        ({"status": "fine"}, "its status is 'fine'"),
        ({"versions": None}, "'versions' is not a mapping"),
        ({"conclusion": 3}, "'conclusion' is not text"),
        ({"notes": "one"}, "'notes' is not a list"),
        ({"contents": {}}, "do not count its cases"),
        ({"pod": None}, "does not describe its pod"),
        ("{}", "was not written by xrt"),
        ("{", "cannot read"),
        ("[]", "cannot read"),
    ],
)
def test_a_strange_manifest_is_named(read, run, change, expected):
    manifest = run / "run.json"
    is_text = isinstance(change, str)
    manifest.write_text(change if is_text else json.dumps(json.loads(manifest.read_text()) | change))
    ended = read(run)
    assert (ended.exit_code, str(manifest) in ended.stderr, expected in ended.stderr) == (2, True, True)


def test_a_folder_that_is_no_run_is_named(read, tmp_path):
    ended = read(tmp_path)
    assert (ended.exit_code, ended.stderr) == (2, f"xrt: {tmp_path} is not a run: it has no run.json\n")


# tests/analysis/test_compare.py has what `compare` makes of these two.
@pytest.mark.parametrize("read", OF_ONE_RUN, indirect=True)
def test_a_run_of_format_1_is_read(read):
    assert read(FORMAT_1).exit_code == 0


@pytest.mark.parametrize("read", OF_ONE_RUN, indirect=True)
def test_a_run_that_never_had_a_pod_is_read(read, tmp_path):
    new_store(tmp_path / "bare").close()
    assert read(tmp_path / "bare").exit_code == 0


@pytest.mark.parametrize("line", WRITERS)
@pytest.mark.parametrize("name", ["run.json", "timings/out", "cases/../run.json"])
def test_nothing_is_written_among_the_runs_own_files(line, name, tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    ended = CliRunner().invoke(app, filled(line, run, run / name))
    assert (ended.exit_code, "among the run's own files" in ended.stderr) == (2, True)
    assert xrt.load_run(run).timings.num_rows == 28


def test_names_cannot_steer_the_terminal(tmp_path):
    shown = CliRunner().invoke(app, ["show", str(with_odd_names(tmp_path))], color=True).stdout
    assert f"{ODD_AS_SHOWN}: {ODD_AS_SHOWN}" in shown
    assert "\x1b" not in shown + CliRunner().invoke(app, ["show", "\x1b[2J"], color=True).stderr


@pytest.mark.processes
@pytest.mark.parametrize("line", [*map(READERS.get, OF_ONE_RUN), "--help"])
def test_reading_imports_neither_jax_nor_ray(line, tmp_path):
    script = f"""
import sys, xrt
from xrt.cli.main import app
xrt.load_run({str(FORMAT_1)!r}).timings
app({filled(line, FORMAT_1, tmp_path / "out")!r}, standalone_mode=False)
print(sorted({{"jax", "ray"}} & sys.modules.keys()))
"""
    assert finish([sys.executable, "-c", script]).stdout.splitlines()[-1] == "[]"
