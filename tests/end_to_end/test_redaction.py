"""Runs get shared, so no secret may be printed or stored."""

import json

import pytest
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.config.flags import load_flag_sets
from xrt.pod import rollcall
from xrt.results.store import RunStore

pytestmark = pytest.mark.any_jax

SECRET = "s3cr3t/Zq81xLm4"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "{}"),
        ("WANDB_API_KEY", "{}"),
        ("PGPASSWORD", "{}"),
        ("TPU_SIGNING_SECRET", "{}"),
        ("UNFORESEEN", "{}"),
        ("HTTPS_PROXY", "http://me:{}@proxy:3128"),
        ("XLA_FLAGS", "--xla_dump_to=s3://me:{}@bucket/dumps"),
        ("LIBTPU_INIT_ARGS", "--a=1 --auth_token={} --b=2"),
    ],
)
def test_a_secret_in_a_flag_set_is_left_out_of_the_roll_call(monkeypatch, name, value):
    monkeypatch.delenv(name, raising=False)
    assert SECRET not in rollcall.flags({name: value.format(SECRET)})[name]


def test_what_is_no_secret_is_shown_and_what_may_be_one_is_still_compared(monkeypatch):
    plain = {
        "LIBTPU_INIT_ARGS": "--xla_tpu_dvfs_p_state=7 --xla_enable_some_pass=true --xla_dump_to=gs://b/c",
        "TPU_PREMAPPED_BUFFER_SIZE": "68719476736",
        "TOKENIZERS_PARALLELISM": "false",
        "MINE": "fast",
    }
    assert rollcall.flags(plain).items() >= plain.items()
    first, second = (rollcall.flags({"UNFORESEEN": at, "MY_TOKEN": at}) for at in (SECRET, f"{SECRET}2"))
    assert [name for name in first if first[name] != second[name]] == ["UNFORESEEN"]


@pytest.mark.parametrize(
    "line", ["HF_TOKEN: {}: x", "HF_TOKEN: [{}]", "OUT: s3://a-long-name-of-a-key:{}@b: x"]
)
def test_a_bad_file_is_not_quoted_with_its_secret(tmp_path, line):
    (path := tmp_path / "mine.yaml").write_text(line.format(SECRET))
    with pytest.raises(xrt.InputError, match=r"mine\.yaml") as caught:
        load_flag_sets([str(path)])
    assert SECRET[:6] not in str(caught.value)


def test_the_secrets_that_an_older_run_holds_reach_no_report(tmp_path):
    for name, token in ("a", SECRET), ("b", f"{SECRET}2"):
        config = {"out": f"s3://me:{SECRET}@bucket/run"}
        with RunStore.create(str(tmp_path / name), config=config, versions={}) as store:
            store.append("hosts", [{"host": 0, "hostname": "h", "flags": json.dumps({"HF_TOKEN": token})}])
            store.commit({"stage": "s", "case_id": "0", "kind": "k", "params": "{}", "status": "passed"}, {})
            store.finish("passed")
    compared = CliRunner().invoke(app, ["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"])
    reported = CliRunner().invoke(app, ["report", str(tmp_path / "a")])
    page = (tmp_path / "a" / "report.html").read_text()
    assert (compared.exit_code, reported.exit_code, "HF_TOKEN" in page) == (0, 0, True)
    assert SECRET not in page + compared.output
