"""accelerator-microbenchmarks files: what they plan, and what they are refused for."""

import json

import pytest
import yaml
from groups import UPSTREAM_FILES
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from xrt.cli.main import app
from xrt.config.load import load_config
from xrt.config.microbenchmarks import shapes
from xrt.errors import InputError
from xrt.orchestrator.planning.preview import describe_plan

pytestmark = pytest.mark.any_jax

MIB = 2**20


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content):
    with open("theirs.yaml", "w") as file:  # noqa: PTH123
        file.write(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))
    return "theirs.yaml"


def older(name, *sweeps, **entry):
    return {"benchmarks": [{"benchmark_name": name, "benchmark_sweep_params": list(sweeps), **entry}]}


def current(name, shared=None, **entry):
    return {"global": shared, "benchmarks": [{"name": name, **entry}]}


def plan(content, *overrides):
    return describe_plan(load_config(saved(content), overrides))


def chosen(planned, *names):
    return [tuple(case["params"][name] for name in names) for case in planned["cases"]]


MESH = {"matrix_dim": 4, "mesh_shape": "2x4x2", "sharding_strategy": "1x4x2", "dtype": "float32"}
SLICED = {"matrix_dim": 64, "dcn_size_range": 2, "ici_size_range": 4}


@pytest.mark.parametrize(
    ("content", "names", "expected"),
    [
        (
            older("host_device", {"num_devices": 2, "data_size_mb_list": [1, 0.5]}, num_runs=7),
            "size total_size devices mode runs",
            [(None, MIB, 2, "sharded", 7), (None, MIB // 2, 2, "sharded", 7)],
        ),
        (
            older("host_device", {"data_size_mib": 64, "h2d_type": ["simple", "pipelined", "pinned_memory"]}),
            "size total_size devices strategy chunk_size",
            [
                (64 * MIB, None, 1, "simple", None),
                (None, 64 * MIB, 2, "pipelined", 32 * MIB),
                (64 * MIB, None, 1, "pinned", None),
            ],
        ),
        (older("host_device", {"data_size_mib": 1, "smart_chunking": True}), "strategy", [("chunked",)]),
        (older("psum", MESH), "op size mesh axes", [("all_reduce", 4 * 8 * 128 * 4, "2x4x2", "yz")]),
        (older("all_gather", MESH), "size", [(8 * 4 * 8 * 128 * 4,)]),
        (older("all_to_all", MESH), "size", [(4 * 8 * 128 * 4,)]),
        (older("psum_scatter", MESH), "op size", [("reduce_scatter", 8 * 4 * 256 * 4)]),
        (
            older("all_to_all", MESH | {"dtype": "float4"}),
            "size dtype",
            [(4 * 8 * 128 // 2, "float8_e4m3fn")],
        ),
        (older("psum", SLICED), "size mesh axes", [(4096, "2x4", "x"), (8192, "2x4", "y")]),
        (older("all_gather", SLICED), "size axes", [(8192, "x"), (8192, "y")]),
        (
            older("ppermute", SLICED | {"dcn_size_range": 1}, warmup_tries=9),
            "size mesh warmup",
            [(8192, "4", 9)],
        ),
        (
            older("send_recv", {"source_id": 1, "target_id_list": [0, 5], "num_elements": 8, "n_repeats": 3}),
            "size scope pairs runs",
            [(16, "within_host", "1-0", 3), (16, "within_host", "1-5", 3)],
        ),
        (
            older(
                "single_chip_hbm_copy",
                {"num_elements_range": {"start": 10, "end": 30, "increase_by": 10}, "num_runs": 2},
                benchmark_params=[{"num_elements": "1e3", "dtype": "int32"}],
                num_runs=5,
            ),
            "op size runs",
            [("copy", 4000, 5), ("copy", 20, 2), ("copy", 40, 2), ("copy", 60, 2)],
        ),
        (current("device_to_host", data_size_mib=2), "size devices direction", [(2 * MIB, 1, "d2h")]),
        (
            current("device_to_device", data_size_mib=2, sweep={"direction": ["uni", "bi"]}),
            "size scope pairs direction",
            [(2 * MIB, "device", "all", "one_way"), (2 * MIB, "device", "all", "both")],
        ),
        (current("all_reduce", matrix_dim=1, reduce_op="max"), "size reduce scope", [(2048, "max", "pod")]),
        (current("all_gather", matrix_dim=1), "size part_size", [(None, 2048)]),
        (current("reduce_scatter", matrix_dim=1, mesh_shape="2X2"), "size axes", [(4 * 256 * 2, "xy")]),
        (
            current(
                "hbm_bandwidth",
                {"size": 1, "dtype": "float32"},
                op_type="triad",
                sweep={"size": {"start": 2, "end": 3}},
            ),
            "op size",
            [("triad", 8), ("triad", 12)],
        ),
        (
            current(
                "gemm_generalized", k="SAME_AS_n", n="SAME_AS_m", in_dtype="float8", sweep={"m": [8, 16]}
            ),
            "m k n dtype out_dtype",
            [(8, 8, 8, "float8_e4m3fn", "bfloat16"), (16, 16, 16, "float8_e4m3fn", "bfloat16")],
        ),
    ],
)
def test_each_benchmark_keeps_its_bytes(content, names, expected):
    assert chosen(plan(content), *names.split()) == expected


def test_overrides_in_their_terms_and_in_ours():
    content = current("hbm_bandwidth", {"num_runs": 5}, sweep={"size": [1, 2]})
    theirs = plan(content, "global.num_runs=3", "benchmarks.0.sweep.size=4,8")
    assert chosen(theirs, "size", "runs") == [(8, 3), (16, 3)]
    assert chosen(plan(content, "stages.hbm_bandwidth.runs=1"), "size", "runs") == [(2, 1), (4, 1)]


def test_an_override_wins_over_what_lies_further_in():
    pair = {"source_id": 0, "target_id_list": [0, 1], "num_elements_list": [8, 16], "n_repeats": 10}
    changed = plan(older("send_recv", pair), "benchmarks.0.num_runs=3", "global.num_elements=1,2")
    assert chosen(changed, "size", "runs") == [(2, 3), (4, 3)]
    assert changed["notes"] == ["Skipped send_recv: nothing would move where source_id is target_id."]


def test_keys_on_the_entry_and_in_its_sweeps():
    content = older("psum", {"matrix_dim": 1, "foo_list": [1, 2], "csv_path": "a"}, mesh_shape="2x2")
    assert chosen(plan(content), "size", "mesh") == [(2048, "2x2")]
    imported = load_config("theirs.yaml", ["benchmarks.0.csv_path=2026_01"]).imported
    assert (imported["unused"], len(imported["benchmarks"]["psum"]["rows"])) == (["foo", "csv_path"], 1)
    assert plan(current("hbm_bandwidth", size=1, device_id=7))["cases"][0]["needs"] == "at least 8 devices"
    halves = older("host_device", {"data_size_mb_range": {"start": 0.5, "end": 1, "multiplier": 2}})
    assert chosen(plan(halves), "size") == [(MIB // 2,), (MIB,)]


def test_what_is_left_out_is_named():
    content = current(
        "hbm_bandwidth", size=8, op_type="add", min_duration_s=1, sweep={"dtype": ["bf16", "float4"]}
    )
    content["benchmarks"] += [{"name": "attention"}, {"name": "all_gathr"}, {"name": "gemm", "model": "big"}]
    planned = plan(content | {"hardware": {}})
    assert len(planned["cases"]) == 1
    assert [at["stage"] for at in planned["skipped"]] == ["attention", "all_gathr", "hbm_bandwidth", "gemm"]
    for said in (
        "did you mean all_gather?",
        "in float4_e2m1fn",
        "no presets",
        "Not used: hardware, min_duration_s, model.",
    ):
        assert said in " ".join(planned["notes"])


def test_a_file_for_another_pod_is_listed_and_not_run(tmp_path):
    assert {case["needs"] for case in plan(older("psum", MESH))["cases"]} == {"16 devices"}
    assert "needs a pod with 16 devices" in CliRunner().invoke(app, ["plan", "theirs.yaml"]).stdout
    assert {case["needs"] for case in plan(older("psum", MESH), "pod.accelerator=v6e-16")["cases"]} == {None}
    for command in (["run", "theirs.yaml"], ["plan", "theirs.yaml", "--compile", "pod.accelerator=v6e-4"]):
        refused = CliRunner().invoke(app, command)
        assert (refused.exit_code, "stages.psum needs 16 devices, but the pod has" in refused.stderr) == (
            2,
            True,
        )
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.yaml"]


def test_no_job_is_written_for_another_pod():
    job = ["cluster", "kuberay", saved(older("psum", MESH)), "--out", "gs://b/run", "--accelerator"]
    assert [CliRunner().invoke(app, [*job, name]).exit_code for name in ("v6e-16", "v6e-32")] == [0, 2]


def test_the_columns_of_dcn_need_slices():
    content = older("psum", SLICED)
    assert plan(content, "pod.accelerator=v6e-8")["cases"][0]["needs"] == "8 devices in 2 slices"
    assert plan(content, "pod.accelerator=v6e-4", "pod.slices=2")["cases"][0]["needs"] is None


WIDE = {"start": 1, "end": 1000, "increase_by": 1}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            older("naive_attention", {"batch": 1}),
            "supports none of these benchmarks. naive_attention: not a transfer",
        ),
        ({"benchmarks": []}, "expected a list of benchmarks"),
        ({"benchmarks": [{"size": 1}]}, "benchmarks.0: expected a mapping with a `benchmark_name`"),
        (older("psum", MESH, sweep={}), "benchmarks.0.sweep: this key belongs to the other config"),
        (older("psum", {"mesh_shape": "4"}), "benchmarks.0.benchmark_sweep_params.0: matrix_dim is missing"),
        (
            older("psum", MESH | {"matrix_dim": 0}),
            "matrix_dim: expected a whole number of at least 1, found 0",
        ),
        (older("psum", MESH | {"matrix_dim_list": [1]}), "matrix_dim and matrix_dim_list are one parameter"),
        (older("psum", MESH | {"num_run": 1}), "unknown parameter 'num_run'. Did you mean 'num_runs'?"),
        (older("psum", MESH | {"dtype": "bflaot16"}), "Did you mean 'bfloat16'?"),
        (older("psum", MESH | {"sharding_strategy": "2x2"}), "needs a size for each axis"),
        (older("psum", MESH | {"sharding_strategy": "1x1x1"}), "nothing would move"),
        (older("psum", MESH, SLICED), "mesh_shape is missing"),
        (older("host_device", {"data_size_mib": -1}), "data_size_mib: expected a number of MiB above 0"),
        (
            older("host_device", {"data_size_mib_range": {"start": 1, "end": 9}}),
            "one of multiplier and increase_by",
        ),
        (
            older("host_device", {"data_size_mib": WIDE | {"increase_by": 0}}),
            "a step of 0 never reaches the end",
        ),
        (older("host_device", {"data_size_mib": 1}, csv_path=3), "benchmarks.0.csv_path: expected text"),
        (current("gemm", m="SAME_AS_k", k="SAME_AS_m", n=1), "forms a cycle: m -> k -> m"),
        (current("gemm", m="SAME_AS_z", k=1, n=1), "SAME_AS_z names no parameter"),
        (current("gemm", sweep=dict.fromkeys("mkn", WIDE)), "1,000,000,000 cases are more than the limit"),
        (
            current("gemm", csv_shapes="in/none.csv"),
            "csv_shapes: no such file; looked for in/none.csv, none.csv",
        ),
        (current("gemm", m=1, k=1, n=1) | {"stages": {}}, "either `benchmarks` or `stages`"),
        (current("gemm", {"num_runs": 0}, m=1), "global.num_runs: expected a whole number"),
        (older("psum", MESH | {"ici_size": 128}), "ici_size is 128, but the mesh 2x4x2 has fewer"),
        (older("psum", SLICED | {"matrix_dim": 10**3000}), "at most 10^15"),
        (current("gemm", dict.fromkeys(range(65), 1)), "global: 65 keys are more than the limit"),
        ({"imported": {}}, "unknown key 'imported'"),
    ],
)
def test_refusals(content, expected):
    refused = CliRunner().invoke(app, ["plan", saved(content)], catch_exceptions=False)
    assert (refused.exit_code, refused.stderr[:18]) == (2, "xrt: theirs.yaml: ")
    assert expected in refused.stderr


def test_an_unwritable_result_folder_is_found_first(tmp_path):
    content = older("host_device", {"data_size_mib": 1}, csv_path="/dev/null/results")
    refused = CliRunner().invoke(app, ["run", saved(content)])
    assert (refused.exit_code, "csv_path: cannot write to /dev/null/results" in refused.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.yaml"]


def with_shapes(tmp_path, content):
    (tmp_path / "my configs").mkdir()
    (tmp_path / "my configs/shapes.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    config = current(
        "gemm_generalized", {"k": 1}, csv_shapes="elsewhere/shapes.csv", k=7, sweep={"num_runs": 3}
    )
    (tmp_path / "my configs/gemm.json").write_text(json.dumps(config))
    return describe_plan(load_config("my configs/gemm.json"))


@pytest.mark.parametrize(
    "content",
    [
        "m,k,n,num_runs\n1024,2,3,9\n4,,6,9",
        "m,k,n\r\n1024,2,3\r\n4,7,6\r\n,,\r\n\r\n".encode("utf-8-sig"),
        "M\tK\tN\r\n1024\t2\t3\r\n4\t7\t6\r\n".encode("utf-16"),
        "sep=;\nm;k;n;\n1 024;2,0;3;\n4;7;6;\n",
        b'Shapes, new\n\n"m", "k", "n", note\n"1,024", 2.0, 3, "gr\xf6\xdfer"\n# small\n4, 7, 6,\n',
        "name,type,m,k,n\nsmall ones,,,,\na,b,1024,2,3\nc,d,4,7,6",
        ",m,k,n\r0,1.024E+03,2,3\r1,4,7,6\r",
    ],
)
def test_shapes_as_spreadsheets_save_them(tmp_path, content):
    assert chosen(with_shapes(tmp_path, content), "m", "k", "n", "runs") == [(1024, 2, 3, 3), (4, 7, 6, 3)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("m;k;n\n1.000;2;3", "line 2: m: 1.000 could be thousands or a fraction"),
        ("m,k,n\n1,024,2,3", "line 2: there are 4 cells under a header of 3"),
        ("m,k,n,,\n1,124,2,3,", "line 2: there are 5 cells under a header of 3"),
        ("m,k,n\n010,2,3", "010 is ambiguous"),
        ("m,k,n\n1.05E+06,2,3", "may have been rounded"),
        ("m,k,n\n1,2", "line 2: there are only 2 cells"),
        ("m,k,n\n1,2,3\nTotal,2,3", "line 3: m: expected a whole number"),
        ("m,k,n\n1,2,3\n#N/A,2,3", "line 3: m: expected a whole number of at least 1, found '#N/A'"),
        ("m,k,n\n,2,3", "line 2: m is missing"),
        ("m,M,n\n1,2,3", "two columns are named m"),
        ("1,2,3\n4,5,6", "has no header that names any of m, k, n"),
        ("m,k,n\n", "no row under its header"),
        ('m,k,n\n"1,2,3', "is not valid CSV"),
        pytest.param("m,k,n\n" + "1,2,3\n" * 100_001, "more rows than the limit of 100,000", id="long"),
    ],
)
def test_ambiguous_shapes(tmp_path, content, expected):
    with pytest.raises(InputError, match=r"shapes\.csv") as refusal:
        with_shapes(tmp_path, content)
    assert expected in str(refusal.value)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(*[st.integers(1, 10**7)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["{}", '"{}"', " {} "]),
)
def test_any_sheet_reads_back(tmp_path_factory, rows, delimiter, newline, encoding, cell):
    path = tmp_path_factory.getbasetemp() / "sheet.csv"
    lines = [delimiter.join(map(cell.format, row)) for row in [("m", "k"), *rows]]
    path.write_bytes(newline.join(lines).encode(encoding))
    assert [(int(row["m"]), int(row["k"])) for _, row in shapes.read(path, ["m", "k"])] == rows


# Counted from each file's ranges: cases, the bytes of the largest (or its m), and the benchmarks skipped.
SAMPLES = {
    "current/all_reduce": (3, 2048 * 1024 * 2, 0),
    "current/hbm_bandwidth": (11, 2**30, 0),
    "current/host_device": (22, 2**30, 0),
    "current/reduce_scatter": (3, 16 * 2048 * 256 * 2, 0),
    "current/sample": (30, 2**30, 0),
    "current/test_csv_loader": (3, 2048, 0),
    "first/all_gather_1d": (26, 8 * 8192 * 1024 * 4, 0),
    "first/host_device_single_chip": (11, 2**35, 0),
    "first/sample_benchmark_collectives": (4 * 19, 19456**2 * 2, 0),
    "first/send_recv": (70, 2**30, 0),
    "first/xlml_v6e_4_2slice": (5 * 29 * 2, 29696**2 * 2, 15),
    "legacy/all_reduce_tpu7x_2x2x1": (24, 16384 * 1024 * 4, 0),
    "legacy/hbm": (13, 2**33, 0),
    "legacy/host_device": (11, 2**35, 0),
    "legacy/reduce_scatter_2d": (26, 32 * 8192 * 256 * 4, 0),
    "tpu7x/host_device": (30, 2**34, 0),
}


@pytest.mark.upstream
@pytest.mark.parametrize("name", SAMPLES)
def test_their_own_samples(name):
    planned = describe_plan(load_config(UPSTREAM_FILES / "microbenchmarks" / f"{name}.yaml"))
    sizes = [
        at.get("size") or at.get("total_size") or at["m"]
        for at in (case["params"] for case in planned["cases"])
    ]
    assert (len(sizes), max(sizes), len(planned["skipped"])) == SAMPLES[name]
