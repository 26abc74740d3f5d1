"""Random programs, shrinking, and the verdicts on what goes wrong. Three hosts are in test_checks.py."""

import re
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from benches import group, memory_of, typed
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import xrt
from xrt.harness.bench import Bench
from xrt.runtime.errors import ProgramError
from xrt.runtime.pjrt import PjrtClient
from xrt.stages import fuzz
from xrt.stages.fuzz import cpu_devices, known_faults, screening, triage, triggers
from xrt.stages.fuzz.cpu_devices import ABORT, HANG, WRONG, CpuDevices
from xrt.stages.fuzz.known_faults import FAULTS
from xrt.stages.fuzz.listing import INPUT, listing_of, loaded, random_recipe
from xrt.stages.fuzz.ops import OPS
from xrt.stages.fuzz.recipes import Recipe, Step
from xrt.stages.fuzz.shrinking import Shrinker
from xrt.stages.fuzz.sketch import Formula

pytestmark = pytest.mark.processes
CUT = {"result pinned": 1, "result x": 1}
# What a step does on a mesh and not on one device, which is how a fault of the partitioner looks.
PLANTS = {
    "off_by_one": "(x + (mesh is not None and x.shape[0] > 2))",
    "aborts": "(x if mesh is None else __import__('os').abort())",
}


@pytest.fixture(scope="module")
def cpu():
    devices = CpuDevices(8)
    yield devices
    devices.refresh()
    devices.close()


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    for name, text in PLANTS.items():
        monkeypatch.setitem(OPS, name, lambda sketch, text=text: Formula(text))
    monkeypatch.setattr(screening, "KEPT", {})


def chain(*steps, sides=(4,), shape=(8, 3)):
    sizes = {f"size {axis}": size for axis, size in enumerate(shape)}
    first = Step(INPUT, {"rank": len(shape), "input x": 1, **sizes})
    steps = [Step(step, CUT) if isinstance(step, str) else step for step in steps]
    return Recipe(sides, (first, *(replace(step, number=at + 1) for at, step in enumerate(steps))))


UPDATE_OUTSIDE = Step("dynamic_update_slice", {"start 0": 9, "run time 0": 1, **CUT})


def run(monkeypatch, *recipes, client=None, **params):
    monkeypatch.setattr(fuzz, "random_recipe", lambda seed, number, devices: recipes[number])
    bench = Bench(client or PjrtClient(), group(), 0, {})
    measured = bench.measure(typed("fuzz", count=len(recipes), **params).run)
    return bench, {(row["check"], row["device"]): row for row in measured.checks}


def script_of(bench, message):
    return bench.files[re.search(r"Script: files/(\S+)", message)[1]].decode()


def run_without_xrt(script, folder):
    (folder / "xrt.py").write_text("raise ImportError('the script must not need xrt')")
    (folder / "script.py").write_text(script)
    return subprocess.run(
        [sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, timeout=120
    )


def test_programs_follow_the_seed_and_cover_the_partitioners_rules():
    listings = [listing_of(random_recipe(0, number, 8)) for number in range(250)]
    texts = [at.text for at in listings]
    assert [listing_of(random_recipe(0, number, 8)).text for number in range(5)] == texts[:5]
    assert len({*texts, listing_of(random_recipe(1, 0, 8)).text}) == 251
    steps = [own for at in listings for own in at.steps[1:]]
    assert {own.step.op for own in steps} == OPS.keys() - PLANTS.keys()
    wanted = """broadcast_in_dim bitcast_convert_type cholesky clamp concatenate cond conv_general_dilated
        cumsum dot_general dynamic_slice dynamic_update_slice fft gather iota optimization_barrier
        pad random_bits reduce reduce_sum reduce_window_sum reshape rev scan scatter scatter-add
        select_and_scatter_add select_n slice sort top_k transpose triangular_solve while"""
    assert set(wanted.split()) <= {at.primitive.name for own in steps for at in own.equations()}


def test_programs_lower_for_a_tpu():
    chip = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    for number in range(40):
        listing = listing_of(random_recipe(0, number, 16))
        sides, names = listing.recipe.sides, loaded(listing.text)
        mesh = AbstractMesh(sides, tuple(listing.mesh), (AxisType.Auto,) * len(sides), abstract_device=chip)
        specs = [
            jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))
            for array, spec in zip(names["inputs"], names["in_specs"], strict=True)
        ]
        traced = jax.jit(names["program"], static_argnums=0, keep_unused=True).trace(mesh, *specs)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        assert "num_partitions = 16" in text
        assert not re.search(r"stablehlo\.(dot_general|convolution).*DEFAULT", text)


