"""Every call into Ray that its API does not promise to keep. A Ray upgrade can break this module alone.

Each name is looked up when it is used, so a run on an attached cluster depends only on the first few.
"""

import contextlib
import functools
import os
import pkgutil
import re
import site
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from xrt.config.environment import environment
from xrt.errors import InputError
from xrt.pod.deadline import Deadline
from xrt.version import untested

_ATTACHED = {
    "free": "_private.state:available_resources_per_node",
    "log": "_private.worker:global_worker.get_err_file_path",
    "memory": "_common.utils:get_system_memory",
    "used": "_private.utils:get_used_memory",
}
_REGISTER_SECONDS, _POLL_SECONDS = 5, 0.02
_TPU = "_private.accelerators.tpu"
# A raylet waits for its dashboard agent, which spends a second importing modules that only serve jobs and
# metrics. These words replace the agent's script. They start it with no modules, as in a minimal Ray.
_AGENT = re.compile(r"^(--dashboard_agent_command=.*? )\S+/dashboard/agent\.py ")
_IDLE_AGENT = (
    '-c "import runpy, ray.dashboard.utils as utils; utils.get_all_modules = lambda _: []; '
    "runpy.run_module('ray.dashboard.agent', run_name='__main__')\" --minimal "
)


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"ray.{name}")
    except (ImportError, AttributeError) as error:
        raise InputError(untested("Ray", ray.__version__, error)) from None


def require(on_tpu: bool) -> None:
    """Before any host is reserved. Ray makes sure that the hosts have the driver's version."""
    for name in (*_ATTACHED.values(), *[f"{_TPU}:wait_for_tpu_vfio_ready"] * on_tpu):
        _private(name)


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return dict(_private(_ATTACHED["free"])())


def error_log() -> str:
    return str(_private(_ATTACHED["log"])())


def container_memory() -> tuple[int, int]:
    """Its limit, or else the machine's, and what is in use."""
    return _private(_ATTACHED["memory"])(), _private(_ATTACHED["used"])()


def wait_for_chips() -> None:
    _private(f"{_TPU}:wait_for_tpu_vfio_ready")()


def knows_its_slice() -> bool:
    return _private(f"{_TPU}:TPUAcceleratorManager.get_current_node_tpu_pod_type")() is not None


def started_cluster() -> str | None:
    """The address that `ray start` left on this machine."""
    return _private("_private.utils:read_ray_address")() or None


def find_cluster() -> str:
    return str(_private("_private.services:canonicalize_bootstrap_address_or_die")("auto"))


def keep_environment_under_uv() -> None:
    """Under `uv run`, Ray would build each host a new environment, and can hang doing so."""
    if "UV" in os.environ:
        _private("_private.ray_constants").RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def forget_settings(stack: contextlib.ExitStack) -> None:
    """Ray read these two before the environment changed."""
    forget_token = _private("_raylet:AuthenticationTokenLoader.instance")().reset_cache
    _private("_private.ray_constants:ENABLE_RAY_CLUSTER")
    stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    stack.callback(forget_token)
    forget_token()


class LocalNode:
    """Built from Ray's own `Node`, as `ray.init()` is. `ray start` refuses to join a loopback-only cluster,
    and `ray.init()` always starts a dashboard process, which asks cloud metadata servers.
    """

    def __init__(self) -> None:
        # Made in two steps, so that the processes of a start that fails halfway can be reaped.
        kind = _private("_private.node:Node")
        self._node = kind.__new__(kind)
        self._start_server = _private("_private.node:Node.start_api_server")
        self._node.start_api_server = self._start_quiet_server

    def start(self, head: bool, note: Callable[[int], None], **options: Any) -> None:
        """`note` gets the id of each process as it starts.

        Ray's own list lacks a server that it gave up waiting for. Nor can one be found by its command line,
        which Linux shows some milliseconds late.
        """
        start, get_node = (_private(f"_private.services:{at}") for at in ("start_ray_process", "get_node"))

        def noted(command: list[str], *arguments: Any, **more: Any) -> Any:
            if not options.get("include_dashboard"):
                command = [_AGENT.sub(lambda found: found[1] + _IDLE_AGENT, word) for word in command]
            note((info := start(command, *arguments, **more)).process.pid)
            return info

        params = _private("_private.parameter:RayParams")(**options)
        with (
            mock.patch("ray._private.services.start_ray_process", noted),
            mock.patch("ray._private.services.get_node", functools.partial(self._once_registered, get_node)),
        ):
            # `spawn_reaper` ends the node even when this process is killed.
            self._node.__init__(params, head=head, shutdown_at_exit=False, spawn_reaper=True)
        # A job looks for its cluster here. Failing that, it takes any Ray that runs on this machine.
        _private("_private.utils:write_ray_address")(self.address, options["temp_dir"])

    @property
    def address(self) -> str:
        return str(self._node.gcs_address)

    @property
    def is_up(self) -> bool:
        return not self._node.dead_processes()

    def reap(self) -> None:
        if hasattr(self._node, "removal_lock"):
            self._node.kill_all_processes(check_alive=False, wait=True)

    def _once_registered(self, get_node: Callable[[str, str], Any], address: str, node_id: str) -> Any:
        """Ray looks for its new raylet only once a second. It still decides when to give up."""
        client, limit = self._node.get_gcs_client(), Deadline(_REGISTER_SECONDS)
        while limit.left and self.is_up and node_id not in (at.hex() for at in client.get_all_node_info()):
            time.sleep(_POLL_SECONDS)
        return get_node(address, node_id)

    def _start_quiet_server(self, **options: Any) -> None:
        if not options["include_dashboard"]:
            return
        # The server skips its metadata probe when it finds this file in its home.
        home = Path(str(self._node.temp_dir)) / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_REPORT_URL": "",  # It would report even that reports are off.
        }
        with environment(quiet):
            self._start_server(self._node, **options)
