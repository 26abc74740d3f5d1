"""`xrt plan --compile` as far as it goes without libtpu: on CPU devices, in this process."""

from types import SimpleNamespace

import pytest
from benches import group, typed

from xrt.harness.case import Case
from xrt.orchestrator.planning.compiler import compile_case

POD = SimpleNamespace(group=lambda hosts: group(hosts=2))


@pytest.mark.parametrize(
    ("kind", "params", "programs", "ran"),
    [
        ("host_device", {"size": 64}, 0, None),
        ("memory", {"op": "copy", "size": 64}, 3, None),
        ("collective", {"size": 64}, 3, "all-reduce"),
        ("spmd", {"check": "psum"}, 1, "all-reduce"),
    ],
)
def test_a_kind_lists_its_programs(kind, params, programs, ran):
    outcome = compile_case(Case(kind, kind, typed(kind, **params).parameter_values(), 2, 0), POD)
    assert (outcome.status, outcome.programs, outcome.ran) == ("compiled", programs, ran)


def test_a_stage_of_the_users_is_not_called_compiled():
    assert compile_case(Case("mine", "own_stages:Double", {}, 2, 0), POD).status == "not_listed"
