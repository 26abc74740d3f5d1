"""A simulated slice loses a node, and the same run goes on when a replacement joins."""

import os
import signal

import psutil
import pytest
import support
from support import XRT, assert_each_row_once, column, verdicts, wait_until

import xrt
from xrt.config.hardware import SliceShape
from xrt.config.load import load_config
from xrt.pod import target
from xrt.pod.connection import connect
from xrt.pod.errors import GangError
from xrt.pod.gang import Gang
from xrt.pod.nodes import live_nodes
from xrt.pod.reservation import reserve
from xrt.pod.sim import simulate

pytestmark = pytest.mark.any_jax
STAGES = "stages={host_device: {size: 4KiB, runs: 2}, collective: {size: 4KiB, runs: 2, repeats: 2}}"


@pytest.fixture(scope="module")
def sim(processes):
    with simulate(SliceShape("v6e", "2x4", chips_per_host=4)) as simulated:
        yield simulated


def run_replacing(sim, arguments, out, host, is_time):
    """Kills the host's raylet, and starts another once the run has blamed it.

    The driver is another process, since starting a node inside a busy driver can stall its calls to Ray.
    """
    with support.started([*XRT, *arguments], env=os.environ | sim.variables) as driver:
        support.await_first_case(out, driver)
        wait_until(is_time, "the moment to strike")
        os.kill(psutil.Process(column(xrt.load_run(out).hosts, "pid")[host]).ppid(), signal.SIGKILL)
        wait_until(lambda: xrt.load_run(out).findings.num_rows, "a verdict")
        sim.start_host(0, host)
        driver.communicate(timeout=support.PATIENCE)
    return xrt.load_run(out)


def kill_raylet(node):
    running = support.still_running(support.family(os.getpid()))
    (raylet,) = [pid for pid, words in running if words[0].endswith("raylet") and node in " ".join(words)]
    os.kill(raylet, signal.SIGKILL)
    wait_until(lambda: node not in {at.node_id for at in live_nodes()}, "Ray giving the node up")


def replaced(run):
    before, after = (column(run.hosts, "node_id")[start : start + 2] for start in (0, 2))
    return [old != new for old, new in zip(before, after, strict=True)]


def test_a_killed_raylet_is_blamed_and_its_replacement_finishes_the_run(sim, tmp_path):
    run = run_replacing(sim, support.until_struck(tmp_path, "pod.platform=cpu"), tmp_path, 0, lambda: True)
    assert (run.status, verdicts(run)) == ("passed", [("lost_host", 0)])
    assert replaced(run) == [True, False]
    assert_each_row_once(run)


def test_acceptance_starts_over_for_a_replaced_host(sim, tmp_path):
    def is_frozen():
        pid = column(xrt.load_run(tmp_path).hosts, "pid")[1]
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED

    drill = "drill={kind: freeze, host: 1, stage: collective}", f"timeouts.heartbeat={support.PATIENCE}"
    arguments = ["run", "accept", "pod.platform=cpu", STAGES, f"out={tmp_path}", *drill]
    run = run_replacing(sim, arguments, tmp_path, 1, is_frozen)
    assert verdicts(run)[:2] == [("lost_host", 1), ("replaced_host", 1)]
    assert replaced(run) == [False, True]
    assert column(run.findings, "message")[1].endswith("so these start over: host_device")
    cases = [(row["stage"], row["attempt"]) for row in run.cases.to_pylist()]
    assert (run.status, cases) == ("passed", [("host_device", 1), ("collective", 2), ("host_device", 2)])


def test_a_node_that_is_lost_before_its_actor_starts_is_named(sim, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", sim.variables["RAY_ADDRESS"])
    config = load_config("smoke", ["pod.platform=cpu", f"timeouts.startup={support.PATIENCE}"])
    where = target.resolve(config.pod)
    with connect(where), reserve(where.pod, support.PATIENCE, print) as reservation:
        node = reservation.seats[1].node.node_id
        kill_raylet(node)
        gang = Gang(reservation, config, 1)
        with pytest.raises(GangError) as error:
            gang.roll_call()
        assert gang._startup.left, "it was not the limit that ended the wait"
    assert [(found.kind, found.host) for found in error.value.findings] == [("lost_host", 1)]


def test_a_replacement_with_3_of_its_4_chips_is_named_without_a_wait(sim, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", sim.variables["RAY_ADDRESS"])
    with connect(target.resolve(load_config("smoke").pod)):
        for node in (at.node_id for at in live_nodes() if at.worker_id == 1):
            kill_raylet(node)
    sim.start_host(0, 1, chips=3)
    run = xrt.run("smoke", ["pod.platform=cpu", f"timeouts.placement={support.PATIENCE}", f"out={tmp_path}"])
    assert (run.status, verdicts(run)) == ("incomplete", [("mismatch", 1)])
    assert column(run.findings, "message")[0].endswith("of slice 'sim-0' has 3 of its 4 TPU chips")
