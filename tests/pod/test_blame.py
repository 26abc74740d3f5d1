"""The watchdog's and blame's decisions, on signs and at times that no process here can be made to give."""

import gc
import threading
import weakref

import pytest

from xrt.config.schema import Timeouts
from xrt.pod.blame import blame
from xrt.pod.deadline import Deadline
from xrt.pod.evidence import KILLED, Evidence, Failure
from xrt.pod.probes import Sight
from xrt.pod.pulse import Pulse
from xrt.pod.watchdog import Alarm, Watchdog
from xrt.runtime.activity import BARRIER, COLLECTIVE, COMPILING, WORKING, look

pytestmark = pytest.mark.any_jax

HOSTS = range(3)
NAMES = {host: f"host {host}" for host in HOSTS}
RAISED = Failure("ZeroDivisionError: division by zero", "Traceback: ...")
CUT_OFF = Failure(
    "JaxRuntimeError: UNKNOWN: Gloo all-reduce failed: Connection closed by peer", "Traceback: ..."
)
NO_MEMORY = Failure("JaxRuntimeError: RESOURCE_EXHAUSTED: Error allocating device buffer", "Traceback: ...")
TAKEN = Failure("RuntimeError: The TPU is already in use by process with pid 7", "Traceback: ...")
ABORTED_BY_JAX = "Terminating process because the JAX distributed service detected fatal errors."
ABORTED_BY_LIBTPU = (
    "F0101 00:00:00.0 7 a.cc:1] Terminating because an anomalous TPUworker process is detected"
)
SEGFAULT = 'Fatal Python error: Segmentation fault\n(most recent call first):\n  File "a", line {} in f\n'
ALL_DIED = dict.fromkeys(HOSTS, KILLED)
STOPPED, IDLE, BUSY = Sight(True, False, ""), Sight(False, False, ""), Sight(False, True, "")


def stuck(*activities, launches=(5, 5, 5), alarm=None):
    pulses = {
        host: Pulse(doing, f"line of host {host}", launches={(0, 1, 2): count})
        for host, (doing, count) in enumerate(zip(activities, launches, strict=True))
    }
    return {"alarm": alarm or Alarm("stalled"), "unfinished": HOSTS, "pulses": pulses}


@pytest.mark.parametrize(
    ("signs", "kind", "host", "words"),
    [
        ({"failures": {0: CUT_OFF, 1: KILLED}, "gone": {2}}, "lost_host", 2, "its Ray node died"),
        ({"failures": {0: CUT_OFF, 2: KILLED}}, "lost_host", 2, "died"),
        ({"failures": {1: KILLED, 0: KILLED}, "logs": {1: ABORTED_BY_JAX}}, "lost_host", 0, "died"),
        ({"failures": {0: KILLED, 1: KILLED}, "frozen": {2: STOPPED}}, "hung_host", 2, "is stopped"),
        ({"failures": ALL_DIED}, "crashed_gang", None, "every host died"),
        ({"failures": ALL_DIED, "logs": dict.fromkeys(HOSTS, SEGFAULT.format(5))}, "aborted", None, "line 5"),
        ({"failures": {1: KILLED}, "logs": {1: SEGFAULT.format(5)}}, "lost_host", 1, "Segmentation fault"),
        ({"failures": ALL_DIED, "logs": dict.fromkeys([0, 1], ABORTED_BY_LIBTPU)}, "lost_host", 2, "died"),
        ({"frozen": {1: None}}, "hung_host", 1, "nothing on its node answers"),
        ({"failures": {0: CUT_OFF, 1: RAISED}}, "crashed_host", 1, "ZeroDivisionError"),
        ({"failures": dict.fromkeys(HOSTS, RAISED)}, "crashed_gang", None, "every host failed"),
        ({"failures": {2: NO_MEMORY}}, "out_of_memory", 2, "RESOURCE_EXHAUSTED"),
        ({"failures": {1: TAKEN}}, "tpu_held", 1, "pid 7"),
        ({"failures": {0: CUT_OFF, 1: CUT_OFF}}, "hung_gang", None, "no host is blamed"),
        (
            stuck(COLLECTIVE, WORKING, COLLECTIVE),
            "hung_host",
            1,
            "never entered the collective that blocked hosts 0",
        ),
        (stuck(COLLECTIVE, WORKING, COLLECTIVE), "hung_host", 1, "line of host 1"),
        (stuck(COLLECTIVE, COLLECTIVE, BARRIER, launches=(5, 5, 4)), "hung_host", 2, "never entered"),
        (
            stuck(COLLECTIVE, COLLECTIVE, COLLECTIVE),
            "hung_gang",
            None,
            "entered a collective here and none left",
        ),
        (stuck(BARRIER, COLLECTIVE, BARRIER), "hung_gang", None, "host 1 never left"),
        (stuck(WORKING, WORKING, WORKING) | {"unfinished": ()}, "timeout", None, "finished too late"),
        (stuck(WORKING, WORKING, WORKING), "timeout", None, "no host is blamed"),
        (
            stuck(BARRIER, COMPILING, BARRIER, alarm=Alarm("", compilers={1})),
            "hung_host",
            1,
            "still compiling",
        ),
        (
            stuck(COLLECTIVE, WORKING, COLLECTIVE, alarm=Alarm("", is_stuck=False)),
            "timeout",
            None,
            "progress",
        ),
    ],
)
def test_one_verdict_that_spares_the_victims(signs, kind, host, words):
    (found,) = blame(Evidence("here", NAMES, called=HOSTS, **signs))
    assert (found.kind, found.host) == (kind, host)
    assert words in found.message


