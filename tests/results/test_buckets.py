"""Runs in a bucket, on a real S3 server."""

import contextlib
import itertools
import json
import logging
import os
import shlex
import signal
import threading
from collections import Counter
from xml.etree import ElementTree

import buckets
import jax
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from buckets import READ_ONLY, WRITE_ONLY, Endpoint, Proxy
from support import XRT, column, finish, last_line, new_store, verdicts, wait_until
from test_takeover import commit, race
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.errors import StoreError, SupersededError
from xrt.orchestrator import gangs
from xrt.results import retries
from xrt.results.buckets import sparing_metadata
from xrt.results.claims import Claim
from xrt.results.folder import Folder, write_file
from xrt.results.locations import child
from xrt.results.store import RunStore

pytestmark = pytest.mark.any_jax

TRACED = ["pod.hosts=1", "trace=true", "stages={collective: {size: 4KiB, runs: 3}}"]
MANY_PARTS = bytes(range(256)) * 100_000


@pytest.fixture(scope="module")
def seaweedfs(processes, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        buckets.confine(patch)
        with buckets.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as running:
            yield running


@pytest.fixture(scope="module")
def server(seaweedfs):
    return seaweedfs[0]


@pytest.fixture
def proxy(server):
    yield (proxy := Proxy(server))
    proxy.go_away()


@pytest.fixture
def place(tmp_path):
    return f"runs/{tmp_path.name}"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("XRT_STORE_PATIENCE", "2")


@pytest.fixture(scope="module")
def traced(server):
    return xrt.run("smoke", [*TRACED, f"out={server.uri('runs/traced')}"])


def test_imported_result_files_go_to_the_bucket(server, place, tmp_path, monkeypatch, capfd):
    theirs = {"name": "host_to_device", "data_size_mib": 1, "num_runs": 1, "xlml_metrics_dir": "../tables"}
    (tmp_path / "theirs.json").write_text(json.dumps({"benchmarks": [theirs]}))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert xrt.run(tmp_path / "theirs.json", ["pod.hosts=1", f"out={server.uri(place)}"]).passed
    folder = Folder(server.uri(place))
    assert folder.read("summary.csv").to_pybytes().count(b"host_to_device") == 1
    assert folder.list("tables") == ["metrics_report.jsonl"]
    assert_no_secret(*capfd.readouterr(), *server.objects(place).values())


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def assert_no_secret(*texts):
    for text in texts:
        assert "hush" not in (text if isinstance(text, str) else text.decode(errors="replace"))


def assert_finished_with_each_row_once(server, place):
    run = xrt.load_run(server.uri(place))
    assert (run.status, set(column(run.cases, "status"))) == ("passed", {"passed"})
    assert column(run.cases, "stage")[-1] == "last"
    support.assert_each_row_once(run, place, server.files())
    assert_no_secret(*server.objects(place).values())
    return run


def stored_cases(server, place):
    return sum(name.startswith("case-") for name in Folder(server.uri(place)).list("cases"))


def await_cases(server, place, count, driver):
    wait_until(lambda: stored_cases(server, place) >= count or driver.poll() is not None, "stored cases")
    assert driver.poll() is None, driver.communicate()


def first_tries(fault):
    """Every request fails the first time that it is made."""
    seen = Counter()

    def choose(method, path):
        seen[method, path] += 1
        return fault if seen[method, path] == 1 else None

    return choose


def test_the_server_listens_on_loopback_alone(seaweedfs):
    assert support.listening_addresses([psutil.Process(seaweedfs[1].pid)]) == {"127.0.0.1"}


# Real drivers


def test_a_driver_killed_halfway_resumes_from_the_bucket(server, traced):
    place, baseline = "runs/killed é", server.uri("runs/traced")
    out = server.uri(f"{place}/")
    with support.started(
        [*XRT, *support.until_struck(out, "pod.hosts=1", f"accept.baseline={baseline}")]
    ) as driver:
        await_cases(server, place, 3, driver)
        support.kill_with_family(driver)
    left = xrt.load_run(out)
    kept = left.timings.to_pylist()
    assert (left.status, column(left.cases, "status")[-1]) == ("incomplete", "pending")

    again = finish([*XRT, "resume", out])
    assert again.returncode == 0, again.stderr
    assert last_line(again.stdout)["out"] == server.uri(f"{place}/", "")
    assert_no_secret(again.stdout, again.stderr)
    run = assert_finished_with_each_row_once(server, place)
    assert kept == [row for row in run.timings.to_pylist() if row["attempt"] == 1] != []


def test_the_older_of_two_drivers_stops(server, place):
    """Both have one command, as when Kubernetes restarts a job whose driver is still alive."""
    start = [*XRT, *support.until_struck(f"s3://{place}", "pod.hosts=1", "resume=true")]
    with support.started(start, env=os.environ | server.variables()) as older:
        await_cases(server, place, 2, older)
        with support.started(start, env=os.environ | server.variables()) as newer:
            stdout, stderr = older.communicate(timeout=support.PATIENCE)
            said, _ = newer.communicate(timeout=support.PATIENCE)
    assert (older.returncode, last_line(stdout)["status"]) == (3, "incomplete")
    assert (newer.returncode, last_line(said)["out"]) == (0, f"s3://{place}")
    assert f"a newer driver (process {newer.pid} on" in stderr
    assert_finished_with_each_row_once(server, place)


def test_of_drivers_that_start_together_exactly_one_gets_the_run(server, place):
    (winner,) = race(server.uri(place), 4)
    assert column(xrt.load_run(server.uri(place)).cases, "case_id") == [winner]


def test_a_store_that_is_lost_ends_the_run_and_a_shaky_one_finishes_it(server, proxy, place):
    start = [*XRT, *support.until_struck(proxy.uri(place), "pod.hosts=1")]
    with support.started(start, env=os.environ | {"XRT_STORE_PATIENCE": "3"}) as driver:
        await_cases(server, place, 2, driver)
        family = support.family(driver.pid)
        proxy.go_away()
        stdout, stderr = driver.communicate(timeout=support.PATIENCE)
    shown = proxy.uri(place, "")
    assert (driver.returncode, support.still_running(family)) == (3, []), stderr
    assert last_line(stdout) == {"status": "incomplete", "platform": "cpu", "out": shown}
    assert f"gave up on {shown} after" in stderr
    assert "Traceback" not in stderr
    assert_no_secret(stdout, stderr)

    faults = itertools.cycle(
        at for fault in [(503, "SlowDown"), "lost", (500, ""), "reset"] for at in [fault, *[None] * 6]
    )
    proxy.fault = lambda method, path: next(faults)
    proxy.come_back()
    advice = shlex.split(stdout.splitlines()[-2].removeprefix("To go on: xrt"))
    again = finish([*XRT, *advice], env=os.environ | proxy.variables())
    assert again.returncode == 0, again.stderr
    assert {method for method, _ in proxy.faults} >= {"GET", "HEAD", "PUT"}
    assert verdicts(assert_finished_with_each_row_once(server, place)) == []


def test_traces_are_stored(server, traced):
    (case,) = column(traced.cases, "case_id")
    traces = server.objects("runs/traced/traces")
    assert list(traces) == [f"plugins/profile/collective-{case}/host-0.xplane.pb"]
    assert jax.profiler.ProfileData.from_serialized_xspace(*traces.values()).find_plane_with_name("/host:CPU")


def test_a_baseline_is_read_from_a_bucket(server, traced, place):
    # No pod can keep up with it, so the verdict shows that its timings were read.
    for name, data in server.objects("runs/traced").items():
        if name.startswith("timings/case-"):
            rows, sink = pq.read_table(pa.BufferReader(data)), pa.BufferOutputStream()
            fast = pa.array([1e-12] * rows.num_rows)
            pq.write_table(rows.set_column(rows.schema.get_field_index("seconds"), "seconds", fast), sink)
            data = sink.getvalue()
        write_file(server.uri(f"{place}/fast/{name}"), data)
    baseline = server.uri(f"{place}/fast", READ_ONLY)
    run = xrt.run("accept", [*TRACED, f"accept.baseline={baseline}", f"out={server.uri(f'{place}/new')}"])
    assert run.status == "failed"
    assert any("the baseline" in message for message in column(run.findings, "message"))
    assert {kind for kind, _ in verdicts(run)}.isdisjoint({"no_baseline", "unmeasured"})
    assert run.config["accept"]["baseline"] == server.uri(f"{place}/fast", "")
    assert_no_secret(repr(run), *server.objects(f"{place}/new").values())


# Reading and exporting


def test_show_and_export(server, traced, place, tmp_path):
    run = server.uri("runs/traced", READ_ONLY)
    shown, as_json = command("show", run), command("show", run, "--json")
    assert "PASSED: 1 case" in shown.stdout
    assert f"Results: {server.uri('runs/traced', '')}\n" in shown.stdout
    assert json.loads(as_json.stdout)["out"] == server.uri("runs/traced", "")

    to = f"{place}/ü ü/junit.xml"
    there = command("export", run, "--format", "junit", "--to", server.uri(to))
    here = command("export", run, "--format", "junit", "--to", str(tmp_path / "junit.xml"))
    assert (there.stdout, here.exit_code) == (f"Wrote {server.uri(to, '')}\n", 0)
    assert server.objects(place) == {"ü ü/junit.xml": (tmp_path / "junit.xml").read_bytes()}
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("tests") == "2"
    assert_no_secret(shown.output, as_json.output, *server.objects(place).values())


@pytest.mark.parametrize(
    ("to", "keys", "expected"),
    [("runs/a/", READ_ONLY, "found the folder"), ("runs", READ_ONLY, "found the folder"),
     ("runs/a.xml", READ_ONLY, "ACCESS_DENIED")],
)  # fmt: skip
def test_a_bad_export_is_refused(server, traced, to, keys, expected):
    ended = command("export", server.uri("runs/traced"), "--format", "junit", "--to", server.uri(to, keys))
    assert (ended.exit_code, expected in ended.stderr) == (2, True)
    assert server.uri(to, "") in ended.stderr
    assert_no_secret(ended.output)


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("runs/a b/日本語 #1+2/", "runs/a b/日本語 #1+2"),
        ("runs/c%20d%3F", "runs/c d?"),
        ("runs/12:30@night", "runs/12:30@night"),
        ("whole", "whole"),
    ],
)
def test_odd_prefixes_and_a_buckets_root(server, typed, stored):
    write_file(child(server.uri(typed), "mine/notes.txt"), b"mine")
    new_store(server.uri(typed)).discard()
    assert server.objects(stored) == {"mine/notes.txt": b"mine"}

    commit(new_store(server.uri(typed)), "a")
    with pytest.raises(xrt.InputError, match="already holds a run"):
        new_store(server.uri(typed))
    store = RunStore.reopen(server.uri(typed))
    for status in ("error", "passed"):
        commit(store, "b", status)
    store.finish("passed")
    assert column(xrt.load_run(server.uri(typed)).timings, "case_id") == ["a", "b"]
    plain = pq.read_table(f"{stored}/timings", filesystem=server.files())
    assert sorted(column(plain, "case_id")) == ["a", "b"]


