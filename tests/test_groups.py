"""Runs pytest itself, with our plugin, on a suite that has one test in each group."""

import os
import re
import sys

import pytest
from groups import GROUPS
from support import ROOT, finish

pytestmark = pytest.mark.any_jax

SUITE = "import pytest\ndef test_plain(): pass\n" + "".join(
    f"@pytest.mark.{name}\ndef test_{name}(): pass\n" for name in GROUPS
)
MACHINE = """
import importlib.machinery, importlib.util, pathlib, sys
import groups

stand_in = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("libtpu", None))
sys.modules["libtpu"] = stand_in if {is_equipped} else None
groups.UPSTREAM_FILES = pathlib.Path("." if {is_equipped} else "missing")
groups.OTHER_PYTHON = pathlib.Path("/usr/bin/env" if {is_equipped} else "missing")
pytest_plugins = ["groups"]
"""


@pytest.fixture
def run(processes, tmp_path, monkeypatch):
    def outcomes(*options, is_equipped):
        (tmp_path / "conftest.py").write_text(MACHINE.format(is_equipped=is_equipped))
        (tmp_path / "test_suite.py").write_text(SUITE)
        env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
        ended = finish([sys.executable, "-m", "pytest", "-rA", *options], cwd=tmp_path, env=env)
        found = re.findall(r"^([A-Z]+) test_suite.py::test_(\w+)", ended.stdout, re.MULTILINE)
        reasons = ended.stdout.partition("groups left out")[2].splitlines()[1:-1]
        return ended, {name: outcome for outcome, name in found}, dict(at.split(": ", 1) for at in reasons)

    for name in ("TPU_LIBRARY_PATH", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
    return outcomes


def test_a_bare_machine_passes_and_is_told_what_was_left_out(run):
    ended, outcomes, reasons = run("--numprocesses=1", is_equipped=False)
    assert (ended.returncode, outcomes) == (0, {"plain": "PASSED"})
    assert list(reasons) == ["libtpu", "hub", "upstream", "two_pythons"]
    assert "`tpu` extra" in reasons["libtpu"]
    assert all(reason.endswith(f"Select it with `-m {name}`.") for name, reason in reasons.items())


def test_a_selected_group_fails_without_what_it_needs(run):
    ended, outcomes, reasons = run("-m", "libtpu or upstream", is_equipped=False)
    assert (ended.returncode, outcomes) == (1, {"libtpu": "ERROR", "upstream": "ERROR"})
    assert "the group libtpu needs the TPU compiler" in ended.stdout
    assert list(reasons) == ["hub", "two_pythons"]


def test_a_group_that_ran_is_not_reported(run):
    ended, outcomes, reasons = run("--numprocesses=1", "-m", " or ".join(GROUPS), is_equipped=True)
    assert (outcomes, reasons) == (dict.fromkeys(GROUPS, "PASSED"), {})
    assert "no group was left out" in ended.stdout


def test_leaving_out_one_group_lets_in_no_other(run):
    _, outcomes, reasons = run("-m", "not hub", is_equipped=True)
    assert outcomes == {"plain": "PASSED", "upstream": "PASSED", "two_pythons": "PASSED"}
    assert list(reasons) == ["libtpu", "hub"]
