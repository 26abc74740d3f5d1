import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray._private.accelerators.tpu import VALID_TPU_TOPOLOGY

from xrt.config import hardware, sweeps, values
from xrt.config.load import load_config

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (4096, 4096),
        ("4096", 4096),
        (1e3, 1000),
        ("512B", 512),
        ("16MiB", 16 * 2**20),
        ("16 mib", 16 * 2**20),
        ("16M", 16 * 2**20),
        ("16MB", 16_000_000),
        ("1.5GiB", 3 * 2**29),
        ("2TiB", 2**41),
    ],
)
def test_sizes(text, expected):
    assert values.size(text) == expected


@pytest.mark.parametrize("text", [0, -1, "-1MiB", "1.5", "MiB", "1XB", "1,5MiB", True, None, "inf", [1]])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match=r"size|bytes"):
        values.size(text)


@settings(derandomize=True, database=None)
@given(st.integers(1, 1023), st.integers(0, 4))
def test_a_printed_size_reads_back(count, power):
    assert values.size(values.format_size(count * 1024**power)) == count * 1024**power


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("1KiB", [1024]),
        (["2KiB", "1KiB", 2048], [2048, 1024]),
        ({"start": "1KiB", "end": "16KiB", "multiplier": 4}, [1024, 4096, 16384]),
        ({"start": "1KiB", "end": "15KiB", "multiplier": 4}, [1024, 4096]),
        ({"start": "1KiB", "end": "3KiB", "step": "1KiB"}, [1024, 2048, 3072]),
    ],
)
def test_sweeps(sweep, expected):
    assert sweeps.expand("size", values.size, sweep) == expected


def test_overrides_replace_values_at_any_depth():
    config = load_config(
        "smoke",
        [
            "pod.hosts=4",
            "seed=7",
            "stages.host_device.size={start: 1KiB, end: 4KiB, multiplier: 2}",
            "stages.collective={runs: '${seed}'}",
        ],
    )
    assert (config.pod.hosts, config.pod.devices_per_host) == (4, 2)
    assert config.stages["host_device"]["size"] == {"start": "1KiB", "end": "4KiB", "multiplier": 2}
    assert config.stages["host_device"]["runs"] == 5
    assert config.stages["collective"] == {"runs": 7}


@pytest.mark.parametrize("out", ["2026_01", "1e3", "010", "yes", "gs://bucket/a b", "[a]", "a: b", "run #2"])
def test_out_is_taken_as_typed(out):
    assert load_config("smoke", [f"out={out}"]).out == out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "my config.yml"
    path.write_bytes("seed: 3\r\nstages:\r\n  größe: {kind: spmd}\r\n".encode(encoding))
    config = load_config(path)
    assert (config.seed, list(config.stages)) == (3, ["größe"])


def test_null_removes_a_stage():
    assert list(load_config("smoke", ["stages.collective=null"]).stages) == ["host_device", "spmd"]


def test_the_hardware_table_has_the_topologies_that_ray_places():
    sides = [1, 2, 3, 4, 6, *range(8, 33, 4)]
    tried = {"x".join(map(str, chosen)) for n in (2, 3) for chosen in itertools.product(sides, repeat=n)}
    for generation in hardware.generations().values():
        assert set(filter(generation.has_topology, tried)) == VALID_TPU_TOPOLOGY[generation.ray_name]


def test_a_pipeline_is_found_beside_its_config(tmp_path):
    (tmp_path / "mine.py").touch()
    (tmp_path / "mine.yaml").write_text("pipeline: mine.py")
    assert load_config(tmp_path / "mine.yaml").pipeline == str(tmp_path / "mine.py")


def test_the_config_chooses_the_client_before_the_environment(monkeypatch):
    monkeypatch.setenv("XLA_USE_IFRT", "1")
    assert load_config("smoke").runtime.client == "ifrt"
    assert load_config("smoke", ["runtime.client=pjrt"]).runtime.client == "pjrt"


@pytest.mark.parametrize(
    ("name", "topology", "hosts", "devices_per_host", "pod_type"),
    [
        ("v6e", "1x1", 1, 1, "v6e-1"),
        ("v6e", "2x4", 1, 8, "v6e-8"),
        ("v6e", "16x16", 64, 4, "v6e-256"),
        ("v5litepod", "4x4", 4, 4, "v5litepod-16"),
        ("v4", "2x2x2", 2, 4, "v4-16"),
        ("v5p", "2x2x4", 4, 4, "v5p-32"),
        ("tpu7x", "2x2x2", 2, 8, "v7x-16"),
    ],
)
def test_slice_shapes(name, topology, hosts, devices_per_host, pod_type):
    shape = hardware.slice_shapes(hardware.accelerator(name), topology)[0]
    assert (shape.hosts, shape.devices_per_host, shape.pod_type) == (hosts, devices_per_host, pod_type)