def test_a_run_is_not_confused_with_one_whose_name_begins_alike(server, place):
    commit(new_store(server.uri(f"{place}-2")), "a")
    with pytest.raises(xrt.InputError, match="it does not exist"):
        xrt.load_run(server.uri(place))


def test_a_manifest_that_is_rewritten_while_it_is_read(server, proxy, place):
    store = new_store(server.uri(place))

    def rewrite(method, path):
        if method == "GET" and path.endswith("run.json") and "conclusion" not in store.manifest:
            store.describe(conclusion="now longer")

    proxy.fault = rewrite
    assert xrt.load_run(proxy.uri(place)).conclusion == "now longer"


def test_a_part_that_is_removed_while_it_is_read(server, proxy, place):
    store = new_store(server.uri(place))
    commit(store, "a", "error")

    def replace(method, path):
        if method == "GET" and "/cases/case-" in path and store.cases["s", "a"].status == "error":
            commit(store, "a")

    proxy.fault = replace
    assert xrt.load_run(proxy.uri(place)).cases.num_rows == 0


def test_requests_are_few_and_parts_are_read_together(proxy, place):
    store = new_store(proxy.uri(place))
    proxy.requests.clear()
    for name in range(16):
        commit(store, str(name))
    assert Counter(method for method, _ in proxy.requests) == {"PUT": 3 * 16, "GET": 2 * 16}

    run, together = xrt.load_run(proxy.uri(place)), threading.Barrier(16, timeout=support.PATIENCE)

    def meet(method, path):
        if "/case-" in path:
            together.wait()

    proxy.fault = meet
    proxy.requests.clear()
    assert column(run.timings, "case_id") == list(map(str, range(16)))
    assert sum("/case-" in path for _, path in proxy.requests) == 2 * 2 * 16


