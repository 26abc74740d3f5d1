"""`pod.env`, `pod.python`, and what the sides of `xrt ab` may be given."""

import functools

import pytest
from typer.testing import CliRunner

from xrt.cli.main import app
from xrt.config.load import load_config
from xrt.config.pod_env import without_secrets
from xrt.config.sides import load_sides
from xrt.errors import InputError

pytestmark = pytest.mark.any_jax


def test_a_variable_is_taken_as_typed(tmp_path):
    (tmp_path / "a.yaml").write_text("pod: {env: {ON: true, SHARE: 0.9, GONE: x}}".replace("ON:", "'ON':"))
    given = [
        "pod.env.ID=007",
        "pod.env.FLAGS=--a=1,2 #b",
        "pod.env.GONE=null",
        "pod.env.EMPTY=",
        "pod.env.SEED=${seed}",
    ]
    assert load_config(tmp_path / "a.yaml", given).pod.env == {
        **{"ON": "true", "SHARE": "0.9", "ID": "007"},
        **{"FLAGS": "--a=1,2 #b", "EMPTY": "", "SEED": "0"},
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--b", "pod.hosts=4"], "the sides differ in pod.hosts, but they share one pod"),
        (["--a", "seed=1"], "the sides differ in seed"),
        (["--b", "flags"], "expected an override like"),
        (["--b", "pod.env.A-B=1"], "expected a variable's name"),
        (["--b", "pod.env={A: [1]}"], "pod.env.A: expected one value"),
        (["--b", "pod.env.XLA_USE_IFRT=1"], "set runtime.client instead"),
        (["--b", "pod.env.A=$HOME/x"], "Ray would expand the $"),
        (["--b", "pod.env.HF_TOKEN=abcdefghijk"], "pod.env.HF_TOKEN is a secret"),
        (["pod.env=HF_TOKEN=abcdefghijk"], "as in pod.env.NAME=VALUE"),
        (["pod.env.HF_TOKEN='abcdefghijk"], "check its quotes"),
        (["--b", "pod.env.PYTHONPATH=FOLDER"], "FOLDER does not exist"),
        (["--b", "pod.python=/absent/python"], "pod.python: cannot run /absent/python: No such file"),
        (["--b", "stages.spmd.chek=psum"], "Did you mean 'check'?"),
        (["--margin", "20"], "ab.margin: 20 could be a percentage or a ratio"),
        (["--budget", "0"], "ab.budget: expected seconds"),
    ],
)
@pytest.mark.processes
def test_bad_input_is_refused_before_any_host_is_reserved(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.setattr("xrt.cli.exits.stop_on_signals", lambda: None)
    ended = CliRunner().invoke(
        app, ["ab", "smoke", f"out={tmp_path}/run", *arguments], catch_exceptions=False
    )
    assert (ended.exit_code, cause in ended.stderr, list(tmp_path.iterdir())) == (2, True, []), ended.stderr
    assert "abcdefghijk" not in ended.output


def test_code_that_the_working_directory_would_hide_is_refused(tmp_path, monkeypatch):
    for name in ("old", "new"):
        (tmp_path / name / "model").mkdir(parents=True)
        (tmp_path / name / "model" / "step.py").touch()
    given = {"a": [f"pod.env.PYTHONPATH={tmp_path}/old"], "b": [f"pod.env.PYTHONPATH={tmp_path}/new"]}
    load = functools.partial(load_config, "smoke")
    monkeypatch.chdir(tmp_path)
    assert list(load_sides(load, [], given)) == ["a", "b"]
    monkeypatch.chdir(tmp_path / "new")
    with pytest.raises(InputError, match="the working directory has its own model"):
        load_sides(load, [], given)


def test_a_pass_of_the_compiler_and_a_count_of_tokens_are_no_secrets():
    plain = {"XLA_FLAGS": "--xla_dump_hlo_pass_re=spmd", "MAX_TOKENS": "2048"}
    secret = {"DB_PASS": "123456", "STORE": "s3://me:key@bucket", "OPTIONS": "--api-key=abc1"}
    assert without_secrets(plain | secret) == plain | dict.fromkeys(secret, "<hidden>")
