"""Blame by libtpu's logs, which are replayed: no TPU has failed here."""

import json
import os
import sys
from dataclasses import replace

import pytest
from groups import UPSTREAM_FILES
from replayed_logs import CHECKER, UNKNOWN_LAST_WORDS, WORKERS, halted, missed, reported
from support import ROOT, column, verdicts

import xrt
from xrt.pod.blame import blame
from xrt.pod.evidence import KILLED, Evidence, Failure
from xrt.pod.probes import Sight
from xrt.pod.slice_logs import SliceLogs, Worker
from xrt.runtime import tpu_logs
from xrt.topology.wiring import Site

pytestmark = pytest.mark.any_jax

HOSTS = range(3)
NAMES = {host: f"host {host}" for host in HOSTS}
POD = {
    host: Worker(0, host, f"vm{host}.internal", f"10.0.0.{host}", WORKERS[host], 100 + host) for host in HOSTS
}
SITES = [Site(host, 0, (host, row, 0)) for host in HOSTS for row in range(4)]
ANOMALOUS = "F0203 04:05:07.0 7 a.cc:1] Terminating because an anomalous TPUworker process is detected\n"
ALL_DIED = {"failures": dict.fromkeys([1, 0, 2], KILLED), "logs": dict.fromkeys(HOSTS, UNKNOWN_LAST_WORDS)}
UNREAD = {"logs": dict.fromkeys([0, 1], UNKNOWN_LAST_WORDS), "unread": [2]}
OF_JAX = Failure("JaxRuntimeError: INTERNAL: in words that nobody has seen", "Traceback: ...")
FAILING = reported(WORKERS[1])


def logged(texts, workers=POD):
    read = {host: {f"log{host}": tpu_logs.entries_of(text.splitlines())} for host, text in texts.items()}
    return SliceLogs.of(workers, read)


def verdict(texts, signs):
    (found,) = blame(
        Evidence("here", NAMES, called=HOSTS, libtpu=logged(texts), sites=SITES, is_tpu=True, **signs)
    )
    return found


@pytest.mark.parametrize(
    ("texts", "signs", "kind", "host"),
    [
        ({0: missed(WORKERS[2]) + FAILING}, ALL_DIED, "lost_host", 2),
        ({0: missed(WORKERS[2]) + FAILING}, {"failures": {1: KILLED}}, "lost_host", 2),
        ({0: missed(WORKERS[2]) + FAILING}, {"failures": {0: OF_JAX, 1: OF_JAX}}, "lost_host", 2),
        ({0: missed(WORKERS[2])}, {"frozen": {1: Sight(False, False, "")}}, "lost_host", 2),
        ({0: missed(WORKERS[2])}, {"frozen": {2: Sight(True, False, "")}}, "hung_host", 2),
        ({0: missed(WORKERS[2])}, {"failures": {2: Failure("OutOfMemoryError: x")}}, "out_of_memory", 2),
        ({0: missed(WORKERS[1], "04:03:00.0") + missed(WORKERS[2]) + FAILING}, ALL_DIED, "lost_host", 2),
        ({0: missed(WORKERS[2], "03:00:00.0") + FAILING}, ALL_DIED, "crashed_gang", None),
        ({0: missed(WORKERS[1]) + missed(WORKERS[2]) + FAILING}, ALL_DIED, "crashed_gang", None),
        ({0: missed("stranger-2.headless") + FAILING}, ALL_DIED, "crashed_gang", None),
        ({0: FAILING}, ALL_DIED, "crashed_gang", None),
        ({0: FAILING}, {"failures": {2: KILLED}}, "crashed_gang", None),
        ({0: FAILING}, {"failures": {1: OF_JAX}}, "crashed_gang", None),
        ({0: FAILING}, {"failures": {0: OF_JAX, 2: Failure("KeyError: 1", "...")}}, "crashed_host", 2),
        ({0: FAILING + ANOMALOUS, 1: ANOMALOUS}, ALL_DIED, "lost_host", 2),
        ({0: FAILING + ANOMALOUS, 2: ANOMALOUS}, ALL_DIED, "crashed_gang", None),
        (dict.fromkeys(HOSTS, ANOMALOUS), ALL_DIED, "crashed_gang", None),
        ({}, ALL_DIED | {"failures": {1: KILLED, 2: KILLED}}, "crashed_gang", None),
        ({}, ALL_DIED | {"logs": dict.fromkeys([0, 1], UNKNOWN_LAST_WORDS)}, "lost_host", 2),
        ({}, ALL_DIED | UNREAD, "crashed_gang", None),
        ({0: FAILING + ANOMALOUS, 1: ANOMALOUS}, ALL_DIED | UNREAD, "crashed_gang", None),
        ({0: FAILING, 2: halted()}, ALL_DIED, "crashed_host", 2),
        ({}, {"failures": {0: OF_JAX, 2: replace(OF_JAX, traceback=halted())}}, "crashed_host", 2),
        ({1: halted(), 2: halted()}, ALL_DIED, "crashed_gang", None),
        (dict.fromkeys(HOSTS, halted()), ALL_DIED, "aborted", None),
        ({2: halted() + CHECKER}, ALL_DIED, "corrupt_device", 2),
        ({2: halted()}, {"failures": {2: replace(OF_JAX, traceback=CHECKER)}}, "corrupt_device", 2),
        ({2: CHECKER}, {"gone": {1}}, "corrupt_device", 2),
        ({0: missed(WORKERS[2]) + FAILING, 1: halted()}, ALL_DIED, "lost_host", 2),
        ({0: missed(WORKERS[2]) + FAILING, 2: halted()}, ALL_DIED, "crashed_host", 2),
        ({0: FAILING + missed(WORKERS[2], "04:05:16.0"), 1: halted()}, ALL_DIED, "crashed_host", 1),
        ({1: halted()}, {"frozen": {2: Sight(True, False, "")}}, "hung_host", 2),
        ({0: missed(WORKERS[2])}, ALL_DIED, "lost_host", 2),
        ({0: missed(WORKERS[2])}, {"failures": {1: Failure("KeyError: 1", "...")}}, "crashed_host", 1),
        ({0: missed(WORKERS[2])}, {"failures": {1: KILLED}}, "lost_host", 1),
        ({0: halted(), 1: CHECKER}, ALL_DIED, "corrupt_device", 1),
    ],
)
def test_only_a_host_that_the_evidence_singles_out_is_accused(texts, signs, kind, host):
    found = verdict(texts, signs)
    assert (found.kind, found.host) == (kind, host)


