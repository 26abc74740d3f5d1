"""Any program, on real hosts."""

import json
import os
import shlex
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import support
from benches import typed
from support import XRT, column

import xrt
from xrt.config.schema import Timeouts
from xrt.errors import InputError
from xrt.harness.launching import Ending, Glimpse, Launch, News
from xrt.harness.scorecard import Scorecard
from xrt.pod.supervisor import Supervised
from xrt.stages.command import waiting
from xrt.stages.command.exits import Straggler, enter_exits
from xrt.stages.command.junit_files import enter_tests

pytestmark = pytest.mark.any_jax

PROGRAM = """
    import json, os, subprocess, sys, time
    what, host, hosts, coordinator, junit, *rest = sys.argv[1:]
    if what == "plain":
        daemon = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        json.dump([daemon.pid, hosts, coordinator, rest, dict(os.environ)], open(f"plain-{host}.json", "w"))
        sys.stdout.buffer.write(b"first \\xff " + os.environb[b"MY_TOKEN"] + b"." * 2**22 + b"last")
    elif what == "tests":
        wrong = "<failure message='off by one'/>" * int(host)
        open(junit, "w").write(f"<testsuite><testcase classname='T' name='a'>{wrong}</testcase></testsuite>")
    else:
        import jax
        from jax.experimental.multihost_utils import sync_global_devices
        jax.distributed.initialize(coordinator, int(hosts), int(host), shutdown_timeout_seconds=2)
        assert jax.device_count() == 4
        sync_global_devices("all")
        if host == "1":
            os._exit(7) if what == "dies" else sys.exit(3)
        sync_global_devices("one short")
"""
CALL = "python program.py {} {{host}} {{hosts}} {{coordinator}} {{junit}}"
SECRET = "not-for-the-log"


@pytest.fixture(scope="module")
def folder(processes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "program.py").write_text(textwrap.dedent(PROGRAM))
    (folder / "flags.yaml").write_text("MY_SETTING: 5")
    commands = {what: CALL.format(what) for what in ("plain", "tests", "dies", "exits")}
    commands["plain"] += " '$HOME' 'a b' * '|' {other}"
    stages = {
        name: {"kind": "command", "command": at} for name, at in (commands | {"absent": "no-such"}).items()
    }
    (folder / "config.yaml").write_text(json.dumps({"stages": stages, "pod": {"flags": "flags.yaml"}}))
    variables = os.environ | {"MY_TOKEN": SECRET, "TPU_WORKER_HOSTNAMES": "a,b", "MEGASCALE_NUM_SLICES": "2"}
    done = support.finish([*XRT, "run", "config.yaml", "out=run"], cwd=folder, env=variables)
    assert done.returncode == 1, done.stderr
    return folder


def stage(folder, name):
    run = xrt.load_run(folder / "run")
    return ([row for row in at.to_pylist() if row["stage"] == name] for at in (run.checks, run.findings))


def test_the_words_are_filled_in_and_no_shell_reads_them(folder):
    first, second = (json.loads((folder / f"plain-{host}.json").read_text()) for host in (0, 1))
    assert first[1:4] == second[1:4] == ["2", first[2], ["$HOME", "a b", "*", "|", "{other}"]]
    assert first[2].startswith("127.0.0.1:")
    assert column(xrt.load_run(folder / "run").cases, "status") == ["passed", *["failed"] * 4]


def test_the_environment_is_the_nodes_and_not_a_ray_workers(folder):
    variables = json.loads((folder / "plain-0.json").read_text())[-1]
    assert (variables["TPU_WORKER_HOSTNAMES"], variables["MY_SETTING"]) == ("a,b", "5")
    added = {name for name in variables if name not in os.environ}
    assert not {
        at for at in added if at.upper().startswith(("OMP", "GLIBC", "MEGASCALE", "RAY_JOB", "TPU_VIS"))
    }


def test_the_log_keeps_its_start_and_its_end_and_no_secret(folder):
    (log,) = folder.glob("run/files/plain-*/host-1.log")
    kept = log.read_bytes()
    assert kept.startswith(b"first \xff <hidden>...") and kept.endswith(b"...last")
    assert 2**20 - 100 < len(kept) <= 2**20 and b"xrt left out a part" in kept


def test_a_daemon_does_not_outlive_its_command(folder):
    assert not any(psutil.pid_exists(json.loads(at.read_text())[0]) for at in folder.glob("plain-*.json"))