@pytest.mark.any_jax
def test_a_pod_with_more_devices_than_the_cpu_can_run_is_not_fuzzed():
    """On 512 CPU devices program 3 of seed 0 deadlocks, which would count against the compiler."""
    skips = [typed("fuzz").why_skip(xrt.GroupSize(hosts, 4, is_tpu=True)) for hosts in (64, 128)]
    assert (skips[0], "more than 256 can deadlock" in skips[1]) == (None, True)


def test_each_known_fault_shows_on_just_the_versions_that_it_lists(cpu):
    for fault in FAULTS.values():
        example = listing_of(fault.example)
        symptom = cpu.attempt(example).symptom
        assert fault.triggering_steps(example), fault.name
        assert fault.shows_as(symptom) if fault.is_listed else symptom is None, (fault.name, symptom)


def test_the_docs_list_each_known_fault_with_its_versions(request):
    page = (request.config.rootpath / "docs" / "fuzzing.md").read_text()
    rows = {
        row[0]: row for row in re.findall(r"^\| `(\w+)` \|.*\| (yes|no) \| (yes|no) \|$", page, re.MULTILINE)
    }
    assert rows == {
        name: (name, *("yes" if version in fault.versions else "no" for version in ("0.10.2", "0.12.1")))
        for name, fault in FAULTS.items()
    }


def test_a_new_fault_is_shrunk_to_a_script_that_needs_only_jax(monkeypatch, tmp_path):
    bench, checks = run(monkeypatch, chain("rev", "off_by_one", "iota", sides=(2, 2)), chain("rev"))
    (finding,) = bench.findings
    assert (finding.kind, finding.host, bench.warnings) == ("compiler_fault", None, [])
    assert finding.headline.startswith(
        "program 0 fails with wrong values on a mesh of 2 CPU devices, in off_by_one: "
    )
    assert "in each of 3 fresh processes" in finding.message
    assert {check: row["passed"] for (check, _), row in checks.items()} == {"program 1": True}
    script = script_of(bench, finding.message)
    assert "16, (3,))" in script and "lax.rev" not in script and "iota" not in script
    ended = run_without_xrt(script, tmp_path)
    assert ended.returncode == 1, ended.stderr
    assert re.match(
        rf"jax {jax.__version__} .*\nexpected\n.*\nfound on (.*\n)*2 of 2 shards are wrong", ended.stdout
    )
    assert run_without_xrt(script.replace("> 2))", "> 3))"), tmp_path).returncode == 0


def test_fuzzing_goes_on_past_an_abort(monkeypatch):
    bench, checks = run(monkeypatch, chain("rev", "aborts"), chain("rev"))
    assert [at.headline for at in bench.findings] == [
        "program 0 fails with an abort on a mesh of 2 CPU devices, in aborts: SIGABRT"
    ]
    assert [row["passed"] for row in checks.values()] == [True] * 4


def test_a_program_that_hangs_is_ended(cpu, monkeypatch):
    stuck = "(x if mesh is None else __import__('signal').alarm(1) and __import__('signal').pause())"
    monkeypatch.setitem(OPS, "hangs", lambda sketch: Formula(stuck))
    assert cpu.attempt(listing_of(chain("hangs"))).symptom.effect == HANG
    assert cpu.attempt(listing_of(chain("rev"))).symptom is None


def test_a_reference_that_changes_op_by_op_decides_nothing(monkeypatch):
    text = "(x + (mesh is None and isinstance(x, jax.core.Tracer)))"
    monkeypatch.setitem(OPS, "fused", lambda sketch: Formula(text))
    bench, checks = run(monkeypatch, chain("fused"))
    (warning,) = bench.warnings
    assert (warning.kind, bench.findings, checks) == ("no_reference", [], {})
    assert warning.message.startswith(
        "program 0 was left out, since a single device gives different values when it runs op by op"
    )


def test_a_known_fault_is_reported_once_and_the_rest_of_its_program_runs(monkeypatch, tmp_path):
    bench, checks = run(monkeypatch, chain("rev", UPDATE_OUTSIDE, "iota"), chain(UPDATE_OUTSIDE))
    (warning,) = bench.warnings
    assert (warning.kind, bench.findings) == ("known_fault", [])
    assert warning.headline.endswith(
        "wrong values in dynamic_update_slice when the update sticks out of the array"
    )
    assert [row["passed"] for row in checks.values()] == [True] * 8
    assert (
        "shards are wrong" in (ended := run_without_xrt(script_of(bench, warning.message), tmp_path)).stdout
    )
    assert ended.returncode == 1


