"""The pod layer's decisions, on generated nodes and answers that no simulation here can produce."""

import itertools
import random

import pytest
import ray
from ray._private.accelerators.tpu import TPUAcceleratorManager

from xrt.config.schema import PodConfig
from xrt.errors import InputError
from xrt.orchestrator.destination import choose_destination
from xrt.pod import nodes, rollcall, slices, target
from xrt.pod.errors import PodError
from xrt.pod.rollcall import confirm_backends
from xrt.runtime.startup import Backend, LocalDevice
from xrt.topology.subsets import Place, PodShape

pytestmark = pytest.mark.any_jax

NAMES = {host: f"host {host}" for host in range(4)}


def mismatches(item, on_hosts, on_driver):
    answers = {host: {item: value} if value else {} for host, value in enumerate(on_hosts)}
    return [(found.host, found.message) for found in rollcall.mismatches(answers, {item: on_driver}, NAMES)]


def test_the_minority_is_odd_even_when_the_driver_sides_with_it():
    assert mismatches("jax", "aaba", "b") == [(2, "host 2 has jax 'b', against 'a' on hosts 0, 1, 3")]


def test_the_driver_breaks_a_tie():
    assert mismatches("libtpu", [None, "a"], "a") == [
        (0, "host 0 has libtpu 'none', against 'a' on host 1 and the driver")
    ]


def test_an_unbroken_tie_accuses_nobody():
    ((host, message),) = mismatches("jax", "ab", "c")
    assert host is None
    assert "'a' on host 0; 'b' on host 1" in message


def test_the_driver_may_differ_in_all_but_xrts_code():
    assert mismatches("libtpu", "aa", "b") == []
    assert "a on every host, but b on the driver" in mismatches(rollcall.CODE, "aa", "b")[0][1]


def test_the_code_digest_sees_one_changed_byte(tmp_path, monkeypatch):
    monkeypatch.setattr("xrt.config.shipped.PACKAGE", tmp_path)
    digests = set()
    for source in ("x = 1", "x = 2"):
        (tmp_path / "a.py").write_text(source)
        digests.add(rollcall.versions()[rollcall.CODE])
    assert len(digests) == 2


def backend(platform="tpu", devices=4, total=12):
    return Backend(platform, 0, (LocalDevice(0, "kind", None),) * devices, total)


@pytest.mark.parametrize(
    ("backends", "per_host", "expected"),
    [
        ([backend()] * 3, 4, []),
        ([backend(), backend("cpu"), backend()], 4, ["host 1 runs on cpu, but tpu was asked for"]),
        ([backend(devices=n, total=11) for n in (3, 4, 4)], 4, ["host 0 has 3 devices, expected 4"]),
        ([backend(devices=n, total=11) for n in (3, 4, 4)], None, ["host 0 has 3 devices, expected 4"]),
        ([backend(), backend(), backend(total=4)], 4, ["host 2 sees 4 devices in the pod, expected 12"]),
    ],
)
def test_confirming_platform_and_devices(backends, per_host, expected):
    findings = confirm_backends(dict(enumerate(backends)), NAMES, "tpu", per_host)
    assert [finding.message for finding in findings] == expected


def slice_nodes(name, pod_type, topology, workers, tpus=4, free=None):
    labels = {nodes.SLICE_NAME: name, nodes.POD_TYPE: pod_type, nodes.TOPOLOGY: topology}
    held = {"TPU": tpus}
    return [
        nodes.RayNode(f"{name}{worker}", "", "", {**labels, nodes.WORKER_ID: str(worker)}, held, free or held)
        for worker in workers
    ]


@pytest.mark.parametrize(
    ("pod_type", "topology", "tpus", "expected"),
    [
        ("v5litepod-8", "2x4", 8, ("v5e", 1)),
        ("v5litepod-8", "2x4", 4, ("v5e", 2)),
        ("v5p-32", "2x2x4", 4, ("v5p", 4)),
        ("v7x-16", "2x2x2", 8, ("7x", 2)),
    ],
)
def test_the_shape_is_read_from_the_labels(pod_type, topology, tpus, expected):
    shape = slices.choose_shape(
        PodConfig(), slices.find_slices(slice_nodes("a", pod_type, topology, [0], tpus))
    )
    assert (shape.accelerator, shape.hosts) == expected


@pytest.mark.parametrize(
    ("pod_type", "topology", "full", "short"),
    [("v6e-8", "2x4", 4, 3), ("v6e-8", "2x4", 4, 0), ("v7x-16", "2x2x2", 8, 6)],
)
def test_a_host_that_lacks_a_chip_stays_in_its_slice_and_is_named(pod_type, topology, full, short):
    held = slice_nodes("a", pod_type, topology, [0], short) + slice_nodes("a", pod_type, topology, [1], full)
    (found,) = slices.find_slices(held)
    assert (found.shape.hosts, found.is_usable) == (2, False)
    assert f"worker 0 has {4 * short // full} of its 4 chips" in str(found)


