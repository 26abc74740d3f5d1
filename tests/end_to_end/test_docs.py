import re
import shlex
import shutil
import sys
from dataclasses import asdict

import duckdb
import follow_guides
import pytest
from benches import sweep
from generated_run import generate
from stored_runs import FORMAT_1, with_cases
from support import ROOT, documented, finish
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.config.load import load_config, suite_config
from xrt.results.store import RunStore
from xrt.results.tables import SCHEMAS
from xrt.stages.spmd.checks import CHECKS

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "cluster" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_example_config_shows_the_defaults(tmp_path):
    (tmp_path / "example.yaml").write_text(documented("configuration.md", "yaml"))
    config = load_config(tmp_path / "example.yaml")
    assert {**asdict(config), "stages": None} == {**asdict(load_config("smoke")), "stages": None}
    assert [len(sweep(config, name)) for name in config.stages] == [2, 12, len(CHECKS)]


@pytest.mark.parametrize("line", documented("configuration.md", "sh").splitlines())
def test_the_example_overrides_plan(line):
    assert CliRunner().invoke(app, shlex.split(line, comments=True)[1:]).exit_code == 0


@pytest.mark.parametrize("line", documented("microbenchmarks.md", "sh").splitlines())
def test_the_example_of_their_grammar_plans(line, tmp_path, monkeypatch):
    (tmp_path / "theirs.yaml").write_text(documented("microbenchmarks.md", "yaml"))
    monkeypatch.chdir(tmp_path)
    assert "4 cases on" in CliRunner().invoke(app, shlex.split(line, comments=True)[1:]).stdout


def test_the_tables_are_documented_as_they_are():
    rows = re.findall(
        r"^\| `(\w+)` \|.*\| (.*) \|$", (ROOT / "docs" / "results.md").read_text(), re.MULTILINE
    )
    listed = {table: [*columns.split(", "), "attempt", "run_id"] for table, columns in rows}
    assert listed == {table: schema.names for table, schema in SCHEMAS.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert targets
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_to_headings_find_them(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", file.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text())
    assert [(to, at) for to, at in links if at not in anchors(page.parent / to if to else page)] == []


def test_the_reports_commands_run(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path / "runs" / "first")
    monkeypatch.chdir(tmp_path)
    for line in documented("reports.md", "sh").splitlines():
        assert CliRunner().invoke(app, shlex.split(line, comments=True)[1:]).exit_code == 0
    assert {file.name for file in tmp_path.glob("first.*")} == {"first.csv", "first.json", "first.xml"}


def test_the_comparisons_commands_run(tmp_path, monkeypatch):
    for name in ("before", "after"):
        with_cases(tmp_path / "runs" / name, {"params": {}, "timings": []})
    monkeypatch.chdir(tmp_path)
    for line in [*documented("comparison.md", "sh", 2).splitlines(), documented("history.md", "sh")]:
        assert CliRunner().invoke(app, shlex.split(line, comments=True)[1:]).exit_code == 0
    exec(documented("history.md", "python"), {"xrt": xrt})


def test_the_queries_find_what_was_planted(tmp_path, monkeypatch):
    monkeypatch.chdir(generate(tmp_path, hosts=4, runs=5))
    with RunStore.reopen(str(tmp_path)) as store:
        store.append("checks", [{"host": 2, "passed": False, "detail": "off by one"}])
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        queries = documented("results.md", "sql").split(";")[:-1]
        devices, links, times, wrong = (database.sql(query).fetchall() for query in queries)
    assert (len(devices), {row[1] for row in devices}) == (30, {3})
    assert links[0][:3] == (3, 1, "w-1")
    assert times[0] == ("ifrt", "d2h", 4096, pytest.approx(2e-5, rel=0.1))
    assert wrong == [(2, 1, "off by one")]


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("use_ifrt", ["0", "1"])
def test_the_runtime_examples_run(monkeypatch, use_ifrt):
    monkeypatch.setenv("XLA_USE_IFRT", use_ifrt)
    exec("".join(examples("runtime.md", "python")), scope := {})
    assert scope["centred"].shape == (3,)


@pytest.mark.processes
def test_the_graph_and_dispatch_examples_run():
    for page in ("graphs.md", "dispatch.md"):
        ended = finish([sys.executable, "-c", "".join(examples(page, "python"))])
        assert ended.returncode == 0, ended.stderr
    assert "def halved(x, *, times=1):\n    if _type(x) is _ndarray:" in ended.stdout


def test_the_counters_are_documented_as_they_are():
    table = (ROOT / "docs" / "runtime.md").read_text().split("## Counters")[1].split("##")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert set(listed) == set(xrt.get_client().metrics.snapshot())


@pytest.mark.processes
@pytest.mark.parametrize(
    "line",
    "".join(
        documented(f"{page}.md", "sh")
        for page in ("scaling", "validation", "functions", "own-stage", "acceptance", "first-contact")
    ).splitlines(),
)
def test_the_example_runs_plan(line, tmp_path, monkeypatch):
    page = "own-stage.md" if "Gelu" in line else "functions.md"
    (tmp_path / "mine.py").write_text(documented(page, "python"))
    monkeypatch.chdir(tmp_path)
    planned = CliRunner().invoke(app, ["plan", *shlex.split(line, comments=True)[2:]])
    assert planned.exit_code == 0, planned.stderr


def test_the_sizes_for_a_pod_plan():
    overrides = shlex.split(examples("stages.md", "sh")[-1].replace("\\\n", ""))[3:]
    planned = CliRunner().invoke(
        app, ["plan", "clients", "pod.accelerator=v6e", "pod.topology=4x4", *overrides]
    )
    assert (planned.exit_code, "7b ifrt" in planned.stdout) == (0, True)


@pytest.mark.any_jax
@pytest.mark.processes
@pytest.mark.parametrize("guide", sorted(follow_guides.GUIDES.glob("*.md")), ids=lambda guide: guide.stem)
def test_the_commands_of_a_guide_have_valid_configs(guide, tmp_path, monkeypatch):
    """scripts/campaigns/follow_guides.py runs them."""
    monkeypatch.chdir(tmp_path)
    lines = [shlex.split(line) for line, _ in follow_guides.commands(guide, tmp_path)]
    asked = [words[words.index("xrt") + 1 :] for words in lines if "xrt" in words]
    configs = {tuple(at[1:2] if at[0] == "ab" else at[1:]) for at in asked if at[0] in ("run", "ab")}
    suites = [suite_config(words[1], words[2:]) for words in asked if words[0] == "test"]
    assert configs or suites
    for arguments in configs:
        planned = CliRunner().invoke(app, ["plan", *arguments])
        assert planned.exit_code == 0, planned.stderr
    for config, overrides in suites:
        assert list(load_config(config, overrides).stages) == ["pytest"]
