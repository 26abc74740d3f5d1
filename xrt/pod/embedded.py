"""A private Ray cluster on this machine. It listens on loopback alone and connects nowhere else."""

import contextlib
import itertools
import os
import secrets
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import tenacity

from xrt.config.environment import environment
from xrt.errors import InputError
from xrt.pod import unstable
from xrt.pod.errors import PodError
from xrt.results.tables import Finding

LOOPBACK = "127.0.0.1"
# Ray reads this as "stay on loopback" on every operating system.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OBJECT_STORE_BYTES = 512 * 2**20
_EXIT_SECONDS = 10


class EmbeddedRay:
    def __init__(self, scratch: Path, token: str) -> None:
        self.token = token
        self._scratch = scratch
        self._nodes: list[unstable.LocalNode] = []
        self._numbers = itertools.count()
        # Noted early, since the children of a node that dies are no longer found under it.
        self._started: set[psutil.Process] = set()

    @property
    def address(self) -> str:
        return self._nodes[0].address

    @property
    def is_up(self) -> bool:
        return self._nodes[0].is_up

    def start_head(self, resources: Mapping[str, float], job_server_port: int | None = None) -> None:
        self._start_node(
            head=True,
            num_cpus=0,
            # Without this, Ray looks for TPUs and then asks the metadata server about them.
            resources={"TPU": 0, **resources},
            no_monitor=True,
            include_dashboard=job_server_port is not None,
            dashboard_host=LOOPBACK,
            dashboard_port=job_server_port,
        )

    def add_node(self, resources: Mapping[str, float], variables: Mapping[str, str]) -> None:
        with environment(variables):
            self._start_node(head=False, gcs_address=self.address, num_cpus=1, resources=dict(resources))

    def stop(self) -> None:
        """Ends the processes that this cluster started, and no others."""
        try:
            self._started = _frozen(self._started)
        finally:
            _end(self._started)
        for node in self._nodes:
            node.reap()

    # Under load a raylet can abort while it waits for its agent.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(PodError), stop=tenacity.stop_after_attempt(3), reraise=True
    )
    def _start_node(self, *, head: bool, **options: Any) -> None:
        # Nodes that share a folder race to unpack a job's working directory. Its name is short, for sockets.
        folder = self._scratch / str(next(self._numbers))
        node, started = unstable.LocalNode(), set[psutil.Process]()
        # A notebook's JAX warns of any fork. Ray's are each followed at once by an exec.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, "subprocess")
        try:
            node.start(
                head,
                lambda pid: started.add(psutil.Process(pid)),
                node_ip_address=LOOPBACK,
                temp_dir=str(folder),
                num_gpus=0,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_log_monitor=False,
                # Free ports, since the defaults clash between nodes and with any other Ray here.
                dashboard_agent_listen_port=0,
                min_worker_port=0,
                max_worker_port=0,
                **options,
            )
        except Exception as error:  # Ray raises bare Exceptions here.
            _end(_frozen(started))  # The next try needs their ports.
            node.reap()
            if isinstance(error, InputError):
                raise
            raise PodError(Finding("no_pod", f"Ray could not start on this machine: {error}")) from error
        finally:
            self._started |= started | _children(started)
        self._nodes.append(node)


def _children(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def _frozen(processes: set[psutil.Process]) -> set[psutil.Process]:
    """These and their descendants, each stopped so that it starts no child after the count."""
    frozen: set[psutil.Process] = set()
    while processes:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        frozen |= processes
        processes = _children(processes) - frozen
    return frozen


def _end(processes: Iterable[psutil.Process]) -> None:
    """Nothing of a private cluster is worth saving. psutil will not signal an id that has been reused."""

    def any_running() -> bool:
        running = False
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    running = True
        return running

    tenacity.Retrying(
        retry=tenacity.retry_if_result(bool),
        wait=tenacity.wait_fixed(0.02),
        stop=tenacity.stop_after_delay(_EXIT_SECONDS),
    )(any_running)


@contextlib.contextmanager
def embedded_ray() -> Iterator[EmbeddedRay]:
    token = secrets.token_hex(32)
    private = {
        **LOOPBACK_ONLY,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,  # Otherwise Ray writes one into the user's home.
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray takes these from a node's CPUs, and the head has none. Its hosts would start one at a time,
        # and each look at a host's process would start a new worker.
        "RAY_worker_maximum_startup_concurrency": str(len(os.sched_getaffinity(0))),
        "RAY_num_workers_soft_limit": "2",
        # Inside a Ray job, these belong to the other cluster.
        "RAY_ADDRESS": None,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
        "RAY_REDIS_ADDRESS": None,
    }
    with contextlib.ExitStack() as stack:
        # Not TMPDIR, which is often too long for the path of a socket.
        parent = Path(os.environ.get("RAY_TMPDIR", "/tmp"))
        parent.mkdir(parents=True, exist_ok=True)
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="xrt", dir=parent, ignore_cleanup_errors=True)
        )
        unstable.forget_settings(stack)
        stack.enter_context(environment(private))
        cluster = EmbeddedRay(Path(scratch), token)
        stack.callback(cluster.stop)
        yield cluster
