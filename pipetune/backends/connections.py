"""Watches the TCP connections that a native library has opened to the other workers.

When a worker's process ends, its connections close. A machine that is gone closes nothing, and only TCP's keep-alive
probes tell it from a slow one. Gloo, which JAX sums with, neither sends those nor gives access to its sockets.
"""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Any, Iterator

import psutil

from pipetune.backends.cluster import SILENCE_OF_THE_DEAD

_PROBE_SECONDS = 10
# Not every system has all of these.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": _PROBE_SECONDS,
    "TCP_KEEPINTVL": _PROBE_SECONDS,
    "TCP_KEEPCNT": SILENCE_OF_THE_DEAD // _PROBE_SECONDS,
    "TCP_USER_TIMEOUT": 1000 * SILENCE_OF_THE_DEAD,
}


def _established() -> set[Any]:
    """Returns this process's open connections."""
    process = psutil.Process()
    return {each for each in process.net_connections("tcp") if each.status == psutil.CONN_ESTABLISHED}


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Connections:
    """The connections that this process opens inside `watching`."""

    def __init__(self) -> None:
        self.sockets: list[socket.socket] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Makes the connections that the block opens fail when their other end has been silent for too long."""
        earlier = _established()
        yield
        for opened in _established() - earlier:
            with contextlib.suppress(OSError):  # it has closed again
                self.sockets.append(socket.socket(fileno=os.dup(opened.fd)))
                _keep_alive(self.sockets[-1])

    def hang_up(self) -> None:
        """Closes them, so that no other worker goes on waiting for this one."""
        while self.sockets:
            with contextlib.suppress(OSError), self.sockets.pop() as connection:
                connection.shutdown(socket.SHUT_RDWR)
