"""`xrt ab` on real hosts."""

import json
import os

import pytest
from support import (
    XRT,
    assert_each_row_once,
    column,
    finish,
    kill_with_family,
    last_line,
    started,
    verdicts,
    wait_until,
)

import xrt

pytestmark = [pytest.mark.processes, pytest.mark.any_jax]

SECRET = "hunter2-hunter2"
# A sample takes microseconds, so the drill's delay is beyond any noise.
STAGES = {
    "memory": {"size": "4KiB", "op": "copy", "repeats": 1, "runs": 3, "warmup": 1},
    "spmd": {"check": "psum"},
}
SLOW = ["--b", "drill.kind=slow", "--b", "drill.host=1", "--b", "drill.delay=0.1"]


def test_a_slow_host_is_caught_by_a_run_that_ran_out_of_time_and_was_then_killed(tmp_path):
    out, with_secret = tmp_path / "run", os.environ | {"MY_TOKEN": SECRET}
    given = (
        f"stages={json.dumps(STAGES)}",
        "pod.devices_per_host=1",
        f"pod.env.MY_TOKEN={SECRET}",
        f"out={out}",
    )
    ended = finish([*XRT, "ab", "smoke", *given, *SLOW, "--budget", "0.01"])
    assert (ended.returncode, "it takes 4 rounds to call a timing slower" in ended.stdout) == (3, True), (
        ended.stderr
    )
    assert f"xrt resume {out} ab.budget=" in ended.stdout
    with pytest.raises(xrt.InputError, match="set MY_TOKEN in this command's environment"):
        xrt.resume(out, ["ab.budget=200"])

    with started([*XRT, "resume", out, "ab.budget=200"], env=with_secret) as driver:
        wait_until(
            lambda: len(list(out.glob("cases/case-*"))) > 6 or driver.poll() is not None, "a third round"
        )
        kill_with_family(driver)
    assert xrt.load_run(out).status == "incomplete"
    ended = finish([*XRT, "resume", out], env=with_secret)
    assert (ended.returncode, last_line(ended.stdout)["status"]) == (1, "failed"), ended.stdout + ended.stderr
    assert "memory 4 KiB, on host 1" in " ".join(ended.stdout.replace("copy", "").split())

    run = xrt.load_run(out)
    assert_each_row_once(run)
    assert verdicts(run) == [("slower", 1)]
    timed = [row for row in run.cases.to_pylist() if row["stage"] == "memory"]
    assert "".join(row["side"] for row in timed) == "abba" * (len(timed) // 4)
    assert (column(run.cases, "stage").count("spmd"), set(column(run.cases, "status"))) == (2, {"passed"})
    hosts = {(row["attempt"], row["host"]): row for row in run.hosts.to_pylist()}
    turns = [hosts[row["attempt"], 1] for row in timed]
    assert [row["side"] for row in turns] == [row["side"] for row in timed]
    assert len({row["pid"] for row in turns}) == len(timed)
    assert column(run.events, "name").count("placement") == 3  # One for each driver.
    assert not any(SECRET.encode() in file.read_bytes() for file in out.rglob("*") if file.is_file())
