"""Ray's real placement on two simulated slices of two hosts each, with this process as the driver."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from support import column, live_gang, on_host, verdicts, wait_until

import xrt
from xrt.config.hardware import SliceShape
from xrt.config.load import load_config
from xrt.pod import nodes, slices, target
from xrt.pod.errors import PodError
from xrt.pod.reservation import reserve
from xrt.pod.sim import simulate

pytestmark = pytest.mark.any_jax

CPU = "pod.platform=cpu"


@pytest.fixture(scope="module")
def cluster(processes):
    with simulate(SliceShape("v6e", "2x4", chips_per_host=4), slices=2) as simulated:
        ray.init(simulated.variables["RAY_ADDRESS"], log_to_driver=False)
        try:
            yield simulated
        finally:
            ray.shutdown()


@pytest.fixture
def sim(cluster):
    """Each test finds both slices whole and free, which also shows that the last one gave them back."""
    wait_until(
        lambda: [found.is_usable for found in slices.find_slices(nodes.live_nodes())] == [True] * 2, "slices"
    )
    return cluster


def node_of(slice_name, worker):
    (node,) = (n for n in nodes.live_nodes() if (n.slice_name, n.worker_id) == (slice_name, worker))
    return node


def placed(*overrides):
    """Where the hosts would run."""
    config = load_config("smoke", overrides)
    with reserve(target.resolve(config.pod).pod, config.timeouts.placement, print) as reservation:
        return [(seat.node.slice_name, seat.node.worker_id) for seat in reservation.seats]


def refusal(tmp_path, *overrides):
    run = xrt.run("smoke", [CPU, "timeouts.placement=1", f"out={tmp_path}/refused", *overrides])
    assert (run.status, run.platform, column(run.findings, "kind")) == ("incomplete", None, ["no_pod"])
    return column(run.findings, "message")[0]


@contextlib.contextmanager
def one_chip_held(node, **more):
    labels = {name: node.labels[name] for name in (nodes.SLICE_NAME, nodes.WORKER_ID)}
    group = ray.util.placement_group([{"TPU": 1, **more}], bundle_label_selector=[labels])
    wait_until(lambda: node_of(node.slice_name, node.worker_id).free.get("TPU") == 3, "the chip taken")
    yield group
    ray.util.remove_placement_group(group)


def placed_after_waiting(holder, *overrides):
    """Frees what `holder` holds once Ray has a request for slices pending."""
    with ThreadPoolExecutor() as pool:
        placement = pool.submit(placed, *overrides)
        groups = ray.util.placement_group_table
        wait_until(
            lambda: any(
                group["state"] == "PENDING" and len(group["bundles"]) > 1 for group in groups().values()
            ),
            "a pending slice",
        )
        ray.util.remove_placement_group(holder)
        return placement.result()


def test_two_slices_make_one_pod(sim, tmp_path):
    with live_gang(tmp_path / "pod", CPU, "pod.slices=2") as (gang, new_flow):
        wait_until(
            lambda: not {"TPU", "TPU-v6e-8-head"} & ray.available_resources().keys(), "both slices reserved"
        )
        held = on_host(gang, 3, lambda: ray.get_runtime_context().get_assigned_resources())
        variables = [on_host(gang, host, lambda: dict(os.environ)) for host in range(4)]
        flow = new_flow(tmp_path / "run")
        assert flow.run("spmd", check="all_gather").passed
        assert column(flow.run("spmd", check="psum", hosts=2).checks, "host") == [0, 0, 1, 1]
        with pytest.raises(xrt.InputError, match="It can give: 1, 2, 4"):
            flow.run("spmd", hosts=3)

    hosts = xrt.load_run(tmp_path / "pod").hosts
    assert held["TPU"] == 4
    assert (column(hosts, "slice"), column(hosts, "worker_id")) == ([0, 0, 1, 1], [0, 1, 0, 1])
    keys = ("TPU_NAME", "TPU_WORKER_ID", "MEGASCALE_SLICE_ID", "MEGASCALE_NUM_SLICES")
    assert [tuple(host[key] for key in keys) for host in variables] == [
        (f"sim-{index}", worker, index, "2") for index in "01" for worker in "01"
    ]


def test_nodes_takes_each_node_that_offers_a_cpu(sim, tmp_path):
    assert placed(CPU, "pod.kind=nodes") == [("sim-0", 0), ("sim-0", 1), ("sim-1", 0), ("sim-1", 1)]
    assert refusal(tmp_path, "pod.kind=nodes", "pod.hosts=5").startswith(
        "wanted 5 nodes with a CPU free; after 1 s (timeouts.placement) found 4 with CPUs among 5 nodes"
    )
    with pytest.raises(xrt.InputError, match="only as whole slices"):
        placed("pod.kind=nodes")


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        (["pod.accelerator=v5p"], "wanted 1 free TPU slice of v5p;"),
        (["pod.accelerator=v6e", "pod.topology=4x8"], "wanted 1 free TPU slice of v6e 4x8 (8 hosts);"),
        (["pod.accelerator=v5e", "pod.topology=2x2"], "wanted 1 free TPU slice of v5e 2x2 (1 host);"),
    ],
)
def test_an_absent_slice(sim, tmp_path, overrides, wanted):
    message = refusal(tmp_path, *overrides)
    assert message.startswith(wanted)
    assert "found slice 'sim-0' (v6e 2x4, 2 of 2 hosts up); slice 'sim-1'" in message


@pytest.mark.parametrize(("busy", "other"), [("sim-0", "sim-1"), ("sim-1", "sim-0")])
def test_a_busy_slice_is_passed_over_or_named(sim, tmp_path, busy, other):
    with one_chip_held(node_of(busy, 1)):
        assert placed(CPU) == [(other, 0), (other, 1)]
        message = refusal(tmp_path, "pod.slices=2")
    assert (
        f"slice '{busy}' (v6e 2x4, 2 of 2 hosts up, busy: other work holds the TPUs of worker 1)" in message
    )


def test_a_busy_slice_is_taken_when_it_comes_free(sim):
    with one_chip_held(node_of("sim-1", 1)) as holder:
        seats = placed_after_waiting(holder, CPU, "pod.slices=2")
    assert seats == [("sim-0", 0), ("sim-0", 1), ("sim-1", 0), ("sim-1", 1)]


def test_a_host_count_that_disagrees_with_the_slice(sim):
    with pytest.raises(
        xrt.InputError, match=r"pod.hosts is 3, but the cluster's slices are v6e 2x4 \(2 hosts\)"
    ):
        placed(CPU, "pod.hosts=3")


def test_tpu_asked_for_and_cpu_found(sim, tmp_path):
    with pytest.raises(xrt.InputError, match="a TPU was asked for, but all 2 hosts have only a CPU"):
        xrt.run("smoke", [f"out={tmp_path}/run"])
    assert not (tmp_path / "run").exists()
    assert ray.is_initialized(), "the caller's own connection stays open"


def test_a_lost_node_then_a_short_slice_then_an_odd_replacement(sim, tmp_path):
    with (
        pytest.raises(PodError, match="a host was lost"),
        live_gang(tmp_path / "pod", CPU, "retry.lost_hosts=0") as (gang, new_flow),
    ):
        name = gang.seats[1].node.slice_name
        raylet = on_host(gang, 1, os.getppid)
        os.kill(raylet, signal.SIGKILL)
        new_flow(tmp_path / "run").run("collective", runs=10**7)
    assert verdicts(xrt.load_run(tmp_path / "run")) == [("lost_host", 1)]

    wait_until(lambda: len(nodes.live_nodes()) == 4, "Ray giving the node up")
    assert f"slice '{name}' (v6e 2x4, 1 of 2 hosts up, missing worker 1" in refusal(tmp_path, "pod.slices=2")

    # Ray can only wait on the short slice, until the other comes free.
    other = "sim-1" if name == "sim-0" else "sim-0"
    with one_chip_held(node_of(other, 0), **{"TPU-v6e-8-head": 1}) as holder:
        assert placed_after_waiting(holder, CPU) == [(other, 0), (other, 1)]

    sim.start_host(int(name[-1]), 1, {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"})
    wait_until(lambda: all(found.is_usable for found in slices.find_slices(nodes.live_nodes())), "the slices")
    with one_chip_held(node_of(other, 1)):
        run = xrt.run("smoke", [CPU, f"out={tmp_path}/odd"])
    assert (run.status, column(run.findings, "host")) == ("incomplete", [1])
    assert (
        "has XLA_FLAGS '--xla_cpu_enable_fast_math=true', against 'none'"
        in column(run.findings, "message")[0]
    )
