"""Faults that are planted inside one host's process. Each lasts until `mend`."""

import time

import jax
import pytest
from benches import memory_of

import xrt
from xrt.runtime import lowering, startup, unstable
from xrt.stages.spmd.checks.fixture import Fixture

_patches = pytest.MonkeyPatch()


def mend():
    _patches.undo()


def _after(method, tamper):
    """Calls `tamper` on the device memory of the last array that the pjrt client's method returns."""
    client = xrt.get_client("pjrt")
    real = getattr(client, method)

    def tampered(*arguments, **options):
        result = real(*arguments, **options)
        last = result[-1] if isinstance(result, list) else result
        if buffers := list(memory_of(client, last).values()):
            tamper(buffers)
        return result

    _patches.setattr(client, method, tampered)


def _flip(buffers):
    """The sign of a float, and the top bit of an integer."""
    buffers[-1][-1] ^= 0x80 if buffers[-1][-1] > 1 else 1


def _swap(buffers):
    first = buffers[0].copy()
    buffers[0][:], buffers[-1][:] = buffers[-1], first


def corrupt_results():
    _after("execute_replicated", _flip)


def corrupt_copies():
    _after("reshard", _flip)


def corrupt_inputs():
    _after("transfer_shards_to_device", _flip)


def swap_results():
    _after("execute_replicated", _swap)


def swap_inputs():
    _after("transfer_shards_to_device", _swap)


def nudge_results(launches=None):
    """One unit in the last place, which is within any tolerance. `launches` counts from 0."""
    seen = []

    def nudge(buffers):
        if launches is None or len(seen) in launches:
            buffers[-1][-4] ^= 1
        seen.append(True)

    _after("execute_replicated", nudge)


def draw_other_inputs():
    real = Fixture.__init__
    _patches.setattr(Fixture, "__init__", lambda fixture, mesh, seed: real(fixture, mesh, [*seed, 1]))


def build_other_programs():
    """They give the same results, so only the fingerprint can tell."""
    real = lowering.lower

    def fenced(function, *more):
        return real(lambda *given: jax.lax.optimization_barrier(function(*given)), *more)

    _patches.setattr(lowering, "lower", fenced)


def reverse_devices():
    real = startup.devices_by_id
    _patches.setattr(startup, "devices_by_id", lambda ids: real(ids)[::-1])


_LEFT = []


def leave_barriers_late():
    real = unstable.barrier

    def late(*arguments):
        real(*arguments)
        time.sleep(0.1)
        _LEFT.append(time.time())

    _patches.setattr(unstable, "barrier", late)


def times_barriers_were_left():
    return _LEFT
