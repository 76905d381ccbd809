"""Gathers the inputs of many requests into batches.

A batch starts as soon as there is room for one, with whatever is waiting, so a lone request waits for nothing. The
requests give one input each in turn, until the batch has its tokens. An input that exceeds a whole batch runs alone
on another thread, and takes turns at the engine with the ordinary batches.
"""

from __future__ import annotations

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from pipetune.backends.engine import InferenceEngine
from pipetune.serving.http.metrics import Metrics
from pipetune.serving.http.turns import Abandoned, EngineForBatch, SharedEngine

_LONG_INPUTS_AT_ONCE = 2  # each holds all of its tokens in memory

# Takes inputs and an engine, and returns one result for each input.
Compute = Callable[[Sequence[Any], InferenceEngine], Sequence[Any]]


class _Item(NamedTuple):
    """One input of a request. Its `result` is cancelled if the caller goes, and is an exception if the model fails."""

    value: Any
    tokens: int
    result: asyncio.Future[Any]


def _deliver(batch: Sequence[_Item], results: Sequence[Any]) -> None:
    for item, result in zip(batch, results):
        if not item.result.done():
            item.result.set_result(result)


class Batcher:
    """Runs `compute` on other threads. Its own state belongs to the event loop."""

    def __init__(
        self, compute: Compute, engine: InferenceEngine, metrics: Metrics, max_tokens: int, batches_at_once: int = 1
    ) -> None:
        self._compute = compute
        self._shared = SharedEngine(engine, max_tokens)
        self._metrics = metrics
        self._max_tokens = max_tokens
        self._idle_threads = batches_at_once
        self._threads = ThreadPoolExecutor(batches_at_once, thread_name_prefix="pipetune-batch")
        self._long_threads = ThreadPoolExecutor(_LONG_INPUTS_AT_ONCE, thread_name_prefix="pipetune-long-input")
        self._waiting: deque[deque[_Item]] = deque()  # for each request, the inputs that are in no batch yet

    async def run(self, values: Sequence[Any], token_counts: Sequence[int]) -> list[Any]:
        """Returns the result of each input. Cancelling the call drops the work that is left."""
        loop = asyncio.get_running_loop()
        items = [_Item(value, tokens, loop.create_future()) for value, tokens in zip(values, token_counts)]
        ordinary = deque(item for item in items if item.tokens <= self._max_tokens)
        self._waiting.append(ordinary)
        self._start_batches()
        try:
            results = []
            for item in items:
                if item.tokens > self._max_tokens:
                    _deliver([item], await loop.run_in_executor(self._long_threads, self._run_batch, [item]))
                result = await item.result
                if isinstance(result, Exception):
                    raise result
                results.append(result)
            return results
        finally:
            ordinary.clear()
            for item in items:
                item.result.cancel()

    def _next_batch(self) -> list[_Item]:
        batch = []
        room = self._max_tokens
        while self._waiting:
            request = self._waiting[0]
            if not request:
                self._waiting.popleft()
                continue
            if request[0].tokens > room:
                break
            room -= request[0].tokens
            batch.append(request.popleft())
            self._waiting.rotate(-1)
        return batch

    def _start_batches(self) -> None:
        while self._idle_threads and (batch := self._next_batch()):
            self._idle_threads -= 1
            running = asyncio.get_running_loop().run_in_executor(self._threads, self._run_batch, batch)
            running.add_done_callback(partial(self._finish_batch, batch))

    def _finish_batch(self, batch: list[_Item], running: asyncio.Future[Sequence[Any]]) -> None:
        self._idle_threads += 1
        _deliver(batch, running.result())
        self._start_batches()

    def _run_batch(self, batch: Sequence[_Item]) -> Sequence[Any]:
        self._metrics.batch_inputs.observe(len(batch))
        self._metrics.batch_tokens.observe(sum(item.tokens for item in batch))
        return self._results(batch)

    def _results(self, batch: Sequence[_Item]) -> Sequence[Any]:
        """If the batch fails, each input is tried alone, so that one caller's input cannot fail another's."""
        engine = EngineForBatch(self._shared, lambda: not all(item.result.done() for item in batch))
        try:
            return self._compute([item.value for item in batch], engine)
        except Abandoned:
            return [None] * len(batch)
        except Exception as error:
            failure = error
        except BaseException as panic:  # which the tokenizer's Rust code raises
            failure = RuntimeError(type(panic).__name__).with_traceback(panic.__traceback__)
        if len(batch) == 1:
            return [failure]
        return [result for item in batch for result in self._results([item])]

    def close(self) -> None:
        """Waits for the batches that have begun."""
        self._threads.shutdown()
        self._long_threads.shutdown()
