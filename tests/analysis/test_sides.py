"""The verdict on the two sides of a stored `xrt ab` run."""

import json

import pytest
from stored_sides import TRAITS, case, store_rounds
from typer.testing import CliRunner

import xrt
from xrt.analysis.comparison.verdict import compare_sides
from xrt.cli.main import app
from xrt.report.comparison_sections import namer

pytestmark = pytest.mark.any_jax

WRONG = {"status": "failed", "checks": [("sum", False)]}


def wobbling(ms, by=0.002, **more):
    return lambda at: [case(ms=ms * (1 + by * (-1) ** at), **more)]


def judged(tmp_path, rounds, a, b, **manifest):
    return compare_sides(xrt.load_run(store_rounds(tmp_path, rounds, a, b, **manifest)))


@pytest.mark.parametrize(
    ("b", "timing", "verdict"),
    [
        (wobbling(15), "slower", "regression"),
        (wobbling(10, slow_host=2), "slower", "regression"),
        (wobbling(7), "faster", "no_regression"),
        (wobbling(10.3), "same", "no_regression"),
        (wobbling(15, by=0.5), "inconclusive", "inconclusive"),
        # Three hosts have gained, but the fourth may have lost.
        (lambda at: [case(ms=[5, 5, 5, 10 + 3 * (-1) ** at])], "inconclusive", "inconclusive"),
    ],
)
def test_each_verdict(tmp_path, b, timing, verdict):
    found = judged(tmp_path, 6, wobbling(10, by=0), b)
    assert (found["timings"][0]["verdict"], found["verdict"], found["rounds"]) == (timing, verdict, 6)


def test_a_slow_host_is_named_and_an_even_slowdown_names_none(tmp_path):
    one, every = (
        judged(tmp_path / name, 4, wobbling(10, by=0), b)["timings"][0]
        for name, b in (("one", wobbling(10, slow_host=2)), ("every", wobbling(20)))
    )
    assert (one["slow_hosts"], one["ratio"]) == ([{"host": 2, "is_sending": False}], pytest.approx(2, 1e-3))
    assert (every["slow_hosts"], every["low"] < 2 < every["high"]) == ([], True)


def test_the_round_is_the_evidence_however_many_samples_it_has(tmp_path):
    found = judged(tmp_path, 2, wobbling(10, runs=500), wobbling(20, runs=500))
    assert (found["verdict"], found["timings"][0]["low"]) == ("undecided", None)
    assert found["gaps"] == ["it takes 4 rounds to call a timing slower, and ab.budget ran out first"]


def test_the_first_look_that_settles_a_timing_stands(tmp_path):
    found = judged(tmp_path, 8, wobbling(10), lambda at: [case(ms=20 if at <= 4 else 2 ** (at - 4))])
    assert (found["timings"][0]["verdict"], len(found["timings"][0]["new_trials"])) == ("slower", 4)


def test_an_unfinished_run_does_not_pass(tmp_path):
    found = judged(tmp_path, 4, wobbling(10), wobbling(10), conclusion=None, status="incomplete")
    assert (found["verdict"], found["gaps"]) == ("undecided", ["the run is unfinished"])
    assert f"To go on: xrt resume {tmp_path}" in CliRunner().invoke(app, ["show", str(tmp_path)]).stdout


@pytest.mark.parametrize(
    ("a", "b", "verdict", "status"),
    [
        ({}, WRONG, "regression", "failed"),
        (WRONG, WRONG, "failed", "failed"),
        (WRONG, {}, "no_regression", "passed"),
    ],
)
def test_only_a_failure_of_b_fails_the_run(tmp_path, a, b, verdict, status):
    turns = [lambda at, own=own: [case(1), *[case(2, runs=0, **own)] * (at == 1)] for own in (a, b)]
    assert judged(tmp_path, 4, *turns)["verdict"] == verdict
    assert xrt.load_run(tmp_path).status == status


@pytest.mark.parametrize(
    ("a", "b", "pairs"),
    [
        ([1], [3], [(1, 3)]),
        ([1, 2], [2, 1], [(2, 2), (1, 1)]),
        ([1, 2], [2, 4], [(1, 2), (2, 4)]),
        ([1], [2, 3], [(1, 2), (1, 3)]),
        ([1, 2], [3], [(1, 3), (2, 3)]),
        ([1, 2], [2], [(1, 2), (2, 2)]),
        ([1, 2, 3], [2, 3], [(2, 2), (3, 3)]),
        ([1, 2], [3, 4, 5], []),
    ],
)
def test_cases_whose_parameters_differ_are_paired(tmp_path, a, b, pairs):
    def turn(sizes, client):
        return lambda at: [case(size, params=json.dumps({"size": size, "client": client})) for size in sizes]

    found = judged(tmp_path, 1, turn(a, "pjrt"), turn(b, "ifrt"))
    assert [(at["base_params"]["size"], at["params"]["size"]) for at in found["timings"]] == pairs
    assert len(found["only_in_base"]) == len(set(a) - {size for size, _ in pairs})
    assert CliRunner().invoke(app, ["show", str(tmp_path)], catch_exceptions=False).exit_code == 0


def test_a_case_names_its_rival_only_if_it_has_several_in_its_own_stage(tmp_path):
    """The id of a case leaves out its stage, so both stages of B have the same one."""
    found = judged(
        tmp_path,
        1,
        lambda at: [case(1, stage="swept"), case(2, stage="swept"), case(3, stage="single")],
        lambda at: [case(9, stage="swept"), case(9, stage="single")],
    )
    assert list(map(namer(found), found["timings"])) == [
        "swept h2d 9 KiB against 1 KiB",
        "swept h2d 9 KiB against 2 KiB",
        "single h2d 9 KiB",
    ]


SOAK = {"traits": TRAITS[:-1] + ', "judges_own_speed": true}', "stage": "soak"}


@pytest.mark.parametrize(
    ("a", "b", "gap"),
    [
        (lambda at: [case(2, status="error", runs=0)], [case(2)], "1 case could not be judged"),
        (lambda at: [case(2, **(WRONG if at > 1 else {}))], [case(2)], "1 case could not be judged"),
        (
            lambda at: [case(2), case(3)],
            [case(4), case(5), case(6)],
            "B has no counterpart for 2 cases of A",
        ),
    ],
)
def test_a_case_that_was_not_compared_has_not_passed(tmp_path, a, b, gap):
    sound = [case(stage="other")]
    found = judged(tmp_path, 6, lambda at: sound + a(at), lambda at: sound + b)
    assert (found["verdict"], found["gaps"]) == ("undecided", [gap])


def test_the_speed_of_a_soak_is_said_not_to_be_compared(tmp_path):
    found = judged(tmp_path, 1, wobbling(10, **SOAK), wobbling(100, **SOAK))
    assert (found["gaps"], len(found["run_once"])) == (["no timing could be compared"], 1)
