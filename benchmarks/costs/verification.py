"""The time outside samples in a whole run of `host_device`, against the work that no such run can avoid."""

import time

import numpy as np
from alone import seconds_in_samples
from interleaved import seconds_of

from costs.processes import stored_run
from costs.release import HOST_DEVICE, SAMPLING
from costs.rows import print_times
from xrt.harness.libc import same_bytes
from xrt.stages.host_device.buffers import WORD, payload

ROUNDS = 7


def memory_passes(size: int) -> float:
    """Writing the payload once, and comparing it with what came back in every round."""
    began = time.perf_counter()
    sent = payload(size // WORD.itemsize, 0, 0)
    writing, returned = time.perf_counter() - began, sent.copy()
    rounds = range(SAMPLING["runs"] + SAMPLING["warmup"])
    return writing + sum(seconds_of(lambda: same_bytes(sent, returned)) for _ in rounds)


def one_round() -> tuple[float, float]:
    """From the hosts being up to the end of the process, less the samples, and what that must include."""
    with stored_run(HOST_DEVICE) as run:
        ended, timings = time.time(), run.timings.to_pylist()
        (joined,) = (at["time"] + at["seconds"] for at in run.events.to_pylist() if at["name"] == "join")
    sampled = seconds_in_samples(timings)
    warm_ups = sampled * SAMPLING["warmup"] / SAMPLING["runs"]
    return ended - joined - sampled, warm_ups + sum(map(memory_passes, {at["bytes"] for at in timings}))


if __name__ == "__main__":
    outside, needed = np.transpose([one_round() for _ in range(ROUNDS)])
    print_times("Outside samples in that run, against warm-ups and checks", outside, needed, 1.3)