@pytest.mark.parametrize(("chips", "kind"), [(["0x0x0"], "crashed_host"), (["0x0x0", "0x1x0"], "aborted")])
def test_on_one_host_it_takes_several_halted_chips_to_blame_the_program(chips, kind):
    logs = logged({0: "".join(map(halted, chips))})
    assert blame(Evidence("here", NAMES, {0: KILLED}, called=[0], libtpu=logs))[0].kind == kind


def test_a_finding_says_that_a_dead_hosts_logs_were_not_read():
    found = verdict({}, {"failures": {2: KILLED}, "unread": [2]})
    assert (found.host, found.message.splitlines()[-1]) == (2, "Its logs could not be read.")


def test_a_fatal_error_names_the_chip_and_its_device():
    found = verdict({1: halted("1x2x0")}, ALL_DIED)
    assert (found.host, found.device) == (1, 6)
    assert found.headline == "host 1 failed here: chip 1,2,0 (physical location tpu9:pe3:1) had a fatal error"


@pytest.mark.parametrize(
    ("line", "is_named", "expected"),
    [
        (missed(WORKERS[2]), True, 2),
        (missed("10.0.0.2"), False, 2),
        (missed("job-7.svc", ip="10.0.0.2"), True, 2),
        (missed("vm2.c.project.internal"), False, 2),
        (missed("job-v6e-8-1-2.headless-svc"), False, 2),
        (missed("t1v-n-0a1b2c-w-2"), False, 2),
        (missed("job-v6e-8-1-2.headless-svc"), True, "job-v6e-8-1-2.headless-svc"),
        (missed("job-38.svc"), False, "job-38.svc"),
        (missed("10.0.0.21"), False, "10.0.0.21"),
    ],
)
def test_a_workers_address_is_mapped_within_its_own_slice(line, is_named, expected):
    pod = {host: at if is_named else replace(at, name=None) for host, at in POD.items()}
    other = {host + 3: Worker(1, host, f"far{host}", f"10.0.1.{host}") for host in HOSTS}
    assert list(logged({0: line}, pod | other).misses) == [expected]


