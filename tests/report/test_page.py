"""The report, in a real browser."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from generated_run import generate
from playwright.sync_api import sync_playwright
from stored_runs import FORMAT_1, ODD, ODD_AS_SHOWN, samples, traits, with_cases, with_odd_names
from stored_sides import case, store, store_rounds
from support import XRT, finish, new_store
from typer.testing import CliRunner

import xrt
from xrt.api import _with_its_files
from xrt.cli.main import app
from xrt.report.page import document, maps
from xrt.results.store import RunStore

pytestmark = pytest.mark.any_jax

CHARTED = ["bandwidth", "devices", "links", "scaling", "clients", "timeline"]


@pytest.fixture(scope="module")
def browser(processes):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Fails the test if a page complains, or asks for anything but itself."""
    context, troubles = browser.new_context(), []
    context.set_default_timeout(240_000)

    def opened(file):
        def requested(request):
            if request.url != file.as_uri() and not request.url.startswith(("data:", "blob:")):
                troubles.append(request.url)

        page = context.new_page()
        page.on("console", lambda said: said.type in ("error", "warning") and troubles.append(said.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("request", requested)
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield opened
    context.close()
    assert troubles == []


def reported(run, to=None):
    ended = CliRunner().invoke(app, ["report", str(run), *(["--to", str(to)] if to else [])])
    assert ended.stdout == f"Wrote {to or run / 'report.html'}\n", ended.output
    return to or run / "report.html"


def sections(page):
    return page.locator("section").evaluate_all("all => all.map(section => section.id)")


def drawn(page, section, position=0):
    """The traces of a chart by name, or by type where they have none."""
    traces = page.locator(f"#{section} .js-plotly-plot").nth(position).evaluate("plot => plot.data")
    return {trace.get("name") or trace.get("type", "marks"): trace for trace in traces}


@pytest.fixture(scope="module")
def healthy(processes, tmp_path_factory):
    stages = {
        "host_device": {"size": ["64KiB", "1MiB"], "runs": 5, "client": ["pjrt", "ifrt"]},
        "link": {"size": "4KiB", "runs": 3, "repeats": 2},
        "spmd": {"check": "psum"},
    }
    out = tmp_path_factory.mktemp("healthy")
    ended = finish([*XRT, "run", "scaling", f"stages={json.dumps(stages)}", f"out={out}"])
    assert (ended.returncode, f"Report: {out}/report.html" in ended.stderr) == (0, True), ended.stderr
    return out


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("large"), hosts=256, runs=2)


def test_a_run_writes_its_page_with_every_part(open_page, healthy):
    page = open_page(healthy / "report.html")
    assert page.locator("body > *").first.inner_text().endswith("It is not a hardware measurement.")
    assert page.locator("h1").inner_text().startswith("PASSED 12 cases")
    assert sections(page) == [*CHARTED, "checks", "stages", "setup"]
    for section in CHARTED:
        assert page.locator(f"#{section} .main-svg").first.is_visible()
    assert xrt.load_run(healthy).versions["jax"] in page.locator("#setup").inner_text()
    assert "pipeline: scaling" in page.locator("#setup pre").inner_text()


def test_the_charts_hold_the_runs_own_figures(open_page, healthy):
    run, page = xrt.load_run(healthy), open_page(healthy / "report.html")
    clients = {case["case_id"]: json.loads(case["params"])["client"] for case in run.cases.to_pylist()}

    def rows(client, hosts):
        wanted = {"op": "h2d", "hosts": hosts, "bytes": 2**20}.items()
        return [
            at for at in run.timings.to_pylist() if at.items() >= wanted and clients[at["case_id"]] == client
        ]

    def seconds(client, hosts, share=0.5):
        return np.quantile([at["seconds"] for at in rows(client, hosts)], share)

    def near(value):
        return pytest.approx(value, rel=0.01)  # The page keeps three digits.

    traces, gb = drawn(page, "bandwidth"), 2**20 / 1e9
    line = traces["ifrt hosts=2"]
    assert (line["x"], line["y"][1]) == ([2**16, 2**20], near(gb / seconds("ifrt", 2)))
    assert line["y"][1] + line["error_y"]["array"][1] == near(gb / seconds("ifrt", 2, 0.25))
    assert traces["ceiling"]["y"][1] == near(gb / rows("ifrt", 2)[0]["ideal_seconds"])
    traces = drawn(page, "scaling")
    assert traces["1 MiB pjrt"]["y"] == [1, near(2 * seconds("pjrt", 1) / seconds("pjrt", 2))]
    assert (traces["ideal"]["x"], traces["ideal"]["y"]) == ([1, 2], [1, 2])
    points = drawn(page, "clients")["host_device"]
    ratio = points["y"][points["text"].index("h2d 1 MiB hosts=2")]
    assert ratio == near(seconds("ifrt", 2) / seconds("pjrt", 2))


def test_a_failed_run_shows_each_failure_and_when_it_came(open_page, tmp_path):
    drill = "drill.kind=corrupt", "drill.host=1", "drill.stage=collective"
    assert finish([*XRT, "run", "smoke", *drill, f"out={tmp_path}"]).returncode == 1
    run, page = xrt.load_run(tmp_path), open_page(tmp_path / "report.html")
    assert "DRILL" in page.locator("header").inner_text()
    assert sections(page)[0] == "findings"
    failures = [row for row in run.checks.to_pylist() if not row["passed"]]
    assert failures
    assert all(row["detail"] in page.locator("#checks").inner_text() for row in failures)
    assert all(at["message"] in page.locator("#findings").inner_text() for at in run.findings.to_pylist())
    marks = drawn(page, "timeline")["incident"]
    assert ({text.partition(":")[0] for text in marks["text"]}, set(marks["y"])) == (
        {"drill", "wrong_result"},
        {1},
    )
    assert page.locator("#bandwidth figcaption").all_inner_texts() == ["host_device: h2d", "host_device: d2h"]


def test_256_hosts_show_their_slow_host_and_link(open_page, large):
    file = reported(large)
    assert file.stat().st_size < 15e6
    page = open_page(file)
    assert page.locator(".banner").count() == 0
    cells = np.array(drawn(page, "devices")["heatmap"]["z"])
    assert (cells.shape, np.flatnonzero((cells > 1.5).any(axis=0)).tolist()) == ((4, 256), [37])
    matrix = drawn(page, "links")
    rates = np.array(matrix["heatmap"]["z"], float)
    assert np.unravel_index(np.nanargmin(rates), rates.shape) == (255, 1)
    assert matrix["marks"]["text"][0].startswith("255/1020 to 1/4")
    # The hosts' clocks are minutes apart.
    bars = drawn(page, "timeline")["link"]
    assert (len(bars["y"]), np.ptp(bars["base"]) < 1) == (257, True)

    offered = page.locator("#devices option").all_inner_texts()
    assert {title.partition(":")[0] for title in offered} == {"host_device"}
    page.locator("#devices select").select_option(offered[-1])
    assert np.shape(drawn(page, "devices")["heatmap"]["z"]) == (4, 256)


def test_maps_beyond_the_pages_room_are_left_out_the_most_even_first(open_page, large, monkeypatch, tmp_path):
    monkeypatch.setattr(maps, "_CELLS_A_PANEL", 1024 * 10)
    monkeypatch.setattr(maps, "_HOSTS_A_SIDE", 128)
    page = open_page(reported(large, tmp_path / "small.html"))
    assert "leaves out the 150 most uniform maps" in page.locator("#devices").inner_text()
    kept = page.locator("#devices option").all_inner_texts()[1:]
    assert [title.partition(":")[0] for title in kept] == ["host_device"] * 10
    assert "blocks of 2 hosts" in page.locator("#links figcaption").inner_text()


def test_a_host_that_is_slow_one_way_at_the_largest_size_shows_at_first_sight(open_page, tmp_path):
    def case(size, slowdown):
        both = samples("h2d", size, [size] * 4) + samples("d2h", size, [size, size, size * slowdown, size])
        return {"params": {"size": size}, "timings": both}

    page = open_page(reported(with_cases(tmp_path, case(1, 1), case(2, 1), case(64, 3))))
    assert drawn(page, "devices")["heatmap"]["z"] == [[1, 1, 3, 1]]


def test_each_stage_has_its_own_clients_compared(open_page, tmp_path):
    times = [("a", "pjrt", 1), ("a", "ifrt", 2), ("b", "pjrt", 4), ("b", "ifrt", 4), ("c", "pjrt", 8)]
    cases = (
        {"stage": stage, "params": {"client": client}, "timings": samples("h2d", 1, [seconds])}
        for stage, client, seconds in times
    )
    traces = drawn(open_page(reported(with_cases(tmp_path, *cases))), "clients")
    assert [traces[stage]["y"] for stage in "abc"] == [[2], [1], [0.25]]


def test_ceilings_that_differ_say_whose_they_are(open_page, tmp_path):
    cases = (
        {
            "params": {"scope": scope},
            "traits": traits("collective"),
            "timings": samples("h2d", 10**9, [4], ideal_seconds=ideal),
        }
        for scope, ideal in (("slice", 1), ("pod", 2))
    )
    traces = drawn(open_page(reported(with_cases(tmp_path, *cases))), "bandwidth")
    near, far = traces["ceiling of slice"], traces["ceiling of pod"]
    assert (near["y"], far["y"], near["line"] == far["line"]) == ([1, 1], [0.5, 0.5], False)


def test_a_flood_of_findings_hides_no_other_kind(open_page, tmp_path):
    with new_store(tmp_path) as store:
        store.append(
            "findings", [{"kind": "wrong_result", "message": f"{at} {'x' * 500}"} for at in range(50_000)]
        )
        store.append("findings", [{"kind": "lost_host", "message": "host 9 is gone"}])
    file = reported(tmp_path)
    page = open_page(file)
    assert page.locator("#findings h2").inner_text() == "Findings (50001)"
    assert "host 9 is gone" in page.locator("#findings li").nth(1).inner_text()
    assert file.stat().st_size < 6e6


def test_an_unfinished_run_has_a_page_while_its_driver_lives(open_page, tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    max((run / "cases").glob("case-*")).unlink()
    with RunStore.reopen(str(run)) as store:
        store.describe(status="incomplete")
        page = open_page(reported(run))
    header = page.locator("header").inner_text()
    assert header.startswith("INCOMPLETE 6 cases") and "1 pending" in header
    assert f"xrt resume {run}" in header
    assert "holds no clock offsets" in page.locator("#timeline").inner_text()


def test_names_stay_text(open_page, tmp_path):
    page = open_page(reported(with_odd_names(tmp_path)))
    assert page.locator("img, svg a, main a").count() == 0
    for part in ("header", "#findings", "#devices", "#clients", "#checks", "#stages", "#setup", "#timeline"):
        assert ODD_AS_SHOWN in page.locator(part).text_content()
    for chart in ("bandwidth", "clients", "timeline"):
        assert any(ODD_AS_SHOWN in name for name in page.locator(f"#{chart} .legendtext").all_text_contents())


def test_a_page_that_cannot_be_written_costs_no_verdict(tmp_path):
    run, said = xrt.load_run(shutil.copytree(FORMAT_1, tmp_path / "run")), []
    (tmp_path / "run" / "report.html").mkdir()
    assert _with_its_files(run, said.append).passed
    assert said == [f"No report: expected the name of a file, found the folder '{run.out}/report.html'"]


@pytest.mark.parametrize(("error", "said"), [(KeyboardInterrupt, "was interrupted"), (KeyError, "KeyError")])
def test_neither_does_a_signal_or_a_bug_while_it_is_made(monkeypatch, error, said):
    monkeypatch.setattr(document, "page", Mock(side_effect=error))
    messages = []
    assert _with_its_files(xrt.load_run(FORMAT_1), messages.append).passed
    assert said in messages[0]


def test_a_soaks_rates_are_drawn_over_time_also_when_it_fails(open_page, tmp_path):
    timings = [
        row
        for lap, late in enumerate([1, 2, 4], start=1)
        for op, is_collective, scale in (
            ("memory", False, 1),
            ("matmul_int8", False, 5),
            ("all_reduce", True, lap),
        )
        for row in samples(
            op, 8, [scale, scale, scale * late], iteration=lap, start=10 * lap, collective=is_collective
        )
    ]
    case = {"params": {"client": "pjrt"}, "status": "failed", "traits": traits("soak"), "timings": timings}
    lines = drawn(open_page(reported(with_cases(tmp_path, case, hosts=3))), "pace")
    assert (lines["host 2 device 2"]["x"], lines["host 2 device 2"]["y"]) == ([0, 10, 20], [1, 0.5, 0.25])
    assert lines["median"]["y"] == [1, 1, 1]


def test_a_run_of_ab_plots_both_sides(open_page, tmp_path):
    turns = [lambda at, own=own: [case(ms=10 + at / 100, slow_host=own, stage=ODD)] for own in (None, 2)]
    store_rounds(tmp_path, 4, *turns, given=[ODD], status="failed", hosts=[{"host": at} for at in range(4)])
    page = open_page(reported(tmp_path))
    assert page.locator("h1").inner_text() == "REGRESSION 1 of 1 timing got slower"
    assert f"{ODD_AS_SHOWN} h2d 1 KiB, on host 2" in page.locator("#comparison").inner_text()
    lines = drawn(page, "rounds")
    assert (lines["A"]["y"], lines["B"]["y"]) == ([10] * 4, [20, 20, 20.1, 20.1])


def test_a_folder_of_runs_plots_each_case_over_time_and_marks_what_changed(open_page, tmp_path):
    for day, (jax, ms) in enumerate([("0.10", 10), ("0.10", 11), (ODD, 20)], start=1):
        hosts, started = [{"host": 0, "versions": json.dumps({"jax": jax})}], f"2027-01-0{day}T00:00:00+00:00"
        store(tmp_path / f"day {4 - day}", case(ms=ms, slow_host=3), hosts=hosts, started=started)
    store_rounds(tmp_path / "ab", 1, lambda at: [case()], lambda at: [case()])
    page = open_page(reported(tmp_path))
    lines = drawn(page, "history")
    assert (lines["typical device"]["y"], lines["slowest device"]["y"]) == ([10, 11, 20], [20, 22, 40])
    (mark,) = page.locator("#history .js-plotly-plot").evaluate("plot => plot.layout.shapes")
    assert mark["x0"] == lines["typical device"]["x"][2]
    assert page.locator("#changes li").all_inner_texts() == [f"version jax: 0.10 -> {ODD_AS_SHOWN}"]
    assert "it holds the two sides of xrt ab" in page.locator("#runs").inner_text()
    assert reported(tmp_path)  # Its own page does not get in the way of the next.