def test_a_failure_in_a_junit_file_counts_though_the_command_exits_with_0(folder):
    checks, (finding,) = stage(folder, "tests")
    assert [(row["host"], row["passed"]) for row in checks if row["check"] == "T.a"] == [
        (0, True),
        (1, False),
    ]
    assert (finding["host"], finding["message"]) == (1, "T.a failed on host 1: off by one")


@pytest.mark.parametrize(("name", "words"), [("dies", "exited with status 7"), ("exits", "began to exit")])
def test_the_host_that_failed_first_is_named_and_the_other_is_its_victim(folder, name, words):
    checks, (finding,) = stage(folder, name)
    assert [row["outcome"] for row in checks] == ["victim", "failed"]
    assert finding["host"] == 1 and f"the command failed first on host 1: it {words}" in finding["message"]
    assert (folder / "run" / finding["message"].rpartition("The log of host 1 is ")[2].split()[0]).is_file()


def test_a_program_that_does_not_exist_is_named(folder):
    _, (finding,) = stage(folder, "absent")
    assert "could not start: no-such: No such file or directory" in finding["message"]


@pytest.mark.processes
def test_nothing_outlives_a_host_that_is_killed(tmp_path):
    script = "kill $PPID; setsid sleep 3600 & echo $! $$ $0 > ids.part; mv ids.part ids; sleep 3600"
    host = f"""
        import os
        from xrt.harness.launching import SCRATCH, Launch
        from xrt.pod.supervisor import Supervised
        kept = Supervised(Launch(["sh", "-c", {script!r}, SCRATCH]), os.environ, ".")
        input()
    """
    with support.started([sys.executable, "-c", textwrap.dedent(host)], cwd=tmp_path, stdin=-1) as process:
        support.wait_until((tmp_path / "ids").exists, "the program")
        *ids, scratch = (tmp_path / "ids").read_text().split()
        started = [psutil.Process(int(at)) for at in ids]
        support.kill_with_family(process)
    support.wait_until(lambda: not support.still_running(started) and not Path(scratch).exists(), "its end")


@pytest.mark.processes
def test_a_program_starts_only_once_its_keeper_has_left_the_hosts_family(tmp_path):
    script = "read -r _ _ _ parent _ < /proc/$PPID/stat; echo $parent"
    program = Supervised(Launch(["sh", "-c", script]), os.environ, str(tmp_path))
    support.wait_until(lambda: program.listen(None).ending, "its end")
    assert int(program.stop().log) in {1, *(at.pid for at in psutil.Process().parents())}


@pytest.mark.processes
def test_a_program_that_never_ends_is_stopped_with_its_log(tmp_path):
    program = Supervised(
        Launch(["sh", "-c", "echo begun; touch begun; sleep 3600"]), os.environ, str(tmp_path)
    )
    support.wait_until((tmp_path / "begun").exists, "the program")
    assert program.listen(None).ending is None
    assert program.stop().log == b"begun\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python a.py && python b.py", "what follows && would never run"),
        ("python a.py | tee log", r"what follows \| would never run"),
        ("echo hi; false", "what follows ; would never run"),
        ("echo hi\nfalse\n", "what follows a line break would never run"),
        ("python 'a.py", "no closing quotation"),
        (" ", "names no program"),
        (None, "expected text"),
    ],
)
def test_a_command_that_cannot_be_meant_is_refused_before_any_host_starts(tmp_path, command, words):
    with pytest.raises(InputError, match=rf"stages\.command\.command: .*{words}"):
        xrt.run({"stages": {"command": {"command": command}}, "out": str(tmp_path)})


def test_a_command_may_go_on_over_several_lines():
    command = typed("command", command="python a.py \\\n  b\n  --c 'd;\ne'\n").command
    assert shlex.split(command) == ["python", "a.py", "b", "--c", "d;\ne"]


RAISED = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n{}\n'
CUT_OFF = RAISED.format("jax.errors.JaxRuntimeError: UNKNOWN: Gloo all-reduce failed")
IN_JAX = Straggler("late", '  File "/lib/jax/_src/array.py", line 1, in _value', "")