def test_of_a_shared_folder_each_file_is_its_writers_or_nobodys():
    entries = tpu_logs.entries_of([halted()])
    assert [at.host for at in SliceLogs.of(POD, {at: {"log.INFO.102": entries} for at in HOSTS}).halts] == [2]
    unowned = SliceLogs.of(POD, {at: {"log": entries} for at in HOSTS})
    (found,) = blame(Evidence("here", NAMES, called=HOSTS, libtpu=unowned, **ALL_DIED))
    assert (found.kind, found.host, list(unowned.files)) == ("crashed_gang", None, ["shared.log"])


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_what_the_folder_has_gained_is_read(tmp_path, monkeypatch, ending):
    monkeypatch.setenv("TPU_LOG_DIR", str(tmp_path))
    (tmp_path / "earlier").write_text(halted())
    (tmp_path / "same").write_text(missed(WORKERS[0]))
    marks = tpu_logs.mark(0)
    with (tmp_path / "same").open("ab") as log:
        chatter = b"I0203 04:05:06.000000 1 a.cc:1] caf\xe9 \x00\n" * 10**4
        log.write(chatter + missed(WORKERS[2]).replace("\n", ending).encode() + chatter)
    (tmp_path / "tpu_driver.INFO").symlink_to("earlier")
    (tmp_path / "folder").mkdir()
    logs = SliceLogs.of(POD, {0: tpu_logs.read(marks)})
    assert (list(logs.misses), logs.halts, len(logs.quotes)) == ([2], [], 1)
    os.utime(tmp_path / "same", (0, 0))
    assert SliceLogs.of(POD, {0: tpu_logs.read(marks)}).misses == {}


@pytest.mark.upstream
def test_the_logs_of_real_slices():
    entries = tpu_logs.entries_of((UPSTREAM_FILES / "tpu-logs/getting_started.md").read_text().splitlines())
    pod = {at: Worker(0, at, f"tpu-job-jax-v6e-8-5-{at}", f"10.1.0.{at}") for at in range(64)}
    logs = SliceLogs.of(pod, {0: {"log": entries}})
    assert (list(logs.misses), logs.reporters) == ([38], {15})
    assert logs.halts[0].chip == "chip 6,2,0 (physical location tpu3:pe2:2)"


COMMAND = """
import sys, time, replayed_logs as logs
from pathlib import Path
host, struck = int(sys.argv[1]), Path(sys.argv[2] + sys.argv[1])
if not struck.exists():
    if host == 0:
        logs.write_log(logs.SCENES["missed"][0][0])
    struck.touch()
    while not all(struck.with_name(f"command{at}").exists() for at in range(3)):
        time.sleep(0.01)
    logs.die() if host == 1 else time.sleep(3600)
"""


@pytest.mark.processes
def test_hosts_that_write_such_logs_and_die(tmp_path, monkeypatch):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "of_an_earlier_job").write_text(missed(WORKERS[0]) + halted())
    (tmp_path / "command.py").write_text(COMMAND)
    monkeypatch.setenv("TPU_LOG_DIR", str(tmp_path / "logs"))
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", ",".join(WORKERS))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    command = f"{sys.executable} {tmp_path}/command.py {{host}} {tmp_path}/command"
    scenes = ("missed", "halted", "checker")
    stages = {"command": {"command": command}} | {
        at: {"kind": "replayed_logs:Replay", "scene": at} for at in scenes
    }
    given = f"stages={json.dumps(stages)}", "pod.hosts=3", "pod.devices_per_host=1", "retry.backoff=0"
    run = xrt.run("accept", [*given, f"out={tmp_path}/run"])
    named = [
        ("lost_host", 2),
        ("lost_host", 2),
        ("crashed_host", 1),
        ("corrupt_device", 2),
        ("unstable_host", 1),
    ]
    assert verdicts(run) == named
    assert (run.status, column(run.cases, "status")) == ("failed", ["passed"] * 3 + ["failed"])
    messages = column(run.findings, "message")
    assert "it missed a health check\nlibtpu's log on host 0 says:\nW0203" in messages[1]
    assert "chip 1,2,0 (physical location tpu9:pe3:1)" in messages[2]
    assert "chip 1,2,0" in messages[4]
    assert messages[2].endswith("in files/libtpu/attempt-3.")
    kept = {at.name: at.read_text() for at in (tmp_path / "run/files/libtpu/attempt-3").iterdir()}
    assert (sorted(kept), kept["host-1.log"]) == (["host-0.log", "host-1.log"], halted())
