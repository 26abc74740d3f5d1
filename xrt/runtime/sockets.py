"""This process's own TCP sockets, which gloo and libtpu open and do not show."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_TCP_INFO_BYTES = 136
_BYTES_RECEIVED = struct.Struct("128xQ")  # Within Linux's tcp_info.


def on_each_tcp_socket(use: Callable[[socket.socket], T]) -> list[T]:
    results = []
    for entry in list(Path("/proc/self/fd").iterdir()):
        # Other threads open and close files meanwhile.
        with contextlib.suppress(OSError):
            if str(entry.readlink()).startswith("socket:"):
                with _borrowed(int(entry.name)) as own:
                    if own.proto == socket.IPPROTO_TCP:
                        results.append(use(own))
    return results


def _borrowed(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        # Without this flag Python applies a user's default timeout, which makes the original non-blocking.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
    except OSError:
        os.close(copy)
        raise


def bytes_received() -> int:
    """Over the sockets that are open now."""

    def received(own: socket.socket) -> int:
        info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES)
        return int(_BYTES_RECEIVED.unpack(info.ljust(_TCP_INFO_BYTES, b"\0"))[0])

    return sum(on_each_tcp_socket(received))
