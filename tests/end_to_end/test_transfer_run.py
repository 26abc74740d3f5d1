"""Skips, ratings, traces, flags and scaling on one real gang of three hosts, with permuted process ids."""

import json
import os
import socket
import sys
from dataclasses import replace

import jax
import psutil
import pytest
import support
from support import column, live_gang, on_host

import xrt
from xrt.config.environment import environment
from xrt.config.shipped import named_pipelines
from xrt.harness.stage import Footprint
from xrt.orchestrator.pipelines import loaded_pipeline
from xrt.orchestrator.planning.fit import why_too_large
from xrt.pod.machine import Room
from xrt.report.summary import summarize
from xrt.topology.group import GroupSize

FEW = {"runs": 2, "warmup": 1}
GIB = 2**30


@pytest.fixture(scope="module")
def pod(processes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    (folder / "mine.yaml").write_text(
        f"XLA_FLAGS: [--xla_dump_to={folder}/dump, --xla_dump_hlo_module_re=nothing]\nMINE: 1"
    )
    overrides = ["pod.hosts=3", "pod.process_ids=[1,2,0]", "pod.numa_interleave=true", "trace=true"]
    overrides += [f"pod.flags=[premapped, {folder}/mine.yaml]", "scaling.mode=strong"]
    overrides += ["stages={collective: {size: [6KiB, 60KiB, 600KiB], runs: 2, repeats: 2}}"]
    own = {"XLA_FLAGS": "--xla_dump_hlo_module_re=program", "TPU_PREMAPPED_BUFFER_SIZE": "1024"}
    with environment(own), live_gang(folder / "run", *overrides, config="scaling") as (gang, new_flow):
        yield gang, new_flow, folder


@pytest.fixture
def flow(pod, tmp_path):
    return pod[1](tmp_path)


def test_the_scaling_pipeline_with_a_trace_for_each_host(flow, tmp_path):
    with loaded_pipeline(named_pipelines()["scaling"]) as pipeline:
        pipeline.run(flow)
    run = xrt.load_run(tmp_path)
    assert (flow._verdict(), column(run.cases, "hosts")) == ("passed", [3] * 3 + [2] * 3 + [1] * 3)
    assert set(column(run.cases, "ran")) == {"all-reduce"}
    summary = summarize(run)
    first = [point for point in summary["scaling"] if point["clock"] == "host"][:3]
    assert [(point["hosts"], point["timing"]["bytes"]) for point in first] == [
        (1, 6144),
        (2, 3072),
        (3, 2048),
    ]
    times = [point["timing"]["median_seconds"] for point in first]
    moved = [2 * (devices - 1) / devices / each for devices, each in zip((2, 4, 6), times, strict=True)]
    assert [point["speed_up"] for point in first] == pytest.approx([each / moved[0] for each in moved])
    assert [fit["hosts"] for fit in summary["fits"] if fit["clock"] == "host"] == [1, 2, 3]

    clocks = column(run.timings, "clock")
    assert clocks.count("device") == clocks.count("host") == 3 * 2 * (6 + 4 + 2)
    session = tmp_path / "traces/plugins/profile" / f"collective-{column(run.cases, 'case_id')[0]}"
    assert sorted(path.name for path in session.iterdir()) == [f"host-{host}.xplane.pb" for host in range(3)]
    assert jax.profiler.ProfileData.from_file(str(session / "host-2.xplane.pb")).find_plane_with_name(
        "/host:CPU"
    )


def test_flags_merge_with_the_users_own_take_effect_and_are_recorded(pod, flow):
    flow.run("spmd", check="psum")
    for flags in column(xrt.load_run(pod[2] / "run").hosts, "flags"):
        assert json.loads(flags) == {
            "XLA_FLAGS": f"--xla_dump_to={pod[2]}/dump --xla_dump_hlo_module_re=program",
            "TPU_PREMAPPED_BUFFER_SIZE": "1024",
            "TPU_PREMAPPED_BUFFER_TRANSFER_THRESHOLD_BYTES": str(64 * GIB),
            "MINE": "1",
        }
    assert any((pod[2] / "dump").glob("*jit_program*"))
    lost = [note.split()[2] for note in summarize(xrt.load_run(pod[2] / "run"))["notes"]]
    sizes = [f"TPU_PREMAPPED_BUFFER_SIZE={64 * GIB}", "TPU_PREMAPPED_BUFFER_SIZE,"]
    assert lost == [*sizes, "--xla_dump_hlo_module_re=nothing"]


@pytest.mark.processes
def test_a_flag_that_jax_adds_on_a_tpu_does_not_replace_the_users():
    flag = "--xla_tpu_use_enhanced_launch_barrier"
    script = f"""
import json, os, jax
from xrt.pod import host_environment
seen = [os.environ["LIBTPU_INIT_ARGS"]]
for asked in ("--other --own=0", "{flag}=false"):
    host_environment.apply({{"LIBTPU_INIT_ARGS": asked}})
    seen.append(os.environ["LIBTPU_INIT_ARGS"])
print(json.dumps([sorted(flags.split()) for flags in seen]))"""
    env = os.environ | {"JAX_FORCE_TPU_INIT": "1", "LIBTPU_INIT_ARGS": "--own=1"}
    assert support.last_line(support.finish([sys.executable, "-c", script], env=env).stdout) == [
        ["--own=1", f"{flag}=true"],
        ["--other", "--own=1", f"{flag}=true"],
        ["--other", "--own=1", f"{flag}=false"],
    ]


def test_numa_interleaving_reaches_the_threads_that_move_data(pod, flow):
    def watch():
        from xrt.pod import machine
        from xrt.runtime.startup import get_client

        real = get_client()._upload

        def upload(*arguments, **options):
            machine.seen = machine._numa_policy()
            del get_client()._upload
            return real(*arguments, **options)

        get_client()._upload = upload

    on_host(pod[0], 1, watch)
    flow.run("host_device", size=64, devices=1, **FEW)
    seen = on_host(pod[0], 1, lambda: sys.modules["xrt.pod.machine"].seen)
    assert seen.startswith("interleave:")
    assert column(xrt.load_run(pod[2] / "run").hosts, "numa") == [seen] * 3


def test_a_case_that_fits_one_host_but_not_three_on_one_machine_is_skipped(pod, flow, tmp_path):
    spare = min(pod[0].rooms[0].pools.values())
    result = flow.run("host_device", size=[spare // 12, 4096], **FEW)
    assert (result.passed, flow._verdict()) == (True, "passed")
    assert column(result.cases, "status") == ["skipped", "passed"]
    assert "on the machine of 3 hosts, which has" in column(result.cases, "reason")[0]
    assert set(column(result.timings, "bytes")) == {4096}


def test_a_run_of_nothing_but_skips_does_not_pass(flow, tmp_path):
    flow.run("link", hosts=1)
    assert flow._verdict() == "failed"
    assert column(xrt.load_run(tmp_path).findings, "message")[0].startswith("every case was skipped")


def test_the_smallest_host_decides_and_a_tpus_memory_is_its_own():
    rooms = [Room(16 * GIB, {name: free * GIB}, 1, None) for name, free in [("a", 100), ("b", 9)]]
    tpus = GroupSize(2, 4, is_tpu=True)
    assert why_too_large(Footprint(15 * GIB, 9 * GIB), tpus, rooms, [4, 5]) is None
    assert "16 GiB on a device" in why_too_large(Footprint(16 * GIB, 0), tpus, rooms, [4, 5])
    assert "10 GiB on host 5, which has 9 GiB" in why_too_large(Footprint(0, 10 * GIB), tpus, rooms, [4, 5])
    assert "12 GiB on host 5" in why_too_large(
        Footprint(3 * GIB, 0), replace(tpus, is_tpu=False), rooms, [4, 5]
    )


def test_links_between_hosts_and_their_ratings(flow, tmp_path):
    rows = flow.run("link", size="128KiB", **FEW).timings.to_pylist()
    assert {(row["peer_host"], row["host"], row["fabric"]) for row in rows} == {
        (sender, receiver, "TCP") for sender in range(3) for receiver in range(3) if sender != receiver
    }
    recorded = xrt.load_run(tmp_path).ceilings
    assert recorded["hardware"] is False
    assert [row["ideal_seconds"] for row in rows] == pytest.approx(
        [2**17 / recorded["memcpy"]["65536"] / 1e9] * len(rows)
    )


def test_an_impossible_rate_fails_its_case_and_names_its_host(pod, flow, tmp_path):
    def with_clock(rate):
        def install():
            import time
            import types

            from xrt.harness import loop

            loop.time = types.SimpleNamespace(time=time.time, perf_counter=lambda: time.perf_counter() * rate)

        return install

    on_host(pod[0], 2, with_clock(1e-6))
    result = flow.run("host_device", size="1MiB", direction="h2d", **FEW)
    on_host(pod[0], 2, with_clock(1))
    assert (result.passed, flow._verdict()) == (False, "failed")
    assert xrt.load_run(tmp_path).findings.select(["kind", "host"]).to_pylist() == [
        {"kind": "implausible", "host": 2}
    ]
    assert result.timings.num_rows == 6 * 2, "every sample is kept"


def test_a_collective_that_was_hoisted_is_no_hosts_fault(pod, flow, tmp_path):
    def with_loop(runs_once):
        def install():
            from xrt.harness import collectives
            from xrt.stages import collective

            def once(pattern, call, intent):
                return collectives.Planned(pattern.on_each_block(call, *pattern.input_specs), intent)

            collective.repeated = once if runs_once else collectives.repeated

        return install

    for runs_once in (True, False):
        for host in range(3):
            on_host(pod[0], host, with_loop(runs_once))
        assert flow.run("collective", size=64, repeat=runs_once * 1).passed != runs_once
    findings = xrt.load_run(tmp_path).findings
    assert findings.select(["kind", "host"]).to_pylist() == [{"kind": "optimized_away", "host": None}]


def test_a_reduce_scatter_leaves_no_socket_with_a_tiny_send_buffer(pod, flow):
    def smallest_buffer():
        sizes = []
        for connection in psutil.Process().net_connections("tcp"):
            if connection.status == "ESTABLISHED":
                with socket.fromfd(connection.fd, connection.family, connection.type) as own:
                    sizes.append(own.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))
        return min(sizes)

    assert flow.run("collective", op="reduce_scatter", size=["1KiB", "4MiB"]).passed
    assert min(on_host(pod[0], host, smallest_buffer) for host in range(3)) > 2**16


def test_a_mesh_that_does_not_match_is_refused_and_the_gang_goes_on(flow):
    with pytest.raises(xrt.InputError, match=r"2x3 does not match the 4 devices of 2 hosts\. Try: 4, 2x2"):
        flow.run("collective", hosts=2, mesh="2x3")
    assert flow.run("collective", op="all_to_all", size=600, mesh="3x-1", axes="x").passed
