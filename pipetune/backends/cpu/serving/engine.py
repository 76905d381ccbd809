"""The engine: encoder layers and dense layers by kernels, and the little that is left by the plain mathematics."""

from __future__ import annotations

import contextlib
import os
import queue
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby, islice
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pipetune.backends.cpu.blas import blas_limited_to
from pipetune.backends.cpu.serving.compiling import Kernels, kernels_for
from pipetune.backends.cpu.serving.encoder import EncoderPass, Layer, Workspace, product_step, quantising_step
from pipetune.backends.cpu.serving.packed import Arena, Buffer, PackedMatrix, zeros
from pipetune.backends.cpu.serving.products import PLAIN
from pipetune.backends.cpu.serving.target import Target, this_cpu
from pipetune.backends.engine import InferenceEngine, Outputs
from pipetune.data_utils.batching.batches import Batching, MicroBatch
from pipetune.model.blocks import Block, forward, parameters_of
from pipetune.model.families.bert import encoder_layer
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.ops import Array
from pipetune.model.quantised import Quantised
from pipetune.model.weights import Tensors
from pipetune.utilities.arithmetic import ceil_div

_BATCH_TOKENS = 576  # their activations stay in the last-level cache
_KEPT_TOKENS = 2048  # a larger workspace, as a text in many windows needs, is not kept
_MOST_THREADS_TOGETHER = 12  # BERT-base has no more panels than these
_WORK_PER_THREAD = 2**22  # of a layer's multiplications; less is done before another thread has woken


class _KernelOps(NumpyOps):
    """It takes packed matrices and quantised tables. BLAS would wake threads of its own, which then spin."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def astype(self, x: Array, dtype: Any) -> Array:
        return x if isinstance(x, PackedMatrix) else super().astype(x, dtype)

    def embed(self, table: Array, ids: Array, is_vocabulary: bool = False) -> Array:
        return table.rows(ids) if isinstance(table, Quantised) else table[ids]

    def linear(self, x: Array, matrix: Array, bias: Array | None = None) -> Array:
        (rows, width), target = x.shape, self._kernels.target
        inputs, out = Buffer(rows, width, target), Buffer(rows, matrix.outputs, target)
        inputs.array[:] = x
        if matrix.is_int8:
            levels, ranges = Buffer(rows, ceil_div(width, 4), target), zeros(rows, 2)
            steps = [
                quantising_step(rows, inputs, levels, ranges.ctypes.data),
                product_step(rows, 1, levels, ranges.ctypes.data, matrix, out, out, PLAIN),
            ]
        else:
            steps = [product_step(rows, 1, inputs, 0, matrix, out, out, PLAIN)]
        self._kernels.run(self._kernels.table(steps))
        return out.array + (0 if bias is None else bias)


class _Cores:
    """A process's threads, and the turns that callers take at its cores. So memory does not grow with the callers."""

    def __init__(self, count: int) -> None:
        self.process = os.getpid()
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()  # Ctrl-C can leave a semaphore locked
        for core in range(count):
            self.free.put(core)
        self.pool = ThreadPoolExecutor(count, thread_name_prefix="pipetune-predict")
        self.helpers = ThreadPoolExecutor(count, thread_name_prefix="pipetune-helper")
        self.workspaces: deque[Workspace] = deque()

    @contextlib.contextmanager
    def taken(self, most: int) -> Iterator[int]:
        """Waits for one core, and takes more only if they are idle."""
        held = [self.free.get()]
        try:
            with contextlib.suppress(queue.Empty):
                while len(held) < most:
                    held.append(self.free.get_nowait())
            yield len(held)
        finally:
            for core in held:
                self.free.put(core)


