"""Runs of accelerator-microbenchmarks files, and their result files worked out again from the raw samples."""

import csv
import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from support import XRT, finish

import xrt
from xrt.orchestrator.destination import result_folder

pytestmark = pytest.mark.any_jax

OLDER = """
benchmarks:
- benchmark_name: host_device
  num_runs: 3
  benchmark_sweep_params:
  - {num_devices: 2, data_size_mb_list: [1, 1e9]}
  - {data_size_mib: 2, transfer_type: [pipelined, pinned_memory]}
  csv_path: ../tables
  xlml_metrics_dir: ../tables
- benchmark_name: psum
  benchmark_params:
  - &mesh {matrix_dim: 8, dtype: float32, mesh_shape: 2x2, sharding_strategy: 2x1, ici_size: 4, num_runs: 3}
  - {<<: *mesh, sharding_strategy: 2x2, dtype: float8}
  csv_path: ../tables
- {benchmark_name: all_gather, benchmark_params: [*mesh], csv_path: ../tables}
- {benchmark_name: psum_scatter, benchmark_params: [*mesh], csv_path: ../tables}
- benchmark_name: psum
  benchmark_params: [{matrix_dim: 64, dtype: bfloat16, dcn_size: 2, ici_size: 2, num_runs: 3}]
  csv_path: ../tables
- benchmark_name: send_recv
  benchmark_params: [{source_id: 1, target_id: 0, num_elements: 4096, n_repeats: 3, dtype: float32}]
  csv_path: ../tables
- benchmark_name: single_device_hbm_copy
  benchmark_params: [{num_elements: 65536, dtype: float4, num_runs: 3}]
  csv_path: ../tables
  xlml_metrics_dir: ../tables
- {benchmark_name: naive_attention}
"""
CURRENT = """
global: {num_runs: 3, warmup_tries: 1, xprof_timing: true}
benchmarks:
- {name: host_to_device, data_size_mib: 1}
- {name: device_to_device, data_size_mib: 0.25, direction: bi}
- {name: all_gather, matrix_dim: 2}
- {name: hbm_bandwidth, size: 65536, op_type: triad, dtype: float8, xprof_dir: profiles}
- name: gemm_generalized
  sweep: {m: 32, k: 2048, n: 16, in_dtype: [float8, float32], out_dtype: [bf16, f16]}
"""


def ran(folder, config):
    (folder / "work").mkdir()
    (folder / "work/theirs.yaml").write_text(config)
    ended = finish([*XRT, "run", "theirs.yaml", "out=run"], cwd=folder / "work")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return xrt.load_run(folder / "work/run"), ended


@pytest.fixture(scope="module")
def older(processes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    (folder / "tables").mkdir()
    (folder / "tables/metrics_report.jsonl").write_text('{"of": "another run"}')
    return *ran(folder, OLDER), folder / "tables"


@pytest.fixture(scope="module")
def current(processes, tmp_path_factory):
    run, _ = ran(tmp_path_factory.mktemp("current"), CURRENT)
    rows = defaultdict(list)
    for row in csv.DictReader(Path(run.out, "summary.csv").read_text().splitlines()):
        rows[row["benchmark"]].append(row)
    return run, rows


def table(folder, pattern):
    (path,) = folder.glob(pattern)
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))


def seconds(run, row, combine, part=0, **wanted):
    wanted |= {"case_id": row["case_id"].split("+")[part], "clock": row["clock"]}
    samples = [at for at in run.timings.to_pylist() if wanted.items() <= at.items()]
    return np.array([combine([at["seconds"] for at in samples if at["iteration"] == n]) for n in range(3)])


def assert_statistics(row, name, expected):
    found = [
        float(row[f"{name}_{at}"]) for at in ("min", "p50", "p90", "p95", "p99", "max", "avg", "num_runs")
    ]
    assert found == pytest.approx([*np.percentile(expected, [0, 50, 90, 95, 99, 100]), expected.mean(), 3])


