import signal
import sys

import pytest
from support import XRT, finish, new_store
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.sharded import target

pytestmark = pytest.mark.any_jax


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))  # Hides a cluster that the developer has started.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def refusal(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    return message


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("sed=1", "unknown key 'sed'. Did you mean 'seed'?"),
        ("pod.host=2", "unknown key 'pod.host'. Did you mean 'pod.hosts'?"),
        ("stages.host_device.sise=1", "stages.host_device: unknown parameter 'sise'. Did you mean 'size'?"),
        ("stages.host_devcie.size=1", "Did you mean 'host_device'?"),
        ("stages.a.kind=colective", "unknown stage kind 'colective'. Did you mean 'collective'?"),
        ("stages.collective.size={start:1}", "unknown range key"),
        ("stages.collective.size.strat=1", "unknown range key 'strat'. Did you mean 'start'?"),
        ("stages.spmd.check=pmus", "unknown check 'pmus'"),
        ("pod.hosts=two", "pod.hosts: Value 'two'"),
        ("pod.hosts=true", "pod.hosts: Value 'True'"),
        ("pod.hosts=0", "pod.hosts: expected a whole number of at least 1, found 0"),
        ("pod.hosts.count=1", "pod.hosts: "),
        ("pod=4", "pod: expected a mapping"),
        ("pod.kind=slise", "Did you mean 'slice'?"),
        ("pod.process_ids=[0,0]", "pod.process_ids: expected each of 0"),
        ("pod.process_ids=[[0],1]", "pod.process_ids"),
        ("pod.process_ids=[2,0,1]", "pod.process_ids has 3 ids for 2 hosts"),
        ("pod.process_ids={a:1}", "pod.process_ids"),
        ("pod.platform=tpu", "this machine has no TPU"),
        ("pod.accelerator=v6", "Did you mean 'v6e'?"),
        ("pod.topology=16", "pod.topology: expected a topology such as 4x4"),
        ("pod.accelerator=v4 pod.topology=4x4", "there is no v4 4x4 slice. Topologies: 2x2x1"),
        ("pod.accelerator=v6e pod.topology=4x12", "there is no v6e 4x12 slice. Topologies: 1x1, 2x2"),
        ("pod.accelerator=v6e pod.topology=4x4 pod.hosts=2", "pod.hosts is 2, but 1 x v6e 4x4 has 4 hosts"),
        ("pod.kind=local pod.topology=4x4", "describe a slice, but pod.kind is local"),
        ("pod.kind=slice", "needs a Ray cluster, and none is attached"),
        ("seed=-1", "seed: expected a whole number of at least 0"),
        ("seed=${nowhere}", "seed: Interpolation key 'nowhere' not found"),
        ("seed=???", "seed"),
        ("seed", "expected an override like pod.hosts=4"),
        ("seed=[1", "cannot read the override 'seed=[1'"),
        ("timeouts.case=0", "timeouts.case: expected seconds, above 0"),
        ("timeouts.startup=1e10", "up to a week"),
        ("stages.collective.runs=010", "010 is ambiguous"),
        ("stages.collective.size=[1:30]", "1:30 is ambiguous"),
        ("stages.collective.size=0x_", "cannot read the override"),
        ("stages.spdm=null", "cannot remove an unknown stage 'spdm'. Did you mean 'spmd'?"),
        ("out=~nobody-here/a", "a user who does not exist"),
        ("pipeline=~nobody-here/a.py", "a user who does not exist"),
        (f"pipeline={'a' * 300}", "File name too long"),
        ("runtime.client=ifr", "Did you mean 'ifrt'"),
        ("stages=[spmd]", "stages: expected a mapping"),
        ("stages={}", "there is nothing to run"),
        ("stages.spmd=3", "stages.spmd: expected a mapping of parameters"),
        ("stages.collective.size=big", "stages.collective.size: expected a size such as"),
        ("stages.collective.size=[]", "an empty list leaves nothing to run"),
        ("stages.collective.runs=1.5", "stages.collective.runs: expected a whole number"),
        ("stages.collective.size.start=1", "a range needs start, end, and one of"),
        ("stages.collective.size={'start':1,'end':9,'multiplier':1}", "multiplier: expected a whole number"),
        ("stages.collective.size={'start':9,'end':1,'step':1}", "starts at 9, after its end 1"),
        ("stages.collective.size={'start':1,'end':1TiB,'step':1}", "more than 100,000 values"),
        ("stages.collective.size={'start':1,'end':9999,'step':1} stages.collective.dtype=[f32,f16,bf16] "
         "stages.collective.runs=[1,2,3,4]", "119,988 cases are more than the limit"),
        ("stages.collective.mesh=2x3", "mesh 2x3 does not match the 4 devices of 2 hosts. Try: 4, 2x2"),
        ("stages.collective.mesh=3x-1", "Try: 4, 2x2"),
        ("stages.collective.mesh=-1x-1", "expected a mesh such as"),
        ("stages.collective.mesh=2x2 pipeline=scaling", "Or leave 1 out of scaling.hosts."),
        ("stages.collective.mesh=2x2 stages.collective.axes=z", "the mesh 2x2 has only x, y"),
        ("stages.collective.axes=y", "which needs a `mesh`"),
        ("stages.collective.mesh=4 stages.collective.scope=within_host", "either a mesh or a scope"),
        ("stages.host_device.total_size=1MiB", "Give one, and set the other to null"),
        ("stages.host_device.devices=3", "a host has 2 devices. Give 1 to 2, or all."),
        ("stages.host_device.strategy=chunked stages.host_device.chunk_size=4", "more than 65,536 chunks"),
        ("stages.link.pairs=0-2", "pairs names host 2, but the case has 2 hosts, numbered 0 to 1"),
        ("stages.link.pairs=1-1", "a pair needs two different ends"),
        ("stages.fuzz.budget=1800", "stages.fuzz.budget: 1800 s would outlast timeouts.case"),
        ("stages.spmd.check=colective", "Did you mean 'collective'?"),
        ("stages.matmul.k=2000000", "can be checked exactly only up to 1048576"),
        ("pipeline=scaling scaling.hosts=[1,3]", "this pod cannot give 3 hosts. It can give: 1, 2."),
        ("scaling.hosts=[]", "an empty list leaves nothing to run"),
        ("scaling.mode=wek", "Did you mean 'weak'?"),
        ("pod.flags=premaped", "Did you mean 'premapped'?"),
        ("pipeline=bnech", "Did you mean 'bench'?"),
        ("pipeline=nowhere.py", "the file nowhere.py does not exist"),
        ("out=", "out: expected a folder or a URI"),
        ("out=/dev/null/run", "out: cannot write to /dev/null/run"),
        ("out=nosuch://bucket/run", "cannot open nosuch://bucket/run"),
    ],
)  # fmt: skip
def test_bad_overrides(tmp_path, overrides, expected):
    assert expected in refusal("run", "smoke", *overrides.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"pod:\n  topolgy: 4x4\n", "unknown key 'pod.topolgy'. Did you mean 'pod.topology'?"),
        (b"seed: 1\nseed: 2\n", "line 2: found duplicate key seed"),
        (b"stages:\n\tspmd: {}\n", "is not valid YAML: line 2"),
        (b"- spmd\n", "must hold a mapping"),
        (b"7\n", "must hold a mapping"),
        (b"\xff\x00\x80", "bad.yaml: line 1 is not UTF-8 text"),
        (b"stages: {1: {kind: spmd}}", "stages"),
        (b"seed: ${out}\nout: ${seed}\n", "Recursive interpolation"),
        (b"seed: 1\nstages: {collective: {runs: 010}}", "line 2: 010 is ambiguous"),
        (b"out: 2026_01", "out: YAML read this as 202601"),
        (b"seed: !!int x", "is not valid YAML"),
        (b"pod: {accelerator: v6e, topology: 2x6}", "there is no v6e 2x6 slice"),
        (b"pod: {hosts: 2, process_ids: [0]}\nstages: {spmd: }", "1 ids for 2 hosts"),
        (b"", "there is nothing to run"),
    ],
)
@pytest.mark.parametrize("command", ["run", "plan"])
def test_bad_files(tmp_path, command, content, expected):
    (tmp_path / "bad.yaml").write_bytes(content)
    assert expected in refusal(command, "bad.yaml")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def pipeline(flow:\n", "mine.py, line 1"),
        ("def main(flow): pass\n", "must define a function `pipeline(flow)`"),
        ("def pipeline(): pass\n", "must define a function `pipeline(flow)`"),
    ],
)
def test_bad_pipelines(tmp_path, source, expected):
    (tmp_path / "mine.py").write_text(source)
    assert expected in refusal("run", "smoke", "pipeline=mine.py")