# Passing errors


@pytest.mark.parametrize(
    "fault",
    [(500, "InternalError"), (502, ""), (503, "SlowDown"), (429, "TooManyRequests"), "reset", "lost"],
    ids=str,
)
def test_a_passing_error_is_retried_for_every_kind_of_request(server, proxy, place, fault, monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.01)
    proxy.fault = first_tries(fault)
    store = new_store(proxy.uri(place))
    for status in ("error", "passed"):
        commit(store, "a", status)
    store.finish("passed")
    proxy.fault = first_tries(fault)
    run = xrt.load_run(proxy.uri(place))
    assert (run.status, column(run.cases, "status"), run.timings.num_rows) == ("passed", ["passed"], 1)
    assert {method for method, _ in proxy.faults} == {"GET", "HEAD", "PUT", "DELETE"}
    assert pq.read_table(f"{place}/timings", filesystem=server.files()).num_rows == 1


@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_an_answer_that_stops_is_asked_for_again(proxy, place, fault, monkeypatch):
    monkeypatch.setattr("xrt.results.retries.SILENCE_SECONDS", 1)
    (folder := Folder(proxy.uri(place))).write("file", b"x" * 1000)
    proxy.fault = lambda method, path: fault if method == "GET" and not proxy.faults else None
    assert (folder.read("file").to_pybytes(), len(proxy.faults)) == (b"x" * 1000, 1)


