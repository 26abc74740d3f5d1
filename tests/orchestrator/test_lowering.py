"""`xrt plan --lower`: every program, for a TPU slice that is not here, with no libtpu."""

import json

import jax
import jax.numpy as jnp
import pytest
from benches import typed
from typer.testing import CliRunner

from xrt.cli.main import app
from xrt.config.hardware import generations, slice_shapes
from xrt.config.load import load_config
from xrt.config.shipped import named_configs
from xrt.harness.case import Case
from xrt.orchestrator.planning.absent_pod import AbsentPod, programs_of
from xrt.orchestrator.planning.lowerer import lower_case
from xrt.orchestrator.planning.preview import describe_plan
from xrt.runtime import shardings
from xrt.runtime.program import Program
from xrt.topology.stand_ins import stand_in_devices

ON_BOTH = ["7x 2x2x2 1"]
# The last has 1,024 devices, and may be twisted.
ON_ONE = ["v4 2x2x4 1", "v5e 2x4 2", "v6e 4x4 1", "v5p 8x8x16 1"]
MINE = """
import jax, jax.numpy as jnp, xrt
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

def sharded(fn, mesh):
    return xrt.Sharded(fn, (jax.ShapeDtypeStruct((8 * mesh.size, 128), jnp.float32),), (P("x"),), P("x"))

def printing(mesh):
    def fn(x):
        jax.debug.print("{}", x.sum())
        return x + 1
    return sharded(fn, mesh)

def kernel(mesh):
    def double(given, result):
        result[...] = 2 * given[...]
    def fn(x):
        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(double, out_shape=out, interpret=mesh.devices.flat[0].platform != "tpu")(x)
    return sharded(jax.shard_map(fn, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False), mesh)

def cpu_only(mesh):
    if mesh.devices.flat[0].platform == "tpu":
        raise RuntimeError(f"no kernel for {mesh.devices.flat[0].device_kind}")
    return sharded(jnp.sin, mesh)

def placing(mesh):
    one = jax.device_put(1.0, jax.NamedSharding(mesh, P()))
    return sharded(lambda x: x + one, mesh)
"""


def keys_of(pod):
    return [
        f"pod.{name}={at}"
        for name, at in zip(("accelerator", "topology", "slices"), pod.split(), strict=True)
    ]


def absent(pod):
    accelerator, topology, slices = pod.split()
    return AbsentPod(stand_in_devices(slice_shapes(accelerator, topology)[0], int(slices)))


@pytest.mark.lengthy
@pytest.mark.processes
@pytest.mark.parametrize("pod", [*ON_BOTH, *(pytest.param(at, marks=pytest.mark.any_jax) for at in ON_ONE)])
def test_every_shipped_config_lowers(pod):
    """As the command does, but in this process, and once for the cases that configs share."""
    cases, devices = {}, absent(pod)
    for name in named_configs():
        for at in describe_plan(load_config(name, keys_of(pod)))["cases"]:
            if not at["skip"]:
                setting = json.dumps([at["kind"], at["params"] | {"client": None}, at["hosts"]])
                cases[setting] = Case(at["stage"], at["kind"], at["params"], at["hosts"], 0)
    outcomes = {setting: lower_case(case, devices) for setting, case in cases.items()}
    assert {setting: at.detail for setting, at in outcomes.items() if at.status != "lowered"} == {}
    with_programs = {cases[setting].kind for setting, at in outcomes.items() if at.programs}
    assert with_programs == {case.kind for case in cases.values()} - {"host_device"} > {"resnet50", "soak"}


def test_each_generation_is_among_those():
    assert {pod.split()[0] for pod in ON_BOTH + ON_ONE} == set(generations())


def test_what_is_lowered_is_for_a_tpu_and_for_all_of_its_devices():
    pod = absent("v6e 16x16 4")
    square = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=shardings.on_device(pod.devices[0]))
    assert "@Eigh" in Program.from_function(jnp.linalg.eigh, square).stablehlo, "a CPU would call LAPACK"
    timed = programs_of(Case("", "collective", typed("collective", size=4).parameter_values(), 256, 0), pod)[
        -1
    ]
    assert "mhlo.num_partitions = 1024" in timed.program.stablehlo


def planned(stages, *more):
    ended = CliRunner().invoke(app, ["plan", "smoke", "--lower", f"stages={json.dumps(stages)}", *more])
    return ended.exit_code, ended.stdout, ended.stderr


@pytest.mark.processes
def test_the_command_counts_each_cases_programs_and_names_the_line_that_fails(tmp_path, monkeypatch):
    (tmp_path / "lowered.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    stages = {
        "host_device": {},
        "link": {},
        "nothing": {"kind": "collective", "scope": "across_slices"},
        "broken": {"kind": "function", "target": "lowered:cpu_only"},
        "printing": {"kind": "function", "target": "lowered:printing"},
        "kernel": {"kind": "function", "target": "lowered:kernel"},
        "placing": {"kind": "function", "target": "lowered:placing"},
        "mine": {"kind": "own_stages:Double"},
    }
    code, printed, _ = planned(stages, "pod.accelerator=v6e-16", "--json")
    cases = {case["stage"]: case for case in json.loads(printed)["cases"]}
    # A link's are its inputs, its check, its line-up, and four rounds each way.
    counts = {"host_device": 0, "link": 11, "nothing": 0, "broken": None, "mine": None}
    counts |= {"printing": 1, "kernel": 1, "placing": None}
    assert (code, {stage: case["lowered"] for stage, case in cases.items()}) == (1, counts)
    error, placed = filter(None, (case["lowering_error"] for case in cases.values()))
    assert placed.startswith("the target puts an array on the mesh")
    assert ("no kernel for TPU v6 lite" in error, 'lowered.py", line 25' in error) == (True, True), error


@pytest.mark.any_jax
@pytest.mark.processes
def test_the_table_says_that_nothing_was_compiled():
    code, printed, _ = planned({"memory": {"op": "copy"}}, "pod.accelerator=7x-8")
    assert (code, printed.splitlines()[2].split()[2:]) == (0, ["copy", "2", "GiB", "4", "GiB", "0", "B", "3"])
    assert "Lowered 3 programs for the TPU.\nNone was compiled or run" in printed


@pytest.mark.any_jax
def test_it_needs_a_slice():
    code, _, error = planned({"memory": {}})
    assert (code, "--lower needs the slice to lower for: set pod.accelerator" in error) == (2, True)


@pytest.mark.parametrize("check", ["copy_from_one_device", "copy_to_one_device"])
def test_a_copy_check_stays_a_small_program_on_1024_devices(check):
    shape = load_config("smoke", ["pod.accelerator=v5p", "pod.topology=8x8x16"]).pod.slice_shape()
    case = Case("", "spmd", typed("spmd", check=check).parameter_values(), 256, 0)
    planned = programs_of(case, AbsentPod(stand_in_devices(shape, 1)))
    assert 16 <= sum(at.program.stablehlo.count("stablehlo.collective_permute") for at in planned) <= 32
