"""A run that was stored before the kinds declared their traits."""

import pyarrow.parquet as pq
import pytest
from stored_runs import FORMAT_1
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app

pytestmark = pytest.mark.any_jax


def test_it_gains_what_the_kinds_would_now_declare_and_loses_nothing():
    run = xrt.load_run(FORMAT_1)
    for table in ("cases", "timings"):
        stored = pq.read_table(FORMAT_1 / table)
        assert "traits" not in stored.column_names
        assert getattr(run, table).select(stored.column_names).to_pylist() == stored.to_pylist()
    declared = run.timings.group_by(["op", "collective", "bus_factor"]).aggregate([]).to_pylist()
    assert {at["op"]: (at["collective"], at["bus_factor"]) for at in declared} == {
        "h2d": (False, None),
        "d2h": (False, None),
        "receive": (False, None),
    }
    shown = CliRunner().invoke(app, ["show", str(FORMAT_1)]).stdout
    assert [
        at
        for at in ("host_device (weak scaling)", "h2d 1 MiB", "1 KiB TCP", "psum hosts=2")
        if at not in shown
    ] == []
