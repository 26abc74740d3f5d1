"""Helpers that several test files share."""

import contextlib
import itertools
import json
import logging
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from xrt.config.load import load_config
from xrt.harness.sandbox import Sandboxes
from xrt.orchestrator.gangs import Gangs
from xrt.orchestrator.pipelines import find_pipeline, loaded_pipeline
from xrt.orchestrator.planning.planner import Planner
from xrt.orchestrator.workflow import Workflow
from xrt.pod import target
from xrt.results.run import load_run
from xrt.results.store import RunStore

ROOT = Path(__file__).parents[1]
TEST_FOLDERS = [str(at) for at in (ROOT / "tests", *sorted((ROOT / "tests").glob("[a-z]*/")))]
XRT = [sys.executable, "-m", "xrt"]
SMOKE_CASES = 10
# Only a broken run comes near this.
PATIENCE = 240


def wait_until(condition, what):
    give_up = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < give_up, f"never saw {what}"
        time.sleep(0.05)
    return found


def finish(command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE, check=False, **options
    )


@contextlib.contextmanager
def started(command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_ports(count):
    """From below the range that Linux hands out, so that no other process is given one before it is used."""

    def is_free(port):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True
        return False

    return list(itertools.islice(filter(is_free, random.sample(range(20000, 32768), 1000)), count))


def last_line(output):
    return json.loads(output.splitlines()[-1])


def family(pid):
    return psutil.Process(pid).children(recursive=True)


def kill_with_family(driver):
    """As when the driver's machine is lost."""
    orphans = family(driver.pid)
    driver.kill()
    driver.wait()
    for orphan in orphans:
        with contextlib.suppress(psutil.NoSuchProcess):
            orphan.kill()


def still_running(processes):
    """Their ids and command lines, which tell a failed test whose they are."""
    running = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append((process.pid, process.cmdline()))
    return running


def listening_addresses(processes):
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            addresses |= {
                item.laddr.ip.removeprefix("::ffff:") for item in sockets if item.status == "LISTEN"
            }
    return addresses


def watch_connections(folder):
    """Variables that make every Python process log the addresses that it dials, and that log's reader."""
    log = folder / "connections.log"
    (folder / "sitecustomize.py").write_text(f"""
import sys

def note(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    with open({str(log)!r}, "a") as file:
        print(host, file=file)

sys.addaudithook(note)
""")
    return {"PYTHONPATH": str(folder)}, lambda: set(log.read_text().split())


def documented(page, language, number=1):
    """An example in that language on a page of the manual."""
    return (ROOT / "docs" / page).read_text().split(f"```{language}\n")[number].split("```")[0]


def column(table, name):
    return table[name].to_pylist()


def verdicts(run):
    return list(zip(column(run.findings, "kind"), column(run.findings, "host"), strict=True))


def assert_each_row_once(run, folder=None, files=None):
    """Also to a reader that has no xrt."""
    for name in ("cases", "timings", "checks", "metrics"):
        assert (
            pq.read_table(f"{folder or run.out}/{name}", filesystem=files).num_rows
            == getattr(run, name).num_rows
        )
    cases = [(row["stage"], row["case_id"]) for row in run.cases.to_pylist()]
    samples = run.timings.select(["stage", "case_id", "op", "device", "peer", "iteration"]).to_pylist()
    assert len(set(cases)) == len(cases)
    assert len({tuple(sample.values()) for sample in samples}) == len(samples)


def until_struck(folder, *overrides, strikes=1):
    """A command whose hosts run collectives until `strikes` gangs are replaced, and then one last case."""
    busy = {"kind": "collective", "size": "4KiB", "runs": 20, "repeats": 10}
    stages = {
        "first": {"kind": "host_device", "size": "4KiB"},
        **{f"busy{strike}": busy for strike in range(strikes)},
        "last": {"kind": "spmd", "check": "psum"},
    }
    given = f"pipeline={ROOT}/tests/until_struck.py", f"stages={json.dumps(stages)}", f"out={folder}"
    return ["run", "smoke", *given, *overrides]


def await_first_case(folder, process):
    wait_until(lambda: list(folder.glob("cases/case-*")) or process.poll() is not None, "a stored case")
    return load_run(folder)


def await_collectives(folder, process, attempt):
    """Gives the process ids of that attempt's hosts, once they have stored a case of `until_struck`."""
    seen = set()

    def is_busy():
        assert process.poll() is None, process.communicate()
        new = set(folder.glob("cases/case-*")) - seen
        seen.update(new)
        rows = (row for part in new for row in pq.read_table(part).to_pylist())
        return any((row["kind"], row["attempt"]) == ("collective", attempt) for row in rows)

    wait_until(is_busy, f"the collectives of attempt {attempt}")
    return [row["pid"] for row in load_run(folder).hosts.to_pylist() if row["attempt"] == attempt]


def new_store(folder):
    return RunStore.create(str(folder), config={}, versions={})


class Quiet:
    def say(self, message):
        logging.getLogger("xrt said").warning(message)  # A failed test then shows why a gang was replaced.

    def stage_started(self, stage):
        pass

    def case_started(self, case, done, planned):
        pass

    case_ended = case_started


class SharedSandboxes(Sandboxes):
    """The targets of one module and folder share a process, which saves each of them the import of JAX."""

    def ask(self, server, target, *question):
        return super().ask(server, f"{target.partition(':')[0]} in {Path.cwd().name}", *question)


@contextlib.contextmanager
def live_gang(folder, *overrides, config="smoke"):
    """A real gang, and a function that gives a Workflow on it with a store of its own."""
    config = load_config(config, overrides)
    with (
        contextlib.closing(SharedSandboxes(PATIENCE)) as sandboxes,
        loaded_pipeline(find_pipeline("bench")) as bench,
        Gangs(
            {None: Planner(config, sandboxes)}, bench, target.resolve(config.pod), new_store(folder), Quiet()
        ) as gangs,
    ):
        gang = gangs.up()
        on_hosts(gang, lambda folders=TEST_FOLDERS: sys.path.extend(folders))
        yield gang, lambda out: Workflow(Planner(config, sandboxes), gangs, new_store(out), Quiet())
        gangs.finish()


def on_host(gang, host, function):
    """Runs a function inside a host's process."""
    import ray

    return ray.get(gang.actors.handles[host].__ray_call__.remote(lambda actor: function()))


def on_hosts(gang, function):
    """Runs a function inside every host's process at once."""
    import ray

    def call(actor):
        try:
            return function()
        except pytest.fail.Exception as error:  # Not an Exception, so it would end the actor.
            raise AssertionError(str(error)) from error

    return ray.get([handle.__ray_call__.remote(call) for handle in gang.actors.handles], timeout=PATIENCE)
