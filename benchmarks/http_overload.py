"""Sends `pipetune serve` twice the requests that it can answer, and watches its answers, its memory and /health."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import random
import time
from collections import Counter
from typing import Sequence

import numpy as np
import psutil

import pipetune
from benchmarks import http_load
from benchmarks.harness import SEED, absolute, print_table
from benchmarks.http_serving import CALLERS, MODELS, Case, sentences
from benchmarks.serving_peers import FLOAT32, INT8

_TEXTS = 200
_TOLERANCE = 1e-5
_CAPACITY_SECONDS = 5
_HEALTH_INTERVAL = 0.05
_MEMORY_SAMPLES = 10


class Overload:
    """Requests arrive at random times, whether or not the earlier ones have been answered."""

    def __init__(self, case: Case, port: int, texts: Sequence[str], expected: np.ndarray) -> None:
        self.outcomes: Counter[str] = Counter()
        self.health_seconds: list[float] = []
        self.megabytes: list[float] = []
        self._server = case.ours()
        self._port = port
        self._requests = [self._server.request(text) for text in texts]
        self._expected = expected
        self._idle: list[http_load.Connection] = []

    async def capacity(self) -> float:
        figures = await http_load.closed_loop(self._port, self._requests, 2 * CALLERS, _CAPACITY_SECONDS)
        return figures["rate"]

    async def _ask(self, index: int) -> None:
        try:
            connection = self._idle.pop(0) if self._idle else await http_load.Connection.to(self._port)
            status, body = await connection.ask(self._requests[index])
        except (OSError, asyncio.IncompleteReadError):
            self.outcomes["lost connections"] += 1
            return
        self._idle.append(connection)
        if status != 200:
            self.outcomes[f"status {status}"] += 1
            return
        error = np.abs(self._expected[index] - self._server.outputs(json.loads(body))).max()
        self.outcomes["right answers" if error <= _TOLERANCE else "wrong answers"] += 1

    async def _watch_health(self, end: float) -> None:
        with contextlib.closing(await http_load.Connection.to(self._port)) as connection:
            while (started := time.perf_counter()) < end:
                status, _ = await connection.ask(http_load.HEALTH)
                assert status == 200
                self.health_seconds.append(time.perf_counter() - started)
                await asyncio.sleep(_HEALTH_INTERVAL)

    async def _watch_memory(self, process: int, seconds: float) -> None:
        for _ in range(_MEMORY_SAMPLES):
            await asyncio.sleep(seconds / _MEMORY_SAMPLES)
            self.megabytes.append(psutil.Process(process).memory_info().rss / 2**20)

    async def run(self, rate: float, seconds: float, process: int) -> None:
        chance = random.Random(SEED)
        arrival = time.perf_counter()
        end = arrival + seconds
        watching = asyncio.gather(self._watch_health(end), self._watch_memory(process, seconds))
        asking: set[asyncio.Task[None]] = set()
        for index in itertools.cycle(range(len(self._requests))):
            arrival += chance.expovariate(rate)
            if arrival > end:
                break
            await asyncio.sleep(arrival - time.perf_counter())
            task = asyncio.create_task(self._ask(index))
            asking.add(task)
            task.add_done_callback(asking.discard)
            self.outcomes["sent"] += 1
        await asyncio.gather(watching, *asking)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=absolute, required=True, help="Where the exported models are kept.")
    parser.add_argument("--glue", help="A folder with GLUE's files. Unset: download them.")
    parser.add_argument("--model", choices=list(MODELS), default="distilbert")
    parser.add_argument("--precision", choices=[FLOAT32, INT8], default=INT8)
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    case = Case(arguments.model, arguments.precision, arguments.folder)
    texts = sentences(arguments.glue)[:_TEXTS]
    with pipetune.load(case.model(), logging="ERROR") as predictor:
        expected = case.outputs(predictor, texts)
    gc.freeze()  # or the pauses of this process would count against the server
    with http_load.server(case.ours().command) as (port, process):
        overload = Overload(case, port, texts, expected)
        capacity = asyncio.run(overload.capacity())
        asyncio.run(overload.run(2 * capacity, arguments.seconds, process))
    health = 1000 * np.percentile(overload.health_seconds, [50, 99, 100])
    rows = [
        ["capacity, requests a second", f"{capacity:.1f}"],
        *([outcome, f"{count:,}"] for outcome, count in overload.outcomes.items()),
        ["/health, ms: median, 99th percentile, most", ", ".join(f"{value:.1f}" for value in health)],
        ["memory at each tenth, MB", ", ".join(f"{value:.1f}" for value in overload.megabytes)],
    ]
    print_table(f"{case.name}, {case.precision}, {arguments.seconds:g} s at twice its capacity", ["", "Figure"], rows)


if __name__ == "__main__":
    main()