def watchdog(is_case=True, is_tpu=False):
    limits = Timeouts(compile=300, case=200, heartbeat=10, stall=20)
    return Watchdog(limits, Deadline(limits.case, "timeouts.case"), is_case, is_tpu, now=0)


def first_alarm(pulse_at, **options):
    """The second at which it sounds, and the limit that it names."""
    watching = watchdog(**options)
    for second in range(1000):
        watching.hear(0, pulse_at(second), second)
        if alarm := watching.alarm([0], second):
            return second, alarm.words.rpartition(".")[2], alarm.is_stuck


@pytest.mark.parametrize(
    ("pulse_at", "options", "expected"),
    [
        (lambda at: Pulse(COLLECTIVE), {}, (21, "stall", True)),
        (lambda at: Pulse(COLLECTIVE, steps=min(at, 50)), {}, (71, "stall", True)),
        (lambda at: Pulse(COLLECTIVE, steps=at), {}, (200, "case", False)),
        (lambda at: Pulse(COLLECTIVE, bytes_received=min(at, 100) * 10**6), {}, (121, "stall", True)),
        (lambda at: Pulse(COLLECTIVE, bytes_received=at * 1000), {}, (21, "stall", True)),
        (lambda at: Pulse(WORKING, cpu_seconds=min(at, 100)), {"is_tpu": True}, (121, "stall", True)),
        (lambda at: Pulse(COLLECTIVE, cpu_seconds=at), {"is_tpu": True}, (21, "stall", True)),
        (lambda at: Pulse(COMPILING), {}, (301, "compile", True)),
        (lambda at: Pulse(COMPILING if at <= 250 else WORKING, steps=max(at, 250)), {}, (450, "case", False)),
        (lambda at: Pulse(WORKING), {"is_case": False}, (200, "case", True)),
    ],
)
def test_which_limit_passes_and_when(pulse_at, options, expected):
    assert first_alarm(pulse_at, **options) == expected


@pytest.mark.parametrize(
    ("seconds", "sight", "is_case", "expected"),
    [
        (9, STOPPED, True, False),
        (11, STOPPED, False, True),
        (11, IDLE, True, True),
        (11, IDLE, False, False),
        (1000, BUSY, True, False),
        (29, None, True, False),
        (31, None, True, True),
    ],
)
def test_silence_alone_is_not_enough(seconds, sight, is_case, expected):
    assert watchdog(is_case).is_frozen(seconds, sight) is expected


def test_a_look_at_a_stack_keeps_none_of_its_arrays_alive():
    def work():
        array = set()
        return weakref.ref(array), look(threading.get_ident())

    gc.disable()  # As during a sample.
    try:
        array, (doing, stack) = work()
        assert array() is None
    finally:
        gc.enable()
    assert (doing, "in work" in stack) == (WORKING, True)
