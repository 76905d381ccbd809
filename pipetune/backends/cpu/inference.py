"""Applies a model: many micro-batches go to a thread each, and a lone one is shared among the threads."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pipetune.backends.cpu.autodiff.tape import TapeOps
from pipetune.backends.cpu.blas import blas_limited_to
from pipetune.backends.cpu.operations import PlainOperations
from pipetune.backends.engine import InferenceEngine, Outputs, Runner
from pipetune.data_utils.batching.batches import Batching, MicroBatch
from pipetune.model.blocks import Block, run_blocks

_MOST_THREADS_TOGETHER = 12  # BERT-base has no more panels than these
_KEPT_TOKENS = 2048  # the memory for a larger micro-batch, as a text in many windows needs, is not kept


class _Cores:
    """A process's threads, and the turns that callers take at its cores. So memory does not grow with the callers."""

    def __init__(self, count: int, operations: PlainOperations) -> None:
        self.process = os.getpid()
        self.pool = ThreadPoolExecutor(count, thread_name_prefix="pipetune-predict")
        self.generating: deque[None] = deque()  # an entry for each call of a runner that has not returned
        self._operations = operations
        self._idle_ops: deque[TapeOps] = deque()
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()  # Ctrl-C can leave a semaphore locked
        for core in range(count):
            self._free.put(core)

    @contextlib.contextmanager
    def taken(self, most: int, *, keeps_memory: bool = True) -> Iterator[TapeOps]:
        """Waits for one core, takes more only if they are idle, and gives an `ops` that uses them."""
        held = [self._free.get()]
        try:
            with contextlib.suppress(queue.Empty):
                while len(held) < most:
                    held.append(self._free.get_nowait())
            try:
                ops = self._idle_ops.pop()
            except IndexError:
                ops = self._operations.ops()
            ops.threads = len(held)
            ops.begin_micro_batch()
            with blas_limited_to(self._operations.blas_threads(len(held))), np.errstate(all="ignore"):
                yield ops
            if keeps_memory:
                self._idle_ops.append(ops)
        finally:
            for core in held:
                self._free.put(core)


class _Runner(Runner):
    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    def __call__(self, function: Callable[..., Any], config: Hashable, *inputs: Any) -> Any:
        return self._run(function, config, *inputs)


class CpuInference(InferenceEngine):
    """Runs inference without copying `weights`, so it sees each update that training makes in place."""

    is_thread_safe = True

    def __init__(
        self,
        blocks: Sequence[Block],
        weights: Mapping[str, Any],
        operations: PlainOperations,
        batching: Batching,
        threads: int,
    ) -> None:
        self.batching = batching
        self._blocks = blocks
        self._weights = weights
        self._by_block = {block.name: block.weights_from(weights) for block in blocks}
        self._operations = operations
        self._threads = threads
        self._cores = _Cores(threads, operations)

    def _cores_of_this_process(self) -> _Cores:
        if self._cores.process != os.getpid():  # threads do not survive a fork, as a server's workers are made
            self._cores = _Cores(self._threads, self._operations)
        return self._cores

    def _forward(self, batch: MicroBatch, cores: _Cores, most_threads: int) -> Outputs:
        with cores.taken(most_threads, keeps_memory=batch.computed_tokens <= _KEPT_TOKENS) as ops:

            def call(block: Block, arrays: list[np.ndarray]) -> list[np.ndarray]:
                return ops.run_block(block, self._by_block[block.name], arrays, False)

            arrays = run_blocks(self._blocks, batch.inputs, call)
        return {name: arrays[name] for name in self._blocks[-1].outputs}

    def _run_function(self, function: Callable[..., Any], config: Hashable, *inputs: Any) -> Any:
        cores = self._cores_of_this_process()
        cores.generating.append(None)
        try:
            with cores.taken(min(self._threads // len(cores.generating), _MOST_THREADS_TOGETHER)) as ops:
                return function(ops, self._weights, config, *inputs)
        finally:
            cores.generating.pop()

    def runners(self) -> Sequence[Runner]:
        return [_Runner(self._run_function)] * self._threads

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        try:
            yield from self._predict(iter(batches), self._cores_of_this_process())
        except KeyboardInterrupt:  # it may have come between taking a core, or a lock of a pool, and giving it back
            self._cores = _Cores(self._threads, self._operations)
            raise

    def _start(self, batch: MicroBatch, cores: _Cores, most_threads: int) -> Future[Outputs]:
        try:
            return cores.pool.submit(self._forward, batch, cores, most_threads)
        except RuntimeError:  # pools take no work once the main thread has ended, though a server's threads go on
            done: Future[Outputs] = Future()
            done.set_result(self._forward(batch, cores, most_threads))
            return done

    def _predict(self, remaining: Iterator[MicroBatch], cores: _Cores) -> Iterator[tuple[MicroBatch, Outputs]]:
        first = list(islice(remaining, self._threads))
        if len(first) == 1 and self._threads > 1:
            yield first[0], self._forward(first[0], cores, _MOST_THREADS_TOGETHER)
            return
        threads_each = min(self._threads // max(1, len(first)), _MOST_THREADS_TOGETHER)
        running: deque[tuple[MicroBatch, Future[Outputs]]] = deque()
        for batch in chain(first, remaining):
            running.append((batch, self._start(batch, cores, threads_each)))
            if len(running) > 2 * self._threads:
                done, outputs = running.popleft()
                yield done, outputs.result()
        for done, outputs in running:
            yield done, outputs.result()

    def close(self) -> None:
        if self._cores.process != os.getpid():  # the pool is the parent's, and its locks may be held
            return
        if sys.version_info >= (3, 9):
            self._cores.pool.shutdown(wait=False, cancel_futures=True)
        else:  # beside the Poplar SDK
            self._cores.pool.shutdown(wait=False)