def test_a_server_that_is_away_for_some_seconds_is_waited_for(proxy, place, monkeypatch):
    store, warnings = new_store(proxy.uri(place)), []

    def warn(message, *parts):
        warnings.append(message % parts)
        proxy.come_back()

    # The warning comes after two seconds.
    monkeypatch.setattr(logging.getLogger("xrt"), "warning", warn)
    proxy.go_away()
    commit(store, "a")
    assert column(xrt.load_run(proxy.uri(place)).timings, "case_id") == ["a"]
    assert [warning.partition(": ")[0] for warning in warnings] == [
        f"Retrying {proxy.uri(place, '')} for up to 60 s"
    ]


def test_tries_back_off_and_are_not_multiplied(proxy, place, impatient):
    store = new_store(proxy.uri(place))
    proxy.fault = lambda method, path: (503, "SlowDown")
    with pytest.raises(StoreError, match=r"gave up on .* SLOW_DOWN"):
        commit(store, "a")
    assert 1 < len(proxy.faults) < 20
    proxy.faults.clear()
    with pytest.raises(StoreError, match="gave up on"):
        store.finish("incomplete")
    assert len(proxy.faults) == 1, "neither xrt nor the SDK waits again for a store that was given up"
    proxy.fault = lambda method, path: (503, "SlowDown") if method == "PUT" and not proxy.faults[1:] else None
    store.finish("passed")


