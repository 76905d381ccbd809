"""A light load generator, the same for every server: ready-made requests on kept connections to 127.0.0.1."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from benchmarks.harness import ROOT, Figures

HOST = "127.0.0.1"
HEALTH = b"GET /health HTTP/1.1\r\nHost: benchmark\r\n\r\n"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "ORT_DISABLE_TELEMETRY": "1"}
_START_SECONDS = 300
_RAMP_SECONDS = 0.75  # at the start of a measurement, which do not count


def post(path: str, body: Any) -> bytes:
    """Returns a whole request."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: benchmark\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return head.encode() + b"\r\n\r\n" + data


class Connection:
    """A caller that sends one request at a time."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def to(cls, port: int) -> Connection:
        return cls(*await asyncio.open_connection(HOST, port))

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        """Returns the status and the body of the reply."""
        self._writer.write(request)
        head = await self._reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        assert length, head
        return int(head.split()[1]), await self._reader.readexactly(int(length[1]))

    def close(self) -> None:
        self._writer.close()


async def in_sequence(port: int, requests: Sequence[bytes]) -> list[tuple[float, Any]]:
    """Returns the seconds and the JSON of each request, from one caller."""
    replies = []
    with contextlib.closing(await Connection.to(port)) as connection:
        for request in requests:
            started = time.perf_counter()
            status, body = await connection.ask(request)
            seconds = time.perf_counter() - started
            assert status == 200, body
            replies.append((seconds, json.loads(body)))
    return replies


async def closed_loop(port: int, requests: Sequence[bytes], callers: int, seconds: float) -> Figures:
    """Each caller sends its next request when the last is answered. Gives the rate, and the latencies in ms."""
    upcoming = itertools.cycle(requests)
    latencies: list[float] = []
    start = time.perf_counter() + _RAMP_SECONDS
    counted = 0

    async def call() -> None:
        """Keeps up the load until the last request that counts has been answered."""
        nonlocal counted
        with contextlib.closing(await Connection.to(port)) as connection:
            while (sent := time.perf_counter()) < start + seconds or len(latencies) < counted:
                counts = start <= sent < start + seconds
                counted += counts
                status, body = await connection.ask(next(upcoming))
                assert status == 200, body
                if counts:
                    latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*(call() for _ in range(callers)))
    median, tail = 1000 * np.percentile(latencies, [50, 99])
    # By Little's law. A count of the replies would jump by a whole batch with the edges of the window.
    return {"rate": callers / float(np.mean(latencies)), "median": median, "p99": tail}


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


async def _is_healthy(port: int) -> bool:
    try:
        with contextlib.closing(await Connection.to(port)) as connection:
            status, _ = await connection.ask(HEALTH)
    except (OSError, asyncio.IncompleteReadError):
        return False
    return status == 200


@contextlib.contextmanager
def server(command: Sequence[str], folder: Path = ROOT) -> Iterator[tuple[int, int]]:
    """Starts a command that takes --host and --port, and gives its port and its process id once it is healthy."""
    port = free_port()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            cwd=folder,
            env={**os.environ, **_NO_TELEMETRY},
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not asyncio.run(_is_healthy(port)):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.2)
            yield port, process.pid
        finally:
            process.kill()
            process.wait()
