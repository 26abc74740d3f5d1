"""Reading another thread's stack, as a heartbeat does, and the pause of the collector that makes it safe."""

import gc
import sys
import threading

import pytest
from support import finish

from xrt.runtime.garbage import collection_paused

# Whenever the reader collects, the other thread returns from all its calls and makes others in their place.
RETURNS_DURING_A_COLLECTION = """
import gc, threading
from xrt.runtime import activity

move, moved = threading.Semaphore(0), threading.Semaphore(0)

def narrow(depth):
    return narrow(depth - 1) if depth else (moved.release(), move.acquire())

def wide(depth, a=1, b=2, c=3, d=4, e=5):
    return wide(depth - 1) if depth else (moved.release(), move.acquire())

def work():
    while True:
        narrow(500), wide(5)

def let_it_move(phase, info):
    if phase == "start" and threading.current_thread() is threading.main_thread():
        move.release(), moved.acquire()

worker = threading.Thread(target=work, daemon=True)
worker.start()
moved.acquire()
gc.callbacks.append(let_it_move)
for threshold in range(1, 200):
    gc.set_threshold(threshold)
    doing, stack = activity.look(worker.ident)
    assert "in narrow" in stack or "in wide" in stack, stack
gc.callbacks.clear()
print("read")
"""


@pytest.mark.processes
def test_a_thread_that_returns_while_its_stack_is_read_does_not_crash_the_reader():
    ended = finish([sys.executable, "-c", RETURNS_DURING_A_COLLECTION])
    assert (ended.returncode, ended.stdout) == (0, "read\n"), ended.stderr


def test_collection_resumes_when_the_last_of_two_overlapping_pauses_ends():
    has_begun, may_end = threading.Event(), threading.Event()

    def heartbeat():
        with collection_paused():
            has_begun.set()
            may_end.wait()

    (other := threading.Thread(target=heartbeat)).start()
    has_begun.wait()
    with collection_paused():
        may_end.set()
        other.join()
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_collector_that_the_user_turned_off_stays_off():
    gc.disable()
    try:
        with collection_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
