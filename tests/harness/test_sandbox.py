"""The processes that try the user's code, each forked from one that has imported JAX."""

import contextlib
import os
import signal
import sys

import jax
import psutil
import pytest
from support import PATIENCE

from xrt.harness.sandbox import SandboxError, Sandboxes

pytestmark = pytest.mark.processes


class Probe:
    def ids(self):
        return os.getpid(), os.getppid()

    def devices(self):
        return jax.device_count()

    def imports(self, module):
        had_it = module in sys.modules
        __import__(module)
        return had_it

    def abort(self):
        print("F0101 00:00:00.000000 1 partitioner.cc:7] Check failed: shapes match", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def sandboxes():
    with contextlib.closing(Sandboxes(PATIENCE)) as own:
        yield own


def test_targets_share_the_import_of_jax_and_nothing_of_their_own(sandboxes):
    (first, parent), (second, same) = (sandboxes.ask(Probe, name, 1, "ids") for name in "ab")
    assert first != second and parent == same != os.getpid()
    assert [sandboxes.ask(Probe, name, 1, "imports", "colorsys") for name in "aab"] == [False, True, False]
    assert [sandboxes.ask(Probe, name, count, "devices") for name, count in (("a", 1), ("b", 20))] == [16, 20]


def test_a_process_that_dies_gives_its_last_words_and_harms_no_other(sandboxes):
    other = sandboxes.ask(Probe, "other", 1, "ids")
    with pytest.raises(SandboxError, match=r"inspected dying ended by SIGKILL: .*shapes match"):
        sandboxes.ask(Probe, "dying", 1, "abort")
    assert sandboxes.ask(Probe, "other", 1, "ids") == other
    assert sandboxes.ask(Probe, "dying", 1, "ids")[1] == other[1]


def test_a_killed_parent_is_replaced_and_closing_leaves_no_process(sandboxes):
    killed = list(map(psutil.Process, sandboxes.ask(Probe, "a", 1, "ids")))
    killed[1].kill()
    assert not psutil.wait_procs(killed, PATIENCE)[1]
    started = list(map(psutil.Process, sandboxes.ask(Probe, "new", 1, "ids")))
    sandboxes.close()
    assert not any(process.is_running() for process in started)
