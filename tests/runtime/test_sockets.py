"""A heartbeat looks at sockets that belong to Ray, gloo and libtpu, and must leave them as they are."""

import os
import socket
from pathlib import Path

import psutil
import pytest

from xrt.runtime import sockets

pytestmark = pytest.mark.any_jax


def test_bytes_are_counted_and_a_users_default_timeout_reaches_no_socket():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        sender.sendall(bytes(1000))
        receiver.recv(1000, socket.MSG_WAITALL)
        socket.setdefaulttimeout(5)
        try:
            assert sockets.bytes_received() >= 1000
        finally:
            socket.setdefaulttimeout(None)
        assert os.get_blocking(receiver.fileno())


def test_a_socket_that_gave_way_to_a_file_leaves_no_descriptor_open(monkeypatch):
    before = psutil.Process().num_fds()
    monkeypatch.setattr(Path, "readlink", lambda entry: "socket:[1]")
    sockets.bytes_received()
    assert psutil.Process().num_fds() <= before