@pytest.mark.parametrize(
    ("endings", "stragglers", "kind", "host", "culprits"),
    [
        ({0: Ending("", 1, 5, ""), 1: Ending("", 1, 4, "")}, {}, "failed_command", 1, [1, 0]),
        (
            {0: Ending("", 1, 4, CUT_OFF), 1: Ending("", 1, 5, RAISED.format("KeyError"))},
            {},
            "failed_command",
            1,
            [1],
        ),
        ({}, {0: IN_JAX, 1: Straggler("late", '  File "a.py", line 1, in nap', "")}, "hung_host", 1, [1]),
        ({}, {0: IN_JAX, 1: IN_JAX}, "timeout", None, [0, 1]),
        ({0: Ending("", 0, 4, "")}, {1: Straggler("late", "", "")}, "hung_host", 1, [1]),
    ],
)
def test_who_failed_first(endings, stragglers, kind, host, culprits):
    assert enter_exits(card := Scorecard("files"), [0, 1], endings, stragglers) == culprits
    assert [(at.kind, at.host) for at in card.findings] == [(kind, host)]


EXITING = '  File "api.py", line 1, in clean_up\n  File "/lib/jax/_src/distributed.py", line 2, in shutdown'


class Stranded:
    """Host 1 has printed a traceback and begun to exit. Both would end well, after many looks."""

    hosts, timeouts = (0, 1), Timeouts()

    def __init__(self, log, other_stack):
        self.seen, self.listens = {0: Glimpse(other_stack, ""), 1: Glimpse(EXITING, log)}, 0

    def listen(self, hosts):
        self.listens += 1
        return {host: News([], Ending("", 0, 0, "") if self.listens > 50 else None) for host in hosts}

    def stacks(self, hosts, if_raised=False):
        return {host: self.seen[host] for host in hosts if self.seen[host].log or not if_raised}


@pytest.mark.parametrize(
    ("log", "other_stack", "codes"),
    [
        (RAISED.format("KeyError"), IN_JAX.stack, {1: 1}),
        (RAISED.format("KeyError"), '  File "a.py", line 1, in save', {0: 0, 1: 0}),
        (RAISED.format("KeyError").replace("<module>", "load"), IN_JAX.stack, {0: 0, 1: 0}),
    ],
)
def test_a_traceback_ends_a_command_only_if_it_strands_the_others(monkeypatch, log, other_stack, codes):
    monkeypatch.setattr(waiting, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(waiting, "GRACE_SECONDS", 0)
    endings, _ = waiting.await_endings(Stranded(log, other_stack))
    assert {host: ending.code for host, ending in endings.items()} == codes


def test_hosts_on_which_no_test_ran_are_told_of():
    tests = enter_tests(card := Scorecard("files"), {0: {"junit.xml": CASE.format("", "", "")}, 1: {}}, [])
    assert card.tally(tests, [0, 1]) == "1 test: 1 passed; none ran on host 1"


CASE = "<testsuites><testsuite {}><testcase name='é' time='1,5' {}>{}</testcase></testsuite></testsuites>"


@pytest.mark.parametrize(
    ("data", "state", "kind"),
    [
        (CASE.format("", "", "").encode(), "passed", None),
        (CASE.format("", "", "\r\n").encode("utf-8-sig"), "passed", None),
        (CASE.format("", "", "").encode("utf-16"), "passed", None),
        (CASE.format("xmlns='urn:a'", "", "<error>boom</error>").encode(), "failed", "failed_test"),
        (CASE.format("", "", "<skipped/>").encode(), "skipped", "nothing_ran"),
        (CASE.format("", "status='notrun' result='suppressed'", "").encode(), "skipped", "nothing_ran"),
        (CASE.format("", "status='disabled'", "").encode(), "skipped", "nothing_ran"),
        (CASE.format("", "status='failed'", "").encode(), "failed", "failed_test"),
        (CASE.format("", "", "").replace("1,5", "1e999").encode(), "passed", None),
        (CASE.format("errors='1'", "", "").encode(), "passed", "failed_test"),
        (CASE.format("", "", "<failure/></testcase><testcase name='é'>").encode(), "failed", "failed_test"),
        (b"<testsuites/>", None, "nothing_ran"),
        (b"", None, "failed_command"),
        (b"<html/>", None, "failed_command"),
        (CASE.format("", "", "").encode()[:-20], None, "failed_command"),
    ],
)
def test_what_a_junit_file_says(data, state, kind):
    card = Scorecard("files")
    card.demand_a_pass(enter_tests(card, {0: {"junit.xml.0": data}}, []), "the file")
    assert (card.tests["é"][0].state if state else card.tests or None) == state
    assert {at.kind for at in card.findings} == ({kind} if kind else set())
