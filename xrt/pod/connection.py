"""Connects the driver to the Ray cluster that holds the pod."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import ray

from xrt.pod import unstable
from xrt.pod.embedded import embedded_ray
from xrt.pod.errors import PodError
from xrt.pod.target import Target
from xrt.results.tables import Finding

LOCAL_HOST_RESOURCE = "xrt_host"
_CONNECT_SECONDS = 10


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextlib.contextmanager
def connect(target: Target) -> Iterator[None]:
    """A connection that the user made is used, and left open."""
    unstable.require(on_tpu=target.pod.platform != "cpu")
    with contextlib.ExitStack() as stack:
        if target.pod.kind == "local":
            cluster = stack.enter_context(embedded_ray())
            cluster.start_head({LOCAL_HOST_RESOURCE: target.pod.hosts or 1})
            stack.enter_context(_driver(cluster.address))
        elif target.address is not None:
            stack.enter_context(_driver(_answering(target.address)))
        yield


def _answering(address: str) -> str:
    # Ray itself would retry a dead address for many minutes.
    head = urlsplit(f"//{address}")
    try:
        socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
    except OSError as error:
        raise PodError(Finding("no_pod", f"no Ray cluster answers at {address}: {error}")) from None
    return address


@contextlib.contextmanager
def _driver(address: str) -> Iterator[None]:
    unstable.keep_environment_under_uv()
    try:
        _init(address)
        yield
    finally:
        ray.shutdown()


def _init(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:
        raise PodError(Finding("no_pod", f"cannot join the Ray cluster at {address}: {error}")) from None
    finally:
        # Ray puts in a handler of its own, and never takes it out.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