def test_host_transfers(older):
    run, ended, folder = older
    rows = table(folder, "t_host_device_*.tsv")
    assert [(row["num_devices"], row["data_size_mib"], row["transfer_type"]) for row in rows] == [
        ("2", "1", "simple"),
        ("2", "2", "pipelined"),
        ("1", "2", "pinned_memory"),
    ]
    for row in rows:
        for op in ("h2d", "d2h"):
            gibibytes = int(row["data_size_mib"]) / 1024
            assert_statistics(
                row, f"{op.upper()}_bw (GiB/s)", gibibytes / seconds(run, row, np.median, op=op)
            )
    assert "Skipped naive_attention" in ended.stdout


@pytest.mark.parametrize(
    ("name", "number", "op_type", "elements", "counted"),
    [
        ("psum", 0, "AR", 8192, 2 * 8192 * 4 * 2 / 2),  # Devices 0 and 2, so k = 2(r - 1).
        ("psum", 1, "AR", 8192, 2 * 8192 * 1 * 2 / 4),  # k = r - 2.
        ("all_gather", 0, "AG", 8192, 8192 * 4 * 2),
        ("psum_scatter", 0, "RS", 2 * 8 * 256, 2 * 8 * 256 * 4 * 2 / 2),
    ],
)
def test_collectives_on_a_mesh(older, name, number, op_type, elements, counted):
    run, _, folder = older
    row = table(folder, f"t_{name}_??????????.tsv")[number]
    assert (row["op_type"], row["mesh_shape"], int(row["input_num_elements"])) == (op_type, "2x2", elements)
    assert float(row["transferred_data (GB)"]) == pytest.approx(counted / 1e9)
    assert_statistics(row, "step_time_ms", 1e3 * seconds(run, row, max))
    assert_statistics(row, "achieved_bw (GB/s)", counted / 1e9 / seconds(run, row, max))


def test_collectives_over_slices(older):
    run, _, folder = older
    (row,) = table(folder, "t_psum_*.csv")
    counted = 2 * (64 * 64 * 2) * (2 - 1) / 2 / 1e9
    assert_statistics(row, "dcn_bandwidth_gbyte_s", counted / 2 / seconds(run, row, max, 0))
    assert_statistics(row, "ici_bandwidth_gbyte_s", counted / seconds(run, row, max, 1))
    assert_statistics(row, "ici_time_ms", 1e3 * seconds(run, row, max, 1))


def test_send_recv_runs_on_every_host(older):
    run, _, folder = older
    (row,) = table(folder, "t_send_recv_*.tsv")
    pairs = {(at["peer"], at["device"]) for at in run.timings.to_pylist() if at["stage"] == "send_recv"}
    assert pairs == {(1, 0), (3, 2)}
    longest = seconds(run, row, np.median).max()
    found = [float(row[name]) for name in ("tensor_size_gbytes", "runtime_ms (ms)", "achieved_bw (GB/s)")]
    assert found == pytest.approx([16384e-9, 1e3 * longest, 16384e-9 / longest])


def test_hbm_counts_what_is_read_and_written(older):
    run, _, folder = older
    (row,) = table(folder, "t_single_device_hbm_copy_*.tsv")
    assert float(row["tensor_size_gbytes"]) == pytest.approx(65536e-9)
    assert_statistics(row, "bw_gbyte_sec", 65536e-9 / seconds(run, row, np.median))


def test_resuming_from_elsewhere_writes_the_same_files_once(older, tmp_path):
    run, _, folder = older
    before = {path.name: path.read_text() for path in folder.iterdir()}
    other, *lines = map(json.loads, before["metrics_report.jsonl"].splitlines())
    assert (other, len(lines)) == ({"of": "another run"}, 4)
    assert (lines[0]["dimensions"]["data_size_mib"], lines[0]["metrics"]["H2D_bw (GiB/s)_num_runs"]) == (
        "1",
        3,
    )
    for path in folder.glob("*.tsv"):
        path.unlink()
    assert finish([*XRT, "resume", f"file://{run.out}"], cwd=tmp_path).returncode == 0
    assert {path.name: path.read_text() for path in folder.iterdir()} == before