@pytest.mark.parametrize(
    ("counts", "fewest", "named"),
    [([4, 4, 3, 4], 4, [2]), ([3, 4], 1, [0]), ([3, 3, 4], 4, [0, 1]), ([4, 3, 4, 5], 4, [1])],
)
def test_a_host_whose_machine_shows_too_few_chips_is_named(counts, fewest, named):
    with pytest.raises(PodError) as error:
        rollcall.confirm_chips({host: {"tpu_chips": at} for host, at in enumerate(counts)}, NAMES, fewest)
    found = [(at.host, at.message) for at in error.value.findings]
    assert found == [(host, f"host {host} has 3 of its 4 TPU chips") for host in named]


def test_a_cluster_of_several_shapes_needs_a_choice():
    found = slices.find_slices(
        slice_nodes("a", "v6e-16", "4x4", [0]) + slice_nodes("b", "v4-16", "2x2x2", [0])
    )
    with pytest.raises(InputError, match=r"v4 2x2x2 \(2 hosts\), v6e 4x4 \(4 hosts\); choose with"):
        slices.choose_shape(PodConfig(), found)
    assert slices.choose_shape(PodConfig(accelerator="v4"), found).topology == "2x2x2"
    assert slices.choose_shape(PodConfig(accelerator="v5p"), found) is None


def test_tpu_nodes_that_are_no_slice_are_reported():
    strays = slice_nodes("a", "v3-32", "4x4", [0, 1]) + slice_nodes("b", "v6e-16", "odd", [0])
    found = slices.describe_found(strays)
    assert "2 TPU nodes with" in found
    assert "(v3-32)" in found
    assert "(v6e-16)" in found


def choose_hosts(places, count):
    return PodShape(places, 4).choose(count)


def test_subsets_are_cuboids_whatever_the_worker_ids():
    corners = list(itertools.product(range(0, 8, 2), range(0, 8, 2), [0]))
    random.Random(0).shuffle(corners)
    places = [Place(0, corner) for corner in corners]
    assert {corners[host] for host in choose_hosts(places, 4)} == {(x, y, 0) for x in (4, 6) for y in (4, 6)}
    assert choose_hosts(places, 16) == list(range(16))
    with pytest.raises(InputError, match=r"cannot give 3 hosts. It can give: 1, 2, 4, 8, 16\."):
        choose_hosts(places, 3)


def test_several_tpu_slices_give_the_first_or_all():
    places = [Place(index, (0, 0, z)) for index in range(3) for z in range(2)]
    assert choose_hosts(places, 2) == [0, 1]
    with pytest.raises(InputError, match=r"It can give: 2, 6\."):
        choose_hosts(places, 1)


def test_a_machine_with_tpus(monkeypatch):
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.setattr(ray._private.accelerators.tpu, "_get_tpu_metadata", lambda key: None)
    assert target.resolve(PodConfig()).pod.platform == "tpu"
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-4")
    assert target.resolve(PodConfig()) == target.Target(
        PodConfig(kind="local", hosts=1, platform="tpu"),
        "this machine's 4 TPU chips",
    )
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-16")
    with pytest.raises(InputError, match="one of the 4 hosts of a TPU slice"):
        target.resolve(PodConfig())
    assert target.resolve(PodConfig(platform="cpu")).pod.hosts == 2


def test_attached_auto_never_settles_for_cpu(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.2:1")
    assert target.resolve(PodConfig()).pod == PodConfig(kind="slice", platform="tpu")


@pytest.mark.parametrize(
    ("out", "expected"),
    [
        ("runs/a", "{home}/xrt-runs/runs/a"),
        ("{job}/a", "{home}/xrt-runs/a"),
        ("file://{job}/a", "{home}/xrt-runs/a"),
        ("~/a", "{home}/a"),
        ("/data/a", "/data/a"),
        ("gs://bucket/a", "gs://bucket/a"),
    ],
)
def test_a_jobs_output_outlives_its_folder(tmp_path, monkeypatch, out, expected):
    job = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert choose_destination(out.format(job=job), print) == expected.format(home=tmp_path)


def test_on_kubernetes_a_run_is_not_put_where_it_would_be_lost(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start --head")
    for out in (None, "runs/first"):
        with pytest.raises(InputError, match="out: this head is a Kubernetes pod"):
            choose_destination(out, print)
    for out in ("gs://bucket/first", "/results/first"):
        assert choose_destination(out, print) == out
