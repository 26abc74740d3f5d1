"""Speed-ups, on stored samples whose right answer is plain."""

import json

import pytest
from stored_runs import samples, with_cases
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.report.summary import summarize

pytestmark = pytest.mark.any_jax


def efficiencies(run):
    return {(at["fabric"], at["hosts"]): at["efficiency"] for at in summarize(xrt.load_run(run))["scaling"]}


def test_links_are_set_against_their_like(tmp_path):
    def case(hosts, **seconds):
        ends = {"peer": 0, "peer_host": 0}
        timings = [
            at for name in seconds for at in samples("receive", 8, [seconds[name]], fabric=name, **ends)
        ]
        return {"hosts": hosts, "params": {"size": 8}, "timings": timings}

    run = with_cases(tmp_path, case(1, ICI=1), case(2, ICI=1, DCN=10), case(4, ICI=1, DCN=20))
    assert efficiencies(run) == {("ICI", 1): 1, ("ICI", 2): 1, ("ICI", 4): 1, ("DCN", 2): 1, ("DCN", 4): 0.5}
    shown = CliRunner().invoke(app, ["show", str(run)]).stdout
    assert ("8 B ICI" in shown, "8 B DCN" in shown) == (True, True)


def test_a_call_that_takes_no_longer_on_more_hosts_scales_perfectly(tmp_path):
    def case(hosts):
        timings = samples("replicated", None, [1] * hosts, work=1, work_unit="calls", group_size=hosts)
        return {"kind": "runtime", "hosts": hosts, "params": {}, "timings": timings}

    assert efficiencies(with_cases(tmp_path, case(1), case(4))) == {(None, 1): 1, (None, 4): 1}


@pytest.mark.parametrize(
    ("shapes", "speed_up"),
    [
        ([[64, 64], [8, 64]], 2),
        ([[64, 64], [32, 64]], 8),
        ([[64, 256], [32, 64]], None),
        ([[64, 64], [16, 64]], None),
        ([[64, 64]], None),
    ],
    ids=str,
)
def test_without_work_a_speed_up_is_given_only_if_the_inputs_show_the_load(tmp_path, shapes, speed_up):
    def case(hosts, seconds, inputs):
        timings = samples("function", None, [seconds] * hosts, group_size=hosts, collective=True)
        row = {"kind": "function", "hosts": hosts, "input_shapes": json.dumps(inputs)}
        return row | {"params": {}, "timings": timings}

    run = with_cases(tmp_path, case(1, 2, [[64, 64], [8, 64]]), case(4, 1, shapes))
    assert [at["speed_up"] for at in summarize(xrt.load_run(run))["scaling"]] == [1, speed_up]
    shown = CliRunner().invoke(app, ["show", str(run)]).stdout
    assert ("/s" in shown.partition("Results")[0], "give Sharded its `work`" in shown) == (
        False,
        not speed_up,
    )
    assert CliRunner().invoke(app, ["report", str(run)]).exit_code == 0