@pytest.mark.parametrize(
    ("line", "error"), [("import nothing_here", "ModuleNotFoundError"), ("raise SystemExit(0)", "SystemExit")]
)
def test_a_pipeline_that_raises_as_it_loads_is_shown_with_its_own_line(tmp_path, line, error):
    (tmp_path / "mine.py").write_text(f"\n{line}\n")
    result = CliRunner().invoke(app, ["run", "smoke", "pipeline=mine.py"])
    headline, _, *frames = result.stderr.splitlines()
    assert (result.exit_code, f"mine.py raised {error}" in headline) == (2, True)
    assert frames[:2] == ['  File "mine.py", line 2, in <module>', f"    {line}"]


@pytest.mark.parametrize("command", ["run", "plan"])
def test_a_file_that_would_hide_xrt_is_named(tmp_path, command):
    (tmp_path / "xrt.py").write_text("def build(mesh): ...")
    message = refusal(command, "smoke", "stages={function: {target: 'xrt:build'}}")
    assert message == f"xrt: {tmp_path}/xrt.py would be imported in place of the package xrt; rename it"


def test_a_target_that_an_imported_module_hides_is_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "signal.py").write_text("def build(mesh): ...")
    with pytest.raises(ValueError, match=r"already imported another module as signal; rename signal\.py"):
        target.load("signal:build")


