"""Sums arrays over the workers that TF_CONFIG lists, around a ring of TCP connections.

TensorFlow's own server is not used: it listens on every interface, and runs any graph that it is sent. Here a worker
listens on its own address alone, and reads nothing but numbers.

Only the main thread calls this, after the pipeline has drained and in the same order on every worker. There is no time
limit, so a slow worker is waited for. When a worker's process ends its connections close, and each worker that notices
closes its own. A machine that is gone stops answering TCP's keep-alive probes.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Sequence

import numpy as np

from pipetune.backends.addresses import listening_address, split_address
from pipetune.backends.cluster import SILENCE_OF_THE_DEAD, Cluster
from pipetune.utilities.errors import TrainingError, WorkerLost

log = logging.getLogger(__name__)

_MEETING_SECONDS = 3600  # for all workers to start
_ATTEMPT_SECONDS = 5
_PAUSE_SECONDS = 0.1
_PROBE_SECONDS = 10
# Not every system has all of these.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": _PROBE_SECONDS,
    "TCP_KEEPINTVL": _PROBE_SECONDS,
    "TCP_KEEPCNT": SILENCE_OF_THE_DEAD // _PROBE_SECONDS,
    "TCP_USER_TIMEOUT": 1000 * SILENCE_OF_THE_DEAD,
}


def _greeting(index: int, size: int) -> bytes:
    return struct.pack("!8sII", b"pipetune", index, size)


def _receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while len(buffer):
        count = connection.recv_into(buffer)
        if not count:
            raise ConnectionResetError
        buffer = buffer[count:]


def _connect(address: str, greeting: bytes, deadline: float) -> socket.socket:
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            connection = socket.create_connection(split_address(address), _ATTEMPT_SECONDS)
            if connection.getsockname() != connection.getpeername():  # TCP can connect a free local port to itself
                connection.sendall(greeting)
                return connection
            connection.close()
        time.sleep(_PAUSE_SECONDS)
    raise TimeoutError(f"{address} does not answer")


def _accept(listener: socket.socket, greeting: bytes, deadline: float) -> socket.socket:
    """Returns the first connection that opens with this greeting. Any other, such as a health check, is dropped."""
    listener.settimeout(_ATTEMPT_SECONDS)
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_greeted:
            connection = unless_greeted.enter_context(listener.accept()[0])
            connection.settimeout(_ATTEMPT_SECONDS)
            heard = bytearray(len(greeting))
            _receive_into(connection, memoryview(heard))
            if heard == greeting:
                unless_greeted.pop_all()
                return connection
    raise TimeoutError("the worker before this one has not connected")


def _keep_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Workers:
    """Joins the cluster, and then sums arrays over all its workers. Each sends to the next, and hears the previous."""

    def __init__(self, addresses: Sequence[str], index: int) -> None:
        self._index = index
        self._size = len(addresses)
        log.info("Waiting for all %d workers: %s", self._size, ", ".join(addresses))
        deadline = time.monotonic() + _MEETING_SECONDS
        host, port = listening_address(addresses[index], addresses)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family)
            self._next = _connect(addresses[(index + 1) % self._size], _greeting(index, self._size), deadline)
            self._previous = _accept(self._listener, _greeting((index - 1) % self._size, self._size), deadline)
        except OSError as error:
            raise TrainingError(
                f"The workers could not meet ({error}). Check that each address in TF_CONFIG is reachable and its "
                "port is free, and that every worker has been started."
            ) from None
        _keep_alive(self._next)
        _keep_alive(self._previous)
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="pipetune-workers")

    def _pass_on(self, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        sending = self._sender.submit(self._next.sendall, outgoing.view(np.uint8).data)
        _receive_into(self._previous, incoming.view(np.uint8).data)
        sending.result()

    def _wait_for_all(self, byte_count: int) -> None:
        """Returns once every worker has begun this sum. Data that a busy worker left unread would time out."""
        own = np.array([byte_count], np.int64)
        heard = np.empty_like(own)
        for _ in range(self._size - 1):
            self._pass_on(own, heard)
            if heard[0] != byte_count:
                raise ConnectionError("The workers are out of step")

    def _sum_in_place(self, values: np.ndarray) -> None:
        """Each part is summed on its way around the ring and then copied around it, so all get the same bits."""
        parts = np.array_split(values, self._size)
        for step in range(self._size - 1):
            growing = parts[(self._index - step - 1) % self._size]
            heard = np.empty_like(growing)
            self._pass_on(parts[(self._index - step) % self._size], heard)
            with np.errstate(over="ignore", invalid="ignore"):  # the loss scale deals with an overflow
                growing += heard
        for step in range(self._size - 1):
            self._pass_on(parts[(self._index - step + 1) % self._size], parts[(self._index - step) % self._size])

    def sum(self, tensors: Sequence[Any]) -> list[np.ndarray]:
        """Returns each tensor's sum over the workers."""
        arrays = [np.asarray(tensor) for tensor in tensors]
        values = np.concatenate([array.ravel() for array in arrays])
        try:
            self._wait_for_all(values.nbytes)
            self._sum_in_place(values)
        except BaseException as error:
            self.leave()
            if isinstance(error, OSError):
                log.debug("%s", error)
                raise WorkerLost from None
            raise
        sums = np.split(values, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        return [total.reshape(array.shape).astype(array.dtype, copy=False) for total, array in zip(sums, arrays)]

    def leave(self) -> None:
        """Closes the connections, which fails the sums of all the other workers."""
        _joined.cache_clear()
        for connection in (self._next, self._previous, self._listener):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()


_joined = functools.lru_cache(maxsize=None)(Workers)


def join(cluster: Cluster) -> Workers:
    """Returns this process's place in the ring, which its later runs, such as further folds, use too."""
    return _joined(cluster.addresses, cluster.index)