@pytest.mark.processes
def test_a_case_that_failed_is_in_no_file(tmp_path):
    (tmp_path / "theirs.yaml").write_text(CURRENT)
    kept = ["stages.device_to_device=null", "stages.gemm_generalized=null", "trace=false"]
    changed = ["drill.kind=corrupt", "drill.stage=all_gather", "stages.hbm_bandwidth.size=1KiB"]
    ended = finish([*XRT, "run", "theirs.yaml", "out=run", *kept, *changed], cwd=tmp_path)
    assert (ended.returncode, "leave out 1 case that the config does not" in ended.stderr) == (1, True)
    rows = csv.DictReader((tmp_path / "run/summary.csv").read_text().splitlines())
    assert [row["benchmark"] for row in rows] == ["host_to_device"]


def test_in_a_job_relative_folders_go_under_out(older, monkeypatch):
    run = older[0]
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    places = [result_folder(run, at) for at in ("../../a/../b", ".", "timings", "/data/a", "gs://b/a")]
    assert places == [f"{run.out}/b", run.out, f"{run.out}/results/timings", "/data/a", "gs://b/a"]


def test_a_result_file_that_cannot_be_written_loses_nothing(older, tmp_path):
    shutil.copytree(older[0].out, tmp_path / "run")
    manifest = tmp_path / "run/run.json"
    manifest.write_text(manifest.read_text().replace("../tables", "/dev/null/tables"))
    ended = finish([*XRT, "resume", tmp_path / "run"])
    assert (ended.returncode, f"The run is kept in {tmp_path}/run" in ended.stderr) == (3, True)


@pytest.mark.parametrize(
    ("name", "giga", "combine"),
    [
        ("host_to_device", 1 / 1024, np.median),
        ("all_gather", 4 * 2 * 1024 * 2 * 3 / 4 / 1e9, max),
        ("hbm_bandwidth", 3 * 65536 / 1e9, np.median),
    ],
)
def test_the_summary(current, name, giga, combine):
    run, rows = current
    (row,) = rows[name]
    times = seconds(run, row, combine)
    found = [float(row[at]) for at in ("p50_ms", "p90_ms", "avg_ms", "std_ms", "bandwidth_gb_s")]
    expected = [
        *np.percentile(1e3 * times, [50, 90]),
        1e3 * times.mean(),
        1e3 * times.std(),
        giga / times.mean(),
    ]
    assert found == pytest.approx(expected)


def test_every_ordered_pair_has_a_row(current):
    run, rows = current
    pairs = {
        (int(at["src_device_index"]), int(at["dst_device_index"])): at for at in rows["device_to_device"]
    }
    assert list(pairs) == [(a, b) for a in range(4) for b in range(4) if a != b]
    times = seconds(run, pairs[3, 1], max, peer=3, device=1)
    assert float(pairs[3, 1]["bandwidth_gb_s"]) == pytest.approx(2 * 2**18 / 1e9 / times.mean())


def test_products_are_verified_in_each_dtype_and_traces_are_used(current):
    run, rows = current
    assert len(rows["gemm_generalized"]) == 4
    for row in rows["gemm_generalized"]:
        assert float(row["tflops_per_sec"]) == pytest.approx(2 * 32 * 2048 * 16 / 1e9 / float(row["avg_ms"]))
    assert (rows["hbm_bandwidth"][0]["clock"], rows["host_to_device"][0]["clock"]) == ("device", "host")
    traces = Path(run.out).parent.glob("profiles/plugins/profile/*/*")
    assert sorted(path.name for path in traces) == ["host-0.xplane.pb", "host-1.xplane.pb"]