def test_a_write_is_not_repeated_once_a_newer_driver_has_come(server, proxy, place):
    older, newer = new_store(proxy.uri(place)), Claim(Folder(server.uri(place)))

    def take_over(method, path):
        if method == "PUT" and not proxy.faults:
            newer.stake()
            return 503, "SlowDown"

    proxy.fault = take_over
    with pytest.raises(SupersededError):
        older.finish("failed")
    assert xrt.load_run(server.uri(place)).status == "incomplete"


@pytest.mark.parametrize("request_with", ["?uploads", "partNumber=1", "partNumber=2", "partNumber=3"])
def test_an_upload_that_fails_midway_leaves_the_object_as_it_was(server, proxy, place, request_with):
    write_file(server.uri(f"{place}/trace"), b"before")
    proxy.fault = lambda method, path: (403, "AccessDenied") if request_with in path else None
    with pytest.raises(xrt.InputError, match="ACCESS_DENIED"):
        write_file(proxy.uri(f"{place}/trace"), MANY_PARTS)
    assert server.objects(place) == {"trace": b"before"}

    proxy.faults.clear()
    proxy.fault = lambda method, path: "reset" if request_with in path and not proxy.faults else None
    write_file(proxy.uri(f"{place}/trace"), MANY_PARTS)
    assert (server.objects(place) == {"trace": MANY_PARTS}, len(proxy.faults)) == (True, 1)


def test_ctrl_c_as_an_upload_opens_commits_no_empty_object(server, proxy, place):
    def interrupt(method, path):
        if "?uploads" in path:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    proxy.fault = interrupt
    with contextlib.ExitStack() as stack, pytest.raises(KeyboardInterrupt):
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        write_file(proxy.uri(f"{place}/trace"), MANY_PARTS)
    assert len(wait_until(lambda: server.objects(place), "the upload end")["trace"]) == len(MANY_PARTS)


def test_a_key_that_is_revoked_midway_is_the_stores_fault_and_is_not_retried(proxy, place):
    commit(store := new_store(proxy.uri(place)), "a")
    proxy.fault = lambda method, path: (403, "AccessDenied")
    for request in (lambda: store.read("timings", [("s", "a")]), lambda: store.appended("hosts"), store.load):
        with pytest.raises(StoreError, match="ACCESS_DENIED"):
            request()
    assert len(proxy.faults) == 3


def test_a_verdict_stands_if_the_store_is_lost_before_the_summary(proxy, traced, impatient):
    proxy.fault = lambda method, path: (503, "SlowDown") if "timings" in path else None
    ended = command("resume", proxy.uri("runs/traced"))
    assert (ended.exit_code, last_line(ended.stdout)["status"]) == (0, "passed")
    assert "no summary: gave up on" in ended.stderr
    assert command("show", proxy.uri("runs/traced")).exit_code == 3


# Lasting errors


@pytest.fixture
def no_hosts(monkeypatch):
    monkeypatch.setattr(gangs.Gangs, "__init__", lambda *given: pytest.fail("it went on to reserve hosts"))


@pytest.mark.parametrize(
    ("path", "keys", "expected"),
    [
        ("runs/refused", "writer:hush/wrong", "SIGNATURE_DOES_NOT_MATCH"),
        ("runs/refused", "nobody:hush", "INVALID_ACCESS_KEY_ID"),
        ("nosuch/refused", READ_ONLY, "NO_SUCH_BUCKET"),
        ("nosuch", READ_ONLY, "NO_SUCH_BUCKET"),
    ],
)
def test_a_wrong_key_or_bucket_is_named_by_every_command_at_once(proxy, no_hosts, path, keys, expected):
    uri = proxy.uri(path, keys)
    for arguments in (
        ["run", "smoke", f"out={uri}"],
        ["run", "smoke", f"out={uri}", "resume=true"],
        ["run", "accept", f"accept.baseline={uri}"],
        ["resume", uri],
        ["show", uri],
    ):
        proxy.requests.clear()
        ended = command(*arguments)
        assert (ended.exit_code, len(proxy.requests), expected in ended.stderr) == (2, 1, True), ended.stderr
        assert "?endpoint_override=" in ended.stderr
        assert_no_secret(ended.output)


