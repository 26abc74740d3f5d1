"""A stage kind whose three hosts write what libtpu writes as a slice fails, and then die as its victims do.

The lines follow the form of those that MaxText's documentation quotes from real pods. The names are made up.
"""

import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import xrt

WORKERS = [f"pod-a{letter}.headless" for letter in "xyz"]
UNKNOWN_LAST_WORDS = "F0203 04:05:07.000001      17 driver.cc:88] The device is gone"


def missed(address, when="04:05:06.100000", ip="192.0.2.7"):
    return (
        f"W0203 {when}      14 session_master.cc:539] The task with address {address}:8471 missed 1 health "
        "checks.The most recent health check failed with the following error: UNAVAILABLE: failed to connect "
        f"to all addresses; last error: UNKNOWN: ipv4:{ip}:8471: Failed to connect to remote host\n"
    )


def reported(address, when="04:05:06.200000"):
    return (
        f"E0203 {when}      15 session_master.cc:505] Session is failing with the following status: Session "
        f"master detected TPU session error from worker {address}:8471. The reporting TPU chip locations "
        f"are:tpu7:pe1:0\nE0203 {when}      15 tpunetd_client.cc:311] Detected failure "
        "SLICE_FAILURE_CHIP_DRIVER_ERROR in session 0123abcd; Start failure handling\n"
    )


def halted(coords="1x2x0"):
    return f"{coords}_TC0: *** A program or fatal error occurred, and more. Physical location: tpu9:pe3:1\n"


CHECKER = "1x2x0_TC0: SDC event :: OUTPUT data checksum does not match :: fusion.3\n"
LISTED = "".join(
    f"I0203 04:04:00.000000      15 session_master.cc:211] Worker Address: {at}:8471\n" for at in WORKERS
)
# What each host logs, and the hosts that die, in order. The rest hang.
SCENES = {
    "missed": ({0: LISTED + missed(WORKERS[2]) + reported(WORKERS[1])}, [1, 0]),
    "halted": ({0: reported(WORKERS[2]), 1: halted()}, [2, 0, 1]),
    "unexplained": ({0: LISTED + reported(WORKERS[1])}, [2, 1, 0]),
    "checker": ({2: CHECKER}, [2]),
}


def write_log(text):
    with Path(os.environ["TPU_LOG_DIR"], f"tpu_driver.vm.me.log.INFO.20260203-040400.{os.getpid()}").open(
        "a"
    ) as log:
        log.write(text)


def die():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(UNKNOWN_LAST_WORDS, file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


class Replay(xrt.Stage):
    """Fails once, and leaves a file beside the log folder that says when."""

    scene: str = xrt.param(choices=SCENES)

    def run(self, bench):
        (logs, dying), host = SCENES[self.scene], bench.group.site(bench.devices[0]).host
        struck = Path(os.environ["TPU_LOG_DIR"]).with_name(f"{self.scene}-{host}")
        if not struck.exists():
            write_log(logs.get(host, ""))
            struck.touch()
            bench.group.barrier()
            if host not in dying:
                threading.Event().wait()
            time.sleep(0.1 + 0.2 * dying.index(host))  # Part of the scene: a victim goes first.
            die()
        bench.check("alive", bench.put([1] * bench.mesh.size), [1] * bench.mesh.size)