class KernelEngine(InferenceEngine):
    """Many micro-batches go to a thread each. A lone one is shared among the threads."""

    is_thread_safe = True

    def __init__(self, blocks: Sequence[Block], weights: Tensors, threads: int, target: Target | None = None) -> None:
        self._kernels, self._threads, self._cores = kernels_for(target or this_cpu()), threads, _Cores(threads)
        self._ops: Any = _KernelOps(self._kernels)
        self._weights, self._outputs = self._packed(blocks, weights), blocks[-1].outputs
        # Runs of encoder layers, which have a `Layer` each, and the runs of other blocks between them.
        self._runs: list[tuple[list[Block], list[Layer]]] = []
        for is_layer, grouped in groupby(blocks, lambda block: block.function is encoder_layer):
            run = list(grouped)
            self._runs.append((run, [Layer(block, self._weights, self._kernels.target) for block in run if is_layer]))
        has_int8 = any(isinstance(weight, PackedMatrix) and weight.is_int8 for weight in self._weights.values())
        self.precision = "int8" if has_int8 else "float32"
        # The kernels' attention costs the same in any row, and a single row needs no padding. NumPy's is quadratic.
        most_rows = 1 if any(layers for _, layers in self._runs) else None
        self.batching = Batching(threads, most_rows=most_rows, prediction_tokens=_BATCH_TOKENS)

    def _packed(self, blocks: Sequence[Block], weights: Tensors) -> dict[str, Any]:
        """One at a time, so that the model is never in memory twice."""
        matrices = {p.name: p.shape for p in parameters_of(blocks) if p.kind == "matrix" and len(p.shape) == 2}
        target = self._kernels.target
        arena = Arena(list(matrices.values()), target)
        return {name: PackedMatrix(value, arena, target) if name in matrices else value for name, value in weights}

    def _encode(self, layers: Sequence[Layer], arrays: Mapping[str, Array], cores: _Cores, threads: int) -> Array:
        config, tokens = layers[0].config, arrays["segments"].size
        try:
            workspace = cores.workspaces.pop()
        except IndexError:
            workspace = Workspace(config, _KEPT_TOKENS, self._threads, self._kernels.target)
        used = workspace if tokens <= _KEPT_TOKENS else Workspace(config, tokens, self._threads, self._kernels.target)
        used.hidden.array[:tokens] = arrays["hidden"].reshape(tokens, -1)
        threads = max(1, min(threads, tokens * config.width * config.inner_width // _WORK_PER_THREAD))
        planned = EncoderPass(layers, config, arrays, used, threads)
        table = self._kernels.table(planned.steps)
        for thread in range(1, threads):
            with contextlib.suppress(RuntimeError):  # Python is shutting down, and starts no more work
                cores.helpers.submit(self._help, table, thread, planned)
        self._kernels.run(table)
        hidden = planned.result.copy()
        cores.workspaces.append(workspace)
        return hidden

    def _help(self, table: np.ndarray, thread: int, kept_alive: EncoderPass) -> None:
        self._kernels.run(table, thread)

    def _forward(self, batch: MicroBatch, cores: _Cores, most_threads: int) -> Outputs:
        arrays = dict(batch.inputs)
        # NumPy's attention calls BLAS, whose pool would come on top of this engine's own threads.
        with cores.taken(most_threads) as threads, blas_limited_to(1):
            for blocks, layers in self._runs:
                if layers:
                    arrays["hidden"] = self._encode(layers, arrays, cores, threads)
                else:
                    arrays = forward(self._ops, blocks, self._weights, arrays)
        return {name: arrays[name] for name in self._outputs}

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        if self._cores.process != os.getpid():  # threads do not survive a fork, as a server's workers are made
            self._cores = _Cores(self._threads)
        try:
            yield from self._predict(iter(batches), self._cores)
        except KeyboardInterrupt:  # it may have come between taking a core, or a lock of a pool, and giving it back
            self._cores = _Cores(self._threads)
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
        if self._cores.process != os.getpid():  # the pools are the parent's, and their locks may be held
            return
        self._cores.pool.shutdown(wait=False, cancel_futures=True)
        self._cores.helpers.shutdown(wait=False)