@pytest.mark.parametrize("keys", [READ_ONLY, WRITE_ONLY], ids=["read-only", "write-only"])
def test_a_key_with_too_few_rights_is_found_before_any_host(server, place, no_hosts, keys):
    ended = command("run", "smoke", f"out={server.uri(place, keys)}")
    assert (ended.exit_code, "ACCESS_DENIED" in ended.stderr) == (2, True), ended.stderr
    new_store(server.uri(place))  # The corrected command can use the same place.


@pytest.mark.parametrize("start", ["s3://KEY:hush@", "gs://anonymous@"], ids=["s3", "gs"])
def test_nothing_listening(server, no_hosts, monkeypatch, start):
    monkeypatch.setenv("XRT_STORE_PATIENCE", str(10 * support.PATIENCE))
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 1)
    (port,) = support.free_ports(1)
    ended = command("run", "smoke", f"out={start}{Endpoint(port).uri('runs/a', '').removeprefix('s3://')}")
    assert (ended.exit_code, "Could not connect to server" in ended.stderr) == (2, True), ended.stderr


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("out=s4://KEY:hush/x@runs/a?{}", "unknown scheme 's4'"),
        ("out=s3:/KEY:hush/x@runs/a?{}", "starts with s3:/, which lacks a slash; write s3://"),
        ("out=s3://KEY:hush/x@/a?{}", "it names no bucket"),
        ("out=s3://KEY@runs/a?{}", "expected KEY:SECRET"),
        ("out=s3://KEY:hush/x@runs/a/../b?{}", "a prefix cannot have"),
        ("out=s3://KEY:hush/x@runs/a?{}&secret_key=hush", "unknown option 'secret_key'"),
        ("out=s3://KEY:hush/x@runs/a?{}&region=", "the option region has no value"),
        ("out=gs://KEY:hush/x@runs/a?{}", "gs:// takes no keys"),
        ("s3://KEY:hush/x@runs/a?{}", "unknown key 's3://runs/a"),
    ],
)
def test_a_malformed_uri_is_refused_without_a_request(proxy, no_hosts, argument, expected):
    ended = command("run", "smoke", argument.format(proxy.uri("", "").partition("?")[2]))
    assert (ended.exit_code, expected in ended.stderr, proxy.requests) == (2, True, []), ended.stderr
    assert_no_secret(ended.output)


@pytest.mark.parametrize("given", ["soon", "0", "-1", "nan"])
def test_a_bad_patience_is_refused(server, monkeypatch, given):
    monkeypatch.setenv("XRT_STORE_PATIENCE", given)
    with pytest.raises(xrt.InputError, match="XRT_STORE_PATIENCE: expected a number of seconds"):
        xrt.load_run(server.uri("runs/a"))


# Other hosts


def test_a_client_for_an_explicit_endpoint_is_told_to_ask_no_other_host(server, traced, monkeypatch):
    """The SDK itself never runs here with its metadata look-ups on, so the switch is watched."""
    spared, clients, client = [], [], pa.fs.S3FileSystem
    monkeypatch.setattr(pa.fs, "S3FileSystem", lambda **options: clients.append(1) or client(**options))
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", lambda bucket: pytest.fail("it asked AWS"))
    monkeypatch.setattr(
        "xrt.results.buckets.sparing_metadata", lambda: spared.append(1) or sparing_metadata()
    )
    assert xrt.load_run(server.uri("runs/traced")).passed
    for name, value in server.variables().items():
        monkeypatch.setenv(name, value)
    assert xrt.load_run("s3://runs/traced").passed
    assert len(spared) == len(clients) > 0


@pytest.mark.parametrize(
    ("before", "during"), [({}, "true"), ({"AWS_EC2_METADATA_DISABLED": "false"}, "false")]
)
def test_the_metadata_switch_is_set_for_a_moment_unless_the_user_has_set_it(monkeypatch, before, during):
    monkeypatch.setattr("os.environ", variables := dict(before))
    with sparing_metadata():
        assert variables == {"AWS_EC2_METADATA_DISABLED": during}
    assert variables == before