@pytest.mark.parametrize("config", ["smoke", "scaling", "validate"])
def test_floors_that_nothing_would_judge_are_refused(config):
    assert "would pass without judging the floors" in refusal(
        "run", config, "accept.floors={h2d: 1e9}", "stages={spmd: {check: psum}}"
    )


def test_missing_configs():
    assert "Did you mean 'smoke'?" in refusal("run", "smok")
    assert "the config file conf/mine.yaml does not exist" in refusal("run", "conf/mine.yaml")
    assert "is a folder" in refusal("run", ".")


def test_a_run_is_never_overwritten(tmp_path):
    new_store(tmp_path / "old").finish("passed")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "already holds a run" in refusal("run", "smoke", "out=old")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_the_job_servers_address_is_not_a_clusters(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    assert "Use `ray job submit`" in refusal("run", "smoke")


def test_showing_what_is_not_a_run(tmp_path):
    assert "is not a run: it has no run.json" in refusal("show", tmp_path)
    assert "is not a run: it does not exist" in refusal("show", "nowhere")


def test_bad_simulations():
    assert "--accelerator: unknown accelerator 'v9'" in refusal("cluster", "sim", "--accelerator", "v9")
    assert "there is no v6e 6x6 slice" in refusal("cluster", "sim", "--topology", "6x6")
    assert "hold 4 chips" in refusal("cluster", "sim", "--chips-per-host", "8")


def test_python_callers_get_the_same_message():
    with pytest.raises(xrt.InputError, match=r"Did you mean 'pod\.hosts'"):
        xrt.run("smoke", ["pod.host=2"])
    with pytest.raises(xrt.InputError, match="must be a list"):
        xrt.run("smoke", "seed=1")


@pytest.fixture
def no_libtpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)


def test_compiling_without_libtpu_names_the_extra(no_libtpu):
    message = refusal("plan", "smoke", "--compile", "pod.accelerator=v6e", "pod.topology=4x4")
    assert "tpu extra: pip install '.[tpu]'" in message
    with pytest.raises(xrt.InputError, match="tpu extra"):
        xrt.compile(lambda x: x + 1, compiler="v6e")(1.0)


@pytest.mark.processes
def test_a_missing_libtpu_is_not_blamed_on_the_users_function(no_libtpu, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['libtpu'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ended = finish([*XRT, "explain", "xrt.examples.mlp:build", "--compiler", "v6e"])
    assert (ended.returncode, ended.stderr.startswith("xrt: the TPU compiler comes with")) == (2, True)


def test_what_cannot_be_compiled_for():
    assert "set pod.accelerator and pod.topology" in refusal("plan", "smoke", "--compile")
    slice_ = ["pod.accelerator=v6e", "pod.topology=8x8"]
    assert "It can give: 1, 2, 4, 8, 16." in refusal("plan", "scaling", "scaling.hosts=3", *slice_)
    assert "That pod is assumed" in refusal("plan", "smoke", "stages.collective.mesh=4x4")
