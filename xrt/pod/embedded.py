"""A private Ray cluster on this machine. It listens on loopback alone and connects nowhere else.

It is built from Ray's own `Node`, as `ray.init()` is, because `ray start` refuses to join a loopback-only
cluster and `ray.init()` always starts a dashboard process, which asks cloud metadata servers.
"""

import contextlib
import itertools
import os
import secrets
import site
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import tenacity
from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from xrt.pod.environment import environment
from xrt.pod.errors import PodError
from xrt.results.tables import Finding

LOOPBACK = "127.0.0.1"
# Ray reads this as "stay on loopback" on every operating system.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OBJECT_STORE_BYTES = 512 * 2**20
_EXIT_SECONDS = 10


class _QuietNode(Node):
    def start_api_server(self, **options: Any) -> None:
        if not options["include_dashboard"]:
            return
        # The server skips its metadata probe when it finds this file in its home.
        home = Path(str(self.temp_dir)) / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_REPORT_URL": "",  # It would report even that reports are off.
        }
        with environment(quiet):
            super().start_api_server(**options)


class EmbeddedRay:
    def __init__(self, scratch: Path, token: str) -> None:
        self.token = token
        self._scratch = scratch
        self._nodes: list[Node] = []
        self._numbers = itertools.count()
        # Noted early, since the children of a node that dies are no longer found under it.
        self._started: set[psutil.Process] = set()

    @property
    def address(self) -> str:
        return str(self._nodes[0].gcs_address)

    @property
    def is_up(self) -> bool:
        return not self._nodes[0].dead_processes()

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
            node.kill_all_processes(check_alive=False, wait=True)

    # Under load a raylet can abort while it waits for its agent.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(PodError), stop=tenacity.stop_after_attempt(3), reraise=True
    )
    def _start_node(self, *, head: bool, **options: Any) -> None:
        # Nodes that share a folder race to unpack a job's working directory. Its name is short, for sockets.
        folder = self._scratch / str(next(self._numbers))
        params = RayParams(
            node_ip_address=LOOPBACK,
            temp_dir=str(folder),
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_log_monitor=False,  # type: ignore[arg-type]
            # Free ports, since the defaults clash between nodes and with any other Ray here.
            dashboard_agent_listen_port=0,
            min_worker_port=0,
            max_worker_port=0,
            **options,
        )
        # Made in two steps, so that the processes of a start that fails halfway can be reaped.
        node = _QuietNode.__new__(_QuietNode)
        started: set[psutil.Process] = set()
        try:
            with _noting_starts(started):
                # `spawn_reaper` ends the node even when this process is killed.
                Node.__init__(node, params, head=head, shutdown_at_exit=False, spawn_reaper=True)
        except Exception as error:  # Ray raises bare Exceptions here.
            _end(_frozen(started))  # The next try needs their ports.
            if hasattr(node, "removal_lock"):
                node.kill_all_processes(check_alive=False, wait=True)
            raise PodError(Finding("no_pod", f"Ray could not start on this machine: {error}")) from error
        finally:
            self._started |= started | _children(started)
        self._nodes.append(node)
        # A job looks for its cluster here. Failing that, it takes any Ray that runs on this machine.
        write_ray_address(node.gcs_address, str(folder))


@contextlib.contextmanager
def _noting_starts(started: set[psutil.Process]) -> Iterator[None]:
    """Notes each process as Ray starts it.

    Ray's own list lacks a server that it gave up waiting for. Nor can one be found by its command line, which
    Linux shows some milliseconds late.
    """
    start = services.start_ray_process

    def noted(*arguments: Any, **options: Any) -> Any:
        info = start(*arguments, **options)
        started.add(psutil.Process(info.process.pid))
        return info

    services.start_ray_process = noted
    try:
        yield
    finally:
        services.start_ray_process = start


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
        # Ray read these two before the environment changed.
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        AuthenticationTokenLoader.instance().reset_cache()
        stack.enter_context(environment(private))
        cluster = EmbeddedRay(Path(scratch), token)
        stack.callback(cluster.stop)
        yield cluster
