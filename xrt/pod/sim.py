"""A simulated TPU slice: real raylets on this machine that carry a slice's labels and resources."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xrt.config.environment import environment
from xrt.config.hardware import SliceShape
from xrt.errors import InputError
from xrt.pod.embedded import LOOPBACK, LOOPBACK_ONLY, EmbeddedRay, embedded_ray
from xrt.pod.errors import PodError
from xrt.results.tables import Finding

_POLL_SECONDS = 0.5
_COMMAND_EXIT_SECONDS = 15


class SimulatedSlices:
    def __init__(self, cluster: EmbeddedRay, shape: SliceShape, job_server_port: int) -> None:
        self._cluster, self.shape = cluster, shape
        self.variables = {
            "RAY_ADDRESS": cluster.address,
            "RAY_API_SERVER_ADDRESS": f"http://{LOOPBACK}:{job_server_port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": cluster.token,
            **LOOPBACK_ONLY,
        }

    def start_host(
        self, slice_index: int, worker: int, extra: Mapping[str, str] | None = None, chips: int | None = None
    ) -> None:
        # Ray makes its labels from these four. With any missing, it asks the metadata server.
        variables = {
            "TPU_NAME": f"sim-{slice_index}",
            "TPU_WORKER_ID": str(worker),
            "TPU_TOPOLOGY": self.shape.topology,
            "TPU_ACCELERATOR_TYPE": self.shape.pod_type,
            "TPU_SKIP_MDS_QUERY": "1",
        }
        self._cluster.add_node({"TPU": chips or self.shape.chips_per_host}, {**variables, **(extra or {})})

    def serve(self) -> None:
        """Blocks until interrupted."""
        while self._cluster.is_up:
            time.sleep(_POLL_SECONDS)
        raise PodError(Finding("no_pod", "the simulated cluster's head has died"))

    def run(self, command: Sequence[str]) -> int:
        """Returns the command's exit status, as a shell would."""
        try:
            process = subprocess.Popen(command, env={**os.environ, **self.variables})
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            process.wait()
        except KeyboardInterrupt:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_COMMAND_EXIT_SECONDS)
        finally:
            process.kill()
        status = process.wait()
        return status if status >= 0 else 128 - status


@contextlib.contextmanager
def simulate(shape: SliceShape, slices: int = 1, job_server_port: int = 0) -> Iterator[SimulatedSlices]:
    """As under KubeRay, the head is a node of its own, with no TPU and no CPU to offer."""
    port = _free_port(job_server_port)
    # A job's `python` must be this one, also when its environment has not been activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    with environment({"PATH": path}), embedded_ray() as cluster:
        cluster.start_head({}, job_server_port=port)
        simulated = SimulatedSlices(cluster, shape, port)
        for slice_index in range(slices):
            for worker in range(shape.hosts):
                simulated.start_host(slice_index, worker)
        yield simulated


def _free_port(port: int) -> int:
    try:
        with socket.create_server((LOOPBACK, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(f"the job server cannot use port {port}: {error.strerror}") from None
