import jax
import pytest
from benches import measure

from xrt.harness.tracing import DeviceTime, device_times


@pytest.mark.parametrize(("stage", "params"), [("collective", {}), ("memory", {"op": "add"})])
def test_each_sample_gains_a_time_on_its_devices_clock(stage, params):
    measured = measure(stage, trace=True, size="64KiB", runs=3, repeats=2, **params)
    by_clock = {
        clock: {(row["device"], row["iteration"]): row for row in measured.timings if row["clock"] == clock}
        for clock in ("host", "device")
    }
    assert len(by_clock["host"]) == 12
    assert by_clock["device"].keys() == by_clock["host"].keys()
    assert all(row["seconds"] > 0 and row["repeats"] == 2 for row in by_clock["device"].values())
    planes = jax.profiler.ProfileData.from_serialized_xspace(measured.trace).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert names.count("xrt sample") == 3, "warm-up stays out of the trace"


def test_a_transfer_runs_no_program_so_it_has_the_hosts_clock_alone():
    measured = measure("host_device", trace=True, size=4096, runs=1)
    assert measured.trace
    assert {row["clock"] for row in measured.timings} == {"host"}


def event(start, length, more=""):
    return f"events {{ metadata_id: 1 offset_ps: {start * 10**6} duration_ps: {length * 10**6} {more} }}"


def plane(name, event_name, lines):
    listed = " ".join(f'lines {{ name: "{line}" {" ".join(events)} }}' for line, events in lines.items())
    return f"""planes {{ name: "{name}" {listed}
        event_metadata {{ key: 1 value {{ id: 1 name: "{event_name}" }} }}
        stat_metadata {{ key: 1 value {{ id: 1 name: "number" }} }} }}"""


def test_a_generated_tpu_trace():
    """In microseconds. Programs at 0 and 300 lie outside the samples, as those that fill and check do."""
    samples = [
        event(at, 100, f"stats {{ metadata_id: 1 int64_value: {n} }}") for at, n in [(100, 7), (400, 8)]
    ]
    programs = [event(0, 50), event(110, 20), event(150, 30), event(300, 50), event(398, 60)]
    trace = [
        plane("/host:CPU", "xrt sample", {"python": samples}),
        plane("/device:TPU:2", "jit_program", {"XLA Modules": programs, "XLA Ops": [event(110, 5)]}),
        plane("/device:TPU:2 SparseCore 0", "jit_program", {"XLA Modules": programs}),
    ]
    found = device_times(jax.profiler.ProfileData.from_text_proto("\n".join(trace)))
    assert found == {
        (7, 2): DeviceTime(pytest.approx(10e-6), pytest.approx(50e-6)),
        (8, 2): DeviceTime(pytest.approx(-2e-6), pytest.approx(60e-6)),
    }
