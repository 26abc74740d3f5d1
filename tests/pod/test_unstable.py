import sys

import pytest
import ray
from ray._private import state
from support import ROOT, finish

import xrt
from xrt.pod import unstable
from xrt.version import TESTED


@pytest.mark.any_jax
def test_a_private_name_that_ray_has_dropped_is_one_error_before_ray_starts(tmp_path, monkeypatch):
    monkeypatch.delattr(state, "available_resources_per_node")
    with pytest.raises(xrt.InputError, match=r"'available_resources_per_node'.*tested with Ray 2\.61\.$"):
        xrt.run("smoke", [f"out={tmp_path}/run"])
    assert not ray.is_initialized()


@pytest.mark.any_jax
def test_an_attached_cluster_needs_none_of_the_names_that_a_private_one_does(monkeypatch):
    looked_up = []
    monkeypatch.setattr(unstable.pkgutil, "resolve_name", looked_up.append)
    monkeypatch.delenv("UV", raising=False)
    unstable.require(on_tpu=True)
    unstable.keep_environment_under_uv()
    assert len(looked_up) == 5


@pytest.mark.processes
def test_a_private_name_that_jax_has_dropped_is_one_error():
    script = "import jax._src.core as c, xrt.cli.main as m; del c.trace_state_clean; m.app(['list'])"
    ended = finish([sys.executable, "-c", script])
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, "'trace_state_clean'" in line, TESTED["JAX"] in line) == (2, True, True)


@pytest.mark.any_jax
def test_the_versions_that_the_error_names_are_those_that_are_tested():
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    for package, named in TESTED.items():
        pinned = [line.split("==")[1] for line in pins if line.startswith(f"{package.lower()}==")]
        assert " and ".join(".".join(at.split(".")[:2]) for at in pinned) == named