def test_a_known_fault_fails_on_a_version_that_it_does_not_list(monkeypatch):
    monkeypatch.setattr(triggers, "jax_version", lambda: "9.9.9")
    monkeypatch.setattr(known_faults, "FAULTS", {"update_outside": FAULTS["update_outside"]})
    bench, _ = run(monkeypatch, chain("rev"), known_faults=True)
    (finding,) = bench.findings
    assert (finding.kind, bench.warnings) == ("compiler_fault", [])
    assert "dynamic_update_slice" in finding.headline and "known only in JAX 0.10.2" in finding.message


def test_a_known_fault_hides_no_new_one_in_its_program(cpu):
    screened = triage.screen(cpu, chain(UPDATE_OUTSIDE, "off_by_one", sides=(2,), shape=(4,)))
    assert [(at.known, at.symptom.effect, at.recipe.steps[-1].op) for at in screened.faults] == [
        ("update_outside", WRONG, "dynamic_update_slice"),
        (None, WRONG, "off_by_one"),
    ]
    assert screened.recipe is None


def test_a_fault_is_not_known_by_its_primitive_alone():
    fault, inside = FAULTS["update_outside"], UPDATE_OUTSIDE.choosing({"start 0": 7})
    assert [fault.triggering_steps(listing_of(chain(at))) for at in (UPDATE_OUTSIDE, inside)] == [{1}, set()]
    assert not fault.shows_as(cpu_devices.Symptom(ABORT, "SIGABRT"))


def test_shrinking_stops_when_it_is_told_to():
    tried, listing = [], listing_of(chain("rev", "iota", "sort"))
    shrinker = Shrinker(listing, tried.append, lambda: len(tried) < 3)
    assert (shrinker.finish(), len(tried), shrinker.was_cut_short) == (listing, 3, True)


class BadDevice(PjrtClient):
    """Adds `error(launch)` to the first element of a result, on the device whose ordinal is 1."""

    def __init__(self, error):
        super().__init__()
        self.error, self.launches = error, 0

    def execute_replicated(self, executable, arguments, into=None):
        outputs = super().execute_replicated(executable, arguments, into)
        memory_of(self, outputs[0])[jax.devices()[0]].view(np.float32)[0] += self.error(self.launches)
        self.launches += 1
        return outputs


@pytest.mark.parametrize(
    ("error", "expected", "ops"),
    [
        (
            lambda launch: launch == 0,
            "differs between 3 attempts on the pod, which points to a hardware fault",
            2,
        ),
        (lambda launch: 1, "the same in 3 attempts on the pod. Replay it on other hardware", 1),
    ],
)
def test_a_bad_device_is_named_though_its_program_has_a_known_fault(monkeypatch, error, expected, ops):
    bench, checks = run(monkeypatch, chain("rev", UPDATE_OUTSIDE, shape=(4,)), client=BadDevice(error))
    assert ([at.kind for at in bench.warnings], bench.findings) == (["known_fault"], [])
    assert [device for (_, device), row in checks.items() if not row["passed"]] == [1]
    assert expected in (detail := checks["program 0", 1]["detail"])
    assert len(re.findall(r"lax\.(rev|dynamic_update_slice)", script_of(bench, detail))) == ops


def test_a_disputed_reference_excuses_only_a_device_that_repeats_itself(monkeypatch):
    monkeypatch.setitem(OPS, "fused", lambda sketch: Formula("(x + isinstance(x, jax.core.Tracer))"))
    bench, checks = run(monkeypatch, chain("fused", shape=(4,)), client=BadDevice(lambda launch: 1))
    assert ([at.kind for at in bench.warnings], checks) == (["no_reference"], {})
    bench, checks = run(monkeypatch, chain("fused", shape=(4,)), client=BadDevice(lambda launch: launch == 0))
    assert (bench.warnings, [device for (_, device), row in checks.items() if not row["passed"]]) == ([], [1])


def test_fuzzing_goes_on_past_a_program_that_only_the_pod_refuses(monkeypatch):
    class Refusing(PjrtClient):
        def compile(self, program):
            if "stablehlo.sort" in program.stablehlo:
                raise ProgramError("no sorting here")
            return super().compile(program)

    bench, checks = run(monkeypatch, chain("rev", "sort", shape=(4,)), chain("rev"), client=Refusing())
    (finding,) = bench.findings
    assert (finding.kind, finding.headline.endswith("no sorting here")) == ("refused", True)
    assert re.findall(r"lax\.(rev|sort)", script_of(bench, finding.message)) == ["sort"]
    assert {check: row["passed"] for (check, _), row in checks.items()} == {"program 1": True}
